//! Runs the steps of `tune` that follow the search: confirmation, export and the report.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::export::{check_export_outputs, write_export_summary};
use super::report::{REPORT_FILE, Report};
use super::validation::{TuningOutcome, confirm_table};
use crate::collectives::table::Source;
use crate::harness::campaign::{Campaign, RESULTS_FILE, StatusCounts, TABLE_FILE};
use crate::harness::launch::Launcher;
use crate::model::fit::FitResult;
use crate::model::results::Task;
use crate::util::outputs::OutputKind;

/// Returns an error if [`finish_tuning`] would overwrite a file that colltune did not write.
pub fn check_tuning_outputs(output_directory: &Path) -> Result<()> {
    OutputKind::TABLE.check(&output_directory.join(TABLE_FILE))?;
    OutputKind::REPORT.check(&output_directory.join(REPORT_FILE))?;
    check_export_outputs(&output_directory.join("export"), None)
}

/// Confirms and exports the table, writes the report and writes a summary to `output`.
pub fn finish_tuning(
    campaign: &mut Campaign,
    fit: FitResult,
    output_directory: &Path,
    output: &mut dyn Write,
) -> Result<()> {
    let FitResult { mut table, summary } = fit;
    table.embed_forests(campaign.directory())?;
    // A replay site cannot provide an independent sample.
    let confirmation = campaign
        .supports_any_task()?
        .then(|| confirm_table(campaign, &mut table))
        .transpose()?;
    let path = campaign.directory().join(TABLE_FILE);
    table.write(&path)?;
    campaign.set_remaining_row_count(0)?;

    let status_counts = StatusCounts(campaign.rows());
    let mut text = format!(
        "{}: {status_counts}\n",
        output_directory.join(RESULTS_FILE).display()
    );
    text.extend(
        status_counts
            .format_failures()
            .map(|failures| failures + "\n"),
    );
    // The confirmation, if there is one, supersedes the fit's own estimate.
    text += &match &confirmation {
        Some(confirmation) => confirmation.to_string(),
        None => summary.to_string(),
    };
    text.extend(describe_unmeasured_node_counts(campaign));
    let usage_instructions = format_usage_instructions(campaign, &path)?;
    TuningOutcome::new(table.objective, confirmation.as_ref(), &usage_instructions)
        .write(campaign.directory())?;
    let report_path = output_directory.join(REPORT_FILE);
    Report::from_inputs(&[output_directory.into()], false)?.write(&report_path)?;
    text += &format!("The report is {}\n", report_path.display());
    let export_task = confirmation.and_then(|confirmation| confirmation.export_task);
    let export = export_task
        .map(|export_task| write_export_summary(&export_task))
        .transpose();
    text.extend(
        export
            .iter()
            .flatten()
            .map(|summary| format!("\n{summary}\n")),
    );
    text += &usage_instructions;
    let print_result = write!(output, "{text}");
    export.context("the table is ready, but its export failed")?;
    Ok(print_result?)
}

/// A note on the node counts that were not measured within the budget, and so are not confirmed.
fn describe_unmeasured_node_counts(campaign: &Campaign) -> Option<String> {
    fn find_max_node_counts<'a>(tasks: impl Iterator<Item = &'a Task>) -> HashMap<&'a str, u32> {
        let node_counts = tasks.map(|task| (task.cell.subject.name(), task.cell.layout.node_count));
        node_counts.into_grouping_map().max()
    }
    let planned = find_max_node_counts(campaign.plan().iter());
    let measured = find_max_node_counts(campaign.rows().iter().map(|row| &row.task));
    let unmeasured = (measured.into_iter().sorted())
        .filter(|(collective, node_count)| planned.get(collective) > Some(node_count))
        .map(|(collective, node_count)| format!("{collective} on more than {node_count} nodes"))
        .join(", ");
    (!unmeasured.is_empty()).then(|| {
        format!(
            "note: the budget did not reach {unmeasured}. The rules there are predictions, and can \
             be slower than the default if the network changes with scale; repeat with a larger \
             --budget to continue\n"
        )
    })
}

fn format_usage_instructions(campaign: &Campaign, table_path: &Path) -> Result<String> {
    let table = table_path.to_string_lossy();
    let table = shlex::try_quote(&table)?;
    if campaign.source() != Source::Measured {
        return Ok(format!(
            "\nThe table, from {} results, is {table}\n",
            campaign.source()
        ));
    }
    #[cfg(feature = "mpi")]
    if let Err(cause) = crate::runtime::preload::find_runtime_library() {
        return Ok(format!(
            "\nThe table is {table}, but `colltune exec` cannot use it yet: {cause:#}\n"
        ));
    }
    let rank_count = campaign
        .plan()
        .iter()
        .map(|task| task.cell.layout.rank_count)
        .max()
        .unwrap_or(2);
    let program = std::env::current_exe()?;
    let program = program.to_string_lossy();
    let (launcher, program) = (Launcher::get_display_name(), shlex::try_quote(&program)?);
    Ok(format!(
        "\nTo run a program with the table:\n  {launcher} -n {rank_count} {program} exec --table {table} -- ./your-program\n"
    ))
}
