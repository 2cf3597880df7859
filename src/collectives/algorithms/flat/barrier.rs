//! Barrier algorithms. A signal implies the arrival of every rank that its sender knew to have
//! arrived at its last fence.

use super::{FlatAlgorithm, list_binomial_trees, make_algorithm, make_tree_algorithm};
use crate::collectives::algorithms::parameter::{MAX_PEERS, RADIX};
use crate::collectives::algorithms::primitives::butterfly::{Butterfly, PeerOrder};
use crate::collectives::algorithms::primitives::folding::RankFolding;
use crate::collectives::algorithms::primitives::group::RankGroup;
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::patterns::{
    get_round_distances, list_powers_below,
};
use crate::collectives::algorithms::primitives::tree::{ContiguousTree, TreeNeighbors};
use crate::collectives::algorithms::primitives::tree_shapes::TreeShape;
use crate::collectives::schedule::Schedule;

pub(super) fn list_algorithms() -> Vec<FlatAlgorithm> {
    let mut algorithms = vec![
        make_algorithm("direct", "each rank signals every other rank", build_direct)
            .with_sweep_limit(),
        make_algorithm(
            "dissemination",
            "signals at exponentially increasing ring distances",
            build_dissemination,
        )
        .with_parameters(&[&RADIX]),
        make_algorithm(
            "recursive-doubling",
            "butterfly exchange of signals at increasing distances",
            build_recursive_doubling,
        )
        .with_parameters(&[&RADIX]),
        make_tree_algorithm(
            "linear",
            "all ranks signal rank 0, which releases them",
            |_| TreeShape::Star,
            build_tree,
        )
        .with_sweep_limit(),
    ];
    algorithms.extend(list_binomial_trees(build_tree));
    algorithms.push(
        make_algorithm(
            "double-ring",
            "a token circles a ring twice",
            build_double_ring,
        )
        .with_sweep_limit(),
    );
    algorithms
}

fn exchange_signals(
    schedule: &mut Schedule,
    group: &RankGroup,
    distances: impl Iterator<Item = usize> + Clone,
) {
    (distances.clone())
        .for_each(|distance| schedule.send_signal(group.get_rank(group.index_after(distance))));
    distances
        .for_each(|distance| schedule.receive_signal(group.get_rank(group.index_before(distance))));
}

/// Sends P-1 signals in one step.
fn build_direct(schedule: &mut Schedule, call: &GroupCall) {
    let group = call.group.clone();
    schedule.repeat(
        (group.size - 1).div_ceil(MAX_PEERS),
        move |round, schedule| {
            exchange_signals(
                schedule,
                &group,
                get_round_distances(group.size, MAX_PEERS, round),
            );
        },
    );
}

/// Dissemination barrier (Hensgen, Finkel and Manber). Cost: α⌈log P⌉ for any P.
fn build_dissemination(schedule: &mut Schedule, call: &GroupCall) {
    let (size, radix) = (call.group.size, call.get_value(&RADIX));
    for width in list_powers_below(size, radix) {
        if width > 1 {
            schedule.fence();
        }
        exchange_signals(
            schedule,
            &call.group,
            (width..size).step_by(width).take(radix - 1),
        );
    }
}

/// Butterfly barrier. Cost: α log P, plus 2α if ranks are folded.
fn build_recursive_doubling(schedule: &mut Schedule, call: &GroupCall) {
    let butterfly = Butterfly::new(
        call.group.size,
        call.get_value(&RADIX),
        PeerOrder::NearFirst,
    );
    let folding = RankFolding::new(&call.group, butterfly.size, 0);
    let Some(active) = folding.active_group() else {
        let pair = TreeNeighbors {
            parent: folding.partner(),
            children: Vec::new(),
        };
        return pair.barrier(schedule, &call.group, |_| {});
    };
    let pair = TreeNeighbors {
        parent: None,
        children: folding.partner().into_iter().collect(),
    };
    pair.barrier(schedule, &call.group, |schedule| {
        for stage in 0..butterfly.stage_count() {
            if stage > 0 {
                schedule.fence();
            }
            let stage_group = butterfly.make_stage_group(&active, stage);
            exchange_signals(schedule, &stage_group, 1..stage_group.size);
        }
    });
}

/// Fan-in, then fan-out. Cost: 2α per tree level.
fn build_tree(schedule: &mut Schedule, call: &GroupCall, tree: &ContiguousTree) {
    tree.neighbors().barrier(schedule, &call.group, |_| {});
}

/// A token circles the ring once to detect all arrivals and again to release the ranks. Cost: 2Pα.
fn build_double_ring(schedule: &mut Schedule, call: &GroupCall) {
    let group = &call.group;
    let pass_count = if group.size > 1 { 2 } else { 0 };
    for _ in 0..pass_count {
        if group.local_index == 0 {
            schedule.send_signal(group.get_rank(1));
        }
        schedule.receive_signal(group.get_rank(group.index_before(1)));
        schedule.fence();
        if group.local_index != 0 {
            schedule.send_signal(group.get_rank(group.index_after(1)));
        }
    }
}
