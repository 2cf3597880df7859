//! All-gather algorithms. Most execute one of the exchange [patterns] forward.

use super::{FlatAlgorithm, limit_in_flight, make_algorithm};
use crate::collectives::algorithms::parameter::{MAX_PEERS, RADIX, SEGMENT, SENDS};
use crate::collectives::algorithms::primitives::butterfly::{Butterfly, PeerOrder};
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::patterns;
use crate::collectives::algorithms::primitives::tree_shapes::TreeShape;
use crate::collectives::schedule::Schedule;

pub(super) fn list_algorithms() -> Vec<FlatAlgorithm> {
    vec![
        make_algorithm(
            "direct",
            "each rank sends its block to every other rank",
            |schedule, call| {
                patterns::make_direct(&call.group, MAX_PEERS).allgather(schedule, call);
            },
        )
        .with_parameters(&[&SEGMENT]),
        make_algorithm(
            "ring",
            "blocks are forwarded around a ring",
            |schedule, call| {
                limit_in_flight(schedule, call.get_value(&SENDS));
                patterns::make_ring(&call.group).allgather(schedule, call);
            },
        )
        .with_parameters(&[&SEGMENT, &SENDS]),
        make_algorithm(
            "recursive-doubling",
            "butterfly exchange of all received blocks at increasing distances",
            |schedule, call| {
                build_butterfly(schedule, call, PeerOrder::NearFirst);
            },
        )
        .with_parameters(&[&RADIX]),
        make_algorithm(
            "bruck",
            "Bruck's algorithm: exchanges at exponentially increasing ring distances",
            |schedule, call| {
                patterns::make_bruck(&call.group, call.get_value(&RADIX)).allgather(schedule, call);
            },
        )
        .with_parameters(&[&RADIX]),
        make_algorithm(
            "circulant",
            "Träff's circulant-graph doubling, with distances from halving the rank count",
            |schedule, call| {
                patterns::make_circulant(&call.group).allgather(schedule, call);
            },
        ),
        make_algorithm(
            "swing",
            "recursive doubling with Swing's shorter peer distances",
            |schedule, call| build_butterfly(schedule, call, PeerOrder::Swing),
        ),
        make_algorithm(
            "neighbor-exchange",
            "pairs of blocks are exchanged with alternating neighbors",
            |schedule, call| {
                limit_in_flight(schedule, call.get_value(&SENDS));
                patterns::make_neighbor_exchange(&call.group).allgather(schedule, call);
            },
        ),
        make_algorithm(
            "sparbit",
            "Bruck's distances in decreasing order, one block per message",
            |schedule, call| {
                limit_in_flight(schedule, 16);
                patterns::make_sparbit(&call.group).allgather(schedule, call);
            },
        ),
        make_algorithm(
            "binomial",
            "gather, then broadcast, on a binomial tree",
            build_binomial,
        ),
    ]
}

/// Butterfly all-gather. Cost: α log P + (P-1)mβ.
fn build_butterfly(schedule: &mut Schedule, call: &GroupCall, peer_order: PeerOrder) {
    let butterfly = Butterfly::new(call.group.size, call.get_value(&RADIX), peer_order);
    butterfly
        .make_pattern(&call.group)
        .allgather(schedule, call);
}

/// Binomial gather and broadcast. Cost: 2α log P + (1 + log P)Pmβ, with only 2(P-1) messages.
fn build_binomial(schedule: &mut Schedule, call: &GroupCall) {
    let tree = TreeShape::Knomial(2).make_tree(&call.group, 0);
    tree.gather(schedule, call);
    tree.neighbors().bcast(schedule, &call.group, call.output);
}
