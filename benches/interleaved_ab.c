/* Times MPI_X, which a preloaded runtime serves, and PMPI_X, the library's own, interleaved on two
 * ranks of one machine.
 *
 *     interleaved_ab MILLISECONDS_PER_CELL COLLECTIVE... [in-place COLLECTIVE...]
 *
 * Sizes are 8 B to 16 MiB, mostly not powers of two. Buffers are rewritten before each call. Both
 * ranks start at an agreed instant, and a call lasts until the slower one returns. The core-to-core
 * latency is probed before and after each pair of calls, and pairs with a low (near) and a high
 * (far) latency are reported separately. The output is CSV, of medians. */
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_BYTES = 16 << 20, MAX_PAIRS = 4001, MIN_PAIRS = 9, FAR_NS = 130 };
enum { LIBRARY, RUNTIME, CORE_LATENCY, COPY, METRIC_COUNT };

static const char *const names[] = {"allreduce", "reduce",  "bcast",   "allgather", "reduce_scatter_block",
                                    "alltoall",  "gather",  "scatter", "barrier",   "reduce_scatter"};
enum { COLLECTIVE_COUNT = sizeof names / sizeof *names };

static struct {
    _Alignas(128) atomic_long value;
} *lines;
static int rank, in_place;
/* One output each: a library's single copy leaves its own in the peer_value core's cache. */
static float *input, *outputs[2];

static long read_clock_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* A barrier that returns the maximum of the two ranks' values. */
static long allreduce_max(long value)
{
    static long round;
    int slot = 2 + 2 * (++round & 1);
    lines[slot + rank].value = value;
    lines[rank].value = round;
    while (lines[!rank].value < round) {}
    long peer_value = lines[slot + !rank].value;
    return peer_value > value ? peer_value : value;
}

static long measure_core_latency(void)
{
    static long counter;
    allreduce_max(0);
    long start = read_clock_ns();
    for (int pass = 0; pass < 16; pass++, counter++)
        if (pass % 2 == rank)
            atomic_store_explicit(&lines[6].value, counter + 1, memory_order_release);
        else
            while (lines[6].value <= counter) {}
    return allreduce_max((read_clock_ns() - start) / 16);
}

#define CALL(P)                                                                                 \
    switch (collective) {                                                                       \
    case 0: P##_Allreduce(from, to, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;              \
    case 1: P##_Reduce(from, to, n, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD); break;              \
    case 2: P##_Bcast(rank ? output : input, n, MPI_FLOAT, 0, MPI_COMM_WORLD); break;           \
    case 3: P##_Allgather(from, n, MPI_FLOAT, to, n, MPI_FLOAT, MPI_COMM_WORLD); break;         \
    case 4: P##_Reduce_scatter_block(from, to, n, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;   \
    case 5: P##_Alltoall(from, n, MPI_FLOAT, to, n, MPI_FLOAT, MPI_COMM_WORLD); break;          \
    case 6: P##_Gather(from, n, MPI_FLOAT, to, n, MPI_FLOAT, 0, MPI_COMM_WORLD); break;         \
    case 7: P##_Scatter(from, n, MPI_FLOAT, to, n, MPI_FLOAT, 0, MPI_COMM_WORLD); break;        \
    case 8: P##_Barrier(MPI_COMM_WORLD); break;                                                 \
    case 9: P##_Reduce_scatter(from, to, halves, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); break;    \
    }

static long time_call(int metric, int collective, int n, int pair)
{
    float *output = outputs[metric == RUNTIME], *written = input;
    void *from = input, *to = output;
    int halves[] = {n - n / 2, n / 2};
    int blocks = collective == 4 || collective == 5 || collective == 7 ? 2 : 1;
    int is_rooted = collective == 1 || collective == 6 || collective == 7;
    if (in_place && collective != 2 && !(is_rooted && rank)) {
        *(collective == 7 ? &to : &from) = MPI_IN_PLACE;
        if (collective != 7) written = output + (collective == 3) * rank * n;
    }
    for (int i = 0; i < blocks * n; i++)
        written[i] = (float)(i + pair + rank);
    allreduce_max(0);
    long start = allreduce_max(read_clock_ns() + 2000), entered;
    while ((entered = read_clock_ns()) < start) {}
    if (metric == LIBRARY) {
        CALL(PMPI)
    } else if (metric == RUNTIME) {
        CALL(MPI)
    } else {
        memcpy(output, input, n * sizeof *input);
    }
    long returned = read_clock_ns();
    long clock_cost = read_clock_ns() - returned;
    return allreduce_max(returned - clock_cost) - allreduce_max(entered);
}

static int compare_longs(const void *a, const void *b)
{
    return (*(const long *)a > *(const long *)b) - (*(const long *)a < *(const long *)b);
}

static void time_cell(int collective, int bytes, long budget)
{
    static long samples[2][METRIC_COUNT][MAX_PAIRS];
    int count[2] = {0, 0}, n = bytes / sizeof *input;
    long end = read_clock_ns() + budget;
    for (int pair = -3; pair < MIN_PAIRS || (pair < MAX_PAIRS && !allreduce_max(read_clock_ns() > end)); pair++) {
        long metrics[METRIC_COUNT], before = measure_core_latency();
        for (int order = 0; order < 2; order++)
            metrics[(order + pair) & 1] = time_call((order + pair) & 1, collective, n, pair);
        metrics[CORE_LATENCY] = measure_core_latency();
        metrics[COPY] = collective == 0 ? time_call(COPY, collective, n, pair) : 0;
        int far = before > FAR_NS;
        if (pair < 0 || far != (metrics[CORE_LATENCY] > FAR_NS))
            continue;
        for (int metric = 0; metric < METRIC_COUNT; metric++)
            samples[far][metric][count[far]] = metrics[metric];
        count[far]++;
    }
    for (int far = 0; far < 2 && rank == 0; far++) {
        if (count[far] < MIN_PAIRS / 2)
            continue;
        printf("%s%s,%d,%s,%d", names[collective], in_place ? " in place" : "", bytes, far ? "far" : "near", count[far]);
        for (int metric = 0; metric < METRIC_COUNT; metric++) {
            qsort(samples[far][metric], count[far], sizeof(long), compare_longs);
            if (metric == COPY && collective != 0)
                printf(",");
            else
                printf(",%ld", samples[far][metric][count[far] / 2]);
        }
        printf("\n");
    }
}

int main(int argc, char **argv)
{
    int ranks, unit;
    char *shared;
    MPI_Aint length;
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != 2 || argc < 3) {
        fprintf(stderr, "usage: mpirun -np 2 interleaved_ab MILLISECONDS_PER_CELL COLLECTIVE...\n");
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    MPI_Win_allocate_shared(rank ? 0 : 4096, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &shared, &window);
    MPI_Win_shared_query(window, 0, &length, &unit, &shared);
    if (rank == 0)
        memset(shared, 0, 4096);
    lines = (void *)(shared + -(size_t)shared % 128);
    input = malloc(2 * MAX_BYTES);
    outputs[0] = malloc(2 * MAX_BYTES);
    outputs[1] = malloc(2 * MAX_BYTES);
    PMPI_Barrier(MPI_COMM_WORLD);

    if (rank == 0)
        printf("collective,bytes,cores,pairs,library_ns,runtime_ns,handover_ns,copy_ns\n");
    for (int argument = 2; argument < argc; argument++)
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            in_place |= strcmp(argv[argument], "in-place") == 0;
            if (strcmp(argv[argument], names[collective]) != 0)
                continue;
            /* Sixteen steps of 2^(21/16) lead from 8 B to 16 MiB. */
            double bytes = 8;
            for (int step = 0; step <= (collective == 8 ? 0 : 16); step++, bytes *= 2.4837156)
                time_cell(collective, step == 16 ? MAX_BYTES : (int)bytes / 4 * 4, atol(argv[1]) * 1000000);
        }
    MPI_Win_free(&window);
    return MPI_Finalize();
}
