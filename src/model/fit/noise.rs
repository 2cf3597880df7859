//! Estimates measurement noise: from confidence intervals, from the dispersion of repeated rows or,
//! without either, from second differences along the size axis.

use std::f64::consts::{FRAC_PI_2, LN_2};

use itertools::Itertools;

use super::dataset::{DEFAULT_INDEX, DataPoint, LogEstimate, MeasurementOutcome};
use crate::collectives::table::Objective;
use crate::model::results::Row;
use crate::util::statistics::compute_quantile;

/// The minimum relative noise between launches, which a single launch's interval does not include.
const MIN_NOISE: f64 = 0.01;

/// The upper bound on noise inferred from curvature. Larger kinks are real, such as protocol
/// switches.
const MAX_INFERRED_NOISE: f64 = 0.05;

/// For a standard normal variable Z: the width of the 95% interval, and the lower quartile and
/// median of |Z|.
const INTERVAL_WIDTH_SIGMAS: f64 = 3.92;
const LOWER_QUARTILE_ABS_DEVIATION: f64 = 0.3186;
const MEDIAN_ABS_DEVIATION: f64 = 0.6745;

/// The log objective of one row.
#[derive(Clone, Copy, PartialEq)]
pub struct LogObservation {
    pub log: f64,
    /// Present if the row has a confidence interval.
    standard_error: Option<f32>,
}

impl LogObservation {
    /// Returns `None` unless the objective value is positive. Zero indicates insufficient timer
    /// resolution.
    pub fn from_row(row: &Row, objective: Objective) -> Option<Self> {
        let value = row
            .get_objective_value(objective)
            .filter(|value| value.is_normal() && *value > 0.0);
        let interval = row
            .latency_low_us
            .zip(row.latency_high_us)
            .zip(row.latency_us);
        let error = interval
            .map(|((low, high), latency)| (high - low).abs() / latency / INTERVAL_WIDTH_SIGMAS);
        Some(Self {
            log: value?.ln(),
            standard_error: error
                .filter(|error| error.is_finite())
                .map(|error| error.min(1.0) as f32),
        })
    }
}

/// The dispersion of the repeated rows of one algorithm in one cell.
pub struct RepeatStatistics {
    row_count: usize,
    standard_deviation: f64,
    has_interval: bool,
}

/// Returns the median of `observations`, with the variance from their confidence intervals, and
/// their dispersion from the median absolute deviation (MAD).
pub fn combine_observations(observations: &[LogObservation]) -> (LogEstimate, RepeatStatistics) {
    let logs = || observations.iter().map(|observation| observation.log);
    let log = compute_quantile(logs(), 0.5).unwrap_or_default();
    let mad = compute_quantile(logs().map(|other| (other - log).abs()), 0.5);
    let error = compute_quantile(
        observations
            .iter()
            .filter_map(|observation| observation.standard_error.map(f64::from)),
        0.5,
    );
    let estimate = LogEstimate {
        log,
        variance: error.unwrap_or(0.0).powi(2) / observations.len() as f64,
    };
    let repeats = RepeatStatistics {
        row_count: observations.len(),
        standard_deviation: mad.unwrap_or(0.0) / MEDIAN_ABS_DEVIATION,
        has_interval: error.is_some(),
    };
    (estimate, repeats)
}

/// Sets the final variance of every estimate in `points`, and replaces outliers. `repeats` has one
/// element for each measured entry, in order.
pub fn finalize_variances(points: &mut [DataPoint], repeats: &[RepeatStatistics]) {
    // Use the upper quartile, because the MAD of two or three rows is biased low.
    let repeated = repeats.iter().filter(|repeats| repeats.row_count > 1);
    let pooled_sigma = compute_quantile(repeated.map(|repeats| repeats.standard_deviation), 0.75);
    let pooled_sigma = pooled_sigma.unwrap_or_else(|| estimate_noise_from_curvature(points));

    let mut repeats = repeats.iter();
    let mut outlier_candidates = Vec::new();
    for (point_index, point) in points.iter_mut().enumerate() {
        for (entry_index, entry) in point.entries.iter_mut().enumerate() {
            if let MeasurementOutcome::Measured(estimate) = &mut entry.outcome
                && let Some(repeats) = repeats.next()
            {
                estimate.variance = estimate
                    .variance
                    .max(repeats.estimate_median_variance(pooled_sigma))
                    + MIN_NOISE.powi(2);
                if repeats.row_count == 1 && !repeats.has_interval {
                    outlier_candidates.push((point_index, entry_index));
                }
            }
        }
    }
    for (point_index, entry_index) in outlier_candidates {
        replace_outlier(points, point_index, entry_index);
    }
}

impl RepeatStatistics {
    /// Returns the variance of the median. The row variance is shrunk toward `pooled_sigma`
    /// squared, which has the weight of two rows.
    fn estimate_median_variance(&self, pooled_sigma: f64) -> f64 {
        let count = self.row_count as f64;
        match self.row_count {
            1 if self.has_interval => 0.0,
            1 => pooled_sigma.powi(2),
            _ => {
                let row_variance = ((count - 1.0) * self.standard_deviation.powi(2)
                    + 2.0 * pooled_sigma.powi(2))
                    / (count + 1.0);
                // The median of two values is their mean. For more, its variance is π/2 times the
                // mean's.
                row_variance / count * if self.row_count > 2 { FRAC_PI_2 } else { 1.0 }
            }
        }
    }
}

/// Estimates the noise from the lower quartile of the absolute second differences, along the size
/// axis, of log ratios to the default. Each has 12 times the variance of one measurement.
fn estimate_noise_from_curvature(points: &[DataPoint]) -> f64 {
    let triples = points.iter().tuple_windows::<(_, _, _)>();
    let second_differences =
        triples
            .filter(|(a, _, c)| a.layout == c.layout)
            .flat_map(|(a, b, c)| {
                let others = b
                    .iter_estimates()
                    .filter(|&(algorithm, _)| algorithm != DEFAULT_INDEX);
                others.filter_map(move |(algorithm, _)| {
                    let ratio = |point: &DataPoint| {
                        Some(
                            point.get_estimate(algorithm)?.log
                                - point.get_estimate(DEFAULT_INDEX)?.log,
                        )
                    };
                    Some((ratio(a)? - 2.0 * ratio(b)? + ratio(c)?).abs())
                })
            });
    let noise = compute_quantile(second_differences, 0.25).unwrap_or(0.0)
        / LOWER_QUARTILE_ABS_DEVIATION
        / 12f64.sqrt();
    noise.min(MAX_INFERRED_NOISE)
}

/// Replaces a value below half of those at both adjacent sizes with their geometric mean. It is an
/// outlier, because time does not decrease with message size.
fn replace_outlier(points: &mut [DataPoint], point_index: usize, entry_index: usize) {
    let (layout, algorithm) = (
        points[point_index].layout,
        points[point_index].entries[entry_index].algorithm,
    );
    let get_neighbor = |point_index: usize| {
        points
            .get(point_index)
            .filter(|point| point.layout == layout)?
            .get_estimate(algorithm)
    };
    if let Some((below, above)) = point_index
        .checked_sub(1)
        .and_then(get_neighbor)
        .zip(get_neighbor(point_index + 1))
        && let MeasurementOutcome::Measured(estimate) =
            &mut points[point_index].entries[entry_index].outcome
        && estimate.log < below.log.min(above.log) - LN_2
    {
        estimate.log = below.log.midpoint(above.log);
    }
}
