//! Looks up the rule for a call. `select`, the runtime and the exporters all use this lookup.

use serde::{Deserialize, Serialize};

use super::{LayoutRules, Rule, Table};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::layout::LayoutSize;

/// The maximum factors by which a table extrapolates beyond its measured layouts. It never
/// extrapolates between single-node and multi-node layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExtrapolationLimit {
    #[serde(rename = "nodes")]
    pub node_factor: u32,
    #[serde(rename = "ranks_per_node")]
    pub ranks_per_node_factor: u32,
}

impl Default for ExtrapolationLimit {
    fn default() -> Self {
        Self {
            node_factor: 16,
            ranks_per_node_factor: 2,
        }
    }
}

impl ExtrapolationLimit {
    /// Returns whether `requested` is within the limit of the `measured` layouts.
    pub fn covers(
        self,
        measured: impl IntoIterator<Item = LayoutSize>,
        requested: LayoutSize,
    ) -> bool {
        let comparable: Vec<LayoutSize> = (measured.into_iter())
            .filter(|&layout| have_same_locality(layout, requested))
            .collect();
        let is_within_factor = |count: fn(&LayoutSize) -> u32, factor: u32| {
            let (requested, counts) = (count(&requested), || comparable.iter().map(count));
            counts().any(|count| count <= requested.saturating_mul(factor))
                && counts().any(|count| requested <= count.saturating_mul(factor))
        };
        // On few nodes, most algorithms have the same schedule, so such results extrapolate poorly.
        let max_node_count = comparable
            .iter()
            .map(|layout| layout.node_count)
            .max()
            .unwrap_or(0);
        let max_node_factor = (max_node_count.saturating_mul(max_node_count) / 2).max(1);
        is_within_factor(
            |layout| layout.node_count,
            self.node_factor.min(max_node_factor),
        ) && is_within_factor(|layout| layout.ranks_per_node, self.ranks_per_node_factor)
    }

    /// Returns the element of `layouts` nearest to `layout_size`; `None` beyond the limit.
    pub fn find_nearest_layout(
        self,
        layouts: &[LayoutRules],
        layout_size: LayoutSize,
    ) -> Option<&LayoutRules> {
        let measured = layouts.iter().filter(|layout| layout.is_measured);
        if !self.covers(measured.map(|layout| layout.layout_size), layout_size) {
            return None;
        }
        let comparable = layouts
            .iter()
            .filter(|layout| have_same_locality(layout.layout_size, layout_size));
        // Prefer a power-of-two match: many algorithms need extra steps, or cannot run, otherwise.
        let sort_key = |layout: &LayoutRules| {
            let is_power_of_two_mismatch = layout.layout_size.rank_count.is_power_of_two()
                != layout_size.rank_count.is_power_of_two();
            (
                is_power_of_two_mismatch,
                compute_layout_distance(layout.layout_size, layout_size).to_bits(),
            )
        };
        comparable.min_by_key(|layout| sort_key(layout))
    }
}

/// Returns whether both layouts are single-node or both are multi-node.
fn have_same_locality(a: LayoutSize, b: LayoutSize) -> bool {
    (a.node_count == 1) == (b.node_count == 1)
}

/// Returns the multiplicative distance between two layouts, which is 1 if they are equal.
pub fn compute_layout_distance(a: LayoutSize, b: LayoutSize) -> f64 {
    // Avoid logarithms: every rank must get a bit-identical result, regardless of its libm.
    let ratio = |a: u32, b: u32| f64::from(a.max(b)) / f64::from(a.min(b).max(1));

    let node_ratios = ratio(a.node_count, b.node_count) * ratio(a.ranks_per_node, b.ranks_per_node);
    (node_ratios * ratio(a.rank_count, b.rank_count)).sqrt()
}

/// Returns the rule for a message of size `bytes`. `rules` must be sorted by `from_bytes`.
pub fn find_rule(rules: &[Rule], bytes: u64) -> Option<&Rule> {
    rules[..rules.partition_point(|rule| rule.from_bytes <= bytes)].last()
}

impl Table {
    /// Returns the layout whose rules apply to `layout_size`; `None` beyond the extrapolation
    /// limit.
    pub fn find_layout(&self, collective: &str, layout_size: LayoutSize) -> Option<&LayoutRules> {
        self.extrapolation_limit
            .find_nearest_layout(self.collectives.get(collective)?, layout_size)
    }

    /// Returns the rules for a communicator, sorted by size; `None` if the library default applies.
    pub fn find_rules(&self, collective: &str, layout_size: LayoutSize) -> Option<&[Rule]> {
        Some(&self.find_layout(collective, layout_size)?.rules)
    }

    /// Returns the top-ranked algorithm for a call.
    pub fn select(&self, collective: &str, layout_size: LayoutSize, bytes: u64) -> &str {
        let rule = self
            .find_rules(collective, layout_size)
            .and_then(|rules| find_rule(rules, bytes));
        rule.and_then(|rule| rule.ranking.first())
            .map_or(DEFAULT, |name| name)
    }
}
