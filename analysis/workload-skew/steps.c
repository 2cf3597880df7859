/* Steps of one dgemm and one all-reduce: `steps ORDER BYTES STEPS`.
 * Prints rank 0's median milliseconds per step, after the warm-up steps. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WARM_UP = 6 };

void dgemm_(const char *, const char *, const int *, const int *, const int *, const double *,
            const double *, const int *, const double *, const int *, const double *, double *,
            const int *, size_t, size_t);

static int compare_doubles(const void *a, const void *b) {
    double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (argc != 4) MPI_Abort(MPI_COMM_WORLD, 2);
    int rank, n = atoi(argv[1]), count = atoi(argv[2]) / sizeof(float), steps = atoi(argv[3]);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    size_t elements = (size_t)n * n;
    double one = 1, *a = malloc(3 * elements * sizeof *a), *durations = malloc(steps * sizeof *durations);
    float *vector = calloc(2 * count, sizeof *vector);
    for (size_t i = 0; i < 3 * elements; i++) a[i] = drand48();

    for (int step = -WARM_UP; step < steps; step++) {
        double start_time = MPI_Wtime();
        dgemm_("n", "n", &n, &n, &n, &one, a, &n, a + elements, &n, &one, a + 2 * elements, &n, 1, 1);
        MPI_Allreduce(vector, vector + count, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (step >= 0) durations[step] = MPI_Wtime() - start_time;
    }
    qsort(durations, steps, sizeof *durations, compare_doubles);
    if (rank == 0) printf("%.2f\n", 1e3 * durations[steps / 2]);
    return MPI_Finalize();
}
