//! Splits steps into segments to pipeline copying, reduction and forwarding.

use super::group_call::{GroupCall, UNSEGMENTED};
use crate::collectives::schedule::{Schedule, Span, Step};

/// Adds segment 0 of every step, then segment 1, and so on. A span that one step writes and another
/// accesses must be identical or disjoint in the two. Signals are dropped.
fn interleave_segments(schedule: &mut Schedule, steps: &[Step], segment_len: usize) {
    let len = |step: &Step| step.write_span().len.max(step.read_spans()[0].len);
    let max_len = steps.iter().map(len).max().unwrap_or(0);
    if max_len <= segment_len {
        return steps
            .iter()
            .for_each(|step| add_sliced_step(schedule, step, |span| span));
    }
    let steps = steps.to_vec();
    schedule.repeat(max_len.div_ceil(segment_len), move |index, schedule| {
        for step in &steps {
            add_sliced_step(schedule, step, |span| get_segment(span, index, segment_len));
        }
    });
}

/// Buffers the steps of one round and passes them to [`interleave_segments`].
pub struct Segmenter {
    segment_len: usize,
    buffered_steps: Vec<Step>,
}

impl Segmenter {
    pub fn new(segment_len: usize) -> Self {
        let buffered_steps = Vec::new();
        Self {
            segment_len,
            buffered_steps,
        }
    }

    /// Adds a step with non-empty spans. Without segmentation it goes directly into `schedule`.
    #[inline(always)]
    pub fn add(&mut self, schedule: &mut Schedule, step: Step) {
        match self.segment_len {
            UNSEGMENTED => schedule.push(step),
            _ => self.buffered_steps.push(step),
        }
    }

    #[inline]
    pub fn end_round(&mut self, schedule: &mut Schedule) {
        if !self.buffered_steps.is_empty() {
            interleave_segments(schedule, &self.buffered_steps, self.segment_len);
            self.buffered_steps.clear();
        }
    }
}

/// Applies [`interleave_segments`] to the steps that `build` adds. On a tree this forms a pipeline.
pub fn build_segmented(
    schedule: &mut Schedule,
    segment_len: usize,
    build: impl FnOnce(&mut Schedule),
) {
    if segment_len == UNSEGMENTED {
        return build(schedule);
    }
    let mut unsegmented = Schedule::default();
    unsegmented.allocate_scratch(schedule.scratch_len());
    build(&mut unsegmented);
    let steps: Vec<_> = unsegmented.by_ref().collect();
    schedule.allocate_scratch(unsegmented.scratch_len() - schedule.scratch_len());
    interleave_segments(schedule, &steps, segment_len);
}

/// Cache blocking: runs `allreduce` on consecutive tiles of the vector, each with one segment per
/// member, so that a tile is still in cache for its all-gather phase.
pub fn build_cache_blocked(
    schedule: &mut Schedule,
    call: &GroupCall,
    allreduce: impl Fn(&mut Schedule, &GroupCall) + Send + 'static,
) {
    let tile_len = call.segment_len.saturating_mul(call.group.size);
    let call = call.without_segmentation();
    schedule.repeat(call.input.len.div_ceil(tile_len), move |index, schedule| {
        let [input, output] =
            [call.input, call.output].map(|span| get_segment(span, index, tile_len));
        allreduce(schedule, &call.with_vector(input, output));
    });
}

#[inline]
fn get_segment(span: Span, index: usize, len: usize) -> Span {
    let start = (index * len).min(span.len);
    span.slice(start..start + len.min(span.len - start))
}

#[inline]
fn add_sliced_step(schedule: &mut Schedule, step: &Step, slice: impl Fn(Span) -> Span) {
    match *step {
        Step::Send { to, data } => schedule.send(to, slice(data)),
        Step::Receive { from, into } => schedule.receive(from, slice(into)),
        Step::ReceiveReduce {
            from,
            incoming,
            with,
            into,
        } => schedule.receive_reduce(from, incoming, slice(with), slice(into)),
        Step::Reduce { left, right, into } => {
            schedule.reduce(slice(left), slice(right), slice(into))
        }
        Step::Copy { from, into } => schedule.copy(slice(from), slice(into)),
        Step::Fence | Step::Arrive => schedule.push(*step),
    }
}
