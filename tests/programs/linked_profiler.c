/* With -DPROFILER, the executable defines MPI wrappers, as when a profiler is linked statically. */
#include <mpi.h>
#include <stdio.h>

#ifdef PROFILER
int MPI_Init(int *argc, char ***argv)
{
    return PMPI_Init(argc, argv);
}

int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
{
    return PMPI_Allreduce(input, output, count, type, op, comm);
}
#endif

int main(int argc, char **argv)
{
    /* In a position-dependent executable, this makes a PLT stub the function's address. */
    __typeof__(MPI_Allreduce) *volatile allreduce = MPI_Allreduce;
    int sum = 1;
    MPI_Init(&argc, &argv);
    allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("sum=%d\n", sum);
    return MPI_Finalize();
}
