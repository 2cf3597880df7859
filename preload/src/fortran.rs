//! Fortran entry points of the ten tunable collectives.
//!
//! Open MPI's bindings call `PMPI_*` directly, so these functions replace them: they convert the
//! handles and make the C call. For the MPICH family, and for all bindings that take array
//! descriptors, the library's binding does the conversion (see [`crate::bindings`]).
//!
//! `mpi_f08` passes handles as integers inside a derived type, and may omit the error argument.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;

use colltune::runtime::engine::handles::IN_PLACE;
use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op};

use crate::bindings::call_binding;
use crate::{c, next_symbol};

/// Fortran passes everything by address.
pub type Argument = *mut c_void;

/// The addresses of the Fortran `MPI_IN_PLACE` and `MPI_BOTTOM` sentinels, if this is Open MPI.
static SENTINELS: LazyLock<Option<[usize; 2]>> = LazyLock::new(|| {
    let addresses = [c"mpi_fortran_in_place_", c"mpi_fortran_bottom_"]
        // SAFETY: `name` is a C string, and the lookup has no side effects.
        .map(|name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) } as usize);
    (!addresses.contains(&0)).then_some(addresses)
});

pub fn is_open_mpi() -> bool {
    SENTINELS.is_some()
}

fn convert_buffer(address: Argument) -> *mut c_void {
    match *SENTINELS {
        Some([in_place, _]) if address as usize == in_place => IN_PLACE,
        Some([_, bottom]) if address as usize == bottom => std::ptr::null_mut(),
        _ => address,
    }
}

fn cast_integer_array(address: Argument) -> *const c_int {
    address.cast()
}

pub unsafe fn read_integer(address: Argument) -> c_int {
    // SAFETY: the caller passes the address of an integer.
    unsafe { *cast_integer_array(address) }
}

/// A non-significant handle may be garbage. Its converted value is never used.
pub unsafe fn convert_datatype(address: Argument) -> MPI_Datatype {
    // SAFETY: as for `read_integer`.
    unsafe { ffi::RSMPI_Type_f2c(read_integer(address)) }
}

unsafe fn convert_op(address: Argument) -> MPI_Op {
    // SAFETY: as for `read_integer`.
    unsafe { ffi::RSMPI_Op_f2c(read_integer(address)) }
}

pub unsafe fn convert_comm(address: Argument) -> MPI_Comm {
    // SAFETY: as for `read_integer`.
    unsafe { ffi::RSMPI_Comm_f2c(read_integer(address)) }
}

macro_rules! define_collectives {
    ($($name:literal $function:ident $parameters:tt;)*) => {$(
        define_collectives!(@define concat!($name, "_"), $function $parameters);
        define_collectives!(@define concat!($name, "__"), $function $parameters);
        define_collectives!(@define concat!($name, "_f08_"), $function $parameters);
        define_collectives!(@descriptors concat!($name, "_f08ts_"), $function $parameters);
        define_collectives!(@descriptors concat!($name, "_c_f08ts_"), $function $parameters);
        define_collectives!(@descriptors concat!($name, "_fts_"), $function $parameters);
    )*};
    (@descriptors $symbol:expr, $function:ident ($($parameter:ident: $convert:ident),*)) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn entry($($parameter: Argument,)* error: *mut c_int) {
                let library_function = next_symbol!($symbol, unsafe extern "C" fn($($parameter: Argument,)* *mut c_int));
                let library_function = library_function.expect(concat!("the MPI library has no ", $symbol));
                // SAFETY: the application's arguments are forwarded unchanged, and `next_symbol!`
                // keeps the binding loaded.
                unsafe { call_binding!(library_function, stringify!($function), ($($parameter)*), error) }
            }
        };
    };
    (@define $symbol:expr, $function:ident ($($parameter:ident: $convert:ident),*)) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn entry($($parameter: Argument,)* error: *mut c_int) {
                let library_function = next_symbol!($symbol, unsafe extern "C" fn($($parameter: Argument,)* *mut c_int));
                // SAFETY: the application's arguments are forwarded unchanged.
                unsafe {
                    if let Some(library_function) = library_function.filter(|_| !is_open_mpi()) {
                        return call_binding!(library_function, stringify!($function), ($($parameter)*), error);
                    }
                    let code = c::$function($($convert($parameter)),*);
                    if let Some(error) = error.as_mut() {
                        *error = code;
                    }
                }
            }
        };
    };
}

define_collectives! {
    "mpi_allreduce" MPI_Allreduce
        (send: convert_buffer, receive: convert_buffer, count: read_integer,
         datatype: convert_datatype, op: convert_op, comm: convert_comm);
    "mpi_reduce" MPI_Reduce
        (send: convert_buffer, receive: convert_buffer, count: read_integer,
         datatype: convert_datatype, op: convert_op, root: read_integer, comm: convert_comm);
    "mpi_reduce_scatter" MPI_Reduce_scatter
        (send: convert_buffer, receive: convert_buffer, counts: cast_integer_array,
         datatype: convert_datatype, op: convert_op, comm: convert_comm);
    "mpi_reduce_scatter_block" MPI_Reduce_scatter_block
        (send: convert_buffer, receive: convert_buffer, count: read_integer,
         datatype: convert_datatype, op: convert_op, comm: convert_comm);
    "mpi_bcast" MPI_Bcast (data: convert_buffer, count: read_integer, datatype: convert_datatype, root: read_integer, comm: convert_comm);
    "mpi_allgather" MPI_Allgather
        (send: convert_buffer, send_count: read_integer, send_type: convert_datatype,
         receive: convert_buffer, count: read_integer, receive_type: convert_datatype, comm: convert_comm);
    "mpi_alltoall" MPI_Alltoall
        (send: convert_buffer, send_count: read_integer, send_type: convert_datatype,
         receive: convert_buffer, count: read_integer, receive_type: convert_datatype, comm: convert_comm);
    "mpi_gather" MPI_Gather
        (send: convert_buffer, send_count: read_integer, send_type: convert_datatype,
         receive: convert_buffer, count: read_integer, receive_type: convert_datatype,
         root: read_integer, comm: convert_comm);
    "mpi_scatter" MPI_Scatter
        (send: convert_buffer, send_count: read_integer, send_type: convert_datatype,
         receive: convert_buffer, count: read_integer, receive_type: convert_datatype,
         root: read_integer, comm: convert_comm);
    "mpi_barrier" MPI_Barrier (comm: convert_comm);
}
