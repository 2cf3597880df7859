//! Defines the [`Scheduler`] trait, the job states, and helpers that run scheduler commands.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::directives::Directives;
use super::limits::SchedulerLimits;
use crate::harness::launch::process::CommandOutput;
use crate::harness::site::Job;

/// A busy controller can take minutes to respond.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(180);

pub trait Scheduler {
    /// Queries the limits of the queue named in `options`, else of `queue`, else of the default
    /// queue.
    fn query_limits(&self, queue: Option<&str>, options: &Directives) -> Result<SchedulerLimits>;

    /// Returns the clusters to which `script` would be submitted, or `None` for the local cluster.
    fn get_clusters(&self, _script: &str) -> Option<String> {
        None
    }

    /// Submits `job.sh` with the job directory as the working directory.
    fn submit_job(&self, job: &Job) -> Result<SubmitResult>;

    /// Returns the ID of the job named `name`, if the scheduler has one.
    fn find_job_id(&self, name: &str, clusters: Option<&str>) -> Result<Option<String>>;

    /// Whether `user` (any user if `None`) has a queued or running job.
    fn has_jobs(&self, user: Option<&str>, clusters: Option<&str>) -> Result<bool>;

    /// Returns one state per ID, from a batched query. An error means that the scheduler did not
    /// respond.
    fn query_states(&self, ids: &[&str]) -> Result<Vec<JobState>>;

    /// Succeeds also if the job has already ended.
    fn cancel_job(&self, id: &str) -> Result<()>;

    /// Returns the energy of an ended job, if accounting reports it within `timeout`.
    fn query_energy_joules(&self, _id: &str, _timeout: Duration) -> Option<f64> {
        None
    }
}

#[derive(Debug, PartialEq)]
pub enum SubmitResult {
    Accepted(String),
    /// A limit on the number of queued jobs is reached.
    LimitReached(String),
    /// The scheduler did not respond, but may have queued the job.
    Unknown(String),
    Rejected(String),
}

impl SubmitResult {
    /// Interprets the output of a submit command. `classify_error` maps its error message to a
    /// result.
    pub fn from_output(
        output: &CommandOutput,
        job_id: Option<String>,
        classify_error: fn(String) -> Self,
    ) -> Self {
        match job_id {
            _ if !output.is_success() => classify_error(output.format_error()),
            Some(id) => Self::Accepted(id),
            None => Self::Unknown("the submit command printed no job ID".into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum JobState {
    /// Holds the scheduler's pending reason, which may be empty.
    #[strum(to_string = "is queued: {0}")]
    Queued(String),
    /// Accepted, but it cannot start unless the job or the scheduler's configuration changes.
    #[strum(to_string = "can never start: {0}")]
    Unschedulable(String),
    #[strum(to_string = "is running")]
    Running,
    /// The scheduler is terminating the job's processes.
    #[strum(to_string = "is ending")]
    Ending,
    #[strum(to_string = "{0}")]
    Ended(TerminalState),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum TerminalState {
    #[strum(to_string = "completed")]
    Completed,
    #[strum(to_string = "failed")]
    Failed,
    #[strum(to_string = "was cancelled")]
    Cancelled,
    #[strum(to_string = "exceeded its walltime")]
    Timeout,
    #[strum(to_string = "lost its nodes")]
    NodeFailure,
    /// The scheduler has no record of the job.
    #[strum(to_string = "left the queue")]
    Unknown,
}

pub fn run_program(program: &str, arguments: &[&str]) -> Result<CommandOutput> {
    run_command(Command::new(program).args(arguments))
}

pub fn run_command(command: &mut Command) -> Result<CommandOutput> {
    CommandOutput::capture(command, COMMAND_TIMEOUT)
}

/// Returns the command's stdout, or an error if it fails.
pub fn capture_stdout(program: &str, arguments: &[&str]) -> Result<String> {
    let stdout = run_program(program, arguments)?.into_stdout();
    stdout.with_context(|| format!("`{program}` failed"))
}

pub fn get_user_name() -> Result<String> {
    Ok(capture_stdout("id", &["-un"])?.trim().into())
}

/// Case-insensitive substring search. `phrases` must be lowercase.
pub fn contains_any(text: &str, phrases: &[&str]) -> bool {
    let text = text.to_lowercase();
    phrases.iter().any(|phrase| text.contains(phrase))
}

/// Parses `[[DAYS-]HOURS:]MINUTES:SECONDS`.
pub fn parse_walltime(text: &str) -> Option<Duration> {
    let (days, time_fields) = text.split_once('-').unwrap_or(("0", text));
    let mut seconds: u32 = 0;
    for part in time_fields.split(':') {
        seconds = seconds.checked_mul(60)?.checked_add(part.parse().ok()?)?;
    }
    let days: u32 = days.parse().ok()?;
    Some(Duration::from_secs(
        u64::from(days) * 86400 + u64::from(seconds),
    ))
}

/// Formats `HOURS:MINUTES:SECONDS`, which every scheduler accepts. PBS rejects a day field.
pub fn format_walltime(walltime: Duration) -> String {
    let seconds = walltime.as_secs();
    format!(
        "{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}
