/* Exports the mpi.h constants that the mpi crate lacks, and a check that depends on MPI_VERSION. */
#include <mpi.h>
#include <stddef.h>

enum type_class { SIGNED, UNSIGNED, FLOATING, COMPLEX, CHARACTER, BYTE, FORTRAN_INTEGER };

struct predefined_type {
    MPI_Datatype handle;
    int type_class;
};

static const struct predefined_type types[] = {
    {MPI_DOUBLE, FLOATING},
    {MPI_FLOAT, FLOATING},
    {MPI_INT, SIGNED},
    {MPI_BYTE, BYTE},
    {MPI_CHAR, CHARACTER},
    {MPI_LONG, SIGNED},
    {MPI_LONG_LONG, SIGNED},
    {MPI_SHORT, SIGNED},
    {MPI_SIGNED_CHAR, SIGNED},
    {MPI_UNSIGNED, UNSIGNED},
    {MPI_UNSIGNED_LONG, UNSIGNED},
    {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
    {MPI_UNSIGNED_SHORT, UNSIGNED},
    {MPI_UNSIGNED_CHAR, UNSIGNED},
    {MPI_INT8_T, SIGNED},
    {MPI_INT16_T, SIGNED},
    {MPI_INT32_T, SIGNED},
    {MPI_INT64_T, SIGNED},
    {MPI_UINT8_T, UNSIGNED},
    {MPI_UINT16_T, UNSIGNED},
    {MPI_UINT32_T, UNSIGNED},
    {MPI_UINT64_T, UNSIGNED},
    {MPI_C_FLOAT_COMPLEX, COMPLEX},
    {MPI_C_DOUBLE_COMPLEX, COMPLEX},
    /* A library built without Fortran has these as null handles or of size zero. */
    {MPI_INTEGER, FORTRAN_INTEGER},
    {MPI_REAL, FLOATING},
    {MPI_DOUBLE_PRECISION, FLOATING},
    {MPI_COMPLEX, COMPLEX},
    {MPI_DOUBLE_COMPLEX, COMPLEX},
#ifdef MPI_INTEGER4
    {MPI_INTEGER4, FORTRAN_INTEGER},
#endif
#ifdef MPI_INTEGER8
    {MPI_INTEGER8, FORTRAN_INTEGER},
#endif
#ifdef MPI_REAL4
    {MPI_REAL4, FLOATING},
#endif
#ifdef MPI_REAL8
    {MPI_REAL8, FLOATING},
#endif
};

const struct predefined_type *const colltune_types = types;
const size_t colltune_type_count = sizeof types / sizeof *types;

const MPI_Datatype colltune_byte = MPI_BYTE;
const MPI_Datatype colltune_packed = MPI_PACKED;
void *const colltune_in_place = MPI_IN_PLACE;
const int colltune_any_tag = MPI_ANY_TAG;
const int colltune_tag_ub = MPI_TAG_UB;
const int colltune_err_truncate = MPI_ERR_TRUNCATE;
const int colltune_err_no_mem = MPI_ERR_NO_MEM;

/* Whether a datatype is contiguous in memory order: a gapless predefined type, or copies of one. */
int colltune_is_contiguous(MPI_Datatype type)
{
    int combiner, integer, is_contiguous;
    MPI_Aint address, lower_bound, extent;
    MPI_Count size;
    MPI_Datatype inner;
#if MPI_VERSION >= 4
    /* The MPI 3 functions reject a datatype that was created with large counts. */
    MPI_Count ignored, large_count;
#define GET_COMBINER(type) PMPI_Type_get_envelope_c(type, &ignored, &ignored, &ignored, &ignored, &combiner)
#define GET_INNER_TYPE(type) PMPI_Type_get_contents_c(type, 1, 1, 1, 1, &integer, &address, &large_count, &inner)
#else
    int ignored;
#define GET_COMBINER(type) PMPI_Type_get_envelope(type, &ignored, &ignored, &ignored, &combiner)
#define GET_INNER_TYPE(type) PMPI_Type_get_contents(type, 1, 1, 1, &integer, &address, &inner)
#endif
    GET_COMBINER(type);
    if (combiner == MPI_COMBINER_NAMED) {
        PMPI_Type_size_x(type, &size);
        PMPI_Type_get_extent(type, &lower_bound, &extent);
        return lower_bound == 0 && extent == size;
    }
    if (combiner != MPI_COMBINER_CONTIGUOUS && combiner != MPI_COMBINER_DUP)
        return 0;
    GET_INNER_TYPE(type);
    is_contiguous = colltune_is_contiguous(inner);
    /* A Fortran kind type is predefined too, and no predefined type may be freed. */
    GET_COMBINER(inner);
    if (combiner != MPI_COMBINER_NAMED && combiner != MPI_COMBINER_F90_REAL &&
        combiner != MPI_COMBINER_F90_COMPLEX && combiner != MPI_COMBINER_F90_INTEGER)
        PMPI_Type_free(&inner);
    return is_contiguous;
}
