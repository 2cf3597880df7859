/* Legal MPI usage that can break an interposition library.
 *
 *     PROGRAM CASE...      callbacks, polling, duplication, many-communicators, spawn, finalize
 */
#include "test_cases.h"
#include <unistd.h>

static char *program_path;

static void check_allreduce(MPI_Comm comm)
{
    int rank_count, sum = 1;
    MPI_Comm_size(comm, &rank_count);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
    CHECK(sum == rank_count);
}

static int allreduce_on_copy(MPI_Comm comm, int key, void *extra, void *in, void *out, int *is_copied)
{
    check_allreduce(comm);
    *is_copied = 0;
    return MPI_SUCCESS;
}

static int allreduce_on_delete(MPI_Comm comm, int key, void *value, void *extra)
{
    check_allreduce(comm == MPI_COMM_SELF ? MPI_COMM_WORLD : comm);
    return MPI_SUCCESS;
}

static void attach_callbacks(MPI_Comm comm)
{
    int key;
    MPI_Comm_create_keyval(allreduce_on_copy, allreduce_on_delete, &key, NULL);
    MPI_Comm_set_attr(comm, key, NULL);
}

/* A collective runs on a communicator while it is freed, and the next one may reuse its handle. */
static void test_callbacks(void)
{
    for (int round = 0; round < 16; round++) {
        MPI_Comm comm, copy;
        MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &comm);
        if (round & 1) check_allreduce(comm);
        attach_callbacks(comm);
        if (round & 2) check_allreduce(comm);
        if (round & 4) MPI_Comm_dup(comm, &copy), MPI_Comm_free(&copy);
        CHECK((round & 8 ? MPI_Comm_disconnect : MPI_Comm_free)(&comm) == MPI_SUCCESS);
        MPI_Comm_split(MPI_COMM_WORLD, world_rank % 2, 0, &comm);
        check_allreduce(comm);
        MPI_Comm_free(&comm);
    }
}

static void test_finalize(void)
{
    MPI_Comm never_freed;
    attach_callbacks(MPI_COMM_SELF);
    MPI_Comm_dup(MPI_COMM_WORLD, &never_freed);
    check_allreduce(never_freed);
}

/* Rank 0's large send needs library progress, but rank 0 only calls collectives that do not block. */
static void test_polling(void)
{
    enum { LARGE_COUNT = 1 << 14, MAX_ROUNDS = 400 };
    static int message[2 * LARGE_COUNT];
    int has_arrived = 0, round_count = 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Datatype strided;
    MPI_Type_vector(LARGE_COUNT, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Barrier(MPI_COMM_WORLD);
    if (world_rank == 0) MPI_Isend(message, 1, strided, 1, 0, MPI_COMM_WORLD, &request);
    if (world_rank == 1) MPI_Irecv(message, 1, strided, 0, 0, MPI_COMM_WORLD, &request);
    while (!has_arrived && ++round_count < MAX_ROUNDS) {
        if (world_rank == 0) usleep(1000);
        if (world_rank == 1) MPI_Test(&request, &has_arrived, MPI_STATUS_IGNORE);
        MPI_Allreduce(MPI_IN_PLACE, &has_arrived, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    CHECK(has_arrived);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Type_free(&strided);
}

/* Rank 0 has a pending MPI_Comm_idup during another communicator's first collective. */
static void test_duplication(void)
{
    int is_complete;
    MPI_Comm other, copy;
    MPI_Request request;
    MPI_Comm_dup(MPI_COMM_WORLD, &other);
    if (world_rank == 0) {
        MPI_Comm_idup(MPI_COMM_WORLD, &copy, &request);
        MPI_Test(&request, &is_complete, MPI_STATUS_IGNORE);
    }
    check_allreduce(other);
    if (world_rank != 0) MPI_Comm_idup(MPI_COMM_WORLD, &copy, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    check_allreduce(copy);
    MPI_Comm_free(&copy);
    MPI_Comm_free(&other);
}

static int count_mappings(void)
{
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int character; (character = fgetc(maps)) != EOF;)
        count += character == '\n';
    fclose(maps);
    return count;
}

static void test_many_communicators(void)
{
    static MPI_Comm comms[1900];
    for (int i = 0; i < LENGTH(comms); i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]), check_allreduce(comms[i]);
    for (int i = 0; i < LENGTH(comms); i++)
        check_allreduce(comms[i]), MPI_Comm_free(&comms[i]);
    int initial_mapping_count = count_mappings();
    for (int i = 0; i < 5000; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, comms), check_allreduce(*comms), MPI_Comm_free(comms);
    CHECK(count_mappings() < initial_mapping_count + 10);
}

static void merge_and_check(MPI_Comm inter, int is_child)
{
    MPI_Comm merged;
    MPI_Intercomm_merge(inter, is_child, &merged);
    check_allreduce(merged);
    MPI_Barrier(inter);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
}

/* The child runs without the runtime. */
static void test_spawn(void)
{
    MPI_Comm inter;
    check_allreduce(MPI_COMM_WORLD);
    MPI_Comm_spawn(program_path, MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &inter, MPI_ERRCODES_IGNORE);
    merge_and_check(inter, 0);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        {"callbacks", test_callbacks},     {"polling", test_polling},
        {"duplication", test_duplication}, {"many-communicators", test_many_communicators},
        {"spawn", test_spawn},             {"finalize", test_finalize}};
    MPI_Comm parent;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&parent);
    program_path = argv[0];
    if (parent != MPI_COMM_NULL) merge_and_check(parent, 1);
    run_test_cases(cases, LENGTH(cases), argv + 1);
    return MPI_Finalize();
}
