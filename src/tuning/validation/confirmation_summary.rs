//! Holds and formats the result of a confirmation: the table's speedup in each cell and overall.

use std::fmt;

use itertools::Itertools;

use super::Speedup;
use crate::collectives::table::{Objective, Source};
use crate::harness::site::ExportTask;
use crate::model::results::Cell;
use crate::util::statistics::compute_geometric_mean;
use crate::util::text_table::{Left, Right, TextTable};
use crate::util::units;

/// A comparison of the table's algorithm with the library default, in one cell.
#[derive(Clone, Debug)]
pub struct CellComparison {
    pub cell: Cell,
    /// The default's objective value divided by the table's: 1 if the table selects the library
    /// default, and 0 if its algorithm failed.
    pub speedup: f64,
    /// The range of `speedup` that the two rows' confidence intervals allow.
    pub interval: Option<(f64, f64)>,
    /// Whether the table was reverted to the default in this cell.
    pub is_reverted: bool,
}

impl CellComparison {
    /// Whether the interval excludes 1. True if there is no interval.
    pub fn is_significant(&self) -> bool {
        (self.interval).is_none_or(|(low, high)| !(low..=high).contains(&1.0))
    }
}

pub struct Confirmation {
    pub source: Source,
    pub objective: Objective,
    /// The measured cells that the mean speedup covers, free of selection bias.
    pub comparisons: Vec<CellComparison>,
    /// Includes the cells that were not measured.
    pub cell_count: usize,
    /// The cells without a comparison because the table selects the library default.
    pub library_cell_count: usize,
    /// The cells in which the table was slower and was reverted to the default.
    pub reverted_cells: Vec<Cell>,
    /// The export that ran with the confirmation, on a site with a real MPI library.
    pub export_task: Option<ExportTask>,
}

impl Confirmation {
    /// `None` if no cell was measured.
    pub fn compute_speedup(&self) -> Option<Speedup> {
        let cells = self.comparisons.iter().map(|comparison| Speedup {
            estimate: comparison.speedup,
            interval: comparison.interval,
        });
        Speedup::from_cells(&cells.collect_vec())
    }

    /// Sentences that say which cells the mean speedup covers.
    pub fn list_notes(&self) -> Vec<String> {
        let (cell_count, library_count) = (self.cell_count, self.library_cell_count);
        let mut notes = Vec::new();
        if let Some(cell) = self.reverted_cells.first() {
            notes.push(format!(
                "The table was slower in {} cells, such as {} of {} on {}, and now selects the library default there.",
                self.reverted_cells.len(),
                cell.subject,
                units::format_bytes(cell.bytes),
                cell.layout
            ));
        }
        if self
            .comparisons
            .iter()
            .any(|comparison| comparison.is_reverted)
        {
            notes.push(
                "The mean includes those slowdowns, because dropping them would bias it upward."
                    .into(),
            );
        }
        match self.compute_speedup() {
            None if library_count == cell_count => notes.push(format!(
                "The table selects the library default in all {cell_count} cells, so there is no speedup to confirm."
            )),
            None => notes.push("The table is unconfirmed: no cell could be measured again.".into()),
            Some(speedup) if library_count > 0 => {
                let tuned_fraction = 1.0 - library_count as f64 / cell_count as f64;
                notes.push(format!(
                    "The table selects the library default in another {library_count} cells. Counting those as 1.00x, all {cell_count} cells average {:.2}x.",
                    speedup.estimate.powf(tuned_fraction)
                ));
            }
            Some(_) => {}
        }
        // Cells that exceeded the budget, or in which the default failed.
        let unconfirmed_count = cell_count - library_count - self.comparisons.len();
        if unconfirmed_count > 0 && !self.comparisons.is_empty() {
            notes.push(format!(
                "Another {unconfirmed_count} cells were not confirmed."
            ));
        }
        notes
    }

    fn write_speedups(&self, f: &mut fmt::Formatter, overall: Speedup) -> fmt::Result {
        let (source, objective, cell_count) = (self.source, self.objective, self.comparisons.len());
        writeln!(
            f,
            "Speedup in {objective} over the library default, {source} again in {cell_count} cells:"
        )?;
        let mut table = TextTable::new(&[
            ("collective", Left),
            ("mean", Right),
            ("min", Right),
            ("max", Right),
        ]);
        for group in self
            .comparisons
            .chunk_by(|a, b| a.cell.subject == b.cell.subject)
        {
            let speedups = || group.iter().map(|comparison| comparison.speedup);
            let (name, mean) = (&group[0].cell.subject, compute_geometric_mean(speedups()));
            let (min, max) = (
                speedups().fold(f64::MAX, f64::min),
                speedups().fold(0.0, f64::max),
            );
            let [mean, min, max] = [mean, min, max].map(|speedup| format!("{speedup:.2}x"));
            table.add_row(&[name, &mean, &min, &max]);
        }
        let interval = overall.describe_interval();
        table.add_row(&[&"all", &overall]);
        // The note follows the last row, outside the columns.
        let rows = format!("{table:2}");
        writeln!(
            f,
            "{}  ({source}, geometric mean; {interval})",
            rows.trim_end()
        )
    }
}

impl fmt::Display for Confirmation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(overall) = self.compute_speedup() {
            self.write_speedups(f, overall)?;
        }
        self.list_notes()
            .iter()
            .try_for_each(|note| writeln!(f, "{note}"))
    }
}
