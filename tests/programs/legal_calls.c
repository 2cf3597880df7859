/* Legal calls that an incorrect tuning file can break: a non-commutative operator, MPI_IN_PLACE,
 * non-significant arguments, different datatypes with the same signature, fewer elements than ranks,
 * and collectives that the file does not tune. Prints each incorrect result, and fails on any. */
#include <mpi.h>
#include <stdio.h>

enum { MAX_RANKS = 16, MAX_COUNT = 3 * 1501, GROUP_SIZE = 3 };

static MPI_Comm comm;
static int rank, size, count, failure_count;
static unsigned input[MAX_RANKS * MAX_COUNT], output[MAX_RANKS * MAX_COUNT];
static MPI_Datatype grouped_type;
static MPI_Op non_commutative_op;

/* An element holds the map x -> a x + b modulo 2^16. Composing them is not commutative. */
static unsigned compose(unsigned first, unsigned second)
{
    unsigned a = (first >> 16) * (second >> 16), b = (first >> 16) * (second & 0xffff) + first;
    return a << 16 | (b & 0xffff);
}

static void compose_all(void *in, void *inout, int *length, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *length; i++)
        ((unsigned *)inout)[i] = compose(((unsigned *)in)[i], ((unsigned *)inout)[i]);
}

static unsigned make_value(int owner, int index)
{
    return ((owner + 1) * 2654435761u + index * 40503u * (owner + 3)) | 1u << 16;
}

static unsigned compute_expected(MPI_Op op, int index)
{
    unsigned result = make_value(0, index);
    for (int r = 1; r < size; r++)
        result = op == non_commutative_op ? compose(result, make_value(r, index)) : result + make_value(r, index);
    return result;
}

static void reset_buffers(void)
{
    for (int i = 0; i < size * count; i++)
        output[i] = input[i] = make_value(rank, i);
}

/* Checks that `condition` holds for each i below `length`, then resets the buffers. */
#define EXPECT(name, length, condition)                                                  \
    do {                                                                                 \
        for (int i = 0; i < (length); i++)                                               \
            if (!(condition)) {                                                          \
                printf("WRONG: %s of %d on rank %d of %d\n", name, count, rank, size);   \
                fflush(stdout);                                                          \
                failure_count++;                                                              \
                break;                                                                   \
            }                                                                            \
        reset_buffers();                                                                        \
    } while (0)

static void check_reductions(MPI_Op op, int in_place)
{
    const void *send_buffer = in_place ? MPI_IN_PLACE : input;
    int root = size - 1, counts[MAX_RANKS], start = 0;
    MPI_Allreduce(send_buffer, output, count, MPI_UNSIGNED, op, comm);
    EXPECT("allreduce", count, output[i] == compute_expected(op, i));
    /* MPICH 4.0 itself crashes in place at any other root. */
    root = in_place ? 0 : root;
    MPI_Reduce(rank == root ? send_buffer : input, output, count, MPI_UNSIGNED, op, root, comm);
    EXPECT("reduce", rank == root ? count : 0, output[i] == compute_expected(op, i));
    MPI_Reduce_scatter_block(send_buffer, output, count, MPI_UNSIGNED, op, comm);
    EXPECT("reduce_scatter_block", count, output[i] == compute_expected(op, rank * count + i));
    for (int r = 0; r < size; r++) {
        counts[r] = count - (in_place ? 0 : r % 2);
        start += r < rank ? counts[r] : 0;
    }
    MPI_Reduce_scatter(send_buffer, output, counts, MPI_UNSIGNED, op, comm);
    EXPECT("reduce_scatter", counts[rank], output[i] == compute_expected(op, start + i));
}

/* Odd ranks describe the same data as fewer, larger elements. */
static void check_data_movement(int in_place)
{
    int is_grouped = rank % 2 && count % GROUP_SIZE == 0, root = size / 2, is_root = rank == root;
    int typed_count = is_grouped ? count / GROUP_SIZE : count, send_count = in_place ? 0 : typed_count;
    MPI_Datatype type = is_grouped ? grouped_type : MPI_UNSIGNED;
    const void *send_buffer = in_place ? MPI_IN_PLACE : input + rank * count;

    MPI_Bcast(output, typed_count, type, root, comm);
    EXPECT("bcast", count, output[i] == make_value(root, i));
    MPI_Allgather(send_buffer, send_count, type, output, typed_count, type, comm);
    EXPECT("allgather", size * count, output[i] == make_value(i / count, i));
    MPI_Alltoall(in_place ? MPI_IN_PLACE : input, send_count, type, output, typed_count, type, comm);
    EXPECT("alltoall", size * count, output[i] == make_value(i / count, rank * count + i % count));
    MPI_Gather(is_root ? send_buffer : input + rank * count, is_root ? send_count : typed_count, type, output,
               is_root ? typed_count : 0, type, root, comm);
    EXPECT("gather", is_root ? size * count : 0, output[i] == make_value(i / count, i));
    MPI_Scatter(input, is_root ? typed_count : 0, type, is_root && in_place ? MPI_IN_PLACE : output,
                is_root ? send_count : typed_count, type, root, comm);
    EXPECT("scatter", is_root && in_place ? 0 : count, output[i] == make_value(root, rank * count + i));
    MPI_Barrier(comm);
}

static void check_untuned_collectives(void)
{
    MPI_Request request;
    MPI_Iallreduce(input, output, count, MPI_UNSIGNED, non_commutative_op, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT("iallreduce", count, output[i] == compute_expected(non_commutative_op, i));
    MPI_Ialltoall(MPI_IN_PLACE, count, MPI_UNSIGNED, output, count, MPI_UNSIGNED, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT("ialltoall", size * count, output[i] == make_value(i / count, rank * count + i % count));
    MPI_Scan(input, output, count, MPI_UNSIGNED, non_commutative_op, comm);
    EXPECT("scan", rank == size - 1 ? count : 0, output[i] == compute_expected(non_commutative_op, i));
}

static void check_intercommunicator(void)
{
    MPI_Comm half, inter;
    int sum = 0, one = 1, remote_size;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &inter);
    MPI_Comm_remote_size(inter, &remote_size);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, inter);
    MPI_Barrier(inter);
    EXPECT("inter-communicator allreduce", 1, sum == remote_size);
}

int main(int argc, char **argv)
{
    static const int counts[] = {1, 3 * 7, MAX_COUNT};
    int world_size;
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (world_size < 2 || world_size > MAX_RANKS)
        MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Op_create(compose_all, 0, &non_commutative_op);
    MPI_Type_contiguous(GROUP_SIZE, MPI_UNSIGNED, &grouped_type);
    MPI_Type_commit(&grouped_type);
    for (size = 1; size <= world_size; size++) {
        MPI_Comm_split(MPI_COMM_WORLD, rank < size ? 0 : MPI_UNDEFINED, rank, &comm);
        for (int c = 0; c < 3 && rank < size; c++) {
            count = counts[c];
            reset_buffers();
            for (int in_place = 0; in_place < 2; in_place++) {
                check_reductions(non_commutative_op, in_place);
                check_reductions(MPI_SUM, in_place);
                check_data_movement(in_place);
            }
            check_untuned_collectives();
        }
    }
    size = world_size;
    check_intercommunicator();
    MPI_Finalize();
    return failure_count > 0;
}
