/* Erroneous collective calls, each followed by legal calls whose results are checked.
 * The first argument names the scenario. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define WORLD MPI_COMM_WORLD

/* The test's table selects the library for LIBRARY_COUNT integers, and the engine for other counts. */
enum { SHORT_COUNT = 4, LIBRARY_COUNT = 300, MAX_COUNT = 300000, MAX_RANKS = 4 };
enum collective { BCAST, SCATTER, GATHER, REDUCE, ALLREDUCE, ALLGATHER, ALLTOALL, COLLECTIVE_COUNT };

static int rank, rank_count, call_number, handler_call_count;
static int input[MAX_RANKS * MAX_COUNT], output[MAX_RANKS * MAX_COUNT];

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "rank %d, call %d: check failed: %s\n", rank, call_number, #condition); \
            MPI_Abort(WORLD, 1); \
        } \
    } while (0)

static int make_value(int source, int index)
{
    return 1000 * call_number + 7 * source + index;
}

static int get_error_class(int code)
{
    int error_class;
    MPI_Error_class(code, &error_class);
    return error_class;
}

static int compute_expected(enum collective collective, int count, int root, int index)
{
    int sum = 0;
    switch (collective) {
    case BCAST: return make_value(root, index);
    case SCATTER: return make_value(root, rank * count + index);
    case GATHER:
    case ALLGATHER: return make_value(index / count, index % count);
    case ALLTOALL: return make_value(index / count, rank * count + index % count);
    default:
        for (int source = 0; source < rank_count; source++) sum += make_value(source, index);
        return sum;
    }
}

/* Returns the error class. A call that succeeds must have the correct result. */
static int run_call(enum collective collective, int count, int root)
{
    int code, output_count = count;
    call_number++;
    for (int index = 0; index < rank_count * count; index++) {
        input[index] = make_value(rank, index);
        output[index] = collective == BCAST && rank == root ? input[index] : -1;
    }
    switch (collective) {
    case BCAST: code = MPI_Bcast(output, count, MPI_INT, root, WORLD); break;
    case SCATTER: code = MPI_Scatter(input, count, MPI_INT, output, count, MPI_INT, root, WORLD); break;
    case GATHER: code = MPI_Gather(input, count, MPI_INT, output, count, MPI_INT, root, WORLD); break;
    case REDUCE: code = MPI_Reduce(input, output, count, MPI_INT, MPI_SUM, root, WORLD); break;
    case ALLREDUCE: code = MPI_Allreduce(input, output, count, MPI_INT, MPI_SUM, WORLD); break;
    case ALLGATHER: code = MPI_Allgather(input, count, MPI_INT, output, count, MPI_INT, WORLD); break;
    default: code = MPI_Alltoall(input, count, MPI_INT, output, count, MPI_INT, WORLD);
    }
    if (collective == GATHER || collective >= ALLGATHER) output_count *= rank_count;
    if (code != MPI_SUCCESS || ((collective == GATHER || collective == REDUCE) && rank != root))
        output_count = 0;
    for (int index = 0; index < output_count; index++)
        CHECK(output[index] == compute_expected(collective, count, root, index));
    return get_error_class(code);
}

static void run_legal_calls(enum collective collective)
{
    CHECK(run_call(collective, LIBRARY_COUNT, 0) == MPI_SUCCESS);
    CHECK(run_call(collective, 100, 0) == MPI_SUCCESS);
}

/* One rank's count differs, across the limits of each protocol and of each rule of the table. */
static void mismatch_counts(void)
{
    static const int pairs[][2] = {
        {1, 2}, {14, 15}, {4, 64}, {20, 200}, {0, 4}, {0, MAX_COUNT},
        {4, LIBRARY_COUNT}, {0, LIBRARY_COUNT}, {200, 2000}, {8192, MAX_COUNT},
    };
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
        for (int index = 0; index < 2 * LENGTH(pairs); index++) {
            const int *pair = pairs[index / 2];
            int mismatched_rank = (collective + index / 2) % rank_count;
            int count = pair[(index + (rank == mismatched_rank)) % 2];
            int error_class = run_call(collective, count, 0);
            int depends_on_mismatched_rank = collective <= SCATTER ? rank != 0 && (mismatched_rank == 0 || mismatched_rank == rank)
                                      : collective <= REDUCE ? rank == 0 : 1;
            CHECK(error_class == MPI_ERR_TRUNCATE ||
                  (error_class == MPI_SUCCESS && !(depends_on_mismatched_rank && count > 0)));
            run_legal_calls(collective);
        }
}

static void count_handler_call(MPI_Comm *comm, int *code, ...)
{
    handler_call_count += *comm == WORLD && get_error_class(*code) == MPI_ERR_TRUNCATE;
}

static void mismatch_other_arguments(void)
{
    MPI_Errhandler handler;
    /* Every rank waits, and then every rank only sends. */
    CHECK(run_call(BCAST, SHORT_COUNT, (rank + 1) % rank_count) == MPI_ERR_TRUNCATE);
    run_legal_calls(BCAST);
    run_call(BCAST, SHORT_COUNT, rank);
    run_legal_calls(BCAST);
    CHECK(run_call(rank == 0 ? ALLREDUCE : ALLGATHER, SHORT_COUNT, 0) == MPI_ERR_TRUNCATE);
    run_legal_calls(ALLREDUCE);
    /* The root gives the total count instead of the count per rank. */
    CHECK(MPI_Gather(input, 1, MPI_INT, output, rank_count, MPI_INT, 0, WORLD) != MPI_SUCCESS || rank != 0);
    run_legal_calls(GATHER);

    MPI_Comm_create_errhandler(count_handler_call, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Errhandler_free(&handler);
    CHECK(MPI_Allreduce(input, output, 1, MPI_INT, rank == 0 ? MPI_MAX : MPI_SUM, WORLD) != MPI_SUCCESS);
    CHECK(handler_call_count == 1);
    run_legal_calls(ALLREDUCE);
}

/* After `warmup_count` legal broadcasts of LIBRARY_COUNT, one with two counts. */
static void mismatch_once(int warmup_count, int root_count, int other_count)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    while (warmup_count-- > 0) run_call(BCAST, LIBRARY_COUNT, 0);
    run_call(BCAST, rank == 0 ? root_count : other_count, 0);
    run_legal_calls(BCAST);
    run_legal_calls(ALLREDUCE);
}

#define PRINT_CLASS(call) \
    do { \
        int error_class = get_error_class(call); \
        if (rank == 0) printf("%s: %d\n", #call, error_class); \
    } while (0)

/* The output must be the same without the runtime. */
static void pass_invalid_arguments(void)
{
    MPI_Datatype uncommitted;
    MPI_Type_vector(2, 1, 2, MPI_INT, &uncommitted);
    /* In the second round, the runtime has seen legal calls with the same counts and types. */
    for (int round = 0; round < 2; round++) {
        /* Both libraries reject these, so no other rank has to make them. */
        if (rank == 0) {
            PRINT_CLASS(MPI_Reduce(input, input, SHORT_COUNT, MPI_INT, MPI_SUM, 0, WORLD));
            PRINT_CLASS(MPI_Bcast(input, 1, uncommitted, 0, WORLD));
            PRINT_CLASS(MPI_Bcast(input, -1, MPI_INT, 0, WORLD));
            PRINT_CLASS(MPI_Bcast(input, 1, MPI_DATATYPE_NULL, 0, WORLD));
            PRINT_CLASS(MPI_Bcast(input, SHORT_COUNT, MPI_INT, rank_count, WORLD));
            PRINT_CLASS(MPI_Allreduce(input, MPI_IN_PLACE, SHORT_COUNT, MPI_INT, MPI_SUM, WORLD));
#ifdef MPICH /* Open MPI does not check for null buffers. */
            PRINT_CLASS(MPI_Bcast(NULL, SHORT_COUNT, MPI_INT, 0, WORLD));
#endif
        }
        PRINT_CLASS(MPI_Allreduce(input, output, 1, MPI_BYTE, MPI_MAX, WORLD));
        PRINT_CLASS(MPI_Allreduce(input, output, 1, MPI_INTEGER, MPI_LAND, WORLD));
        PRINT_CLASS(MPI_Allreduce(input, input, 1, MPI_INT, MPI_SUM, WORLD));
        PRINT_CLASS(MPI_Allreduce(input, input, SHORT_COUNT, MPI_INT, MPI_SUM, WORLD));
        PRINT_CLASS(MPI_Allgather(input + rank * SHORT_COUNT, SHORT_COUNT, MPI_INT, input, SHORT_COUNT, MPI_INT, WORLD));
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
            CHECK(run_call(collective, SHORT_COUNT, 0) == MPI_SUCCESS);
    }
    MPI_Type_free(&uncommitted);
}

/* Legal: one rank is late, while others wait for it or run several calls ahead. */
static void arrive_late(void)
{
    static const int counts[] = {SHORT_COUNT, 0, MAX_COUNT, SHORT_COUNT, LIBRARY_COUNT};
    run_legal_calls(ALLREDUCE);
    for (int late_rank = 0; late_rank < rank_count; late_rank++) {
        if (rank == late_rank) usleep(600000);
        for (int index = 0; index < LENGTH(counts); index++)
            for (int collective = 0; collective <= REDUCE; collective++)
                CHECK(run_call(collective, counts[index], collective <= SCATTER ? 0 : rank_count - 1) == MPI_SUCCESS);
    }
}

static size_t mapping_limit = -1;

/* Interposes on the runtime's mappings, but not on those of `malloc`, which the MPI library uses. */
void *mmap64(void *address, size_t length, int protection, int flags, int descriptor, off64_t offset)
{
    void *(*next)(void *, size_t, int, int, int, off64_t) = dlsym(RTLD_NEXT, "mmap64");
    if (length <= mapping_limit) return next(address, length, protection, flags, descriptor, offset);
    errno = ENOMEM;
    return MAP_FAILED;
}

/* One rank cannot map a workspace. A large call falls back to the library, and a smaller one fails. */
static void exhaust_memory(void)
{
    enum { COUNT = 5 << 20 };
    int *data = calloc(COUNT, sizeof *data), error_class;
    run_legal_calls(ALLREDUCE);
    if (rank == 1) mapping_limit = 1 << 20;
    data[COUNT - 1] = 1;
    CHECK(MPI_Allreduce(MPI_IN_PLACE, data, COUNT, MPI_INT, MPI_SUM, WORLD) == MPI_SUCCESS);
    CHECK(data[COUNT - 1] == rank_count);
    error_class = get_error_class(MPI_Allreduce(MPI_IN_PLACE, data, 1 << 20, MPI_INT, MPI_SUM, WORLD));
    CHECK(rank == 1 ? error_class == MPI_ERR_NO_MEM : error_class != MPI_SUCCESS);
    mapping_limit = -1;
    run_legal_calls(ALLREDUCE);
    free(data);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &rank_count);
    CHECK(rank_count <= MAX_RANKS);
    if (!strcmp(argv[1], "counts")) mismatch_counts();
    else if (!strcmp(argv[1], "arguments")) mismatch_other_arguments();
    else if (!strcmp(argv[1], "once")) mismatch_once(atoi(argv[2]), atoi(argv[3]), atoi(argv[4]));
    else if (!strcmp(argv[1], "invalid")) pass_invalid_arguments();
    else if (!strcmp(argv[1], "late")) arrive_late();
    else if (!strcmp(argv[1], "memory")) exhaust_memory();
    else CHECK(!"a known scenario");
    MPI_Finalize();
    if (rank == 0) puts("passed");
}
