//! Passes a program's progress hints to its communicator's predictor.

use anyhow::{Context, Result, ensure};
use mpi::ffi::MPI_Comm;

use super::arguments::TypedBuffer;
use super::communicators;
use crate::collectives::collective::Collective;
use crate::collectives::reduction::{Datatype, Op};
use crate::runtime::engine::Operation;
use crate::runtime::predict::check_fraction;

/// Marks the start of the compute phase before the next arrival-aware call on `comm`.
///
/// # Safety
/// `comm` is valid or null, and no other thread is in a collective or a progress hint on it.
pub unsafe fn mark_phase_start(comm: MPI_Comm) {
    // SAFETY: guaranteed by the caller.
    if let Some(dispatcher) = unsafe { communicators::find_dispatcher(comm) } {
        dispatcher.selector.predictor.mark_phase_start();
    }
}

/// Reports that `fraction` of the compute phase is complete.
///
/// # Safety
/// As for [`mark_phase_start`].
pub unsafe fn report_progress(comm: MPI_Comm, fraction: f64) -> Result<()> {
    // SAFETY: guaranteed by the caller.
    match unsafe { communicators::find_dispatcher(comm) } {
        Some(dispatcher) => dispatcher.selector.predictor.report_progress(fraction),
        None => check_fraction(fraction),
    }
}

/// Announces the next call, with the count and datatype of one rank's `block`.
///
/// # Safety
/// As for [`mark_phase_start`], and the datatype is valid or null.
pub unsafe fn announce_call(
    comm: MPI_Comm,
    collective: Collective,
    block: TypedBuffer,
    root: i32,
) -> Result<()> {
    ensure!(root >= 0, "root {root} is negative");
    let operation = Operation {
        collective,
        // SAFETY: guaranteed by the caller.
        count: unsafe { block.bytes() }.context("count is negative, or datatype is null")?,
        datatype: Datatype::Uint8,
        op: Op::Sum,
        root: root as usize,
        in_place: false,
    };
    // SAFETY: guaranteed by the caller.
    let dispatcher = unsafe { communicators::find_dispatcher(comm) };
    dispatcher.map_or(Ok(()), |dispatcher| {
        dispatcher.selector.announce_call(&operation)
    })
}
