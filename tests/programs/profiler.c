/* Mocks a site's preloaded profiler, which wraps MPI_Init and MPI_Finalize. */
#include <mpi.h>
#include <stdio.h>

int MPI_Init(int *argc, char ***argv)
{
    puts("profiler started");
    return PMPI_Init(argc, argv);
}

int MPI_Finalize(void)
{
    puts("profiler ended");
    return PMPI_Finalize();
}
