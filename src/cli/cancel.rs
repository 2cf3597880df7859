//! `colltune cancel` cancels a campaign's queued and running jobs.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::harness::campaign;

#[derive(clap::Args)]
pub struct CancelArgs {
    /// The campaign directory
    dir: PathBuf,
}

pub fn run(args: CancelArgs) -> Result<()> {
    let ids = campaign::cancel_jobs(&args.dir)?;
    let mut out = io::stdout();
    if ids.is_empty() {
        return Ok(writeln!(out, "The campaign has no jobs in the queue.")?);
    }
    let ids = ids.join(", ");
    Ok(writeln!(
        out,
        "Cancelled {ids}. Completed results are saved; repeat the campaign's command to resume."
    )?)
}
