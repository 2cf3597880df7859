//! Records a `timeout` or `crashed` row for the task that was running when a launch failed.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::table::Source;
use crate::harness::measure::{Launch, Provenance};
use crate::model::results::{self, ResultsWriter, Row, Status, Subject, Task};
use crate::runtime::library::Library;

/// After this many hangs, an algorithm is skipped for that collective and layout.
const MAX_HANGS: usize = 3;

/// A hang or crash during a task.
pub struct LaunchFailure {
    /// An index into the launch's tasks.
    pub task_index: usize,
    /// Whether the ranks were timing `default`, whose latency scales the cell's relative arrival
    /// delays.
    pub was_measuring_baseline: bool,
    pub is_hang: bool,
}

/// Counts hangs over successive launches on one layout.
#[derive(Default)]
pub struct FailureTracker {
    /// Keyed by collective and algorithm.
    hang_counts: HashMap<(Subject, AlgorithmId), usize>,
}

impl FailureTracker {
    /// Appends failure rows to the launch's results file, and returns the tasks to relaunch.
    pub fn record_failure(&mut self, launch: &Launch, failure: LaunchFailure) -> Result<Vec<Task>> {
        let mut writer = ResultsWriter::append(&launch.results_path)?;
        let rows = results::read_complete_rows(&launch.results_path)?;
        let completed_tasks: HashSet<_> = rows.iter().map(|row| &row.task).collect();
        let mut failed_task = launch.tasks[failure.task_index].clone();
        if failure.was_measuring_baseline {
            failed_task.algorithm = DEFAULT.into();
        }
        let get_key = |task: &Task| (task.cell.subject.clone(), task.algorithm.clone());
        let hang_count = self.hang_counts.entry(get_key(&failed_task)).or_default();
        *hang_count += usize::from(failure.is_hang);

        let library = Library::get_linked().map(Library::to_string);
        let system =
            Provenance::read(&launch.provenance_path()).map(|provenance| provenance.system);
        let system = system.unwrap_or_default();
        let mut remaining_tasks = Vec::new();
        for task in launch
            .tasks
            .iter()
            .filter(|task| !completed_tasks.contains(task))
        {
            let (status, note) = if *task == failed_task {
                failure.get_status_and_note(launch)
            } else if failure.was_measuring_baseline && task.cell == failed_task.cell {
                let (_, cause) = failure.get_status_and_note(launch);
                let note = format!(
                    "the arrival delays depend on the latency of `default`, during which {cause}"
                );
                (Status::Failed, note)
            } else if *hang_count >= MAX_HANGS && get_key(task) == get_key(&failed_task) {
                (Status::Failed, format!("skipped after {hang_count} hangs"))
            } else {
                remaining_tasks.push(task.clone());
                continue;
            };
            writer.write(&Row {
                library: library.clone().unwrap_or_default(),
                system: system.clone(),
                job: launch.job.clone(),
                note,
                ..Row::new(task.clone(), status, Source::Measured)
            })?;
        }
        Ok(remaining_tasks)
    }
}

impl LaunchFailure {
    /// Returns the status and note for the failed task's row.
    fn get_status_and_note(&self, launch: &Launch) -> (Status, String) {
        let log_hint = format!("see {}", launch.log_path().display());
        if self.is_hang {
            (Status::Timeout, format!("the ranks hung; {log_hint}"))
        } else if launch.read_log().contains("has fallback") {
            // Intel MPI aborts instead of falling back from the requested algorithm.
            let note = "the library would fall back to another algorithm";
            (Status::Unsupported, note.into())
        } else {
            (Status::Crashed, format!("the ranks crashed; {log_hint}"))
        }
    }
}
