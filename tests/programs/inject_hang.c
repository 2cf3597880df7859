/* Preloaded to inject a hang. If the directory DIRECTORY contains a file `trap.COUNT`, the first rank
 * that calls allreduce with COUNT elements removes the file and never returns. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int PMPI_Allreduce(const void *input, void *output, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    char trigger_path[4096];
    snprintf(trigger_path, sizeof trigger_path, "%s/trap.%d", DIRECTORY, count);
    if (unlink(trigger_path) == 0)
        for (;;)
            pause();
    __typeof__(&PMPI_Allreduce) next_function = dlsym(RTLD_NEXT, "PMPI_Allreduce");
    return next_function(input, output, count, type, op, comm);
}
