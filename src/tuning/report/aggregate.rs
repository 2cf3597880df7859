//! Aggregates result rows into one set of metrics for each algorithm in each cell.

use std::path::PathBuf;

use anyhow::Result;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::MAX_LISTED;
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::table::Source;
use crate::model::results::{BALANCED, Cell, ResultsReader, Row, Status};
use crate::runtime::system::{SystemDescription, label_systems};
use crate::util::statistics::compute_median;
use crate::util::units::format_bytes;

/// Rows are aggregated only if all of these fields are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct GroupKey {
    pub cell: Cell,
    pub library: String,
    pub source: Source,
    /// When several files are read, each file without a recorded system counts as a separate
    /// system.
    pub system: String,
}

/// One algorithm's metrics in one cell: medians, if there are several rows.
#[derive(Clone)]
pub struct AlgorithmMetrics {
    pub algorithm: String,
    pub latency_us: f64,
    /// The range that covers each row's confidence interval, or its latency if it has no interval.
    /// `None` for a single row without an interval.
    pub interval_us: Option<(f64, f64)>,
    pub elapsed_us: Option<f64>,
    pub energy_j: Option<f64>,
    pub bound_efficiency: Option<f64>,
    pub core_to_core_latency_ns: Option<f64>,
}

pub struct CellResults {
    pub key: GroupKey,
    /// The fields that distinguish its system from the others; empty if there is only one system.
    pub system_label: String,
    /// Fastest first. Excludes any algorithm that gave an incorrect result.
    pub points: Vec<AlgorithmMetrics>,
    /// The algorithms that gave an incorrect result, timed out or crashed.
    pub failed_algorithms: Vec<(String, Status)>,
}

impl CellResults {
    pub fn find_point(&self, algorithm: &str) -> Option<&AlgorithmMetrics> {
        self.points
            .iter()
            .find(|point| point.algorithm == algorithm)
    }

    /// A label that distinguishes cells with the same collective, layout, size and arrival pattern.
    pub fn describe_conditions(&self) -> String {
        let GroupKey {
            cell,
            library,
            source,
            ..
        } = &self.key;
        let parts = [
            &self.system_label,
            &source.to_string(),
            library,
            &cell.datatype,
            &cell.op,
            &cell.placement,
            &cell.buffers,
            &cell.memory,
        ];
        parts.iter().filter(|part| !part.is_empty()).join(", ")
    }

    /// The speedup of the fastest algorithm over the default.
    pub fn compute_best_speedup(&self) -> Option<f64> {
        Some(self.find_point(DEFAULT)?.latency_us / self.points[0].latency_us)
    }
}

#[derive(Serialize)]
pub struct FailedRow {
    cell: String,
    algorithm: String,
    status: String,
    note: String,
}

#[derive(Default)]
pub struct AggregatedResults {
    /// Sorted by cell.
    pub cells: Vec<CellResults>,
    pub is_across_systems: bool,
    pub row_count: usize,
    pub failed_row_count: usize,
    /// The first `MAX_LISTED` failed rows.
    pub failures: Vec<FailedRow>,
}

impl AggregatedResults {
    /// With `is_across_systems`, rows from different systems are aggregated as repetitions.
    pub fn read(files: &[PathBuf], is_across_systems: bool) -> Result<Self> {
        let mut results = Self {
            is_across_systems,
            ..Self::default()
        };
        let mut groups = FxHashMap::<GroupKey, (Vec<AlgorithmMetrics>, Vec<_>)>::default();
        for file in files {
            let fallback_system = match files.len() {
                1 => String::new(),
                _ => (SystemDescription::default().with_field("file", &file.to_string_lossy()))
                    .to_string(),
            };
            for row in ResultsReader::open(file)?.infer_missing_systems() {
                let row = row?;
                if row.task.cell.subject.as_workload().is_some() {
                    continue;
                }
                results.row_count += 1;
                let point = AlgorithmMetrics::from_row(&row);
                if point.is_none() {
                    results.record_failure(&row);
                }
                let setting = GroupKey {
                    cell: row.task.cell,
                    library: row.library,
                    source: row.source,
                    system: match row.system {
                        _ if is_across_systems => String::new(),
                        system if system.is_empty() => fallback_system.clone(),
                        system => system,
                    },
                };
                let (points, broken) = groups.entry(setting).or_default();
                points.extend(point);
                if matches!(
                    row.status,
                    Status::Wrong | Status::Timeout | Status::Crashed
                ) {
                    broken.push((row.task.algorithm.to_string(), row.status));
                }
            }
        }
        let systems = groups.keys().map(|setting| setting.system.as_str());
        let systems = systems.unique().collect_vec();
        let labels: FxHashMap<_, _> = (systems.iter().map(|&system| system.to_owned()))
            .zip(label_systems(&systems))
            .collect();
        let create_cell_results =
            |(setting, (points, broken)): (GroupKey, (Vec<_>, Vec<_>))| CellResults {
                points: rank_algorithms(points, &broken),
                system_label: labels[&setting.system].clone(),
                key: setting,
                failed_algorithms: broken,
            };
        results.cells = groups.into_iter().map(create_cell_results).collect();
        results
            .cells
            .sort_by(|a, b| a.key.sort_key().cmp(&b.key.sort_key()));
        Ok(results)
    }

    fn record_failure(&mut self, row: &Row) {
        self.failed_row_count += 1;
        if self.failures.len() < MAX_LISTED {
            self.failures.push(FailedRow {
                cell: describe_cell(&row.task.cell),
                algorithm: row.task.algorithm.to_string(),
                status: row.status.to_string(),
                note: row.note.clone(),
            });
        }
    }

    pub fn list_sources(&self) -> Vec<Source> {
        self.cells
            .iter()
            .map(|cell_results| cell_results.key.source)
            .unique()
            .collect()
    }

    pub fn list_systems(&self) -> impl Iterator<Item = &str> {
        let systems = self
            .cells
            .iter()
            .map(|cell_results| cell_results.key.system.as_str());
        systems.unique()
    }

    pub fn list_libraries(&self) -> Vec<&str> {
        let libraries = self
            .cells
            .iter()
            .map(|cell_results| cell_results.key.library.as_str());
        libraries
            .filter(|library| !library.is_empty())
            .unique()
            .take(MAX_LISTED)
            .collect()
    }
}

impl GroupKey {
    fn sort_key(&self) -> (&Cell, &str, &str, u8) {
        (&self.cell, &self.system, &self.library, self.source as u8)
    }
}

impl AlgorithmMetrics {
    fn from_row(row: &Row) -> Option<Self> {
        Some(Self {
            latency_us: row
                .latency_us
                .filter(|&time| row.status == Status::Ok && time > 0.0)?,
            algorithm: row.task.algorithm.to_string(),
            interval_us: row.latency_low_us.zip(row.latency_high_us),
            elapsed_us: row.elapsed_us,
            energy_j: row.energy_j,
            bound_efficiency: row.bound_efficiency,
            core_to_core_latency_ns: row.core_to_core_latency_ns,
        })
    }

    pub fn range_us(&self) -> (f64, f64) {
        self.interval_us
            .unwrap_or((self.latency_us, self.latency_us))
    }

    fn from_repeats(repeats: &[Self]) -> Self {
        if let [only] = repeats {
            return only.clone();
        }
        let median_of =
            |metric: fn(&Self) -> Option<f64>| compute_median(repeats.iter().filter_map(metric));
        Self {
            algorithm: repeats[0].algorithm.clone(),
            latency_us: median_of(|point| Some(point.latency_us)).unwrap_or(repeats[0].latency_us),
            interval_us: repeats
                .iter()
                .map(Self::range_us)
                .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))),
            elapsed_us: median_of(|point| point.elapsed_us),
            energy_j: median_of(|point| point.energy_j),
            bound_efficiency: median_of(|point| point.bound_efficiency),
            core_to_core_latency_ns: median_of(|point| point.core_to_core_latency_ns),
        }
    }
}

fn rank_algorithms(
    mut rows: Vec<AlgorithmMetrics>,
    broken: &[(String, Status)],
) -> Vec<AlgorithmMetrics> {
    let incorrect = broken.iter().filter(|(_, status)| *status == Status::Wrong);
    let incorrect: rustc_hash::FxHashSet<_> = incorrect.map(|(algorithm, _)| algorithm).collect();
    rows.retain(|point| !incorrect.contains(&point.algorithm));
    rows.sort_by(|a, b| a.algorithm.cmp(&b.algorithm));
    let points = rows
        .chunk_by(|a, b| a.algorithm == b.algorithm)
        .map(AlgorithmMetrics::from_repeats);
    points
        .sorted_by(|a, b| a.latency_us.total_cmp(&b.latency_us))
        .collect()
}

pub fn describe_cell(cell: &Cell) -> String {
    let Cell {
        subject,
        layout,
        bytes,
        arrival,
        ..
    } = cell;
    let mut text = format!("{subject} of {} on {layout}", format_bytes(*bytes));
    if !arrival.is_empty() && arrival != BALANCED {
        text += &format!(", {arrival}");
    }
    text
}
