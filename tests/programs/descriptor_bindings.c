/* Mocks a library's Fortran bindings that take array descriptors and call PMPI, as Open MPI 6's do. */
#include <ISO_Fortran_binding.h>
#include <mpi.h>

void mpi_bcast_f08ts_(CFI_cdesc_t *array, int *count, int *type, int *root, int *comm, int *error)
{
    MPI_Datatype strided;
    PMPI_Type_create_hvector(*count, 1, array->dim[0].sm, MPI_Type_f2c(*type), &strided);
    PMPI_Type_commit(&strided);
    *error = PMPI_Bcast(array->base_addr, 1, strided, *root, MPI_Comm_f2c(*comm));
    PMPI_Type_free(&strided);
}

void pmpi_bcast_f08ts_(CFI_cdesc_t *array, int *count, int *type, int *root, int *comm, int *error)
{
    *error = PMPI_Bcast(array->base_addr, *count, MPI_Type_f2c(*type), *root, MPI_Comm_f2c(*comm));
}
