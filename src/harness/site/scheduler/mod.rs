//! Implements the site that submits batch jobs to Slurm, PBS or Torque.

mod directives;
mod dispatch;
mod interface;
mod limits;
mod memory;
mod packing;
mod pbs;
mod script;
mod slurm;
mod submission_loop;
mod tracked_job;

use std::fmt::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use directives::Directives;
use interface::format_walltime;
pub use interface::{JobState, parse_walltime};
use itertools::Itertools;
use limits::QueueLimits;
pub use limits::SchedulerLimits;
use packing::TaskGroup;
use script::ScriptParameters;
use submission_loop::SubmissionLoop;

use super::job::{self, FinalState, Job};
use super::job_spec::{JobSpec, MemoryRequest};
use super::profile::SiteProfile;
use super::{ExportTask, RowSink, Site, SiteCapabilities, TaskBatch};
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Source;
use crate::harness::launch::{NodeResources, SchedulerKind};
use crate::harness::measure::estimate_memory_per_rank;
use crate::harness::suite::Suite;
use crate::model::results::{Row, Task};
use crate::util::units::format_cost;

/// The budget of `tune` without `--budget` or the profile's `node_hours`.
const DEFAULT_BUDGET_NODE_HOURS: f64 = 10.0;
/// Used if the suite has no `nodes`. 7 is included because libraries select different algorithms
/// for non-powers of two.
const DEFAULT_NODE_COUNTS: [u32; 5] = [1, 2, 4, 7, 8];

/// Returned as an error to end the command, successfully, once `--detach` has queued all jobs.
#[derive(Debug)]
pub struct Detached;

impl fmt::Display for Detached {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the jobs are in the queue")
    }
}

impl std::error::Error for Detached {}

pub struct SchedulerSite {
    scheduler_kind: SchedulerKind,
    profile: SiteProfile,
    limits: SchedulerLimits,
}

/// A job that has not been submitted yet.
struct JobRequest {
    spec: JobSpec,
    estimated_node_seconds: f64,
    ranks_per_node: u32,
    /// The per-node request for [`MemoryRequest::Estimate`].
    memory_bytes: Option<u64>,
}

impl SchedulerSite {
    pub fn new(scheduler_kind: SchedulerKind, profile: SiteProfile) -> Result<Self> {
        let options = Directives::parse(profile.options.iter().map(|line| line.0.as_str()));
        let mut limits =
            (scheduler_kind.get_scheduler()).query_limits(profile.queue.as_deref(), &options)?;
        limits.apply_profile(&profile);
        Ok(Self {
            scheduler_kind,
            profile,
            limits,
        })
    }

    /// Packs a batch into jobs, and divides its budget in proportion to their estimated costs.
    fn build_job_requests(&self, batch: &TaskBatch) -> Vec<JobRequest> {
        let mut groups = packing::pack_tasks(batch.tasks, &batch.suite.settings, &self.limits);
        let mut export_task = batch
            .export_task
            .map(ExportTask::restrict_to_one_allocation);
        if let Some(export_task) = &mut export_task {
            packing::add_export_task(&mut groups, export_task, &self.limits);
        }
        let exceeded_walltime = find_longest_exceeded_walltime(batch.results_directory);
        let total_node_seconds: f64 = groups.iter().map(TaskGroup::estimate_node_seconds).sum();
        let build_request = |(index, group): (usize, &TaskGroup)| {
            let budget_node_seconds = (batch.budget_node_seconds)
                .map(|budget| budget * group.estimate_node_seconds() / total_node_seconds);
            let (tasks, export_task) = (&group.tasks, export_task.as_ref().filter(|_| index == 0));
            let mut spec = JobSpec::new(
                &TaskBatch {
                    tasks,
                    budget_node_seconds,
                    export_task,
                    ..*batch
                },
                &self.profile.get_execution_environment(),
            );
            (spec.scheduler_kind, spec.node_count) =
                (Some(self.scheduler_kind), group.size.node_count);
            spec.walltime = group.compute_walltime(2 * exceeded_walltime, budget_node_seconds);
            self.fit_request_to_queue(spec, group)
        };
        groups.iter().enumerate().map(build_request).collect()
    }

    /// Clamps the walltime and memory to the destination queue that fits the job best.
    fn fit_request_to_queue(&self, mut spec: JobSpec, group: &TaskGroup) -> JobRequest {
        let size = group.size;
        let buffer_bytes = (spec.iter_cells())
            .map(|cell| {
                estimate_memory_per_rank(cell).saturating_mul(cell.layout.ranks_per_node.into())
            })
            .max()
            .unwrap_or(0);
        let get_mismatch = |queue: &&QueueLimits| {
            let walltime = queue.clamp_walltime(spec.walltime);
            (
                queue.get_max_memory_per_node(size) < buffer_bytes,
                spec.walltime.saturating_sub(walltime),
                walltime,
            )
        };
        let queues = self.limits.fit_size(size).map_or(Vec::new(), |fit| fit.1);
        let queue = queues.into_iter().min_by_key(get_mismatch);
        let queue = queue.unwrap_or(&self.limits.destinations[0]);
        spec.walltime = queue.clamp_walltime(spec.walltime);
        JobRequest {
            spec,
            estimated_node_seconds: group.estimate_node_seconds(),
            ranks_per_node: size.cpus_per_node,
            memory_bytes: memory::estimate_bytes(buffer_bytes, size, queue, &self.limits),
        }
    }

    fn render_script(
        &self,
        request: &JobRequest,
        job_directory: &Path,
        memory: Option<MemoryRequest>,
    ) -> Result<String> {
        let parameters = ScriptParameters {
            job_directory,
            node_count: request.spec.node_count,
            ranks_per_node: request.ranks_per_node,
            walltime: request.spec.walltime,
            memory_mib: memory.and_then(|memory| match memory {
                MemoryRequest::WholeNode => Some(0),
                MemoryRequest::Estimate => Some(request.memory_bytes? >> 20),
            }),
        };
        script::render(self.scheduler_kind, &self.profile, &parameters)
    }

    /// Returns an error if neither the suite nor the scheduler determines the ranks per node.
    fn check_cores_known(&self, suite: &Suite) -> Result<()> {
        let uses_default = suite.has_layout_grid() && suite.ranks_per_node.is_empty();
        ensure!(
            self.limits.node.core_count.is_some() || !uses_default,
            "{} does not report how many cores a node has; set `cores_per_node` in the site file, \
             or `ranks_per_node` in the suite",
            self.scheduler_kind
        );
        Ok(())
    }
}

/// Returns the longest walltime that a previous job exceeded, which indicates that the estimates
/// are too low.
fn find_longest_exceeded_walltime(results_directory: &Path) -> Duration {
    let all_jobs = Job::list_in_directory(results_directory)
        .unwrap_or_default()
        .into_iter();
    let timed_out_jobs = all_jobs.filter(|job| {
        job.read_submission_record()
            .is_ok_and(|record| record.final_state == Some(FinalState::Timeout))
    });
    let walltimes = timed_out_jobs.filter_map(|job| Some(job.read_spec().ok()?.walltime));
    walltimes.max().unwrap_or_default()
}

impl Site for SchedulerSite {
    fn source(&self) -> Source {
        Source::Measured
    }

    fn query_capabilities(&self) -> Result<SiteCapabilities> {
        let nodes = DEFAULT_NODE_COUNTS.map(|nodes| self.limits.clamp_nodes(nodes));
        Ok(SiteCapabilities::AnyTask {
            node_counts: nodes.into_iter().dedup().collect(),
            ranks_per_node: self.limits.get_default_ranks_per_node().unwrap_or(1),
        })
    }

    fn measure_batch(&mut self, batch: TaskBatch, sink: RowSink) -> Result<()> {
        self.check_cores_known(batch.suite)?;
        SubmissionLoop::resume(self, batch, sink)?.run()
    }

    fn get_used_node_seconds(&self, _: &[Row], _: &Suite, results_directory: &Path) -> f64 {
        job::sum_used_node_seconds(results_directory)
    }

    fn uses_scheduler(&self) -> bool {
        true
    }

    fn get_default_budget_node_hours(&self) -> Option<f64> {
        Some(self.profile.node_hours.unwrap_or(DEFAULT_BUDGET_NODE_HOURS))
    }

    fn check_task(&self, Task { cell, .. }: &Task) -> Result<()> {
        let (size, queues) = self.limits.fit_size(cell.layout.into())?;
        let queue_memory = (queues
            .iter()
            .map(|queue| queue.get_max_memory_per_node(size)))
        .max();
        let node = NodeResources {
            memory_bytes: self
                .limits
                .node
                .memory_bytes
                .into_iter()
                .chain(queue_memory)
                .min(),
            ..self.limits.node
        };
        node.check_cell(cell)
    }

    fn supports_forest(&self, layout: LayoutSize) -> bool {
        self.profile
            .get_execution_environment()
            .supports_forest(layout)
    }

    fn format_dry_run(&self, batch: TaskBatch) -> Result<String> {
        let requests = self.build_job_requests(&batch);
        let mut text = String::new();
        if let Err(error) = self.check_cores_known(batch.suite) {
            writeln!(
                text,
                "# These jobs assume one core, and would not be submitted: {error}"
            )?;
        }
        let memory = MemoryRequest::choose_initial(self.scheduler_kind, &self.profile);
        let (mut expected, mut requested) = (0.0, 0.0);
        for (number, request) in (1..).zip(&requests) {
            let JobSpec {
                node_count, tasks, ..
            } = &request.spec;
            let (task_count, walltime) = (tasks.len(), format_walltime(request.spec.walltime));
            let script = self.render_script(
                request,
                &Job::new(batch.results_directory, format!("ct{number:03}")).directory,
                memory,
            )?;
            writeln!(
                text,
                "# Job {number}: {task_count} measurements on {node_count} nodes, walltime {walltime}"
            )?;
            writeln!(text, "{script}")?;
            expected += request.estimated_node_seconds;
            requested += request.spec.walltime.as_secs_f64() * f64::from(*node_count);
        }
        let job_count = requests.len();
        let [expected, requested] = [expected, requested].map(format_cost);
        writeln!(
            text,
            "# Jobs: {job_count}, expected to use {expected} of the {requested} requested"
        )?;
        Ok(text)
    }
}
