/* Fault injection for `colltune worker`, loaded with LD_PRELOAD. FAULT selects the fault: slow,
 * crash, hang, wrong or clock. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is_second_rank(void) {
    const char *rank = getenv("PMIX_RANK") ? getenv("PMIX_RANK") : getenv("PMI_RANK");
    return rank && strcmp(rank, "1") == 0;
}

static int is_fault_enabled(const char *fault) {
    const char *selected = getenv("FAULT");
    return selected && strcmp(selected, fault) == 0;
}

static long long read_clock_ns(clockid_t clock) {
    struct timespec time;
    syscall(SYS_clock_gettime, clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

int PMPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    static int call_count;
    if (type != MPI_FLOAT)
        return REAL(PMPI_Allreduce)(in, out, count, type, op, comm);
    if (is_fault_enabled("clock")) {
        FILE *log = fopen(is_second_rank() ? "arrivals.1" : "arrivals.0", "a");
        fprintf(log, "%lld\n", read_clock_ns(CLOCK_MONOTONIC));
        fclose(log);
    }
    if (is_fault_enabled("slow"))
        usleep(400000);
    /* Skip the first three calls, so that the fault occurs after the warm-up. */
    int is_fault_due = is_second_rank() && ++call_count > 3;
    if (is_fault_due && is_fault_enabled("crash"))
        raise(SIGKILL);
    while (is_fault_due && is_fault_enabled("hang"))
        pause();
    int error = REAL(PMPI_Allreduce)(in, out, count, type, op, comm);
    if (is_fault_due && is_fault_enabled("wrong"))
        ((float *)out)[count - 1] += 1;
    return error;
}

int PMPI_Barrier(MPI_Comm comm) { return is_fault_enabled("wrong") ? MPI_SUCCESS : REAL(PMPI_Barrier)(comm); }

/* With FAULT=clock, rank 1 reports a different host name, and its clock is 1 h ahead and 2% fast. */
int MPI_Get_processor_name(char *name, int *length) {
    *length = sprintf(name, is_fault_enabled("clock") && is_second_rank() ? "second" : "first");
    return MPI_SUCCESS;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    long long now = read_clock_ns(clock);
    if (clock == CLOCK_MONOTONIC_RAW && is_fault_enabled("clock") && is_second_rank())
        now += now / 50 + 3600000000000LL;
    *time = (struct timespec){now / 1000000000, now % 1000000000};
    return 0;
}
