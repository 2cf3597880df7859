//! Represents exported rules independently of file syntax: by collective, node distribution, rank
//! count and message size.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::runtime::library::LibraryAlgorithm;

/// The rules of all tuned collectives.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExportPlan {
    /// A communicator uses the first group whose distribution matches it.
    pub collectives: BTreeMap<Collective, Vec<RuleGroup>>,
    /// The layouts that the table was measured on.
    #[serde(rename = "measured")]
    pub measured_layouts: Vec<LayoutSize>,
}

/// A condition on how a communicator's ranks are distributed over nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeDistribution {
    OneNode,
    /// The mean number of ranks per node is at most this value.
    PerNodeUpTo(u32),
    Exactly(LayoutSize),
    Any,
}

impl NodeDistribution {
    pub fn matches(self, layout: LayoutSize) -> bool {
        match self {
            Self::OneNode => layout.node_count == 1,
            Self::PerNodeUpTo(max_ranks_per_node) => {
                layout.rank_count <= max_ranks_per_node.saturating_mul(layout.node_count)
            }
            Self::Exactly(expected) => {
                (expected.node_count, expected.rank_count) == (layout.node_count, layout.rank_count)
            }
            Self::Any => true,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleGroup {
    #[serde(rename = "spread")]
    pub distribution: NodeDistribution,
    /// Ascending; the first starts at 1 rank.
    #[serde(rename = "bands")]
    pub rank_ranges: Vec<RankCountRange>,
}

/// The rules from `min_rank_count` up to the start of the next range.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankCountRange {
    #[serde(rename = "from_ranks")]
    pub min_rank_count: u32,
    /// Ascending; the first starts at size 0.
    #[serde(rename = "ranges")]
    pub size_ranges: Vec<MessageSizeRange>,
}

/// The algorithm from `min_size` up to the start of the next range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MessageSizeRange {
    /// In the library's size convention.
    #[serde(rename = "from_size")]
    pub min_size: u64,
    /// `None` selects the library's built-in rules.
    #[serde(rename = "choice")]
    pub algorithm: Option<LibraryAlgorithm>,
}

impl RankCountRange {
    pub fn untuned(min_rank_count: u32) -> Self {
        let size_ranges = vec![MessageSizeRange {
            min_size: 0,
            algorithm: None,
        }];
        Self {
            min_rank_count,
            size_ranges,
        }
    }

    pub fn is_tuned(&self) -> bool {
        self.size_ranges
            .iter()
            .any(|range| range.algorithm.is_some())
    }

    /// Yields each size range with its inclusive maximum, which is `None` for the last.
    pub fn iter_size_ranges(&self) -> impl Iterator<Item = (&MessageSizeRange, Option<u64>)> {
        let upper_bounds = self
            .size_ranges
            .iter()
            .skip(1)
            .map(|next| Some(next.min_size - 1));
        self.size_ranges.iter().zip(upper_bounds.chain([None]))
    }
}

impl RuleGroup {
    /// Yields each rank range with its inclusive maximum, which is `None` for the last.
    pub fn iter_rank_ranges(&self) -> impl Iterator<Item = (&RankCountRange, Option<u32>)> {
        let upper_bounds = self
            .rank_ranges
            .iter()
            .skip(1)
            .map(|next| Some(next.min_rank_count - 1));
        self.rank_ranges.iter().zip(upper_bounds.chain([None]))
    }
}

/// The indices of a rule's group, rank range and size range.
pub type RuleIndex = (usize, usize, usize);

impl ExportPlan {
    pub fn locate_rule(
        &self,
        collective: Collective,
        layout: LayoutSize,
        size: u64,
    ) -> Option<RuleIndex> {
        let mut groups = self.collectives.get(&collective)?.iter();
        let (group_index, group) =
            groups.find_position(|group| group.distribution.matches(layout))?;
        let rank_index = (group.rank_ranges.iter())
            .rposition(|rank_range| rank_range.min_rank_count <= layout.rank_count)?;
        let size_ranges = &group.rank_ranges[rank_index].size_ranges;
        let size_index = size_ranges
            .iter()
            .rposition(|range| range.min_size <= size)?;
        Some((group_index, rank_index, size_index))
    }

    pub fn get_rank_range(
        &self,
        collective: Collective,
        (group_index, rank_index, _): RuleIndex,
    ) -> &RankCountRange {
        &self.collectives[&collective][group_index].rank_ranges[rank_index]
    }

    pub fn get_algorithm(
        &self,
        collective: Collective,
        rule_index: RuleIndex,
    ) -> Option<&LibraryAlgorithm> {
        self.get_rank_range(collective, rule_index).size_ranges[rule_index.2]
            .algorithm
            .as_ref()
    }

    /// Resets a size range to the built-in rules. Indices stay valid until [`Self::simplify`].
    pub fn remove_rule(
        &mut self,
        collective: Collective,
        (group_index, rank_index, size_index): RuleIndex,
    ) {
        if let Some(groups) = self.collectives.get_mut(&collective) {
            groups[group_index].rank_ranges[rank_index].size_ranges[size_index].algorithm = None;
        }
    }

    /// Yields the algorithm of each tuned size range of `collective`.
    pub fn iter_algorithms(
        &self,
        collective: Collective,
    ) -> impl Iterator<Item = &LibraryAlgorithm> {
        let groups = self.collectives.get(&collective).into_iter().flatten();
        let size_ranges = groups
            .flat_map(|group| &group.rank_ranges)
            .flat_map(|rank_range| &rank_range.size_ranges);
        size_ranges.filter_map(|range| range.algorithm.as_ref())
    }

    /// Merges equal adjacent ranges, and removes collectives without a tuned range.
    pub fn simplify(&mut self) {
        for group in self.collectives.values_mut().flatten() {
            for rank_range in &mut group.rank_ranges {
                (rank_range.size_ranges).dedup_by(|next, range| next.algorithm == range.algorithm);
            }
            group
                .rank_ranges
                .dedup_by(|next, rank_range| next.size_ranges == rank_range.size_ranges);
        }
        (self.collectives).retain(|_, groups| {
            groups
                .iter()
                .flat_map(|group| &group.rank_ranges)
                .any(RankCountRange::is_tuned)
        });
    }
}
