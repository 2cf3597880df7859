/* A test runner for programs whose arguments name the test cases to run. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))
#define CHECK(condition, ...)                                       \
    if (!(condition)) {                                             \
        fprintf(stderr, "line %d: check failed: %s. ", __LINE__, #condition); \
        fprintf(stderr, "" __VA_ARGS__);                            \
        fprintf(stderr, "\n");                                      \
        MPI_Abort(MPI_COMM_WORLD, 1);                               \
    }

static int world_rank, world_size;

struct test_case {
    const char *name;
    void (*run)(void);
};

static void run_test_cases(const struct test_case *cases, int count, char **arguments)
{
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);
    for (; *arguments; arguments++)
        for (const struct test_case *test = cases; test < cases + count; test++)
            if (strcmp(*arguments, test->name) == 0) {
                test->run();
                PMPI_Barrier(MPI_COMM_WORLD);
                if (world_rank == 0) printf("%s passed\n", test->name);
                fflush(stdout);
            }
}
