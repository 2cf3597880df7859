//! Packs the data that the page's script plots, subsampled to keep the page under 5 MB.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::aggregate::{AggregatedResults, AlgorithmMetrics, CellResults};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::layout::LayoutSize;
use crate::util::units::round_to_significant_digits;

const MAX_CELLS: usize = 20_000;
const MAX_POINTS: usize = 50_000;
const SIGNIFICANT_DIGITS: usize = 6;

/// Collective, conditions, arrival pattern, node count, ranks per node, rank count, bytes, and each
/// algorithm's metrics. Names are indices into `PlotData::strings`.
type PackedCell = (
    usize,
    usize,
    usize,
    u32,
    u32,
    u32,
    u64,
    Vec<(usize, Vec<Option<f64>>)>,
);

#[derive(Default, Serialize)]
pub struct PlotData {
    /// Interned names, which cells refer to by index.
    strings: Vec<String>,
    cells: Vec<PackedCell>,
    /// Describes the subsampling, if any.
    #[serde(skip)]
    pub omissions: Vec<String>,
    #[serde(skip)]
    string_indices: FxHashMap<String, usize>,
}

impl PlotData {
    pub fn from_results(results: &AggregatedResults) -> Self {
        let mut plot_data = Self::default();
        let all_cells = results
            .cells
            .iter()
            .filter(|cell_results| !cell_results.points.is_empty())
            .collect_vec();
        let cells = subsample_cells(all_cells.clone());
        if cells.len() < all_cells.len() {
            plot_data.omissions.push(format!(
                "{} of the {} cells, evenly spaced",
                cells.len(),
                all_cells.len()
            ));
        }
        let counts = cells
            .iter()
            .map(|cell_results| cell_results.points.len())
            .collect_vec();
        let fits = |max_point_count: &usize| {
            counts
                .iter()
                .map(|count| count.min(max_point_count))
                .sum::<usize>()
                <= MAX_POINTS
        };
        let largest_point_count = counts.iter().copied().max().unwrap_or(0);
        let max_point_count = (1..=largest_point_count)
            .collect_vec()
            .partition_point(fits)
            .max(2);
        if max_point_count < largest_point_count {
            plot_data.omissions.push(format!(
                "{max_point_count} algorithms in each cell: the fastest, and the default"
            ));
        }
        for cell_results in cells {
            plot_data.add_cell(cell_results, max_point_count);
        }
        plot_data
    }

    fn add_cell(&mut self, cell_results: &CellResults, max_point_count: usize) {
        let cell = &cell_results.key.cell;
        let others = cell_results
            .points
            .iter()
            .filter(|point| point.algorithm != DEFAULT);
        let points = cell_results
            .find_point(DEFAULT)
            .into_iter()
            .chain(others)
            .take(max_point_count);
        let points = points
            .map(|point| (self.intern_string(&point.algorithm), pack_metrics(point)))
            .collect();
        let LayoutSize {
            node_count,
            ranks_per_node,
            rank_count,
        } = cell.layout;
        let [collective, conditions, arrival] = [
            cell.subject.name(),
            &cell_results.describe_conditions(),
            &cell.arrival,
        ]
        .map(|name| self.intern_string(name));
        self.cells.push((
            collective,
            conditions,
            arrival,
            node_count,
            ranks_per_node,
            rank_count,
            cell.bytes,
            points,
        ));
    }

    fn intern_string(&mut self, name: &str) -> usize {
        *self
            .string_indices
            .entry(name.to_owned())
            .or_insert_with(|| {
                self.strings.push(name.to_owned());
                self.strings.len() - 1
            })
    }
}

/// The metrics in the order that `figures.js` reads them, without trailing `None`s.
fn pack_metrics(point: &AlgorithmMetrics) -> Vec<Option<f64>> {
    let (low, high) = point.interval_us.unzip();
    let metrics = [
        Some(point.latency_us),
        low,
        high,
        point.elapsed_us,
        point.bound_efficiency,
        point.energy_j,
    ];
    let len = metrics
        .iter()
        .rposition(Option::is_some)
        .map_or(0, |last| last + 1);
    metrics[..len]
        .iter()
        .map(|metric| metric.map(|value| round_to_significant_digits(value, SIGNIFICANT_DIGITS)))
        .collect()
}

/// Drops every other message size or layout of each collective, whichever it has more of, until at
/// most `MAX_CELLS` cells remain. The remaining curves have no gaps.
fn subsample_cells(mut cells: Vec<&CellResults>) -> Vec<&CellResults> {
    while cells.len() > MAX_CELLS {
        let mut grids = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
        for cell_results in &cells {
            let cell = &cell_results.key.cell;
            let (sizes, layouts) = grids.entry(&cell.subject).or_default();
            sizes.insert(cell.bytes);
            layouts.insert(cell.layout);
        }
        for (sizes, layouts) in grids.values_mut() {
            if sizes.len() > layouts.len() {
                *sizes = sizes.iter().copied().step_by(2).collect();
            } else {
                *layouts = layouts.iter().copied().step_by(2).collect();
            }
        }
        let previous_count = cells.len();
        cells.retain(|cell_results| {
            let cell = &cell_results.key.cell;
            let (sizes, layouts) = &grids[&cell.subject];
            sizes.contains(&cell.bytes) && layouts.contains(&cell.layout)
        });
        if cells.len() == previous_count {
            cells = cells.into_iter().step_by(2).collect();
        }
    }
    cells
}
