//! Implements the replay site, which returns rows from a results file so that a search can be
//! evaluated without a cluster.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::{RowSink, Site, SiteCapabilities, TaskBatch};
use crate::collectives::table::Source;
use crate::harness::suite::Suite;
use crate::model::cost::CostModel;
use crate::model::results::{ResultsReader, Row, Status, Task};
use crate::runtime::system::{SystemDescription, describe_differences, ensure_single_system};

/// Each node is charged this fixed time per measurement.
const SETUP_SECONDS: f64 = 0.05;

struct ReplaySite {
    rows_by_task: BTreeMap<Task, Row>,
    source: Source,
    /// The distinct values of `system` in the file.
    systems: Vec<String>,
}

/// Opens the site `replay:FILE`.
pub fn open_replay_site(results_path: &Path) -> Result<Box<dyn Site>> {
    let file = results_path.display();
    let mut repeated_rows = BTreeMap::<Task, Vec<Row>>::new();
    for row in ResultsReader::open(results_path)?.infer_missing_systems() {
        let row = row?;
        if row.task.cell.subject.as_workload().is_some() {
            continue;
        }
        let rows = repeated_rows.entry(row.task.clone());
        rows.or_insert_with(|| Vec::with_capacity(1)).push(row);
    }
    ensure!(!repeated_rows.is_empty(), "{file} has no rows to replay");

    let get_origin = |row: &Row| (row.source == Source::Simulated, row.library.clone());
    let timed_rows = repeated_rows
        .values()
        .flatten()
        .filter(|row| row.latency_us.is_some());
    let origins = timed_rows.map(get_origin).dedup().unique().collect_vec();
    ensure!(
        origins.len() <= 1,
        "{file} mixes libraries, or simulated rows with real ones; replay one kind at a time"
    );
    // Simulated results stay labeled as simulated.
    let source = match origins.first() {
        Some((true, _)) => Source::Simulated,
        _ => Source::Replayed,
    };
    let systems = repeated_rows
        .values()
        .flatten()
        .map(|row| row.system.as_str());
    let systems = systems.dedup().unique().collect_vec();
    // A median over several systems describes none of them, so it is labeled `pooled`.
    let system = match systems[..] {
        [only] => only.to_owned(),
        _ => (SystemDescription::default().with_field("pooled", &describe_differences(&systems)))
            .to_string(),
    };
    let systems = systems.into_iter().map(String::from).collect();
    let merge_rows = |(task, rows)| {
        (
            task,
            Row {
                source,
                system: system.clone(),
                ..select_median_row(rows)
            },
        )
    };
    let rows_by_task = repeated_rows.into_iter().map(merge_rows).collect();
    Ok(Box::new(ReplaySite {
        rows_by_task,
        source,
        systems,
    }))
}

/// Merges the rows of one task. An incorrect result takes precedence; otherwise the latency is the
/// median.
fn select_median_row(mut rows: Vec<Row>) -> Row {
    if let Some(incorrect_index) = rows.iter().position(|row| row.status == Status::Wrong) {
        return rows.swap_remove(incorrect_index);
    }
    let get_latency = |row: &Row| row.latency_us.filter(|_| row.status == Status::Ok);
    let timed_rows = (rows.iter().filter_map(|row| Some((get_latency(row)?, row))))
        .sorted_by(|a, b| a.0.total_cmp(&b.0))
        .collect_vec();
    match timed_rows[..] {
        [] => rows.swap_remove(0),
        [(_, only)] => only.clone(),
        _ => {
            let (count, last_index) = (timed_rows.len(), timed_rows.len() - 1);
            let (lower_median, upper_median) = (timed_rows[last_index / 2], timed_rows[count / 2]);
            // Order-statistic interval for the median: with up to 8 values, 95% confidence needs
            // the minimum and maximum.
            let trim_count = if count > 8 { last_index / 4 } else { 0 };
            Row {
                latency_us: Some(lower_median.0.midpoint(upper_median.0)),
                latency_low_us: Some(timed_rows[trim_count].0),
                latency_high_us: Some(timed_rows[last_index - trim_count].0),
                ..lower_median.1.clone()
            }
        }
    }
}

fn compute_replay_cost(task: &Task, latency_us: Option<f64>) -> f64 {
    let setup_node_seconds = f64::from(task.cell.layout.node_count) * SETUP_SECONDS;
    CostModel::new(&task.cell, setup_node_seconds).estimate_cost(latency_us)
}

impl ReplaySite {
    fn lookup_row(&self, task: &Task) -> Row {
        self.rows_by_task.get(task).cloned().unwrap_or_else(|| Row {
            note: "not in the replayed file".to_owned(),
            system: self.predict_system(),
            ..Row::new(task.clone(), Status::Unsupported, self.source)
        })
    }
}

impl Site for ReplaySite {
    fn source(&self) -> Source {
        self.source
    }

    fn query_capabilities(&self) -> Result<SiteCapabilities> {
        Ok(SiteCapabilities::FixedTasks(
            self.rows_by_task.keys().cloned().collect(),
        ))
    }

    fn predict_system(&self) -> String {
        let row = self.rows_by_task.values().next();
        row.map(|row| row.system.clone()).unwrap_or_default()
    }

    fn check_single_system(&self) -> Result<()> {
        ensure_single_system(self.systems.iter().map(String::as_str)).map(drop)
    }

    /// Excludes the latency, which a search must not know before it pays for the measurement.
    fn estimate_node_seconds(&self, task: &Task, _: &Suite) -> f64 {
        compute_replay_cost(task, None)
    }

    fn measure_batch(&mut self, batch: TaskBatch, sink: RowSink) -> Result<()> {
        let mut remaining_budget = batch.budget_node_seconds.unwrap_or(f64::INFINITY);
        for task in batch.tasks {
            let row = self.lookup_row(task);
            remaining_budget -= compute_replay_cost(task, row.latency_us);
            if remaining_budget < -1e-9 {
                break;
            }
            sink(row)?;
        }
        Ok(())
    }

    fn estimate_sweep_cost(&self, tasks: &[Task], _: &Suite) -> f64 {
        let get_latency = |task| self.rows_by_task.get(task).and_then(|row| row.latency_us);
        tasks
            .iter()
            .map(|task| compute_replay_cost(task, get_latency(task)))
            .sum()
    }

    fn get_used_node_seconds(&self, rows: &[Row], _: &Suite, _: &Path) -> f64 {
        rows.iter()
            .map(|row| compute_replay_cost(&row.task, row.latency_us))
            .sum()
    }
}
