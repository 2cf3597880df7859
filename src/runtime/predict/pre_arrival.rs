//! Runs the pre-arrival steps of an announced call, before the rank enters that call.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::ENGINE_ABORTS_MESSAGE;
use super::monitor::estimate_if_skewed;
use super::reports::{ArrivalAllgather, ArrivalReport};
use crate::collectives::algorithms::arrival::{ArrivalEstimates, MessageCost};
use crate::collectives::algorithms::{Algorithm, PlanningContext, WaitMode};
use crate::runtime::engine::{Engine, Operation, Plan};

/// A call that the application has announced.
#[derive(Clone)]
pub struct Announcement {
    pub algorithm: Algorithm,
    pub operation: Operation,
}

/// A non-zero hash of the arguments that determine a call's messages.
pub fn compute_fingerprint(algorithm: &Algorithm, operation: &Operation) -> u64 {
    FxBuildHasher.hash_one((algorithm, operation.bytes(), operation.root)) | 1
}

/// The work that a progress hint starts. It runs in the helper thread, or else when the call is
/// made.
pub struct HintedCall {
    pub allgather: ArrivalAllgather,
    announcement: Option<Announcement>,
    /// The announced call, once all ranks have started it, and the estimates used to plan it.
    started_call: Option<(Announcement, ArrivalEstimates)>,
}

impl HintedCall {
    pub fn new(allgather: ArrivalAllgather, announcement: Option<Announcement>) -> Self {
        Self {
            allgather,
            announcement,
            started_call: None,
        }
    }

    /// Waits for all reports, and runs the pre-arrival steps if all ranks announced the same call.
    pub fn run_pre_arrival_steps(
        &mut self,
        engine: &mut Engine,
        message_cost: MessageCost,
        wait_mode: WaitMode,
    ) {
        let reports = self.allgather.wait(wait_mode);
        let get_call_key =
            |report: &ArrivalReport| (report.hinted_call_number, report.announced_fingerprint);
        let all_agree = reports
            .iter()
            .all(|report| get_call_key(report) == get_call_key(&reports[0]));
        let Some(call) = self.announcement.take().filter(|_| all_agree) else {
            return;
        };
        let Some(estimates) =
            estimate_if_skewed(&call.operation, &compute_delays_ns(reports), message_cost)
        else {
            return;
        };
        if let Some(plan) = plan_with_arrivals(engine, &call.algorithm, &call.operation, &estimates)
        {
            engine
                .execute_pre_arrival(&plan)
                .expect(ENGINE_ABORTS_MESSAGE);
            self.started_call = Some((call, estimates));
        }
    }

    /// Whether all reports have arrived and no call is announced or started. Does not block.
    pub fn is_complete(&mut self) -> bool {
        self.allgather.poll() && self.announcement.is_none() && self.started_call.is_none()
    }

    /// The estimates of the started call, if it has the fingerprint `call_fingerprint`.
    pub fn take_started_estimates(&mut self, call_fingerprint: u64) -> Option<ArrivalEstimates> {
        let is_match = |(started, _): &mut (Announcement, _)| {
            compute_fingerprint(&started.algorithm, &started.operation) == call_fingerprint
        };
        Some(self.started_call.take_if(is_match)?.1)
    }

    /// Completes the announced call on dummy data, if the ranks have started it or are about to.
    pub fn cancel_announcement(&mut self, engine: &mut Engine, message_cost: MessageCost) {
        if self.announcement.is_some() {
            self.run_pre_arrival_steps(engine, message_cost, WaitMode::Spin);
        }
        self.drain_started_call(engine);
    }

    /// Collective: completes a call that was started but never made. Its receives cannot be
    /// canceled, so it runs on zero-filled buffers.
    pub fn drain_started_call(&mut self, engine: &mut Engine) {
        let Some((call, estimates)) = self.started_call.take() else {
            return;
        };
        if let Some(plan) = plan_with_arrivals(engine, &call.algorithm, &call.operation, &estimates)
        {
            let bytes = plan.buffer_bytes();
            let (input, mut output) = (vec![0; bytes.input], vec![0; bytes.output]);
            // SAFETY: the buffers are as long as the plan needs.
            unsafe { engine.execute_post_arrival(&plan, input.as_ptr(), output.as_mut_ptr()) }
                .expect(ENGINE_ABORTS_MESSAGE);
        }
    }
}

/// Returns `None` on all ranks if the algorithm is not applicable. An invalid call also gives
/// `None`, and is rejected later by the fallback path.
pub fn plan_with_arrivals(
    engine: &mut Engine,
    algorithm: &Algorithm,
    operation: &Operation,
    estimates: &ArrivalEstimates,
) -> Option<Arc<Plan>> {
    let context = PlanningContext {
        arrivals: Some(estimates.clone()),
        ..PlanningContext::default()
    };
    engine
        .compile_plan(algorithm, operation, None, &context)
        .ok()?
}

/// Each rank's delay after the earliest arrival.
pub fn compute_delays_ns(reports: &[ArrivalReport]) -> Vec<i64> {
    let arrivals = reports.iter().map(|report| report.arrival_ns);
    let earliest_ns = arrivals.clone().min().unwrap_or(0);
    arrivals.map(|arrival| arrival - earliest_ns).collect()
}
