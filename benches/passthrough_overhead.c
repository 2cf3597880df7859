/* The overhead of a preloaded runtime that forwards a call to the MPI library. The calls are
 * empty, so that the library returns at once and the difference is measurable. */
#include <mpi.h>
#include <stdio.h>

enum { CALL_COUNT = 100000, ROUND_COUNT = 31 };

int main(int argc, char **argv)
{
    double min_seconds[2] = {1, 1};
    int rank, in = 0, out;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 2 * ROUND_COUNT; round++) {
        __typeof__(MPI_Allreduce) *allreduce = round % 2 ? MPI_Allreduce : PMPI_Allreduce;
        double start = MPI_Wtime();
        for (int call = 0; call < CALL_COUNT; call++)
            allreduce(&in, &out, 0, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        double time = (MPI_Wtime() - start) / CALL_COUNT;
        if (time < min_seconds[round % 2]) min_seconds[round % 2] = time;
    }
    if (rank == 0) printf("a call forwarded to the library costs %.1f ns more\n", 1e9 * (min_seconds[1] - min_seconds[0]));
    return MPI_Finalize();
}
