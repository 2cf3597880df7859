//! Implements `colltune run`, and the campaign options that `tune` also takes.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};

use super::progress::start_progress_bar;
use crate::collectives::table::Source;
use crate::harness::campaign::{
    COMPUTE_FILE, Campaign, CampaignManifest, CampaignOptions, RESULTS_FILE, StatusCounts,
    WorkloadSummary,
};
use crate::harness::site::{self, Detached, SiteHandle};
use crate::harness::suite::Suite;

#[derive(clap::Args)]
pub struct RunArgs {
    /// A TOML file, or one of: default, quick, full, gradients, arrivals, blas, ga
    suite: PathBuf,
    #[command(flatten)]
    campaign_args: CampaignArgs,
}

/// Where a campaign runs, and where its results go.
#[derive(clap::Args)]
pub struct CampaignArgs {
    /// local, slurm, pbs, replay:RESULTS.csv, a built-in site's name, or a TOML file
    #[arg(long, default_value = "local")]
    site: String,
    /// The campaign directory. Repeat the command to resume the campaign
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Exit once the jobs are submitted
    #[arg(long, conflicts_with = "dry_run")]
    detach: bool,
    /// Show the jobs and their node-hours without measuring
    #[arg(long)]
    dry_run: bool,
    /// Add to a campaign whose suite had other cells or algorithms
    #[arg(long)]
    extend: bool,
    /// Allow results from different systems in the campaign or in a replayed file
    #[arg(long, value_enum, value_name = "CONDITION")]
    across: Option<AcrossCondition>,
}

/// The values of `--across`, for the commands other than `fit`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum AcrossCondition {
    System,
}

impl CampaignArgs {
    pub fn open_site(&self) -> Result<SiteHandle> {
        site::open_site(&self.site)
    }

    /// `suite` as it was parsed when the campaign started, possibly by an earlier release.
    pub fn restore_original_suite(&self, suite: Suite) -> Result<Suite> {
        match CampaignManifest::find(&self.out)? {
            Some(manifest) => manifest.restore_original_suite(suite),
            None => Ok(suite),
        }
    }

    /// Opens the campaign and calls `action` on it, or prints the plan for `--dry-run`.
    pub fn run_campaign(
        &self,
        suite: Suite,
        site: SiteHandle,
        is_tuning: bool,
        action: impl FnOnce(&mut Campaign) -> Result<()>,
    ) -> Result<()> {
        let options = CampaignOptions {
            is_tuning,
            extend: self.extend,
            across_systems: self.across.is_some(),
            detach: self.detach,
        };
        if self.dry_run {
            let dry_run_text = Campaign::format_dry_run(&self.out, &suite, &site, options)?;
            return Ok(write!(io::stdout(), "{dry_run_text}")?);
        }
        match action(&mut Campaign::open(
            &self.out,
            suite,
            site,
            options,
            start_progress_bar,
        )?) {
            Err(error) if error.is::<Detached>() => Ok(writeln!(
                io::stdout(),
                "The jobs are in the queue. `colltune status {}` shows them; repeat this \
                 command to collect their results and continue.",
                shlex::try_quote(&self.out.to_string_lossy())?
            )?),
            result => result,
        }
    }
}

pub fn run(args: RunArgs) -> Result<()> {
    let campaign_args = args.campaign_args;
    let suite = campaign_args.restore_original_suite(Suite::load(&args.suite)?)?;
    campaign_args.run_campaign(suite, campaign_args.open_site()?, false, |campaign| {
        let plan = campaign.plan().to_vec();
        let rows = campaign.measure(&plan)?;
        let (path, missing_count) = (
            campaign_args.out.join(RESULTS_FILE),
            plan.len() - rows.len(),
        );
        let workloads = WorkloadSummary::from_rows(campaign.rows());
        let (file_name, summary) = match workloads.is_empty() {
            true => (RESULTS_FILE, String::new()),
            false => {
                workloads.write(&campaign_args.out.join(COMPUTE_FILE))?;
                (COMPUTE_FILE, workloads.to_string())
            }
        };
        // Check for failures before printing, so that a broken pipe cannot mask them.
        ensure!(
            missing_count == 0,
            "{} lacks {missing_count} of {} measurements; repeat the command to resume",
            path.display(),
            plan.len()
        );
        if let Some(failures) = StatusCounts(&rows).format_failures()
            && campaign.source() != Source::Replayed
        {
            bail!("in {}, {failures}", path.display());
        }
        Ok(write!(
            io::stdout(),
            "{}: {}\n{summary}",
            campaign_args.out.join(file_name).display(),
            StatusCounts(campaign.rows())
        )?)
    })
}
