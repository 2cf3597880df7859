//! Manages the lifetimes of each communicator's predictor and recorder.
//!
//! Closing either is collective, but applications rely on `MPI_Comm_free` not blocking. Those of a
//! freed communicator are therefore kept until they can close without blocking, or until
//! `MPI_Finalize`.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{mem, ptr};

use mpi::ffi::MPI_Comm;

use super::comm_state::CommState;
use super::process::{self, SETTINGS};
use crate::collectives::arrivals::{ArrivalTrace, TracedCall};
use crate::runtime::channel::allgather_with_pmpi;
use crate::runtime::diagnostics::print_diagnostic;
use crate::runtime::predict::{ArrivalPredictor, ArrivalRecorder};

/// Limits memory use, since every recorder is kept until `MPI_Finalize`.
const MAX_RECORDERS: usize = 32;

enum PendingClose {
    Predictor(Box<ArrivalPredictor>),
    Recorder(Box<ArrivalRecorder>),
}

struct ArrivalRegistry {
    live_states: BTreeSet<*mut CommState>,
    pending_closes: Vec<PendingClose>,
}

// SAFETY: the state pointers are dereferenced only in `MPI_Finalize`, when no other MPI call runs.
unsafe impl Send for ArrivalRegistry {}

fn lock_registry() -> MutexGuard<'static, ArrivalRegistry> {
    static REGISTRY: Mutex<ArrivalRegistry> = Mutex::new(ArrivalRegistry {
        live_states: BTreeSet::new(),
        pending_closes: Vec::new(),
    });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn is_recording() -> bool {
    SETTINGS.record_arrivals.is_some()
}

pub(super) fn close_at_finalize() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| process::register_finalize_callback(close_all));
}

/// Collective: registers `state` for closing at `MPI_Finalize`, and returns a recorder if recording
/// is enabled. Only communicators whose rank 0 is world rank 0 are recorded, since it writes the
/// trace.
///
/// # Safety
/// `comm` is the state's valid intra-communicator, and the state is unregistered before it is
/// dropped. `state` comes from `Box::into_raw`: a pointer derived from a reference would not
/// outlive that reference.
pub(super) unsafe fn register_state(
    state: *mut CommState,
    comm: MPI_Comm,
) -> Option<Box<ArrivalRecorder>> {
    static RECORDER_COUNT: AtomicUsize = AtomicUsize::new(0);
    close_at_finalize();
    lock_registry().live_states.insert(state);
    if !is_recording() {
        return None;
    }
    let can_write_trace =
        process::get_world_rank() == Some(0) && RECORDER_COUNT.load(Relaxed) < MAX_RECORDERS;
    // SAFETY: guaranteed by the caller.
    unsafe {
        if allgather_with_pmpi(comm, u8::from(can_write_trace)).1[0] == 0 {
            return None;
        }
        RECORDER_COUNT.fetch_add(1, Relaxed);
        ArrivalRecorder::from_raw(comm).ok().map(Box::new)
    }
}

/// Takes ownership of a freed communicator's predictor and recorder. Does not block.
pub(super) fn unregister_state(state: &mut CommState) {
    let mut pending_closes = {
        let mut registry = lock_registry();
        registry.live_states.remove(&ptr::from_mut(state));
        mem::take(&mut registry.pending_closes)
    };
    pending_closes.extend(take_pending_closes(state));
    for mut pending_close in pending_closes {
        let is_closed = match &mut pending_close {
            PendingClose::Predictor(predictor) => predictor.try_close(),
            PendingClose::Recorder(_) => false,
        };
        if !is_closed {
            lock_registry().pending_closes.push(pending_close);
        }
    }
}

fn take_pending_closes(state: &mut CommState) -> impl Iterator<Item = PendingClose> + use<> {
    let predictor = state
        .dispatcher()
        .and_then(|dispatcher| dispatcher.selector.predictor.take_predictor());
    let recorder = state.recorder.take().map(PendingClose::Recorder);
    predictor
        .map(PendingClose::Predictor)
        .into_iter()
        .chain(recorder)
}

/// Joins the predictors' helper threads, since no other thread may be in MPI during `MPI_Finalize`.
/// The predictors are kept for collectives in the application's attribute callbacks.
///
/// # Safety
/// No other application thread is in MPI.
pub(super) unsafe fn join_helper_threads() {
    let mut registry = lock_registry();
    let ArrivalRegistry {
        live_states,
        pending_closes,
    } = &mut *registry;
    let running = live_states.iter().filter_map(|&state| {
        // SAFETY: a state is unregistered before it is dropped.
        unsafe { &mut *state }
            .dispatcher()?
            .selector
            .predictor
            .get_if_running()
    });
    let unregistered = pending_closes
        .iter_mut()
        .filter_map(|pending_close| match pending_close {
            PendingClose::Predictor(predictor) => Some(&mut **predictor),
            PendingClose::Recorder(_) => None,
        });
    let mut predictors: Vec<_> = running.chain(unregistered).collect();
    for predictor in &mut predictors {
        predictor.send_final_report();
    }
    // A late rank's helper thread may be waiting for the other ranks' part of an announced call.
    predictors.sort_by_key(|predictor| predictor.id());
    predictors
        .into_iter()
        .for_each(ArrivalPredictor::stop_helper_thread);
}

fn close_all() {
    let live_states = mem::take(&mut lock_registry().live_states);
    let mut pending_closes = mem::take(&mut lock_registry().pending_closes);
    // SAFETY: a state is unregistered before it is dropped.
    pending_closes.extend(
        live_states
            .into_iter()
            .flat_map(|state| take_pending_closes(unsafe { &mut *state })),
    );
    pending_closes.sort_by_key(|pending_close| match pending_close {
        PendingClose::Predictor(predictor) => predictor.id(),
        PendingClose::Recorder(recorder) => recorder.id(),
    });
    let mut recordings = Vec::new();
    for pending_close in pending_closes {
        match pending_close {
            PendingClose::Predictor(predictor) => predictor.close(),
            PendingClose::Recorder(recorder) => {
                recordings.push((recorder.start_time(), recorder.close()))
            }
        }
    }
    recordings.sort_by_key(|(start, _)| *start);
    write_trace(
        recordings
            .into_iter()
            .flat_map(|(_, calls)| calls)
            .collect(),
    );
}

fn write_trace(calls: Vec<TracedCall>) {
    if let (Some(path), Some(0)) = (&SETTINGS.record_arrivals, process::get_world_rank())
        && let Err(error) = ArrivalTrace::new(calls).and_then(|trace| trace.write(path))
    {
        print_diagnostic(format_args!("no arrivals were recorded: {error:#}"));
    }
}
