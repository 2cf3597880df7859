//! Implements the last step of `tune`: exports a table for the linked library, removes the rules
//! that regress, and verifies the rest.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::ab_test::list_spot_check_cells;
use super::plan::{ExportPlan, RuleIndex};
use super::verification::{ExportDirectory, ExportVerification, NOT_APPLIED_REASON};
use super::{Export, ExportFormat, ExportOptions, SpeedupReport, measure_speedup, script};
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Table;
use crate::harness::backend::has_competing_selector;
use crate::harness::launch::RankLauncher;
use crate::model::results::{BALANCED, Cell};
use crate::runtime::library::{Library, LibraryAlgorithm, LibraryFamily};
use crate::util::units::format_bytes;

const UNCHECKED_REASON: &str = "it has not been checked";

/// The validation results of an export, stored as `delivery.json`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExportReport {
    #[serde(rename = "folder")]
    directory: PathBuf,
    /// The tuned collectives and the warnings, as [`Export`] displays them.
    #[serde(rename = "account")]
    summary: String,
    #[serde(rename = "proof")]
    verification: Option<ExportVerification>,
    #[serde(rename = "gain")]
    pub speedup_report: Option<SpeedupReport>,
    /// `None` unless the export is rejected.
    #[serde(rename = "objection")]
    pub rejection_reason: Option<String>,
}

/// Exports `table` to `directory` for the linked library, removes the rules that are slower than
/// the library default in `cells`, and verifies that the library applies the rest.
pub fn export_and_validate(
    table: &Table,
    directory: &Path,
    cells: &[Cell],
    launcher: &mut dyn RankLauncher,
) -> Result<ExportReport> {
    let library = Library::get_linked().context("this colltune was built without MPI")?;
    let mut report = ExportReport {
        directory: directory.to_owned(),
        ..ExportReport::default()
    };
    let mut export = match Export::new(
        table,
        &ExportFormat::Mpi(library.clone()),
        &ExportOptions::default(),
    ) {
        Ok(export) => export,
        Err(error) => {
            report.rejection_reason = Some(format!("{error:#}"));
            return Ok(report);
        }
    };
    // Mark the export as rejected first, so that an interrupted validation leaves it inactive.
    export.write(directory, Some(UNCHECKED_REASON))?;
    if let Err(error) = report.validate_export(&mut export, library, cells, launcher) {
        let cause = script::join_lines(&format!("{error:#}"));
        report.rejection_reason = Some(format!("it could not be checked: {cause}"));
    }
    export.write(directory, report.rejection_reason.as_deref())?;
    report.summary = export.to_string();
    Ok(report)
}

impl ExportReport {
    fn validate_export(
        &mut self,
        export: &mut Export,
        library: &Library,
        cells: &[Cell],
        launcher: &mut dyn RankLauncher,
    ) -> Result<()> {
        let layouts = cells.iter().map(|cell| cell.layout);
        if export.plan.collectives.is_empty() {
            return Ok(());
        }
        let largest_layout = (layouts.max_by_key(|layout| (layout.rank_count, layout.node_count)))
            .context("there are no cells in which to time the export")?;
        let mut cells = export.select_validation_cells(library, cells, largest_layout);
        let mut speedup_report = measure_speedup(
            &cells,
            &script::source_environment(&self.directory)?,
            launcher,
        )?;
        let regressions = speedup_report.list_regressions().cloned().collect_vec();
        let original_plan = export.plan.clone();
        export.remove_regressing_rules(library, &regressions);
        if export.plan.collectives.is_empty() {
            return Ok(());
        }
        cells.retain(|cell| {
            export.lookup_choice(&original_plan, cell) != export.lookup_choice(&export.plan, cell)
        });
        export.write(&self.directory, Some(UNCHECKED_REASON))?;
        let export_environment = script::source_environment(&self.directory)?;
        speedup_report.replace_cells(measure_speedup(&cells, &export_environment, launcher)?);
        let verification =
            ExportDirectory::open(&self.directory)?.verify(largest_layout, launcher)?;
        let rejection_reason = if verification.has_passed() {
            speedup_report.measure_until_decided(&export_environment, launcher)?;
            speedup_report.get_rejection_reason()
        } else {
            Some(NOT_APPLIED_REASON)
        };
        self.rejection_reason = rejection_reason.map(str::to_owned);
        (self.verification, self.speedup_report) = (Some(verification), Some(speedup_report));
        Ok(())
    }
}

/// Lists spot checks for the collectives that do not occur in `cells`.
fn list_untuned_cells(cells: &[Cell], layout: LayoutSize) -> Vec<Cell> {
    let is_absent = |collective: &&Collective| {
        cells
            .iter()
            .all(|cell| cell.subject.name() != collective.name())
    };
    let absent = Collective::ALL.iter().filter(is_absent);
    absent
        .flat_map(|&collective| list_spot_check_cells(collective, layout))
        .collect()
}

impl Export<'_> {
    /// Whether an untuned range of a tuned collective behaves exactly like the library default.
    fn preserves_default(library: &Library, layout: LayoutSize) -> bool {
        library.family == LibraryFamily::OpenMpi && !has_competing_selector(library, layout)
    }

    /// Whether the export can affect collectives without rules. Some of those are implemented with
    /// rooted collectives.
    fn has_side_effects(&self, library: &Library, layout: LayoutSize) -> bool {
        let tunes_rooted_collective = self
            .plan
            .collectives
            .keys()
            .any(|collective| collective.has_root());
        let disables_competing_selector =
            library.family == LibraryFamily::OpenMpi && has_competing_selector(library, layout);
        tunes_rooted_collective
            || disables_competing_selector
            || (library.is_mpich() && self.builtin_rules.is_none())
    }

    fn locate_rule(&self, plan: &ExportPlan, cell: &Cell) -> Option<(Collective, RuleIndex)> {
        let collective = cell.subject.to_collective().ok()?;
        let factor = self
            .format
            .get_size_factor(collective, cell.layout.rank_count);
        let rule_index =
            plan.locate_rule(collective, cell.layout, cell.bytes.saturating_mul(factor))?;
        Some((collective, rule_index))
    }

    /// Returns `None` if `plan` has no rules for the cell's collective, and `Some(None)` for an
    /// untuned range.
    fn lookup_choice<'p>(
        &self,
        plan: &'p ExportPlan,
        cell: &Cell,
    ) -> Option<Option<&'p LibraryAlgorithm>> {
        let (collective, rule_index) = self.locate_rule(plan, cell)?;
        Some(plan.get_algorithm(collective, rule_index))
    }

    /// Selects the cells to time: the smallest, median and largest of each range that the export
    /// changes, and a sample of the others if it may have side effects.
    fn select_validation_cells(
        &self,
        library: &Library,
        cells: &[Cell],
        largest_layout: LayoutSize,
    ) -> Vec<Cell> {
        // Library rules do not depend on arrival times, so keep one pattern per cell, preferably
        // balanced.
        let get_cell_key = |cell: &&Cell| (cell.subject.clone(), cell.layout, cell.bytes);
        let ordered = cells
            .iter()
            .sorted_by_key(|cell| (get_cell_key(cell), cell.arrival != BALANCED));
        let distinct = ordered.unique_by(get_cell_key).collect_vec();
        let get_range_key = |cell: &Cell| {
            (
                cell.subject.clone(),
                cell.layout,
                self.locate_rule(&self.plan, cell),
            )
        };
        let has_side_effects = self.has_side_effects(library, largest_layout);
        let mut selected = Vec::new();
        for range_cells in distinct.chunk_by(|a, b| get_range_key(a) == get_range_key(b)) {
            let (first, middle, last) = (
                range_cells[0],
                range_cells[range_cells.len() / 2],
                range_cells[range_cells.len() - 1],
            );
            match self.lookup_choice(&self.plan, first) {
                Some(choice)
                    if choice.is_some() || !Self::preserves_default(library, first.layout) =>
                {
                    selected.extend([first, middle, last].map(Cell::clone));
                }
                _ if has_side_effects => selected.push(middle.clone()),
                _ => {}
            }
        }
        if has_side_effects {
            selected.extend(list_untuned_cells(cells, largest_layout));
        }
        selected.dedup();
        selected
    }

    /// Removes the rule of each cell in `regressions`, or all rules of its collective if removing
    /// one does not restore the library default.
    fn remove_regressing_rules(&mut self, library: &Library, regressions: &[Cell]) {
        for cell in regressions {
            let Some((collective, rule_index)) = self.locate_rule(&self.plan, cell) else {
                continue;
            };
            let description = if Self::preserves_default(library, cell.layout) {
                let Some(algorithm) = self.plan.get_algorithm(collective, rule_index) else {
                    continue;
                };
                let description = format!("a rule for {collective}, {algorithm}");
                self.plan.remove_rule(collective, rule_index);
                description
            } else {
                self.plan.collectives.remove(&collective);
                format!("all rules for {collective}")
            };
            let (bytes, layout) = (format_bytes(cell.bytes), cell.layout);
            (self.warnings).push(format!(
                "removed {description}: {bytes} on {layout} regressed against the library default"
            ));
        }
        self.plan.simplify();
    }
}

impl fmt::Display for ExportReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.summary)?;
        if let Some(verification) = &self.verification {
            write!(f, "{verification}")?;
        }
        if let Some(speedup_report) = &self.speedup_report {
            write!(f, "{speedup_report}")?;
        }
        match (&self.rejection_reason, &self.verification) {
            (Some(reason), _) => writeln!(f, "No export is recommended: {reason}."),
            (None, Some(_)) => {
                let command = script::format_source_command(&self.directory);
                writeln!(f, "To use it: {}", command.map_err(|_| fmt::Error)?)
            }
            (None, None) => Ok(()),
        }
    }
}
