/* Preloaded, this turns a one-rank bcast into as many dependent multiplications as it has elements:
   a call whose exact latency is known from timing a long run of it. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void run_multiplications(long multiplication_count) {
    long product = 3;
    while (multiplication_count--) {
        product *= product;
        __asm__ volatile("" : "+r"(product));
    }
}

int PMPI_Bcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm comm) {
    (void)data, (void)type, (void)root, (void)comm;
    run_multiplications(count);
    return MPI_SUCCESS;
}

int MPI_Finalize(void) {
    const long multiplication_count = 100000000;
    struct timespec start, end;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
    run_multiplications(multiplication_count);
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
    FILE *file = fopen(getenv("STEP_FILE"), "w");
    fprintf(file, "%f\n", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / multiplication_count);
    fclose(file);
    return PMPI_Finalize();
}
