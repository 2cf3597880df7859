//! Fits a machine model's parameters to measured latencies and powers.

mod error_stats;
mod parameter;
mod samples;
mod solver;

use anyhow::{Result, ensure};
pub use error_stats::{ErrorDistribution, LatencyComparison};
use itertools::Itertools;
pub use parameter::MachineParameter;
pub use samples::{CalibrationDataset, CalibrationSample};

use super::MachineModel;
use super::model::PowerModel;
use super::quantity::Watts;
use crate::model::results::Row;
use crate::util::statistics::compute_median;

/// A parameter is unobservable if no latency's logarithmic derivative by it exceeds this.
const MIN_SENSITIVITY: f64 = 1e-3;

pub struct ParameterEstimate {
    pub parameter: MachineParameter,
    /// Two standard errors of its logarithm, or `None` if no result depends on it.
    pub uncertainty: Option<f64>,
}

pub struct Calibration {
    pub model: MachineModel,
    pub estimates: Vec<ParameterEstimate>,
}

/// Fits the parameters of `initial_model`, except `fixed_parameters`.
pub fn calibrate(
    initial_model: &MachineModel,
    samples: &[CalibrationSample],
    fixed_parameters: &[MachineParameter],
) -> Result<Calibration> {
    let free_parameters = MachineParameter::list_fittable(initial_model)
        .filter(|parameter| !fixed_parameters.contains(parameter));
    let free_parameters = free_parameters.collect_vec();
    ensure!(
        !free_parameters.is_empty(),
        "--keep fixes every parameter, so there is none to fit"
    );

    // Fit link parameters first, so that they absorb effects that are confounded with CPU costs.
    let mut model = initial_model.clone();
    let link_parameters = free_parameters
        .iter()
        .copied()
        .filter(|parameter| parameter.is_link_parameter());
    solver::fit_parameters(&mut model, &link_parameters.collect_vec(), samples)?;
    let linearization = solver::fit_parameters(&mut model, &free_parameters, samples)?;

    let is_observable =
        |column: usize| linearization.jacobian.column(column).amax() > MIN_SENSITIVITY;
    let uncertainties = linearization.compute_uncertainties();
    let mut estimates = Vec::new();
    for (column, &parameter) in free_parameters.iter().enumerate() {
        if !is_observable(column) {
            restore_if_insensitive(&mut model, initial_model, parameter, samples)?;
        }
        estimates.push(ParameterEstimate {
            parameter,
            uncertainty: is_observable(column).then_some(uncertainties[column]),
        });
    }
    Ok(Calibration { model, estimates })
}

/// Restores an unobservable parameter's initial value, unless that changes the residuals.
fn restore_if_insensitive(
    model: &mut MachineModel,
    initial_model: &MachineModel,
    parameter: MachineParameter,
    samples: &[CalibrationSample],
) -> Result<()> {
    let mut restored = model.clone();
    parameter.set_cost(&mut restored, parameter.get_cost(initial_model));
    let change =
        solver::compute_residuals(&restored, samples)? - solver::compute_residuals(model, samples)?;
    if change.amax() < 2.0 * MIN_SENSITIVITY {
        *model = restored;
    }
    Ok(())
}

/// Sets the power model from the rows that have both `power_w` and `idle_power_w`, and returns
/// their count. Energy counters cover an entire node, so `working` is set equal to `spinning`, and
/// both include the links' power.
pub fn calibrate_power(model: &mut MachineModel, rows: &[Row]) -> usize {
    let get_powers = |row: &Row| {
        let (layout, idle) = (row.task.cell.layout, row.idle_power_w?);
        let per_rank = (row.power_w? - idle).max(0.0) / f64::from(layout.rank_count);
        Some((idle / f64::from(layout.node_count), per_rank))
    };
    let spinning_rows = rows
        .iter()
        .filter(|row| !row.task.algorithm.contains("wait=sleep"));
    let (idle, per_rank): (Vec<_>, Vec<_>) = spinning_rows.filter_map(get_powers).unzip();
    let row_count = idle.len();
    if let Some(medians) = compute_median(idle).zip(compute_median(per_rank)) {
        let [idle, spinning] =
            [medians.0, medians.1].map(|watts| Watts((watts * 1e3).round() / 1e3));
        model.power = Some(PowerModel {
            idle,
            working: spinning,
            spinning,
            link: Watts(0.0),
            ..model.power.take().unwrap_or_default()
        });
    }
    row_count
}
