//! Decides when arrival monitoring and arrival-aware planning are worth their overhead.

use super::history::HISTORY_DEPTH;
use crate::collectives::algorithms::arrival::{ArrivalEstimates, MessageCost};
use crate::collectives::collective::Collective;
use crate::runtime::engine::Operation;

/// Consecutive calls without a usable prediction after which monitoring pauses.
const MAX_MISSES: u32 = HISTORY_DEPTH as u32 + 4;
/// At the longest pause, the time in calls is about this multiple of the monitoring overhead.
const CALL_TO_OVERHEAD_RATIO: u64 = 200;
/// Skew below this multiple of the monitoring overhead is ignored.
const MIN_SKEW_TO_OVERHEAD_RATIO: u64 = 4;
/// The cost of monitoring a call, excluding its messages.
const BOOKKEEPING_NS: u64 = 2000;
/// The cost of posting and completing one send and one receive.
const NS_PER_PEER: u64 = 500;

/// Calls with the same collective and the same floor(log2(bytes)), which share one history.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallClass(pub usize);

impl CallClass {
    const SIZE_CLASS_COUNT: usize = usize::BITS as usize;
    pub const COUNT: usize = Collective::ALL.len() * Self::SIZE_CLASS_COUNT;

    #[inline]
    pub fn new(collective: Collective, bytes: usize) -> Self {
        Self(collective as usize * Self::SIZE_CLASS_COUNT + bytes.max(1).ilog2() as usize)
    }
}

/// Exponential back-off for monitoring one class of calls. Identical on all ranks.
#[derive(Clone, Copy, Default)]
pub struct ArrivalMonitor {
    miss_count: u32,
    remaining_pause_calls: u32,
    last_pause_calls: u32,
}

impl ArrivalMonitor {
    pub fn is_paused(self) -> bool {
        self.remaining_pause_calls > 0
    }

    /// Returns whether monitoring is paused, and if so counts one call of the pause.
    #[inline]
    pub fn skip_if_paused(&mut self) -> bool {
        let is_skipped = self.is_paused();
        self.remaining_pause_calls -= u32::from(is_skipped);
        is_skipped
    }

    /// Records a call without a usable prediction. Each pause is four times as long as the last.
    pub fn record_miss(&mut self, bytes: usize, rank_count: usize, message_cost: MessageCost) {
        self.miss_count += 1;
        if self.miss_count == MAX_MISSES {
            let budget_ns = u64::from(MAX_MISSES)
                * estimate_overhead_ns(rank_count, message_cost)
                * CALL_TO_OVERHEAD_RATIO;
            let max_pause_calls =
                (budget_ns / message_cost.estimate_time_ns(bytes)).min(1 << 24) as u32;
            self.remaining_pause_calls = (4 * self.last_pause_calls)
                .max(max_pause_calls / 16)
                .max(MAX_MISSES)
                .min(max_pause_calls);
            (self.miss_count, self.last_pause_calls) = (0, self.remaining_pause_calls);
        }
    }
}

/// The approximate cost of monitoring one call.
fn estimate_overhead_ns(rank_count: usize, message_cost: MessageCost) -> u64 {
    BOOKKEEPING_NS + 4 * message_cost.latency_ns + rank_count as u64 * NS_PER_PEER
}

/// Returns estimates for planning, unless the skew is too small to offset the monitoring overhead
/// or the extra steps of an arrival-aware algorithm (about an eighth of the rank count).
pub fn estimate_if_skewed(
    operation: &Operation,
    delays_ns: &[i64],
    message_cost: MessageCost,
) -> Option<ArrivalEstimates> {
    let skew_ns = delays_ns.iter().max()?.unsigned_abs();
    if skew_ns < MIN_SKEW_TO_OVERHEAD_RATIO * estimate_overhead_ns(delays_ns.len(), message_cost) {
        return None;
    }
    let seconds: Vec<_> = delays_ns.iter().map(|&delay| delay as f64 / 1e9).collect();
    let estimates = ArrivalEstimates::new(
        operation.collective,
        operation.bytes(),
        &seconds,
        message_cost,
    );
    (estimates.skew_in_steps() > (delays_ns.len() / 8).max(1) as u32).then_some(estimates)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fraction of a million unpredictable calls that is monitored.
    fn measure_monitored_fraction(bytes: usize) -> f64 {
        let mut monitor = ArrivalMonitor::default();
        let mut is_monitored = || {
            let is_monitored = !monitor.skip_if_paused();
            if is_monitored {
                monitor.record_miss(bytes, 8, MessageCost::new(1e-6, 1e-10));
            }
            is_monitored
        };
        (0..1_000_000).filter(|_| is_monitored()).count() as f64 / 1e6
    }

    #[test]
    fn monitor_samples_small_calls_rarely_and_large_calls_often() {
        assert!((1e-4..1e-3).contains(&measure_monitored_fraction(8)));
        assert!(measure_monitored_fraction(1 << 30) > 0.9);
    }
}
