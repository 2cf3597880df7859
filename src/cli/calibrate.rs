//! `colltune calibrate` fits a simulated site to measured results and reports the errors.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::run::AcrossCondition;
use crate::collectives::table::Source;
use crate::model::results::{ResultsReader, Row};
use crate::model::simulator::MachineModel;
use crate::model::simulator::calibration::{
    self, Calibration, CalibrationDataset, ErrorDistribution, MachineParameter,
};
use crate::runtime::system::ensure_single_system;
use crate::util::outputs::{
    CALIBRATION_ERROR_COLUMNS, FITTED_SITE_HEADER, OutputKind, check_outputs,
};
use crate::util::text_table::{Left, Right, TextTable};
use crate::util::{files, units};

/// Above this median error, the model is too inaccurate to rank algorithms.
const MAX_MEDIAN_ERROR: f64 = 0.25;

#[derive(clap::Args)]
pub struct CalibrateArgs {
    /// Measured results
    #[arg(required = true, value_name = "RESULTS.csv")]
    results: Vec<PathBuf>,
    /// The initial simulated site, which sets the network shape: a file or a built-in name
    #[arg(long, default_value = "switch")]
    site: PathBuf,
    /// Output file for the fitted site
    #[arg(long, value_name = "SITE.toml", required_unless_present = "check")]
    out: Option<PathBuf>,
    /// Keep a parameter fixed at its initial value, such as network.bandwidth (repeatable)
    #[arg(long, value_name = "PARAMETER")]
    keep: Vec<MachineParameter>,
    /// Report the site's errors against the results without fitting
    #[arg(long, conflicts_with_all = ["out", "keep"])]
    check: bool,
    /// Also write each task's measured and simulated latency
    #[arg(long, value_name = "FILE.csv")]
    errors: Option<PathBuf>,
    /// Fit one site to results from different systems
    #[arg(long, value_enum, value_name = "CONDITION")]
    across: Option<AcrossCondition>,
}

pub fn run(args: CalibrateArgs) -> Result<()> {
    let outputs = [
        (OutputKind::FITTED_SITE, args.out.as_deref()),
        (OutputKind::CALIBRATION_ERRORS, args.errors.as_deref()),
    ];
    let inputs = args.results.iter().chain([&args.site]);
    check_outputs(&outputs, &inputs.map(PathBuf::as_path).collect_vec())?;
    let initial_model = MachineModel::load(&args.site)?;
    let mut rows = Vec::new();
    for path in &args.results {
        for row in ResultsReader::open(path)?.infer_missing_systems() {
            rows.push(row?);
        }
    }
    let timed_rows = || rows.iter().filter(|row| row.latency_us.is_some());
    if args.across.is_none() {
        ensure_single_system(timed_rows().map(|row| row.system.as_str()))?;
    }
    ensure!(
        timed_rows().map(|row| &row.task.cell.memory).all_equal(),
        "the results differ in `memory`; calibrate a site for each"
    );
    let dataset = CalibrationDataset::from_rows(&rows, &initial_model)?;
    let initial_errors = ErrorDistribution::from_samples(&initial_model, &dataset.training)?;
    let initial_errors = initial_errors.merge(ErrorDistribution::from_samples(
        &initial_model,
        &dataset.held_out,
    )?);

    // Files are written before anything is printed, so that a closed pipe cannot lose them.
    let mut report = Vec::new();
    write_dataset_summary(&mut report, &rows, &dataset)?;
    let mut errors = TextTable::new(&[
        ("error", Left),
        ("tasks", Right),
        ("median", Right),
        ("p90", Right),
        ("max", Right),
    ]);
    add_error_row(&mut errors, "initial", &initial_errors);
    let mut distribution = initial_errors;
    if let Some(output_path) = &args.out {
        let mut fitted = calibration::calibrate(&initial_model, &dataset.training, &args.keep)?;
        let power_row_count = calibration::calibrate_power(&mut fitted.model, &rows);
        write_parameter_table(&mut report, &initial_model, &fitted, power_row_count)?;
        distribution = ErrorDistribution::from_samples(&fitted.model, &dataset.training)?;
        add_error_row(&mut errors, "fitted", &distribution);
        if !dataset.held_out.is_empty() {
            let held_out = ErrorDistribution::from_samples(&fitted.model, &dataset.held_out)?;
            add_error_row(&mut errors, "held out", &held_out);
            distribution = distribution.merge(held_out);
        }
        let heading = format!("{FITTED_SITE_HEADER}\n{errors}");
        let heading = heading.lines().map(|line| format!("# {line}\n")).join("");
        files::write_atomically(output_path, heading + &fitted.model.to_toml()?)?;
    }
    if let Some(path) = &args.errors {
        write_errors(path, &distribution)?;
    }
    writeln!(report, "\n{errors}")?;
    write_largest_errors(&mut report, &distribution)?;
    Ok(io::stdout().write_all(&report)?)
}

fn write_dataset_summary(
    writer: &mut impl Write,
    rows: &[Row],
    dataset: &CalibrationDataset,
) -> Result<()> {
    let task_count = dataset.training.len() + dataset.held_out.len();
    writeln!(
        writer,
        "{} rows give {task_count} tasks to compare.",
        rows.len()
    )?;
    for (reason, count) in &dataset.skipped_row_counts {
        writeln!(writer, "Skipped rows: {count} with {reason}.")?;
    }
    if dataset.is_default_only {
        writeln!(
            writer,
            "Only the library's default was measured, so its algorithms are guessed by a fixed \
             rule. Measure colltune's algorithms for a more accurate fit."
        )?;
    }
    if rows.iter().any(|row| row.source == Source::Simulated) {
        writeln!(
            writer,
            "Some or all of these results are simulated, not measured."
        )?;
    }
    Ok(())
}

fn add_error_row(table: &mut TextTable, label: &str, errors: &ErrorDistribution) {
    let [median, p90, max] = [0.5, 0.9, 1.0].map(|quantile| {
        (errors.get_quantile(quantile))
            .map_or(String::new(), |error| format!("{:.1}%", 100.0 * error))
    });
    table.add_row(&[&label, &errors.0.len(), &median, &p90, &max]);
}

fn write_parameter_table(
    writer: &mut impl Write,
    initial_model: &MachineModel,
    fitted: &Calibration,
    power_row_count: usize,
) -> Result<()> {
    let mut table = TextTable::new(&[
        ("parameter", Left),
        ("initial", Right),
        ("fitted", Right),
        ("", Left),
    ]);
    for estimate in &fitted.estimates {
        let parameter = estimate.parameter;
        let [before, after] =
            [initial_model, &fitted.model].map(|model| parameter.format_value(model));
        let uncertainty = match estimate.uncertainty {
            None => "no effect on these results".into(),
            Some(relative_error) if relative_error < 0.5 => {
                format!("±{:.1}%", 100.0 * relative_error)
            }
            Some(_) => "not determined by these results".into(),
        };
        table.add_row(&[&parameter, &before, &after, &uncertainty]);
    }
    write!(writer, "\n{table}")?;
    if power_row_count > 0 {
        writeln!(
            writer,
            "The power model is fitted to {power_row_count} rows."
        )?;
    }
    Ok(())
}

fn write_largest_errors(writer: &mut impl Write, distribution: &ErrorDistribution) -> Result<()> {
    writeln!(writer, "Largest errors:")?;
    for comparison in distribution.0.iter().rev().take(3) {
        let (cell, algorithm) = (&comparison.task.cell, &comparison.task.algorithm);
        writeln!(
            writer,
            "  {} {algorithm} on {}, {}: measured {:.2} us, simulated {:.2} us",
            cell.subject,
            cell.layout,
            units::format_bytes(cell.bytes),
            comparison.measured * 1e6,
            comparison.simulated * 1e6,
        )?;
    }
    if distribution.get_quantile(0.5) > Some(MAX_MEDIAN_ERROR) {
        writeln!(
            writer,
            "The site fits these results poorly. Check that `network.shape` matches the real network."
        )?;
    }
    Ok(())
}

fn write_errors(path: &Path, distribution: &ErrorDistribution) -> Result<()> {
    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(CALIBRATION_ERROR_COLUMNS.split(','))?;
    for comparison in distribution
        .0
        .iter()
        .sorted_by_key(|comparison| comparison.task)
    {
        let cell = &comparison.task.cell;
        csv.serialize((
            &cell.subject,
            &comparison.task.algorithm,
            cell.layout.node_count,
            cell.layout.ranks_per_node,
            cell.bytes,
            format!("{:.4}", comparison.measured * 1e6),
            format!("{:.4}", comparison.simulated * 1e6),
            format!("{:.4}", comparison.relative_error()),
        ))?;
    }
    files::write_atomically(path, csv.into_inner()?)
}
