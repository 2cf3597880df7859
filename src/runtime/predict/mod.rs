//! Predicts when ranks will arrive, and runs arrival-aware algorithms on that prediction.
//!
//! For each monitored call, every rank sends exactly one [`ArrivalReport`]: an estimate at its
//! progress hint, or else its actual arrival time when it enters the call. A rank that sent a hint
//! waits for all reports, and if every rank sent a hint, they plan from those. Otherwise all ranks
//! plan from the reports of earlier calls. So all ranks run the same plan, whatever hints and
//! announcements they make or omit.

mod group;
mod hints;
mod history;
mod lazy;
mod monitor;
mod pre_arrival;
mod recorder;
mod reports;

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;

use anyhow::{Result, ensure};
use group::ArrivalGroup;
pub use hints::check_fraction;
use history::DelayHistory;
pub use lazy::LazyPredictor;
use monitor::{ArrivalMonitor, CallClass, estimate_if_skewed};
use mpi::ffi::MPI_Comm;
use mpi::topology::Communicator;
use pre_arrival::{
    Announcement, HintedCall, compute_delays_ns, compute_fingerprint, plan_with_arrivals,
};
pub use recorder::ArrivalRecorder;
use reports::{ArrivalAllgather, ArrivalReport};
use rustc_hash::FxHashMap;

use crate::collectives::algorithms::arrival::{ArrivalEstimates, MessageCost};
use crate::collectives::algorithms::{Algorithm, WaitMode};
use crate::collectives::layout::Layout;
use crate::runtime::clock::Clock;
use crate::runtime::engine::{BufferBytes, Engine, Operation};

/// Each rank sends its report to all others. Above this size, that costs more than planning saves.
pub const MAX_RANKS: usize = 4096;
/// The minimum interval between clock refreshes, in message latencies. One takes a few hundred.
const LATENCIES_BETWEEN_REFRESHES: i64 = 100_000;
const ENGINE_ABORTS_MESSAGE: &str = "the predictor's engine aborts on error";

/// One rank's predictor for one communicator. It calls MPI, so it is not `Send`.
pub struct ArrivalPredictor {
    monitors: Box<[ArrivalMonitor]>,
    /// Includes calls that were not monitored.
    call_count: u64,
    phase_start_ns: Option<i64>,
    announcement: Option<Announcement>,
    /// The class of the call that followed the latest hints.
    hinted_class: Option<CallClass>,
    /// Whether a hint has sent this rank's report for the next monitored call.
    has_sent_hint: bool,
    /// Whether this rank has sent its final report.
    is_closing: bool,
    helper_thread: Option<JoinHandle<()>>,
    /// The reports of the previous monitored call, which are added to the history at the next one.
    previous_reports: Option<(CallClass, ArrivalAllgather)>,
    histories: FxHashMap<CallClass, DelayHistory>,
    clock: Clock,
    last_refresh_ns: i64,
    message_cost: MessageCost,
    layout: Layout,
    shared: Arc<Mutex<HelperState>>,
    group: ArrivalGroup,
    not_send: PhantomData<*const ()>,
}

/// The state shared with the helper thread. It has its own engine, because the application may make
/// other calls while the helper thread runs.
struct HelperState {
    engine: Engine,
    hinted_call: Option<HintedCall>,
}

// SAFETY: the engine owns the memory that it points to, and a helper thread is started only under
// `MPI_THREAD_MULTIPLE`.
unsafe impl Send for HelperState {}

impl HelperState {
    fn run_pre_arrival_steps(&mut self, message_cost: MessageCost, wait_mode: WaitMode) {
        if let Some(hinted_call) = &mut self.hinted_call {
            hinted_call.run_pre_arrival_steps(&mut self.engine, message_cost, wait_mode);
        }
    }
}

impl ArrivalPredictor {
    /// Collective over an intra-communicator: synchronizes the clocks and measures the message
    /// cost.
    pub fn new(comm: &(impl Communicator + ?Sized)) -> Result<Self> {
        ensure!(
            !comm.test_inter(),
            "arrival prediction does not support inter-communicators"
        );
        // SAFETY: the borrow keeps the communicator valid.
        unsafe { Self::from_raw(comm.as_raw()) }
    }

    /// # Safety
    /// `comm` is a valid intra-communicator.
    pub unsafe fn from_raw(comm: MPI_Comm) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        let (group, mut engine) = unsafe { (ArrivalGroup::new(comm)?, Engine::from_raw(comm)?) };
        ensure!(
            group.channel.rank_count() <= MAX_RANKS,
            "arrival prediction supports at most {MAX_RANKS} ranks"
        );
        // After a mismatch, the ranks' report sequences cannot be resynchronized.
        engine.enable_abort_on_error();
        let shared = HelperState {
            engine,
            hinted_call: None,
        };
        Ok(Self {
            monitors: vec![ArrivalMonitor::default(); CallClass::COUNT].into(),
            call_count: 0,
            phase_start_ns: None,
            announcement: None,
            hinted_class: None,
            has_sent_hint: false,
            is_closing: false,
            helper_thread: None,
            previous_reports: None,
            histories: FxHashMap::default(),
            message_cost: group.measure_message_cost(),
            clock: Clock::synchronize(&group.channel),
            last_refresh_ns: 0,
            layout: shared.engine.layout().clone(),
            shared: Arc::new(Mutex::new(shared)),
            group,
            not_send: PhantomData,
        })
    }

    /// Collective: runs the call with an arrival-aware algorithm. If no skew is predicted or the
    /// algorithm is not applicable, returns `false` on all ranks, and the caller must make the
    /// call. The buffers are as for [`Engine::run`].
    pub fn run(
        &mut self,
        algorithm: &Algorithm,
        operation: &Operation,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<bool> {
        let call = operation.to_call(&self.layout, self.group.channel.rank());
        BufferBytes::from_call(&call).check_lengths(input, output)?;
        // SAFETY: the borrowed buffers are long enough and disjoint.
        Ok(unsafe { self.execute(algorithm, operation, input.as_ptr(), output.as_mut_ptr()) })
    }

    /// Returns whether monitoring is paused for the call's class. If so, the call is counted, and
    /// the caller must make it with another algorithm.
    #[inline]
    pub fn skip_if_paused(&mut self, operation: &Operation) -> bool {
        let class = CallClass::new(operation.collective, operation.bytes());
        if self.has_sent_hint {
            self.hinted_class.get_or_insert(class);
        }
        let is_skipped = self.monitors[class.0].skip_if_paused();
        self.call_count += u64::from(is_skipped);
        is_skipped
    }

    /// [`Self::run`] on raw buffers.
    ///
    /// # Safety
    /// The buffers hold the call's [`BufferBytes`] and do not overlap.
    pub unsafe fn execute(
        &mut self,
        algorithm: &Algorithm,
        operation: &Operation,
        input: *const u8,
        output: *mut u8,
    ) -> bool {
        if self.skip_if_paused(operation) {
            return false;
        }
        self.call_count += 1;
        let class = CallClass::new(operation.collective, operation.bytes());
        let mut reports = self.ensure_report_sent(Some(compute_fingerprint(algorithm, operation)));
        let common_time_ns = self.record_previous_reports();
        let is_started = reports.started_estimates.is_some();
        let estimates = (reports.started_estimates.take())
            .or_else(|| self.predict_arrivals(class, operation, &mut reports));
        let mut shared = lock_state(&self.shared);
        let engine = &mut shared.engine;
        let plan = estimates
            .and_then(|estimates| plan_with_arrivals(engine, algorithm, operation, &estimates));
        let result = match &plan {
            // SAFETY: guaranteed by the caller.
            Some(plan) if is_started => unsafe { engine.execute_post_arrival(plan, input, output) },
            // SAFETY: guaranteed by the caller.
            Some(plan) => unsafe { engine.execute(plan, input, output) },
            None => Ok(()),
        };
        result.expect(ENGINE_ABORTS_MESSAGE);
        drop(shared);
        self.finish_call(class, operation, reports.allgather, plan.is_some());
        self.refresh_clock_if_due(common_time_ns);
        plan.is_some()
    }

    /// Sends this rank's report unless a hint already has, and drains a started call whose
    /// fingerprint differs from `call_fingerprint`.
    fn ensure_report_sent(&mut self, call_fingerprint: Option<u64>) -> CallReports {
        self.join_helper_thread();
        let mut shared = lock_state(&self.shared);
        shared.run_pre_arrival_steps(self.message_cost, WaitMode::Spin);
        let is_hinted = std::mem::take(&mut self.has_sent_hint);
        let (allgather, started_estimates) = match shared.hinted_call.take() {
            Some(mut hinted_call) => {
                let started_estimates = call_fingerprint.and_then(|call_fingerprint| {
                    hinted_call.take_started_estimates(call_fingerprint)
                });
                hinted_call.drain_started_call(&mut shared.engine);
                (hinted_call.allgather, started_estimates)
            }
            None => (self.send_arrival_report(), None),
        };
        CallReports {
            allgather,
            is_hinted,
            started_estimates,
        }
    }

    fn send_arrival_report(&self) -> ArrivalAllgather {
        let report = ArrivalReport {
            arrival_ns: self.clock.now(),
            hinted_call_number: 0,
            announced_fingerprint: 0,
        };
        ArrivalAllgather::start(&self.group.channel, report)
    }

    /// Adds the previous monitored call to the history. Returns its earliest arrival time, which is
    /// the same on all ranks.
    fn record_previous_reports(&mut self) -> Option<i64> {
        let (class, mut allgather) = self.previous_reports.take()?;
        let reports = allgather.wait(WaitMode::Spin);
        self.histories
            .entry(class)
            .or_default()
            .push(compute_delays_ns(reports));
        reports.iter().map(|report| report.arrival_ns).min()
    }

    fn predict_arrivals(
        &self,
        class: CallClass,
        operation: &Operation,
        reports: &mut CallReports,
    ) -> Option<ArrivalEstimates> {
        let hints = (reports.is_hinted)
            .then(|| reports.allgather.wait(WaitMode::Spin))
            .filter(|hints| {
                hints
                    .iter()
                    .all(|hint| hint.hinted_call_number == self.call_count)
            })
            .map(compute_delays_ns);
        let delays = (hints.as_deref()).or_else(|| self.histories.get(&class)?.forecast())?;
        estimate_if_skewed(operation, delays, self.message_cost)
            .map(ArrivalEstimates::without_background_progress)
    }

    fn finish_call(
        &mut self,
        class: CallClass,
        operation: &Operation,
        mut allgather: ArrivalAllgather,
        has_run: bool,
    ) {
        // A rank that resumes computing with an incomplete allgather may delay the others' next
        // call. After a collective without a root, all ranks have sent their reports, so this wait
        // is short.
        if has_run && !operation.collective.has_root() {
            allgather.wait(WaitMode::Spin);
        }
        allgather.poll();
        self.previous_reports = Some((class, allgather));
        let monitor = &mut self.monitors[class.0];
        if has_run {
            *monitor = ArrivalMonitor::default();
        } else {
            monitor.record_miss(
                operation.bytes(),
                self.layout.rank_count(),
                self.message_cost,
            );
        }
    }

    /// A refresh synchronizes the ranks, so it follows the call, whose skew it would otherwise
    /// remove.
    fn refresh_clock_if_due(&mut self, common_time_ns: Option<i64>) {
        let interval_ns = LATENCIES_BETWEEN_REFRESHES * self.message_cost.latency_ns as i64;
        let is_due =
            |&now: &i64| self.clock.is_stale_at(now) && now > self.last_refresh_ns + interval_ns;
        if let Some(now) = common_time_ns.filter(is_due) {
            self.clock.refresh(&self.group.channel);
            self.last_refresh_ns = now;
        }
    }

    /// Collective: clears the history and the monitors, before a new program phase.
    pub fn reset_history(&mut self) {
        self.record_previous_reports();
        self.histories.clear();
        self.monitors.fill(ArrivalMonitor::default());
    }

    /// Identical on all ranks, and unique among predictors and recorders.
    pub fn id(&self) -> i64 {
        self.group.id
    }

    /// Starts closing without blocking. Returns whether [`ArrivalPredictor::close`] would now
    /// return immediately.
    pub fn try_close(&mut self) -> bool {
        self.send_final_report();
        let has_previous_reports = self
            .previous_reports
            .as_mut()
            .is_none_or(|(_, allgather)| allgather.poll());
        let is_hint_complete =
            || (lock_state(&self.shared).hinted_call.as_mut()).is_some_and(HintedCall::is_complete);
        self.helper_thread
            .as_ref()
            .is_none_or(JoinHandle::is_finished)
            && is_hint_complete()
            && has_previous_reports
    }

    /// Collective: completes the communication that hints and announcements have started.
    pub fn close(mut self) {
        self.ensure_report_sent(None).allgather.wait(WaitMode::Spin);
        self.record_previous_reports();
    }
}

/// The state of a monitored call's reports when this rank enters the call.
struct CallReports {
    allgather: ArrivalAllgather,
    /// Whether this rank's report came from a hint, in which case all reports have arrived.
    is_hinted: bool,
    /// Set if the call's pre-arrival steps have run.
    started_estimates: Option<ArrivalEstimates>,
}

fn lock_state(shared: &Mutex<HelperState>) -> MutexGuard<'_, HelperState> {
    shared
        .lock()
        .expect("a panic in the helper thread is propagated when it is joined")
}
