//! Gather and scatter algorithms. The root's bandwidth cost is always (P-1)mβ; a tree reduces the
//! latency cost from (P-1)α to α log P.

use super::{
    FlatAlgorithm, limit_in_flight, list_binomial_trees, make_algorithm, make_tree_algorithm,
};
use crate::collectives::algorithms::parameter::{PEERS, SEGMENT};
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::segmentation::build_segmented;
use crate::collectives::algorithms::primitives::tree_shapes::TreeShape;
use crate::collectives::schedule::Schedule;

pub(super) fn list_gather_algorithms() -> Vec<FlatAlgorithm> {
    let mut algorithms = vec![
        make_tree_algorithm(
            "direct",
            "each rank sends to the root",
            |_| TreeShape::Star,
            |schedule, call, star| {
                build_segmented(schedule, call.segment_len, |schedule| {
                    star.gather(schedule, call)
                });
            },
        )
        .with_parameters(&[&SEGMENT]),
    ];
    algorithms.extend(list_binomial_trees(|schedule, call, tree| {
        tree.gather(schedule, call)
    }));
    algorithms.push(
        make_algorithm(
            "linear-sync",
            "the root requests blocks from `peers` ranks at a time",
            build_linear_sync,
        )
        .with_parameters(&[&PEERS]),
    );
    algorithms
}

pub(super) fn list_scatter_algorithms() -> Vec<FlatAlgorithm> {
    let mut algorithms = vec![
        make_tree_algorithm(
            "direct",
            "the root sends to each rank",
            |_| TreeShape::Star,
            |schedule, call, star| {
                build_segmented(schedule, call.segment_len, |schedule| {
                    star.scatter(schedule, call)
                });
            },
        )
        .with_parameters(&[&SEGMENT]),
    ];
    algorithms.extend(list_binomial_trees(|schedule, call, tree| {
        tree.scatter(schedule, call)
    }));
    algorithms.push(
        make_tree_algorithm(
            "linear",
            "the root sends to `peers` ranks at a time",
            |_| TreeShape::Star,
            |schedule, call, star| {
                limit_in_flight(schedule, call.get_value(&PEERS));
                star.scatter(schedule, call);
            },
        )
        .with_parameters(&[&PEERS]),
    );
    algorithms
}

/// The root requests each block, which avoids unexpected messages at the cost of a round trip.
fn build_linear_sync(schedule: &mut Schedule, call: &GroupCall) {
    let (call, peer_count) = (call.clone(), call.get_value(&PEERS));
    if !call.is_root() {
        let root = call.group.get_rank(call.root);
        schedule.receive_signal(root);
        schedule.fence();
        return schedule.send(root, call.input);
    }
    schedule.copy(call.input, call.get_block(call.output, call.root));
    schedule.repeat(call.group.size - 1, move |index, schedule| {
        if index > 0 && index % peer_count == 0 {
            schedule.fence();
        }
        let peer = call.group.index_after(index + 1);
        schedule.send_signal(call.group.get_rank(peer));
        schedule.receive(call.group.get_rank(peer), call.get_block(call.output, peer));
    });
}
