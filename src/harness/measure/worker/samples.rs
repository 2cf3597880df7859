//! Stores a task's timing samples, and computes their medians and confidence interval.

use itertools::Itertools;

use crate::runtime::clock::ClockResolution;
use crate::util::statistics::{compute_median, compute_median_interval, compute_upper_median};

/// A start is missed if any rank is late by more than this fraction of the latency.
const START_TOLERANCE: f64 = 0.05;

/// Core-to-core latencies within this ratio count as the same cache locality. Cores with and
/// without a shared last-level cache differ by about 4x.
const MAX_CORE_LATENCY_RATIO: f64 = 1.7;

/// One repetition over all ranks, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct TimingSample {
    pub latency: f64,
    pub elapsed: f64,
    pub skew: f64,
    /// Maximum over the ranks of actual minus scheduled arrival time.
    pub start_error_ns: f64,
    /// Core-to-core latency before and after the sample's batch.
    pub core_latencies: Option<[f64; 2]>,
}

/// Medians over the accepted samples, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct SampleSummary {
    pub latency: f64,
    pub interval: Option<[f64; 2]>,
    pub run_time: f64,
    pub elapsed: f64,
    pub skew: f64,
    pub core_latency: Option<f64>,
    pub repetition_count: u32,
    pub missed_start_count: u32,
    /// Whether the median start error exceeded the tolerance, which was therefore relaxed.
    pub has_start_jitter: bool,
    /// Whether no sample matched the requested core-to-core latency, so that all were used.
    pub has_locality_mismatch: bool,
}

pub struct SampleSet {
    samples: Vec<TimingSample>,
    resolution: ClockResolution,
}

impl SampleSet {
    pub fn new(resolution: ClockResolution) -> Self {
        Self {
            samples: Vec::new(),
            resolution,
        }
    }

    pub fn len(&self) -> u32 {
        self.samples.len() as u32
    }

    /// Adds a sample, dithered within one clock tick by a golden-ratio low-discrepancy sequence.
    /// Without dithering, the median would be quantized to the tick.
    pub fn push(&mut self, mut sample: TimingSample) {
        const INVERSE_GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
        let dither = (0.5 + INVERSE_GOLDEN_RATIO * f64::from(self.len())).fract() - 0.5;
        let shift = dither * self.resolution.tick_ns as f64;
        sample.latency = (sample.latency + shift).max(1.0);
        sample.elapsed = (sample.elapsed + shift).max(1.0);
        self.samples.push(sample);
    }

    pub fn core_latencies(&self) -> impl Iterator<Item = f64> {
        let readings = self
            .samples
            .iter()
            .filter_map(|sample| sample.core_latencies);
        readings.dedup().flatten()
    }

    /// Summarizes the samples that started on time and match `core_latency`. The set must not be
    /// empty.
    pub fn summarize(&self, core_latency: Option<f64>) -> SampleSummary {
        let matches_locality = |sample: &&TimingSample| {
            let is_similar = |a: f64, b: f64| a.max(b) <= MAX_CORE_LATENCY_RATIO * a.min(b);
            (sample.core_latencies.zip(core_latency)).is_none_or(|(readings, reference)| {
                readings
                    .iter()
                    .all(|&reading| is_similar(reading, reference))
            })
        };
        let mut samples = self.samples.iter().filter(matches_locality).collect_vec();
        let has_locality_mismatch = samples.is_empty();
        if has_locality_mismatch {
            samples.extend(&self.samples);
        }

        // Oversubscribed ranks cannot start simultaneously, so also tolerate twice the median
        // error.
        let median_start_error = compute_metric_median(&samples, |sample| sample.start_error_ns);
        let min_tolerance = 4 * self.resolution.read_ns + self.resolution.tick_ns;
        let tolerance = START_TOLERANCE * compute_metric_median(&samples, |sample| sample.latency);
        let tolerance = tolerance.max(min_tolerance as f64);
        let total_count = samples.len();
        samples.retain(|sample| sample.start_error_ns <= tolerance.max(2.0 * median_start_error));

        let readings = samples.iter().filter_map(|sample| sample.core_latencies);
        SampleSummary {
            latency: compute_metric_median(&samples, |sample| sample.latency),
            interval: compute_median_interval(samples.iter().map(|sample| sample.latency)),
            run_time: compute_metric_median(&samples, |sample| sample.latency + sample.skew),
            elapsed: compute_metric_median(&samples, |sample| sample.elapsed),
            skew: compute_metric_median(&samples, |sample| sample.skew),
            // Core-to-core latency is bimodal, so a midpoint could lie between the two modes.
            core_latency: compute_upper_median(readings.flatten()),
            repetition_count: samples.len() as u32,
            missed_start_count: (total_count - samples.len()) as u32,
            has_start_jitter: median_start_error > tolerance,
            has_locality_mismatch,
        }
    }
}

impl SampleSummary {
    pub fn meets_precision(&self, precision: f64) -> bool {
        (self.interval).is_some_and(|[low, high]| high - low <= 2.0 * precision * self.latency)
    }
}

fn compute_metric_median(samples: &[&TimingSample], metric: fn(&TimingSample) -> f64) -> f64 {
    compute_median(samples.iter().copied().map(metric)).expect("the sample set is not empty")
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    fn make_sample(latency: f64) -> TimingSample {
        TimingSample {
            latency,
            elapsed: latency,
            skew: 0.0,
            start_error_ns: 10.0,
            core_latencies: None,
        }
    }

    fn make_sample_set(samples: impl IntoIterator<Item = TimingSample>) -> SampleSet {
        let mut sample_set = SampleSet::new(ClockResolution {
            tick_ns: 10,
            read_ns: 25,
        });
        samples
            .into_iter()
            .for_each(|sample| sample_set.push(sample));
        sample_set
    }

    #[test]
    fn median_resolves_less_than_one_clock_tick() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        for expected in [100.0, 102.0, 104.0, 107.0] {
            let quantized = (0..1000).map(|_| {
                let time: f64 =
                    expected + rng.random_range(-8.0..8.0) + rng.random_range(0.0..10.0);
                make_sample((time / 10.0).floor() * 10.0)
            });
            let latency = make_sample_set(quantized).summarize(None).latency;
            assert!((latency - expected).abs() < 1.0, "{expected}: {latency}");
        }
    }

    #[test]
    fn start_tolerance_scales_with_latency() {
        let count_samples = |latency| {
            let late = TimingSample {
                start_error_ns: 1e6,
                ..make_sample(latency)
            };
            let summary =
                make_sample_set([make_sample(latency), late, make_sample(latency)]).summarize(None);
            (summary.repetition_count, summary.missed_start_count)
        };
        assert_eq!(count_samples(1e3), (2, 1));
        assert_eq!(count_samples(75e6), (3, 0));
    }

    #[test]
    fn summarize_excludes_samples_with_different_core_latency() {
        let make_probed_sample = |latency, core_latencies| TimingSample {
            core_latencies: Some(core_latencies),
            ..make_sample(latency)
        };
        let shared_cache = make_probed_sample(1000.0, [55.0, 60.0]);
        let migrating = make_probed_sample(2000.0, [60.0, 230.0]);
        let separate_caches = make_probed_sample(3000.0, [230.0, 220.0]);
        let sample_set =
            make_sample_set([shared_cache, migrating, separate_caches, separate_caches]);
        let summary = sample_set.summarize(Some(57.0));
        assert_eq!(
            (summary.latency, summary.core_latency),
            (1000.0, Some(60.0))
        );
        assert_eq!(sample_set.summarize(Some(225.0)).repetition_count, 2);
        assert!(sample_set.summarize(Some(900.0)).has_locality_mismatch);
    }
}
