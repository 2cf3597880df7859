//! Writes a self-contained HTML report of a campaign or of results files.
//!
//! The headline and the tables are rendered here. The page's script draws the plots from embedded
//! data, so that the reader can filter them.

mod aggregate;
mod headline;
mod plot_data;
mod regression;
mod significance;

use std::path::{Path, PathBuf};

use aggregate::AggregatedResults;
use anyhow::{Result, ensure};
use headline::Headline;
use itertools::Itertools;
use minijinja::value::Serde;
use minijinja::{Environment, context};
use plot_data::PlotData;
pub use regression::Regressions;

use crate::harness::campaign::{CampaignManifest, RESULTS_FILE};
use crate::harness::site;
use crate::tuning::validation::TuningOutcome;
use crate::util::files::write_atomically;
use crate::util::units;

pub const REPORT_FILE: &str = "report.html";
/// Lists of failures and regressions are truncated to this length.
const MAX_LISTED: usize = 300;

pub struct Report {
    inputs: Vec<PathBuf>,
    results: AggregatedResults,
    regressions: Option<Regressions>,
}

impl Report {
    /// Each input is a campaign directory or a results file. Different systems are reported
    /// separately, unless `is_across_systems`.
    pub fn from_inputs(inputs: &[PathBuf], is_across_systems: bool) -> Result<Self> {
        let files = inputs
            .iter()
            .map(|input| resolve_results_path(input))
            .collect_vec();
        let results = AggregatedResults::read(&files, is_across_systems)?;
        ensure!(
            results.row_count > 0,
            "{} contains no results",
            format_paths(inputs)
        );
        Ok(Self {
            inputs: inputs.into(),
            results,
            regressions: None,
        })
    }

    /// Detects regressions relative to the results at `baseline_path`. A latency increase up to the
    /// fraction `tolerance` is always accepted.
    pub fn compare_with(&mut self, baseline_path: &Path, tolerance: f64) -> Result<&Regressions> {
        let regressions = Regressions::detect(baseline_path, &self.results, tolerance)?;
        Ok(self.regressions.insert(regressions))
    }

    /// The campaign directory, if that is the only input.
    pub fn campaign_directory(&self) -> Option<&Path> {
        self.inputs
            .iter()
            .exactly_one()
            .ok()
            .map(PathBuf::as_path)
            .filter(|input| input.is_dir())
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let campaign = self.campaign_directory();
        let outcome = campaign.map(TuningOutcome::find).transpose()?.flatten();
        let plot_data = PlotData::from_results(&self.results);
        let mut templates = Environment::new();
        templates.add_template("page.html", include_str!("page/page.html"))?;
        let page = templates.get_template("page.html")?.render(context! {
            title => format_paths(&self.inputs),
            version => env!("CARGO_PKG_VERSION"),
            headlines => Serde(&Headline::list(&self.results, outcome.as_ref())),
            notes => Serde(&outcome.as_ref().map_or(&[][..], |outcome| &outcome.notes)),
            usage_instructions => outcome.as_ref().map(|outcome| outcome.usage_instructions.trim()),
            systems => Serde(&self.results.list_systems().take(MAX_LISTED).collect_vec()),
            is_across_systems => self.results.is_across_systems,
            regressions => Serde(&self.regressions),
            row_count => self.results.row_count,
            sources => Serde(&self.results.list_sources()),
            libraries => Serde(&self.results.list_libraries()),
            failed_row_count => self.results.failed_row_count,
            failures => Serde(&self.results.failures),
            manifest => Serde(&campaign.map(CampaignManifest::find).transpose()?.flatten()),
            cost => campaign.and_then(format_campaign_cost),
            omissions => Serde(&plot_data.omissions),
            // Only `<` can terminate a script element early, so escape it.
            data => serde_json::to_string(&plot_data)?.replace('<', "\\u003c"),
            style => include_str!("page/style.css"),
            script => concat!(include_str!("page/chart.js"), include_str!("page/figures.js")),
        })?;
        write_atomically(path, page)
    }
}

fn resolve_results_path(input: &Path) -> PathBuf {
    if input.is_dir() {
        input.join(RESULTS_FILE)
    } else {
        input.into()
    }
}

fn format_paths(inputs: &[PathBuf]) -> String {
    inputs.iter().map(|input| input.display()).join(", ")
}

/// `None` where no job has recorded a cost, as on a simulated site.
fn format_campaign_cost(campaign: &Path) -> Option<String> {
    let seconds = site::sum_used_node_seconds(campaign);
    (seconds > 0.0).then(|| units::format_cost(seconds))
}
