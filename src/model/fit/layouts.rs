//! Builds the rules for every layout in the results, and for unmeasured layouts where the nearest
//! layout's rules are inadequate.

use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;

use super::dataset::CollectiveDataset;
use super::prediction::{LayoutPrediction, LossPredictor};
use super::rules::build_rules;
use crate::collectives::algorithm_id::AlgorithmId;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::{
    ExtrapolationLimit, LayoutRules, Rule, compute_layout_distance, find_rule,
};

/// The maximum mean increase in log loss at which a layout reuses the nearest layout's rules.
const MAX_MEAN_EXCESS_LOSS: f64 = 0.01;

pub fn build_layout_rules(
    predictor: &LossPredictor,
    limit: ExtrapolationLimit,
) -> Vec<LayoutRules> {
    let names = &predictor.collective_data.algorithms;
    let known_layouts = predictor.list_layouts();
    let predict = |layout_size: LayoutSize| {
        let prediction = predictor.predict_layout(layout_size);
        let mut rules = build_rules(&prediction, names);
        if !predictor.has_default {
            rules.iter_mut().for_each(|rule| rule.speedups.clear());
        }
        let is_measured = known_layouts.get(&layout_size) == Some(&true);
        (
            LayoutRules {
                layout_size,
                is_measured,
                rules,
            },
            prediction,
        )
    };
    let mut layouts: Vec<_> = known_layouts
        .par_iter()
        .map(|(&layout_size, _)| predict(layout_size).0)
        .collect();
    let mut pending: Vec<_> = list_unmeasured_layouts(&known_layouts, limit)
        .into_par_iter()
        .map(predict)
        .collect();
    // Iterate to a fixed point: an added layout can become the nearest to one that was skipped.
    loop {
        let previous_count = layouts.len();
        pending.retain(|(layout, prediction)| {
            let nearest = limit.find_nearest_layout(&layouts, layout.layout_size);
            let can_skip = nearest.is_none_or(|other| {
                can_reuse_rules(
                    &other.rules,
                    &layout.rules,
                    prediction,
                    predictor.collective_data,
                )
            });
            layouts.extend((!can_skip).then(|| layout.clone()));
            can_skip
        });
        if layouts.len() == previous_count {
            break;
        }
    }
    layouts.sort_by_key(|layout| layout.layout_size);
    layouts
}

/// Lists representative unmeasured layouts within `limit`, nearest to the measured ones first. Rank
/// counts are 2^k and 3 * 2^(k-1), on a single node and at the measured ranks per node.
fn list_unmeasured_layouts(
    known_layouts: &BTreeMap<LayoutSize, bool>,
    limit: ExtrapolationLimit,
) -> Vec<LayoutSize> {
    let measured = known_layouts
        .iter()
        .filter(|entry| *entry.1)
        .map(|entry| *entry.0)
        .collect_vec();
    let ranks_per_node_values = measured
        .iter()
        .filter(|layout| layout.node_count > 1)
        .map(|layout| layout.ranks_per_node);
    let ranks_per_node_values = ranks_per_node_values
        .sorted()
        .rev()
        .unique_by(|ranks_per_node| (ranks_per_node.ilog2(), ranks_per_node.is_power_of_two()))
        .collect_vec();
    let rank_counts = (1..u32::BITS - 1).flat_map(|power| [1 << power, 3 << (power - 1)]);
    let layouts = rank_counts.flat_map(|rank_count: u32| {
        let ranks_per_node_values = ranks_per_node_values
            .iter()
            .copied()
            .filter(move |&ranks_per_node| ranks_per_node < rank_count)
            .chain([rank_count]);
        ranks_per_node_values.map(move |ranks_per_node| LayoutSize {
            node_count: rank_count.div_ceil(ranks_per_node),
            ranks_per_node,
            rank_count,
        })
    });
    let distance_to_measured = |layout: LayoutSize| {
        measured
            .iter()
            .map(|&other| compute_layout_distance(other, layout))
            .fold(f64::MAX, f64::min)
    };
    let candidates = layouts.filter(|&layout| {
        !known_layouts.contains_key(&layout) && limit.covers(measured.iter().copied(), layout)
    });
    candidates
        .sorted_by_cached_key(|&layout| distance_to_measured(layout).to_bits())
        .collect()
}

/// Returns whether `nearest_rules` ranks no algorithm that `prediction` expects to be slower than
/// the default, and is within [`MAX_MEAN_EXCESS_LOSS`] of `best_rules`, overall and for each
/// provider.
fn can_reuse_rules(
    nearest_rules: &[Rule],
    best_rules: &[Rule],
    prediction: &LayoutPrediction,
    collective_data: &CollectiveDataset,
) -> bool {
    let loss = |name: &AlgorithmId, size_index: usize| {
        let loss = collective_data
            .find_algorithm(name)
            .and_then(|algorithm| prediction.get_loss(algorithm, size_index));
        loss.unwrap_or(f64::INFINITY)
    };
    let ranking = |rules, size_index: usize| {
        find_rule(rules, prediction.sizes[size_index])
            .into_iter()
            .flat_map(|rule| &rule.ranking)
    };
    let size_indices = || 0..prediction.sizes.len();
    let is_safe = size_indices().all(|size_index| {
        ranking(nearest_rules, size_index).all(|name| loss(name, size_index) <= 0.0)
    });

    let providers = best_rules
        .iter()
        .flat_map(|rule| &rule.ranking)
        .map(|name| Some(name.provider()));
    is_safe
        && providers.unique().chain([None]).all(|provider| {
            let is_usable =
                |name: &&AlgorithmId| provider.is_none_or(|provider| name.provider() == provider);
            let first_choice_loss = |rules, size_index| {
                ranking(rules, size_index)
                    .find(is_usable)
                    .map_or(0.0, |name| loss(name, size_index))
            };
            let excess: f64 = size_indices()
                .map(|size_index| {
                    first_choice_loss(nearest_rules, size_index)
                        - first_choice_loss(best_rules, size_index)
                })
                .sum();
            excess < MAX_MEAN_EXCESS_LOSS * prediction.sizes.len() as f64
        })
}
