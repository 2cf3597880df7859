/* Runs schedules under SimGrid, starting each step as soon as its dependencies are complete.
 *
 * RANK.steps contains the rank's delay, window and step count, and then for each step its kind
 * (s sends, r receives, l is local), peer, tag, bytes, dependency count and dependencies. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MAX_WINDOW = 128, MAX_BYTES = 1 << 26 };

struct step {
    char kind;
    int peer, tag, bytes, dependency_count, dependencies[MAX_WINDOW];
    int is_started, is_done;
};

static void check(int condition) {
    if (!condition) abort();
}

static void read_step(FILE *file, struct step *step) {
    check(fscanf(file, " %c %d %d %d %d", &step->kind, &step->peer, &step->tag, &step->bytes,
                 &step->dependency_count) == 5);
    check(step->bytes <= MAX_BYTES && step->dependency_count <= MAX_WINDOW);
    for (int i = 0; i < step->dependency_count; i++)
        check(fscanf(file, "%d", &step->dependencies[i]) == 1);
}

static int may_start(const struct step *steps, const struct step *step) {
    for (int i = 0; i < step->dependency_count; i++)
        if (!steps[step->dependencies[i]].is_done) return 0;
    return !step->is_started;
}

static void start_step(struct step *step, void *data, MPI_Request *request) {
    step->is_started = 1;
    if (step->kind == 's')
        MPI_Isend(data, step->bytes, MPI_BYTE, step->peer, step->tag, MPI_COMM_WORLD, request);
    else if (step->kind == 'r')
        MPI_Irecv(data, step->bytes, MPI_BYTE, step->peer, step->tag, MPI_COMM_WORLD, request);
    else
        step->is_done = 1;
}

static void run_steps(struct step *steps, int count, int window) {
    void *data = SMPI_SHARED_MALLOC(MAX_BYTES);
    MPI_Request *requests = malloc((count + 1) * sizeof *requests);
    for (int i = 0; i < count; i++) requests[i] = MPI_REQUEST_NULL;
    for (int oldest = 0; oldest < count;) {
        int width = count - oldest < window ? count - oldest : window, completed;
        for (int i = oldest; i < oldest + width; i++)
            if (may_start(steps, &steps[i])) start_step(&steps[i], data, &requests[i]);
        if (!steps[oldest].is_done) {
            MPI_Waitany(width, requests + oldest, &completed, MPI_STATUS_IGNORE);
            steps[oldest + completed].is_done = 1;
        }
        while (oldest < count && steps[oldest].is_done) oldest++;
    }
    free(requests);
}

int main(int argc, char **argv) {
    int rank, window, count;
    double delay;
    char name[32];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    snprintf(name, sizeof name, "%d.steps", rank);
    FILE *file = fopen(name, "r");
    check(file && fscanf(file, "%lf %d %d", &delay, &window, &count) == 3);
    struct step *steps = calloc(count + 1, sizeof *steps);
    for (int i = 0; i < count; i++) read_step(file, &steps[i]);
    fclose(file);

    struct timespec sleep_time = {(time_t)delay, (long)((delay - (time_t)delay) * 1e9)};
    nanosleep(&sleep_time, NULL);
    run_steps(steps, count, window);
    printf("%.12f\n", MPI_Wtime());
    free(steps);
    MPI_Finalize();
    return 0;
}
