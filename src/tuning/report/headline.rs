//! Computes the report's headline: the speedup over the default, overall and per collective.

use itertools::Itertools;
use serde::Serialize;

use super::MAX_LISTED;
use super::aggregate::{AggregatedResults, describe_cell};
use crate::collectives::table::Objective;
use crate::model::results::Cell;
use crate::tuning::validation::TuningOutcome;
use crate::util::statistics::compute_geometric_mean;

#[derive(Serialize)]
pub struct Headline {
    speedup: String,
    cell_count: usize,
    objective: Objective,
    /// Whether this is a table's confirmed speedup. Otherwise it is that of each cell's fastest
    /// algorithm in the same data (an oracle).
    is_confirmed: bool,
    /// The label of its system; empty if the page has only one.
    system: String,
    interval: Option<String>,
    /// Largest speedup first.
    collectives: Vec<CollectiveSpeedup>,
}

#[derive(Serialize)]
struct CollectiveSpeedup {
    collective: String,
    speedup: String,
    /// The bar's length relative to the longest bar. Bars start at a speedup of 1.
    bar_percent: u32,
    min: String,
    max: String,
    max_cell: String,
}

impl Headline {
    /// The confirmed speedup if there is one. Otherwise, one oracle speedup for each system that
    /// has a latency for `default` in some cell.
    pub fn list(results: &AggregatedResults, outcome: Option<&TuningOutcome>) -> Vec<Self> {
        if let Some(outcome) =
            outcome.filter(|outcome| !outcome.cell_speedups.is_empty() || !outcome.notes.is_empty())
        {
            let speedups = outcome
                .cell_speedups
                .iter()
                .map(|(cell, speedup)| (cell, *speedup));
            return Vec::from_iter(Self::from_speedups(
                "",
                &speedups.collect_vec(),
                Some(outcome),
            ));
        }
        let speedups = results.cells.iter().filter_map(|cell_results| {
            let speedup = (&cell_results.key.cell, cell_results.compute_best_speedup()?);
            Some((cell_results.system_label.as_str(), speedup))
        });
        let by_system = speedups
            .into_group_map()
            .into_iter()
            .sorted_by_key(|entry| entry.0);
        by_system
            .filter_map(|(system, speedups)| Self::from_speedups(system, &speedups, None))
            .take(MAX_LISTED)
            .collect()
    }

    fn from_speedups(
        system: &str,
        speedups: &[(&Cell, f64)],
        confirmed: Option<&TuningOutcome>,
    ) -> Option<Self> {
        let mean = |speedups: &[(&Cell, f64)]| {
            compute_geometric_mean(speedups.iter().map(|(_, speedup)| *speedup))
        };
        let groups = speedups.chunk_by(|a, b| a.0.subject == b.0.subject);
        let groups = groups
            .map(|group| (mean(group), group))
            .sorted_by(|a, b| b.0.total_cmp(&a.0))
            .collect_vec();
        let max_speedup = groups.first()?.0;
        let summarize_collective = |&(speedup, group): &(f64, &[(&Cell, f64)])| {
            let (min, max) = group
                .iter()
                .minmax_by(|a, b| a.1.total_cmp(&b.1))
                .into_option()?;
            Some(CollectiveSpeedup {
                collective: max.0.subject.to_string(),
                speedup: format_ratio(speedup),
                bar_percent: (100.0 * (speedup - 1.0) / (max_speedup - 1.0)) as u32,
                min: format_ratio(min.1),
                max: format_ratio(max.1),
                max_cell: describe_cell(max.0),
            })
        };
        Some(Self {
            speedup: format_ratio(mean(speedups)),
            cell_count: speedups.len(),
            objective: confirmed.map_or(Objective::Latency, |outcome| outcome.objective),
            is_confirmed: confirmed.is_some(),
            collectives: groups
                .iter()
                .take(MAX_LISTED)
                .filter_map(summarize_collective)
                .collect(),
            system: system.to_owned(),
            interval: confirmed
                .and_then(|outcome| outcome.speedup)
                .map(|speedup| speedup.describe_interval()),
        })
    }
}

pub fn format_ratio(ratio: f64) -> String {
    format!("{ratio:.2}x")
}
