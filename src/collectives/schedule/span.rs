//! Element ranges within a rank's input, output and scratch buffers.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BufferKind {
    /// The caller's send buffer. Never written.
    Input,
    /// The caller's receive buffer.
    Output,
    /// Temporary storage, undefined at the start of a call.
    Scratch,
}

/// A contiguous range of elements in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub buffer: BufferKind,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub const EMPTY: Self = Self::from_start(BufferKind::Scratch, 0);

    pub const fn from_start(buffer: BufferKind, len: usize) -> Self {
        Self {
            buffer,
            start: 0,
            len,
        }
    }

    pub fn end(self) -> usize {
        self.start + self.len
    }

    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Returns the subspan at `range`, which is relative to `self.start`.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self {
            buffer: self.buffer,
            start: self.start + range.start,
            len: range.len(),
        }
    }

    /// Returns block `index` of a partition into `count` blocks whose lengths differ by at most 1.
    /// Longer blocks come first.
    pub fn block(self, index: usize, count: usize) -> Self {
        self.blocks(index..index + 1, count)
    }

    /// Returns the consecutive [blocks](Span::block) at `indices` as one span.
    pub fn blocks(self, indices: Range<usize>, count: usize) -> Self {
        let (base_len, remainder) = (self.len / count, self.len % count);
        let offset = |index: usize| index * base_len + index.min(remainder);
        self.slice(offset(indices.start)..offset(indices.end))
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer && self.start.max(other.start) < self.end().min(other.end())
    }
}
