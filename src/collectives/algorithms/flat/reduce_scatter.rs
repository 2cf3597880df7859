//! Reduce-scatter algorithms for equal or unequal blocks. Most execute one of the exchange
//! [patterns] in reverse.

use super::{FlatAlgorithm, allreduce, limit_in_flight, make_algorithm};
use crate::collectives::algorithms::parameter::{BLOCK_SEGMENT, MAX_PEERS, RADIX, SENDS};
use crate::collectives::algorithms::primitives::butterfly::{Butterfly, PeerOrder};
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::patterns;
use crate::collectives::algorithms::primitives::tree_shapes::TreeShape;
use crate::collectives::schedule::{Schedule, Span};

pub(super) fn list_algorithms() -> Vec<FlatAlgorithm> {
    vec![
        make_algorithm(
            "direct",
            "each rank sends every block to its owner",
            |schedule, call| {
                patterns::make_direct(&call.group, MAX_PEERS).reduce_scatter(schedule, call);
            },
        )
        .with_parameters(&[&BLOCK_SEGMENT]),
        make_algorithm(
            "ring",
            "partial results are forwarded around a ring",
            |schedule, call| {
                limit_in_flight(schedule, call.get_value(&SENDS));
                patterns::make_ring(&call.group).reduce_scatter(schedule, call);
            },
        )
        .with_parameters(&[&BLOCK_SEGMENT, &SENDS]),
        make_algorithm(
            "pairwise",
            "each block is sent to its owner, one peer at a time",
            |schedule, call| {
                limit_in_flight(schedule, 1);
                patterns::make_direct(&call.group, 1).reduce_scatter(schedule, call);
            },
        ),
        make_algorithm(
            "recursive-halving",
            "butterfly reduce-scatter at decreasing distances",
            |schedule, call| {
                build_butterfly(schedule, call, PeerOrder::NearFirst);
            },
        )
        .with_parameters(&[&RADIX]),
        make_algorithm(
            "butterfly",
            "butterfly reduce-scatter at increasing distances, then a block permutation",
            |schedule, call| {
                build_butterfly(schedule, call, PeerOrder::FarFirst);
            },
        )
        .with_parameters(&[&RADIX])
        .with_rank_order(),
        make_algorithm(
            "circulant",
            "Träff's circulant-graph halving; no folding at any rank count",
            |schedule, call| {
                patterns::make_circulant(&call.group).reduce_scatter(schedule, call);
            },
        ),
        make_algorithm(
            "swing",
            "recursive halving with Swing's shorter peer distances",
            |schedule, call| build_butterfly(schedule, call, PeerOrder::Swing),
        ),
        make_algorithm(
            "recursive-doubling",
            "recursive-doubling all-reduce; each rank keeps its block",
            build_recursive_doubling,
        )
        .with_rank_order(),
        make_algorithm(
            "binomial",
            "reduce, then scatter, on a binomial tree",
            build_binomial,
        )
        .with_rank_order(),
    ]
}

/// Butterfly reduce-scatter. Cost: α log P + mβ(P-1)/P.
fn build_butterfly(schedule: &mut Schedule, call: &GroupCall, peer_order: PeerOrder) {
    let butterfly = Butterfly::new(call.group.size, call.get_value(&RADIX), peer_order);
    butterfly
        .make_pattern(&call.group)
        .reduce_scatter(schedule, call);
}

/// Recursive-doubling all-reduce, then a local copy. Cost: (α + mβ) log P.
fn build_recursive_doubling(schedule: &mut Schedule, call: &GroupCall) {
    let vector = schedule.allocate_scratch(call.input.len);
    allreduce::build_recursive_doubling(
        schedule,
        &call.with_vector(call.input, vector),
        PeerOrder::NearFirst,
    );
    schedule.copy(call.get_block(vector, call.group.local_index), call.output);
}

/// Binomial reduce and scatter. Cost: 2α log P + (1 + log P)mβ, with only 2(P-1) messages.
fn build_binomial(schedule: &mut Schedule, call: &GroupCall) {
    let tree = TreeShape::Knomial(2).make_tree(&call.group, 0);
    let partial = tree
        .neighbors()
        .reduce(schedule, &call.group, call.input, Span::EMPTY);
    let vector = if partial == call.input && tree.parent.is_some() {
        Span::EMPTY
    } else {
        partial
    };
    tree.scatter(schedule, &call.with_buffers(vector, call.output));
}
