//! Conversions between MPI's predefined handles and the engine's datatypes and operators.

use std::ffi::{c_int, c_void};

use mpi::ffi::{self, MPI_Datatype, MPI_Op};
use strum::VariantArray;

use crate::collectives::reduction::{Datatype, Op};

/// The class of a predefined datatype, in the order of `enum type_class` in `handles.c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, VariantArray)]
pub enum DatatypeClass {
    Signed,
    Unsigned,
    Floating,
    Complex,
    Character,
    Byte,
    FortranInteger,
}

#[repr(C)]
struct PredefinedDatatype {
    handle: MPI_Datatype,
    class: c_int,
}

// SAFETY: `handles.c` defines these symbols as constants of exactly these types.
unsafe extern "C" {
    safe static colltune_types: *const PredefinedDatatype;
    safe static colltune_type_count: usize;
    #[link_name = "colltune_byte"]
    pub safe static BYTE: MPI_Datatype;
    #[link_name = "colltune_packed"]
    pub safe static PACKED: MPI_Datatype;
    #[link_name = "colltune_in_place"]
    pub safe static IN_PLACE: *mut c_void;
    #[link_name = "colltune_any_tag"]
    pub safe static ANY_TAG: c_int;
    #[link_name = "colltune_tag_ub"]
    pub safe static TAG_UB: c_int;
    #[link_name = "colltune_err_truncate"]
    pub safe static ERR_TRUNCATE: c_int;
    #[link_name = "colltune_err_no_mem"]
    pub safe static ERR_NO_MEM: c_int;
    /// Non-zero if a valid datatype is contiguous in memory order.
    pub fn colltune_is_contiguous(datatype: MPI_Datatype) -> c_int;
}

/// The class of a common predefined datatype, or `None`. All of these datatypes are contiguous.
pub fn classify_datatype(handle: MPI_Datatype) -> Option<DatatypeClass> {
    // SAFETY: the pointer and the count describe one static array.
    let types = unsafe { std::slice::from_raw_parts(colltune_types, colltune_type_count) };
    let found = types.iter().find(|entry| entry.handle == handle)?;
    Some(DatatypeClass::VARIANTS[found.class as usize])
}

pub fn get_datatype_handle(datatype: Datatype) -> MPI_Datatype {
    // SAFETY: reads predefined MPI handles.
    unsafe {
        match datatype {
            Datatype::Int8 => ffi::RSMPI_INT8_T,
            Datatype::Int16 => ffi::RSMPI_INT16_T,
            Datatype::Int32 => ffi::RSMPI_INT32_T,
            Datatype::Int64 => ffi::RSMPI_INT64_T,
            Datatype::Uint8 => ffi::RSMPI_UINT8_T,
            Datatype::Uint16 => ffi::RSMPI_UINT16_T,
            Datatype::Uint32 => ffi::RSMPI_UINT32_T,
            Datatype::Uint64 => ffi::RSMPI_UINT64_T,
            Datatype::Float => ffi::RSMPI_FLOAT,
            Datatype::Double => ffi::RSMPI_DOUBLE,
        }
    }
}

#[inline]
pub fn get_op_handle(op: Op) -> MPI_Op {
    // SAFETY: reads predefined MPI handles.
    unsafe {
        match op {
            Op::Sum => ffi::RSMPI_SUM,
            Op::Prod => ffi::RSMPI_PROD,
            Op::Min => ffi::RSMPI_MIN,
            Op::Max => ffi::RSMPI_MAX,
            Op::Land => ffi::RSMPI_LAND,
            Op::Lor => ffi::RSMPI_LOR,
            Op::Lxor => ffi::RSMPI_LXOR,
            Op::Band => ffi::RSMPI_BAND,
            Op::Bor => ffi::RSMPI_BOR,
            Op::Bxor => ffi::RSMPI_BXOR,
        }
    }
}

pub fn find_op(handle: MPI_Op) -> Option<Op> {
    Op::VARIANTS
        .iter()
        .copied()
        .find(|&op| get_op_handle(op) == handle)
}

/// Calls `post` with a count and a datatype that describe `bytes` consecutive elements of the
/// one-byte datatype `unit`, even if `bytes` exceeds `INT_MAX`.
pub fn with_byte_datatype<R>(
    bytes: usize,
    unit: MPI_Datatype,
    post: impl FnOnce(c_int, MPI_Datatype) -> R,
) -> R {
    const BLOCK_BYTES: usize = 1 << 30;
    if let Ok(count) = c_int::try_from(bytes) {
        return post(count, unit);
    }
    let (mut block_type, mut message_type) = (unit, unit);
    let counts = [
        (bytes / BLOCK_BYTES) as c_int,
        (bytes % BLOCK_BYTES) as c_int,
    ];
    let offsets = [0, (bytes - bytes % BLOCK_BYTES) as ffi::MPI_Aint];
    // SAFETY: each array has two entries, and MPI keeps a freed datatype alive for pending
    // operations that use it.
    unsafe {
        ffi::PMPI_Type_contiguous(BLOCK_BYTES as c_int, unit, &mut block_type);
        let types = [block_type, unit];
        ffi::PMPI_Type_create_struct(
            2,
            counts.as_ptr(),
            offsets.as_ptr(),
            types.as_ptr(),
            &mut message_type,
        );
        ffi::PMPI_Type_commit(&mut message_type);
        let result = post(1, message_type);
        ffi::PMPI_Type_free(&mut message_type);
        ffi::PMPI_Type_free(&mut block_type);
        result
    }
}
