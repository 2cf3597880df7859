//! Reads and writes the job directory, through which the submitter, the job and `colltune status`
//! share state.
//!
//! Each file has a single writer, because appends from several hosts are unsafe on NFS:
//!
//! | File | Writer | Contents |
//! |---|---|---|
//! | `job.json`, `job.sh` | submitter | the [`JobSpec`], and the script that runs it |
//! | `ticket.json` | submitter | the [`SubmissionRecord`] |
//! | `started`, `usage.json` | job | the scheduler's job ID, and the [`JobUsage`] |
//! | `setup_seconds` | job script | the script's run time before `colltune job` |
//! | `NNN.*` | job | one launch's rows, provenance and log |
//! | `cancelled` | `colltune cancel` | empty marker |

use std::hash::{BuildHasher, RandomState};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::job_spec::{JOB_FORMAT_VERSION, JobSpec};
use crate::util::files;
use crate::util::state_files::{read_json, read_versioned_json};

const JOBS_DIRECTORY: &str = "jobs";

/// Sums the cost so far of all jobs of `results_directory`.
pub fn sum_used_node_seconds(results_directory: &Path) -> f64 {
    Job::list_in_directory(results_directory)
        .iter()
        .flatten()
        .map(Job::read_used_node_seconds)
        .sum()
}

/// The submitter's record of a job. If `id` is `None`, the job may or may not have been queued.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SubmissionRecord {
    pub id: Option<String>,
    /// Once this is set, a copy of the job that starts late exits without measuring.
    #[serde(rename = "closed")]
    pub final_state: Option<FinalState>,
    /// The job's total energy, if the scheduler accounts for it.
    pub energy_j: Option<f64>,
}

/// How a job ended, as recorded by the submitter. The aliases are the text that earlier releases
/// stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum FinalState {
    #[strum(to_string = "completed")]
    Completed,
    #[serde(alias = "was cancelled")]
    #[strum(to_string = "was cancelled")]
    Cancelled,
    #[serde(rename = "out_of_time", alias = "ran out of time")]
    #[strum(to_string = "exceeded its walltime")]
    Timeout,
    #[serde(rename = "lost_nodes", alias = "lost its nodes")]
    #[strum(to_string = "lost its nodes")]
    NodeFailure,
    #[serde(rename = "refused", alias = "was refused")]
    #[strum(to_string = "was rejected")]
    Rejected,
    #[serde(alias = "left no trace in the queue")]
    #[strum(to_string = "was not found in the queue")]
    NotFound,
    /// A free-form message for the user. No logic depends on its text.
    #[serde(untagged)]
    #[strum(to_string = "{0}")]
    Other(String),
}

/// The cost and exit state that a started job reports.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobUsage {
    pub node_seconds: f64,
    /// `None` while the job runs, or if it was killed before it could record its exit.
    #[serde(rename = "ending")]
    pub exit: Option<JobExit>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobExit {
    /// All tasks are done, or the budget is exhausted.
    Finished,
    Interrupted,
    Failed(String),
}

#[derive(Clone, Debug)]
pub struct Job {
    /// The directory of the results file that receives the job's rows.
    pub results_directory: PathBuf,
    pub directory: PathBuf,
}

impl Job {
    pub fn new(results_directory: &Path, name: impl AsRef<Path>) -> Self {
        Self {
            results_directory: results_directory.into(),
            directory: results_directory.join(JOBS_DIRECTORY).join(name),
        }
    }

    /// The inverse of [`new`](Self::new), for a job script, which passes only the job directory.
    pub fn from_directory(directory: PathBuf) -> Self {
        Self {
            results_directory: directory.join("../.."),
            directory,
        }
    }

    /// Lists the jobs of `results_directory`, oldest first.
    pub fn list_in_directory(results_directory: &Path) -> Result<Vec<Self>> {
        let jobs_directory = results_directory.join(JOBS_DIRECTORY);
        let entries = match fs::read_dir(&jobs_directory) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.with_context(|| format!("cannot read {}", jobs_directory.display()))?,
        };
        let names: Vec<_> = entries.map_ok(|entry| entry.file_name()).try_collect()?;
        let jobs = (names.iter().sorted()).map(|name| Self::new(results_directory, name));
        Ok(jobs
            .filter(|job| job.directory.join("job.json").exists())
            .collect())
    }

    /// Creates the job directory. Its name is also the scheduler's job name, so it has a random
    /// suffix for lookups and fits Torque's limit of 15 characters.
    pub fn create(results_directory: &Path, spec: &JobSpec) -> Result<Self> {
        let number = Self::list_in_directory(results_directory)?.len() + 1;
        let suffix = RandomState::new().hash_one(results_directory) as u32;
        let job = Self::new(results_directory, format!("ct{number:03}-{suffix:08x}"));
        job.write_file("job.json", spec)?;
        Ok(job)
    }

    pub fn name(&self) -> String {
        let name = self.directory.file_name().unwrap_or_default();
        name.to_string_lossy().into_owned()
    }

    pub fn read_spec(&self) -> Result<JobSpec> {
        read_versioned_json(&self.directory.join("job.json"), JOB_FORMAT_VERSION)?.with_context(
            || {
                format!(
                    "{} is not a job directory: it has no job.json",
                    self.directory.display()
                )
            },
        )
    }

    pub fn read_submission_record(&self) -> Result<SubmissionRecord> {
        Ok(self.read_file("ticket.json")?.unwrap_or_default())
    }

    pub fn update_submission_record(
        &self,
        update: impl FnOnce(&mut SubmissionRecord),
    ) -> Result<()> {
        let mut record = self.read_submission_record()?;
        update(&mut record);
        self.write_file("ticket.json", &record)
    }

    /// Whether the job has a batch script and no recorded final state.
    pub fn is_outstanding(&self) -> bool {
        self.directory.join("job.sh").exists()
            && self
                .read_submission_record()
                .is_ok_and(|record| record.final_state.is_none())
    }

    /// Returns the duration of the script's `modules` and `setup`, or 0 if it was not recorded.
    pub fn read_setup_seconds(&self) -> f64 {
        self.read_file("setup_seconds")
            .ok()
            .flatten()
            .unwrap_or(0.0)
    }

    /// Returns `None` until the job has started.
    pub fn read_usage(&self) -> Result<Option<JobUsage>> {
        self.read_file("usage.json")
    }

    pub fn write_usage(&self, usage: &JobUsage) -> Result<()> {
        self.write_file("usage.json", usage)
    }

    pub fn read_exit(&self) -> Result<Option<JobExit>> {
        Ok(self.read_usage()?.and_then(|usage| usage.exit))
    }

    pub fn read_used_node_seconds(&self) -> f64 {
        let usage = self.read_usage().ok().flatten();
        usage.map_or(0.0, |usage| usage.node_seconds)
    }

    pub fn is_cancelled(&self) -> bool {
        self.directory.join("cancelled").exists()
    }

    pub fn mark_cancelled(&self) -> Result<()> {
        files::write_atomically(&self.directory.join("cancelled"), "")
    }

    /// Atomically claims the job for this process. A job may be queued twice or rerun, but only the
    /// first claim succeeds.
    pub fn try_claim(&self) -> Result<bool> {
        if self.is_cancelled() || self.read_submission_record()?.final_state.is_some() {
            return Ok(false);
        }
        let path = self.directory.join("started");
        match fs::File::create_new(&path) {
            Ok(mut file) => {
                let id = env::var("SLURM_JOB_ID").or(env::var("PBS_JOBID"));
                file.write_all(id.unwrap_or_default().as_bytes())?;
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(error).with_context(|| format!("cannot write {}", path.display())),
        }
    }

    fn read_file<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        read_json(&self.directory.join(name))
    }

    fn write_file(&self, name: &str, value: &impl Serialize) -> Result<()> {
        files::write_atomically(&self.directory.join(name), serde_json::to_vec(value)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn final_state_serializes_by_name_and_parses_legacy_text() {
        let failure = "failed: no launcher";
        for (legacy_text, stored, expected) in [
            ("completed", "completed", FinalState::Completed),
            ("was cancelled", "cancelled", FinalState::Cancelled),
            ("ran out of time", "out_of_time", FinalState::Timeout),
            ("lost its nodes", "lost_nodes", FinalState::NodeFailure),
            ("was refused", "refused", FinalState::Rejected),
            (
                "left no trace in the queue",
                "not_found",
                FinalState::NotFound,
            ),
            (failure, failure, FinalState::Other(failure.into())),
        ] {
            assert_eq!(serde_json::to_value(&expected).unwrap(), stored);
            for text in [legacy_text, stored] {
                let state: FinalState = serde_json::from_value(text.into()).unwrap();
                assert_eq!(state, expected);
            }
        }
    }
}
