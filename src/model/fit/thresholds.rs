//! Partitions the message sizes into ranges with one algorithm each.
//!
//! 1. Find the sizes at which each algorithm is significantly faster than the default.
//! 2. Choose an algorithm for each size by dynamic programming, with a penalty for switching.
//! 3. Locate each threshold between two sizes by linear interpolation.

use std::ops::Range;

use itertools::Itertools;

use super::dataset::{AlgorithmIndex, DEFAULT_INDEX};
use super::prediction::{LayoutPrediction, RelativeLoss};
use crate::util::statistics::compute_quantile;

/// The penalty for switching algorithm between adjacent sizes, in log loss. A switch between two
/// non-default algorithms adds `SWITCH_PENALTY_SIGMAS` standard deviations of noise.
const SWITCH_PENALTY: f64 = 0.015;
const SWITCH_PENALTY_SIGMAS: f64 = 1.5;

/// An algorithm that is slower than the default at the next size is used only while its
/// interpolated speedup exceeds this, because latency can rise in steps.
const SAFETY_MARGIN: f64 = 1.1;

/// Rules extend by this factor beyond the predicted sizes.
const SIZE_EXTRAPOLATION_FACTOR: u64 = 8;
/// Rules extend without limit from sizes that are already latency-bound or bandwidth-bound.
const LATENCY_BOUND_BYTES: u64 = 4 << 10;
const BANDWIDTH_BOUND_BYTES: u64 = 256 << 10;

/// Computes size thresholds from a layout's prediction.
pub struct ThresholdSolver<'a> {
    pub prediction: &'a LayoutPrediction,
    /// Indexed by algorithm, then size: whether it is significantly faster than the default.
    significant_wins: Vec<Vec<bool>>,
}

impl<'a> ThresholdSolver<'a> {
    pub fn new(prediction: &'a LayoutPrediction) -> Self {
        let losses_by_algorithm = prediction.relative_losses.iter();
        let z_scores = losses_by_algorithm
            .map(|losses| compute_z_scores(losses))
            .collect_vec();
        let comparison_count = prediction.relative_losses.len() * prediction.sizes.len();
        let min_z_score =
            compute_fdr_threshold(z_scores.iter().flatten().copied(), comparison_count);
        let find_wins = |scores: &Vec<f64>| {
            scores
                .iter()
                .map(|&z_score| z_score >= min_z_score)
                .collect()
        };
        Self {
            prediction,
            significant_wins: z_scores.iter().map(find_wins).collect(),
        }
    }

    pub fn is_significant_win(&self, algorithm: AlgorithmIndex, size_index: usize) -> bool {
        self.significant_wins[algorithm].get(size_index) == Some(&true)
    }

    /// Lists the algorithms that are significantly faster than the default at any size.
    pub fn list_winners(&self) -> Vec<AlgorithmIndex> {
        self.significant_wins
            .iter()
            .positions(|wins| wins.contains(&true))
            .collect()
    }

    /// Returns ascending `(from_bytes, algorithm)` ranges over `candidates` and the default. A
    /// threshold from `existing_thresholds` is reused where that is safe.
    pub fn compute_size_ranges(
        &self,
        candidates: &[AlgorithmIndex],
        existing_thresholds: &[u64],
    ) -> Vec<(u64, AlgorithmIndex)> {
        let choices = self.choose_algorithms(candidates);
        let covered_sizes = self.compute_covered_sizes();
        let mut ranges = vec![(0, DEFAULT_INDEX), (covered_sizes.start, choices[0])];
        for (size_index, (&below, &above)) in choices.iter().tuple_windows().enumerate() {
            if below != above {
                ranges.extend(self.find_crossover(size_index, [below, above], existing_thresholds));
            }
        }
        if covered_sizes.end < u64::MAX {
            ranges.push((covered_sizes.end, DEFAULT_INDEX));
        }
        let mut merged: Vec<(u64, AlgorithmIndex)> = Vec::new();
        for range in ranges {
            merged.pop_if(|last| last.0 == range.0);
            if merged.last().is_none_or(|last| last.1 != range.1) {
                merged.push(range);
            }
        }
        merged
    }

    /// Returns the sizes that the rules may cover. If the only size is 0, as for a barrier, that is
    /// all sizes.
    fn compute_covered_sizes(&self) -> Range<u64> {
        let sizes = &self.prediction.sizes;
        let (smallest, largest) = (sizes[0], sizes[sizes.len() - 1]);
        let start = if smallest <= LATENCY_BOUND_BYTES {
            0
        } else {
            smallest / SIZE_EXTRAPOLATION_FACTOR
        };
        let is_unbounded = largest == 0 || largest >= BANDWIDTH_BOUND_BYTES;
        start..if is_unbounded {
            u64::MAX
        } else {
            largest * SIZE_EXTRAPOLATION_FACTOR + 1
        }
    }

    /// Chooses an algorithm for each size with the Viterbi algorithm, minimizing the total loss
    /// plus switch penalties. The penalties favor algorithms that are good over several sizes.
    fn choose_algorithms(&self, candidates: &[AlgorithmIndex]) -> Vec<AlgorithmIndex> {
        let candidates = [&[DEFAULT_INDEX], candidates].concat();
        let argmin = |totals: &[f64]| {
            totals
                .iter()
                .position_min_by(|a, b| a.total_cmp(b))
                .unwrap_or(0)
        };
        let mut totals = vec![0.0; candidates.len()];
        let mut backpointers = Vec::new();
        for size_index in 0..self.prediction.sizes.len() {
            let get_significant_loss = |&algorithm: &AlgorithmIndex| {
                self.prediction
                    .get_relative_loss(algorithm, size_index)
                    .filter(|_| self.is_significant_win(algorithm, size_index))
            };
            let noise_variance = compute_quantile(
                candidates
                    .iter()
                    .filter_map(get_significant_loss)
                    .map(|relative_loss| relative_loss.noise_variance),
                0.5,
            );
            let best_state = argmin(&totals);
            let advance_state = |(state, algorithm): (usize, &AlgorithmIndex)| {
                let is_default = *algorithm == DEFAULT_INDEX;
                let noise_penalty = if is_default {
                    0.0
                } else {
                    SWITCH_PENALTY_SIGMAS * noise_variance.unwrap_or(0.0).sqrt()
                };
                let transitions = [
                    (state, 0.0),
                    (0, SWITCH_PENALTY),
                    (best_state, SWITCH_PENALTY + noise_penalty),
                ];
                let costs = transitions.map(|(origin, cost)| totals[origin] + cost);
                let best_transition = argmin(&costs);
                let loss = if is_default {
                    Some(0.0)
                } else {
                    get_significant_loss(algorithm).map(|relative_loss| relative_loss.loss)
                };
                (
                    transitions[best_transition].0,
                    costs[best_transition] + loss.unwrap_or(f64::INFINITY),
                )
            };
            let predecessors: Vec<_>;
            (predecessors, totals) = candidates.iter().enumerate().map(advance_state).unzip();
            backpointers.push(predecessors);
        }
        let mut state = argmin(&totals);
        let mut choices = vec![DEFAULT_INDEX; backpointers.len()];
        for (choice, predecessors) in choices.iter_mut().zip(backpointers).rev() {
            *choice = candidates[state];
            state = predecessors[state];
        }
        choices
    }

    /// Between the sizes at `size_index` and `size_index + 1`, returns the threshold from `below`
    /// to the default, and that from the default to `above`. They are equal unless neither
    /// algorithm is safe in the middle of the interval.
    fn find_crossover(
        &self,
        size_index: usize,
        [below, above]: [AlgorithmIndex; 2],
        existing_thresholds: &[u64],
    ) -> [(u64, AlgorithmIndex); 2] {
        let interval = SizeInterval {
            prediction: self.prediction,
            lower_index: size_index,
        };
        let end = if interval.is_safe(below) {
            1.0
        } else {
            interval
                .find_intersection(below, SAFETY_MARGIN, DEFAULT_INDEX, 1.0)
                .unwrap_or(0.0)
        };
        let start = if interval.is_safe(above) {
            0.0
        } else {
            interval
                .find_intersection(DEFAULT_INDEX, 1.0, above, SAFETY_MARGIN)
                .unwrap_or(1.0)
        };
        if end < start {
            return [
                (interval.interpolate_size(end), DEFAULT_INDEX),
                (interval.interpolate_size(start), above),
            ];
        }
        let crossing = interval
            .find_intersection(below, 1.0, above, 1.0)
            .unwrap_or_else(|| interval.compute_geometric_midpoint());
        let safe_sizes = interval.interpolate_size(start)..=interval.interpolate_size(end);
        let reused = existing_thresholds
            .iter()
            .copied()
            .find(|bytes| safe_sizes.contains(bytes));
        let threshold =
            reused.unwrap_or_else(|| interval.interpolate_size(crossing.clamp(start, end)));
        [(threshold, DEFAULT_INDEX), (threshold, above)]
    }
}

/// Returns the z-score of an algorithm's log speedup at each size, or 0 where its margin is not
/// positive. In a run of consecutive speedups, each size gets at least the pooled z-score of the
/// run.
fn compute_z_scores(losses: &[Option<RelativeLoss>]) -> Vec<f64> {
    let speedups = losses
        .iter()
        .map(|relative_loss| relative_loss.filter(|relative_loss| relative_loss.margin > 0.0));
    let speedups = speedups.collect_vec();
    let compute_z_score = |run: &[Option<RelativeLoss>]| {
        let log_speedup: f64 = run
            .iter()
            .flatten()
            .map(|relative_loss| -relative_loss.loss)
            .sum();
        let variance: f64 = run
            .iter()
            .flatten()
            .map(|relative_loss| relative_loss.noise_variance)
            .sum();
        match (log_speedup > 0.0, variance > 0.0) {
            (false, _) => 0.0,
            (true, false) => f64::INFINITY,
            (true, true) => log_speedup / variance.sqrt(),
        }
    };
    let runs = speedups.chunk_by(|a, b| a.is_some() == b.is_some());
    runs.flat_map(|run| {
        let pooled = compute_z_score(run);
        run.chunks(1)
            .map(move |single| compute_z_score(single).max(pooled))
    })
    .collect()
}

/// Returns the minimum significant z-score by the Benjamini-Hochberg step-up procedure.
///
/// Under the null hypothesis, the kth largest of n z-scores is about sqrt(2 ln(n / k)); the
/// critical value is that plus 1. Predictions have no noise, hence infinite z-scores, and are
/// ignored.
fn compute_fdr_threshold(z_scores: impl Iterator<Item = f64>, comparison_count: usize) -> f64 {
    let measured = z_scores.filter(|z_score| z_score.is_normal());
    let ranked = measured.sorted_by(|a, b| b.total_cmp(a)).zip(1u32..);
    let critical_value =
        |rank: u32| (2.0 * (comparison_count as f64 / f64::from(rank)).ln()).sqrt() + 1.0;
    ranked
        .filter(|&(z_score, rank)| z_score > critical_value(rank))
        .last()
        .map_or(f64::INFINITY, |(z_score, _)| z_score)
}

/// The interval between two adjacent sizes. Positions in it are fractions from 0 to 1.
struct SizeInterval<'a> {
    prediction: &'a LayoutPrediction,
    lower_index: usize,
}

impl SizeInterval<'_> {
    fn get_endpoints(&self) -> [u64; 2] {
        [self.lower_index, self.lower_index + 1].map(|size_index| self.prediction.sizes[size_index])
    }

    /// Returns whether `algorithm` is no slower than the default at both endpoints.
    fn is_safe(&self, algorithm: AlgorithmIndex) -> bool {
        let is_safe = |size_index| {
            self.prediction
                .get_loss(algorithm, size_index)
                .is_some_and(|loss| loss <= 0.0)
        };
        is_safe(self.lower_index) && is_safe(self.lower_index + 1)
    }

    /// Returns the fraction at which the scaled time of `first` rises above that of `second`. Time
    /// is affine in the message size, so interpolation is linear in bytes, not in log bytes.
    fn find_intersection(
        &self,
        first: AlgorithmIndex,
        first_scale: f64,
        second: AlgorithmIndex,
        second_scale: f64,
    ) -> Option<f64> {
        let excess = |size_index: usize| {
            let growth = (self.prediction.baseline_logs[size_index]
                - self.prediction.baseline_logs[self.lower_index])
                .exp();
            let ratio = |algorithm| {
                self.prediction
                    .get_loss(algorithm, size_index)
                    .map(f64::exp)
            };
            Some(growth * (first_scale * ratio(first)? - second_scale * ratio(second)?))
        };
        let (start, end) = (excess(self.lower_index)?, excess(self.lower_index + 1)?);
        let fraction = start / (start - end);
        (start < 0.0 && end > 0.0 && fraction.is_finite()).then_some(fraction)
    }

    /// Returns the fraction that corresponds to the geometric mean of the endpoints.
    fn compute_geometric_midpoint(&self) -> f64 {
        let [low, high] = self.get_endpoints().map(|bytes| bytes as f64);
        ((low * high).sqrt() - low) / (high - low)
    }

    /// Converts `fraction` to a size in `low + 1..=high`, rounded to five significant bits.
    fn interpolate_size(&self, fraction: f64) -> u64 {
        let [low, high] = self.get_endpoints();
        let bytes = low.saturating_add((fraction * (high - low) as f64) as u64);
        let unit = 1 << bytes.max(1).ilog2().saturating_sub(4);
        let rounded = if fraction < 1.0 {
            bytes.saturating_add(unit / 2) / unit * unit
        } else {
            high
        };
        if fraction == 0.0 {
            low + 1
        } else {
            rounded.clamp(low + 1, high)
        }
    }
}
