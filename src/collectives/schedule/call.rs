//! The arguments of a collective call and the locations of its input and output.

use super::{BufferKind, Span};
use crate::collectives::collective::{BufferSize, Collective};
use crate::collectives::layout::Layout;

/// One rank's arguments to a collective. All fields except `rank` and `in_place` are equal on all
/// ranks, so a schedule's messages must not depend on `in_place`.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub collective: Collective,
    pub layout: &'a Layout,
    pub rank: usize,
    /// The element count of the full vector for allreduce, reduce, bcast and reduce_scatter, and of
    /// one rank's block for the other collectives.
    pub count: usize,
    /// 1 except in reductions, because ranks may describe the same bytes with different datatypes.
    pub element_bytes: usize,
    pub root: usize,
    /// `MPI_IN_PLACE`. A rooted collective ignores it on non-root ranks.
    pub in_place: bool,
    /// For reduce_scatter, the start offset of each rank's block, followed by `count`. `None`
    /// selects the even partition of [`Span::block`].
    pub block_offsets: Option<&'a [usize]>,
}

impl<'a> Call<'a> {
    /// Creates an out-of-place call on 1-byte elements, with `rank` and `root` set to 0.
    pub fn new(collective: Collective, layout: &'a Layout, count: usize) -> Self {
        Self {
            collective,
            layout,
            rank: 0,
            count,
            element_bytes: 1,
            root: 0,
            in_place: false,
            block_offsets: None,
        }
    }

    pub fn rank_count(&self) -> usize {
        self.layout.rank_count()
    }

    pub fn is_root(&self) -> bool {
        self.rank == self.root
    }

    /// The message size used as a key in results and tables.
    pub fn bytes(&self) -> usize {
        self.count * self.element_bytes
    }

    /// This rank's input. For an in-place call it is in the output buffer.
    pub fn input(&self) -> Span {
        use Collective::*;
        let len = match self.collective {
            Bcast | Scatter if !self.is_root() => 0,
            Bcast => self.count,
            _ => self.compute_len(self.collective.properties().input),
        };
        match self.collective {
            Bcast => Span::from_start(BufferKind::Output, len),
            Scatter => Span::from_start(BufferKind::Input, len),
            _ if !self.is_in_place_on_rank() => Span::from_start(BufferKind::Input, len),
            Allgather | Gather => self.output().block(self.rank, self.rank_count()),
            _ => Span::from_start(BufferKind::Output, len),
        }
    }

    /// This rank's result. At the root of an in-place scatter it is the root's input block.
    pub fn output(&self) -> Span {
        use Collective::*;
        let len = match self.collective {
            Reduce | Gather if !self.is_root() => 0,
            Scatter if self.is_in_place_on_rank() => {
                return self.get_rank_block(self.input(), self.rank);
            }

            ReduceScatter => self.get_rank_block(self.input(), self.rank).len,
            _ => self.compute_len(self.collective.properties().output),
        };
        Span::from_start(BufferKind::Output, len)
    }

    fn compute_len(&self, size: BufferSize) -> usize {
        size.scale(self.count as u64, self.rank_count() as u64) as usize
    }

    /// Returns the block of the full `vector` that belongs to `rank`.
    pub fn get_rank_block(&self, vector: Span, rank: usize) -> Span {
        match self.block_offsets {
            Some(offsets) => vector.slice(offsets[rank]..offsets[rank + 1]),
            None => vector.block(rank, self.rank_count()),
        }
    }

    /// The minimum length of the caller's `buffer`, in elements.
    pub fn buffer_len(&self, buffer: BufferKind) -> usize {
        let spans = [self.input(), self.output()].into_iter();
        let ends = spans.filter(|span| span.buffer == buffer).map(Span::end);
        ends.max().unwrap_or(0)
    }

    /// Whether `in_place` is set and applies to this rank.
    pub fn is_in_place_on_rank(&self) -> bool {
        self.in_place && (self.is_root() || !self.collective.has_root())
    }
}
