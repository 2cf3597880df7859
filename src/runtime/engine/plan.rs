//! Compiles one rank's schedule into actions with byte offsets, transports and dependencies.

use std::collections::VecDeque;
use std::mem;

use super::call_id::CallDescriptor;
use super::copy::StoreMode;
use super::kernel::ReductionKernel;
use super::operation::BufferBytes;
use super::shm_transport::get_peer_index;
use crate::collectives::algorithms::WaitMode;
use crate::collectives::schedule::{
    BufferKind, Call, MAX_WINDOW, OperandSide, Schedule, Span, Step,
};
use crate::runtime::channel::TransferKind;

/// Prevents overflow of offsets into the scratch space and the receive buffers after it.
const MAX_SCRATCH_BYTES: usize = usize::MAX / 8;

#[derive(Clone, Copy, Debug)]
pub(super) struct BufferOffset {
    pub buffer: BufferKind,
    pub offset: usize,
}

/// A message to or from another node.
#[derive(Clone, Copy, Debug)]
pub(super) struct P2pTransfer {
    pub kind: TransferKind,
    pub peer: usize,
    pub data: BufferOffset,
}

/// The part of a step that the rank's CPU executes.
#[derive(Clone, Copy, Debug)]
pub(super) enum LocalOp {
    Nop,
    Send {
        peer_index: usize,
        data: BufferOffset,
    },
    Receive {
        peer_index: usize,
        into: BufferOffset,
    },
    ReceiveReduce {
        peer_index: usize,
        incoming: OperandSide,
        operand: BufferOffset,
        into: BufferOffset,
    },
    Reduce {
        left: BufferOffset,
        right: BufferOffset,
        into: BufferOffset,
    },
    Copy {
        from: BufferOffset,
        into: BufferOffset,
    },
}

/// A bit set of the steps before a step. Bit `MAX_WINDOW - 1 - d` is the step at distance `d`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DependencyMask(u128);

impl DependencyMask {
    fn insert(&mut self, distance: usize) {
        self.0 |= 1 << (MAX_WINDOW - 1 - distance);
    }

    /// The same steps as a bit set over a window in which the dependent step is at `position`.
    pub fn shift_to_window(self, position: usize) -> u128 {
        self.0 >> (MAX_WINDOW - 1 - position)
    }
}

/// A compiled step. Its transfer, if any, completes before its local operation starts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Action {
    pub transfer: Option<P2pTransfer>,
    pub local_op: LocalOp,
    pub bytes: usize,
    /// Applies to copies only: reductions do not benefit from non-temporal stores.
    pub store_mode: StoreMode,
    /// For a send whose data the next action overwrites chunk by chunk: where the unsent data is
    /// saved if that action catches up.
    pub spill_buffer: Option<BufferOffset>,
    pub completion_dependencies: DependencyMask,
    pub start_dependencies: DependencyMask,
}

/// A compiled schedule, which [`Engine::execute`](super::Engine::execute) runs.
#[derive(Debug)]
pub struct Plan {
    pub(super) actions: Box<[Action]>,
    /// The number of actions that may run before the rank enters the call.
    pub(super) pre_arrival_action_count: usize,
    pub(super) window_size: usize,
    pub(super) wait_mode: WaitMode,
    pub(super) kernel: Option<ReductionKernel>,
    buffer_bytes: BufferBytes,
    pub(super) scratch_bytes: usize,
    pub(super) descriptor: CallDescriptor,
    /// The engine for whose rank and queues the actions were compiled.
    pub(super) engine_id: u64,
}

impl Plan {
    /// `cache_bytes` is the size of the last-level cache divided by the node's rank count.
    pub(super) fn compile(
        mut schedule: Schedule,
        call: &Call,
        descriptor: CallDescriptor,
        engine_id: u64,
        kernel: Option<ReductionKernel>,
        wait_mode: WaitMode,
        cache_bytes: usize,
    ) -> Self {
        let limits = schedule.limits();
        let steps: Vec<Step> = schedule.by_ref().collect();
        let buffer_bytes = BufferBytes::from_call(call);
        let scratch_bytes = (schedule.scratch_len().checked_mul(call.element_bytes))
            .filter(|&bytes| bytes <= MAX_SCRATCH_BYTES)
            .expect("the schedule's scratch space exceeds MAX_SCRATCH_BYTES");
        let pre_arrival_action_count = steps
            .iter()
            .position(|&step| step == Step::Arrive)
            .unwrap_or(0);
        steps[..pre_arrival_action_count]
            .iter()
            .for_each(assert_uses_only_scratch);
        let mut compiler = PlanCompiler {
            call,
            bounds: [buffer_bytes.input, buffer_bytes.output, scratch_bytes],
            scratch_bytes,
            is_output_non_temporal: should_bypass_cache(call, buffer_bytes, cache_bytes),
        };
        let mut actions: Box<[Action]> = steps
            .iter()
            .map(|&step| compiler.compile_action(step))
            .collect();
        elide_in_place_exchange_copies(&steps, &mut actions);

        let mut recent_sends = VecDeque::new();
        for (index, step) in steps.iter().enumerate() {
            let mut throttling_send = None;
            if step.destination().is_some() {
                throttling_send = (recent_sends.len() == limits.max_sends)
                    .then(|| recent_sends.pop_front())
                    .flatten();
                recent_sends.push_back(index);
            }
            // The receive of an in-place exchange inherits the dependencies of the elided copy.
            let is_copy_elided = index > 0 && actions[index - 1].spill_buffer.is_some();
            let elided_copy = is_copy_elided.then(|| &steps[index + 1]);
            for earlier_index in (index + 1).saturating_sub(limits.window)..index {
                let (other, distance) = (&steps[earlier_index], index - earlier_index);
                let shares_channel = step.shares_channel_with(other);
                // A shared-memory queue carries one message at a time.
                let is_same_queue = shares_channel && actions[index].transfer.is_none();
                let has_dependency = step.depends_on(other)
                    || distance > 1 && elided_copy.is_some_and(|copy| copy.depends_on(other));
                if is_same_queue || has_dependency || throttling_send == Some(earlier_index) {
                    actions[index].completion_dependencies.insert(distance);
                } else if shares_channel {
                    actions[index].start_dependencies.insert(distance);
                }
                if step
                    .read_spans()
                    .iter()
                    .any(|read| read.overlaps(other.write_span()))
                {
                    actions[earlier_index].store_mode = StoreMode::Cached;
                }
            }
        }
        Self {
            pre_arrival_action_count,
            actions,
            window_size: limits.window,
            wait_mode,
            kernel,
            buffer_bytes,
            scratch_bytes: compiler.scratch_bytes,
            descriptor,
            engine_id,
        }
    }

    /// The required buffer sizes.
    #[inline]
    pub fn buffer_bytes(&self) -> BufferBytes {
        self.buffer_bytes
    }
}

/// Steps before [`Step::Arrive`] run without the caller's buffers.
fn assert_uses_only_scratch(step: &Step) {
    let mut spans = step.read_spans().into_iter().chain([step.write_span()]);
    assert!(
        spans.all(|span| span.is_empty() || span.buffer == BufferKind::Scratch),
        "{step:?} uses the caller's buffers before Arrive"
    );
}

/// An in-place exchange reduces into scratch space and copies the result back, because its send may
/// be unbuffered. Shared-memory sends are buffered, so there the result can overwrite each chunk
/// once it is sent. This saves one pass over the vector and the scratch memory.
fn elide_in_place_exchange_copies(steps: &[Step], actions: &mut [Action]) {
    // The lowest scratch element that a later step reads.
    let mut min_live_offset = usize::MAX;
    for copy_index in (2..steps.len()).rev() {
        if let [Step::Send { data, .. }, receive, Step::Copy { from, into }] =
            steps[copy_index - 2..=copy_index]
            && (receive.read_spans()[0], receive.write_span(), into) == (data, from, data)
            && from.buffer == BufferKind::Scratch
            && from.end() <= min_live_offset
            && let [send, receive, copy] = &mut actions[copy_index - 2..=copy_index]
            && let LocalOp::Send { data, .. } = send.local_op
            && let LocalOp::ReceiveReduce { into, .. } = &mut receive.local_op
        {
            send.spill_buffer = Some(mem::replace(into, data));
            (copy.local_op, copy.bytes) = (LocalOp::Nop, 0);
        }
        let reads = steps[copy_index].read_spans().into_iter();
        let scratch = reads.filter(|span| span.buffer == BufferKind::Scratch && !span.is_empty());
        min_live_offset = scratch.fold(min_live_offset, |lowest, span| lowest.min(span.start));
    }
}

/// Whether the call's buffers exceed the cache, so that non-temporal output stores are faster.
fn should_bypass_cache(call: &Call, bytes: BufferBytes, cache_bytes: usize) -> bool {
    // An in-place reduction has just read the cache lines that it writes.
    if call.collective.is_reduction() && call.is_in_place_on_rank() {
        return false;
    }
    // If all ranks write output at once, memory bandwidth is the limit, so the threshold is higher.
    let threshold_bytes = if call.collective.has_root() {
        cache_bytes
    } else {
        cache_bytes + cache_bytes / 2
    };
    bytes.input + bytes.output >= threshold_bytes
}

struct PlanCompiler<'a> {
    call: &'a Call<'a>,
    /// The size in bytes of each [`BufferKind`].
    bounds: [usize; 3],
    /// Includes the receive buffers of `allocate_receive_buffer`.
    scratch_bytes: usize,
    is_output_non_temporal: bool,
}

impl PlanCompiler<'_> {
    fn compile_action(&mut self, step: Step) -> Action {
        let written = step.write_span();
        let len = written.len.max(step.read_spans()[0].len);
        // The executor's memory safety depends on these checks and on those in `resolve_span`.
        assert!(
            written.is_empty() || written.buffer != BufferKind::Input,
            "{step:?} writes the input"
        );
        let [first, second] = step.read_spans();
        let spans = match step {
            Step::Reduce { .. } => &[first, second, written][..],
            Step::ReceiveReduce { .. } | Step::Copy { .. } => &[first, written],
            _ => &[],
        };
        assert!(
            spans.iter().all(|span| span.len == len),
            "{step:?} has unequal spans"
        );
        assert!(
            spans
                .iter()
                .all(|&span| span == written || !span.overlaps(written)),
            "{step:?} has partly overlapping spans"
        );
        let (transfer, local_op) = self.translate_step(step);
        let is_non_temporal = self.is_output_non_temporal && written.buffer == BufferKind::Output;
        Action {
            transfer,
            local_op,
            bytes: len * self.call.element_bytes,
            store_mode: if is_non_temporal {
                StoreMode::NonTemporal
            } else {
                StoreMode::Cached
            },
            spill_buffer: None,
            completion_dependencies: DependencyMask::default(),
            start_dependencies: DependencyMask::default(),
        }
    }

    fn translate_step(&mut self, step: Step) -> (Option<P2pTransfer>, LocalOp) {
        let into = self.resolve_span(step.write_span());
        let [first, second] = step.read_spans().map(|span| self.resolve_span(span));
        let peer = step.destination().or(step.source());
        let make_transfer = |kind, data| peer.map(|peer| P2pTransfer { kind, peer, data });
        match (step, peer.and_then(|peer| self.find_peer_index(peer))) {
            (Step::Send { .. }, Some(peer_index)) => (
                None,
                LocalOp::Send {
                    peer_index,
                    data: first,
                },
            ),
            (Step::Send { .. }, None) => (make_transfer(TransferKind::Send, first), LocalOp::Nop),
            (Step::Receive { .. }, Some(peer_index)) => {
                (None, LocalOp::Receive { peer_index, into })
            }
            (Step::Receive { .. }, None) => {
                (make_transfer(TransferKind::Receive, into), LocalOp::Nop)
            }
            (Step::ReceiveReduce { incoming, .. }, Some(peer_index)) => (
                None,
                LocalOp::ReceiveReduce {
                    peer_index,
                    incoming,
                    operand: first,
                    into,
                },
            ),
            (
                Step::ReceiveReduce {
                    incoming,
                    with: operand,
                    into: span,
                    ..
                },
                None,
            ) => {
                let message = if operand == span {
                    self.allocate_receive_buffer(span)
                } else {
                    into
                };
                let (left, right) = incoming.order_operands(message, first);
                (
                    make_transfer(TransferKind::Receive, message),
                    LocalOp::Reduce { left, right, into },
                )
            }
            (Step::Reduce { .. }, _) => (
                None,
                LocalOp::Reduce {
                    left: first,
                    right: second,
                    into,
                },
            ),
            (Step::Copy { from, into }, _) if from == into => (None, LocalOp::Nop),
            (Step::Copy { .. }, _) => (None, LocalOp::Copy { from: first, into }),
            (Step::Fence | Step::Arrive, _) => (None, LocalOp::Nop),
        }
    }

    /// The peer index of `peer`, or `None` if it is on another node.
    fn find_peer_index(&self, peer: usize) -> Option<usize> {
        let Call { layout, rank, .. } = *self.call;
        assert_ne!(peer, rank, "a rank cannot be its own peer");
        let node_ranks = layout.ranks_on(layout.node_of(rank));
        let find_local_rank = |rank| node_ranks.binary_search(&rank).ok();
        Some(get_peer_index(
            find_local_rank(rank)?,
            find_local_rank(peer)?,
        ))
    }

    fn resolve_span(&self, span: Span) -> BufferOffset {
        let element_bytes = self.call.element_bytes;
        let capacity = self.bounds[span.buffer as usize] / element_bytes;
        assert!(
            span.start <= capacity && span.len <= capacity - span.start,
            "{span:?} is out of bounds"
        );
        BufferOffset {
            buffer: span.buffer,
            offset: span.start * element_bytes,
        }
    }

    /// The buffer that receives an inter-node message before it is reduced into `span`: the same
    /// offset in a shadow copy of that buffer, after the scratch space. Concurrent steps write
    /// disjoint spans, so their messages cannot overlap.
    fn allocate_receive_buffer(&mut self, span: Span) -> BufferOffset {
        let scratch = self.bounds[BufferKind::Scratch as usize];
        let shadow_offset = if span.buffer == BufferKind::Scratch {
            scratch
        } else {
            2 * scratch
        };
        let offset = shadow_offset + self.resolve_span(span).offset;
        self.scratch_bytes = self
            .scratch_bytes
            .max(offset + span.len * self.call.element_bytes);
        BufferOffset {
            buffer: BufferKind::Scratch,
            offset,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::collective::Collective;
    use crate::collectives::layout::{Layout, LayoutSize};

    fn compile(build: impl FnOnce(&mut Schedule, &Call)) -> Plan {
        let layout = Layout::from_block_mapping(LayoutSize::uniform(1, 2));
        let call = Call::new(Collective::Allreduce, &layout, 4);
        let mut schedule = Schedule::default();
        build(&mut schedule, &call);
        let descriptor = CallDescriptor::new(call.collective, call.bytes(), 0);
        Plan::compile(
            schedule,
            &call,
            descriptor,
            0,
            None,
            WaitMode::Spin,
            1 << 20,
        )
    }

    #[test]
    #[should_panic(expected = "before Arrive")]
    fn compile_rejects_user_buffers_before_arrive() {
        compile(|schedule, call| {
            schedule.send(1, call.input());
            schedule.push(Step::Arrive);
        });
    }

    #[test]
    #[should_panic(expected = "partly overlapping")]
    fn compile_rejects_partly_overlapping_spans() {
        compile(|schedule, call| {
            let [from, into] = [0..3, 1..4].map(|range| call.output().slice(range));
            schedule.push(Step::Copy { from, into });
        });
    }

    #[test]
    #[should_panic(expected = "unequal spans")]
    fn compile_rejects_a_copy_from_an_empty_span() {
        compile(|schedule, call| {
            let (from, into) = (Span::EMPTY, call.output());
            schedule.push(Step::Copy { from, into });
        });
    }
}
