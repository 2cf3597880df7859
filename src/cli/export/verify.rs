//! `colltune verify --export`: checks that the MPI library applies an export, and optionally
//! measures its speedup.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::collectives::layout::LayoutSize;
use crate::harness::launch::{Launcher, RankLauncher};
use crate::harness::measure::Launch;
use crate::model::results::{self, Row, Task};
use crate::runtime::library::{Library, TuningEnvironment};
use crate::tuning::export::measure_speedup;
use crate::tuning::export::verification::ExportDirectory;

/// The default limit on the rank count outside a scheduler allocation.
const MAX_LOCAL_RANK_COUNT: u32 = 8;
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_TIME_PER_CELL: Duration = Duration::from_millis(30);

#[derive(clap::Args)]
#[group(id = "of_export")]
#[command(next_help_heading = "Exports")]
pub struct VerifyExportArgs {
    /// Instead, verify that the MPI library applies the exported rules in this directory
    #[arg(long, value_name = "DIR", conflicts_with_all = ["collective", "algorithm", "ranks"])]
    pub export: Option<PathBuf>,
    /// Also measure the speedup over the library default, and fail on a regression
    #[arg(long, requires = "export")]
    gain: bool,
    /// The number of nodes [default: the table's maximum, limited to those available]
    #[arg(long, requires = "export", value_parser = clap::value_parser!(u32).range(1..=1 << 16))]
    nodes: Option<u32>,
    /// The number of ranks per node [default: the table's maximum, limited to the available slots]
    #[arg(long, requires = "export", value_parser = clap::value_parser!(u32).range(1..=4096))]
    ranks_per_node: Option<u32>,
}

pub fn run(directory: &Path, args: &VerifyExportArgs) -> Result<()> {
    let export = ExportDirectory::open(directory)?;
    let mut launcher = DirectLauncher {
        launcher: Launcher::find(Launcher::read_command_from_environment().as_deref())?,
        library: Launcher::require_library()?,
    };
    let layout = launcher.select_layout(export.measured_layouts(), args);
    ensure!(
        !args.gain || !launcher.emulates_nodes(layout),
        "--gain needs {} real nodes; run it in an allocation",
        layout.node_count
    );
    let verification = export.verify(layout, &mut launcher)?;
    let mut text = verification.to_string();
    let mut speedup_report = None;
    if args.gain && verification.has_passed() && !verification.is_empty() {
        let export_environment = export.source_environment()?;
        let speedup_report = speedup_report.insert(measure_speedup(
            &export.list_timing_cells(layout),
            &export_environment,
            &mut launcher,
        )?);
        speedup_report.measure_until_decided(&export_environment, &mut launcher)?;
        text += &speedup_report.to_string();
        if let Some(reason) = speedup_report.get_rejection_reason() {
            text += &format!("The export is not recommended: {reason}.\n");
        }
    }
    // The directory may be read-only, which must not suppress the result.
    if let Err(error) = export.record_verdict(&verification, speedup_report.as_ref()) {
        eprintln!("colltune: the result is not recorded in env.sh: {error:#}");
    }
    if let Some(message) = export.get_inactive_message()? {
        text += &format!("Sourcing its env.sh prints:\n  {message}\n");
    }
    let regression_count = speedup_report.map_or(0, |speedup_report| {
        speedup_report.list_regressions().count()
    });
    // A closed pipe must not mask a failed verification.
    let write_result = write!(io::stdout(), "{text}");
    ensure!(
        verification.has_passed(),
        "the library did not apply the rules in {}",
        directory.display()
    );
    ensure!(
        regression_count == 0,
        "the export is slower than the library default, or fails, in {regression_count} cells"
    );
    Ok(write_result?)
}

/// Launches ranks on this machine or in the current allocation, without submitting a job.
struct DirectLauncher {
    launcher: Launcher,
    library: &'static Library,
}

impl DirectLauncher {
    fn is_local(&self) -> bool {
        self.launcher.allocation().scheduler_kind.is_none()
    }

    /// Whether `layout` is emulated with MPICH's cliques, which treat local ranks as several nodes.
    fn emulates_nodes(&self, layout: LayoutSize) -> bool {
        self.is_local() && self.library.is_mpich() && layout.node_count > 1
    }

    /// Selects the largest measured node count and ranks per node that are available, unless `args`
    /// overrides them.
    fn select_layout(
        &self,
        measured_layouts: &[LayoutSize],
        args: &VerifyExportArgs,
    ) -> LayoutSize {
        let get_max = |get_count: fn(&LayoutSize) -> u32| {
            measured_layouts.iter().map(get_count).max().unwrap_or(1)
        };
        let (node_count, ranks_per_node) = (
            get_max(|layout| layout.node_count),
            get_max(|layout| layout.ranks_per_node),
        );
        let allocation = self.launcher.allocation();
        let (node_count, ranks_per_node) = if !self.is_local() {
            (
                node_count.min(allocation.hosts.len() as u32),
                ranks_per_node.min(allocation.slots_per_host),
            )
        } else if self.library.is_mpich() && node_count > 1 {
            let ranks_per_node = ranks_per_node.min(MAX_LOCAL_RANK_COUNT / 2);
            (
                node_count.min(MAX_LOCAL_RANK_COUNT / ranks_per_node),
                ranks_per_node,
            )
        } else {
            (
                1,
                get_max(|layout| layout.rank_count).min(MAX_LOCAL_RANK_COUNT),
            )
        };
        let node_count = args.nodes.unwrap_or(node_count);
        let min_ranks_per_node = if node_count == 1 { 2 } else { 1 };
        LayoutSize::uniform(
            node_count,
            args.ranks_per_node
                .unwrap_or(ranks_per_node.max(min_ranks_per_node)),
        )
    }
}

impl RankLauncher for DirectLauncher {
    fn run(
        &mut self,
        mut layout: LayoutSize,
        environment: &TuningEnvironment,
        arguments: &[&OsStr],
    ) -> Result<()> {
        let mut environment = environment.clone();
        if self.emulates_nodes(layout) {
            environment.set("MPIR_CVAR_NUM_CLIQUES", layout.node_count.to_string());
            layout = LayoutSize::uniform(1, layout.rank_count);
        }
        (self
            .launcher
            .run(layout, &environment, arguments, LAUNCH_TIMEOUT))
        .map(drop)
    }

    /// All `tasks` must have the same layout.
    fn measure(&mut self, tasks: &[Task], environment: &TuningEnvironment) -> Result<Vec<Row>> {
        let Some(layout) = tasks.first().map(|task| task.cell.layout) else {
            return Ok(Vec::new());
        };
        // The current directory is visible to all nodes; the system's temporary directory is not.
        let scratch = tempfile::tempdir_in(std::env::current_dir()?)?;
        let (launch_path, results_path) = (
            scratch.path().join("launch.json"),
            scratch.path().join("rows.csv"),
        );
        let mut launch = Launch::new(layout, "verify", results_path, tasks.to_vec());
        launch.settings.max_time_s = MAX_TIME_PER_CELL.as_secs_f64();
        launch.settings.energy = false;
        launch.write(&launch_path)?;
        self.run(
            layout,
            environment,
            &["worker".as_ref(), launch_path.as_ref()],
        )?;
        results::read(&launch.results_path)
    }
}
