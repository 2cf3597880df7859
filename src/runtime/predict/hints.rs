//! Progress hints, with which an application reports on the compute phase before a call.

use std::thread::{self, JoinHandle};

use anyhow::{Result, ensure};

use super::monitor::CallClass;
use super::pre_arrival::{Announcement, HintedCall, compute_fingerprint};
use super::reports::{ArrivalAllgather, ArrivalReport};
use super::{ArrivalPredictor, HelperState, lock_state};
use crate::collectives::algorithms::{Algorithm, WaitMode};
use crate::runtime::engine::Operation;

/// Caps a predicted phase at one day, so that sums of delays cannot overflow.
const MAX_PHASE_NS: f64 = 86_400e9;

impl ArrivalPredictor {
    /// Marks the start of the compute phase before the next call.
    pub fn mark_phase_start(&mut self) {
        self.phase_start_ns = Some(self.clock.now());
    }

    /// Announces the next call, before [`Self::report_progress`]. If all ranks do so under
    /// `MPI_THREAD_MULTIPLE`, the algorithm's pre-arrival steps overlap with their computation.
    pub fn announce_call(&mut self, algorithm: &Algorithm, operation: &Operation) {
        let can_start_early = algorithm.family().has_pre_arrival_steps && is_thread_multiple();
        self.announcement = can_start_early.then(|| Announcement {
            algorithm: algorithm.clone(),
            operation: *operation,
        });
    }

    /// Reports that `fraction` of the phase since [`Self::mark_phase_start`] is complete. Does not
    /// block. Only the first report of a phase is used.
    pub fn report_progress(&mut self, fraction: f64) -> Result<()> {
        check_fraction(fraction)?;
        let (Some(phase_start_ns), announcement) =
            (self.phase_start_ns.take(), self.announcement.take())
        else {
            return Ok(());
        };
        let is_paused = |class: CallClass| self.monitors[class.0].is_paused();
        if self.has_sent_hint || self.is_closing || self.hinted_class.is_some_and(is_paused) {
            return Ok(());
        }
        let phase_ns = (self.clock.now() - phase_start_ns) as f64 / fraction;
        let report = ArrivalReport {
            arrival_ns: phase_start_ns + phase_ns.clamp(0.0, MAX_PHASE_NS) as i64,
            hinted_call_number: self.call_count + 1,
            announced_fingerprint: (announcement.as_ref()).map_or(0, |call| {
                compute_fingerprint(&call.algorithm, &call.operation)
            }),
        };
        let allgather = ArrivalAllgather::start(&self.group.channel, report);
        lock_state(&self.shared).hinted_call = Some(HintedCall::new(allgather, announcement));
        (self.has_sent_hint, self.hinted_class) = (true, None);
        if is_thread_multiple() {
            let (shared, message_cost) = (self.shared.clone(), self.message_cost);
            let work =
                move || lock_state(&shared).run_pre_arrival_steps(message_cost, WaitMode::Sleep);
            // If no thread can be spawned, the same work is done when the call is made.
            self.helper_thread = thread::Builder::new()
                .name("colltune".into())
                .spawn(work)
                .ok();
        }
        Ok(())
    }

    /// Sends this rank's report for a call that may never be made, so that the helper threads of
    /// ranks that sent a hint for it can exit. Does not block. Later hints are ignored.
    pub fn send_final_report(&mut self) {
        self.is_closing = true;
        if self.helper_thread.is_none() {
            let send_report = || HintedCall::new(self.send_arrival_report(), None);
            lock_state(&self.shared)
                .hinted_call
                .get_or_insert_with(send_report);
        }
    }

    /// Joins the helper thread and completes any call that it started. With a helper thread, this
    /// waits for every rank's report; with a started call, it is collective.
    pub fn stop_helper_thread(&mut self) {
        self.join_helper_thread();
        let HelperState {
            engine,
            hinted_call,
        } = &mut *lock_state(&self.shared);
        if let Some(hinted_call) = hinted_call {
            hinted_call.cancel_announcement(engine, self.message_cost);
        }
    }

    pub(super) fn join_helper_thread(&mut self) {
        if let Some(Err(panic)) = self.helper_thread.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

/// Whether a helper thread may call MPI concurrently with the application.
fn is_thread_multiple() -> bool {
    mpi::environment::threading_support() == mpi::Threading::Multiple
}

/// Rejects a `fraction` outside (0, 1].
pub fn check_fraction(fraction: f64) -> Result<()> {
    ensure!(
        fraction > 0.0 && fraction <= 1.0,
        "progress fraction must be in (0, 1], got {fraction}"
    );
    Ok(())
}
