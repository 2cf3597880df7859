//! Confirms a table by measuring it against the library default, at the swept message sizes and at
//! intermediate sizes that it was not fitted to.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use super::confirmation_summary::{CellComparison, Confirmation};
use super::revert::{self, find_runtime_algorithm};
use crate::collectives::algorithm_id::{DEFAULT, TABLE_ALGORITHM};
use crate::collectives::table::{Objective, Source, Table};
use crate::harness::campaign::{
    BatchOptions, CONFIRMATION_DIRECTORY, Campaign, ResultStore, TABLE_FILE,
    list_sample_directories,
};
use crate::harness::site::{self, ExportTask};
use crate::model::results::{self, Cell, Row, Status, Task};
use crate::tuning::export::run_export_task;
use crate::util::files;
use crate::util::statistics::compute_geometric_mean;

/// The target ratio between adjacent message sizes, subject to `MAX_INTERMEDIATE_SIZE_COUNT`.
const TARGET_SIZE_RATIO: f64 = 1.6;
const MAX_INTERMEDIATE_SIZE_COUNT: f64 = 2.0;
/// A speedup below this is a slowdown if the confidence intervals do not overlap.
const SLOWDOWN_THRESHOLD: f64 = 0.97;
/// A speedup below this is a slowdown regardless of the confidence intervals.
const UNCONDITIONAL_SLOWDOWN_THRESHOLD: f64 = 0.9;

/// One measurement of a table against the default.
struct ConfirmationSample {
    store: ResultStore,
    /// One per cell, including the cells in which the table selects the library default.
    comparisons: Vec<CellComparison>,
    /// The cells of `comparisons` that were measured.
    measured_cells: HashSet<Cell>,
}

impl ConfirmationSample {
    /// Whether the rows have no noise, as simulated rows have none unless arrivals are random.
    fn is_exact(&self) -> bool {
        let is_exact = |row: &Row| row.latency_low_us == row.latency_high_us;
        (self.store.rows().iter()).all(|row| row.source == Source::Simulated && is_exact(row))
    }

    fn list_reverted_cells(&self) -> Vec<Cell> {
        let reverted = self
            .comparisons
            .iter()
            .filter(|comparison| comparison.is_reverted);
        reverted.map(|comparison| comparison.cell.clone()).collect()
    }
}

/// Reverts `table` to the library default where it is slower, and writes the rows behind the
/// reported speedup to `confirmation.csv`. On a scheduler site, this runs in a different
/// allocation from the sweep.
///
/// Dropping the slower cells of a noisy sample biases the mean of the rest upward (selection
/// bias). The speedup therefore comes from a second, independent sample, or else from the
/// entire first sample, slowdowns included. The choice does not depend on the first sample's
/// latencies.
pub fn confirm_table(campaign: &mut Campaign, table: &mut Table) -> Result<Confirmation> {
    let swept_cells = campaign.rows().iter().map(|row| row.task.cell.clone());
    let swept_cells = swept_cells.unique().collect_vec();
    let cells = add_intermediate_sizes(&swept_cells);
    let first_name = site::compute_short_hash(table.to_json()?.as_bytes());
    let table_path = campaign
        .directory()
        .join(CONFIRMATION_DIRECTORY)
        .join(&first_name)
        .join(TABLE_FILE);
    // Exporting a table that only selects `default` does not justify a scheduler job.
    let should_export = campaign.source() == Source::Measured
        && (!campaign.uses_scheduler() || has_non_default_rule(table));
    let export_task = should_export.then(|| {
        ExportTask::new(
            &table_path,
            &campaign.directory().join("export"),
            swept_cells,
        )
    });
    let batch_options = BatchOptions {
        export_task: export_task.as_ref(),
        run_export: Some(run_export_task),
        ..BatchOptions::default()
    };
    let mut sample = measure_sample(campaign, table, &cells, &first_name, batch_options)?;
    revert::revert_slowdowns(table, &mut sample.comparisons, is_slowdown);
    let mut reverted_cells = sample.list_reverted_cells();

    let second_name = format!(
        "{first_name}-{}",
        site::compute_short_hash(table.to_json()?.as_bytes())
    );
    let first_cost = site::sum_used_node_seconds(sample.store.directory());
    let is_affordable =
        get_sample_budget(campaign, &second_name).is_none_or(|budget| budget >= first_cost);
    if sample.is_exact() {
        sample
            .comparisons
            .retain(|comparison| !comparison.is_reverted);
    } else if is_affordable && !campaign.uses_scheduler() {
        let batch_options = BatchOptions {
            seed_offset: 1,
            ..BatchOptions::default()
        };
        sample = measure_sample(campaign, table, &cells, &second_name, batch_options)?;
        let has_failure = |comparisons: &[CellComparison]| {
            comparisons
                .iter()
                .any(|comparison| comparison.speedup == 0.0)
        };
        revert::revert_slowdowns(table, &mut sample.comparisons, has_failure);
        reverted_cells.extend(sample.list_reverted_cells());
        sample
            .comparisons
            .retain(|comparison| !comparison.is_reverted);
    }
    write_rows(
        &campaign.directory().join("confirmation.csv"),
        sample.store.rows(),
        table,
    )?;

    let mut comparisons = sample.comparisons;
    comparisons.retain(|comparison| {
        comparison.speedup > 0.0 && sample.measured_cells.contains(&comparison.cell)
    });
    let library_cells = cells
        .iter()
        .filter(|cell| find_runtime_algorithm(table, cell).is_none());
    let included_slowdown_count = comparisons
        .iter()
        .filter(|comparison| comparison.is_reverted)
        .count();
    Ok(Confirmation {
        source: campaign.source(),
        objective: table.objective,
        cell_count: cells.len(),
        library_cell_count: library_cells.count() - included_slowdown_count,
        reverted_cells,
        comparisons,
        export_task,
    })
}

/// Measures as many of `cells` as the budget allows, into the directory `confirm/{name}`.
fn measure_sample(
    campaign: &mut Campaign,
    table: &Table,
    cells: &[Cell],
    name: &str,
    batch_options: BatchOptions,
) -> Result<ConfirmationSample> {
    let directory = campaign.directory().join(CONFIRMATION_DIRECTORY).join(name);
    let (mut store, table_path) = (ResultStore::open(&directory)?, directory.join(TABLE_FILE));
    files::write_atomically(&table_path, table.to_json()?)?;

    let budget = get_sample_budget(campaign, name);
    let trials = cells
        .iter()
        .map(|cell| create_trial(campaign, table, cell))
        .collect();
    let trials = subsample_trials(campaign, trials, budget);
    let tasks = trials.iter().flat_map(|trial| trial.tasks.clone());
    let tasks = tasks.flatten().collect_vec();
    let batch_options = BatchOptions {
        budget_node_seconds: budget.map(|budget| budget - site::sum_used_node_seconds(&directory)),
        table_path: Some(&table_path),
        ..batch_options
    };
    campaign.measure_into_store("Confirming", &mut store, &tasks, batch_options)?;

    let compare_trial =
        |trial: &ConfirmationTrial| trial.compute_comparison(&store, table.objective);
    Ok(ConfirmationSample {
        comparisons: trials.iter().filter_map(compare_trial).collect(),
        measured_cells: tasks.into_iter().map(|task| task.cell).collect(),
        store,
    })
}

/// The node-seconds available to the samples whose names start with `name`, including what
/// those samples have already used.
fn get_sample_budget(campaign: &Campaign, name: &str) -> Option<f64> {
    let total_budget = campaign
        .budget_node_seconds()
        .filter(|_| campaign.source() == Source::Measured)?;
    let is_other = |directory: &PathBuf| {
        let file_name = directory.file_name().unwrap_or_default();
        !file_name.to_string_lossy().starts_with(name)
    };
    let other_directories = list_sample_directories(campaign.directory())
        .into_iter()
        .filter(is_other);
    let used_node_seconds: f64 = other_directories
        .map(|other| site::sum_used_node_seconds(&other))
        .sum();
    Some(total_budget - campaign.get_used_node_seconds() - used_node_seconds)
}

/// A measured site runs the table through the runtime. A simulated site runs the selected
/// algorithm by name.
fn create_trial<'a>(campaign: &Campaign, table: &Table, cell: &'a Cell) -> ConfirmationTrial<'a> {
    let task = |algorithm: &str| Task {
        cell: cell.clone(),
        algorithm: algorithm.into(),
    };
    let tasks = find_runtime_algorithm(table, cell).map(|algorithm| match campaign.source() {
        Source::Measured => [DEFAULT, TABLE_ALGORITHM].map(task),
        _ => [DEFAULT, algorithm].map(task),
    });
    ConfirmationTrial { cell, tasks }
}

/// Subsamples `trials` evenly to fit `budget`. Trials without tasks are always kept.
fn subsample_trials<'a>(
    campaign: &Campaign,
    trials: Vec<ConfirmationTrial<'a>>,
    budget: Option<f64>,
) -> Vec<ConfirmationTrial<'a>> {
    let tasks = trials.iter().flat_map(|trial| &trial.tasks).flatten();
    let cost: f64 = tasks.map(|task| campaign.estimate_node_seconds(task)).sum();
    let step = budget.map_or(1.0, |budget| (cost / budget.max(1e-9)).max(1.0));
    let mut is_kept = (0..step as usize).map(|index| index == 0).cycle();
    let trials = trials.into_iter();
    trials
        .filter(|trial| trial.tasks.is_none() || is_kept.next() == Some(true))
        .collect()
}

/// The tasks that compare the default with the table in one cell; `None` if the table selects the
/// default.
struct ConfirmationTrial<'a> {
    cell: &'a Cell,
    tasks: Option<[Task; 2]>,
}

impl ConfirmationTrial<'_> {
    fn compute_comparison(
        &self,
        store: &ResultStore,
        objective: Objective,
    ) -> Option<CellComparison> {
        let (speedup, interval) = match &self.tasks {
            Some([default, tuned]) => {
                compare_rows(store.find_row(default)?, store.find_row(tuned)?, objective)?
            }
            None => (1.0, None),
        };
        Some(CellComparison {
            cell: self.cell.clone(),
            speedup,
            interval,
            is_reverted: false,
        })
    }
}

fn add_intermediate_sizes(swept_cells: &[Cell]) -> Vec<Cell> {
    let mut sizes = BTreeMap::<_, Vec<_>>::new();
    for cell in swept_cells {
        sizes
            .entry(Cell {
                bytes: 0,
                ..cell.clone()
            })
            .or_default()
            .push(cell.bytes);
    }
    let mut cells = Vec::new();
    for (cell, mut sizes) in sizes {
        sizes.sort_unstable();
        let intermediate_sizes = sizes
            .iter()
            .tuple_windows()
            .flat_map(|(&a, &b)| list_intermediate_sizes(a, b));
        let all_sizes = intermediate_sizes
            .chain(sizes.iter().copied())
            .sorted()
            .dedup();
        cells.extend(all_sizes.map(|bytes| Cell {
            bytes,
            ..cell.clone()
        }));
    }
    cells
}

/// Geometrically spaced sizes, rounded to multiples of 8 bytes so that they suit every datatype.
fn list_intermediate_sizes(low: u64, high: u64) -> impl Iterator<Item = u64> {
    let (from, ratio) = (low.max(1) as f64, high as f64 / low.max(1) as f64);
    let step_count = ratio
        .log(TARGET_SIZE_RATIO)
        .ceil()
        .clamp(2.0, MAX_INTERMEDIATE_SIZE_COUNT + 1.0);
    (1..step_count as u32)
        .map(move |step| (from * ratio.powf(f64::from(step) / step_count) / 8.0).round() as u64 * 8)
        .filter(move |&bytes| low < bytes && bytes < high)
}

/// The speedup and its interval, from the rows' confidence intervals. Only the latency objective
/// has an interval.
fn compare_rows(
    default: &Row,
    tuned: &Row,
    objective: Objective,
) -> Option<(f64, Option<(f64, f64)>)> {
    let speedup = match (default.status, tuned.status) {
        (_, Status::Wrong | Status::Timeout | Status::Crashed) => return Some((0.0, None)),
        (Status::Ok, Status::Ok) => {
            default.get_objective_value(objective)? / tuned.get_objective_value(objective)?
        }
        _ => return None,
    };
    let compute_interval = || {
        let low = default.latency_low_us? / tuned.latency_high_us?;
        let high = default.latency_high_us? / tuned.latency_low_us?;
        (objective == Objective::Latency && low > 0.0 && high.is_finite()).then_some((low, high))
    };
    speedup.is_finite().then(|| (speedup, compute_interval()))
}

/// Whether any rule ranks an algorithm ahead of `default`.
fn has_non_default_rule(table: &Table) -> bool {
    let layouts = table.collectives.values().flatten();
    (layouts.flat_map(|layout| &layout.rules)).any(|rule| !rule.ranking[0].is_default())
}

/// Averages over all conditions of one rule, because a robust rule may be slower under some of
/// them.
fn is_slowdown(comparisons: &[CellComparison]) -> bool {
    let speedup = compute_geometric_mean(comparisons.iter().map(|comparison| comparison.speedup));
    speedup < UNCONDITIONAL_SLOWDOWN_THRESHOLD
        || speedup < SLOWDOWN_THRESHOLD && comparisons.iter().any(CellComparison::is_significant)
}

fn write_rows(path: &Path, rows: &[Row], table: &Table) -> Result<()> {
    let label_row = |row: &Row| {
        let mut row = row.clone();
        if !row.task.algorithm.is_default() {
            row.task.algorithm = TABLE_ALGORITHM.into();
            if find_runtime_algorithm(table, &row.task.cell).is_none() {
                row.note = "the table was reverted to the default in this cell".into();
            }
        }
        row
    };
    results::write(path, &rows.iter().map(label_row).collect_vec())
}
