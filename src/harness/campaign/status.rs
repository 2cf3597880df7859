//! Reports a campaign's status and cancels its jobs. Both work from any login node, even while
//! another process holds the campaign's lock.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::store::{ResultStore, list_sample_directories};
use super::{CampaignManifest, StatusCounts, try_lock_directory};
use crate::harness::site::{FinalState, Job, JobExit, JobState};
use crate::util::text_table::{Left, Right, TextTable};

/// A campaign's progress, as `colltune status` prints it.
pub struct CampaignStatus {
    directory: PathBuf,
    manifest: CampaignManifest,
    store: ResultStore,
    jobs: Vec<JobStatusLine>,
    has_submitter: bool,
}

struct JobStatusLine {
    name: String,
    id: String,
    node_count: u32,
    node_seconds: f64,
    energy_j: Option<f64>,
    state: String,
    is_active: bool,
    /// Canceled, but still in the queue.
    is_canceling: bool,
}

impl CampaignStatus {
    pub fn read(directory: &Path) -> Result<Self> {
        let manifest = CampaignManifest::read(directory)?;
        let jobs = list_jobs(directory)?;
        let states = query_job_states(&jobs)?;
        // If no submitter holds the lock, also merge the jobs' rows into the results file.
        let lock = try_lock_directory(directory, Duration::ZERO);
        let store = match lock {
            Ok(Some(_)) => ResultStore::open(directory)?,
            _ => ResultStore::read(directory)?,
        };
        Ok(Self {
            directory: directory.to_owned(),
            manifest,
            jobs: jobs
                .iter()
                .zip(states)
                .map(|(job, state)| JobStatusLine::new(job, state))
                .try_collect()?,
            store,
            has_submitter: matches!(lock, Ok(None)),
        })
    }
}

impl JobStatusLine {
    fn new(job: &Job, queued: Option<(String, JobState)>) -> Result<Self> {
        let (submission, spec) = (job.read_submission_record()?, job.read_spec()?);
        let (id, state) = queued.unzip();
        let exit = job.read_exit()?;
        let is_live = !matches!(state, None | Some(JobState::Ended(_) | JobState::Ending))
            && exit != Some(JobExit::Finished)
            && submission.final_state != Some(FinalState::Completed);
        let is_cancel_pending = is_live && job.is_cancelled();
        let state = match (exit, submission.final_state, state) {
            (Some(JobExit::Finished), ..) => FinalState::Completed.to_string(),
            (_, Some(final_state), _) => final_state.to_string(),
            (Some(JobExit::Failed(cause)), ..) => format!("failed: {cause}"),
            // PBS keeps a deleted job in state R for some seconds.
            _ if is_cancel_pending => "was cancelled, but has not left the queue yet".into(),
            _ if job.is_cancelled() => FinalState::Cancelled.to_string(),
            (Some(JobExit::Interrupted), _, Some(JobState::Running)) => {
                JobState::Ending.to_string()
            }
            (.., Some(JobState::Queued(reason))) if reason.is_empty() => {
                "is queued: the scheduler has given no reason yet".into()
            }
            (.., Some(state)) => state.to_string(),
            (Some(JobExit::Interrupted), ..) => "was interrupted".into(),
            _ if spec.scheduler_kind.is_some() => "is not in the queue".into(),
            _ => "has not finished".into(),
        };
        Ok(Self {
            name: job.name(),
            id: id.or(submission.id).unwrap_or_else(|| "-".into()),
            node_count: spec.node_count,
            node_seconds: job.read_used_node_seconds(),
            energy_j: submission.energy_j,
            is_active: is_live && !is_cancel_pending,
            is_canceling: is_cancel_pending,
            state,
        })
    }
}

impl fmt::Display for CampaignStatus {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let CampaignManifest {
            site_name,
            start_time: started,
            planned_task_count: planned,
            directory,
            command,
            final_row_count: rows_when_done,
            ..
        } = &self.manifest;
        let rows = self.store.rows();
        writeln!(
            f,
            "{}: on {site_name}, since {started}",
            self.directory.display()
        )?;
        writeln!(f, "{} of {planned} planned", StatusCounts(rows))?;
        let mut table = TextTable::new(&[
            ("job", Left),
            ("id", Left),
            ("nodes", Right),
            ("node-hours", Right),
            ("state", Left),
        ]);
        for JobStatusLine {
            name,
            id,
            node_count,
            node_seconds,
            energy_j,
            state,
            ..
        } in &self.jobs
        {
            let (hours, state) = (
                format!("{:.3}", node_seconds / 3600.0),
                state.lines().next().unwrap_or_default(),
            );
            let energy = energy_j
                .map(|joules| format!(", using {joules:.0} J"))
                .unwrap_or_default();
            table.add_row(&[name, id, node_count, &hours, &format!("{state}{energy}")]);
        }
        if !self.jobs.is_empty() {
            write!(f, "{table}")?;
        }
        let is_cancel_pending = self.jobs.iter().any(|job| job.is_canceling);
        if self.jobs.iter().any(|job| job.is_active) || self.has_submitter && !is_cancel_pending {
            writeln!(f, "In progress.")
        } else if is_cancel_pending {
            writeln!(f, "Cancelled. To resume, in {directory}:\n  {command}")
        } else if rows_when_done.is_some_and(|count| rows.len() >= count) {
            writeln!(f, "Complete.")
        } else {
            writeln!(
                f,
                "Incomplete, with no job in the queue. To resume, in {directory}:\n  {command}"
            )
        }
    }
}

/// Cancels a campaign's jobs and returns their scheduler IDs. Their rows are kept.
pub fn cancel_jobs(directory: &Path) -> Result<Vec<String>> {
    CampaignManifest::read(directory)?;
    let outstanding_jobs = list_jobs(directory)?
        .into_iter()
        .filter(Job::is_outstanding)
        .collect_vec();
    // Mark all jobs first, so that a waiting submitter does not resubmit any.
    outstanding_jobs.iter().try_for_each(Job::mark_cancelled)?;
    let mut canceled_ids = Vec::new();
    for (job, state) in outstanding_jobs
        .iter()
        .zip(query_job_states(&outstanding_jobs)?)
    {
        if let (Some((id, state)), Some(scheduler_kind)) = (state, job.read_spec()?.scheduler_kind)
            && !matches!(state, JobState::Ended(_))
        {
            (scheduler_kind.get_scheduler().cancel_job(&id))
                .with_context(|| format!("cannot cancel job {id}"))?;
            canceled_ids.push(id);
        }
    }
    Ok(canceled_ids)
}

/// Whether a queued or running job may still produce rows.
pub(super) fn has_active_jobs(directory: &Path) -> Result<bool> {
    let mut jobs = list_jobs(directory)?;
    jobs.retain(|job| !matches!(job.read_exit(), Ok(Some(_))));
    let mut states = query_job_states(&jobs)?.into_iter().flatten();
    Ok(states.any(|(_, state)| !matches!(state, JobState::Ended(_))))
}

fn list_jobs(directory: &Path) -> Result<Vec<Job>> {
    let store_directories = [directory.to_owned()]
        .into_iter()
        .chain(list_sample_directories(directory));
    store_directories
        .map(|path| Job::list_in_directory(&path))
        .flatten_ok()
        .collect()
}

/// For each job, its scheduler ID and state, or `None` if it cannot be in the queue.
fn query_job_states(jobs: &[Job]) -> Result<Vec<Option<(String, JobState)>>> {
    let ids: Vec<_> = jobs.iter().map(Job::find_scheduler_id).try_collect()?;
    let queued = jobs.iter().zip(&ids).find(|(_, id)| id.is_some());
    let states = match queued
        .map(|(job, _)| job.read_spec())
        .transpose()?
        .and_then(|spec| spec.scheduler_kind)
    {
        Some(scheduler_kind) => scheduler_kind
            .get_scheduler()
            .query_states(&ids.iter().flatten().map(String::as_str).collect_vec())?,
        None => Vec::new(),
    };
    let mut states = states.into_iter();
    Ok(ids
        .into_iter()
        .map(|id| Some((id?, states.next()?)))
        .collect())
}
