//! Fits costs by robust least squares on log latencies (Huber loss, Levenberg-Marquardt).
//!
//! A simulated latency is the sum of the costs on its critical path, so it is linear in the costs
//! until that path changes. Each round estimates this linear surrogate by finite differences, with
//! one simulation per parameter, minimizes its loss, and verifies the step by a backtracking line
//! search. The surrogate is cheap to evaluate and stays valid over orders of magnitude.

use anyhow::Result;
use nalgebra::{DMatrix, DVector};

use super::{CalibrationSample, MachineParameter, samples};
use crate::model::simulator::MachineModel;

const MAX_ROUNDS: usize = 8;
const FINITE_DIFFERENCE_STEP: f64 = 0.1;
/// Larger residuals are penalized linearly (Huber, 1964), which limits the influence of outliers.
const HUBER_DELTA: f64 = 0.1;
/// Regularizes toward the initial values, which resolves unidentifiable parameters.
const RIDGE_WEIGHT: f64 = 1e-5;
/// The lower bound on the estimated relative measurement noise.
const MIN_NOISE: f64 = 0.005;

/// The residuals and their derivatives at one set of parameter values.
pub struct Linearization {
    /// `ln(simulated / measured)` for each sample.
    residuals: DVector<f64>,
    /// The fraction of each sample's latency (row) that is due to each parameter (column).
    pub jacobian: DMatrix<f64>,
}

pub fn compute_residuals(
    model: &MachineModel,
    samples: &[CalibrationSample],
) -> Result<DVector<f64>> {
    let latencies = samples::simulate_latencies(model, samples)?;
    let residual = |row: usize, _| (latencies[row].max(1e-12) / samples[row].latency).ln();
    Ok(DVector::from_fn(samples.len(), residual))
}

/// Minimizes the loss over `parameters`, updating `model` in place.
pub fn fit_parameters(
    model: &mut MachineModel,
    parameters: &[MachineParameter],
    samples: &[CalibrationSample],
) -> Result<Linearization> {
    for parameter in parameters {
        parameter.set_cost(model, parameter.get_initial_cost(model));
    }
    let mut displacement = DVector::zeros(parameters.len());
    let mut linearization = Linearization::from_model(model, parameters, samples)?;
    for _ in 0..MAX_ROUNDS {
        let loss_before = compute_loss(&linearization.residuals, &displacement);
        let step = linearization.solve_step(&displacement);
        let mut accepted = None;
        for step in [1.0, 0.5, 0.2].map(|factor| &step * factor) {
            let trial = scale_costs(model, parameters, &step);
            let loss_after = compute_loss(
                &compute_residuals(&trial, samples)?,
                &(&displacement + &step),
            );
            if loss_after < loss_before {
                accepted = Some((trial, step, loss_after));
                break;
            }
        }
        let Some((trial, step, loss_after)) = accepted else {
            break;
        };
        (*model, displacement) = (trial, displacement + step);
        linearization = Linearization::from_model(model, parameters, samples)?;
        if loss_after > 0.99 * loss_before {
            break;
        }
    }
    Ok(linearization)
}

/// Returns `model` with each cost multiplied by `exp(step)`.
fn scale_costs(
    model: &MachineModel,
    parameters: &[MachineParameter],
    step: &DVector<f64>,
) -> MachineModel {
    let mut scaled = model.clone();
    for (parameter, step) in parameters.iter().zip(step) {
        parameter.set_cost(&mut scaled, parameter.get_cost(model) * step.exp());
    }
    scaled
}

fn compute_loss(residuals: &DVector<f64>, displacement: &DVector<f64>) -> f64 {
    let huber = |residual: &f64| {
        let clipped = residual.abs().min(HUBER_DELTA);
        clipped * (2.0 * residual.abs() - clipped)
    };
    residuals.iter().map(huber).sum::<f64>() + RIDGE_WEIGHT * displacement.norm_squared()
}

impl Linearization {
    fn from_model(
        model: &MachineModel,
        parameters: &[MachineParameter],
        samples: &[CalibrationSample],
    ) -> Result<Self> {
        let residuals = compute_residuals(model, samples)?;
        let mut jacobian = DMatrix::zeros(samples.len(), parameters.len());
        for (column, parameter) in parameters.iter().enumerate() {
            let mut perturbed = model.clone();
            parameter.set_cost(
                &mut perturbed,
                parameter.get_cost(model) * (1.0 + FINITE_DIFFERENCE_STEP),
            );
            let change = compute_residuals(&perturbed, samples)? - &residuals;
            let to_derivative =
                |change: f64| (change.exp_m1() / FINITE_DIFFERENCE_STEP).clamp(0.0, 1.0);
            jacobian.set_column(column, &change.map(to_derivative));
        }
        // If two costs tie for the critical path, both derivatives are 1, so normalize each row.
        for mut row in jacobian.row_iter_mut() {
            row /= row.sum().max(1.0);
        }
        Ok(Self {
            residuals,
            jacobian,
        })
    }

    /// The surrogate's prediction after a `step` in the log costs.
    fn extrapolate(&self, step: &DVector<f64>) -> Self {
        let factors = step.map(f64::exp);
        let latency_ratios =
            (&self.jacobian * factors.add_scalar(-1.0)).map(|change| (1.0 + change).max(1e-9));
        let derivative =
            |row, column| self.jacobian[(row, column)] * factors[column] / latency_ratios[row];
        Self {
            residuals: &self.residuals + latency_ratios.map(f64::ln),
            jacobian: DMatrix::from_fn(self.jacobian.nrows(), self.jacobian.ncols(), derivative),
        }
    }

    /// Minimizes the surrogate's loss by Levenberg-Marquardt with iteratively reweighted residuals.
    fn solve_step(&self, displacement: &DVector<f64>) -> DVector<f64> {
        let mut step = DVector::zeros(displacement.len());
        let mut damping = 1e-2;
        for _ in 0..200 {
            let (current, position) = (self.extrapolate(&step), displacement + &step);
            let weights = current
                .residuals
                .map(|residual| HUBER_DELTA / residual.abs().max(HUBER_DELTA));
            let gradient = current
                .jacobian
                .tr_mul(&current.residuals.component_mul(&weights))
                + &position * RIDGE_WEIGHT;
            let Some(normal_matrix) = current
                .compute_normal_matrix(&weights, RIDGE_WEIGHT + damping)
                .cholesky()
            else {
                break;
            };
            let change = normal_matrix.solve(&gradient);
            let trial = &step - &change / change.amax().max(1.0);
            if compute_loss(
                &self.extrapolate(&trial).residuals,
                &(displacement + &trial),
            ) < compute_loss(&current.residuals, &position)
            {
                (step, damping) = (trial, damping / 3.0);
            } else {
                damping *= 4.0;
            }
        }
        step
    }

    fn compute_normal_matrix(&self, weights: &DVector<f64>, ridge: f64) -> DMatrix<f64> {
        let parameter_count = self.jacobian.ncols();
        let weighted = |row, column| self.jacobian[(row, column)] * weights[row];
        let weighted = DMatrix::from_fn(self.jacobian.nrows(), parameter_count, weighted);
        self.jacobian.tr_mul(&weighted)
            + DMatrix::identity(parameter_count, parameter_count) * ridge
    }

    /// Two standard errors of each log cost, assuming independent residuals.
    pub fn compute_uncertainties(&self) -> DVector<f64> {
        let (sample_count, parameter_count) = self.jacobian.shape();
        let degrees_of_freedom = sample_count.saturating_sub(parameter_count).max(1);
        let noise = (self.residuals.norm() / (degrees_of_freedom as f64).sqrt()).max(MIN_NOISE);
        let normal_matrix = self.compute_normal_matrix(&DVector::repeat(sample_count, 1.0), 1e-9);
        match normal_matrix.try_inverse() {
            Some(covariance) => covariance
                .diagonal()
                .map(|variance| 2.0 * noise * variance.sqrt()),
            None => DVector::repeat(parameter_count, f64::INFINITY),
        }
    }
}
