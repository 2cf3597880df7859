//! `colltune exec`: executes a program with the runtime preloaded.

use std::ffi::OsString;
#[cfg(feature = "mpi")]
use std::path::PathBuf;

use anyhow::Result;

#[derive(clap::Args)]
pub struct ExecArgs {
    #[cfg(feature = "mpi")]
    #[command(flatten)]
    options: RuntimeOptions,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

#[cfg(feature = "mpi")]
#[derive(clap::Args)]
struct RuntimeOptions {
    /// The table that selects the algorithms
    #[arg(long, value_name = "TABLE.json")]
    table: Option<PathBuf>,
    /// Force an algorithm, as in allreduce=ring; may be repeated
    #[arg(long, value_name = "COLLECTIVE=ALGORITHM")]
    force: Vec<String>,
    /// Print rank 0's call counts by algorithm and its time by collective and size
    #[arg(long)]
    stats: bool,
    /// Also write the most time-consuming collectives and sizes as a suite for `tune`
    #[arg(long, value_name = "SUITE.toml")]
    stats_suite: Option<PathBuf>,
    /// Accept a table that was tuned on the simulator
    #[arg(long)]
    allow_simulated: bool,
    /// Let floating-point reductions combine values in arrival order, which varies their rounding
    #[arg(long)]
    reorder_floats: bool,
    /// Record the ranks' arrival times, for a suite's `arrivals = ["trace:TRACE.json"]`
    #[arg(long, value_name = "TRACE.json")]
    record_arrivals: Option<PathBuf>,
}

#[cfg(not(feature = "mpi"))]
pub fn run(args: ExecArgs) -> Result<()> {
    anyhow::bail!(
        "cannot run {}: this colltune was built without MPI",
        args.command[0].display()
    )
}

/// The runtime reads the table, not this command, so that an invalid table does not fail the job.
#[cfg(feature = "mpi")]
pub fn run(args: ExecArgs) -> Result<()> {
    use std::os::unix::process::CommandExt;

    use anyhow::Context;

    let settings = crate::runtime::RuntimeSettings {
        table: args.options.table,
        force: args.options.force,
        stats: args.options.stats,
        stats_suite: args.options.stats_suite,
        allow_simulated: args.options.allow_simulated,
        reorder_floats: args.options.reorder_floats,
        record_arrivals: args.options.record_arrivals,
    };
    settings.parse_forced_algorithms()?;
    settings.check_outputs()?;
    let mut preload_list = crate::runtime::preload::find_runtime_library()?.into_os_string();
    if let Some(existing_list) = std::env::var_os("LD_PRELOAD") {
        preload_list.push(":");
        preload_list.push(existing_list);
    }
    let error = std::process::Command::new(&args.command[0])
        .args(&args.command[1..])
        .envs(settings.to_environment()?)
        .env("LD_PRELOAD", preload_list)
        .exec();
    Err(error).with_context(|| format!("cannot run {}", args.command[0].display()))
}
