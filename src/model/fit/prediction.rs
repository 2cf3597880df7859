//! Predicts each algorithm's loss relative to the default on one layout, at each message size.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use itertools::Itertools;

use super::applicability::Applicability;
use super::conditions::Condition;
use super::dataset::{
    AlgorithmIndex, CollectiveDataset, ConditionDataset, DEFAULT_INDEX, DataPoint,
};
use super::gaussian_process::{CellPredictions, GaussianProcess};
use super::hierarchical_regression::{Loadings, compute_difference_variance};
use crate::collectives::layout::LayoutSize;

/// A log speedup below this is a tie.
const TIE_MARGIN: f64 = 0.02;

/// A predicted log speedup must exceed `TIE_MARGIN` by this many posterior standard deviations,
/// unless the algorithm was measured faster than the default by `SIGNIFICANCE_SIGMAS` in some cell.
const UNCERTAINTY_PENALTY: f64 = 0.3;
const SIGNIFICANCE_SIGMAS: f64 = 4.0;

/// Predicted sizes are inserted between adjacent measured sizes whose ratio exceeds this.
const MAX_SIZE_RATIO: u64 = 16;

/// The comparison of one algorithm with the default at one size.
#[derive(Clone, Copy)]
pub struct RelativeLoss {
    /// The expected logarithm of its objective divided by the default's; negative for a speedup.
    pub loss: f64,
    /// The log speedup minus the minimum that ties, uncertainty and noise require.
    pub margin: f64,
    /// The variance of `loss` due to measurement noise.
    pub noise_variance: f64,
}

pub struct LayoutPrediction {
    /// Message sizes in bytes, ascending.
    pub sizes: Vec<u64>,
    /// The default's log objective at each size.
    pub baseline_logs: Vec<f64>,
    /// Indexed by algorithm, then size; `None` where the algorithm cannot run. Empty for an
    /// algorithm that never beats the default.
    pub relative_losses: Vec<Vec<Option<RelativeLoss>>>,
}

impl LayoutPrediction {
    pub fn get_relative_loss(
        &self,
        algorithm: AlgorithmIndex,
        size_index: usize,
    ) -> Option<RelativeLoss> {
        *self.relative_losses[algorithm].get(size_index)?
    }

    /// Returns `None` if the algorithm cannot run at this size, or never beats the default.
    pub fn get_loss(&self, algorithm: AlgorithmIndex, size_index: usize) -> Option<f64> {
        if algorithm == DEFAULT_INDEX {
            return Some(0.0);
        }
        self.get_relative_loss(algorithm, size_index)
            .map(|relative_loss| relative_loss.loss)
    }
}

/// Holds one Gaussian process for each of a collective's datasets that has measurements.
pub struct LossPredictor<'a> {
    pub collective_data: &'a CollectiveDataset,
    models: Vec<(&'a ConditionDataset, GaussianProcess<'a>)>,
    /// Indexed by algorithm.
    uncertainty_penalties: Vec<f64>,
    /// The minimum and maximum message size over the modeled datasets.
    size_range: (u64, u64),
    /// If false, algorithms are ranked only against each other.
    pub has_default: bool,
}

impl<'a> LossPredictor<'a> {
    /// Fits `datasets`, which are those of `collective_data` or training subsets of them. Returns
    /// `None` if they have no measurements.
    pub fn new(
        collective_data: &'a CollectiveDataset,
        datasets: &'a [ConditionDataset],
    ) -> Option<Self> {
        let has_default = datasets.iter().any(ConditionDataset::has_default);
        let usable = (datasets.iter())
            .filter(|dataset| dataset.is_measured() && dataset.has_default() == has_default);
        let sizes = usable
            .clone()
            .flat_map(|dataset| &dataset.points)
            .map(|point| point.bytes);
        Some(Self {
            collective_data,
            size_range: sizes.minmax().into_option()?,
            uncertainty_penalties: compute_uncertainty_penalties(collective_data, datasets),
            models: usable
                .map(|dataset| (dataset, GaussianProcess::new(collective_data, dataset)))
                .collect(),
            has_default,
        })
    }

    /// Maps each layout in the datasets to whether it has any measurement.
    pub fn list_layouts(&self) -> BTreeMap<LayoutSize, bool> {
        let mut layouts = BTreeMap::new();
        for points in self
            .models
            .iter()
            .flat_map(|(dataset, _)| dataset.group_by_layout())
        {
            *layouts.entry(points[0].layout).or_default() |=
                points.iter().any(DataPoint::is_measured);
        }
        layouts
    }

    pub fn predict_layout(&self, layout: LayoutSize) -> LayoutPrediction {
        let sizes = self.list_sizes(layout);
        let dataset_predictions = (self.models.iter()).map(|(dataset, model)| {
            DatasetPrediction::new(dataset, model, layout, &sizes, self.has_default)
        });
        let dataset_predictions = dataset_predictions.collect_vec();
        // Each size uses the datasets that contain its cell, or all datasets if none does.
        let contributing_datasets = |&bytes: &u64| {
            let contains_cell = |&dataset_index: &usize| {
                dataset_predictions[dataset_index]
                    .dataset
                    .find_point(layout, bytes)
                    .is_some()
            };
            let containing = (0..dataset_predictions.len())
                .filter(contains_cell)
                .collect_vec();
            if containing.is_empty() {
                (0..dataset_predictions.len()).collect()
            } else {
                containing
            }
        };
        let contributing_datasets = sizes.iter().map(contributing_datasets).collect_vec();

        let compute_algorithm_losses = |algorithm| {
            if algorithm == DEFAULT_INDEX
                || !dataset_predictions
                    .iter()
                    .any(|prediction| prediction.may_beat_baseline(algorithm))
            {
                return Vec::new();
            }
            let losses_by_dataset = dataset_predictions
                .iter()
                .map(|prediction| {
                    prediction.compute_relative_losses(
                        algorithm,
                        self.uncertainty_penalties[algorithm],
                        &sizes,
                    )
                })
                .collect_vec();
            let combine_at_size = |(size_index, contributing_datasets): (usize, &Vec<usize>)| {
                let losses = contributing_datasets.iter().map(|&dataset_index| {
                    Some((
                        dataset_predictions[dataset_index].dataset,
                        losses_by_dataset[dataset_index][size_index]?,
                    ))
                });
                Some(combine_across_datasets(
                    &losses.collect::<Option<Vec<_>>>()?,
                ))
            };
            contributing_datasets
                .iter()
                .enumerate()
                .map(combine_at_size)
                .collect()
        };
        LayoutPrediction {
            baseline_logs: dataset_predictions[0].baseline_logs.clone(),
            relative_losses: (0..self.collective_data.algorithms.len())
                .map(compute_algorithm_losses)
                .collect(),
            sizes,
        }
    }

    /// Lists the layout's sizes, plus powers of two in the parts of `size_range` that they do not
    /// cover.
    fn list_sizes(&self, layout: LayoutSize) -> Vec<u64> {
        let points = self
            .models
            .iter()
            .flat_map(|(dataset, _)| dataset.get_layout_points(layout));
        let layout_sizes = points
            .map(|point| point.bytes)
            .sorted()
            .dedup()
            .collect_vec();
        let is_uncovered = |&bytes: &u64| match layout_sizes.binary_search(&bytes) {
            Ok(_) => false,
            Err(above) if above == 0 || above == layout_sizes.len() => true,
            Err(above) => layout_sizes[above] / MAX_SIZE_RATIO > layout_sizes[above - 1],
        };
        let (smallest, largest) = self.size_range;
        let powers = (0..u64::BITS)
            .map(|power| 1 << power)
            .filter(|bytes| (smallest..largest).contains(bytes));
        let extra_sizes = powers.chain([smallest, largest]).filter(is_uncovered);
        extra_sizes
            .chain(layout_sizes.iter().copied())
            .sorted()
            .dedup()
            .collect()
    }
}

fn compute_uncertainty_penalties(
    collective_data: &CollectiveDataset,
    datasets: &[ConditionDataset],
) -> Vec<f64> {
    let mut penalties = vec![UNCERTAINTY_PENALTY; collective_data.algorithms.len()];
    for point in datasets.iter().flat_map(|dataset| &dataset.points) {
        let Some(default) = point.get_estimate(DEFAULT_INDEX) else {
            continue;
        };
        for (algorithm, estimate) in point.iter_estimates() {
            if default.log - estimate.log
                > SIGNIFICANCE_SIGMAS * (default.variance + estimate.variance).sqrt()
            {
                penalties[algorithm] = 0.0;
            }
        }
    }
    penalties
}

/// Averages the losses, which minimizes the mean regret over arrival patterns. For the other
/// conditions, the worst case limits the margin, because a program may use only one of their
/// values.
fn combine_across_datasets(losses: &[(&ConditionDataset, RelativeLoss)]) -> RelativeLoss {
    let mean = |losses: &[(&ConditionDataset, RelativeLoss)],
                get_field: fn(&RelativeLoss) -> f64| {
        losses
            .iter()
            .map(|(_, relative_loss)| get_field(relative_loss))
            .sum::<f64>()
            / losses.len() as f64
    };
    let mut margin = mean(losses, |relative_loss| relative_loss.margin);
    if losses.len() > 1 {
        let non_arrival_conditions = |&(dataset, _): &(&ConditionDataset, RelativeLoss)| {
            dataset.conditions[Condition::Arrival as usize + 1..].to_vec()
        };
        for group in losses
            .iter()
            .copied()
            .into_group_map_by(non_arrival_conditions)
            .values()
        {
            margin = margin.min(TIE_MARGIN - mean(group, |relative_loss| relative_loss.loss));
        }
    }
    RelativeLoss {
        loss: mean(losses, |relative_loss| relative_loss.loss),
        margin,
        noise_variance: mean(losses, |relative_loss| relative_loss.noise_variance)
            / losses.len() as f64,
    }
}

/// One dataset's predictions for a layout.
struct DatasetPrediction<'a> {
    dataset: &'a ConditionDataset,
    model: &'a GaussianProcess<'a>,
    predictions: CellPredictions<'a>,
    applicability: Applicability<'a>,
    baseline_logs: Vec<f64>,
    default_loadings: Option<Loadings>,
}

impl<'a> DatasetPrediction<'a> {
    fn new(
        dataset: &'a ConditionDataset,
        model: &'a GaussianProcess,
        layout: LayoutSize,
        sizes: &[u64],
        has_default: bool,
    ) -> Self {
        let predictions = model.predict(sizes.iter().map(|&bytes| (layout, bytes)));
        let applicability = Applicability::new(dataset, layout);
        let mut baseline_logs = predictions.log_means[DEFAULT_INDEX].as_slice().to_vec();
        if !has_default {
            // Use twice the best value as the baseline, which ranks every algorithm within a factor
            // of 2.
            baseline_logs.fill(f64::MAX);
            for (algorithm, logs) in predictions.log_means.iter().enumerate().skip(1) {
                let probabilities = applicability.estimate_run_probabilities(algorithm, sizes);
                for size_index in
                    (0..sizes.len()).filter(|&size_index| probabilities[size_index] > 0.0)
                {
                    baseline_logs[size_index] =
                        baseline_logs[size_index].min(logs[size_index] + LN_2);
                }
            }
        }
        let default_loadings =
            has_default.then(|| model.compute_loadings(&predictions, DEFAULT_INDEX));
        Self {
            dataset,
            model,
            predictions,
            applicability,
            baseline_logs,
            default_loadings,
        }
    }

    fn may_beat_baseline(&self, algorithm: AlgorithmIndex) -> bool {
        (self.predictions.log_means[algorithm]
            .iter()
            .zip(&self.baseline_logs))
        .any(|(log, baseline)| log + TIE_MARGIN < *baseline)
    }

    fn compute_relative_losses(
        &self,
        algorithm: AlgorithmIndex,
        uncertainty_penalty: f64,
        sizes: &[u64],
    ) -> Vec<Option<RelativeLoss>> {
        let mut loadings = None;
        let compute_at_size = |(size_index, probability): (usize, f64)| {
            if probability == 0.0 {
                return None;
            }
            let mut loss =
                self.predictions.log_means[algorithm][size_index] - self.baseline_logs[size_index];
            let estimates = [algorithm, DEFAULT_INDEX]
                .map(|algorithm| self.predictions.get_estimate(algorithm, size_index));
            let noise_variance: f64 = estimates
                .iter()
                .flatten()
                .map(|estimate| estimate.variance)
                .sum();
            let predicted_count = estimates
                .iter()
                .filter(|estimate| estimate.is_none())
                .count();
            let is_missing_from_sweep =
                estimates[0].is_none() && self.predictions.is_swept(size_index);
            let sigma = match &self.default_loadings {
                Some(default)
                    if predicted_count > 0
                        && loss < 0.0
                        && (is_missing_from_sweep || uncertainty_penalty > 0.0) =>
                {
                    let algorithm_loadings = loadings.get_or_insert_with(|| {
                        self.model.compute_loadings(&self.predictions, algorithm)
                    });
                    let correlated_variance = compute_difference_variance(
                        (algorithm_loadings, size_index),
                        (default, size_index),
                    );
                    (correlated_variance
                        + predicted_count as f64
                            * self.predictions.get_independent_variance(size_index))
                    .sqrt()
                }
                _ => 0.0,
            };
            // Penalize a prediction in a swept cell, so that it outranks a measurement only if it
            // is clearly better.
            if is_missing_from_sweep {
                loss += sigma.min(-loss / 2.0).max(0.0);
            }
            // Weight a speedup by the probability that the algorithm runs; otherwise the rule falls
            // back, at worst to the default.
            Some(RelativeLoss {
                loss: if loss < 0.0 { probability * loss } else { loss },
                margin: -loss
                    - (TIE_MARGIN + uncertainty_penalty * sigma).max(noise_variance.sqrt()),
                noise_variance,
            })
        };
        self.applicability
            .estimate_run_probabilities(algorithm, sizes)
            .into_iter()
            .enumerate()
            .map(compute_at_size)
            .collect()
    }
}
