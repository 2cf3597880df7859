//! Trees in which ranks are assigned to positions by arrival time.

use std::ops::Range;

use super::ArrivalEstimates;
use crate::collectives::algorithms::primitives::group::RankGroup;
use crate::collectives::algorithms::primitives::partition::CyclicRange;
use crate::collectives::algorithms::primitives::tree_shapes::TreeShape;
use crate::collectives::schedule::Span;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TreeDirection {
    FromRoot,
    ToRoot,
}

/// One rank's view of a tree with the root at index 0. Earlier ranks get the indices whose parent
/// edges are used first.
pub struct SortedTree {
    pub group: RankGroup,
    pub parent: Option<usize>,
    /// The indices of this rank and its descendants.
    pub subtree: Range<usize>,
    /// The children's subtrees, in transfer order.
    pub child_subtrees: Vec<Range<usize>>,
}

impl SortedTree {
    pub fn star(
        estimates: &ArrivalEstimates,
        rank: usize,
        root: usize,
        direction: TreeDirection,
    ) -> Self {
        let levels = (1..estimates.order().len()).map(|index| (index..index + 1).step_by(1));
        Self::new(TreeShape::Star, levels, estimates, [rank, root], direction)
    }

    /// Early ranks are the roots of the largest subtrees in a scatter, and the leaves in a gather.
    pub fn binomial(
        estimates: &ArrivalEstimates,
        rank: usize,
        root: usize,
        direction: TreeDirection,
    ) -> Self {
        let rank_count = estimates.order().len();
        let levels =
            (0..=rank_count.ilog2()).map(|level| (1 << level..rank_count).step_by(2 << level));
        Self::new(
            TreeShape::Knomial(2),
            levels,
            estimates,
            [rank, root],
            direction,
        )
    }

    /// `levels` groups the indices by the step in which they send to their parents in a gather.
    fn new(
        shape: TreeShape,
        levels: impl DoubleEndedIterator<Item: Iterator<Item = usize>>,
        estimates: &ArrivalEstimates,
        [rank, root]: [usize; 2],
        direction: TreeDirection,
    ) -> Self {
        let indices: Vec<_> = match direction {
            TreeDirection::FromRoot => levels.rev().flatten().collect(),
            TreeDirection::ToRoot => levels.flatten().collect(),
        };
        let mut ranks = vec![root; indices.len() + 1];
        let others = estimates.order().iter().filter(|&&other| other != root);
        for (index, &other) in indices.into_iter().zip(others) {
            ranks[index] = other;
        }
        let local_index = ranks.iter().take_while(|&&other| other != rank).count();
        let group = RankGroup::from_ranks(ranks, local_index);
        let tree = shape.make_tree(&group, 0);
        let to_range = |range: CyclicRange| range.first..range.first + range.len;
        let mut child_subtrees: Vec<_> = tree
            .children
            .iter()
            .map(|&(_, range)| to_range(range))
            .collect();
        if direction == TreeDirection::ToRoot {
            child_subtrees.reverse();
        }
        Self {
            parent: tree.parent.map(|index| group.get_rank(index)),
            subtree: to_range(tree.subtree),
            child_subtrees,
            group,
        }
    }

    /// Returns the communicator rank of the root of `subtree`.
    pub fn get_child_rank(&self, subtree: &Range<usize>) -> usize {
        self.group.get_rank(subtree.start)
    }

    /// Returns the blocks of `subtree` within `data`, which holds the blocks of this rank's
    /// subtree.
    pub fn get_child_blocks(&self, data: Span, subtree: &Range<usize>) -> Span {
        let first = self.subtree.start;
        data.blocks(
            subtree.start - first..subtree.end - first,
            self.subtree.len(),
        )
    }
}
