//! Dispatches the collective calls that the preload library intercepts in unmodified programs.
//!
//! To avoid deadlock, whether a call goes to the engine depends only on arguments that MPI requires
//! to be equal on all ranks: the communicator, the message size in bytes, the root, and a
//! reduction's datatype and operator. A rank with a derived datatype or a GPU buffer, which may
//! differ between ranks, [stages](staging) its data locally.

mod arguments;
mod arrivals;
mod comm_state;
mod communicators;
mod dispatcher;
mod dynamic_symbols;
mod gpu;
pub mod hints;
pub mod lifecycle;
mod process;
mod staging;
mod stats;
mod validation;

use std::ffi::c_int;
use std::time::Instant;

pub use arguments::{CollectiveArguments, ReceiveCounts, TypedBuffer};
pub use communicators::free_communicator;
use dispatcher::DispatchOutcome;
pub use dynamic_symbols::find_next_symbol;
use mpi::ffi::{self, MPI_Comm};

use crate::runtime::diagnostics::print_diagnostic;
use crate::runtime::engine::CallError;

/// Runs a collective in the engine, or by calling `call_library`. Returns the MPI error code.
///
/// # Safety
/// `arguments` are those of the MPI call that `call_library` makes. Significant handles are valid
/// or null, and the buffers are null or as long as the counts specify.
#[inline(always)]
pub unsafe fn intercept_collective(
    arguments: &CollectiveArguments,
    comm: MPI_Comm,
    call_library: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: guaranteed by the caller. MPI forbids concurrent collectives on one communicator.
    let is_complete = unsafe {
        match communicators::lookup_cached_dispatcher(comm) {
            Some(None) => Ok(false),
            Some(Some(dispatcher)) => {
                (dispatcher.dispatch_cached_call(arguments)).unwrap_or_else(|| {
                    Ok(!matches!(
                        dispatcher.dispatch_call(arguments)?,
                        DispatchOutcome::Library
                    ))
                })
            }
            None => return intercept_slow_path(arguments, comm, call_library),
        }
    };
    match is_complete {
        Ok(true) => 0,
        Ok(false) => call_library(),
        // SAFETY: the communicator has a dispatcher, so it is valid.
        Err(error) => unsafe { raise_error(comm, &error) },
    }
}

/// Calls the communicator's error handler, and returns the error code. A handler receives no
/// message, so the message is printed first, unless the handler is `MPI_ERRORS_RETURN`.
#[cold]
unsafe fn raise_error(comm: MPI_Comm, error: &CallError) -> c_int {
    // SAFETY: the caller guarantees `comm`, and the handler's reference is released once.
    unsafe {
        let mut handler = ffi::RSMPI_ERRORS_RETURN;
        ffi::PMPI_Comm_get_errhandler(comm, &mut handler);
        if handler != ffi::RSMPI_ERRORS_RETURN {
            print_diagnostic(error);
        }
        ffi::PMPI_Errhandler_free(&mut handler);
        ffi::PMPI_Comm_call_errhandler(comm, error.class);
    }
    error.class
}

#[inline(never)]
unsafe fn intercept_slow_path(
    arguments: &CollectiveArguments,
    comm: MPI_Comm,
    call_library: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let arrival_time = arrivals::is_recording().then(Instant::now);
        // Creating the state is collective, and the other ranks need not make a rejected call.
        if validation::is_rejected_on_comm(arguments, comm) {
            return call_library();
        }
        let Some(state) = communicators::get_or_create_state(comm) else {
            return call_library();
        };
        if let (Some(time), Some(recorder), Some(position)) =
            (arrival_time, &mut state.recorder, state.position)
            && let Some(bytes) = arguments.compute_message_bytes(position)
        {
            recorder.record_arrival(arguments.collective, bytes, time);
        }
        let timing = process::get_stats().map(|stats| (stats, Instant::now()));
        let outcome = state
            .dispatcher()
            .map_or(Ok(DispatchOutcome::Library), |dispatcher| {
                dispatcher.dispatch_call(arguments)
            });
        let (algorithm, error) = match outcome {
            Ok(DispatchOutcome::Library) => (None, call_library()),
            Ok(DispatchOutcome::Empty) => (None, 0),
            Ok(DispatchOutcome::Engine(algorithm)) => (Some(algorithm), 0),
            Err(error) => return raise_error(comm, &error),
        };
        if let Some((stats, start)) = timing.filter(|_| error == 0) {
            let time = start.elapsed();
            let bytes = state
                .position
                .and_then(|position| arguments.compute_message_bytes(position));
            stats.record(
                arguments.collective.name(),
                algorithm,
                bytes,
                state.layout_size,
                time,
            );
        }
        error
    }
}

/// Forwards a collective that the runtime does not implement, and records it for `--stats`.
/// `get_buffer` returns this rank's count and datatype, and is called only if the call succeeded.
///
/// # Safety
/// The datatype that `get_buffer` returns is valid.
#[inline(always)]
pub unsafe fn forward_to_pmpi(
    name: &'static str,
    get_buffer: impl FnOnce() -> Option<TypedBuffer>,
    call_library: impl FnOnce() -> c_int,
) -> c_int {
    let Some(stats) = process::get_stats() else {
        return call_library();
    };
    let start = Instant::now();
    let error = call_library();
    let time = start.elapsed();
    if error == 0 {
        // SAFETY: guaranteed by the caller.
        stats.record(
            name,
            None,
            get_buffer().and_then(|buffer| unsafe { buffer.bytes() }),
            None,
            time,
        );
    }
    error
}
