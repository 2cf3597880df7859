/* A program whose last rank computes longer than the others before each collective.
 *
 *   skewed_arrivals COLLECTIVE BYTES STEPS DELAY_MS MODE
 *
 * COLLECTIVE is allreduce, allreduce-float, reduce, allgather, gather or scatter; the root is the
 * late rank. MODE is one of:
 *   plain     as an unmodified program
 *   marked    with progress hints
 *   prepared  with progress hints, and the call announced
 *   stopping  as prepared, plus hints for a final call that is never made
 *   erratic   with hints and announcements that are often missing or wrong, and a changing late rank
 *
 * It checks every result, and prints two medians over the steps in microseconds: the last finish
 * minus the last arrival, and the ranks' mean time in the call. Both need all ranks on one kernel.
 */
#include <colltune.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static int rank, rank_count, count, *input, *output;
static const char *collective, *mode;
static MPI_Comm comm;

static int equals(const char *text, const char *expected) { return strcmp(text, expected) == 0; }

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void sleep_ms(double ms) {
    long ns = ms * 1e6;
    if (ns > 0) nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
}

static int make_value(int step, int owner, int index) { return (step + 31 * owner + index) % 1000; }

/* Whether to inject the fault `kind` in this step, on all ranks or only on this one. */
static int should_inject_fault(int step, int kind) {
    unsigned hash = (step * 7u + kind) * 2654435761u >> 16;
    return equals(mode, "erratic") && (hash % 11 == 0 || hash % (11 * rank_count) == 11u * rank + 1);
}

static void run_compute_phase(int step, int root, double ms) {
    int sends_hints = !equals(mode, "plain"), announces = sends_hints && !equals(mode, "marked");
    colltune_collective kind = equals(collective, "gather")    ? COLLTUNE_GATHER
                               : equals(collective, "scatter") ? COLLTUNE_SCATTER
                                                           : COLLTUNE_ALLGATHER;
    if (sends_hints && !should_inject_fault(step, 0)) colltune_begin(comm);
    if (announces && !should_inject_fault(step, 1)) colltune_prepare(kind, count + should_inject_fault(step, 2), MPI_INT, root, comm);
    sleep_ms(ms / 2);
    if (sends_hints && !should_inject_fault(step, 3)) colltune_progress(should_inject_fault(step, 4) ? 1e-4 * (rank + 1) : 0.5, comm);
    sleep_ms(ms / 2);
}

static void fill_input(int step) {
    for (int i = 0; i < count * (equals(collective, "scatter") ? rank_count : 1); i++) {
        int element = equals(collective, "scatter") ? make_value(step, i / count, i % count) : make_value(step, rank, i);
        if (equals(collective, "allreduce-float")) memcpy(&input[i], &(float){element}, sizeof(float));
        else input[i] = element;
    }
}

static void call_collective(int step, int root) {
    void *send_buffer = input;
    MPI_Datatype type = MPI_INT;
    if (equals(collective, "allgather") && should_inject_fault(step, 5)) {
        memcpy(output + rank * count, input, count * sizeof(int));
        send_buffer = MPI_IN_PLACE;
    }
    if (equals(collective, "allreduce-float")) type = MPI_FLOAT;
    if (equals(collective, "reduce")) MPI_Reduce(send_buffer, output, count, type, MPI_SUM, root, comm);
    else if (equals(collective, "allgather")) MPI_Allgather(send_buffer, count, type, output, count, type, comm);
    else if (equals(collective, "gather")) MPI_Gather(send_buffer, count, type, output, count, type, root, comm);
    else if (equals(collective, "scatter")) MPI_Scatter(send_buffer, count, type, output, count, type, root, comm);
    else MPI_Allreduce(send_buffer, output, count, type, MPI_SUM, comm);
}

static void check_output(int step, int root) {
    int gathers = strstr(collective, "gather") != NULL, scatters = equals(collective, "scatter");
    if (rank != root && (equals(collective, "reduce") || equals(collective, "gather"))) return;
    for (int i = 0; i < count * (gathers ? rank_count : 1); i++) {
        int expected = gathers ? make_value(step, i / count, i % count) : scatters ? make_value(step, rank, i) : 0;
        for (int owner = 0; !gathers && !scatters && owner < rank_count; owner++) expected += make_value(step, owner, i);
        if (equals(collective, "allreduce-float")) memcpy(&expected, &(float){expected}, sizeof(float));
        if (output[i] != expected) {
            fprintf(stderr, "rank %d, step %d: element %d is wrong\n", rank, step, i);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
}

static int compare_doubles(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void print_medians(int step_count, double *entry_us, double *exit_us) {
    double *elapsed = malloc(step_count * sizeof(double));
    for (int step = 0; step < step_count; step++) elapsed[step] = (exit_us[step] - entry_us[step]) / rank_count;
    PMPI_Allreduce(MPI_IN_PLACE, elapsed, step_count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    PMPI_Allreduce(MPI_IN_PLACE, entry_us, step_count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    PMPI_Allreduce(MPI_IN_PLACE, exit_us, step_count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    for (int step = 0; step < step_count; step++) exit_us[step] -= entry_us[step];
    qsort(exit_us, step_count, sizeof(double), compare_doubles);
    qsort(elapsed, step_count, sizeof(double), compare_doubles);
    if (rank == 0) printf("%.2f %.2f\n", exit_us[step_count / 2], elapsed[step_count / 2]);
}

static int has_helper_thread(void) {
    glob_t names;
    int found = 0;
    glob("/proc/self/task/*/comm", 0, NULL, &names);
    for (size_t i = 0; i < names.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(names.gl_pathv[i], "r");
        if (!file) continue;
        found |= fgets(name, sizeof name, file) && equals(name, "colltune\n");
        fclose(file);
    }
    globfree(&names);
    return found;
}

/* Runs first in MPI_Finalize, when no other thread may call MPI. An exited thread stays in /proc briefly. */
static int check_no_helper_thread(MPI_Comm self, int key, void *value, void *extra) {
    if (comm != MPI_COMM_NULL && rank == 0) colltune_begin(comm), colltune_progress(0.5, comm);
    for (int attempt = 0; has_helper_thread(); attempt++, sleep_ms(10))
        if (attempt == 500) fprintf(stderr, "a helper thread is still running in MPI_Finalize\n"), MPI_Abort(MPI_COMM_WORLD, 1);
    return PMPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    if (argc != 6) return 2;
    collective = argv[1], mode = argv[5], count = atol(argv[2]) / sizeof(int);
    int step_count = atoi(argv[3]), provided, is_erratic = equals(mode, "erratic"), is_stopping = equals(mode, "stopping");
    double delay_ms = atof(argv[4]);
    int thread_level = !equals(mode, "plain") && !equals(mode, "marked") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(&argc, &argv, thread_level, &provided);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &rank_count);
    input = calloc(count * rank_count, sizeof(int)), output = calloc(count * rank_count, sizeof(int));
    double *entry_us = malloc(step_count * sizeof(double)), *exit_us = malloc(step_count * sizeof(double));

    for (int step = 0; step < step_count; step++) {
        int late_rank = is_erratic ? step / 9 % rank_count : rank_count - 1;
        fill_input(step);
        PMPI_Barrier(comm);
        run_compute_phase(step, rank_count - 1, (equals(mode, "plain") ? 0 : 1.1 * delay_ms) + (rank == late_rank) * delay_ms);
        entry_us[step] = now_us();
        call_collective(step, rank_count - 1);
        exit_us[step] = now_us();
        /* If ranks share cores, one rank's validation would add to another's call time. */
        if (!is_erratic) PMPI_Barrier(comm);
        check_output(step, rank_count - 1);
    }
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, check_no_helper_thread, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    /* Some ranks send hints for a call that is never made, and only some ranks free the communicator. */
    if (is_erratic && rank < rank_count - 1) run_compute_phase(step_count, rank_count - 1, rank * delay_ms);
    if (is_stopping) {
        colltune_begin(comm);
        colltune_prepare(COLLTUNE_ALLGATHER, count, MPI_INT, 0, comm);
        sleep_ms(delay_ms);
        colltune_progress(rank == rank_count - 1 ? 1e-4 : 1, comm);
    }
    if (!(is_erratic || is_stopping) || rank % 2) MPI_Comm_free(&comm);
    print_medians(step_count, entry_us, exit_us);
    return MPI_Finalize();
}
