//! The local monotonic clock and its resolution.

use std::hint::black_box;

use itertools::Itertools;

/// Nanoseconds on `CLOCK_MONOTONIC_RAW`. NTP does not adjust it, so its drift is stable.
#[inline]
pub fn now() -> i64 {
    let mut time = libc::timespec::default();
    // SAFETY: `time` is writable, and Linux always has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_RAW, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// The measured granularity and overhead of the local clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockResolution {
    /// The actual increment of the clock, which `clock_getres` does not report.
    pub tick_ns: i64,
    /// The cost of one reading.
    pub read_ns: i64,
}

impl ClockResolution {
    pub fn measure() -> Self {
        const READING_COUNT: i64 = 4096;
        let start = now();
        let end = (0..READING_COUNT).fold(start, |_, _| now());
        let durations = (0..READING_COUNT).map(|reading| {
            let start = now();
            (0..reading % 256).for_each(|step| _ = black_box(step));
            now() - start
        });
        Self {
            tick_ns: estimate_tick_ns(durations),
            read_ns: (end - start) / READING_COUNT,
        }
    }
}

/// The median gap between the clusters into which `durations` fall. Rounding to nanoseconds spreads
/// a cluster over up to three values. The longest quarter is discarded as outliers.
fn estimate_tick_ns(durations: impl Iterator<Item = i64>) -> i64 {
    let durations = durations.sorted_unstable().collect_vec();
    let inliers = &durations[..durations.len() * 3 / 4];
    let clusters = inliers.chunk_by(|a, b| b - a <= 1).collect_vec();
    if (clusters.iter()).any(|cluster| cluster[cluster.len() - 1] - cluster[0] > 2) {
        return 1;
    }
    let centers = clusters.iter().map(|cluster| cluster[cluster.len() / 2]);
    let gaps = centers.tuple_windows().map(|(a, b)| b - a);
    let gaps = gaps.sorted_unstable().collect_vec();
    gaps.get(gaps.len() / 2).copied().unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_tick_ns_tolerates_rounding() {
        for tick in [1.0f64, 10.01, 41.67] {
            let read = |time: f64| ((time / tick).floor() * tick) as i64;
            let durations = (0..4096).map(|reading| {
                let start = f64::from(reading) * 137.3;
                read(start + 25.0 + f64::from(reading % 256)) - read(start)
            });
            assert_eq!(estimate_tick_ns(durations), tick.round() as i64);
        }
    }
}
