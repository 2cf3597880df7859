//! Tests whether slowdowns exceed the launch-to-launch noise.
//!
//! A confidence interval covers one launch, but a curve (latency against message size, for one
//! algorithm and layout) can shift far more between launches. That noise is symmetric, so the noise
//! threshold is estimated from the observed speedups. Each layout is a separate launch, and
//! therefore an independent sample.

use std::f64::consts::LN_2;

use itertools::Itertools;

use super::aggregate::AlgorithmMetrics;
use crate::model::results::Cell;
use crate::util::statistics::{TimeEstimate, compute_lower_median};

/// Noise is modeled with an exponential tail, and may exceed the threshold once in this many
/// reports.
const FALSE_ALARM_PERIOD: f64 = 150.0;
/// Caps the noise threshold, so that an upgrade's real speedups cannot mask its regressions.
const MAX_NOISE_THRESHOLD: f64 = 3.0;
/// Even on an idle machine, launches differ by this factor at a few sizes, and by its square at a
/// single size.
const LAUNCH_NOISE_FACTOR: f64 = 1.5;

/// One algorithm in one cell, in the baseline and in the new results.
pub struct MeasurementPair<'a> {
    /// Equal for cells that differ only in layout and size.
    pub conditions_index: usize,
    pub cell: &'a Cell,
    pub before: &'a AlgorithmMetrics,
    pub after: &'a AlgorithmMetrics,
    /// Whether this is the default or a tuned selection.
    pub is_in_use: bool,
}

impl MeasurementPair<'_> {
    pub fn ratio(&self) -> f64 {
        self.after.latency_us / self.before.latency_us
    }

    /// Whether the latency grew by more than the fraction `tolerance`, with disjoint intervals.
    pub fn is_slower(&self, tolerance: f64) -> bool {
        let [before, after] = [self.before, self.after].map(|point| TimeEstimate {
            value: point.latency_us,
            interval: point.range_us(),
        });
        after.is_slower_than(before, 1.0 + tolerance, 0.0)
    }

    fn series_key(&self) -> (usize, &str) {
        (self.conditions_index, &self.after.algorithm)
    }

    fn is_same_curve(&self, other: &Self) -> bool {
        self.series_key() == other.series_key() && self.cell.layout == other.cell.layout
    }
}

pub struct RegressionTestResult {
    /// The largest slowdown factor that noise explains over consecutive sizes of one curve.
    pub noise_threshold: f64,
    /// One element per pair, in sorted order.
    pub evidence: Vec<RegressionEvidence>,
}

/// The evidence that a pair has regressed, weakest first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RegressionEvidence {
    None,
    OneLaunch,
    SeveralLaunches,
}

/// Sorts `pairs` into curves and tests each pair for a regression.
pub fn test_regressions(pairs: &mut [MeasurementPair], tolerance: f64) -> RegressionTestResult {
    pairs.sort_unstable_by(|a, b| {
        let [a, b] = [a, b].map(|pair| (pair.series_key(), pair.cell.layout, pair.cell.bytes));
        a.cmp(&b)
    });
    let threshold = estimate_noise_threshold(pairs);
    let evidence = (pairs.chunk_by(|a, b| a.series_key() == b.series_key()))
        .flat_map(|series| test_series(series, tolerance, threshold))
        .collect();
    RegressionTestResult {
        noise_threshold: threshold.exp().max(1.0 + tolerance),
        evidence,
    }
}

/// Returns the logarithm of the threshold. The scale of the exponential tail comes from the median
/// over curves of the largest speedup, which regressions do not inflate. The threshold is the tail
/// quantile for `FALSE_ALARM_PERIOD`, with a Bonferroni correction for the number of curves.
fn estimate_noise_threshold(pairs: &[MeasurementPair]) -> f64 {
    let median_log_ratio = compute_lower_median(pairs.iter().map(|pair| pair.ratio().ln()))
        .unwrap_or(0.0)
        .min(0.0);
    let largest_speedup = |curve: &[MeasurementPair]| {
        let log_speedups = curve
            .iter()
            .map(|pair| median_log_ratio - pair.ratio().ln());
        let adjacent_pairs = log_speedups
            .clone()
            .tuple_windows()
            .map(|(a, b)| f64::min(a, b));
        let single_sizes = log_speedups.map(|log_speedup| log_speedup / 2.0);
        adjacent_pairs.chain(single_sizes).fold(0.0, f64::max)
    };
    let curves = pairs.chunk_by(MeasurementPair::is_same_curve);
    let scale = compute_lower_median(curves.clone().map(largest_speedup)).unwrap_or(0.0) / LN_2;
    (scale * (FALSE_ALARM_PERIOD * curves.count().max(1) as f64).ln()).min(MAX_NOISE_THRESHOLD.ln())
}

/// Tests one algorithm under one set of conditions. With many algorithms, some always look slower
/// in one launch, so an algorithm that is not in use is flagged only if most layouts agree.
fn test_series(
    series: &[MeasurementPair],
    tolerance: f64,
    threshold: f64,
) -> Vec<RegressionEvidence> {
    let slowdown = |pair: &MeasurementPair| match pair.is_slower(tolerance) {
        true => pair.ratio().ln(),
        false => 0.0,
    };
    let per_layout_flags = series
        .chunk_by(MeasurementPair::is_same_curve)
        .flat_map(|curve| {
            flag_significant_runs(&curve.iter().map(slowdown).collect_vec(), threshold)
        });
    let mut evidence = (per_layout_flags.zip(series))
        .map(
            |(is_significant, pair)| match is_significant && pair.is_in_use {
                true => RegressionEvidence::OneLaunch,
                false => RegressionEvidence::None,
            },
        )
        .collect_vec();

    let by_size = (0..series.len()).into_group_map_by(|&index| series[index].cell.bytes);
    let by_size = by_size.into_iter().filter(|(_, indices)| indices.len() > 1);
    let by_size = by_size.sorted().map(|(_, indices)| indices).collect_vec();
    // Layouts are independent launches, so scale the median log slowdown by `sqrt(layout_count)`.
    let combine_layouts = |indices: &Vec<usize>| {
        compute_lower_median(indices.iter().map(|&index| slowdown(&series[index]))).unwrap_or(0.0)
            * (indices.len() as f64).sqrt()
    };
    let cross_layout_flags = flag_significant_runs(
        &by_size.iter().map(combine_layouts).collect_vec(),
        threshold,
    );
    for (indices, is_significant) in by_size.iter().zip(cross_layout_flags) {
        for &index in indices {
            if is_significant && series[index].is_slower(tolerance) {
                evidence[index] = RegressionEvidence::SeveralLaunches;
            }
        }
    }
    evidence
}

/// Takes log slowdowns in order of message size, and flags each significant run of consecutive
/// values above `threshold`. A run is significant if its sum without its maximum exceeds
/// `ln(LAUNCH_NOISE_FACTOR)`, or if its maximum exceeds the threshold for a single size.
fn flag_significant_runs(slowdowns: &[f64], threshold: f64) -> Vec<bool> {
    let log_launch_noise = LAUNCH_NOISE_FACTOR.ln();
    let has_multiple_sizes = slowdowns.len() > 1;
    let single_size_threshold =
        threshold.max(log_launch_noise) * if has_multiple_sizes { 2.0 } else { 1.0 };
    let flag_run = |run: &[f64]| {
        let max_slowdown = run.iter().copied().fold(0.0, f64::max);
        let is_significant = max_slowdown > single_size_threshold
            || run.iter().sum::<f64>() - max_slowdown > log_launch_noise;
        std::iter::repeat_n(is_significant, run.len())
    };
    let runs = slowdowns.chunk_by(|&a, &b| a > threshold && b > threshold);
    runs.flat_map(flag_run).collect()
}
