//! Derives latency lower bounds and the `forest` schedule from the topology of a launch's hosts.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::collectives::collective::Collective;
use crate::collectives::synthesis::{Forest, ThroughputBound};
use crate::collectives::topology::Topology;
use crate::harness::measure::Launch;
use crate::model::results::{BALANCED, Row};
use crate::util::files;
use crate::util::state_files::read_json;

/// Latency lower bounds in seconds, sorted by collective and message size. They are stored next to
/// a launch's results file, so that any later reader can compute `share_of_bound`.
#[derive(Default, Serialize, Deserialize)]
pub struct LatencyBounds(Vec<((String, u64), f64)>);

impl LatencyBounds {
    pub fn write(launch: &Launch, network: &Topology) -> Result<()> {
        let cells = launch.tasks.iter().map(|task| &task.cell);
        let mut entries = Vec::new();
        for (subject, cells) in cells.unique().into_group_map_by(|cell| &cell.subject) {
            // A workload has no bound.
            let bound = subject
                .to_collective()
                .ok()
                .map(|collective| ThroughputBound::compute(network, collective));
            let Some(bound) = bound.transpose()?.flatten() else {
                continue;
            };
            let compute_entry = |bytes| {
                Some((
                    (subject.to_string(), bytes),
                    bound.compute_min_seconds(bytes, launch.layout)?,
                ))
            };
            entries.extend(
                cells
                    .iter()
                    .map(|cell| cell.bytes)
                    .filter_map(compute_entry),
            );
        }
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        files::write_atomically(
            &get_bounds_path(&launch.results_path),
            serde_json::to_vec(&Self(entries))?,
        )
    }

    pub fn read_for_results(results_path: &Path) -> Result<Self> {
        Ok(read_json(&get_bounds_path(results_path))?.unwrap_or_default())
    }

    /// Returns the lower bound divided by the row's latency. Only balanced arrivals qualify,
    /// because early ranks can transfer data before the last rank arrives.
    pub fn compute_efficiency(&self, row: &Row) -> Option<f64> {
        let cell = &row.task.cell;
        let key = (cell.subject.name(), cell.bytes);
        let index = self
            .0
            .binary_search_by(|((name, bytes), _)| (name.as_str(), *bytes).cmp(&key));
        let latency_us = row.latency_us.filter(|_| cell.arrival == BALANCED)?;
        Some(self.0[index.ok()?].1 * 1e6 / latency_us)
    }
}

fn get_bounds_path(results_path: &Path) -> PathBuf {
    results_path.with_extension("bounds.json")
}

/// Synthesizes the forest if the launch measures `forest`, and saves it in `campaign_directory` for
/// the table.
pub fn synthesize_forest(
    launch: &Launch,
    network: &Topology,
    campaign_directory: &Path,
) -> Result<Option<Arc<Forest>>> {
    if !launch
        .tasks
        .iter()
        .any(|task| task.algorithm.family_name() == "forest")
    {
        return Ok(None);
    }
    // Include every supported collective, so that all launches on these hosts write the same file.
    let collectives = Collective::ALL
        .iter()
        .copied()
        .filter(|&collective| Forest::supports(collective));
    let forest = Forest::synthesize(network, &collectives.collect_vec())?;
    forest.save_in(campaign_directory)?;
    Ok(Some(Arc::new(forest)))
}
