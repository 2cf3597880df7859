//! Defines `job.json`, which lists a job's tasks, settings and resources.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::profile::ExecutionEnvironment;
use super::{ExportTask, TaskBatch};
use crate::collectives::layout::LayoutSize;
use crate::harness::launch::SchedulerKind;
use crate::harness::suite::MeasurementSettings;
use crate::model::results::{Cell, Task};

/// The format version of `job.json` and of all other files in the job directory.
pub const JOB_FORMAT_VERSION: u32 = 1;
const DEFAULT_HANG_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    version: u32,
    /// `None` for a job that runs without a scheduler.
    #[serde(rename = "system")]
    pub scheduler_kind: Option<SchedulerKind>,
    #[serde(rename = "nodes")]
    pub node_count: u32,
    /// The requested walltime.
    pub walltime: Duration,
    /// The memory request that colltune added to the job script, if any.
    pub memory_request: Option<MemoryRequest>,
    /// Slurm's `--clusters`, from the job script or the submitter's environment.
    pub clusters: Option<String>,
    /// The cost at which the job stops.
    #[serde(rename = "allowance")]
    pub budget_node_seconds: Option<f64>,
    pub settings: MeasurementSettings,
    /// The time without progress after which a task counts as hung.
    #[serde(rename = "patience")]
    pub hang_timeout: Duration,
    #[serde(rename = "table")]
    pub table_path: Option<PathBuf>,
    #[serde(rename = "equipment")]
    pub environment: ExecutionEnvironment,
    pub tasks: Vec<Task>,
    #[serde(rename = "errand")]
    pub export_task: Option<ExportTask>,
    /// See [`TaskBatch::required_system`].
    #[serde(default)]
    pub required_system: Option<String>,
}

/// Variants are in increasing order of size. In an `Option`, `None` means no request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryRequest {
    /// An estimate from the job's buffer sizes and rank count.
    Estimate,
    /// Slurm's `--mem=0`.
    WholeNode,
}

impl JobSpec {
    pub fn new(batch: &TaskBatch, environment: &ExecutionEnvironment) -> Self {
        let mut spec = Self {
            version: JOB_FORMAT_VERSION,
            scheduler_kind: None,
            node_count: 1,
            walltime: Duration::ZERO,
            memory_request: None,
            clusters: None,
            budget_node_seconds: batch.budget_node_seconds,
            settings: batch.suite.settings.clone(),
            hang_timeout: batch.suite.timeout.unwrap_or(DEFAULT_HANG_TIMEOUT),
            table_path: batch.table_path.map(PathBuf::from),
            environment: environment.clone(),
            tasks: batch.tasks.to_vec(),
            export_task: batch.export_task.cloned(),
            required_system: batch.required_system.map(String::from),
        };
        let library = &mut spec.settings.workloads.library;
        *library = library.take().or_else(|| environment.blas.clone());
        spec.node_count = spec
            .iter_layouts()
            .map(|layout| layout.node_count)
            .max()
            .unwrap_or(1);
        spec
    }

    pub fn iter_layouts(&self) -> impl Iterator<Item = LayoutSize> {
        self.iter_cells().map(|cell| cell.layout)
    }

    /// Iterates over the cells of the tasks and of the export task, including duplicates.
    pub fn iter_cells(&self) -> impl Iterator<Item = &Cell> {
        let exported = self
            .export_task
            .iter()
            .flat_map(|export_task| &export_task.cells);
        self.tasks.iter().map(|task| &task.cell).chain(exported)
    }
}
