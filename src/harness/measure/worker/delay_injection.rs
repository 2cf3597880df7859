//! Delays each rank's call relative to the agreed start time, according to an arrival pattern.

use anyhow::Result;

use super::caller::CollectiveCaller;
use super::sync::RankSynchronizer;
use crate::collectives::arrivals::ArrivalPattern;
use crate::collectives::layout::Layout;

/// Minimum length of the simulated compute phase in start margins, so that its second half overlaps
/// the exchange of arrival estimates.
const MIN_PHASE_MARGINS: i64 = 8;
/// Absolute minimum length of that phase, so that the rank sleeps and the progress thread can run.
const MIN_PHASE_NS: i64 = 4_000_000;

#[derive(Clone)]
pub struct DelayInjector {
    pub pattern: ArrivalPattern,
    pub seed: u64,
    /// The latency of `default` in seconds, which scales relative patterns.
    pub balanced_latency: f64,
}

/// This rank's delay and the maximum over all ranks, for one repetition.
#[derive(Clone, Copy)]
pub struct InjectedDelay {
    local_ns: i64,
    max_ns: i64,
}

/// Times on the synchronized clock, in nanoseconds.
pub struct ArrivalTimes {
    pub actual: i64,
    pub scheduled: i64,
    /// Scheduled arrival of the last rank.
    pub last_scheduled: i64,
}

impl DelayInjector {
    pub fn compute_delays(&self, layout: &Layout, rank: usize, repetition: u64) -> InjectedDelay {
        let delays =
            (self.pattern).compute_delays(layout, self.seed, repetition, self.balanced_latency);
        let [local_ns, max_ns] = [delays[rank], delays.iter().copied().fold(0.0, f64::max)]
            .map(|seconds| (seconds * 1e9).round() as i64);
        InjectedDelay { local_ns, max_ns }
    }

    pub fn max_delay_ns(&self) -> i64 {
        (self.pattern.compute_max_delay(self.balanced_latency) * 1e9) as i64
    }
}

impl InjectedDelay {
    /// Blocks until this rank's arrival time. If `caller` predicts arrivals, the delay extends a
    /// simulated compute phase, which is long enough that every rank reaches its midpoint before
    /// any rank arrives.
    #[inline]
    pub fn wait_for_arrival_time(
        self,
        sync: &RankSynchronizer,
        start: i64,
        caller: &mut dyn CollectiveCaller,
    ) -> Result<ArrivalTimes> {
        let mut phase_ns = 0;
        if caller.predicts_arrivals() {
            phase_ns = self.max_ns + MIN_PHASE_NS.max(MIN_PHASE_MARGINS * sync.margin_ns());
            sync.wait_until(start);
            caller.mark_phase_start()?;
            sync.wait_until(start + (phase_ns + self.local_ns) / 2);
            caller.mark_phase_midpoint()?;
        }
        let scheduled = start + phase_ns + self.local_ns;
        Ok(ArrivalTimes {
            scheduled,
            last_scheduled: start + phase_ns + self.max_ns,
            actual: sync.wait_until(scheduled),
        })
    }
}
