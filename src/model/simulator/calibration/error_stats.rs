//! Summarizes the relative errors of simulated against measured latencies.

use anyhow::Result;
use itertools::Itertools;

use super::{CalibrationSample, samples};
use crate::model::results::Task;
use crate::model::simulator::MachineModel;

/// One task's latencies, in seconds.
pub struct LatencyComparison<'a> {
    pub task: &'a Task,
    pub measured: f64,
    pub simulated: f64,
}

impl LatencyComparison<'_> {
    /// Relative to the measured latency; negative if the simulated latency is lower.
    pub fn relative_error(&self) -> f64 {
        self.simulated / self.measured - 1.0
    }
}

/// Comparisons sorted by absolute relative error, ascending.
pub struct ErrorDistribution<'a>(pub Vec<LatencyComparison<'a>>);

impl<'a> ErrorDistribution<'a> {
    pub fn from_samples(model: &MachineModel, samples: &'a [CalibrationSample]) -> Result<Self> {
        let latencies = samples::simulate_latencies(model, samples)?;
        let compare = |(sample, simulated): (&'a CalibrationSample, f64)| LatencyComparison {
            task: &sample.task,
            measured: sample.latency,
            simulated,
        };
        Ok(Self::from_comparisons(
            samples.iter().zip(latencies).map(compare),
        ))
    }

    pub fn merge(self, other: Self) -> Self {
        Self::from_comparisons(self.0.into_iter().chain(other.0))
    }

    fn from_comparisons(comparisons: impl Iterator<Item = LatencyComparison<'a>>) -> Self {
        let magnitude = |comparison: &LatencyComparison| comparison.relative_error().abs();
        Self(
            comparisons
                .sorted_by(|a, b| magnitude(a).total_cmp(&magnitude(b)))
                .collect(),
        )
    }

    /// The nearest-rank quantile of the absolute relative errors.
    pub fn get_quantile(&self, quantile: f64) -> Option<f64> {
        let position = (quantile * self.0.len() as f64).ceil() as usize;
        Some(self.0.get(position.max(1) - 1)?.relative_error().abs())
    }
}
