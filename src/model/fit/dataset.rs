//! Aggregated measurements of one collective, grouped by conditions, layout, size and algorithm.

use super::conditions::{self, Condition};
use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::layout::LayoutSize;
use crate::model::results::Task;

/// An index into [`CollectiveDataset::algorithms`].
pub type AlgorithmIndex = usize;

/// `default` has index 0, even if it was not measured.
pub const DEFAULT_INDEX: AlgorithmIndex = 0;

pub struct CollectiveDataset {
    pub collective: String,
    /// `default`, then the other algorithms sorted by name, without `excluded_algorithms`.
    pub algorithms: Vec<AlgorithmId>,
    /// Algorithms that returned an incorrect result.
    pub excluded_algorithms: Vec<AlgorithmId>,
    pub datasets: Vec<ConditionDataset>,
}

/// The cells of one collective under one set of conditions.
#[derive(Clone)]
pub struct ConditionDataset {
    /// Indexed by [`Condition`]. Library, source and system are empty if there are no measurements.
    pub conditions: Vec<String>,
    /// Sorted by layout, then size.
    pub points: Vec<DataPoint>,
}

/// The data for one layout and size.
#[derive(Clone)]
pub struct DataPoint {
    pub layout: LayoutSize,
    pub bytes: u64,
    /// Sorted by algorithm.
    pub entries: Vec<AlgorithmEntry>,
    /// Whether the cell has planned tasks. If so, algorithms without an entry are not applicable.
    pub is_planned: bool,
}

#[derive(Clone, Copy)]
pub struct AlgorithmEntry {
    pub algorithm: AlgorithmIndex,
    pub outcome: MeasurementOutcome,
    /// The log objective from the simulated prior.
    pub simulated_log: Option<f32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum MeasurementOutcome {
    Measured(LogEstimate),
    /// Timed out, crashed or produced no objective value.
    Failed,
    Unsupported,
    /// Applicable, but not yet measured.
    Planned,
}

/// An estimate of the natural logarithm of the objective.
#[derive(Clone, Copy, PartialEq)]
pub struct LogEstimate {
    pub log: f64,
    pub variance: f64,
}

impl AlgorithmEntry {
    pub fn get_estimate(&self) -> Option<LogEstimate> {
        match self.outcome {
            MeasurementOutcome::Measured(estimate) => Some(estimate),
            _ => None,
        }
    }
}

impl DataPoint {
    pub fn get_outcome(&self, algorithm: AlgorithmIndex) -> Option<MeasurementOutcome> {
        let index = (self.entries).binary_search_by_key(&algorithm, |entry| entry.algorithm);
        index.ok().map(|index| self.entries[index].outcome)
    }

    pub fn get_estimate(&self, algorithm: AlgorithmIndex) -> Option<LogEstimate> {
        match self.get_outcome(algorithm)? {
            MeasurementOutcome::Measured(estimate) => Some(estimate),
            _ => None,
        }
    }

    pub fn iter_estimates(&self) -> impl Iterator<Item = (AlgorithmIndex, LogEstimate)> {
        (self.entries.iter()).filter_map(|entry| Some((entry.algorithm, entry.get_estimate()?)))
    }

    pub fn is_measured(&self) -> bool {
        self.iter_estimates().next().is_some()
    }

    /// Returns the lowest measured log objective.
    pub fn find_min_log(&self) -> Option<f64> {
        self.iter_estimates()
            .map(|(_, estimate)| estimate.log)
            .reduce(f64::min)
    }
}

impl ConditionDataset {
    pub fn get_condition(&self, condition: Condition) -> &str {
        &self.conditions[condition as usize]
    }

    pub fn is_measured(&self) -> bool {
        self.points.iter().any(DataPoint::is_measured)
    }

    /// Returns whether the default is measured or planned in any cell.
    pub fn has_default(&self) -> bool {
        let mut outcomes = self
            .points
            .iter()
            .filter_map(|point| point.get_outcome(DEFAULT_INDEX));
        outcomes.any(|outcome| {
            matches!(
                outcome,
                MeasurementOutcome::Measured(_) | MeasurementOutcome::Planned
            )
        })
    }

    pub fn group_by_layout(&self) -> impl Iterator<Item = &[DataPoint]> {
        self.points.chunk_by(|a, b| a.layout == b.layout)
    }

    /// Returns an empty slice if `layout` is not in the dataset.
    pub fn get_layout_points(&self, layout: LayoutSize) -> &[DataPoint] {
        let start = self.points.partition_point(|point| point.layout < layout);
        let end = self.points.partition_point(|point| point.layout <= layout);
        &self.points[start..end]
    }

    pub fn find_point(&self, layout: LayoutSize, bytes: u64) -> Option<&DataPoint> {
        let key = |point: &DataPoint| (point.layout, point.bytes);
        let index = self.points.binary_search_by_key(&(layout, bytes), key);
        index.ok().map(|index| &self.points[index])
    }
}

impl CollectiveDataset {
    pub fn find_algorithm(&self, name: &str) -> Option<AlgorithmIndex> {
        let search_result = self.algorithms[1..].binary_search_by(|other| other.as_str().cmp(name));
        search_result
            .ok()
            .map(|index| index + 1)
            .or((name == DEFAULT).then_some(DEFAULT_INDEX))
    }

    /// Builds the task that measures `algorithm` at `point` under the conditions of `dataset`.
    pub fn make_task(
        &self,
        dataset: &ConditionDataset,
        point: &DataPoint,
        algorithm: AlgorithmIndex,
    ) -> Task {
        Task {
            cell: conditions::make_cell(
                &self.collective,
                point.layout,
                point.bytes,
                &dataset.conditions,
            ),
            algorithm: self.algorithms[algorithm].clone(),
        }
    }
}
