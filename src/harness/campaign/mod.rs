//! Runs a campaign: one suite measured on one site, with its results in one directory. A campaign
//! can be interrupted and resumed without losing or repeating a measurement.

mod manifest;
mod plan;
mod status;
mod status_counts;
mod store;
mod workload_summary;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub use manifest::CampaignManifest;
pub use status::{CampaignStatus, cancel_jobs};
pub use status_counts::StatusCounts;
pub use store::{CONFIRMATION_DIRECTORY, RESULTS_FILE, ResultStore, list_sample_directories};
pub use workload_summary::{COMPUTE_FILE, WorkloadSummary};

use crate::collectives::table::Source;
use crate::harness::measure::ENERGY_WINDOW;
use crate::harness::site::{
    ExportFunction, ExportTask, Site, SiteCapabilities, SiteHandle, TaskBatch,
};
use crate::harness::suite::Suite;
use crate::model::results::{Row, Task};
use crate::runtime::system::ensure_single_system;
use crate::util::outputs::OutputKind;
use crate::util::units::format_cost;

/// The fraction of the budget that is reserved for confirmation on a measured site.
const CONFIRMATION_BUDGET_FRACTION: f64 = 0.25;

/// `status`, or a process that has just been killed, may hold the lock briefly.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub const TABLE_FILE: &str = "table.json";

/// A new campaign must not overwrite these files.
const CAMPAIGN_FILES: [&str; 5] = [
    RESULTS_FILE,
    COMPUTE_FILE,
    "confirmation.csv",
    "outcome.json",
    "export/summary.txt",
];

#[derive(Clone, Copy, Debug, Default)]
pub struct CampaignOptions {
    /// A table will be fitted and confirmed, so every cell must measure `default`.
    pub is_tuning: bool,
    /// Allow a suite with other cells or algorithms than the campaign has.
    pub extend: bool,
    /// Allow results from different systems.
    pub across_systems: bool,
    /// Return the error [`Detached`](crate::harness::site::Detached) once the jobs are submitted.
    pub detach: bool,
}

pub struct Campaign {
    directory: PathBuf,
    manifest: CampaignManifest,
    runner: BatchRunner,
    plan: Vec<Task>,
    store: ResultStore,
    budget_node_seconds: Option<f64>,
    _lock: File,
}

/// Measures batches of tasks on a site.
struct BatchRunner {
    suite: Suite,
    site: Box<dyn Site>,
    start_progress: ProgressFactory,
    options: CampaignOptions,
}

/// Optional settings for one batch.
#[derive(Clone, Copy, Default)]
pub struct BatchOptions<'a> {
    pub budget_node_seconds: Option<f64>,
    pub table_path: Option<&'a Path>,
    pub export_task: Option<&'a ExportTask>,
    pub run_export: Option<ExportFunction>,
    /// Added to the suite's seed, for a sample that is independent of an earlier one.
    pub seed_offset: u64,
}

/// Displays the progress of one batch until it is dropped.
pub trait BatchProgress {
    fn count_row(&self);
    fn log_message(&self, message: String);
}

pub type ProgressFactory =
    fn(title: &'static str, row_count: u64) -> Result<Box<dyn BatchProgress>>;

impl Campaign {
    /// Starts a campaign in `directory`, or resumes the existing one.
    pub fn open(
        directory: &Path,
        suite: Suite,
        site: SiteHandle,
        options: CampaignOptions,
        start_progress: ProgressFactory,
    ) -> Result<Self> {
        ensure!(
            site.site.uses_scheduler() || !options.detach,
            "--detach needs a scheduler, and the site `{}` has none",
            site.name
        );
        if !options.across_systems {
            (site.site.check_single_system())
                .with_context(|| format!("cannot use {}", site.name))?;
        }
        let plan = plan::plan_tasks(&suite, &*site.site, options.is_tuning)?;
        let directory = std::path::absolute(directory)?;
        let _lock = try_lock_directory(&directory, LOCK_TIMEOUT)?.with_context(|| {
            format!(
                "another colltune process has locked {}",
                directory.display()
            )
        })?;
        let manifest = reconcile_manifest(
            &directory,
            CampaignManifest::new(&suite, &site, &plan)?,
            options,
        )?;
        let site = site.site;
        // Only a scheduler site can adopt queued jobs.
        ensure!(
            site.uses_scheduler() || !status::has_active_jobs(&directory)?,
            "{} has queued jobs that would measure the same tasks; wait for them, or use \
             `colltune cancel`",
            directory.display()
        );
        manifest.write(&directory)?;
        let mut campaign = Self {
            store: ResultStore::open(&directory)?,
            directory,
            manifest,
            runner: BatchRunner {
                suite,
                site,
                start_progress,
                options,
            },
            plan,
            budget_node_seconds: None,
            _lock,
        };
        if !options.is_tuning {
            let is_missing = |task: &&Task| campaign.store.find_row(task).is_none();
            campaign.set_remaining_row_count(campaign.plan.iter().filter(is_missing).count())?;
        }
        Ok(campaign)
    }

    /// Records for `status` that the command is complete after `row_count` more rows.
    pub fn set_remaining_row_count(&mut self, row_count: usize) -> Result<()> {
        self.manifest.final_row_count = Some(self.rows().len() + row_count);
        self.manifest.write(&self.directory)
    }

    /// Describes the jobs and cost of the missing tasks, without writing or submitting anything.
    pub fn format_dry_run(
        directory: &Path,
        suite: &Suite,
        site: &SiteHandle,
        options: CampaignOptions,
    ) -> Result<String> {
        let plan = plan::plan_tasks(suite, &*site.site, options.is_tuning)?;
        let directory = std::path::absolute(directory)?;
        reconcile_manifest(
            &directory,
            CampaignManifest::new(suite, site, &plan)?,
            options,
        )?;
        let store = ResultStore::read(&directory)?;
        let tasks = store.list_missing_tasks(&plan);
        let jobs = site
            .site
            .format_dry_run(TaskBatch::new(&tasks, suite, &directory))?;
        let (missing_count, planned_count) = (tasks.len(), plan.len());
        let mut text =
            format!("# Remaining: {missing_count} of {planned_count} measurements\n{jobs}");
        if suite.settings.energy && site.site.source() == Source::Measured {
            let node_counts = tasks
                .iter()
                .map(|task| f64::from(task.cell.layout.node_count));
            let cost = format_cost(node_counts.sum::<f64>() * ENERGY_WINDOW.as_secs_f64());
            text += &format!(
                "# Energy counters, if the nodes have any, add {cost}; `energy = false` avoids that cost\n"
            );
        }
        if let Some(hours) = site
            .site
            .get_default_budget_node_hours()
            .filter(|_| options.is_tuning)
        {
            text += &format!("# Without --budget, tune uses at most {hours} node-hours\n");
        }
        Ok(text)
    }

    /// Measures the `tasks` that have no row yet, and returns the rows of all `tasks` except those
    /// that exceeded the budget.
    pub fn measure(&mut self, tasks: &[Task]) -> Result<Vec<Row>> {
        let system = self.find_required_system()?;
        let batch_options = BatchOptions {
            budget_node_seconds: self.get_remaining_budget(),
            ..BatchOptions::default()
        };
        self.runner.measure_batch(
            "Measuring",
            &mut self.store,
            tasks,
            system.as_deref(),
            batch_options,
        )?;
        Ok(tasks
            .iter()
            .filter_map(|task| self.store.find_row(task))
            .cloned()
            .collect())
    }

    /// Measures the `tasks` that `store` lacks, separately from the campaign's own rows.
    pub fn measure_into_store(
        &mut self,
        title: &'static str,
        store: &mut ResultStore,
        tasks: &[Task],
        batch_options: BatchOptions,
    ) -> Result<()> {
        let system = self.find_required_system()?;
        (self.runner).measure_batch(title, store, tasks, system.as_deref(), batch_options)
    }

    /// The `system` of the existing rows, which new rows must match. `None` if no row records one,
    /// or mixed systems are allowed. Returns an error if the rows differ, as can happen when
    /// concurrent jobs run on different systems.
    pub fn find_required_system(&self) -> Result<Option<String>> {
        if self.allows_mixed_systems() {
            return Ok(None);
        }
        let systems = self.rows().iter().map(|row| row.system.as_str());
        let system = ensure_single_system(systems.filter(|system| !system.is_empty()));
        let system = system.with_context(|| self.store.results_path().display().to_string())?;
        Ok(system.map(String::from))
    }

    pub fn allows_mixed_systems(&self) -> bool {
        self.runner.options.across_systems
    }

    /// Every task of the suite.
    pub fn plan(&self) -> &[Task] {
        &self.plan
    }

    pub fn rows(&self) -> &[Row] {
        self.store.rows()
    }

    pub fn budget_node_seconds(&self) -> Option<f64> {
        self.budget_node_seconds
    }

    /// Limits the campaign's total cost, including earlier runs.
    pub fn set_budget(&mut self, node_seconds: f64) {
        self.budget_node_seconds = Some(node_seconds);
    }

    /// The node-seconds that [`measure`](Self::measure) may still use; `None` without a budget.
    pub fn get_remaining_budget(&self) -> Option<f64> {
        Some(
            (self.budget_node_seconds? * (1.0 - self.get_reserved_fraction())
                - self.get_used_node_seconds())
            .max(0.0),
        )
    }

    /// The fraction of the budget that is reserved for confirmation.
    pub fn get_reserved_fraction(&self) -> f64 {
        match self.source() {
            Source::Measured if self.runner.options.is_tuning => CONFIRMATION_BUDGET_FRACTION,
            _ => 0.0,
        }
    }

    pub fn get_used_node_seconds(&self) -> f64 {
        (self.runner.site).get_used_node_seconds(self.rows(), self.suite(), &self.directory)
    }

    pub fn estimate_node_seconds(&self, task: &Task) -> f64 {
        self.runner.site.estimate_node_seconds(task, self.suite())
    }

    pub fn estimate_sweep_cost(&self) -> f64 {
        self.runner
            .site
            .estimate_sweep_cost(&self.plan, self.suite())
    }

    /// The budget of a `tune` without `--budget`.
    pub fn get_default_budget_node_hours(&self) -> Option<f64> {
        self.runner.site.get_default_budget_node_hours()
    }

    /// Whether each call of [`measure`](Self::measure) waits in a scheduler's queue.
    pub fn uses_scheduler(&self) -> bool {
        self.runner.site.uses_scheduler()
    }

    /// Whether the site can measure tasks outside the plan, which a replay site cannot.
    pub fn supports_any_task(&self) -> Result<bool> {
        Ok(matches!(
            self.runner.site.query_capabilities()?,
            SiteCapabilities::AnyTask { .. }
        ))
    }

    pub fn source(&self) -> Source {
        self.runner.site.source()
    }

    pub fn suite(&self) -> &Suite {
        &self.runner.suite
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }
}

impl BatchRunner {
    fn measure_batch(
        &mut self,
        title: &'static str,
        store: &mut ResultStore,
        tasks: &[Task],
        required_system: Option<&str>,
        batch_options: BatchOptions,
    ) -> Result<()> {
        let (missing_tasks, results_directory) = (
            store.list_missing_tasks(tasks),
            store.directory().to_owned(),
        );
        let export_task = batch_options
            .export_task
            .filter(|export_task| !export_task.is_done());
        // A scheduler site runs even when idle, to wait for jobs from an earlier run.
        let is_idle = missing_tasks.is_empty() && export_task.is_none()
            || batch_options
                .budget_node_seconds
                .is_some_and(|budget| budget <= 0.0);
        if is_idle && !self.site.uses_scheduler() {
            return Ok(());
        }
        let progress = (self.start_progress)(title, missing_tasks.len() as u64)?;
        let mut suite = self.suite.clone();
        suite.seed = suite.seed.wrapping_add(batch_options.seed_offset);
        suite.settings.seed = suite.settings.seed.wrapping_add(batch_options.seed_offset);
        let batch = TaskBatch {
            required_system,
            budget_node_seconds: batch_options.budget_node_seconds,
            table_path: batch_options.table_path,
            export_task,
            run_export: batch_options.run_export,
            detach: self.options.detach,
            log_message: &|message| progress.log_message(message),
            ..TaskBatch::new(&missing_tasks, &suite, &results_directory)
        };
        self.site.measure_batch(batch, &mut |row| {
            let systems = required_system.into_iter().chain([row.system.as_str()]);
            ensure_single_system(systems.filter(|system| !system.is_empty()))?;
            progress.count_row();
            store.add_row(row)
        })
    }
}

/// Locks `directory`, or returns `None` if another process still holds the lock after `timeout`.
/// The kernel releases the lock when the process exits.
fn try_lock_directory(directory: &Path, timeout: Duration) -> Result<Option<File>> {
    let name = directory.display();
    let open_lock_file = |()| {
        File::options()
            .create(true)
            .append(true)
            .open(directory.join(".lock"))
    };
    let file = fs::create_dir_all(directory).and_then(open_lock_file);
    let file = file.with_context(|| format!("cannot write in {name}"))?;
    let start = Instant::now();
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && start.elapsed() < timeout {
        thread::sleep(timeout / 20);
    }
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {name}"))
        }
    }
}

/// Checks `next` against the manifest in `directory`, if any, and returns the manifest to store.
fn reconcile_manifest(
    directory: &Path,
    next: CampaignManifest,
    options: CampaignOptions,
) -> Result<CampaignManifest> {
    let name = directory.display();
    let Some(previous) = CampaignManifest::find(directory)? else {
        for file_name in CAMPAIGN_FILES {
            (OutputKind::NEW_FILE.check(&directory.join(file_name)))
                .with_context(|| format!("cannot start a campaign in {name}"))?;
        }
        return Ok(next);
    };
    if let Err(cause) = previous.check_compatible(&next, options) {
        // A campaign without rows or active jobs may be redefined.
        if status::has_active_jobs(directory)? || !ResultStore::read(directory)?.rows().is_empty() {
            return Err(cause.context(format!("cannot resume {name}")));
        }
    }
    Ok(previous.merge_with_next(next))
}
