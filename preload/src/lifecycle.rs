//! C and Fortran wrappers of MPI initialization, finalization and communicator destruction.

use std::ffi::{c_char, c_int};

use colltune::runtime::interpose;
use colltune::runtime::interpose::lifecycle::{self, finalize, initialize, initialize_from_pmpi};
use mpi::ffi::{self, MPI_Comm};

use crate::fortran::{self, Argument};
use crate::next_symbol;

/// Rejects a program that is linked to another MPI library, before it can crash.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn on_load() {
        lifecycle::reject_second_mpi_library();
    }
    on_load
};

#[used]
#[unsafe(link_section = ".fini_array")]
static ON_EXIT: extern "C" fn() = {
    extern "C" fn on_exit() {
        lifecycle::report_bypass_at_exit();
    }
    on_exit
};

fn make_free_wrapper<R, F: FnOnce() -> R>(comm: MPI_Comm) -> impl FnOnce(F) -> R {
    move |call_library| interpose::free_communicator(comm, call_library)
}

/// Maps a null pointer to `MPI_COMM_NULL`, and leaves reporting the error to the library.
unsafe fn read_comm(address: *mut MPI_Comm) -> MPI_Comm {
    // SAFETY: the application passes null or a pointer to a handle.
    unsafe { address.as_ref().copied().unwrap_or(ffi::RSMPI_COMM_NULL) }
}

/// Defines `$symbol` as a call of `$wrapper` with a closure that calls the next definition. That
/// definition may belong to another tool, such as a profiler that starts and stops with MPI.
macro_rules! define_wrapper {
    ($symbol:expr, ($($parameter:ident: $type:ty),*) -> $result:ty => $wrapper:expr) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn entry($($parameter: $type),*) -> $result {
                let next_function = next_symbol!($symbol, unsafe extern "C" fn($($type),*) -> $result);
                let next_function = next_function.expect(concat!("the MPI library has no ", $symbol));
                // SAFETY: the application's arguments are forwarded unchanged.
                unsafe { $wrapper(|| next_function($($parameter),*)) }
            }
        };
    };
}

type ArgvPointer = *mut *mut *mut c_char;

define_wrapper!("MPI_Init", (argc: *mut c_int, argv: ArgvPointer) -> c_int => initialize);
define_wrapper!("MPI_Init_thread", (argc: *mut c_int, argv: ArgvPointer, required: c_int, provided: *mut c_int) -> c_int => initialize);
define_wrapper!("MPI_Finalize", () -> c_int => finalize);
// A profiler that precedes the runtime in link order, such as Darshan, calls these directly.
define_wrapper!("PMPI_Init", (argc: *mut c_int, argv: ArgvPointer) -> c_int => initialize_from_pmpi);
define_wrapper!("PMPI_Init_thread", (argc: *mut c_int, argv: ArgvPointer, required: c_int, provided: *mut c_int) -> c_int => initialize_from_pmpi);
define_wrapper!("PMPI_Finalize", () -> c_int => finalize);
define_wrapper!("MPI_Comm_free", (comm: *mut MPI_Comm) -> c_int => make_free_wrapper(read_comm(comm)));
define_wrapper!("MPI_Comm_disconnect", (comm: *mut MPI_Comm) -> c_int => make_free_wrapper(read_comm(comm)));

macro_rules! define_fortran_wrappers {
    ($($name:literal ($($parameter:ident)*) => $wrapper:expr;)*) => {$(
        define_wrapper!(concat!($name, "_"), ($($parameter: Argument),*) -> () => $wrapper);
        define_wrapper!(concat!($name, "__"), ($($parameter: Argument),*) -> () => $wrapper);
        define_wrapper!(concat!($name, "_f08_"), ($($parameter: Argument),*) -> () => $wrapper);
    )*};
}

define_fortran_wrappers! {
    "mpi_init" (error) => initialize;
    "mpi_init_thread" (required provided error) => initialize;
    "mpi_finalize" (error) => finalize;
    "mpi_comm_free" (comm error) => make_free_wrapper(fortran::convert_comm(comm));
    "mpi_comm_disconnect" (comm error) => make_free_wrapper(fortran::convert_comm(comm));
}
