//! The symbols that the progress hints of `include/colltune.h` call. That header documents them.

use std::ffi::c_int;
use std::ptr;

use colltune::collectives::collective::Collective::{self, Allgather, Gather, Scatter};
use colltune::runtime::interpose::{TypedBuffer, hints};
use mpi::ffi::{MPI_Comm, MPI_Datatype};

#[unsafe(no_mangle)]
unsafe extern "C" fn colltune_runtime_begin(comm: MPI_Comm) {
    // SAFETY: the application's arguments are forwarded unchanged.
    unsafe { hints::mark_phase_start(comm) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn colltune_runtime_progress(fraction: f64, comm: MPI_Comm) -> c_int {
    // SAFETY: the application's arguments are forwarded unchanged.
    unsafe { hints::report_progress(comm, fraction) }
        .is_err()
        .into()
}

/// `collective` is a `colltune_collective`.
#[unsafe(no_mangle)]
unsafe extern "C" fn colltune_runtime_prepare(
    collective: c_int,
    count: c_int,
    datatype: MPI_Datatype,
    root: c_int,
    comm: MPI_Comm,
) -> c_int {
    const COLLECTIVES: [Collective; 3] = [Allgather, Gather, Scatter];
    let Some(&collective) = COLLECTIVES.get(collective as usize) else {
        return 1;
    };
    let root = if collective.has_root() { root } else { 0 };
    let block = TypedBuffer::new(ptr::null(), count, datatype);
    // SAFETY: the application's arguments are forwarded unchanged.
    unsafe { hints::announce_call(comm, collective, block, root) }
        .is_err()
        .into()
}
