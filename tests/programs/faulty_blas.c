/* A mock BLAS with two routines. dscal skips the last element. daxpy sleeps for 20 ms, or for 60 ms
 * on the host named by SLOW_HOST. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void dscal_(const int *n, const double *alpha, double *x, const int *incx) {
    for (int i = 0; i < *n - 1; i++)
        x[i * *incx] *= *alpha;
}

void daxpy_(const int *n, const double *alpha, const double *x, const int *incx, double *y,
            const int *incy) {
    char host[256] = "";
    const char *slow_host = getenv("SLOW_HOST");
    gethostname(host, sizeof host - 1);
    usleep(slow_host && strcmp(slow_host, host) == 0 ? 60000 : 20000);
    for (int i = 0; i < *n; i++)
        y[i * *incy] += *alpha * x[i * *incx];
}
