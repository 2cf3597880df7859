/* MPICH over UCX never yields the CPU. Preloaded, this makes an idle rank yield, like Open MPI's
 * mpi_yield_when_idle, so that tests can oversubscribe the cores. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>

unsigned ucp_worker_progress(void *worker)
{
    static unsigned (*next_function)(void *);
    if (!next_function) next_function = dlsym(dlopen("libucp.so.0", RTLD_LAZY), "ucp_worker_progress");
    unsigned event_count = next_function(worker);
    if (!event_count) sched_yield();
    return event_count;
}
