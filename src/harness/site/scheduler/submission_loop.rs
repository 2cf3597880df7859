//! Submits a batch's jobs, polls their states, and resubmits the tasks that a job did not finish.

use std::collections::{HashSet, VecDeque};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use super::interface::{JobState, Scheduler, SubmitResult, contains_any, get_user_name};
use super::tracked_job::{JobOutcome, TrackedJob};
use super::{Detached, JobRequest, SchedulerSite};
use crate::harness::launch::process::{Interrupted, sleep_interruptibly};
use crate::harness::site::job::FinalState;
use crate::harness::site::job_spec::MemoryRequest;
use crate::harness::site::{Job, RowCollector, RowSink, TaskBatch, job};
use crate::model::results::{Row, Task};
use crate::util::files;

/// The default for the profile's `poll`.
const DEFAULT_MAX_POLL_INTERVAL: Duration = Duration::from_secs(60);
/// Consecutive failed polls after which the loop returns an error.
const MAX_FAILED_POLLS: u32 = 30;
const MAX_SUBMIT_ATTEMPTS: u32 = 6;
/// Consecutive submit-limit rejections, with no other job in the queue, after which the job is
/// assumed to exceed the limit by itself.
const MAX_UNCONTENDED_REJECTIONS: u32 = 10;
/// Consecutive jobs without any row after which resubmission stops.
const MAX_EMPTY_JOBS: u32 = 3;

/// An interval that starts at 1/30 of `max_interval` and grows by a factor of 1.5.
struct ExponentialBackoff {
    interval: Duration,
    max_interval: Duration,
    due_time: Instant,
}

impl ExponentialBackoff {
    /// The first attempt is due immediately.
    fn new(max_interval: Duration) -> Self {
        Self {
            interval: max_interval / 30,
            max_interval,
            due_time: Instant::now(),
        }
    }

    fn is_due(&self) -> bool {
        self.due_time <= Instant::now()
    }

    fn schedule_next(&mut self) -> Duration {
        let delay = self.interval;
        (self.due_time, self.interval) = (
            Instant::now() + delay,
            delay.mul_f64(1.5).min(self.max_interval),
        );
        delay
    }
}

pub struct SubmissionLoop<'a, 's> {
    site: &'a SchedulerSite,
    scheduler: &'static dyn Scheduler,
    batch: TaskBatch<'a>,
    sink: RowSink<'s>,
    row_collector: RowCollector,
    measured_tasks: HashSet<Task>,
    pending_requests: VecDeque<JobRequest>,
    tracked_jobs: Vec<TrackedJob>,
    /// The limit on the campaign's total node-seconds at the end of this batch.
    cost_limit: Option<f64>,
    poll_backoff: ExponentialBackoff,
    submit_backoff: ExponentialBackoff,
    failed_poll_count: u32,
    empty_job_count: u32,
    uncontended_rejection_count: u32,
    /// The largest request that the scheduler has not rejected.
    memory_request: Option<MemoryRequest>,
    errors: Vec<String>,
}

impl<'a, 's> SubmissionLoop<'a, 's> {
    /// Reattaches to the jobs of an earlier submitter, and enqueues the tasks that they do not
    /// cover.
    pub fn resume(
        site: &'a SchedulerSite,
        batch: TaskBatch<'a>,
        sink: RowSink<'s>,
    ) -> Result<Self> {
        let max_poll_interval = site.profile.poll.unwrap_or(DEFAULT_MAX_POLL_INTERVAL);
        let mut submission_loop = Self {
            site,
            scheduler: site.scheduler_kind.get_scheduler(),
            batch,
            sink,
            row_collector: RowCollector::default(),
            measured_tasks: HashSet::new(),
            pending_requests: VecDeque::new(),
            tracked_jobs: Vec::new(),
            cost_limit: (batch.budget_node_seconds)
                .map(|budget| budget + job::sum_used_node_seconds(batch.results_directory)),
            poll_backoff: ExponentialBackoff::new(max_poll_interval),
            submit_backoff: ExponentialBackoff::new(max_poll_interval),
            failed_poll_count: 0,
            empty_job_count: 0,
            uncontended_rejection_count: 0,
            memory_request: MemoryRequest::choose_initial(site.scheduler_kind, &site.profile),
            errors: Vec::new(),
        };
        for job in Job::list_in_directory(batch.results_directory)? {
            if let Some(id) = job.find_scheduler_id()? {
                let spec = job.read_spec()?;
                submission_loop
                    .tracked_jobs
                    .push(TrackedJob::new(job, spec, id, false));
            } else {
                if job.is_outstanding() {
                    job.update_submission_record(|record| {
                        record.final_state = Some(FinalState::NotFound)
                    })?;
                }
                submission_loop.collect_rows(&job)?;
            }
        }
        let assigned_tasks: HashSet<_> = submission_loop
            .tracked_jobs
            .iter()
            .flat_map(|tracked_job| &tracked_job.spec.tasks)
            .collect();
        let unassigned_tasks = batch
            .tasks
            .iter()
            .filter(|task| !assigned_tasks.contains(task));
        submission_loop.enqueue_tasks(unassigned_tasks.cloned().collect());
        Ok(submission_loop)
    }

    pub fn run(mut self) -> Result<()> {
        let mut file_poll_backoff = ExponentialBackoff::new(self.poll_backoff.max_interval / 12);
        loop {
            self.submit_pending_requests()?;
            self.poll_scheduler()?;
            self.process_finished_jobs()?;
            if self.pending_requests.is_empty() {
                if self.tracked_jobs.is_empty() {
                    break;
                }
                let is_active = |tracked_job: &TrackedJob| {
                    matches!(
                        tracked_job.state(),
                        Some(JobState::Queued(_) | JobState::Running)
                    ) && !tracked_job.job.is_cancelled()
                };
                if self.batch.detach
                    && self.errors.is_empty()
                    && self.tracked_jobs.iter().all(is_active)
                {
                    bail!(Detached);
                }
            }
            sleep_interruptibly(file_poll_backoff.schedule_next())?;
        }
        if !self.errors.is_empty() {
            let errors = self.errors.join("\n");
            bail!("{errors}\nCompleted results are saved; repeat the command to resume.");
        }
        Ok(())
    }

    /// Packs the tasks that have no row into job requests, within the uncommitted budget.
    fn enqueue_tasks(&mut self, mut tasks: Vec<Task>) {
        tasks.retain(|task| !self.measured_tasks.contains(task));
        let reserved_budgets = (self.tracked_jobs.iter())
            .filter_map(|tracked_job| {
                Some(
                    tracked_job.spec.budget_node_seconds?
                        - tracked_job.job.read_used_node_seconds(),
                )
            })
            .chain(
                self.pending_requests
                    .iter()
                    .filter_map(|request| request.spec.budget_node_seconds),
            );
        let committed_node_seconds = reserved_budgets.sum::<f64>()
            + job::sum_used_node_seconds(self.batch.results_directory);
        let budget = self
            .cost_limit
            .map(|cost_limit| cost_limit - committed_node_seconds);
        if budget.is_none_or(|budget| budget > 0.0) {
            let is_export_assigned = (self
                .tracked_jobs
                .iter()
                .map(|tracked_job| &tracked_job.spec))
            .chain(self.pending_requests.iter().map(|request| &request.spec))
            .any(|spec| spec.export_task.is_some());
            let export_task = self
                .batch
                .export_task
                .filter(|export_task| !is_export_assigned && !export_task.is_done());
            let tasks = &tasks;
            let batch = TaskBatch {
                tasks,
                budget_node_seconds: budget,
                export_task,
                ..self.batch
            };
            self.pending_requests
                .extend(self.site.build_job_requests(&batch));
        }
    }

    fn submit_pending_requests(&mut self) -> Result<()> {
        let max_job_count =
            (self.site.profile.max_jobs).map_or(usize::MAX, |count| count.get() as usize);
        let mut memory_rejection = None;
        while self.tracked_jobs.len() < max_job_count && self.submit_backoff.is_due() {
            let Some(mut request) = self.pending_requests.pop_front() else {
                break;
            };
            self.record_request(&mut request)?;
            // Create the directory first: if this process is killed, its name identifies the job in
            // the queue.
            let job = Job::create(self.batch.results_directory, &request.spec)?;
            files::write_atomically(
                &job.directory.join("job.sh"),
                self.site
                    .render_script(&request, &job.directory, self.memory_request)?,
            )?;
            let submission = match self.submit_with_retries(&job)? {
                SubmitResult::LimitReached(limit_message) => {
                    self.check_submit_limit(limit_message, &request)
                }
                other => other,
            };
            match submission {
                SubmitResult::Accepted(id) => {
                    job.update_submission_record(|record| record.id = Some(id.clone()))?;
                    self.uncontended_rejection_count = 0;
                    if let Some(cause) = memory_rejection.take() {
                        self.log_message(format!(
                            "The memory request was reduced or omitted after this error: {cause}"
                        ));
                    }
                    let (task_count, node_count) =
                        (request.spec.tasks.len(), request.spec.node_count);
                    let purpose = match task_count {
                        0 => "timing and verifying the export".to_owned(),
                        _ => format!("{task_count} measurements"),
                    };
                    self.log_message(format!(
                        "Submitted job {id}: {purpose} on {node_count} nodes."
                    ));
                    self.tracked_jobs
                        .push(TrackedJob::new(job, request.spec, id, true));
                    self.poll_backoff = ExponentialBackoff::new(self.poll_backoff.max_interval);
                }
                SubmitResult::LimitReached(limit_message) => {
                    fs::remove_dir_all(&job.directory)?;
                    let delay = self.submit_backoff.schedule_next().as_secs_f64().ceil();
                    self.log_message(format!(
                        "Submit limit reached; retrying in {delay:.0} s. {limit_message}"
                    ));
                    self.pending_requests.push_front(request);
                }
                SubmitResult::Unknown(cause) => bail!("the scheduler does not respond: {cause}"),
                // A submit filter can reject a memory request with any message, so every rejection
                // is retried with a smaller request.
                SubmitResult::Rejected(cause) if request.spec.memory_request.is_some() => {
                    fs::remove_dir_all(&job.directory)?;
                    self.reduce_memory_request(request.spec.memory_request);
                    memory_rejection = Some(cause);
                    self.pending_requests.push_front(request);
                }
                SubmitResult::Rejected(cause) => {
                    job.update_submission_record(|record| {
                        record.final_state = Some(FinalState::Rejected)
                    })?;
                    let script = job.directory.join("job.sh");
                    bail!("the scheduler rejected {}: {cause}", script.display());
                }
            }
        }
        Ok(())
    }

    /// Records the memory request and clusters of the rendered script, which a custom template may
    /// change.
    fn record_request(&self, request: &mut JobRequest) -> Result<()> {
        let render = |memory| {
            self.site
                .render_script(request, self.batch.results_directory, memory)
        };
        let (script, script_without_memory) = (render(self.memory_request)?, render(None)?);
        request.spec.memory_request =
            (self.memory_request).filter(|_| script != script_without_memory);
        request.spec.clusters = self.scheduler.get_clusters(&script);
        Ok(())
    }

    fn reduce_memory_request(&mut self, rejected: Option<MemoryRequest>) {
        let fallback = rejected.and_then(MemoryRequest::get_fallback);
        self.memory_request = self.memory_request.min(fallback);
    }

    /// Converts a submit limit into a rejection if it persists while no other job counts toward it.
    fn check_submit_limit(&mut self, limit_message: String, request: &JobRequest) -> SubmitResult {
        let per_user_phrases = ["per-user", "peruser", "for user", "exceed user", "assocmax"];
        let user = get_user_name()
            .ok()
            .filter(|_| contains_any(&limit_message, &per_user_phrases));
        let clusters = request.spec.clusters.as_deref();
        let is_contended = !self.tracked_jobs.is_empty()
            || (self.scheduler.has_jobs(user.as_deref(), clusters)).unwrap_or(false);
        self.uncontended_rejection_count = match is_contended {
            true => 0,
            false => self.uncontended_rejection_count + 1,
        };
        if self.uncontended_rejection_count < MAX_UNCONTENDED_REJECTIONS {
            return SubmitResult::LimitReached(limit_message);
        }
        SubmitResult::Rejected(format!(
            "{limit_message}\nNo other job in the queue counts toward that limit, so the job exceeds it by itself"
        ))
    }

    /// A submission that timed out may have succeeded, so the job is looked up before each retry.
    fn submit_with_retries(&self, job: &Job) -> Result<SubmitResult> {
        let mut backoff = ExponentialBackoff::new(self.poll_backoff.max_interval);
        let mut submission = self.scheduler.submit_job(job)?;
        for _ in 1..MAX_SUBMIT_ATTEMPTS {
            let SubmitResult::Unknown(cause) = &submission else {
                break;
            };
            self.log_message(format!(
                "Looking for job {} in the queue after this error: {cause}",
                job.name()
            ));
            sleep_interruptibly(backoff.schedule_next())?;
            submission = match job.find_scheduler_id() {
                Ok(Some(id)) => SubmitResult::Accepted(id),
                Ok(None) => self.scheduler.submit_job(job)?,
                Err(error) if error.is::<Interrupted>() => return Err(error),
                Err(error) => SubmitResult::Unknown(format!("{error:#}")),
            };
        }
        Ok(submission)
    }

    fn poll_scheduler(&mut self) -> Result<()> {
        // A job that has exited or was canceled will leave the queue soon, so poll more often.
        let has_exited = |tracked_job: &TrackedJob| {
            tracked_job.job.is_cancelled() || matches!(tracked_job.job.read_exit(), Ok(Some(_)))
        };
        let short_interval = self.poll_backoff.max_interval / 12;
        if self.poll_backoff.interval > short_interval && self.tracked_jobs.iter().any(has_exited) {
            (self.poll_backoff.interval, self.poll_backoff.due_time) = (
                short_interval,
                self.poll_backoff
                    .due_time
                    .min(Instant::now() + short_interval),
            );
        }
        if self.tracked_jobs.is_empty() || !self.poll_backoff.is_due() {
            return Ok(());
        }
        self.poll_backoff.schedule_next();
        let ids = self
            .tracked_jobs
            .iter()
            .map(|tracked_job| tracked_job.id.as_str())
            .collect_vec();
        let states = match self.scheduler.query_states(&ids) {
            Ok(states) => states,
            Err(error)
                if self.failed_poll_count < MAX_FAILED_POLLS && !error.is::<Interrupted>() =>
            {
                self.failed_poll_count += 1;
                self.log_message(format!(
                    "The scheduler does not respond; retrying. {error:#}"
                ));
                return Ok(());
            }
            Err(error) => {
                return Err(error).context("stopped polling; the jobs remain in the queue");
            }
        };
        self.failed_poll_count = 0;
        for (tracked_job, state) in self.tracked_jobs.iter_mut().zip(states) {
            if tracked_job.update_state(state.clone())?
                && let JobState::Queued(reason) | JobState::Unschedulable(reason) = state
                && !reason.is_empty()
            {
                (self.batch.log_message)(format!("Job {} is pending: {reason}", tracked_job.id));
            }
        }
        Ok(())
    }

    fn process_finished_jobs(&mut self) -> Result<()> {
        let mut retry_tasks: Option<Vec<Task>> = None;
        for mut tracked_job in std::mem::take(&mut self.tracked_jobs) {
            // Collect rows after determining the outcome, so that a finished job's last rows are
            // not missed.
            let outcome = tracked_job.poll_outcome(
                self.poll_backoff.max_interval,
                self.site.limits.routing_queue.as_deref(),
            )?;
            tracked_job.row_count += self.collect_rows(&tracked_job.job)?;
            match outcome {
                Some(outcome) => {
                    if let Some(tasks) = self.finalize_job(tracked_job, outcome)? {
                        retry_tasks.get_or_insert_default().extend(tasks);
                    }
                }
                None => self.tracked_jobs.push(tracked_job),
            }
        }
        if let Some(retry_tasks) = retry_tasks {
            self.enqueue_tasks(retry_tasks);
        }
        if !self.errors.is_empty() {
            self.pending_requests.clear();
        }
        Ok(())
    }

    /// Records the job's final state. Returns its tasks if the unfinished ones should be
    /// resubmitted.
    fn finalize_job(
        &mut self,
        tracked_job: TrackedJob,
        outcome: JobOutcome,
    ) -> Result<Option<Vec<Task>>> {
        let TrackedJob {
            job, id, row_count, ..
        } = &tracked_job;
        let is_waiting = matches!(
            tracked_job.state(),
            Some(JobState::Unschedulable(_) | JobState::Queued(_))
        );
        if is_waiting && !matches!(outcome, JobOutcome::Finished) {
            self.scheduler.cancel_job(id)?;
        }
        self.empty_job_count = match row_count {
            _ if matches!(outcome, JobOutcome::MemoryRejected(_)) => self.empty_job_count,
            0 => self.empty_job_count + u32::from(tracked_job.was_seen_active),
            _ => 0,
        };
        let (final_state, should_retry) = match outcome {
            JobOutcome::Finished => (FinalState::Completed, None),
            JobOutcome::Retryable(final_state) => {
                (final_state, Some(self.empty_job_count < MAX_EMPTY_JOBS))
            }
            JobOutcome::Failed(final_state) => (final_state, Some(*row_count > 0)),
            JobOutcome::Stopped(final_state) => (final_state, Some(false)),
            JobOutcome::MemoryRejected(final_state) => {
                self.reduce_memory_request(tracked_job.spec.memory_request);
                let message =
                    format!("{final_state}. Resubmitting with a reduced or omitted memory request");
                (FinalState::Other(message), Some(true))
            }
        };
        let energy_j = self
            .scheduler
            .query_energy_joules(id, self.poll_backoff.max_interval / 2);
        job.update_submission_record(|record| {
            record.final_state = Some(final_state.clone());
            record.energy_j = energy_j;
        })?;
        match should_retry {
            None => {}
            Some(false) => self.errors.push(format!("job {id} {final_state}")),
            Some(true) => self.log_message(format!("Job {id} {final_state}")),
        }
        // A job from an earlier submitter may have had a different budget or different tasks.
        if should_retry == Some(true) || should_retry.is_none() && !tracked_job.was_seen_active {
            let requested_tasks: HashSet<_> = self.batch.tasks.iter().collect();
            let tasks = tracked_job.spec.tasks.into_iter();
            return Ok(Some(
                tasks
                    .filter(|task| requested_tasks.contains(task))
                    .collect(),
            ));
        }
        Ok(None)
    }

    fn collect_rows(&mut self, job: &Job) -> Result<usize> {
        self.row_collector.collect_rows(job, &mut |row: Row| {
            self.measured_tasks.insert(row.task.clone());
            (self.sink)(row)
        })
    }

    fn log_message(&self, message: String) {
        (self.batch.log_message)(message);
    }
}
