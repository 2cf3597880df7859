//! Estimated arrival times, quantized so that all ranks compute identical plans.

use std::sync::Arc;

use itertools::Itertools;

use crate::collectives::collective::Collective;
use crate::collectives::schedule::{InFlightLimits, MAX_WINDOW};

/// A latency-bandwidth model of one message. Integer units make plans independent of floating-point
/// rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageCost {
    pub latency_ns: u64,
    pub picoseconds_per_byte: u64,
}

impl MessageCost {
    /// `latency` and `time_per_byte` are in seconds.
    pub fn new(latency: f64, time_per_byte: f64) -> Self {
        Self {
            latency_ns: (latency * 1e9).round() as u64,
            picoseconds_per_byte: (time_per_byte * 1e12).round() as u64,
        }
    }

    /// Returns the time to send `bytes`, at least 1 ns.
    pub fn estimate_time_ns(self, bytes: usize) -> u64 {
        let transfer = self.picoseconds_per_byte.saturating_mul(bytes as u64) / 1000;
        self.latency_ns.saturating_add(transfer).max(1)
    }
}

/// Each rank's estimated delay after the first arrival, rounded to integer steps. A step is the
/// time to send one rank's block; finer differences cannot be exploited and would only cause plan
/// cache misses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ArrivalEstimates {
    delay_steps: Arc<[u32]>,
    order: Arc<[usize]>,
    step_ns: u64,
    message_cost: MessageCost,
    has_background_progress: bool,
}

impl ArrivalEstimates {
    /// `bytes` is the message size as in
    /// [`Call::bytes`](crate::collectives::schedule::Call::bytes), and `arrivals` holds each rank's
    /// arrival time in seconds on a common clock.
    pub fn new(
        collective: Collective,
        bytes: usize,
        arrivals: &[f64],
        message_cost: MessageCost,
    ) -> Self {
        let block_count = if collective.is_reduction() {
            arrivals.len()
        } else {
            1
        };
        let step_ns = message_cost.estimate_time_ns(bytes / block_count);
        let first = arrivals.iter().copied().fold(f64::INFINITY, f64::min);
        let steps = |arrival: &f64| ((arrival - first) * 1e9 / step_ns as f64).round() as u32;
        Self::from_steps(arrivals.iter().map(steps).collect(), step_ns, message_cost)
    }

    /// Creates estimates for a network on which every message takes one step, regardless of size.
    pub fn from_unit_delays(steps: &[u32]) -> Self {
        let message_cost = MessageCost::new(1e-6, 0.0);
        let first = steps.iter().copied().min().unwrap_or(0);
        let steps = steps.iter().map(|step| step - first).collect();
        Self::from_steps(steps, message_cost.latency_ns, message_cost)
    }

    fn from_steps(delay_steps: Arc<[u32]>, step_ns: u64, message_cost: MessageCost) -> Self {
        let order = (0..delay_steps.len())
            .sorted_by_key(|&rank| delay_steps[rank])
            .collect();
        Self {
            delay_steps,
            order,
            step_ns,
            message_cost,
            has_background_progress: true,
        }
    }

    pub fn balanced(rank_count: usize) -> Self {
        Self::from_unit_delays(&vec![0; rank_count])
    }

    /// Marks this rank as unable to run steps before it arrives, so that it skips staging copies.
    /// Its messages are unchanged, so ranks may differ in this setting.
    pub fn without_background_progress(self) -> Self {
        Self {
            has_background_progress: false,
            ..self
        }
    }

    pub fn has_background_progress(&self) -> bool {
        self.has_background_progress
    }

    /// The delay of the last rank.
    pub fn skew_in_steps(&self) -> u32 {
        self.delay_steps.iter().copied().max().unwrap_or(0)
    }

    /// Returns each rank's delay, in units of the time to send a message of `bytes`.
    pub fn delays_in_messages(&self, bytes: usize) -> Vec<u64> {
        let message_ns = self.message_cost.estimate_time_ns(bytes);
        let delay = |&steps: &u32| self.step_ns.saturating_mul(steps.into());
        let rounded = |delay: u64| delay.saturating_add(message_ns / 2) / message_ns;
        self.delay_steps.iter().map(delay).map(rounded).collect()
    }

    /// Returns limits for a reduction pipeline with segments of `bytes`: just enough steps in
    /// flight to hide the latency. With more, a lagging rank would reduce all its pending segments
    /// before forwarding any, and so would each later rank.
    pub(super) fn compute_pipeline_limits(&self, bytes: usize) -> InFlightLimits {
        let latency = self.message_cost.latency_ns;
        let transfer = self.message_cost.estimate_time_ns(bytes) - latency;
        let in_flight = (2 * latency).checked_div(transfer).unwrap_or(0);
        InFlightLimits {
            window: (4 + 2 * in_flight).min(MAX_WINDOW as u64) as usize,
            ..InFlightLimits::default()
        }
    }

    /// The ranks sorted by arrival, then by rank.
    pub fn order(&self) -> &Arc<[usize]> {
        &self.order
    }
}
