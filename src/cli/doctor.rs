//! `colltune doctor` checks the MPI library, launcher, scheduler, energy counters and runtime
//! library, and suggests a fix for each one that is missing.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};

use crate::harness::launch::{Launcher, SchedulerKind};
use crate::harness::measure::energy::PowerMeter;
use crate::util::text_table::{Left, TextTable};

#[derive(clap::Args)]
pub struct DoctorArgs {}

/// Fails only if an MPI build finds no launcher; the other components are optional.
pub fn run(_: DoctorArgs) -> Result<()> {
    let launcher = Launcher::find(Launcher::read_command_from_environment().as_deref());
    let can_measure = launcher.is_ok();
    let checks = [
        (
            "MPI library",
            Launcher::require_library().map(ToString::to_string),
        ),
        ("launcher", launcher.map(|launcher| launcher.to_string())),
        ("scheduler", describe_scheduler()),
        ("energy counters", describe_energy_counters()),
        ("runtime library", find_runtime_library()),
    ];
    let mut table = TextTable::new(&[("", Left); 3]);
    for (component, result) in checks {
        match result {
            Ok(description) => table.add_row(&[&"found", &component, &description]),
            Err(cause) => {
                let cause = format!("{cause:#}");
                let summary = cause.lines().next().unwrap_or_default();
                table.add_row(&[&"missing", &component, &summary]);
            }
        }
    }
    write!(io::stdout(), "{table}")?;
    ensure!(
        can_measure || cfg!(not(feature = "mpi")),
        "measuring requires an MPI launcher"
    );
    Ok(())
}

fn describe_scheduler() -> Result<String> {
    let scheduler_kind = SchedulerKind::detect().context("only the local site is available")?;
    let limits = scheduler_kind.query_default_limits()?;
    let nodes = limits
        .get_max_nodes()
        .map(|nodes| format!(", whose default queue allows up to {nodes} nodes"));
    Ok(format!(
        "{scheduler_kind}{}; use --site {scheduler_kind}",
        nodes.unwrap_or_default()
    ))
}

fn describe_energy_counters() -> Result<String> {
    let meter = PowerMeter::detect().context("not required for latency measurements")?;
    let warning = meter
        .coverage_warning()
        .map(|warning| format!(" ({warning})"));
    Ok(meter.counter_names().join(", ") + &warning.unwrap_or_default())
}

fn find_runtime_library() -> Result<String> {
    #[cfg(feature = "mpi")]
    return Ok(crate::runtime::preload::find_runtime_library()?
        .display()
        .to_string());
    #[cfg(not(feature = "mpi"))]
    anyhow::bail!("requires MPI: load or install a library that provides mpicc, then rebuild");
}
