//! Defines the [`Site`] trait, which measures batches of tasks on the local machine, through a
//! batch scheduler, in the simulator, or by replaying a results file.

mod bounds;
mod export_task;
mod job;
mod job_runner;
mod job_spec;
mod local;
mod model_system;
mod open;
mod profile;
mod replay;
mod row_collector;
mod scheduler;
mod simulated;

use std::path::Path;

use anyhow::Result;
#[cfg(test)]
pub(crate) use bounds::LatencyBounds;
pub use export_task::{ExportFunction, ExportTask};
#[cfg(test)]
pub(crate) use job::JobUsage;
#[cfg(test)]
pub(crate) use job::SubmissionRecord;
pub use job::{FinalState, Job, JobExit, sum_used_node_seconds};
pub use job_runner::JobRunner;
#[cfg(test)]
pub(crate) use job_spec::JobSpec;
pub use open::{SiteHandle, get_builtin_profile, open_site};
pub use row_collector::RowCollector;
pub use scheduler::{Detached, JobState, SchedulerLimits};

use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Source;
use crate::harness::measure::estimate_seconds;
use crate::harness::suite::Suite;
use crate::model::results::{Row, Task};
use crate::runtime::system::SystemDescription;
pub use crate::util::state_files::{compute_short_hash, read_versioned_json};
use crate::util::units::format_cost;

/// A callback that receives each finished row. An error aborts the batch.
pub type RowSink<'a> = &'a mut dyn FnMut(Row) -> Result<()>;

/// Tasks that are measured together.
#[derive(Clone, Copy)]
pub struct TaskBatch<'a> {
    /// Tasks that have no row yet.
    pub tasks: &'a [Task],
    /// Supplies the seed, precision and time limits.
    pub suite: &'a Suite,
    /// The cost limit. Tasks that do not fit in it get no row.
    pub budget_node_seconds: Option<f64>,
    /// The table that the `table` algorithm dispatches from.
    pub table_path: Option<&'a Path>,
    /// The directory of the results file, which also holds the jobs and the synthesized forests.
    pub results_directory: &'a Path,
    /// An export to write and validate on the same nodes.
    pub export_task: Option<&'a ExportTask>,
    /// Runs `export_task` on a site that measures in this process.
    pub run_export: Option<ExportFunction>,
    /// The `system` of the campaign's existing rows. A launch on a different system is rejected.
    pub required_system: Option<&'a str>,
    /// Whether to return [`Detached`] once the jobs are queued.
    pub detach: bool,
    /// Prints a progress message.
    pub log_message: &'a dyn Fn(String),
}

impl<'a> TaskBatch<'a> {
    pub fn new(tasks: &'a [Task], suite: &'a Suite, results_directory: &'a Path) -> Self {
        Self {
            tasks,
            suite,
            budget_node_seconds: None,
            table_path: None,
            results_directory,
            export_task: None,
            run_export: None,
            required_system: None,
            detach: false,
            log_message: &drop,
        }
    }
}

/// The tasks that a site can measure.
pub enum SiteCapabilities {
    /// Any task. The fields are the defaults for the suite's `nodes` and `ranks_per_node`.
    AnyTask {
        node_counts: Vec<u32>,
        ranks_per_node: u32,
    },
    /// Only these tasks, which the suite filters.
    FixedTasks(Vec<Task>),
}

pub trait Site {
    fn source(&self) -> Source;

    fn query_capabilities(&self) -> Result<SiteCapabilities>;

    /// Returns the part of the `system` column that is known before a job starts.
    fn predict_system(&self) -> String {
        SystemDescription::detect_settings(&[])
            .with_interposers()
            .to_string()
    }

    /// Returns an error if the site pools results from different systems.
    fn check_single_system(&self) -> Result<()> {
        Ok(())
    }

    /// Estimates the cost of a task before it is measured. The simulator charges the cost of a real
    /// measurement, so that budgets are comparable between sites.
    fn estimate_node_seconds(&self, task: &Task, suite: &Suite) -> f64 {
        f64::from(task.cell.layout.node_count) * estimate_seconds(&task.cell, &suite.settings)
    }

    /// Passes at most one row per task to `sink`. A failed task gets a row with a failure status.
    fn measure_batch(&mut self, batch: TaskBatch, sink: RowSink) -> Result<()>;

    /// Estimates the node-seconds for all of `tasks`. Percentage budgets are relative to this cost.
    fn estimate_sweep_cost(&self, tasks: &[Task], suite: &Suite) -> f64 {
        tasks
            .iter()
            .map(|task| self.estimate_node_seconds(task, suite))
            .sum()
    }

    /// Returns the cost of a campaign so far, from its rows or its job directories.
    fn get_used_node_seconds(&self, rows: &[Row], suite: &Suite, _results_directory: &Path) -> f64 {
        rows.iter()
            .map(|row| self.estimate_node_seconds(&row.task, suite))
            .sum()
    }

    /// Whether each batch waits in a queue, in which case a search should use few batches.
    fn uses_scheduler(&self) -> bool {
        false
    }

    /// Returns an error, before any launch, if the task exceeds the site's resources.
    fn check_task(&self, _task: &Task) -> Result<()> {
        Ok(())
    }

    /// Whether the site has a topology from which to synthesize `forest` for this layout.
    fn supports_forest(&self, _layout: LayoutSize) -> bool {
        false
    }

    /// Returns the budget of `tune` without `--budget`.
    fn get_default_budget_node_hours(&self) -> Option<f64> {
        None
    }

    /// Formats the `--dry-run` output for a batch.
    fn format_dry_run(&self, batch: TaskBatch) -> Result<String> {
        let cost = format_cost(self.estimate_sweep_cost(batch.tasks, batch.suite));
        Ok(format!("# Expected to use {cost}\n"))
    }
}
