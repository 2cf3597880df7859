//! Estimates the probability that an algorithm can run in a cell. Many require a power-of-two rank
//! count or a minimum size, which results show only as missing or failed rows.

use itertools::Itertools;

use super::dataset::{AlgorithmIndex, ConditionDataset, DataPoint, MeasurementOutcome};
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::compute_layout_distance;

/// The number of nearest neighbors used for a layout that is not in the dataset.
const MAX_REFERENCE_LAYOUTS: usize = 6;

/// Scales a reference layout's weight if exactly one of the two rank counts is a power of two.
const POWER_OF_TWO_MISMATCH_WEIGHT: f64 = 0.05;

/// An inverse-distance-weighted nearest-neighbor estimate of which algorithms run on one layout.
pub struct Applicability<'a> {
    /// Each reference layout's points and weight, nearest first. The weights sum to 1.
    reference_layouts: Vec<(&'a [DataPoint], f64)>,
}

#[derive(PartialEq)]
enum SizeSupport {
    Supported,
    Unsupported,
    Failed,
}

impl<'a> Applicability<'a> {
    pub fn new(dataset: &'a ConditionDataset, layout: LayoutSize) -> Self {
        let layout_points = dataset.get_layout_points(layout);
        if !layout_points.is_empty() {
            return Self {
                reference_layouts: vec![(layout_points, 1.0)],
            };
        }
        let attach_weight = |points: &'a [DataPoint]| {
            let other = points[0].layout;
            let matches_power_of_two =
                other.rank_count.is_power_of_two() == layout.rank_count.is_power_of_two();
            (
                points,
                if matches_power_of_two {
                    1.0
                } else {
                    POWER_OF_TWO_MISMATCH_WEIGHT
                } / compute_layout_distance(other, layout),
            )
        };
        let nearest = (dataset.group_by_layout().map(attach_weight))
            .k_largest_by(MAX_REFERENCE_LAYOUTS, |a, b| a.1.total_cmp(&b.1));
        let total_weight: f64 = nearest.as_slice().iter().map(|reference| reference.1).sum();
        Self {
            reference_layouts: nearest
                .map(|(points, weight)| (points, weight / total_weight))
                .collect(),
        }
    }

    /// Returns the probability that `algorithm` runs at each of `sizes`. It is 0 where the
    /// algorithm failed on the nearest layout.
    pub fn estimate_run_probabilities(&self, algorithm: AlgorithmIndex, sizes: &[u64]) -> Vec<f64> {
        let mut probabilities = vec![0.0; sizes.len()];
        for (reference_index, &(points, weight)) in self.reference_layouts.iter().enumerate().rev()
        {
            let get_outcome =
                |point: &DataPoint| Some((point.bytes, point.get_outcome(algorithm)?));
            let outcomes = points.iter().filter_map(get_outcome).collect_vec();
            let attempted = outcomes
                .iter()
                .copied()
                .filter(|outcome| outcome.1 != MeasurementOutcome::Planned)
                .collect_vec();
            for (probability, &bytes) in probabilities.iter_mut().zip(sizes) {
                match classify_support(points, &outcomes, &attempted, bytes) {
                    SizeSupport::Supported => *probability += weight,
                    SizeSupport::Failed if reference_index == 0 => *probability = 0.0,
                    SizeSupport::Failed | SizeSupport::Unsupported => {}
                }
            }
        }
        probabilities
    }
}

/// Classifies an algorithm at size `bytes` from its `outcomes` on one layout. `attempted` is
/// `outcomes` without the planned entries.
fn classify_support(
    points: &[DataPoint],
    outcomes: &[(u64, MeasurementOutcome)],
    attempted: &[(u64, MeasurementOutcome)],
    bytes: u64,
) -> SizeSupport {
    let bytes = bytes.clamp(points[0].bytes, points[points.len() - 1].bytes);
    if find_adjacent_outcomes(attempted, bytes).contains(&Some(MeasurementOutcome::Failed)) {
        return SizeSupport::Failed;
    }
    let search_result = points.binary_search_by_key(&bytes, |point| point.bytes);
    let is_absent_from_plan = search_result.is_ok_and(|index| points[index].is_planned)
        && outcomes
            .binary_search_by_key(&bytes, |outcome| outcome.0)
            .is_err();
    let is_runnable = |outcome: Option<MeasurementOutcome>| {
        outcome.is_some_and(|outcome| outcome != MeasurementOutcome::Unsupported)
    };
    if !is_absent_from_plan
        && find_adjacent_outcomes(outcomes, bytes)
            .into_iter()
            .all(is_runnable)
    {
        SizeSupport::Supported
    } else {
        SizeSupport::Unsupported
    }
}

/// Returns the nearest outcome at or below `bytes`, and the nearest at or above it.
fn find_adjacent_outcomes(
    outcomes: &[(u64, MeasurementOutcome)],
    bytes: u64,
) -> [Option<MeasurementOutcome>; 2] {
    let below = outcomes[..outcomes.partition_point(|outcome| outcome.0 <= bytes)].last();
    let above = outcomes.get(outcomes.partition_point(|outcome| outcome.0 < bytes));
    [below, above].map(|outcome| outcome.map(|outcome| outcome.1))
}
