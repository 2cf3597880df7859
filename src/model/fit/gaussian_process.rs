//! Gaussian process regression of the log objective, for every algorithm in any cell.
//!
//! The prior mean is the alpha-beta cost model. One regression fits the residuals of the simulated
//! prior rows, if there are any, and a second fits the remaining residuals of the measurements.

use itertools::Itertools;
use nalgebra::{DMatrix, DVector};

use super::alpha_beta::{AlgorithmClass, CollectiveTraits};
use super::dataset::{
    AlgorithmEntry, AlgorithmIndex, CollectiveDataset, ConditionDataset, DataPoint, LogEstimate,
};
use super::hierarchical_regression::{
    self, AlgorithmHierarchy, InformationForm, Loadings, WeightPosterior,
};
use super::kernel::{FeatureBasis, FeaturePoint, subsample_evenly};
use crate::collectives::layout::LayoutSize;

/// The maximum rank of the kernel approximation. It is lowered for many algorithms, so that their
/// covariance matrices total at most `MAX_MATRIX_ELEMENTS`.
const MAX_FEATURES: usize = 96;
const MAX_MATRIX_ELEMENTS: usize = 4 << 20;

/// The maximum number of training cells. More would not improve a model of rank `MAX_FEATURES`.
const MAX_CELLS: usize = 2048;

/// Shrinks the alpha-beta model's log differences between classes, which are smaller in practice.
const PRIOR_WEIGHT: f64 = 0.5;

/// The scale of the asinh transform of log differences from a cell's reference level. Whether an
/// algorithm is 20 or 200 times slower does not affect selection, and must not dominate the fit.
const COMPRESSION_SCALE: f64 = 1.5;

/// A lower bound on the fraction of an algorithm's variance that is independent between cells.
const MIN_UNEXPLAINED_FRACTION: f64 = 0.01;

pub struct GaussianProcess<'a> {
    dataset: &'a ConditionDataset,
    traits: CollectiveTraits,
    classes: Vec<Option<AlgorithmClass>>,
    hierarchy: AlgorithmHierarchy,
    basis: FeatureBasis,
    /// The log offset from the alpha-beta model, due to machine speed and the objective's unit.
    intercept: f64,
    simulated_posterior: Option<WeightPosterior>,
    measured_posterior: Option<WeightPosterior>,
}

/// The features and prior means of a list of cells.
pub struct CellFeatures<'a> {
    points: Vec<Option<&'a DataPoint>>,
    features: DMatrix<f64>,
    /// For each cell, the fraction of the prior variance that the features do not represent.
    unexplained_fractions: Vec<f64>,
    /// For each cell, the alpha-beta log time by class. The last element is for unclassified
    /// algorithms.
    prior_means: Vec<[f64; AlgorithmClass::ALL.len() + 1]>,
}

/// The predicted log objective of every algorithm in a list of cells. Measured values are
/// unchanged.
pub struct CellPredictions<'a> {
    cells: CellFeatures<'a>,
    /// Indexed by algorithm, then cell.
    pub log_means: Vec<DVector<f64>>,
}

impl CellPredictions<'_> {
    /// Returns the part of a prediction's variance that is uncorrelated with all other predictions.
    pub fn get_independent_variance(&self, cell: usize) -> f64 {
        self.cells.get_independent_variance(cell)
    }

    /// Returns whether the cell has measurements and no planned tasks, as in a results file from a
    /// sweep.
    pub fn is_swept(&self, cell: usize) -> bool {
        self.cells.points[cell].is_some_and(|point| !point.is_planned && point.is_measured())
    }

    pub fn get_estimate(&self, algorithm: AlgorithmIndex, cell: usize) -> Option<LogEstimate> {
        self.cells.points[cell]?.get_estimate(algorithm)
    }
}

impl CellFeatures<'_> {
    fn get_independent_variance(&self, cell: usize) -> f64 {
        hierarchical_regression::ALGORITHM_VARIANCE
            * self.unexplained_fractions[cell].max(MIN_UNEXPLAINED_FRACTION)
    }
}

impl<'a> GaussianProcess<'a> {
    pub fn new(collective_data: &CollectiveDataset, dataset: &'a ConditionDataset) -> Self {
        let traits = CollectiveTraits::from_name(&collective_data.collective);
        let algorithms = &collective_data.algorithms;
        let make_feature_point =
            |point: &DataPoint| FeaturePoint::new(traits, point.layout, point.bytes);
        let feature_points = dataset.points.iter().map(make_feature_point).collect_vec();
        let max_feature_count = (MAX_MATRIX_ELEMENTS / algorithms.len())
            .isqrt()
            .min(MAX_FEATURES);
        let mut model = Self {
            dataset,
            traits,
            classes: algorithms
                .iter()
                .map(|name| AlgorithmClass::from_family(name.family_name()))
                .collect(),
            hierarchy: AlgorithmHierarchy::new(algorithms),
            basis: FeatureBasis::new(&feature_points, max_feature_count),
            intercept: 0.0,
            simulated_posterior: None,
            measured_posterior: None,
        };
        let get_simulated_estimate = |entry: &AlgorithmEntry| {
            entry.simulated_log.map(|log| LogEstimate {
                log: log.into(),
                variance: 0.0,
            })
        };
        if dataset
            .points
            .iter()
            .flat_map(|point| &point.entries)
            .any(|entry| entry.simulated_log.is_some())
        {
            model.simulated_posterior = Some(model.fit_residuals(get_simulated_estimate));
        }
        model.measured_posterior = Some(model.fit_residuals(AlgorithmEntry::get_estimate));
        model
    }

    /// Fits the residuals of the current model on the estimates that `get_estimate` selects, and
    /// adds their mean to the intercept.
    fn fit_residuals(
        &mut self,
        get_estimate: impl Fn(&AlgorithmEntry) -> Option<LogEstimate>,
    ) -> WeightPosterior {
        let has_estimates = |point: &&DataPoint| {
            point
                .entries
                .iter()
                .any(|entry| get_estimate(entry).is_some())
        };
        let points = self
            .dataset
            .points
            .iter()
            .filter(has_estimates)
            .collect_vec();
        let points = subsample_evenly(&points, MAX_CELLS).copied().collect_vec();
        let cells =
            self.compute_cell_features(points.iter().map(|point| (point.layout, point.bytes)));

        let mut residuals = vec![Vec::new(); self.classes.len()];
        for (cell, point) in points.iter().enumerate() {
            let estimates = || {
                (point.entries.iter())
                    .filter_map(|entry| Some((entry.algorithm, get_estimate(entry)?)))
            };
            let reference_level =
                compute_reference_level(estimates().map(|(_, estimate)| estimate.log))
                    .unwrap_or_default();
            for (algorithm, estimate) in estimates() {
                let residual = reference_level + compress_residual(estimate.log - reference_level)
                    - self.predict_mean(&cells, algorithm, cell);
                residuals[algorithm].push((
                    cell,
                    residual,
                    estimate.variance + cells.get_independent_variance(cell),
                ));
            }
        }
        let all_residuals = || residuals.iter().flatten().map(|residual| residual.1);
        let mean_residual = all_residuals().sum::<f64>() / all_residuals().count().max(1) as f64;
        self.intercept += mean_residual;

        self.hierarchy
            .compute_posterior(self.basis.feature_count(), |algorithm| {
                let (columns, observations): (Vec<_>, Vec<_>) = (residuals[algorithm].iter())
                    .map(|&(cell, residual, variance)| (cell, (residual - mean_residual, variance)))
                    .unzip();
                (!columns.is_empty()).then(|| {
                    InformationForm::new(cells.features.select_columns(&columns), &observations)
                })
            })
    }

    fn compute_cell_features(
        &self,
        calls: impl Iterator<Item = (LayoutSize, u64)>,
    ) -> CellFeatures<'a> {
        let (mut points, mut feature_points, mut prior_means) =
            (Vec::new(), Vec::new(), Vec::new());
        for (layout, bytes) in calls {
            points.push(self.dataset.find_point(layout, bytes));
            feature_points.push(FeaturePoint::new(self.traits, layout, bytes));
            let best_log_time = self.traits.estimate_best_time_us(layout, bytes).ln();
            prior_means.push(std::array::from_fn(|class| {
                let time = AlgorithmClass::ALL
                    .get(class)
                    .map(|&class| self.traits.estimate_time_us(class, layout, bytes));
                best_log_time
                    + time.map_or(0.0, |time| {
                        PRIOR_WEIGHT * compress_residual(time.ln() - best_log_time)
                    })
            }));
        }
        let features = self.basis.compute_features(&feature_points);
        let unexplained = features
            .column_iter()
            .map(|column| (1.0 - column.norm_squared()).max(0.0));
        CellFeatures {
            unexplained_fractions: unexplained.collect(),
            points,
            features,
            prior_means,
        }
    }

    /// Returns the posterior mean, on the scale of [`compress_residual`].
    fn predict_mean(&self, cells: &CellFeatures, algorithm: AlgorithmIndex, cell: usize) -> f64 {
        let class =
            self.classes[algorithm].map_or(AlgorithmClass::ALL.len(), |class| class as usize);
        let corrections = [&self.simulated_posterior, &self.measured_posterior]
            .into_iter()
            .flatten();
        let corrections = corrections.map(|posterior| {
            self.hierarchy
                .get_weights(posterior, algorithm)
                .dot(&cells.features.column(cell))
        });
        self.intercept + cells.prior_means[cell][class] + corrections.sum::<f64>()
    }

    pub fn predict(&self, calls: impl Iterator<Item = (LayoutSize, u64)>) -> CellPredictions<'a> {
        let cells = self.compute_cell_features(calls);
        let means = |algorithm| {
            DVector::from_fn(cells.points.len(), |cell, _| {
                self.predict_mean(&cells, algorithm, cell)
            })
        };
        let mut log_means = (0..self.classes.len()).map(means).collect_vec();
        for (cell, point) in cells.points.iter().enumerate() {
            if let Some(point) = point {
                condition_on_measurements(&mut log_means, &cells, cell, point);
            }
        }
        CellPredictions { cells, log_means }
    }

    /// Computes the loadings of an algorithm's predictions. They are zero in cells where it was
    /// measured.
    pub fn compute_loadings(
        &self,
        predictions: &CellPredictions,
        algorithm: AlgorithmIndex,
    ) -> Loadings {
        let mut features = predictions.cells.features.clone();
        for (cell, mut column) in features.column_iter_mut().enumerate() {
            if predictions.get_estimate(algorithm, cell).is_some() {
                column.fill(0.0);
            }
        }
        let loadings = |posterior| {
            self.hierarchy
                .compute_loadings(posterior, algorithm, &features)
        };
        self.measured_posterior
            .as_ref()
            .map(loadings)
            .unwrap_or_default()
    }
}

/// Conditions a cell's predictions on the measurements in that cell, and inverts the compression.
fn condition_on_measurements(
    log_means: &mut [DVector<f64>],
    cells: &CellFeatures,
    cell: usize,
    point: &DataPoint,
) {
    let Some(reference_level) =
        compute_reference_level(point.iter_estimates().map(|(_, estimate)| estimate.log))
    else {
        return;
    };
    // The measured algorithms' mean residual estimates the part of the shared term that the
    // features do not represent.
    let shared_variance =
        hierarchical_regression::SHARED_VARIANCE * cells.unexplained_fractions[cell];
    let residuals = point.iter_estimates().map(|(algorithm, estimate)| {
        reference_level + compress_residual(estimate.log - reference_level)
            - log_means[algorithm][cell]
    });
    let weight = point.iter_estimates().count() as f64 * shared_variance
        + cells.get_independent_variance(cell);
    let offset = residuals.sum::<f64>() * shared_variance / weight;
    for (algorithm, log_means) in log_means.iter_mut().enumerate() {
        let predicted =
            || reference_level + expand_residual(log_means[cell] + offset - reference_level);
        log_means[cell] = point
            .get_estimate(algorithm)
            .map_or_else(predicted, |estimate| estimate.log);
    }
}

/// Returns the second smallest value if there are at least three, in case the smallest is an
/// outlier, and otherwise the smallest.
fn compute_reference_level(log_values: impl Iterator<Item = f64>) -> Option<f64> {
    match log_values.k_smallest_by(3, f64::total_cmp).as_slice() {
        [_, second, _] => Some(*second),
        fewer => fewer.first().copied(),
    }
}

fn compress_residual(difference: f64) -> f64 {
    COMPRESSION_SCALE * (difference / COMPRESSION_SCALE).asinh()
}

fn expand_residual(difference: f64) -> f64 {
    COMPRESSION_SCALE * (difference / COMPRESSION_SCALE).clamp(-3.0, 3.0).sinh()
}
