//! The launch file: the tasks and settings for one start of the MPI ranks.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::collectives::algorithms::Algorithm;
use crate::collectives::layout::LayoutSize;
use crate::collectives::synthesis::Forest;
use crate::harness::suite::MeasurementSettings;
use crate::model::results::{Subject, Task};
use crate::util::files;

const VERSION: u32 = 1;

/// The file that `colltune worker` reads on every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    version: u32,
    /// The worker rejects the launch if the launcher provides a different layout.
    #[serde(rename = "shape")]
    pub layout: LayoutSize,
    /// For the `job` column.
    pub job: String,
    /// The results CSV. The progress, provenance and log files are in the same directory.
    #[serde(rename = "results")]
    pub results_path: PathBuf,
    /// Cells are measured in the order of their first tasks, with their algorithms interleaved.
    pub tasks: Vec<Task>,
    #[serde(default)]
    pub settings: MeasurementSettings,
    #[serde(default, rename = "table")]
    pub table_path: Option<PathBuf>,
    /// Trees for the `forest` algorithm, valid only on the hosts they were synthesized for.
    #[serde(default)]
    pub forest: Option<Arc<Forest>>,
    /// The machine and MPI settings, as seen before a launcher adds its variables. The worker adds
    /// the CPU and preloaded libraries for the `system` column.
    #[serde(default)]
    pub system: String,
    /// If set, the worker rejects the launch when it detects a different `system`.
    #[serde(default)]
    pub required_system: Option<String>,
}

/// Whether `task` requires `MPI_THREAD_MULTIPLE`. That thread level slows some MPI libraries, so
/// cells that do not need it should run in a separate launch.
pub fn needs_thread_multiple(task: &Task) -> bool {
    uses_arrivals(&task.cell.subject, &task.algorithm)
}

pub(super) fn uses_arrivals(subject: &Subject, algorithm: &str) -> bool {
    let collective = subject.to_collective();
    (collective.and_then(|collective| Algorithm::parse(collective, algorithm)))
        .is_ok_and(|algorithm| algorithm.uses_arrivals())
}

impl Launch {
    pub fn new(layout: LayoutSize, job: &str, results_path: PathBuf, tasks: Vec<Task>) -> Self {
        Self {
            version: VERSION,
            layout,
            job: job.to_owned(),
            results_path,
            tasks,
            settings: MeasurementSettings::default(),
            table_path: None,
            forest: None,
            system: String::new(),
            required_system: None,
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        let parse = || {
            let launch: Self = files::parse_versioned(&text, VERSION)?;
            launch.validate()?;
            anyhow::Ok(launch)
        };
        parse().with_context(|| format!("invalid launch file {}", path.display()))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::write_atomically(path, serde_json::to_vec(self)?)
    }

    /// The file that holds the [`WorkerProgress`](super::WorkerProgress).
    pub fn progress_path(&self) -> PathBuf {
        self.results_path.with_extension("progress")
    }

    /// The file that holds the [`Provenance`](super::Provenance).
    pub fn provenance_path(&self) -> PathBuf {
        self.results_path.with_extension("provenance.json")
    }

    /// The file that receives the output of the launcher and the ranks.
    pub fn log_path(&self) -> PathBuf {
        self.results_path.with_extension("log")
    }

    pub fn read_log(&self) -> String {
        files::read_text(&self.log_path()).unwrap_or_default()
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            self.tasks
                .iter()
                .all(|task| task.cell.layout == self.layout),
            "a task's layout differs from the launch layout {}",
            self.layout
        );
        self.settings.validate()
    }
}
