//! Runs a job's tasks: launches ranks, monitors their progress, and relaunches the remaining tasks
//! after a hang or crash.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use itertools::Itertools;

use super::ExportFunction;
use super::bounds::{self, LatencyBounds};
use super::job::{Job, JobExit, JobUsage};
use super::job_spec::JobSpec;
use crate::collectives::layout::LayoutSize;
use crate::collectives::topology::Topology;
use crate::harness::backend;
use crate::harness::launch::failure::{FailureTracker, LaunchFailure};
use crate::harness::launch::process::{
    ChildProcess, Interrupted, SignalGuard, sleep_interruptibly, summarize_log,
};
use crate::harness::launch::{Launcher, RankLauncher};
use crate::harness::measure::{Launch, WorkerProgress, WorkerStage, needs_thread_multiple};
use crate::model::results::{self, Row, Task};
use crate::runtime::library::TuningEnvironment;
use crate::runtime::system::SystemDescription;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const USAGE_WRITE_INTERVAL: Duration = Duration::from_secs(5);
const STARTUP_TIMEOUT: Duration = Duration::from_secs(120);
/// If the ranks have not started after this delay, their hosts are probed.
const HOST_PROBE_DELAY: Duration = Duration::from_secs(10);
/// MPICH often hangs in `MPI_Finalize`, after all rows have been written.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(2);
/// Time reserved from the budget for terminating the ranks.
const SHUTDOWN_RESERVE: Duration = Duration::from_millis(1200);

enum LaunchOutcome {
    Finished,
    BudgetExhausted,
    TaskFailed(LaunchFailure),
    /// A failure that is not attributable to a task.
    Failed(String),
}

pub struct JobRunner<'a> {
    job: &'a Job,
    spec: &'a JobSpec,
    launcher: &'a Launcher,
    /// Called periodically while ranks run.
    on_poll: &'a mut dyn FnMut() -> Result<()>,
    start_time: Instant,
    last_usage_write: Instant,
    launch_count: u32,
    topology: Option<Topology>,
    /// Where launches write their files. Only rows directly in the job directory are campaign
    /// results.
    output_directory: PathBuf,
}

impl<'a> JobRunner<'a> {
    /// Runs the job, and records its cost and exit state in `usage.json`.
    pub fn run(
        job: &Job,
        spec: &JobSpec,
        run_export: Option<ExportFunction>,
        on_poll: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let _signal_guard = SignalGuard::install();
        let start_time = Instant::now();
        job.write_usage(&JobUsage::default())?;
        let outcome = Launcher::find(spec.environment.launcher.as_deref()).and_then(|launcher| {
            let launcher = launcher.with_shared_directory(&job.directory);
            let mut runner = JobRunner {
                job,
                spec,
                launcher: &launcher,
                on_poll,
                start_time,
                last_usage_write: start_time,
                launch_count: 0,
                topology: spec.environment.read_topology()?,
                output_directory: job.directory.clone(),
            };
            runner.measure_all_tasks()?;
            run_export.map_or(Ok(()), |run_export| runner.run_export_task(run_export))
        });
        let exit = match &outcome {
            Ok(()) => JobExit::Finished,
            Err(error) if error.is::<Interrupted>() => JobExit::Interrupted,
            Err(error) => JobExit::Failed(format!("{error:#}")),
        };
        outcome.and(job.write_usage(&JobUsage {
            node_seconds: start_time.elapsed().as_secs_f64() * f64::from(spec.node_count),
            exit: Some(exit),
        }))
    }

    /// Runs one launch per layout, environment and MPI thread level.
    fn measure_all_tasks(&mut self) -> Result<()> {
        // `MPI_THREAD_MULTIPLE` slows the library, so cells that do not need it are launched
        // separately.
        let threaded_tasks = self
            .spec
            .tasks
            .iter()
            .filter(|task| needs_thread_multiple(task));
        let threaded_cells: HashSet<_> = threaded_tasks.map(|task| &task.cell).collect();
        let get_launch_key = |task: &Task| {
            (
                task.cell.layout,
                backend::build_task_environment(task),
                threaded_cells.contains(&task.cell),
            )
        };
        let groups = self
            .spec
            .tasks
            .iter()
            .cloned()
            .into_group_map_by(get_launch_key);
        for ((layout, environment, _), tasks) in groups.into_iter().sorted_by(|a, b| a.0.cmp(&b.0))
        {
            self.measure_on_layout(layout, &environment, tasks)?;
        }
        Ok(())
    }

    fn run_export_task(&mut self, run_export: ExportFunction) -> Result<()> {
        let Some(export_task) = self
            .spec
            .export_task
            .as_ref()
            .filter(|_| !self.is_budget_exhausted())
        else {
            return Ok(());
        };
        self.output_directory.push("export");
        run_export(export_task, self)
    }

    /// Returns the paths of the results files.
    fn measure_on_layout(
        &mut self,
        layout: LayoutSize,
        environment: &TuningEnvironment,
        mut tasks: Vec<Task>,
    ) -> Result<Vec<PathBuf>> {
        let mut results_paths = Vec::new();
        let mut failure_tracker = FailureTracker::default();
        while !tasks.is_empty() && !self.is_budget_exhausted() {
            let (launch, outcome) = self.launch_ranks(layout, environment, tasks)?;
            results_paths.push(launch.results_path.clone());
            let failure = match outcome {
                LaunchOutcome::Finished | LaunchOutcome::BudgetExhausted => break,
                LaunchOutcome::Failed(cause) => return Err(self.make_launch_error(&launch, &cause)),
                LaunchOutcome::TaskFailed(failure) => failure,
            };
            if let Some(cause) = self.find_host_failure(layout)? {
                return Err(self.make_launch_error(&launch, &cause));
            }
            self.check_health(layout, environment)?;
            tasks = failure_tracker.record_failure(&launch, failure)?;
        }
        Ok(results_paths)
    }

    /// Launches with no tasks, so that a node failure, a full disk or the end of the job is not
    /// attributed to a task.
    fn check_health(&mut self, layout: LayoutSize, environment: &TuningEnvironment) -> Result<()> {
        match self.launch_ranks(layout, environment, Vec::new())? {
            (launch, LaunchOutcome::Failed(cause)) => Err(self.make_launch_error(&launch, &cause)),
            _ => Ok(()),
        }
    }

    /// Returns an error message if any host of `layout` is unreachable.
    fn find_host_failure(&self, layout: LayoutSize) -> Result<Option<String>> {
        match self.launcher.check_hosts(layout) {
            Err(error) if error.is::<Interrupted>() => Err(error),
            outcome => Ok(outcome.err().map(|error| format!("{error:#}"))),
        }
    }

    fn launch_ranks(
        &mut self,
        layout: LayoutSize,
        environment: &TuningEnvironment,
        tasks: Vec<Task>,
    ) -> Result<(Launch, LaunchOutcome)> {
        self.launch_count += 1;
        let results_path = self
            .output_directory
            .join(format!("{:03}.csv", self.launch_count));
        let mut launch = Launch::new(layout, &self.job.name(), results_path, tasks);
        launch.settings = self.spec.settings.clone();
        launch.settings.energy &= !launch.tasks.is_empty();
        launch.table_path = self.spec.table_path.clone();
        launch.required_system = self.spec.required_system.clone();
        let launcher_line = self.spec.environment.launcher.as_deref();
        let arguments = launcher_line.and_then(shlex::split).unwrap_or_default();
        launch.system = SystemDescription::detect_settings(&arguments)
            .with_machine()
            .to_string();
        self.add_topology(&mut launch)?;
        let path = launch.results_path.with_extension("launch.json");
        launch.write(&path)?;

        let log_path = launch.log_path();
        let log = File::create(&log_path)
            .with_context(|| format!("cannot write {}", log_path.display()))?;
        let mut command = self.launcher.build_command(layout, environment)?;
        let ranks = ChildProcess::spawn(command.arg("worker").arg(&path), &log, &log)?;
        let outcome = self.monitor_launch(&launch, ranks)?;
        if !matches!(outcome, LaunchOutcome::Finished) {
            // A scheduler signals the ranks slightly before this process; wait for that signal.
            sleep_interruptibly(4 * POLL_INTERVAL)?;
        }
        Ok((launch, outcome))
    }

    fn add_topology(&self, launch: &mut Launch) -> Result<()> {
        let Some(topology) = self
            .topology
            .as_ref()
            .filter(|_| launch.layout.node_count > 1)
        else {
            return Ok(());
        };
        let hosts = self
            .launcher
            .allocation()
            .assign_ranks_to_hosts(launch.layout)?;
        let network = topology.restrict_to_hosts(&hosts.iter().map(|host| host.0).collect_vec())?;
        launch.forest = bounds::synthesize_forest(launch, &network, &self.job.results_directory)?;
        LatencyBounds::write(launch, &network)
    }

    fn monitor_launch(
        &mut self,
        launch: &Launch,
        mut ranks: ChildProcess,
    ) -> Result<LaunchOutcome> {
        // If the ranks reported no error, the launcher's log may contain the cause.
        let fail_with_log = |message: &str| {
            let cause = format!("{message}\n{}", summarize_log(&launch.read_log()));
            LaunchOutcome::Failed(cause.trim_end().into())
        };
        let (mut last_progress, mut last_progress_time) = (None, Instant::now());
        let (mut were_hosts_probed, mut host_failure) = (false, None::<String>);
        loop {
            sleep_interruptibly(POLL_INTERVAL)?;
            let exit = ranks.try_wait()?;
            if let Some(progress) = WorkerProgress::read(&launch.progress_path())
                && last_progress.as_ref() != Some(&progress)
            {
                (last_progress, last_progress_time) = (Some(progress), Instant::now());
            }
            let hang_timeout = self.spec.hang_timeout;
            let is_overdue = |progress: &WorkerProgress| {
                progress.is_overdue(last_progress_time.elapsed(), hang_timeout)
            };
            match (last_progress.as_ref().map(|progress| &progress.stage), exit) {
                (Some(WorkerStage::Finished), _) => {
                    ranks.wait_timeout(FINALIZE_TIMEOUT)?;
                    return Ok(LaunchOutcome::Finished);
                }
                (Some(WorkerStage::Rejected(cause)), _) => {
                    return Ok(LaunchOutcome::Failed(cause.clone()));
                }
                (
                    Some(
                        stage @ &(WorkerStage::Measuring(index)
                        | WorkerStage::MeasuringBaseline(index)),
                    ),
                    _,
                ) if index < launch.tasks.len() => {
                    let failure = LaunchFailure {
                        task_index: index,
                        was_measuring_baseline: matches!(stage, WorkerStage::MeasuringBaseline(_)),
                        is_hang: exit.is_none(),
                    };
                    if exit.is_some() || last_progress.as_ref().is_some_and(is_overdue) {
                        return Ok(LaunchOutcome::TaskFailed(failure));
                    }
                }
                (_, Some(exit)) => {
                    return Ok(fail_with_log(&format!("the launcher ended with {exit}")));
                }
                (None, _) if self.launcher.has_failed_daemon() => {
                    return Ok(fail_with_log("a launcher daemon failed on another host"));
                }
                // Report a probe failure only in the next iteration, because the ranks may start
                // during the probe.
                (None, _)
                    if !were_hosts_probed && last_progress_time.elapsed() > HOST_PROBE_DELAY =>
                {
                    (were_hosts_probed, host_failure) =
                        (true, self.find_host_failure(launch.layout)?);
                }
                (None, _) if host_failure.is_some() => {
                    return Ok(fail_with_log(&host_failure.unwrap_or_default()));
                }
                _ if last_progress_time.elapsed() > STARTUP_TIMEOUT.max(hang_timeout) => {
                    return Ok(fail_with_log("the ranks never started"));
                }
                _ => {}
            }
            if self.is_budget_exhausted() {
                return Ok(LaunchOutcome::BudgetExhausted);
            }
            self.report_progress()?;
        }
    }

    fn report_progress(&mut self) -> Result<()> {
        if self.last_usage_write.elapsed() > USAGE_WRITE_INTERVAL {
            self.last_usage_write = Instant::now();
            self.job.write_usage(&JobUsage {
                node_seconds: self.project_node_seconds(Duration::ZERO),
                exit: None,
            })?;
        }
        (self.on_poll)()
    }

    fn project_node_seconds(&self, extra_time: Duration) -> f64 {
        (self.start_time.elapsed() + extra_time).as_secs_f64() * f64::from(self.spec.node_count)
    }

    fn is_budget_exhausted(&self) -> bool {
        (self.spec.budget_node_seconds)
            .is_some_and(|budget| self.project_node_seconds(SHUTDOWN_RESERVE) > budget)
    }

    fn make_launch_error(&self, launch: &Launch, cause: &str) -> anyhow::Error {
        let (launcher, layout, log) = (self.launcher, launch.layout, launch.log_path());
        anyhow!(
            "`{launcher}` could not measure on {layout}: {cause}\n(log: {})",
            log.display()
        )
    }
}

impl RankLauncher for JobRunner<'_> {
    fn run(
        &mut self,
        layout: LayoutSize,
        environment: &TuningEnvironment,
        arguments: &[&OsStr],
    ) -> Result<()> {
        self.report_progress()?;
        ensure!(!self.is_budget_exhausted(), "the budget is exhausted");
        let timeout = STARTUP_TIMEOUT + 5 * self.spec.hang_timeout;
        self.launcher
            .run(layout, environment, arguments, timeout)
            .map(drop)
    }

    fn measure(&mut self, tasks: &[Task], environment: &TuningEnvironment) -> Result<Vec<Row>> {
        let tasks_by_layout = tasks
            .iter()
            .cloned()
            .into_group_map_by(|task| task.cell.layout);
        let mut rows = Vec::new();
        for (layout, tasks) in tasks_by_layout {
            let results_paths = self.measure_on_layout(layout, environment, tasks)?;
            for path in results_paths.iter().filter(|path| path.exists()) {
                rows.extend(results::read_complete_rows(path)?);
            }
        }
        Ok(rows)
    }
}
