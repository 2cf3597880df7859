//! Computes a table's regret on its training cells, and by k-fold cross-validation.

use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;
use strum::Display;

use super::dataset::{CollectiveDataset, ConditionDataset, DEFAULT_INDEX, DataPoint};
use super::kernel::subsample_evenly;
use super::prediction::LossPredictor;
use super::rules::build_rules;
use crate::collectives::table::{ExtrapolationLimit, Rule, find_rule};

const MAX_FOLDS: usize = 4;

/// The maximum number of layouts on which one fold is scored.
const MAX_HELD_OUT_LAYOUTS: usize = 16;

/// Log regret per cell: the logarithm of the chosen algorithm's objective divided by the cell's
/// best.
#[derive(Clone, Debug, Default)]
pub struct Regrets {
    pub table: Vec<f64>,
    pub default: Vec<f64>,
}

impl Regrets {
    /// Adds the cells of one layout in which the default and at least one other algorithm were
    /// measured. The table is scored by the first algorithm in the ranking that was measured in the
    /// cell.
    pub(super) fn add_layout(
        &mut self,
        points: &[DataPoint],
        rules: &[Rule],
        collective_data: &CollectiveDataset,
    ) {
        for point in points
            .iter()
            .filter(|point| point.iter_estimates().count() > 1)
        {
            let Some((default, best)) = point.get_estimate(DEFAULT_INDEX).zip(point.find_min_log())
            else {
                continue;
            };
            let mut ranking = find_rule(rules, point.bytes)
                .into_iter()
                .flat_map(|rule| &rule.ranking);
            let chosen =
                ranking.find_map(|name| point.get_estimate(collective_data.find_algorithm(name)?));
            self.table.push(chosen.unwrap_or(default).log - best);
            self.default.push(default.log - best);
        }
    }

    pub(super) fn merge(mut self, other: &Self) -> Self {
        self.table.extend(&other.table);
        self.default.extend(&other.default);
        self
    }
}

/// The dimension that cross-validation holds out: the first variant with several measured values.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
pub enum HoldoutDimension {
    #[strum(to_string = "node counts")]
    Nodes,
    #[strum(to_string = "rank counts")]
    Ranks,
    #[strum(to_string = "sizes")]
    Sizes,
}

impl HoldoutDimension {
    fn get_value(self, point: &DataPoint) -> u64 {
        match self {
            Self::Nodes => point.layout.node_count.into(),
            Self::Ranks => point.layout.rank_count.into(),
            Self::Sizes => point.bytes,
        }
    }
}

/// Assigns the values of the holdout dimension to folds round-robin. The smallest is never held
/// out, because tables are extrapolated to larger scales, not to smaller ones.
pub fn cross_validate(
    collective_data: &CollectiveDataset,
    limit: ExtrapolationLimit,
) -> Option<(HoldoutDimension, Regrets)> {
    let measured_points = || {
        collective_data
            .datasets
            .iter()
            .flat_map(|dataset| &dataset.points)
            .filter(|point| point.is_measured())
    };
    let (dimension, values) = [
        HoldoutDimension::Nodes,
        HoldoutDimension::Ranks,
        HoldoutDimension::Sizes,
    ]
    .into_iter()
    .find_map(|dimension| {
        let mut values = measured_points()
            .map(|point| dimension.get_value(point))
            .sorted()
            .dedup()
            .collect_vec();
        // Single-node results do not predict multi-node layouts.
        values.retain(|&value| dimension != HoldoutDimension::Nodes || value > 1);
        (values.len() > 1).then_some((dimension, values))
    })?;
    let fold_by_value: BTreeMap<_, _> = values[1..]
        .iter()
        .copied()
        .zip((0..MAX_FOLDS).cycle())
        .collect();
    let compute_fold_regrets = |fold| {
        score_fold(collective_data, limit, |point| {
            fold_by_value.get(&dimension.get_value(point)) == Some(&fold)
        })
    };
    let folds: Vec<_> = (0..fold_by_value.len().min(MAX_FOLDS))
        .into_par_iter()
        .map(compute_fold_regrets)
        .collect();
    Some((
        dimension,
        folds.iter().fold(Regrets::default(), Regrets::merge),
    ))
}

fn score_fold(
    collective_data: &CollectiveDataset,
    limit: ExtrapolationLimit,
    is_held_out: impl Fn(&DataPoint) -> bool,
) -> Regrets {
    let make_subset = |dataset: &ConditionDataset, held_out: bool| ConditionDataset {
        conditions: dataset.conditions.clone(),
        points: dataset
            .points
            .iter()
            .filter(|point| is_held_out(point) == held_out)
            .cloned()
            .collect(),
    };
    let [training, held_out] = [false, true].map(|held_out| {
        collective_data
            .datasets
            .iter()
            .map(|dataset| make_subset(dataset, held_out))
            .collect_vec()
    });
    let mut regrets = Regrets::default();
    let Some(predictor) = LossPredictor::new(collective_data, &training) else {
        return regrets;
    };
    let training_layouts = predictor.list_layouts();
    let layouts = held_out
        .iter()
        .flat_map(ConditionDataset::group_by_layout)
        .map(|points| points[0].layout)
        .sorted()
        .dedup()
        .collect_vec();
    for &layout in subsample_evenly(&layouts, MAX_HELD_OUT_LAYOUTS) {
        let is_covered = limit.covers(training_layouts.keys().copied(), layout);
        let rules = if is_covered {
            build_rules(
                &predictor.predict_layout(layout),
                &collective_data.algorithms,
            )
        } else {
            Vec::new()
        };
        for dataset in &held_out {
            regrets.add_layout(dataset.get_layout_points(layout), &rules, collective_data);
        }
    }
    regrets
}
