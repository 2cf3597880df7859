//! Partitions a vector into one block per group member.

use std::ops::Range;
use std::sync::Arc;

/// A range of member or block indices that may wrap around to 0.
#[derive(Clone, Copy, Debug)]
pub struct CyclicRange {
    pub first: usize,
    pub len: usize,
}

impl CyclicRange {
    pub fn new(first: usize, len: usize) -> Self {
        Self { first, len }
    }

    pub fn single(index: usize) -> Self {
        Self::new(index, 1)
    }

    pub fn contains(self, index: usize, size: usize) -> bool {
        (index + size - self.first) % size < self.len
    }
}

#[derive(Clone)]
pub struct BlockPartition {
    /// The total element count.
    pub len: usize,
    block_count: usize,
    boundaries: BlockBoundaries,
}

#[derive(Clone)]
enum BlockBoundaries {
    /// The partition of [`Span::block`](crate::collectives::schedule::Span::block): the first
    /// `remainder` blocks have `base_len + 1` elements.
    Even { base_len: usize, remainder: usize },
    /// The start offset of each block, followed by the total length.
    Offsets(Arc<[usize]>),
}

impl BlockPartition {
    pub fn even(len: usize, block_count: usize) -> Self {
        let (base_len, remainder) = (len / block_count.max(1), len % block_count.max(1));
        Self {
            len,
            block_count,
            boundaries: BlockBoundaries::Even {
                base_len,
                remainder,
            },
        }
    }

    pub fn from_lengths(lengths: impl IntoIterator<Item = usize>) -> Self {
        let lengths = lengths.into_iter();
        let mut offsets = Vec::with_capacity(lengths.size_hint().0 + 1);
        offsets.push(0);
        let mut len = 0;
        for length in lengths {
            len += length;
            offsets.push(len);
        }
        Self {
            len,
            block_count: offsets.len() - 1,
            boundaries: BlockBoundaries::Offsets(offsets.into()),
        }
    }

    /// Returns the element range of block `index`.
    #[inline]
    pub fn get_range(&self, index: usize) -> Range<usize> {
        self.get_offset(index)..self.get_offset(index + 1)
    }

    /// Returns the non-empty element ranges of `blocks`, of which there are two if it wraps around.
    #[inline]
    pub fn list_ranges(&self, blocks: CyclicRange) -> impl Iterator<Item = Range<usize>> + use<> {
        let end = blocks.first + blocks.len;
        let unwrapped = self.get_offset(blocks.first)..self.get_offset(end.min(self.block_count));
        let wrapped = 0..self.get_offset(end.saturating_sub(self.block_count));
        let non_empty = |range: Range<usize>| (!range.is_empty()).then_some(range);
        non_empty(unwrapped).into_iter().chain(non_empty(wrapped))
    }

    #[inline]
    fn get_offset(&self, index: usize) -> usize {
        match &self.boundaries {
            BlockBoundaries::Even {
                base_len,
                remainder,
            } => index * base_len + index.min(*remainder),
            BlockBoundaries::Offsets(offsets) => offsets[index],
        }
    }
}
