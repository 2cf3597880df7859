//! Broadcast algorithms. None writes to the root's buffer.

use super::{
    FlatAlgorithm, limit_in_flight, list_segmented_trees, make_algorithm, make_tree_algorithm,
};
use crate::collectives::algorithms::parameter::{RADIX, SEGMENT, SENDS};
use crate::collectives::algorithms::primitives::butterfly::{Butterfly, PeerOrder};
use crate::collectives::algorithms::primitives::exchange_pattern::ExchangePattern;
use crate::collectives::algorithms::primitives::group::RankGroup;
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::patterns;
use crate::collectives::algorithms::primitives::segmentation::build_segmented;
use crate::collectives::algorithms::primitives::tree::ContiguousTree;
use crate::collectives::algorithms::primitives::tree_shapes::{TreeShape, make_double_binary_tree};
use crate::collectives::schedule::Schedule;

pub(super) fn list_algorithms() -> Vec<FlatAlgorithm> {
    let mut algorithms = vec![
        make_tree_algorithm(
            "direct",
            "the root sends to each rank",
            |_| TreeShape::Star,
            build_tree,
        )
        .with_parameters(&[&SEGMENT])
        .with_sweep_limit(),
    ];
    algorithms.extend(list_segmented_trees(build_tree));
    algorithms.extend([
        make_algorithm(
            "split-binary",
            "one half per subtree of a binary tree, then a pairwise exchange of halves",
            build_split_binary,
        )
        .with_parameters(&[&SEGMENT]),
        make_algorithm(
            "double-binary-tree",
            "two binary trees, half of the vector on each",
            build_double_binary_tree,
        )
        .with_parameters(&[&SEGMENT]),
        make_algorithm(
            "scatter-allgather",
            "scatter, then recursive-doubling all-gather",
            |schedule, call| {
                build_scatter_allgather(schedule, call, |group| {
                    Butterfly::new(group.size, call.get_value(&RADIX), PeerOrder::NearFirst)
                        .make_pattern(group)
                });
            },
        )
        .with_parameters(&[&RADIX]),
        make_algorithm(
            "scatter-ring",
            "scatter, then ring all-gather",
            |schedule, call| {
                limit_in_flight(schedule, call.get_value(&SENDS));
                build_scatter_allgather(schedule, call, patterns::make_ring);
            },
        ),
    ]);
    algorithms
}

/// Each rank forwards its parent's data to its children. Cost on a binomial tree: (α + mβ) log P;
/// on a chain with n segments: (P+n-2)(α + mβ/n).
pub(super) fn build_tree(schedule: &mut Schedule, call: &GroupCall, tree: &ContiguousTree) {
    build_segmented(schedule, call.segment_len, |schedule| {
        tree.neighbors().bcast(schedule, &call.group, call.output)
    });
}

/// Cost with n segments: about (2 log P + 2n)(α + mβ/2n).
pub(super) fn build_double_binary_tree(schedule: &mut Schedule, call: &GroupCall) {
    build_segmented(schedule, call.segment_len, |schedule| {
        for (half, neighbors) in make_double_binary_tree(&call.group, call.root)
            .iter()
            .enumerate()
        {
            neighbors.bcast(schedule, &call.group, call.output.block(half, 2));
        }
    });
}

/// Numbered from the root, odd ranks receive the first half over one binary tree and even ranks the
/// second half over another. Adjacent ranks then exchange halves. Cost with many segments: about
/// 1.5mβ.
fn build_split_binary(schedule: &mut Schedule, call: &GroupCall) {
    let group = call.group.rotate_to(call.root);
    let (size, local_index) = (group.size, group.local_index);
    let half = |side| call.output.block(side, 2);
    if local_index == 0 {
        let children = (1..size).take(2);
        build_segmented(schedule, call.segment_len, |schedule| {
            children.for_each(|child| schedule.send(group.get_rank(child), half(child - 1)))
        });
        if size % 2 == 0 {
            schedule.send(group.get_rank(size - 1), half(1));
        }
        return;
    }
    let side = (local_index - 1) % 2;
    let side_group = group.make_subgroup((size - side) / 2, (local_index - 1) / 2, move |index| {
        2 * index + 1 + side
    });
    build_segmented(schedule, call.segment_len, |schedule| {
        if side_group.local_index == 0 {
            schedule.receive(group.get_rank(0), half(side));
        }
        TreeShape::Kary(2)
            .make_tree(&side_group, 0)
            .neighbors()
            .bcast(schedule, &side_group, half(side));
    });
    // If the last rank is unpaired, its neighbor is the root, which needs no data.
    let neighbor = [group.index_after(1), group.index_before(1)][side];
    if neighbor != 0 {
        schedule.send(group.get_rank(neighbor), half(side));
    }
    schedule.receive(group.get_rank(neighbor), half(1 - side));
}

/// Van de Geijn's algorithm: a tree scatter followed by an all-gather. Cost: 2mβ(P-1)/P + α log P,
/// plus α per all-gather round.
fn build_scatter_allgather(
    schedule: &mut Schedule,
    call: &GroupCall,
    make_pattern: impl Fn(&RankGroup) -> ExchangePattern,
) {
    let call = call.with_group(call.group.rotate_to(call.root), 0);
    let (local_index, vector) = (call.group.local_index, call.output);
    let block = call.get_block(vector, local_index);
    let tree = TreeShape::Knomial(call.get_value(&RADIX)).make_tree(&call.group, 0);
    tree.scatter(schedule, &call.with_buffers(vector, block));

    let pattern = make_pattern(&call.group);
    let pattern_without_root_receives =
        ExchangePattern::new(local_index, pattern.round_count, move |index, round| {
            pattern.generate_round(index, round);
            round.sends.retain(|&(peer, _)| peer != 0);
            round.receives.retain(|_| local_index != 0);
        });
    pattern_without_root_receives.allgather(schedule, &call.with_buffers(block, vector));
}
