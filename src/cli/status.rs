//! Implements `colltune status`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::harness::campaign::CampaignStatus;

#[derive(clap::Args)]
pub struct StatusArgs {
    /// The campaign directory
    dir: PathBuf,
}

pub fn run(args: StatusArgs) -> Result<()> {
    Ok(write!(
        io::stdout(),
        "{}",
        CampaignStatus::read(&args.dir)?
    )?)
}
