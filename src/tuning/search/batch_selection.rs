//! Greedy batch selection: ranks one dataset's candidate measurements by expected regret reduction
//! per unit cost, and conditions the remaining candidates on each one that is selected.

use nalgebra::{DMatrix, DVector};

use super::acquisition::{AcquisitionFunction, Arm, JointPosterior};
use crate::model::cost::CostModel;
use crate::model::fit::dataset::{
    CollectiveDataset, ConditionDataset, DataPoint, MeasurementOutcome,
};
use crate::model::fit::hierarchical_regression::{Loadings, compute_covariance};
use crate::model::results::Task;

/// The assumed noise variance of a new measurement's log objective.
const MEASUREMENT_VARIANCE: f64 = 1e-3;

/// A candidate's cost bound assumes a log latency this many standard deviations above the mean.
const COST_SIGMA_MARGIN: f64 = 2.0;

/// A candidate is ignored unless its regret reduction, summed over all cells, exceeds this.
const MIN_REGRET_REDUCTION: f64 = 1e-6;

pub struct MeasurementCandidate {
    arm: Arm,
    pub expected_cost: f64,
    cost_upper_bound: f64,
    /// `variance` and `scaled_covariance` are conditional on the candidates selected so far.
    variance: f64,
    scaled_covariance: DVector<f32>,
    regret_reduction: f64,
}

impl MeasurementCandidate {
    fn update_regret_reduction(&mut self) {
        self.regret_reduction = f64::from(self.scaled_covariance.dot(&self.scaled_covariance))
            / (self.variance + MEASUREMENT_VARIANCE);
    }

    pub fn compute_value_per_cost(&self) -> f64 {
        self.regret_reduction / self.expected_cost
    }
}

/// The cost models of one dataset's candidates.
pub struct CandidateCosts {
    /// One for each of [`JointPosterior::points`].
    pub cost_models: Vec<CostModel>,
    /// Whether the objective is latency. Other objectives do not predict a measurement's cost.
    pub uses_predicted_latency: bool,
    /// The maximum cost of a single measurement.
    pub max_cost: f64,
}

pub struct CandidatePool<'a> {
    collective_data: &'a CollectiveDataset,
    dataset: &'a ConditionDataset,
    points: Vec<&'a DataPoint>,
    candidates: Vec<MeasurementCandidate>,
    /// One for each candidate.
    loadings: Vec<Loadings>,
    /// An incremental Cholesky factor. For each selected candidate, a column of its conditional
    /// covariances with all candidates, divided by its standard deviation.
    cholesky_columns: DMatrix<f64>,
}

impl<'a> CandidatePool<'a> {
    /// Keeps the `pool_size` candidates with the highest value per cost.
    pub fn new(
        collective_data: &'a CollectiveDataset,
        dataset: &'a ConditionDataset,
        posterior: &JointPosterior<'a>,
        costs: &CandidateCosts,
        pool_size: usize,
    ) -> Self {
        let acquisition = AcquisitionFunction::new(posterior);
        let mut candidates = Vec::new();
        for algorithm in 0..collective_data.algorithms.len() {
            for (cell, scaled_covariance) in acquisition
                .compute_scaled_covariances(algorithm)
                .column_iter()
                .enumerate()
            {
                if posterior.points[cell].get_outcome(algorithm)
                    == Some(MeasurementOutcome::Planned)
                {
                    let arm = Arm { algorithm, cell };
                    candidates.push(make_candidate(
                        posterior,
                        costs,
                        arm,
                        scaled_covariance.map(narrow_to_f32),
                    ));
                }
            }
            candidates.retain(|candidate| candidate.cost_upper_bound <= costs.max_cost);
            candidates.sort_by(|a, b| {
                b.compute_value_per_cost()
                    .total_cmp(&a.compute_value_per_cost())
            });
            candidates.truncate(pool_size);
        }
        let loadings = candidates
            .iter()
            .map(|candidate| posterior.extract_loadings(candidate.arm));
        Self {
            collective_data,
            dataset,
            points: posterior.points.clone(),
            loadings: loadings.collect(),
            cholesky_columns: DMatrix::zeros(candidates.len(), 0),
            candidates,
        }
    }

    /// Returns the candidate with the highest value per cost whose cost bound is at most
    /// `max_cost`, and its index.
    pub fn find_best(&self, max_cost: f64) -> Option<(usize, &MeasurementCandidate)> {
        let eligible = self.candidates.iter().enumerate();
        let eligible = eligible.filter(|(_, candidate)| {
            candidate.regret_reduction > MIN_REGRET_REDUCTION
                && candidate.cost_upper_bound <= max_cost
        });
        eligible.max_by(|a, b| {
            a.1.compute_value_per_cost()
                .total_cmp(&b.1.compute_value_per_cost())
        })
    }

    /// Selects a candidate and applies a rank-one update to the others. In a Gaussian process, the
    /// posterior covariance does not depend on the measured value, so the update can precede the
    /// measurement.
    pub fn select_candidate(&mut self, index: usize) -> Task {
        let selected = &self.candidates[index];
        let (arm, sigma) = (
            selected.arm,
            (selected.variance + MEASUREMENT_VARIANCE).sqrt(),
        );
        let scaled_covariance = &selected.scaled_covariance / sigma as f32;
        let covariances = (self.loadings.iter())
            .map(|other| compute_covariance((other, 0), (&self.loadings[index], 0)));
        let mut cholesky_column = DVector::from_iterator(self.candidates.len(), covariances);
        cholesky_column -= &self.cholesky_columns * self.cholesky_columns.row(index).transpose();
        cholesky_column /= sigma;

        for (candidate, &loading) in self.candidates.iter_mut().zip(&cholesky_column) {
            candidate.variance = (candidate.variance - loading * loading).max(0.0);
            candidate
                .scaled_covariance
                .axpy(-loading as f32, &scaled_covariance, 1.0);
            candidate.update_regret_reduction();
        }
        self.candidates[index].cost_upper_bound = f64::INFINITY;
        self.cholesky_columns
            .extend(cholesky_column.iter().copied());
        self.collective_data
            .make_task(self.dataset, self.points[arm.cell], arm.algorithm)
    }
}

/// Flushes tiny values to zero, because their products would be subnormal and slow.
fn narrow_to_f32(value: f64) -> f32 {
    if value.abs() < 1e-12 {
        0.0
    } else {
        value as f32
    }
}

fn make_candidate(
    posterior: &JointPosterior,
    costs: &CandidateCosts,
    arm: Arm,
    scaled_covariance: DVector<f32>,
) -> MeasurementCandidate {
    let variance = posterior.compute_variance(arm);
    let estimate_cost = |log_offset: f64| {
        let latency = costs
            .uses_predicted_latency
            .then(|| (posterior.get_mean(arm) + log_offset).exp());
        costs.cost_models[arm.cell].estimate_cost(latency)
    };
    let mut candidate = MeasurementCandidate {
        arm,
        expected_cost: estimate_cost(variance / 2.0),
        cost_upper_bound: estimate_cost(COST_SIGMA_MARGIN * variance.sqrt()),
        variance,
        scaled_covariance,
        regret_reduction: 0.0,
    };
    candidate.update_regret_reduction();
    candidate
}
