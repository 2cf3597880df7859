//! Parses the command line and dispatches to the commands, each in its own module.

mod algorithms;
mod calibrate;
mod cancel;
mod doctor;
mod exec;
mod export;
mod fit;
mod import;
mod init;
mod job;
mod man_pages;
mod outputs;
mod probe;
mod progress;
mod report;
mod run;
mod select;
mod status;
mod synthesize;
mod tune;
mod value_enums;
mod verify;
mod worker;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// Benchmarks and autotunes MPI collectives.
#[derive(Parser)]
#[command(name = "colltune", version)]
enum Command {
    /// Measure, fit a table, and confirm it against the library default
    Tune(tune::TuneArgs),
    /// Measure every cell of a suite
    Run(run::RunArgs),
    /// Show a campaign's progress and jobs
    Status(status::StatusArgs),
    /// Cancel a campaign's queued and running jobs
    Cancel(cancel::CancelArgs),
    /// Fit a selection table to results
    Fit(fit::FitArgs),
    /// Look up the algorithm that a table selects
    Select(select::SelectArgs),
    /// Run one rank of a program with the runtime preloaded
    Exec(exec::ExecArgs),
    /// Write a table as an MPI library's native tuning file
    Export(export::ExportArgs),
    /// Convert other benchmarks' output to a results file
    Import(import::ImportArgs),
    /// Write an HTML report of results
    Report(report::ReportArgs),
    /// List the algorithms
    Algorithms(algorithms::AlgorithmsArgs),
    /// Verify algorithms or exported rules
    Verify(verify::VerifyArgs),
    /// Find bandwidth-optimal trees for a topology
    Synthesize(synthesize::SynthesizeArgs),
    /// Fit a simulated site to measured results
    Calibrate(calibrate::CalibrateArgs),
    /// Check this machine's MPI library and tools, and suggest fixes
    Doctor(doctor::DoctorArgs),
    /// Write a commented suite and site for this cluster
    Init(init::InitArgs),
    /// Run a job (called by the scheduler's job script)
    #[command(hide = true)]
    Job(job::JobArgs),
    /// Measure tasks (run by each rank of a launch)
    #[command(hide = true)]
    Worker(worker::WorkerArgs),
    /// Probe which algorithms the MPI library runs (run by each rank of a launch)
    #[command(hide = true)]
    Probe(probe::ProbeArgs),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manuals(man_pages::ManualsArgs),
}

/// Runs the program.
pub fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Tune(args) => tune::run(args),
        Command::Run(args) => run::run(args),
        Command::Status(args) => status::run(args),
        Command::Cancel(args) => cancel::run(args),
        Command::Fit(args) => fit::run(args),
        Command::Select(args) => select::run(args),
        Command::Exec(args) => exec::run(args),
        Command::Export(args) => export::run(args),
        Command::Import(args) => import::run(args),
        Command::Report(args) => report::run(args),
        Command::Algorithms(args) => algorithms::run(args),
        Command::Verify(args) => verify::run(args),
        Command::Synthesize(args) => synthesize::run(args),
        Command::Calibrate(args) => calibrate::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Init(args) => init::run(args),
        Command::Job(args) => job::run(args),
        Command::Worker(args) => worker::run(args),
        Command::Probe(args) => probe::run(args),
        Command::Manuals(args) => man_pages::run(args),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            // If stderr is closed too, only the exit status reports the error.
            let _ = writeln!(io::stderr(), "colltune: {error:#}");
            match error.is::<report::SingleLaunchRegressions>() {
                true => report::SingleLaunchRegressions::EXIT_STATUS.into(),
                false => ExitCode::FAILURE,
            }
        }
    }
}

/// Whether the reader of stdout, such as `head`, has closed the pipe.
fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.chain().any(|cause| {
        let cause = match cause.downcast_ref().map(csv::Error::kind) {
            Some(csv::ErrorKind::Io(cause)) => Some(cause),
            _ => cause.downcast_ref::<io::Error>(),
        };
        cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
    })
}
