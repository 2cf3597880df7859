//! Summarizes rows by status for the terminal.

use std::fmt;

use itertools::Itertools;
use strum::VariantArray;

use crate::model::results::{Row, Status};
use crate::util::units;

/// Displays the number of rows with each status.
pub struct StatusCounts<'a>(pub &'a [Row]);

impl StatusCounts<'_> {
    /// Counts the failed rows and lists the first five, or returns `None` if none failed.
    pub fn format_failures(&self) -> Option<String> {
        let has_failed = |row: &&Row| !matches!(row.status, Status::Ok | Status::Unsupported);
        let failed = self.0.iter().filter(has_failed).collect_vec();
        let format_row = |row: &&Row| {
            let (cell, algorithm) = (&row.task.cell, &row.task.algorithm);
            let (collective, size) = (&cell.subject, units::format_bytes(cell.bytes));
            format!(
                "  {collective} {algorithm}, {size} on {}: {}. {}",
                cell.layout, row.status, row.note
            )
        };
        let examples = failed.iter().take(5).map(format_row).join("\n");
        let (failed_count, row_count) = (failed.len(), self.0.len());
        (failed_count > 0)
            .then(|| format!("{failed_count} of {row_count} measurements failed and are recorded with their status:\n{examples}"))
    }
}

impl fmt::Display for StatusCounts<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let counts = self.0.iter().counts_by(|row| row.status);
        let format_count = |status| Some(format!("{} {status}", counts.get(status)?));
        match self.0.first() {
            Some(row) => {
                let counts = Status::VARIANTS.iter().filter_map(format_count).join(", ");
                write!(f, "{} {} rows ({counts})", self.0.len(), row.source)
            }
            None => f.write_str("no rows"),
        }
    }
}
