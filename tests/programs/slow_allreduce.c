/* A profiling-interface library whose MPI_Allreduce takes at least 200 us. */
#include <mpi.h>

int MPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    double deadline = PMPI_Wtime() + 200e-6;
    while (PMPI_Wtime() < deadline)
        ;
    return PMPI_Allreduce(input, output, count, type, op, comm);
}
