//! Implements `colltune tune`: search, fit, confirm, export and report.

use std::io;
use std::path::PathBuf;

use anyhow::Result;

use super::run::CampaignArgs;
use crate::collectives::table::Objective;
use crate::harness::site::{SiteCapabilities, SiteHandle};
use crate::harness::suite::Suite;
use crate::tuning::pipeline::{check_tuning_outputs, finish_tuning};
use crate::tuning::search::{self, Budget, SearchOptions};

#[derive(clap::Args)]
pub struct TuneArgs {
    /// A TOML file or a built-in suite's name [default: all ten collectives, 8 B to 16 MiB]
    suite: Option<PathBuf>,
    #[command(flatten)]
    campaign_args: CampaignArgs,
    /// The metric that the table minimizes
    #[arg(long, value_enum, default_value_t)]
    objective: Objective,
    /// Cost limit: node-hours (50nh), time (20min) or a percentage of the full sweep (5%). A larger
    /// budget with the same output directory extends the previous search
    #[arg(long)]
    budget: Option<Budget>,
    /// Search all algorithm parameter values with a genetic algorithm instead of sweeping a few
    #[arg(long)]
    genetic: bool,
    /// Number of algorithms that --genetic evaluates per cell [default: 5% of the search space]
    #[arg(long, requires = "genetic", value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=40_000))]
    evaluations: Option<u32>,
    /// Simulated site, or replay:RESULTS.csv, that provides the model's prior
    #[arg(long, value_name = "SITE")]
    prior: Option<String>,
}

pub fn run(args: TuneArgs) -> Result<()> {
    let output_directory = &args.campaign_args.out;
    check_tuning_outputs(output_directory)?;
    let site = args.campaign_args.open_site()?;
    let suite = load_suite(&args, &site)?;
    let search_options = SearchOptions {
        budget: args.budget,
        genetic: args.genetic,
        evaluations: args.evaluations,
        prior: args.prior,
    };
    args.campaign_args
        .run_campaign(suite, site, true, |campaign| {
            let fit = search::tune_campaign(campaign, &search_options, args.objective)?;
            finish_tuning(campaign, fit, output_directory, &mut io::stdout())
        })
}

fn load_suite(args: &TuneArgs, site: &SiteHandle) -> Result<Suite> {
    if let Some(name) = &args.suite {
        return args
            .campaign_args
            .restore_original_suite(Suite::load(name)?);
    }
    if let SiteCapabilities::FixedTasks(_) = site.site.query_capabilities()? {
        return args.campaign_args.restore_original_suite(Suite::default());
    }
    let mut suite = args
        .campaign_args
        .restore_original_suite(Suite::load_builtin("default")?)?;
    // Measuring energy takes far longer than measuring latency.
    suite.settings.energy = matches!(args.objective, Objective::Energy | Objective::EnergyDelay);
    Ok(suite)
}
