/* Runs a program that was built as a shared library, loading it as Python loads an extension: its
 * symbols and those of its MPI bindings stay out of the global scope. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    int (*run)(int, char **) = library ? (int (*)(int, char **))dlsym(library, "main") : NULL;
    if (run) return run(argc - 1, argv + 1);
    fprintf(stderr, "%s\n", dlerror());
    return 1;
}
