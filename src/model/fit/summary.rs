//! Formats the summary that `fit` and `tune` print: regret per collective, and notes.

use std::fmt;

use itertools::Itertools;

use super::validation::{HoldoutDimension, Regrets};
use crate::collectives::table::Objective;
use crate::util::statistics::{compute_geometric_mean, compute_quantile};
use crate::util::text_table::{Left, Right, TextTable};

#[derive(Clone, Debug)]
pub struct FitSummary {
    pub row_count: usize,
    pub objective: Objective,
    pub collectives: Vec<CollectiveSummary>,
    /// Notes on skipped rows, excluded algorithms and combined conditions.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct CollectiveSummary {
    pub name: String,
    pub measured_layout_count: usize,
    pub rule_count: usize,
    pub fitted: Regrets,
    pub held_out: Option<(HoldoutDimension, Regrets)>,
}

impl FitSummary {
    fn compute_total(&self) -> CollectiveSummary {
        let summaries = || self.collectives.iter();
        let held_out = summaries().filter_map(|summary| summary.held_out.clone());
        CollectiveSummary {
            name: "all".to_owned(),
            measured_layout_count: summaries()
                .map(|summary| summary.measured_layout_count)
                .sum(),
            rule_count: summaries().map(|summary| summary.rule_count).sum(),
            fitted: summaries()
                .map(|summary| &summary.fitted)
                .fold(Regrets::default(), Regrets::merge),
            held_out: held_out.reduce(|total, next| (total.0, total.1.merge(&next.1))),
        }
    }
}

impl fmt::Display for FitSummary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (row_count, objective) = (self.row_count, self.objective);
        writeln!(
            f,
            "Fitted {row_count} rows. Regret is {objective} divided by the best in the same cell (geometric mean)."
        )?;
        let mut table = TextTable::new(&[
            ("collective", Left),
            ("layouts", Right),
            ("rules", Right),
            ("default", Right),
            ("table", Right),
            ("cross-validated (p95)", Right),
        ]);
        let total = (self.collectives.len() > 1).then(|| self.compute_total());
        for summary in self.collectives.iter().chain(&total) {
            let held_out = summary
                .held_out
                .as_ref()
                .map_or(&[][..], |(_, regrets)| &regrets.table);
            let p95 = compute_quantile(held_out.iter().copied(), 0.95)
                .map(|log| format!(" ({:.2})", log.exp()));
            table.add_row(&[
                &summary.name,
                &summary.measured_layout_count,
                &summary.rule_count,
                &format_mean_regret(&summary.fitted.default),
                &format_mean_regret(&summary.fitted.table),
                &(format_mean_regret(held_out) + &p95.unwrap_or_default()),
            ]);
        }
        write!(f, "{table}")?;
        let held_out = self
            .collectives
            .iter()
            .filter_map(|summary| summary.held_out.as_ref());
        let dimensions = held_out
            .filter(|(_, regrets)| !regrets.table.is_empty())
            .map(|(dimension, _)| dimension.to_string())
            .unique()
            .join(" or ");
        if !dimensions.is_empty() {
            writeln!(
                f,
                "Cross-validated regret is computed on held-out {dimensions}."
            )?;
        }
        self.notes
            .iter()
            .try_for_each(|note| writeln!(f, "note: {note}"))
    }
}

fn format_mean_regret(log_regrets: &[f64]) -> String {
    if log_regrets.is_empty() {
        return "-".to_owned();
    }
    let mean = compute_geometric_mean(log_regrets.iter().map(|log| log.exp()));
    format!("{mean:.3}")
}
