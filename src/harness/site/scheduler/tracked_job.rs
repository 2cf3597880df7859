//! Determines whether and how a job has ended, from its files and its scheduler state.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::interface::{JobState, TerminalState, contains_any};
use crate::harness::launch::SchedulerKind;
use crate::harness::launch::process::summarize_log;
use crate::harness::site::job::{FinalState, Job, JobExit};
use crate::harness::site::job_spec::{JobSpec, MemoryRequest};

/// The time allowed for a killed job's last rows to become visible.
const OUTPUT_FLUSH_DELAY: Duration = Duration::from_secs(2);
/// Polling intervals for which a Slurm job must stay unschedulable, because Slurm also reports such
/// reasons transiently. PBS decides from the configured resources alone.
const UNSCHEDULABLE_POLL_COUNT: u32 = 3;
/// The log file and message with which PBS and Slurm report a walltime kill.
const WALLTIME_MESSAGES: [(&str, &str); 2] = [
    ("pbs.log", "pbs: job killed: walltime"),
    ("job.log", "due to time limit"),
];

/// How a job ended, which determines whether its remaining tasks are resubmitted.
pub enum JobOutcome {
    /// The job finished its tasks or exhausted its budget.
    Finished,
    /// The job ended for an external reason, such as its walltime or a node failure. Resubmitted.
    Retryable(FinalState),
    /// Resubmitted only if the job produced a row.
    Failed(FinalState),
    /// The job was canceled or is unschedulable. Not resubmitted.
    Stopped(FinalState),
    /// The memory request may have prevented the job from starting. Resubmitted with a smaller one.
    MemoryRejected(FinalState),
}

/// A submitted job that the submission loop is polling.
pub struct TrackedJob {
    pub job: Job,
    pub spec: JobSpec,
    pub id: String,
    pub row_count: usize,
    /// Whether this process saw the job queued or running. If not, the job ended before the
    /// campaign was resumed, and is retried without being reported as an error.
    pub was_seen_active: bool,
    state: Option<JobState>,
    used_node_seconds: f64,
    /// When the state or cost last changed. A job that still updates its usage has not ended.
    last_activity: Instant,
}

impl TrackedJob {
    pub fn new(job: Job, spec: JobSpec, id: String, was_seen_active: bool) -> Self {
        Self {
            job,
            spec,
            id,
            row_count: 0,
            was_seen_active,
            state: None,
            used_node_seconds: 0.0,
            last_activity: Instant::now(),
        }
    }

    pub fn state(&self) -> Option<&JobState> {
        self.state.as_ref()
    }

    /// Returns whether the state changed.
    pub fn update_state(&mut self, state: JobState) -> Result<bool> {
        let is_active = matches!(
            state,
            JobState::Queued(_) | JobState::Unschedulable(_) | JobState::Running
        );
        self.was_seen_active |=
            is_active && !self.job.is_cancelled() && self.job.read_exit()?.is_none();
        let has_changed = self.state() != Some(&state);
        // The reason may alternate between Slurm's main and backfill schedulers.
        let is_still_unschedulable = matches!(
            (&self.state, &state),
            (Some(JobState::Unschedulable(_)), JobState::Unschedulable(_))
        );
        if has_changed && !is_still_unschedulable {
            self.last_activity = Instant::now();
        }
        self.state = Some(state);
        Ok(has_changed)
    }

    /// Returns `None` until the outcome is known. The job's files may lag the scheduler by up to
    /// `poll_interval`.
    pub fn poll_outcome(
        &mut self,
        poll_interval: Duration,
        routing_queue: Option<&str>,
    ) -> Result<Option<JobOutcome>> {
        let usage = self.job.read_usage()?.unwrap_or_default();
        if usage.node_seconds > self.used_node_seconds {
            (self.used_node_seconds, self.last_activity) = (usage.node_seconds, Instant::now());
        }
        let terminal_state = match (&usage.exit, &self.state) {
            (Some(JobExit::Finished), _) => return Ok(Some(JobOutcome::Finished)),
            (_, Some(JobState::Ended(_))) if self.job.is_cancelled() => TerminalState::Cancelled,
            (_, Some(state)) if self.is_blocked_by_memory() => {
                let final_state =
                    FinalState::Other(format!("was cancelled by colltune because it {state}"));
                return Ok(Some(JobOutcome::MemoryRejected(final_state)));
            }
            (_, Some(state @ JobState::Unschedulable(_))) => {
                let has_persisted = self.spec.scheduler_kind != Some(SchedulerKind::Slurm)
                    || self.last_activity.elapsed() >= poll_interval * UNSCHEDULABLE_POLL_COUNT;
                let final_state = FinalState::Other(state.to_string());
                return Ok(has_persisted.then_some(JobOutcome::Stopped(final_state)));
            }
            (_, Some(JobState::Ended(terminal_state))) => *terminal_state,
            _ => return Ok(None),
        };
        let settle_time = match (terminal_state, &usage.exit) {
            // The scheduler's log, which gives the cause, may also lag.
            (TerminalState::Unknown, Some(_)) => OUTPUT_FLUSH_DELAY.min(poll_interval),
            (_, Some(_)) => Duration::ZERO,
            (TerminalState::Completed | TerminalState::Unknown, None) => poll_interval,
            (_, None) => OUTPUT_FLUSH_DELAY.min(poll_interval),
        };
        if self.last_activity.elapsed() < settle_time {
            return Ok(None);
        }
        // Without job history, the scheduler does not distinguish a walltime kill from a `qdel`.
        let terminal_state = match (terminal_state, &usage.exit) {
            (TerminalState::Unknown | TerminalState::Failed, _) if self.has_walltime_message() => {
                TerminalState::Timeout
            }
            (TerminalState::Unknown, None | Some(JobExit::Interrupted))
                if self.has_exhausted_walltime() =>
            {
                TerminalState::Timeout
            }
            (TerminalState::Unknown, Some(JobExit::Interrupted)) => TerminalState::Cancelled,
            _ => terminal_state,
        };
        Ok(Some(self.classify_outcome(
            terminal_state,
            usage.exit,
            routing_queue,
        )))
    }

    fn classify_outcome(
        &self,
        terminal_state: TerminalState,
        exit: Option<JobExit>,
        routing_queue: Option<&str>,
    ) -> JobOutcome {
        let fail = |message| JobOutcome::Failed(FinalState::Other(message));
        match (terminal_state, exit) {
            _ if !self.was_seen_active => JobOutcome::Retryable(terminal_state.into()),
            (TerminalState::Cancelled, _) => JobOutcome::Stopped(terminal_state.into()),
            (TerminalState::Timeout | TerminalState::NodeFailure, _) => {
                JobOutcome::Retryable(terminal_state.into())
            }
            (_, Some(JobExit::Failed(cause))) => fail(format!("failed: {cause}")),
            (_, Some(_)) => fail("was stopped by a signal".into()),
            (_, None) => match (self.read_log("job.log"), routing_queue) {
                (Some(log), _) => fail(format!(
                    "{terminal_state} before finishing its tasks:\n{}",
                    summarize_log(&log)
                )),
                // PBS keeps no record of a job that it could not route, even with history enabled.
                (None, Some(queue))
                    if terminal_state == TerminalState::Unknown
                        && self.read_log("pbs.log").is_none() =>
                {
                    let message = format!(
                        "{terminal_state} without starting. PBS deletes a job that every destination of a \
                         routing queue rejects; see `qstat -Q -f {queue}`, and set `queue` to a \
                         destination to get its reason"
                    );
                    match self.spec.memory_request {
                        Some(_) => JobOutcome::MemoryRejected(FinalState::Other(message)),
                        None => fail(message),
                    }
                }
                (None, _) => fail(format!(
                    "{terminal_state} before finishing its tasks and wrote no log; \
                     check that the compute nodes can access {}",
                    self.job.directory.display()
                )),
            },
        }
    }

    fn is_blocked_by_memory(&self) -> bool {
        match (&self.state, self.spec.memory_request) {
            _ if self.job.is_cancelled() => false,
            (Some(JobState::Unschedulable(reason)), Some(_)) => {
                contains_any(reason, &["mem", "billing", "failed attempts"])
            }
            // A full node's memory may exceed an aggregate limit of the user or group.
            (Some(JobState::Queued(reason)), Some(MemoryRequest::WholeNode)) => {
                !reason.contains(' ') && contains_any(reason, &["mem"])
            }
            _ => false,
        }
    }

    fn has_walltime_message(&self) -> bool {
        (WALLTIME_MESSAGES.iter()).any(|(name, message)| {
            self.read_log(name)
                .is_some_and(|log| contains_any(&log, &[message]))
        })
    }

    /// The 15% margin covers the scheduler's prologue and the time since the last usage update.
    fn has_exhausted_walltime(&self) -> bool {
        let seconds = self.job.read_setup_seconds()
            + self.used_node_seconds / f64::from(self.spec.node_count);
        seconds > 0.85 * self.spec.walltime.as_secs_f64()
    }

    fn read_log(&self, name: &str) -> Option<String> {
        let bytes = fs::read(self.job.directory.join(name)).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl From<TerminalState> for FinalState {
    fn from(terminal_state: TerminalState) -> Self {
        match terminal_state {
            TerminalState::Completed => Self::Completed,
            TerminalState::Cancelled => Self::Cancelled,
            TerminalState::Timeout => Self::Timeout,
            TerminalState::NodeFailure => Self::NodeFailure,
            TerminalState::Failed | TerminalState::Unknown => {
                Self::Other(terminal_state.to_string())
            }
        }
    }
}
