/* Mocks GPU memory on rank 1: accesses fault unless the MPI library makes them.
 * Build with -rdynamic, so that the runtime finds its functions, and with -DHIP to mock ROCm 7. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stddef.h>
#include <sys/mman.h>

enum { COUNT = 4096, LARGE_COUNT = 1 << 16, BYTES = LARGE_COUNT * sizeof(int) };
static int *device;

static void set_accessible(int is_accessible)
{
    if (device) mprotect(device, BYTES, is_accessible ? PROT_READ | PROT_WRITE : PROT_NONE);
}

#ifdef HIP
/* The thread's last error, which a later successful call does not clear. */
static int last_error;

int hipPointerGetAttribute(int *memory_type, int attribute, const int *data)
{
    *memory_type = attribute == 2 && device && data >= device && data < device + LARGE_COUNT ? 2 : 0;
    return *memory_type ? 0 : (last_error = 1);
}

int hipDrvPointerGetAttributes(unsigned count, int *attributes, void **outputs, const int *data)
{
    if (!data) return last_error = 1;
    int saved_error = last_error;
    for (unsigned i = 0; i < count; i++)
        hipPointerGetAttribute(outputs[i], attributes[i], data);
    last_error = saved_error;
    return 0;
}
#else
enum { last_error };

int cuPointerGetAttribute(int *memory_type, int attribute, const int *data)
{
    if (attribute != 2 || !device || data < device || data >= device + LARGE_COUNT) return 1;
    *memory_type = 2;
    return 0;
}
#endif

/* Its buffer is MPI_BOTTOM, a null pointer. */
static void broadcast_absolute_address(int *data)
{
    MPI_Aint address;
    MPI_Datatype type;
    MPI_Get_address(data, &address);
    MPI_Type_create_hindexed_block(1, 1, &address, MPI_INT, &type);
    MPI_Type_commit(&type);
    MPI_Bcast(MPI_BOTTOM, 1, type, 0, MPI_COMM_WORLD);
    MPI_Type_free(&type);
}

int PMPI_Sendrecv(const void *send, int send_count, MPI_Datatype send_type, int destination, int send_tag, void *receive, int receive_count,
                  MPI_Datatype receive_type, int source, int receive_tag, MPI_Comm comm, MPI_Status *status)
{
    __typeof__(PMPI_Sendrecv) *next_function = dlsym(RTLD_NEXT, "PMPI_Sendrecv");
    set_accessible(1);
    int error = next_function(send, send_count, send_type, destination, send_tag, receive, receive_count, receive_type, source, receive_tag, comm, status);
    set_accessible(0);
    return error;
}

int PMPI_Bcast(void *data, int count, MPI_Datatype type, int root, MPI_Comm comm)
{
    __typeof__(PMPI_Bcast) *next_function = dlsym(RTLD_NEXT, "PMPI_Bcast");
    set_accessible(1);
    int error = next_function(data, count, type, root, comm);
    set_accessible(0);
    return error;
}

int main(int argc, char **argv)
{
    static int host[LARGE_COUNT];
    int rank, *data = host;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* Make the same call on host memory first, so that the runtime caches its decision. */
    MPI_Allreduce(MPI_IN_PLACE, host, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 1) data = device = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < COUNT; i++)
        data[i] = i + rank;
    set_accessible(0);
    MPI_Allreduce(MPI_IN_PLACE, data, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Bcast(data, COUNT, MPI_INT, 1, MPI_COMM_WORLD);
    /* Of these large calls, only the one on device memory goes to the library. */
    MPI_Bcast(host, LARGE_COUNT, MPI_INT, 0, MPI_COMM_WORLD);
    MPI_Bcast(data, LARGE_COUNT, MPI_INT, 1, MPI_COMM_WORLD);
    MPI_Bcast(host, LARGE_COUNT, MPI_INT, 0, MPI_COMM_WORLD);
    set_accessible(1);
    for (int i = 0; i < COUNT; i++)
        if (data[i] != 2 * i + 1) MPI_Abort(MPI_COMM_WORLD, 1);
    broadcast_absolute_address(host);
    if (last_error) MPI_Abort(MPI_COMM_WORLD, 2);
    return MPI_Finalize();
}
