//! Ordered subsets of a communicator's ranks, with ring indexing.

use std::sync::Arc;

use crate::collectives::schedule::OperandSide;

/// Maps the member indices `0..size`, which algorithms use, to communicator ranks.
#[derive(Clone)]
pub struct RankGroup {
    pub size: usize,
    pub local_index: usize,
    index_to_rank: Arc<dyn Fn(usize) -> usize + Send + Sync>,
}

impl RankGroup {
    pub fn new(
        size: usize,
        local_index: usize,
        index_to_rank: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        Self {
            size,
            local_index,
            index_to_rank: Arc::new(index_to_rank),
        }
    }

    pub fn from_ranks(ranks: Vec<usize>, local_index: usize) -> Self {
        Self::new(ranks.len(), local_index, move |index| ranks[index])
    }

    /// Creates a subgroup. `to_parent_index` maps its indices to those of this group.
    pub fn make_subgroup(
        &self,
        size: usize,
        local_index: usize,
        to_parent_index: impl Fn(usize) -> usize + Send + Sync + 'static,
    ) -> Self {
        let parent = self.clone();
        Self::new(size, local_index, move |index| {
            parent.get_rank(to_parent_index(index))
        })
    }

    /// Renumbers the members cyclically so that `first` has index 0.
    pub fn rotate_to(&self, first: usize) -> Self {
        let size = self.size;
        self.make_subgroup(size, self.index_before(first), move |index| {
            (index + first) % size
        })
    }

    #[inline]
    pub fn get_rank(&self, index: usize) -> usize {
        (self.index_to_rank)(index)
    }

    /// Returns `(local_index + distance) % size`.
    #[inline]
    pub fn index_after(&self, distance: usize) -> usize {
        self.wrap_index(self.local_index + self.wrap_index(distance))
    }

    #[inline]
    pub fn index_before(&self, distance: usize) -> usize {
        self.wrap_index(self.local_index + self.size - self.wrap_index(distance))
    }

    /// Returns `index % size`, avoiding the division when `index < 2 * size`.
    #[inline]
    fn wrap_index(&self, index: usize) -> usize {
        match index.checked_sub(self.size) {
            None => index,
            Some(wrapped) if wrapped < self.size => wrapped,
            Some(wrapped) => wrapped % self.size,
        }
    }

    /// Returns the operand side for data from `peer` that preserves the group's order.
    pub fn get_operand_side(&self, peer: usize) -> OperandSide {
        if peer < self.local_index {
            OperandSide::Left
        } else {
            OperandSide::Right
        }
    }
}
