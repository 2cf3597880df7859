//! Implements `colltune report`.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::outputs;
use super::run::AcrossCondition;
use crate::tuning::report::{self, Report};
use crate::util::outputs::OutputKind;

#[derive(clap::Args)]
pub struct ReportArgs {
    /// A campaign directory, or results files
    #[arg(required = true, value_name = "DIR|RESULTS.csv")]
    inputs: Vec<PathBuf>,
    /// The output file [default: report.html, in the campaign directory or the current directory]
    #[arg(long, value_name = "FILE.html")]
    out: Option<PathBuf>,
    /// A baseline campaign or results file. A significant regression gives exit status 1, or 3 if
    /// only single launches show it
    #[arg(long, value_name = "OTHER")]
    against: Option<PathBuf>,
    /// The latency increase that is always accepted, in percent
    #[arg(long, value_name = "PERCENT", requires = "against", default_value = "10", value_parser = parse_percentage)]
    tolerance: f64,
    /// Aggregate the rows of different systems, and of files that record no system, as repetitions
    #[arg(long, value_enum, value_name = "CONDITION")]
    across: Option<AcrossCondition>,
}

/// The error when every regression was seen in only one launch, and so may be noise.
#[derive(Debug)]
pub struct SingleLaunchRegressions(usize);

impl SingleLaunchRegressions {
    pub const EXIT_STATUS: u8 = 3;
}

impl fmt::Display for SingleLaunchRegressions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let count = self.0;
        write!(
            f,
            "{count} measurements have regressed, each in one launch only; measure again to rule out noise"
        )
    }
}

impl std::error::Error for SingleLaunchRegressions {}

fn parse_percentage(text: &str) -> Result<f64> {
    let percent = text.trim_end_matches('%').parse().ok();
    let percent = (percent.filter(|percent: &f64| percent.is_finite() && *percent >= 0.0))
        .context("expected a non-negative percentage, such as `5%`")?;
    Ok(percent / 100.0)
}

pub fn run(args: ReportArgs) -> Result<()> {
    let mut report = Report::from_inputs(&args.inputs, args.across.is_some())?;
    let (mut text, mut regression_count, mut is_replicated) = (String::new(), 0, false);
    if let Some(baseline_path) = &args.against {
        let regressions = report.compare_with(baseline_path, args.tolerance)?;
        (text, regression_count) = (regressions.to_string(), regressions.count);
        is_replicated = regressions.is_replicated;
    }
    let path = args.out.unwrap_or_else(|| {
        report
            .campaign_directory()
            .unwrap_or("".as_ref())
            .join(report::REPORT_FILE)
    });
    OutputKind::REPORT.check(&path)?;
    report.write(&path)?;
    let print_result = outputs::print_output_summary(&path, text);
    ensure!(
        !is_replicated,
        "{regression_count} measurements have regressed"
    );
    ensure!(
        regression_count == 0,
        SingleLaunchRegressions(regression_count)
    );
    Ok(print_result?)
}
