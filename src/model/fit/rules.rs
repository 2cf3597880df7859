//! Builds the rules of one layout.
//!
//! A provider is colltune or an MPI library. The runtime can run only colltune's algorithms, and an
//! exporter only its library's, so each rule ranks every provider's best algorithm and fallbacks.

use std::ops::RangeInclusive;

use itertools::Itertools;

use super::dataset::{AlgorithmIndex, DEFAULT_INDEX};
use super::prediction::LayoutPrediction;
use super::thresholds::ThresholdSolver;
use crate::collectives::algorithm_id::AlgorithmId;
use crate::collectives::table::Rule;

const MAX_FAMILIES_PER_PROVIDER: usize = 3;

pub fn build_rules(prediction: &LayoutPrediction, names: &[AlgorithmId]) -> Vec<Rule> {
    let solver = ThresholdSolver::new(prediction);
    let winners = solver.list_winners();
    let by_provider = winners
        .iter()
        .copied()
        .into_group_map_by(|&winner| names[winner].provider());
    let provider_candidates = by_provider
        .into_iter()
        .sorted()
        .map(|(_, candidates)| candidates);
    // Partition the sizes over all winners, then for each provider. Every threshold starts a rule.
    let (mut partitions, mut thresholds) = (Vec::new(), Vec::new());
    for candidates in [winners.clone()]
        .into_iter()
        .chain(provider_candidates)
        .dedup()
    {
        let partition = solver.compute_size_ranges(&candidates, &thresholds);
        thresholds.extend(partition.iter().map(|range| range.0));
        partitions.push(partition);
    }
    let thresholds = thresholds.into_iter().sorted().dedup().collect_vec();
    let build_rule = |(index, &from_bytes): (usize, &u64)| {
        let find_choice = |partition: &Vec<(u64, AlgorithmIndex)>| {
            partition[partition.partition_point(|range| range.0 <= from_bytes) - 1].1
        };
        let chosen = partitions.iter().map(find_choice).collect_vec();
        let last_bytes = thresholds.get(index + 1).map_or(u64::MAX, |next| next - 1);
        let span = RuleSpan::new(&solver, from_bytes..=last_bytes);
        let ranking = span.build_ranking(&chosen, &winners, names);
        let ranked = ranking
            .iter()
            .map(|&algorithm| names[algorithm].as_str())
            .collect_vec();
        Rule {
            speedups: ranking
                .iter()
                .map(|&algorithm| span.compute_speedup(algorithm))
                .collect(),
            ..Rule::new(from_bytes, &ranked)
        }
    };
    let rules = thresholds.iter().enumerate().map(build_rule);
    rules.dedup_by(|a, b| a.ranking == b.ranking).collect()
}

/// The indices of the predicted sizes that are relevant to one rule.
struct RuleSpan<'a> {
    solver: &'a ThresholdSolver<'a>,
    /// The sizes within the rule's range or, if there are none, the two that enclose it.
    inner: RangeInclusive<usize>,
    /// The smallest range of sizes that encloses the rule's range.
    outer: RangeInclusive<usize>,
}

impl<'a> RuleSpan<'a> {
    fn new(solver: &'a ThresholdSolver, bytes: RangeInclusive<u64>) -> Self {
        let sizes = &solver.prediction.sizes;
        let count_below = |bytes: u64| sizes.partition_point(|&size| size < bytes);
        let count_up_to = |bytes: u64| sizes.partition_point(|&size| size <= bytes);
        let outer = count_up_to(*bytes.start()).saturating_sub(1)
            ..=count_below(*bytes.end()).min(sizes.len() - 1);
        let (first, end) = (count_below(*bytes.start()), count_up_to(*bytes.end()));
        let inner = if first < end {
            first..=end - 1
        } else {
            outer.clone()
        };
        Self {
            solver,
            inner,
            outer,
        }
    }

    /// `chosen` holds the overall choice, followed by each provider's choice.
    fn build_ranking(
        &self,
        chosen: &[AlgorithmIndex],
        winners: &[AlgorithmIndex],
        names: &[AlgorithmId],
    ) -> Vec<AlgorithmIndex> {
        if chosen[0] == DEFAULT_INDEX {
            return Vec::new();
        }
        let compare_losses = |a: &AlgorithmIndex, b: &AlgorithmIndex| {
            self.compute_mean_loss(*a)
                .total_cmp(&self.compute_mean_loss(*b))
        };
        let others = chosen[1..]
            .iter()
            .copied()
            .filter(|&algorithm| algorithm != DEFAULT_INDEX);
        let fallbacks = winners
            .iter()
            .copied()
            .filter(|&algorithm| self.wins_throughout(algorithm));
        let ranked = [chosen[0]]
            .into_iter()
            .chain(others.sorted_by(compare_losses))
            .chain(fallbacks.sorted_by(compare_losses));
        let mut ranking: Vec<AlgorithmIndex> = Vec::new();
        for algorithm in ranked.unique_by(|&algorithm| names[algorithm].family_name()) {
            let has_same_provider =
                |&&other: &&AlgorithmIndex| names[other].provider() == names[algorithm].provider();
            if ranking.iter().filter(has_same_provider).count() < MAX_FAMILIES_PER_PROVIDER {
                ranking.push(algorithm);
            }
        }
        // A running minimum per provider keeps its choice ahead of its fallbacks in the sort.
        let sort_key = |algorithm: AlgorithmIndex| {
            let predecessors = ranking
                .iter()
                .take_while_inclusive(|&&other| other != algorithm);
            let predecessors = predecessors
                .filter(|&&other| names[other].provider() == names[algorithm].provider());
            predecessors
                .map(|&other| -self.compute_mean_loss(other))
                .fold(f64::MAX, f64::min)
        };
        let rest = ranking[1..]
            .iter()
            .copied()
            .sorted_by(|&a, &b| sort_key(b).total_cmp(&sort_key(a)));
        [ranking[0]].into_iter().chain(rest).collect()
    }

    fn wins_throughout(&self, algorithm: AlgorithmIndex) -> bool {
        let is_safe = |size_index| {
            self.solver
                .prediction
                .get_loss(algorithm, size_index)
                .is_some_and(|loss| loss <= 0.0)
        };
        self.inner
            .clone()
            .all(|size_index| self.solver.is_significant_win(algorithm, size_index))
            && self.outer.clone().all(is_safe)
    }

    /// Returns the mean loss over the `inner` sizes at which `algorithm` is significantly faster.
    fn compute_mean_loss(&self, algorithm: AlgorithmIndex) -> f64 {
        let wins = self
            .inner
            .clone()
            .filter(|&size_index| self.solver.is_significant_win(algorithm, size_index));
        let losses = wins
            .filter_map(|size_index| self.solver.prediction.get_loss(algorithm, size_index))
            .collect_vec();
        losses.iter().sum::<f64>() / losses.len().max(1) as f64
    }

    fn compute_speedup(&self, algorithm: AlgorithmIndex) -> f64 {
        ((-self.compute_mean_loss(algorithm))
            .exp()
            .min(f64::from(u32::MAX))
            * 100.0)
            .round()
            / 100.0
    }
}
