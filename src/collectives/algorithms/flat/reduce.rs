//! Reduce algorithms.

use super::{FlatAlgorithm, list_segmented_trees, make_algorithm, make_tree_algorithm};
use crate::collectives::algorithms::parameter::{RADIX, SEGMENT};
use crate::collectives::algorithms::primitives::butterfly::{Butterfly, PeerOrder};
use crate::collectives::algorithms::primitives::folding::RankFolding;
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::segmentation::build_segmented;
use crate::collectives::algorithms::primitives::tree::ContiguousTree;
use crate::collectives::algorithms::primitives::tree_shapes::{TreeShape, make_double_binary_tree};
use crate::collectives::schedule::Schedule;

pub(super) fn list_algorithms() -> Vec<FlatAlgorithm> {
    let mut algorithms = vec![
        make_tree_algorithm(
            "direct",
            "each rank sends to the root",
            |_| TreeShape::Star,
            build_tree,
        )
        .with_parameters(&[&SEGMENT])
        .with_rank_order()
        .with_sweep_limit(),
    ];
    algorithms.extend(list_segmented_trees(build_tree));
    algorithms.extend([
        make_algorithm(
            "double-binary-tree",
            "two binary trees, half of the vector on each",
            build_double_binary_tree,
        )
        .with_parameters(&[&SEGMENT]),
        make_algorithm(
            "rabenseifner",
            "recursive halving, then gather",
            build_rabenseifner,
        )
        .with_parameters(&[&RADIX])
        .with_rank_order(),
    ]);
    algorithms
}

/// Each rank reduces its children's results with its input and sends that to its parent. Cost on a
/// binomial tree: (α + mβ) log P; on a chain with n segments: (P+n-2)(α + mβ/n).
pub(super) fn build_tree(schedule: &mut Schedule, call: &GroupCall, tree: &ContiguousTree) {
    build_segmented(schedule, call.segment_len, |schedule| {
        tree.neighbors()
            .reduce_to_root(schedule, &call.group, call.input, call.output);
    });
}

/// Cost with n segments: about (2 log P + 2n)(α + mβ/2n).
pub(super) fn build_double_binary_tree(schedule: &mut Schedule, call: &GroupCall) {
    build_segmented(schedule, call.segment_len, |schedule| {
        for (half, neighbors) in make_double_binary_tree(&call.group, call.root)
            .iter()
            .enumerate()
        {
            let [input, output] = [call.input, call.output].map(|span| span.block(half, 2));
            neighbors.reduce_to_root(schedule, &call.group, input, output);
        }
    });
}

/// Butterfly reduce-scatter, then a gather over the same edges. Cost: 2α log P + 2mβ(P-1)/P.
fn build_rabenseifner(schedule: &mut Schedule, call: &GroupCall) {
    let radix = call.get_value(&RADIX);
    let butterfly = Butterfly::new(call.group.size, radix, PeerOrder::FarFirst);
    let work = if call.is_root() {
        call.output
    } else {
        schedule.allocate_scratch(call.input.len)
    };
    let folding = RankFolding::new(&call.group, butterfly.size, call.root);
    let Some(active) = folding.reduce_pairs(schedule, &call.with_buffers(call.input, work)) else {
        return;
    };
    let pattern = butterfly.make_permuted_pattern(active.group.local_index);
    let block = pattern.reduce_scatter_in_output(schedule, &active);

    let root = butterfly.get_position(active.root);
    let by_position =
        (active.group).make_subgroup(butterfly.size, pattern.initial_block, move |position| {
            butterfly.find_member(position)
        });
    let tree = TreeShape::Knomial(radix).make_tree(&by_position, root);
    tree.gather(
        schedule,
        &active
            .with_group(by_position, root)
            .with_buffers(block, work),
    );
}
