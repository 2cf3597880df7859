//! Fits a selection table to measurements.
//!
//! 1. `measurements` groups rows into datasets, one for each collective and set of conditions.
//! 2. `gaussian_process` models each dataset and predicts the unmeasured cells.
//! 3. `prediction` combines the datasets into each algorithm's expected loss relative to the
//!    default, for one layout.
//! 4. `thresholds`, `rules` and `layouts` convert those losses into the table's rules.

mod alpha_beta;
mod applicability;
mod conditions;
pub(crate) mod dataset;
pub(crate) mod gaussian_process;
pub(crate) mod hierarchical_regression;
mod kernel;
mod layouts;
mod measurements;
mod noise;
mod prediction;
mod rules;
mod summary;
mod thresholds;
mod validation;

use anyhow::{Result, bail, ensure};
pub use conditions::{Condition, ConditionFilter};
use dataset::CollectiveDataset;
use itertools::Itertools;
pub(crate) use kernel::subsample_evenly;
pub use measurements::Measurements;
use prediction::LossPredictor;
use rayon::prelude::*;
use strum::VariantArray;
use summary::CollectiveSummary;
pub use summary::FitSummary;
use validation::Regrets;

use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::table::{ExtrapolationLimit, LayoutRules, Objective, Source, Table};
use crate::model::results::HOST_MEMORY;
use crate::runtime::system::describe_differences;

#[derive(Clone, Debug, Default)]
pub struct FitOptions {
    pub objective: Objective,
    /// Only rows that match every filter are used.
    pub filters: Vec<ConditionFilter>,
    /// The [system conditions](Condition::SYSTEM_CONDITIONS) in which the rows may differ.
    pub across: Vec<Condition>,
    pub extrapolation_limit: ExtrapolationLimit,
}

pub struct FitResult {
    pub table: Table,
    pub summary: FitSummary,
}

impl Measurements<'_> {
    pub fn fit(self) -> Result<FitResult> {
        let (options, row_count, skipped_row_count) =
            (self.options(), self.used_row_count, self.skipped_row_count);
        let column = options.objective.get_required_column();
        if row_count == 0 {
            let reason = self
                .first_skip_reason
                .map(|reason| format!(" ({reason})"))
                .unwrap_or_default();
            ensure!(
                skipped_row_count == 0,
                "none of the {skipped_row_count} rows has a value in `{column}`{reason}"
            );
            ensure!(options.filters.is_empty(), "no row matches --where");
            bail!("there are no results to fit");
        }
        let collective_datasets = self.into_datasets()?;
        let mut notes = Vec::new();
        if skipped_row_count > 0 {
            notes.push(format!(
                "skipped {skipped_row_count} rows that have no value in `{column}`"
            ));
        }
        let mut table = create_empty_table(&collective_datasets, options, &mut notes)?;

        let fitted: Vec<_> = collective_datasets
            .par_iter()
            .map(|collective_data| fit_collective(collective_data, options.extrapolation_limit))
            .collect();
        let mut collectives = Vec::new();
        for (collective_data, (layouts, collective_summary)) in
            collective_datasets.iter().zip(fitted)
        {
            notes.extend(collect_warnings(collective_data));
            if !layouts.is_empty() {
                table
                    .collectives
                    .insert(collective_data.collective.clone(), layouts);
                collectives.push(collective_summary);
            }
        }
        let summary = FitSummary {
            row_count,
            objective: options.objective,
            collectives,
            notes,
        };
        Ok(FitResult { table, summary })
    }
}

/// Creates a table with metadata but no rules. Returns an error if the datasets mix systems that
/// `options.across` does not allow.
fn create_empty_table(
    collective_datasets: &[CollectiveDataset],
    options: &FitOptions,
    notes: &mut Vec<String>,
) -> Result<Table> {
    let mut table = Table::new("", Source::Measured);
    (table.objective, table.extrapolation_limit) = (options.objective, options.extrapolation_limit);
    let datasets = collective_datasets
        .iter()
        .flat_map(|collective_data| &collective_data.datasets);
    let datasets = datasets
        .filter(|dataset| dataset.is_measured())
        .collect_vec();
    for &condition in Condition::VARIANTS {
        let values = datasets
            .iter()
            .map(|dataset| dataset.get_condition(condition));
        let mut values = values
            .sorted()
            .unique_by(|value| value.to_lowercase())
            .collect_vec();
        ensure_comparable(condition, &values, options)?;
        values.retain(|value| !value.is_empty());
        if values.len() > 1 {
            notes.push(format!(
                "algorithms are compared separately for each {condition} ({}), and the table minimizes the regret across them",
                format_values(condition, &values)
            ));
        }
        match (condition, &values[..]) {
            (_, []) => {}
            (Condition::Library, [library]) => table.library = (*library).to_owned(),
            (Condition::System, [system])
                if datasets
                    .iter()
                    .all(|dataset| !dataset.get_condition(condition).is_empty()) =>
            {
                table.system = (*system).to_owned()
            }
            (Condition::Source, _) => {
                let sources_by_precedence = [Source::Simulated, Source::Imported, Source::Replayed];
                let source = sources_by_precedence
                    .into_iter()
                    .find(|source| values.contains(&source.into()));
                table.source = source.unwrap_or(Source::Measured);
            }
            _ => {
                let values = values.into_iter().map(str::to_owned).collect();
                table.conditions.insert(condition.to_string(), values);
            }
        }
    }
    if table.is_simulated() {
        notes.push(
            "the table is marked as simulated, because it was fitted to simulated results"
                .to_owned(),
        );
    }
    Ok(table)
}

/// Returns an error if `condition` has several `values` that `options` does not allow in one table.
fn ensure_comparable(condition: Condition, values: &[&str], options: &FitOptions) -> Result<()> {
    let [_, .., last] = values else {
        return Ok(());
    };
    let has_host_rows = condition == Condition::Memory && values.contains(&"");
    let is_allowed =
        !Condition::SYSTEM_CONDITIONS.contains(&condition) || options.across.contains(&condition);
    if is_allowed && !has_host_rows {
        return Ok(());
    }
    let alternative = match has_host_rows {
        true => format!(
            " or --where 'memory={HOST_MEMORY}'; rows for host memory cannot be combined with rows for other memory types"
        ),
        false => format!(", or fit one table for all of them with --across {condition}"),
    };
    bail!(
        "the results differ in `{condition}` ({}); choose one with --where '{condition}={}'{alternative}",
        format_values(condition, values),
        last.replace('\'', r"'\''")
    )
}

fn format_values(condition: Condition, values: &[&str]) -> String {
    if condition == Condition::System {
        return describe_differences(values);
    }
    let quote = |value: &&str| match (condition, *value) {
        (Condition::Memory, "") => format!("`{HOST_MEMORY}`"),
        _ => format!("`{value}`"),
    };
    values.iter().map(quote).join(", ")
}

fn fit_collective(
    collective_data: &CollectiveDataset,
    limit: ExtrapolationLimit,
) -> (Vec<LayoutRules>, CollectiveSummary) {
    let predictor = LossPredictor::new(collective_data, &collective_data.datasets);
    let layouts = predictor.map_or_else(Vec::new, |predictor| {
        layouts::build_layout_rules(&predictor, limit)
    });
    let mut fitted = Regrets::default();
    for (layout, dataset) in layouts.iter().cartesian_product(&collective_data.datasets) {
        fitted.add_layout(
            dataset.get_layout_points(layout.layout_size),
            &layout.rules,
            collective_data,
        );
    }
    let collective_summary = CollectiveSummary {
        name: collective_data.collective.clone(),
        measured_layout_count: layouts.iter().filter(|layout| layout.is_measured).count(),
        rule_count: layouts.iter().map(|layout| layout.rules.len()).sum(),
        fitted,
        held_out: validation::cross_validate(collective_data, limit),
    };
    (layouts, collective_summary)
}

fn collect_warnings(collective_data: &CollectiveDataset) -> Vec<String> {
    let collective = &collective_data.collective;
    let exclusions = collective_data
        .excluded_algorithms
        .iter()
        .map(|name| match name.as_str() {
            DEFAULT => format!(
                "{collective}: the library's `{DEFAULT}` algorithm returned an incorrect result"
            ),
            _ => format!("{collective}: `{name}` returned an incorrect result, and is excluded"),
        });
    let mut warnings = exclusions.collect_vec();
    if !collective_data
        .datasets
        .iter()
        .any(|dataset| dataset.is_measured())
    {
        warnings.push(format!(
            "{collective}: no valid measurements, so the library default applies"
        ));
    } else if !collective_data
        .datasets
        .iter()
        .any(|dataset| dataset.has_default())
    {
        warnings.push(format!(
            "{collective}: `{DEFAULT}` was not measured, so the selected algorithms may be slower than the library default"
        ));
    } else {
        let measured = collective_data
            .datasets
            .iter()
            .filter(|dataset| dataset.is_measured());
        warnings.extend(measured.filter(|dataset| !dataset.has_default()).map(|dataset| {
            let conditions = dataset.conditions.iter().filter(|value| !value.is_empty());
            format!(
                "{collective}: the rows with the conditions ({}) were skipped, because `{DEFAULT}` was not measured under them",
                conditions.format(", ")
            )
        }));
    }
    warnings
}
