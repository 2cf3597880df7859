//! `colltune fit`: fits a selection table to results files.

use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::outputs;
use crate::collectives::table::{ExtrapolationLimit, Objective};
use crate::model::fit::{Condition, ConditionFilter, FitOptions, FitResult, Measurements};
use crate::model::results::ResultsReader;
use crate::util::outputs::OutputKind;

#[derive(clap::Args)]
pub struct FitArgs {
    /// Results files
    #[arg(required = true, value_name = "RESULTS.csv")]
    results: Vec<PathBuf>,
    /// Output path of the table
    #[arg(long, value_name = "TABLE.json")]
    out: PathBuf,
    /// Metric to minimize
    #[arg(long, value_enum, default_value_t)]
    objective: Objective,
    /// Use only the rows with this value of a condition, such as arrival=balanced (repeatable)
    #[arg(long = "where", value_name = "CONDITION=VALUE")]
    filters: Vec<ConditionFilter>,
    /// Fit one table to results that differ in system, library, placement or source
    #[arg(long, value_enum, value_delimiter = ',', value_name = "CONDITION")]
    across: Vec<Condition>,
    /// Extrapolate to node counts up to this factor beyond the measured ones
    #[arg(long, value_name = "FACTOR", default_value_t = ExtrapolationLimit::default().node_factor,
          value_parser = clap::value_parser!(u32).range(1..=1024))]
    reach: u32,
}

pub fn run(args: FitArgs) -> Result<()> {
    OutputKind::TABLE.check(&args.out)?;
    let options = FitOptions {
        objective: args.objective,
        filters: args.filters,
        across: args.across,
        extrapolation_limit: ExtrapolationLimit {
            node_factor: args.reach,
            ranks_per_node_factor: ExtrapolationLimit::default()
                .ranks_per_node_factor
                .min(args.reach),
        },
    };
    let mut measurements = Measurements::new(&options);
    for path in &args.results {
        for row in ResultsReader::open(path)?.infer_missing_systems() {
            let row = row?;
            if row.task.cell.subject.as_workload().is_none() {
                (measurements.add_row(&row)).with_context(|| path.display().to_string())?;
            }
        }
    }
    let format_paths = || args.results.iter().map(|path| path.display()).join(", ");
    let FitResult { mut table, summary } = measurements.fit().with_context(format_paths)?;
    for directory in args
        .results
        .iter()
        .filter_map(|path| path.parent())
        .unique()
    {
        table.embed_forests(directory)?;
    }
    table.write(&args.out)?;
    Ok(outputs::print_output_summary(&args.out, summary)?)
}
