//! The worker's heartbeat file, from which the job runner attributes a hang or crash to a task.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Rank 0 rewrites this before every step. There is no timer thread, so a hang stops the updates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkerProgress {
    /// Incremented by every update.
    #[serde(rename = "beat")]
    pub heartbeat: u64,
    /// Expected duration of the current step, or 0 if unknown.
    pub expected_s: f64,
    pub stage: WorkerStage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerStage {
    /// Initialization. Failures are not attributed to a task.
    Starting,
    /// Measuring the task at this index of `Launch::tasks`.
    #[serde(rename = "trying")]
    Measuring(usize),
    /// Measuring `default` in this task's cell, because the cell's delays are relative to its
    /// latency.
    #[serde(rename = "scaling")]
    MeasuringBaseline(usize),
    /// All rows are written. Only `MPI_Finalize` remains, which may hang.
    Finished,
    /// The launch failed for a reason unrelated to any task, such as a layout mismatch.
    #[serde(rename = "refused")]
    Rejected(String),
}

impl WorkerProgress {
    /// Returns `None` until the worker has started.
    pub fn read(path: &Path) -> Option<Self> {
        // The file is overwritten in place, so retry after a torn read.
        (0..3).find_map(|_| serde_json::from_slice(&fs::read(path).ok()?).ok())
    }

    /// Whether the launch counts as hung after the heartbeat has not changed for `unchanged_for`.
    pub fn is_overdue(&self, unchanged_for: Duration, timeout: Duration) -> bool {
        unchanged_for.as_secs_f64() > timeout.as_secs_f64() + 4.0 * self.expected_s
    }
}
