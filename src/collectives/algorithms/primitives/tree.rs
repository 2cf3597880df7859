//! Broadcast, reduce, scatter, gather and barrier on an arbitrary tree.

use std::ops::Range;

use super::group::RankGroup;
use super::group_call::GroupCall;
use super::partition::CyclicRange;
use crate::collectives::schedule::{BufferKind, Schedule, Span};

/// One member's parent and children. A broadcast sends to the children in order, and a reduction
/// receives from them in reverse order.
#[derive(Clone)]
pub struct TreeNeighbors {
    pub parent: Option<usize>,
    pub children: Vec<usize>,
}

/// One member's view of a tree in which every subtree is a [`CyclicRange`], as scatter and gather
/// require.
pub struct ContiguousTree {
    pub parent: Option<usize>,
    /// This member and its descendants.
    pub subtree: CyclicRange,
    pub children: Vec<(usize, CyclicRange)>,
}

impl TreeNeighbors {
    pub fn map_indices(self, map_index: impl Fn(usize) -> usize) -> Self {
        Self {
            parent: self.parent.map(&map_index),
            children: self.children.into_iter().map(map_index).collect(),
        }
    }

    pub fn bcast(&self, schedule: &mut Schedule, group: &RankGroup, data: Span) {
        if let Some(parent) = self.parent {
            schedule.receive(group.get_rank(parent), data);
        }
        for &child in &self.children {
            schedule.send(group.get_rank(child), data);
        }
    }

    /// Reduces toward the root and returns the span with the subtree's result: `work`, or `input`
    /// on a leaf. If `work` is empty, scratch space is allocated.
    pub fn reduce(
        &self,
        schedule: &mut Schedule,
        group: &RankGroup,
        input: Span,
        mut work: Span,
    ) -> Span {
        if work.is_empty() && !self.children.is_empty() {
            work = schedule.allocate_scratch(input.len);
        }
        let mut partial = input;
        for &child in self.children.iter().rev() {
            schedule.receive_reduce(
                group.get_rank(child),
                group.get_operand_side(child),
                partial,
                work,
            );
            partial = work;
        }
        if let Some(parent) = self.parent {
            schedule.send(group.get_rank(parent), partial);
        }
        partial
    }

    /// Stores the result in the root's `output`. Other members may use `output` as a work buffer.
    pub fn reduce_to_root(
        &self,
        schedule: &mut Schedule,
        group: &RankGroup,
        input: Span,
        output: Span,
    ) {
        let partial = self.reduce(schedule, group, input, output);
        if self.parent.is_none() {
            schedule.copy(partial, output);
        }
    }

    /// Signals up the tree, runs `at_root` on the root, then signals down the tree.
    pub fn barrier(
        &self,
        schedule: &mut Schedule,
        group: &RankGroup,
        at_root: impl FnOnce(&mut Schedule),
    ) {
        let children = self.children.iter().map(|&child| group.get_rank(child));
        children
            .clone()
            .rev()
            .for_each(|child| schedule.receive_signal(child));
        if !self.children.is_empty() {
            schedule.fence();
        }
        match self.parent {
            Some(parent) => {
                schedule.send_signal(group.get_rank(parent));
                schedule.receive_signal(group.get_rank(parent));
            }
            None => at_root(schedule),
        }
        if !self.children.is_empty() {
            schedule.fence();
        }
        children.for_each(|child| schedule.send_signal(child));
    }
}

/// The buffer in which a member stores the blocks of its subtree.
struct SubtreeBuffer {
    span: Span,
    /// The vector offset stored at the start of `span`. Later offsets wrap around at `vector_len`.
    origin: usize,
    vector_len: usize,
}

impl SubtreeBuffer {
    fn get_span(&self, range: Range<usize>) -> Span {
        if range.is_empty() {
            return Span::EMPTY;
        }
        let start = (range.start + self.vector_len - self.origin) % self.vector_len;
        self.span.slice(start..start + range.len())
    }

    fn list_spans(&self, call: &GroupCall, subtree: CyclicRange) -> impl Iterator<Item = Span> {
        call.partition
            .list_ranges(subtree)
            .map(|range| self.get_span(range))
    }
}

impl ContiguousTree {
    pub fn leaf(parent: Option<usize>, local_index: usize) -> Self {
        Self {
            parent,
            subtree: CyclicRange::single(local_index),
            children: Vec::new(),
        }
    }

    pub fn map_indices(
        self,
        map_index: impl Fn(usize) -> usize,
        map_range: impl Fn(CyclicRange) -> CyclicRange,
    ) -> Self {
        let children = self.children.into_iter();
        Self {
            parent: self.parent.map(&map_index),
            subtree: map_range(self.subtree),
            children: children
                .map(|(child, subtree)| (map_index(child), map_range(subtree)))
                .collect(),
        }
    }

    pub fn neighbors(&self) -> TreeNeighbors {
        TreeNeighbors {
            parent: self.parent,
            children: self.children.iter().map(|&(child, _)| child).collect(),
        }
    }

    /// A non-root member may pass a full vector as `call.input`, to be used as its subtree buffer.
    pub fn scatter(&self, schedule: &mut Schedule, call: &GroupCall) {
        let buffer = self.make_buffer(schedule, call, call.input, call.output);
        if let Some(parent) = self.parent {
            (buffer.list_spans(call, self.subtree))
                .for_each(|into| schedule.receive(call.group.get_rank(parent), into));
        }
        for &(child, subtree) in &self.children {
            (buffer.list_spans(call, subtree))
                .for_each(|data| schedule.send(call.group.get_rank(child), data));
        }
        // In place, the root's block stays in the send buffer.
        if call.output.buffer != BufferKind::Input {
            schedule.copy(
                buffer.get_span(call.partition.get_range(call.group.local_index)),
                call.output,
            );
        }
    }

    /// A non-root member may pass a full vector as `call.output`, to be used as its subtree buffer.
    pub fn gather(&self, schedule: &mut Schedule, call: &GroupCall) {
        let buffer = self.make_buffer(schedule, call, call.output, call.input);
        schedule.copy(
            call.input,
            buffer.get_span(call.partition.get_range(call.group.local_index)),
        );
        for &(child, subtree) in self.children.iter().rev() {
            (buffer.list_spans(call, subtree))
                .for_each(|into| schedule.receive(call.group.get_rank(child), into));
        }
        if let Some(parent) = self.parent {
            (buffer.list_spans(call, self.subtree))
                .for_each(|data| schedule.send(call.group.get_rank(parent), data));
        }
    }

    fn make_buffer(
        &self,
        schedule: &mut Schedule,
        call: &GroupCall,
        vector: Span,
        local_block: Span,
    ) -> SubtreeBuffer {
        let first = call.partition.get_range(self.subtree.first).start;
        let (span, origin) = if !vector.is_empty() {
            (vector, 0)
        } else if self.children.is_empty() {
            (local_block, first)
        } else {
            let len = call
                .partition
                .list_ranges(self.subtree)
                .map(|range| range.len())
                .sum();
            (schedule.allocate_scratch(len), first)
        };
        SubtreeBuffer {
            span,
            origin,
            vector_len: call.partition.len,
        }
    }
}
