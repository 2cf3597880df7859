/* Progress hints, from which colltune predicts when each rank will arrive at a collective.
 *
 *     colltune_begin(comm);
 *     colltune_prepare(COLLTUNE_ALLGATHER, count, MPI_DOUBLE, 0, comm);   (optional)
 *     ... first half of the computation ...
 *     colltune_progress(0.5, comm);
 *     ... second half ...
 *     MPI_Allgather(...);
 *
 * Hints apply to the next call on comm for which an arrival-aware algorithm is ranked first. They
 * never block. A wrong or missing hint affects performance, never correctness. Do not call these
 * functions while another thread is in a collective or a hint on the same communicator.
 *
 * No library needs to be linked (except -ldl before glibc 2.34). Without the colltune runtime, the
 * functions are no-ops.
 */
#ifndef COLLTUNE_H
#define COLLTUNE_H

#include <dlfcn.h>
#include <mpi.h>
#include <string.h>

typedef enum { COLLTUNE_ALLGATHER, COLLTUNE_GATHER, COLLTUNE_SCATTER } colltune_collective;

/* Sets *function to the runtime symbol `name`, or to NULL. *cache stores the result of the first
 * lookup; its own address means "not found". */
static inline void colltune_find_(void *function, void **cache, const char *name) {
    void *address = __atomic_load_n(cache, __ATOMIC_RELAXED);
    if (!address) {
        address = dlsym(dlopen(NULL, RTLD_LAZY), name);
        address = address ? address : (void *)cache;
        __atomic_store_n(cache, address, __ATOMIC_RELAXED);
    }
    address = address == (void *)cache ? NULL : address;
    memcpy(function, &address, sizeof address);
}

/* Marks the start of the compute phase that precedes the call. */
static inline void colltune_begin(MPI_Comm comm) {
    static void *cache;
    void (*begin)(MPI_Comm);
    colltune_find_(&begin, &cache, "colltune_runtime_begin");
    if (begin) begin(comm);
}

/* Reports that `fraction` of the phase, in (0, 1], is complete. Only the first report after
 * colltune_begin is used. Returns 0, or 1 if the fraction is invalid. */
static inline int colltune_progress(double fraction, MPI_Comm comm) {
    static void *cache;
    int (*progress)(double, MPI_Comm);
    colltune_find_(&progress, &cache, "colltune_runtime_progress");
    return progress ? progress(fraction, comm) : 0;
}

/* Announces the call, so that this rank can receive data while it is still computing. count and
 * datatype describe one rank's block; allgather ignores root. It takes effect at the next
 * colltune_progress, if all ranks announce the same call and run with MPI_THREAD_MULTIPLE.
 * Returns 0, or 1 if the arguments are invalid. */
static inline int colltune_prepare(colltune_collective collective, int count, MPI_Datatype datatype,
                                   int root, MPI_Comm comm) {
    static void *cache;
    int (*prepare)(int, int, MPI_Datatype, int, MPI_Comm);
    colltune_find_(&prepare, &cache, "colltune_runtime_prepare");
    return prepare ? prepare(collective, count, datatype, root, comm) : 0;
}

#endif
