//! `colltune job` runs a submitted job's tasks. Job scripts call it.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::harness::site::{Job, JobRunner};
use crate::tuning::export::run_export_task;

#[derive(clap::Args)]
pub struct JobArgs {
    /// The job directory
    directory: PathBuf,
}

pub fn run(args: JobArgs) -> Result<()> {
    let job = Job::from_directory(std::path::absolute(args.directory)?);
    let spec = job.read_spec()?;
    ensure!(
        job.try_claim()?,
        "job {} has already run or was cancelled",
        job.name()
    );
    JobRunner::run(&job, &spec, Some(run_export_task), &mut || Ok(()))
}
