//! Estimates whether a peer's core shares the last-level cache with this one.
//!
//! Between cores that share it, cache-to-cache transfer is fastest. Between other cores, data moves
//! two to three times faster through memory, written with non-temporal stores. Ranks and virtual
//! CPUs migrate, so the sender updates the estimate continuously.

use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::time::{Duration, Instant};

use super::copy::load_fence;

/// About the latency of memory. A cache that responds more slowly counts as remote.
const REMOTE_CACHE_LATENCY: Duration = Duration::from_nanos(75);
/// The limit of the saturating counter, which keeps one outlier from changing the estimate.
const MAX_SLOW_LOAD_COUNT: u8 = 3;

#[derive(Default)]
pub struct CacheLocalityEstimator {
    slow_load_count: u8,
}

impl CacheLocalityEstimator {
    pub fn is_remote(&self) -> bool {
        self.slow_load_count > MAX_SLOW_LOAD_COUNT / 2
    }

    /// Times a load of `counter`, which the peer writes. If it differs from `cached_value`, the
    /// load was served by the peer's cache, and its latency updates the estimate.
    pub fn time_load(&mut self, counter: &AtomicUsize, cached_value: usize) {
        // Pending stores would delay the clock reading and hide the load's latency.
        fence(SeqCst);
        let calibration_start = Instant::now();
        load_fence();
        let before = Instant::now();
        load_fence();
        let value = counter.load(Acquire);
        let after = Instant::now();
        if value != cached_value {
            let clock_overhead = before - calibration_start;
            self.slow_load_count = if after - before > REMOTE_CACHE_LATENCY + clock_overhead {
                MAX_SLOW_LOAD_COUNT.min(self.slow_load_count + 1)
            } else {
                self.slow_load_count.saturating_sub(1)
            };
        }
    }
}
