//! Runs a job's [`ExportTask`], and summarizes its stored result.

use std::fs;
use std::time::Duration;

use anyhow::{Result, bail};

use super::{ExportReport, SpeedupReport, export_and_validate};
use crate::collectives::table::Table;
use crate::harness::launch::RankLauncher;
use crate::harness::launch::process::sleep_interruptibly;
use crate::harness::site::ExportTask;
use crate::util::files;
use crate::util::state_files::read_json;

/// Runs the export and stores its result. An export error is stored, not returned, so that it
/// does not fail the job's measurements.
pub fn run_export_task(task: &ExportTask, launcher: &mut dyn RankLauncher) -> Result<()> {
    let table = Table::read(&task.table_path)?;
    let result = export_and_validate(&table, &task.output_directory, &task.cells, launcher);
    // The export reports an interruption as an ordinary error, which must not be stored.
    sleep_interruptibly(Duration::ZERO)?;
    let result = result.map_err(|error| format!("{error:#}"));
    files::write_atomically(&task.get_report_path(), serde_json::to_vec(&result)?)
}

/// Writes `summary.txt` and returns a short summary. A stored error is returned once and
/// deleted, so that the next run retries the export.
pub fn write_export_summary(task: &ExportTask) -> Result<String> {
    let result: Option<Result<ExportReport, String>> = read_json(&task.get_report_path())?;
    let report = match result {
        Some(Ok(report)) => report,
        Some(Err(cause)) => {
            fs::remove_file(task.get_report_path())?;
            bail!(cause);
        }
        None => {
            return Ok(
                "The export was skipped because the budget is exhausted; run `colltune export`."
                    .into(),
            );
        }
    };
    let (text, path) = (
        report.to_string(),
        task.output_directory.join("summary.txt"),
    );
    files::write_atomically(&path, &text)?;
    let speedup = report
        .speedup_report
        .as_ref()
        .and_then(SpeedupReport::format_speedup);
    let speedup = speedup
        .map(|speedup| format!("{speedup} speedup over the library default; "))
        .unwrap_or_default();
    let last_line = text.lines().last().unwrap_or_default();
    Ok(format!(
        "Exported rules: {speedup}see {}\n{last_line}",
        path.display()
    ))
}
