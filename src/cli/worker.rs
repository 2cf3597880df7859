//! `colltune worker`: the process that the MPI launcher starts on every rank.

use std::path::PathBuf;

use anyhow::Result;

use crate::harness::measure::Launch;

#[derive(clap::Args)]
pub struct WorkerArgs {
    /// Launch file with the tasks and settings to measure
    launch: PathBuf,
}

pub fn run(args: WorkerArgs) -> Result<()> {
    run_worker(&Launch::read(&args.launch)?)
}

#[cfg(feature = "mpi")]
use crate::harness::measure::run_worker;

#[cfg(not(feature = "mpi"))]
fn run_worker(_: &Launch) -> Result<()> {
    anyhow::bail!("this colltune was built without MPI, so it cannot measure")
}
