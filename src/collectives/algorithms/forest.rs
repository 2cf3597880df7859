//! The `forest` algorithm: pipelines data along spanning trees synthesized for a topology.
//!
//! Each tree's data is split into chunks. Chunks leave the root at equal intervals of a virtual
//! time common to all ranks, and cross each subsequent edge a fixed delay later, so every interval
//! loads the links in the proportions of the tree packing. All ranks order their steps by virtual
//! time, so both ends of a channel agree on the message order and cannot deadlock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::parameter::{ParameterKind, SweepContext, filter_segment_sizes};
use super::{Algorithm, AlgorithmFamily, AlgorithmParameter, PlanningContext, RequiredContext};
use crate::collectives::collective::Collective;
use crate::collectives::schedule::{Call, MAX_WINDOW, OperandSide, Schedule, Span};
pub use crate::collectives::synthesis::MappedForest;
use crate::collectives::synthesis::{Forest, ForestNeighbors, TreeEdge, TreePhase, TreeStyle};

static CHUNK: AlgorithmParameter = AlgorithmParameter {
    name: "chunk",
    description: "maximum message size on a tree edge; 0 disables chunking",
    kind: ParameterKind::Bytes,
    default: 32 << 10,
    sweep_values: |context| filter_chunk_sizes(context, [8 << 10, 32 << 10, 256 << 10]),
    search_values: |context| filter_chunk_sizes(context, (11..=23).map(|power| 1 << power)),
};

static TREES: AlgorithmParameter = AlgorithmParameter {
    name: "trees",
    description: "whether trees minimize peers per host or depth",
    kind: ParameterKind::Keyword(&["narrow", "shallow"]),
    default: 0,
    sweep_values: list_tree_styles,
    search_values: list_tree_styles,
};

/// The virtual time between consecutive chunks, over all trees.
const CHUNK_INTERVAL: i64 = 1 << 8;
/// The virtual time between receiving a chunk and forwarding it. With less, sends block their
/// channels while waiting for data; with much more, they fall outside the schedule's window.
const HOP_DELAY: i64 = 48 * CHUNK_INTERVAL;
/// The virtual time between the children's messages for one chunk, which are reduced serially.
const SIBLING_DELAY: i64 = 8 * CHUNK_INTERVAL;

pub(super) fn make_families() -> Vec<AlgorithmFamily> {
    let summary = "pipelined spanning trees synthesized for a topology";
    let supported = Collective::ALL
        .iter()
        .filter(|&&collective| Forest::supports(collective));
    let families = supported.map(|&collective| {
        AlgorithmFamily::new(collective, "forest", summary, build_schedule)
            .with_parameters(&[&CHUNK, &TREES])
            .with_required_context(RequiredContext::Forest)
            .with_precondition(|algorithm, call, context| {
                let has_trees = |trees: &MappedForest| {
                    trees.has_trees_for(get_tree_style(algorithm), call.collective, call.root)
                };
                context.forest.as_ref().is_some_and(has_trees)
            })
    });
    families.collect()
}

pub fn get_tree_style(algorithm: &Algorithm) -> TreeStyle {
    [TreeStyle::Narrow, TreeStyle::Shallow][algorithm.get_value(&TREES)]
}

fn list_tree_styles(context: &SweepContext) -> Vec<usize> {
    let supports_shallow = context.layout.node_count as usize <= Forest::MAX_SHALLOW_HOSTS;
    (0..=usize::from(supports_shallow)).collect()
}

/// Returns the `sizes` that split one root's data into 2 to `MAX_SEGMENT_COUNT` chunks, or the
/// default size if there are none.
fn filter_chunk_sizes(
    context: &SweepContext,
    sizes: impl IntoIterator<Item = usize>,
) -> Vec<usize> {
    let bytes_per_root = match context.collective {
        Collective::Allreduce | Collective::ReduceScatter => {
            context.bytes / context.rank_count.max(1)
        }
        _ => context.bytes,
    };
    let valid_sizes = filter_segment_sizes(bytes_per_root, sizes).split_off(1);
    match valid_sizes.is_empty() {
        true => vec![CHUNK.default],
        false => valid_sizes,
    }
}

fn build_schedule(algorithm: &Algorithm, call: &Call, context: &PlanningContext) -> Schedule {
    let forest = context
        .forest
        .as_ref()
        .expect("is_applicable requires a forest");
    let chunk_len = match algorithm.get_value(&CHUNK) {
        0 => usize::MAX,
        bytes => (bytes / call.element_bytes).max(1),
    };
    let mut schedule = Schedule::default();
    let mut result = call.output();
    match call.collective {
        Collective::Allgather => {
            schedule.copy(call.input(), call.get_rank_block(result, call.rank))
        }
        // The output overlaps other ranks' input blocks, which must be sent first.
        Collective::ReduceScatter | Collective::ReduceScatterBlock if call.in_place => {
            result = schedule.allocate_scratch(result.len);
        }
        _ => {}
    }
    for &phase in TreePhase::for_collective(call.collective) {
        let origins = match phase.has_one_root() {
            true => call.root..call.root + 1,
            false => 0..call.rank_count(),
        };
        let mut streams = Vec::new();
        for origin in origins {
            let (local_data, receive_buffer) = locate_buffers(call, phase, origin, result);
            for neighbors in
                forest.list_neighbors(phase, get_tree_style(algorithm), origin, call.rank)
            {
                streams.push(TreeStream::new(
                    neighbors,
                    local_data,
                    receive_buffer,
                    chunk_len,
                    &mut schedule,
                ));
            }
        }
        interleave_streams(streams, phase, call.rank, &mut schedule);
    }
    schedule.copy(result, call.output());
    schedule
}

/// Returns this rank's local data for the trees rooted at `origin`, and the buffer for received
/// data, or `None` if that requires scratch space.
fn locate_buffers(
    call: &Call,
    phase: TreePhase,
    origin: usize,
    result: Span,
) -> (Span, Option<Span>) {
    let is_origin = call.rank == origin;
    let get_block = |vector| call.get_rank_block(vector, origin);
    match (phase, call.collective) {
        (TreePhase::Allgather, Collective::Allgather) if is_origin => {
            (call.input(), Some(call.input()))
        }
        (TreePhase::Allgather, _) => (get_block(result), Some(get_block(result))),
        (TreePhase::ReduceScatter, Collective::Allreduce) => {
            (get_block(call.input()), Some(get_block(result)))
        }
        (TreePhase::ReduceScatter, _) => (get_block(call.input()), is_origin.then_some(result)),
        (TreePhase::Reduce, _) => (call.input(), is_origin.then_some(result)),
        (TreePhase::Bcast, _) => (result, Some(result)),
    }
}

/// The data of one tree that passes through this rank.
struct TreeStream {
    parent: Option<TreeEdge>,
    children: Vec<TreeEdge>,
    local_data: Span,
    receive_buffer: Span,
    chunk_count: usize,
}

impl TreeStream {
    fn new(
        neighbors: ForestNeighbors,
        local_data: Span,
        receive_buffer: Option<Span>,
        chunk_len: usize,
        schedule: &mut Schedule,
    ) -> Self {
        let offset = |copy_index: u64| {
            (local_data.len as u128 * copy_index as u128 / neighbors.total_copies as u128) as usize
        };
        let range = offset(neighbors.copy_range.start)..offset(neighbors.copy_range.end);
        let local_data = local_data.slice(range.clone());
        let receive_buffer = match receive_buffer {
            Some(receive_buffer) => receive_buffer.slice(range),
            None if neighbors.children.is_empty() => local_data,
            None => schedule.allocate_scratch(local_data.len),
        };
        Self {
            parent: neighbors.parent,
            children: neighbors.children,
            local_data,
            receive_buffer,
            chunk_count: local_data.len.div_ceil(chunk_len),
        }
    }

    /// Adds the step that transfers a chunk to or from a child, or the parent if `child_index` is
    /// `None`.
    fn add_transfer(
        &self,
        phase: TreePhase,
        chunk_index: usize,
        child_index: Option<usize>,
        schedule: &mut Schedule,
    ) {
        let [local_data, receive_buffer] = [self.local_data, self.receive_buffer]
            .map(|span| span.block(chunk_index, self.chunk_count));
        let peer = self.get_edge(child_index).peer;
        match (child_index, phase.is_inward()) {
            (None, false) => schedule.receive(peer, receive_buffer),
            (None, true) if self.children.is_empty() => schedule.send(peer, local_data),
            (Some(_), false) | (None, true) => schedule.send(peer, receive_buffer),
            (Some(child_index), true) => {
                // Toward the root the child order is reversed, so the last child is first.
                let is_first = child_index + 1 == self.children.len();
                schedule.receive_reduce(
                    peer,
                    OperandSide::Right,
                    if is_first { local_data } else { receive_buffer },
                    receive_buffer,
                );
            }
        }
    }

    fn get_edge(&self, child_index: Option<usize>) -> TreeEdge {
        (child_index
            .map(|child_index| self.children[child_index])
            .or(self.parent))
        .expect("an edge without a child index leads to the parent")
    }
}

/// The transfer of one chunk over one edge. The first three fields give the same sort order on both
/// ends.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ChunkTransfer {
    time: i64,
    stream_index: usize,
    child_rank: usize,
    chunk_index: usize,
    child_index: Option<usize>,
}

/// Adds the steps of all streams in virtual time order, using a lazy k-way merge.
fn interleave_streams(
    streams: Vec<TreeStream>,
    phase: TreePhase,
    rank: usize,
    schedule: &mut Schedule,
) {
    let duration = CHUNK_INTERVAL
        * streams
            .iter()
            .map(|stream| stream.chunk_count as i64)
            .sum::<i64>();
    let sibling_delay = if phase.is_inward() { SIBLING_DELAY } else { 0 };
    let make_transfer = move |streams: &[TreeStream],
                              stream_index: usize,
                              chunk_index: usize,
                              child_index: Option<usize>| {
        let edge = streams[stream_index].get_edge(child_index);
        let delay =
            i64::from(edge.depth) * HOP_DELAY + i64::from(edge.sibling_offset) * sibling_delay;
        let start = compute_departure_time(
            stream_index,
            chunk_index,
            streams[stream_index].chunk_count,
            duration,
        );
        Reverse(ChunkTransfer {
            time: start + if phase.is_inward() { -delay } else { delay },
            stream_index,
            child_rank: child_index.map_or(rank, |_| edge.peer),
            chunk_index,
            child_index,
        })
    };
    let mut queue = BinaryHeap::new();
    let mut step_count = 0;
    for (stream_index, stream) in streams
        .iter()
        .enumerate()
        .filter(|(_, stream)| stream.chunk_count > 0)
    {
        let children = (0..stream.children.len()).map(Some);
        for child_index in children.chain(stream.parent.map(|_| None)) {
            queue.push(make_transfer(&streams, stream_index, 0, child_index));
            step_count += stream.chunk_count;
        }
    }
    schedule.repeat(step_count.div_ceil(MAX_WINDOW), move |_, schedule| {
        for _ in 0..MAX_WINDOW {
            let Some(Reverse(transfer)) = queue.pop() else {
                break;
            };
            streams[transfer.stream_index].add_transfer(
                phase,
                transfer.chunk_index,
                transfer.child_index,
                schedule,
            );
            if transfer.chunk_index + 1 < streams[transfer.stream_index].chunk_count {
                queue.push(make_transfer(
                    &streams,
                    transfer.stream_index,
                    transfer.chunk_index + 1,
                    transfer.child_index,
                ));
            }
        }
    });
}

/// Returns the virtual time in `0..duration` at which a chunk leaves its root. Streams are offset
/// by multiples of the golden ratio (a low-discrepancy sequence), which spaces them evenly.
fn compute_departure_time(
    stream_index: usize,
    chunk_index: usize,
    chunk_count: usize,
    duration: i64,
) -> i64 {
    let offset = (stream_index as u32).wrapping_mul(0x9e37_79b9);
    let position = (chunk_index as u128) << 32 | u128::from(offset);
    (((position * duration as u128) >> 32) / chunk_count as u128) as i64
}
