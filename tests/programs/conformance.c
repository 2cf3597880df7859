/* Makes each kind of legal call through MPI_X and PMPI_X, and compares every byte of the buffers.
 *
 *     conformance CASE...      results, types, operators, communicators, point-to-point, threads, large
 */
#include "test_cases.h"
#include <pthread.h>
#include <stdlib.h>

enum { ALLREDUCE, REDUCE, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, BCAST, ALLGATHER, ALLTOALL, GATHER, SCATTER, BARRIER };

struct side {
    int count;
    MPI_Datatype type;
};

struct call {
    int collective, root, in_place;
    struct side send, receive;
    MPI_Op op;
    MPI_Comm comm;
};

/* Uses small integers, so that floating-point results do not depend on the reduction order. */
static void fill_buffer(char *data, size_t bytes, MPI_Datatype type, unsigned seed)
{
    for (size_t i = 0; i < bytes; i++) {
        unsigned value = ((i + 1) * 2654435761u + seed * 40503u) >> 13;
        if (type == MPI_FLOAT || type == MPI_C_FLOAT_COMPLEX) {
            if (i < bytes / sizeof(float)) ((float *)data)[i] = 1 + value % 4;
        } else if (type == MPI_DOUBLE || type == MPI_C_DOUBLE_COMPLEX) {
            if (i < bytes / sizeof(double)) ((double *)data)[i] = 1 + value % 4;
        } else {
            data[i] = value % 8 % (type == MPI_C_BOOL ? 2 : 8);
        }
    }
}

#define CALL_COLLECTIVE(PREFIX)                                                                                                   \
    switch (c.collective) {                                                                                       \
    case ALLREDUCE: return PREFIX##_Allreduce(send, receive, c.send.count, c.send.type, c.op, c.comm);                 \
    case REDUCE: return PREFIX##_Reduce(send, receive, c.send.count, c.send.type, c.op, c.root, c.comm);               \
    case REDUCE_SCATTER: return PREFIX##_Reduce_scatter(send, receive, counts, c.send.type, c.op, c.comm);             \
    case REDUCE_SCATTER_BLOCK: return PREFIX##_Reduce_scatter_block(send, receive, c.send.count, c.send.type, c.op, c.comm); \
    case BCAST: return PREFIX##_Bcast(receive, c.receive.count, c.receive.type, c.root, c.comm);                       \
    case ALLGATHER: return PREFIX##_Allgather(send, SIDE(c.send), receive, SIDE(c.receive), c.comm);                   \
    case ALLTOALL: return PREFIX##_Alltoall(send, SIDE(c.send), receive, SIDE(c.receive), c.comm);                     \
    case GATHER: return PREFIX##_Gather(send, SIDE(c.send), receive, SIDE(c.receive), c.root, c.comm);                 \
    case SCATTER: return PREFIX##_Scatter(send, SIDE(c.send), receive, SIDE(c.receive), c.root, c.comm);               \
    default: return PREFIX##_Barrier(c.comm);                                                                          \
    }
#define SIDE(side) side.count, side.type

/* MPICH 4.0's reduce is incorrect on unevenly filled hosts and can crash in place, so the reference
 * result comes from an allreduce. */
static int call_library(struct call c, void *send, void *receive, const int *counts, int is_root, size_t bytes)
{
    if (c.collective == REDUCE) {
        void *result = memcpy(malloc(bytes), receive, bytes);
        int error = PMPI_Allreduce(send == MPI_IN_PLACE ? receive : send, result, SIDE(c.send), c.op, c.comm);
        if (is_root) memcpy(receive, result, bytes);
        free(result);
        return error;
    }
    CALL_COLLECTIVE(PMPI)
}

/* Fills non-significant arguments with garbage. MPI libraries do inspect such datatypes, so those
 * are corrupted only if GARBAGE is set, and only in calls that the engine runs. */
static int call_runtime(struct call c, void *send, void *receive, const int *counts, int is_root)
{
    int uses_garbage = getenv("GARBAGE") && c.send.count > 0;
    struct side garbage = {-77};
    memset(&garbage.type, 0x5a, sizeof garbage.type);
    if (send == MPI_IN_PLACE && c.collective >= ALLGATHER && uses_garbage) c.send = garbage;
    if (receive == MPI_IN_PLACE && uses_garbage) c.receive = garbage;
    if (!is_root && (c.collective == REDUCE || c.collective == GATHER)) receive = (void *)8;
    if (!is_root && c.collective == GATHER && uses_garbage) c.receive = garbage;
    if (!is_root && c.collective == SCATTER) send = (void *)8;
    if (!is_root && c.collective == SCATTER && uses_garbage) c.send = garbage;
    CALL_COLLECTIVE(MPI)
}

static void compare_with_library(struct call c)
{
    int rank, rank_count, size;
    MPI_Aint lower_bound, send_extent, receive_extent;
    MPI_Comm_rank(c.comm, &rank);
    MPI_Comm_size(c.comm, &rank_count);
    MPI_Type_size(c.send.type, &size);
    MPI_Type_get_extent(c.send.type, &lower_bound, &send_extent);
    MPI_Type_get_extent(c.receive.type, &lower_bound, &receive_extent);
    int counts[rank_count], is_root = rank == c.root;
    for (int i = 0; i < rank_count; i++)
        counts[i] = c.send.count * ((i + c.root) % 3) / 2;
    size_t bytes = 64 + (size_t)rank_count * (c.send.count * send_extent + c.receive.count * receive_extent);
    char *buffers[2][2];
    for (int uses_runtime = 0; uses_runtime < 2; uses_runtime++) {
        for (int side = 0; side < 2; side++)
            fill_buffer(buffers[uses_runtime][side] = malloc(bytes), bytes, c.send.type, 2 * rank + side);
        void *send = buffers[uses_runtime][0], *receive = buffers[uses_runtime][1];
        int is_rooted = c.collective == REDUCE || c.collective == GATHER || c.collective == SCATTER;
        if (c.in_place && (is_root || !is_rooted))
            *(c.collective == SCATTER ? &receive : &send) = MPI_IN_PLACE;
        int error = uses_runtime ? call_runtime(c, send, receive, counts, is_root) : call_library(c, send, receive, counts, is_root, bytes);
        CHECK(error == MPI_SUCCESS, "error %d", error);
    }
    /* In place, a reduce_scatter leaves the rest of its buffer undefined. */
    size_t defined_bytes = bytes;
    if (c.in_place && c.collective == REDUCE_SCATTER) defined_bytes = counts[rank] * receive_extent;
    if (c.in_place && c.collective == REDUCE_SCATTER_BLOCK) defined_bytes = c.send.count * receive_extent;
    CHECK(memcmp(buffers[0][0], buffers[1][0], bytes) == 0 && memcmp(buffers[0][1], buffers[1][1], defined_bytes) == 0,
          "collective %d differs on rank %d of %d: %d x %d bytes, root %d, in place %d", c.collective, rank, rank_count,
          c.send.count, size, c.root, c.in_place);
    for (int i = 0; i < 4; i++)
        free(buffers[i / 2][i % 2]);
}

static struct call make_call(int collective, int count, MPI_Datatype type, MPI_Comm comm)
{
    return (struct call){collective, 0, 0, {count, type}, {count, type}, MPI_SUM, comm};
}

static void test_results(void)
{
    const int counts[] = {0, 1, 3, 15, 141, 1031, 70001};
    for (int collective = 0; collective <= BARRIER; collective++)
        for (int i = 0; i < LENGTH(counts); i++)
            for (int variant = 0; variant < 3; variant++) {
                struct call c = make_call(collective, counts[i], MPI_FLOAT, MPI_COMM_WORLD);
                /* The second variant is repeated, to exercise the runtime's decision cache. */
                c.in_place = (variant > 0) == i % 2;
                c.root = (i + (variant > 0)) % world_size;
                compare_with_library(c);
            }
    /* Rounded sums must still be bitwise identical on all ranks. */
    float sums[999], root_sums[999];
    for (int i = 0; i < 999; i++)
        sums[i] = 1.0f / (1 + i + 7 * world_rank);
    MPI_Allreduce(MPI_IN_PLACE, sums, 999, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    memcpy(root_sums, sums, sizeof sums);
    PMPI_Bcast(root_sums, 999, MPI_FLOAT, 0, MPI_COMM_WORLD);
    CHECK(memcmp(root_sums, sums, sizeof sums) == 0, "sums differ between ranks");
}

/* Twelve ints, described by a different datatype on each rank and side. Handles are reused. */
static struct side describe_twelve_ints(int variant)
{
    struct side side = {1};
    const int lengths[] = {8, 4}, offsets[] = {4, 0};
    switch (variant % 4) {
    case 0: return (struct side){12, MPI_INT};
    case 1: MPI_Type_contiguous(6, MPI_INT, &side.type), side.count = 2; break;
    case 2: MPI_Type_vector(4, 3, 5, MPI_INT, &side.type); break;
    case 3: MPI_Type_indexed(2, lengths, offsets, MPI_INT, &side.type); break;
    }
    MPI_Type_commit(&side.type);
    return side;
}

static void test_types(void)
{
    for (int collective = BCAST; collective <= SCATTER; collective++)
        for (int variant = 0; variant < 8; variant++) {
            struct call c = {collective, variant % world_size, variant / 4, describe_twelve_ints(variant + world_rank),
                             describe_twelve_ints(variant + 3 * world_rank + 1), MPI_SUM, MPI_COMM_WORLD};
            compare_with_library(c);
            if (c.send.type != MPI_INT) MPI_Type_free(&c.send.type);
            if (c.receive.type != MPI_INT) MPI_Type_free(&c.receive.type);
        }
    compare_with_library(make_call(BCAST, 9, MPI_DOUBLE_INT, MPI_COMM_WORLD));

    int value = world_rank + 5, one = 1;
    MPI_Aint address;
    MPI_Datatype absolute;
    MPI_Get_address(&value, &address);
    MPI_Type_create_hindexed(1, &one, &address, MPI_INT, &absolute);
    MPI_Type_commit(&absolute);
    MPI_Bcast(MPI_BOTTOM, 1, absolute, 0, MPI_COMM_WORLD);
    CHECK(*(volatile int *)&value == 5, "MPI_BOTTOM gave %d", value);
    MPI_Type_free(&absolute);
}

/* Associative, and not commutative. */
static void keep_left(void *left, void *right, int *count, MPI_Datatype *type)
{
    (void)type;
    memcpy(right, left, *count * sizeof(int));
}

static void test_operators(void)
{
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR};
    struct {
        MPI_Datatype type;
        int first_op, last_op;
    } cases[] = {{MPI_SIGNED_CHAR, 0, 9}, {MPI_UNSIGNED_CHAR, 0, 9}, {MPI_SHORT, 0, 9}, {MPI_UINT16_T, 0, 9},
                 {MPI_INT, 0, 9}, {MPI_UNSIGNED, 0, 9}, {MPI_LONG, 0, 9}, {MPI_UINT64_T, 0, 9}, {MPI_FLOAT, 0, 3},
                 {MPI_DOUBLE, 0, 3}, {MPI_C_FLOAT_COMPLEX, 0, 1}, {MPI_C_DOUBLE_COMPLEX, 0, 1}, {MPI_BYTE, 7, 9},
                 {MPI_C_BOOL, 4, 6}};
    for (int i = 0; i < LENGTH(cases); i++)
        for (int op = cases[i].first_op; op <= cases[i].last_op; op++) {
            struct call c = make_call((i + op) % 4, 150, cases[i].type, MPI_COMM_WORLD);
            c.op = ops[op];
            compare_with_library(c);
        }
    int minimum = -world_rank;
    unsigned maximum = world_rank ? 1 : -1u;
    MPI_Allreduce(MPI_IN_PLACE, &minimum, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &maximum, 1, MPI_UNSIGNED, MPI_MAX, MPI_COMM_WORLD);
    CHECK(minimum == 1 - world_size && maximum == -1u, "wrong signedness in min or max: %d, %u", minimum, maximum);

    struct call c = make_call(ALLREDUCE, 20, MPI_2INT, MPI_COMM_WORLD);
    c.op = MPI_MAXLOC;
    compare_with_library(c);
    c = make_call(ALLREDUCE, 2000, MPI_INT, MPI_COMM_WORLD);
    MPI_Op_create(keep_left, 0, &c.op);
    compare_with_library(c);
    MPI_Op_free(&c.op);
}

static void test_communicators(void)
{
    enum { COMM_COUNT = 100 };
    MPI_Comm comms[COMM_COUNT], half, inter;
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < COMM_COUNT; i++) {
            MPI_Comm_split(MPI_COMM_WORLD, i % 3 == 2 ? world_rank % 2 : 0, i % 2 ? -world_rank : 0, &comms[i]);
            compare_with_library(make_call(i % BARRIER, 5, MPI_INT, comms[i]));
        }
        for (int i = 0; i < COMM_COUNT; i++)
            MPI_Comm_free(&comms[i]);
    }
    compare_with_library(make_call(ALLREDUCE, 5, MPI_INT, MPI_COMM_SELF));

    int one = 1, sum = 0, remote_size;
    MPI_Comm_split(MPI_COMM_WORLD, world_rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - world_rank % 2, 1, &inter);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, inter);
    MPI_Comm_remote_size(inter, &remote_size);
    CHECK(sum == remote_size, "an inter-communicator summed to %d", sum);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
}

/* Rank 1 enters only after receiving a large message, which rank 0 must progress while it waits. */
static void test_point_to_point(void)
{
    enum { LARGE_COUNT = 1 << 20 };
    static int message[2 * LARGE_COUNT];
    int wildcard_value = -1, has_matched;
    MPI_Request wildcard, pending = MPI_REQUEST_NULL;
    MPI_Comm other;
    MPI_Datatype strided;
    MPI_Comm_dup(MPI_COMM_WORLD, &other);
    MPI_Type_vector(LARGE_COUNT, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Irecv(&wildcard_value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &wildcard);
    if (world_rank == 0) MPI_Isend(message, 1, strided, 1, 0, other, &pending);
    if (world_rank == 1) MPI_Recv(message, 1, strided, 0, 0, other, MPI_STATUS_IGNORE);
    MPI_Allreduce(MPI_IN_PLACE, message + 1, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Wait(&pending, MPI_STATUS_IGNORE);
    MPI_Test(&wildcard, &has_matched, MPI_STATUS_IGNORE);
    CHECK(!has_matched, "a wildcard receive matched a collective's message");
    MPI_Send(&world_rank, 1, MPI_INT, world_rank, 3, MPI_COMM_WORLD);
    MPI_Wait(&wildcard, MPI_STATUS_IGNORE);
    CHECK(wildcard_value == world_rank, "a wildcard receive gave %d", wildcard_value);
    MPI_Type_free(&strided);
    MPI_Comm_free(&other);
}

static void *run_thread(void *comm)
{
    for (int i = 0; i < 40; i++)
        compare_with_library(make_call(i % (BARRIER + 1), 1 + 37 * i, MPI_INT, *(MPI_Comm *)comm));
    MPI_Comm_free(comm);
    return NULL;
}

static void test_threads(void)
{
    pthread_t threads[3];
    MPI_Comm comms[3];
    for (int i = 0; i < 3; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &comms[i]);
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, run_thread, &comms[i]);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
}

/* A buffer over 2 GiB, which rank 1 describes with a datatype that needs staging. */
static void test_large(void)
{
    const int count = (1 << 28) + 8;
    long *data = malloc(count * sizeof *data);
    MPI_Datatype pair;
    MPI_Type_vector(1, 2, 2, MPI_LONG, &pair);
    MPI_Type_commit(&pair);
    for (long i = 0; i < count; i++)
        data[i] = world_rank ? 0 : i;
    MPI_Bcast(data, world_rank == 1 ? count / 2 : count, world_rank == 1 ? pair : MPI_LONG, 0, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (long i = 0; i < count; i++)
        CHECK(data[i] == i * world_size, "element %ld is %ld", i, data[i]);
    MPI_Type_free(&pair);
    free(data);
}

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        {"results", test_results},     {"types", test_types},
        {"operators", test_operators}, {"communicators", test_communicators},
        {"threads", test_threads},     {"point-to-point", test_point_to_point},
        {"large", test_large}};
    int provided, is_threaded = argc > 1 && strcmp(argv[1], "threads") == 0;
    MPI_Init_thread(&argc, &argv, is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    run_test_cases(cases, LENGTH(cases), argv + 1);
    return MPI_Finalize();
}
