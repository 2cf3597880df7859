//! The acquisition function: the expected reduction in regret from measuring an algorithm in a
//! cell.
//!
//! In each cell, the incumbent is the algorithm with the lowest posterior mean, and the others are
//! challengers. If a challenger's mean is higher by `d`, with standard deviation `s`, the expected
//! regret of choosing the incumbent falls by `φ(d/s) / 2s` per unit reduction in the variance of
//! their difference, where `φ` is the standard normal density. Clearly slower algorithms therefore
//! have negligible weight, and are not measured.

use std::collections::BTreeMap;

use itertools::Itertools;
use nalgebra::DMatrix;
use statrs::distribution::{Continuous, ContinuousCDF, Normal};

use crate::model::fit::dataset::{
    AlgorithmIndex, CollectiveDataset, ConditionDataset, DataPoint, MeasurementOutcome,
};
use crate::model::fit::gaussian_process::{CellPredictions, GaussianProcess};
use crate::model::fit::hierarchical_regression::{
    Loadings, compute_covariance, compute_difference_variance,
};
use crate::model::fit::subsample_evenly;

/// Limits per dataset on the arms evaluated and on the pairwise comparisons retained.
const MAX_ARMS: usize = 60_000;
const MAX_COMPARISONS: usize = 512;

/// A possible measurement, as in a multi-armed bandit: an algorithm in one of
/// [`JointPosterior::points`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Arm {
    pub algorithm: AlgorithmIndex,
    pub cell: usize,
}

pub fn subsample_points<'a>(
    collective_data: &CollectiveDataset,
    dataset: &'a ConditionDataset,
) -> Vec<&'a DataPoint> {
    let max_point_count = MAX_ARMS.div_ceil(collective_data.algorithms.len());
    subsample_evenly(&dataset.points, max_point_count).collect()
}

/// The joint posterior distribution of all algorithms at a subset of a dataset's points.
pub struct JointPosterior<'a> {
    pub points: Vec<&'a DataPoint>,
    predictions: CellPredictions<'a>,
    loadings: Vec<Loadings>,
}

impl<'a> JointPosterior<'a> {
    pub fn new(
        collective_data: &CollectiveDataset,
        dataset: &'a ConditionDataset,
        points: Vec<&'a DataPoint>,
    ) -> Self {
        let model = GaussianProcess::new(collective_data, dataset);
        let predictions = model.predict(points.iter().map(|point| (point.layout, point.bytes)));
        let loadings = (0..collective_data.algorithms.len())
            .map(|algorithm| model.compute_loadings(&predictions, algorithm))
            .collect();
        Self {
            points,
            predictions,
            loadings,
        }
    }

    pub fn get_mean(&self, arm: Arm) -> f64 {
        self.predictions.log_means[arm.algorithm][arm.cell]
    }

    pub fn compute_variance(&self, arm: Arm) -> f64 {
        compute_covariance(self.get_column(arm), self.get_column(arm))
            + self.get_independent_variance(arm)
    }

    /// Returns the loadings of `arm`, as single-column matrices.
    pub fn extract_loadings(&self, arm: Arm) -> Loadings {
        let node_loadings = self.loadings[arm.algorithm].iter();
        node_loadings
            .map(|(node, loadings)| (*node, loadings.columns(arm.cell, 1).into_owned()))
            .collect()
    }

    fn get_column(&self, arm: Arm) -> (&Loadings, usize) {
        (&self.loadings[arm.algorithm], arm.cell)
    }

    fn get_independent_variance(&self, arm: Arm) -> f64 {
        let measured = self.predictions.get_estimate(arm.algorithm, arm.cell);
        measured.map_or_else(
            || self.predictions.get_independent_variance(arm.cell),
            |estimate| estimate.variance,
        )
    }

    fn list_comparisons(&self, cell: usize) -> Vec<PairwiseUncertainty> {
        let entries = self.points[cell].entries.iter();
        let arms = entries.filter(|entry| {
            matches!(
                entry.outcome,
                MeasurementOutcome::Measured(_) | MeasurementOutcome::Planned
            )
        });
        let arms = arms.map(|entry| Arm {
            algorithm: entry.algorithm,
            cell,
        });
        let Some(incumbent) = arms
            .clone()
            .min_by(|&a, &b| self.get_mean(a).total_cmp(&self.get_mean(b)))
        else {
            return Vec::new();
        };
        let is_unmeasured = |arm: Arm| self.predictions.get_estimate(arm.algorithm, cell).is_none();
        let challengers = arms.filter(|&other| {
            other != incumbent && (is_unmeasured(other) || is_unmeasured(incumbent))
        });
        let normal = Normal::standard();
        let mut expected_inversions = 0.0;
        let compare = |challenger: Arm| {
            let correlated_variance = compute_difference_variance(
                self.get_column(challenger),
                self.get_column(incumbent),
            );
            let variance = correlated_variance
                + self.get_independent_variance(challenger)
                + self.get_independent_variance(incumbent);
            let z_score = (self.get_mean(challenger) - self.get_mean(incumbent)) / variance.sqrt();
            expected_inversions += normal.sf(z_score);
            PairwiseUncertainty {
                challenger,
                incumbent,
                variance,
                weight: normal.pdf(z_score) / variance.sqrt() / 2.0,
            }
        };
        let mut comparisons = challengers.map(compare).collect_vec();
        // At most one challenger can be best, so normalize by the expected number that beat the
        // incumbent.
        comparisons
            .iter_mut()
            .for_each(|comparison| comparison.weight /= f64::max(1.0, 2.0 * expected_inversions));
        comparisons
    }
}

/// The comparison of a challenger with the incumbent of its cell.
struct PairwiseUncertainty {
    challenger: Arm,
    incumbent: Arm,
    /// The variance of their difference.
    variance: f64,
    /// The expected regret per unit of `variance`.
    weight: f64,
}

/// The acquisition function of one dataset, over its comparisons with the highest expected regret.
pub struct AcquisitionFunction<'a> {
    posterior: &'a JointPosterior<'a>,
    comparisons: Vec<PairwiseUncertainty>,
    /// For each node of the algorithm hierarchy: the indices of the comparisons that depend on it,
    /// and one row of loadings for each.
    loadings_by_node: BTreeMap<usize, (Vec<usize>, DMatrix<f64>)>,
}

impl<'a> AcquisitionFunction<'a> {
    pub fn new(posterior: &'a JointPosterior) -> Self {
        let expected_regret =
            |comparison: &PairwiseUncertainty| comparison.weight * comparison.variance;
        let all_comparisons = (0..posterior.points.len())
            .flat_map(|cell| posterior.list_comparisons(cell))
            .collect_vec();
        let total: f64 = all_comparisons.iter().map(expected_regret).sum();
        let mut comparisons = all_comparisons
            .into_iter()
            .k_largest_by(MAX_COMPARISONS, |a, b| {
                expected_regret(a).total_cmp(&expected_regret(b))
            })
            .collect_vec();
        // Rescale the retained comparisons to the total, so that datasets remain comparable.
        let retained_total: f64 = comparisons.iter().map(expected_regret).sum();
        comparisons.iter_mut().for_each(|comparison| {
            comparison.weight *= total / retained_total.max(f64::MIN_POSITIVE)
        });

        let mut rows = BTreeMap::<usize, BTreeMap<usize, _>>::new();
        for (index, comparison) in comparisons.iter().enumerate() {
            for (arm, sign) in [(comparison.challenger, 1.0), (comparison.incumbent, -1.0)] {
                for (node, loadings) in &posterior.loadings[arm.algorithm] {
                    let row = loadings.column(arm.cell).transpose() * sign;
                    rows.entry(*node)
                        .or_default()
                        .entry(index)
                        .and_modify(|sum| *sum += &row)
                        .or_insert(row);
                }
            }
        }
        let stack_rows = |(node, rows): (usize, BTreeMap<usize, _>)| {
            let (indices, rows): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
            (node, (indices, DMatrix::from_rows(&rows)))
        };
        Self {
            posterior,
            comparisons,
            loadings_by_node: rows.into_iter().map(stack_rows).collect(),
        }
    }

    /// Returns the covariances of `algorithm` with the comparisons, one column per cell. They are
    /// scaled so that a column's squared norm, divided by the arm's variance, is the expected
    /// regret reduction.
    pub fn compute_scaled_covariances(&self, algorithm: AlgorithmIndex) -> DMatrix<f64> {
        let mut covariances = DMatrix::zeros(self.comparisons.len(), self.posterior.points.len());
        for (node, loadings) in &self.posterior.loadings[algorithm] {
            let Some((indices, rows)) = self.loadings_by_node.get(node) else {
                continue;
            };
            for (mut sum, contribution) in covariances
                .column_iter_mut()
                .zip((rows * loadings).column_iter())
            {
                indices
                    .iter()
                    .zip(contribution)
                    .for_each(|(&index, contribution)| sum[index] += contribution);
            }
        }
        for (index, comparison) in self.comparisons.iter().enumerate() {
            for (arm, sign) in [(comparison.challenger, 1.0), (comparison.incumbent, -1.0)] {
                if arm.algorithm == algorithm {
                    covariances[(index, arm.cell)] +=
                        sign * self.posterior.get_independent_variance(arm);
                }
            }
        }
        let scales = self
            .comparisons
            .iter()
            .map(|comparison| comparison.weight.sqrt())
            .collect_vec();
        for mut column in covariances.column_iter_mut() {
            column
                .iter_mut()
                .zip(&scales)
                .for_each(|(covariance, scale)| *covariance *= scale);
        }
        covariances
    }
}
