/* Reduces on a communicator of an MPI session.
 *
 *     sessions only        never calls MPI_Init
 *     sessions mixed       also uses the communicator after MPI_Finalize
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if MPI_VERSION < 4
int main(void)
{
    return puts("unsupported") < 0;
}
#else
static void check_allreduce(MPI_Comm comm)
{
    int rank_count, sum = 1;
    MPI_Comm_size(comm, &rank_count);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
    if (sum != rank_count) exit(1);
}

int main(int argc, char **argv)
{
    int rank, uses_world = strcmp(argv[1], "mixed") == 0;
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm, self_copy;
    if (uses_world) MPI_Init(&argc, &argv);
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    MPI_Comm_rank(comm, &rank);
    check_allreduce(comm);
    if (uses_world) {
        /* Freeing a communicator invalidates the runtime's cache on this rank alone. */
        if (rank == 0) {
            MPI_Comm_dup(MPI_COMM_SELF, &self_copy);
            MPI_Barrier(self_copy);
            MPI_Comm_free(&self_copy);
        }
        MPI_Finalize();
    }
    check_allreduce(comm);
    MPI_Comm_free(&comm);
    return MPI_Session_finalize(&session);
}
#endif
