//! All-reduce algorithms. All ranks use the same reduction tree, so results are bitwise identical.

use super::{FlatAlgorithm, limit_in_flight, list_segmented_trees, make_algorithm, reduce};
use crate::collectives::algorithms::parameter::{
    BLOCK_SEGMENT, COLUMNS, HIGH_RADIX, MAX_PEERS, RADIX, SEGMENT, SENDS, compute_default_columns,
};
use crate::collectives::algorithms::primitives::butterfly::{Butterfly, PeerOrder};
use crate::collectives::algorithms::primitives::exchange_pattern::ExchangePattern;
use crate::collectives::algorithms::primitives::folding::RankFolding;
use crate::collectives::algorithms::primitives::group::RankGroup;
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::patterns;
use crate::collectives::algorithms::primitives::segmentation::{
    build_cache_blocked, build_segmented,
};
use crate::collectives::algorithms::primitives::tree::ContiguousTree;
use crate::collectives::schedule::{OperandSide, Schedule, Span};

pub(super) fn list_algorithms() -> Vec<FlatAlgorithm> {
    let doubling = |schedule: &mut Schedule, call: &GroupCall| {
        build_recursive_doubling(schedule, call, PeerOrder::NearFirst)
    };
    let mut algorithms = vec![
        make_algorithm(
            "direct",
            "each rank sends its vector to every other rank and reduces locally",
            build_direct,
        )
        .with_parameters(&[&SEGMENT])
        .with_rank_order()
        .with_sweep_limit(),
        make_algorithm(
            "pairwise",
            "direct reduce-scatter, then direct all-gather",
            |schedule, call| {
                build_from_pattern(
                    schedule,
                    call,
                    patterns::make_direct(&call.group, MAX_PEERS),
                );
            },
        )
        .with_parameters(&[&BLOCK_SEGMENT]),
        make_algorithm(
            "ring",
            "ring reduce-scatter, then ring all-gather",
            build_ring,
        )
        .with_parameters(&[&BLOCK_SEGMENT, &SENDS]),
        make_algorithm(
            "recursive-doubling",
            "pairs exchange full vectors at doubling distances",
            doubling,
        )
        .with_rank_order(),
        make_algorithm(
            "recursive-multiplying",
            "groups of `radix` ranks exchange full vectors at increasing distances",
            doubling,
        )
        .with_parameters(&[&HIGH_RADIX])
        .with_rank_order(),
        make_algorithm(
            "rabenseifner",
            "recursive halving, then recursive doubling",
            |schedule, call| {
                build_halving_doubling(schedule, call, PeerOrder::FarFirst);
            },
        )
        .with_parameters(&[&RADIX, &BLOCK_SEGMENT])
        .with_rank_order(),
        make_algorithm(
            "swing",
            "recursive halving and doubling with Swing's shorter peer distances",
            |schedule, call| {
                build_halving_doubling(schedule, call, PeerOrder::Swing);
            },
        )
        .with_parameters(&[&BLOCK_SEGMENT]),
        make_algorithm(
            "swing-doubling",
            "full-vector exchanges with Swing's shorter peer distances",
            |schedule, call| build_recursive_doubling(schedule, call, PeerOrder::Swing),
        ),
        make_algorithm(
            "circulant",
            "Träff's circulant-graph halving and doubling; no folding at any rank count",
            |schedule, call| {
                build_from_pattern(schedule, call, patterns::make_circulant(&call.group));
            },
        )
        .with_parameters(&[&BLOCK_SEGMENT]),
        make_algorithm(
            "torus2d",
            "rings along the rows and columns of a grid",
            build_torus2d,
        )
        .with_parameters(&[&COLUMNS, &BLOCK_SEGMENT]),
        make_algorithm(
            "double-binary-tree",
            "reduce and broadcast on two binary trees, half of the vector on each",
            |schedule, call| {
                reduce::build_double_binary_tree(schedule, call);
                super::bcast::build_double_binary_tree(schedule, call);
            },
        )
        .with_parameters(&[&SEGMENT]),
    ];
    algorithms.extend(list_segmented_trees(build_reduce_bcast));
    algorithms
}

/// One all-to-all exchange of full vectors. Cost: α + (P-1)mβ.
fn build_direct(schedule: &mut Schedule, call: &GroupCall) {
    build_segmented(schedule, call.segment_len, |schedule| {
        let result = exchange_and_reduce(schedule, &call.group, call.input, call.output);
        schedule.copy(result, call.output);
    });
}

/// Sends `partial` to all members and reduces their vectors in member order. Returns the span of
/// the result, which is `into`, or scratch space if `into` is being sent.
fn exchange_and_reduce(
    schedule: &mut Schedule,
    group: &RankGroup,
    partial: Span,
    into: Span,
) -> Span {
    if group.size == 1 {
        return partial;
    }
    let into = if into == partial {
        schedule.allocate_scratch(partial.len)
    } else {
        into
    };
    // In a large group the sends would fill the window, so each member sends in its own round.
    let send_round = if group.size <= MAX_PEERS {
        0
    } else {
        group.local_index
    };
    let group = group.clone();
    schedule.repeat(group.size, move |source, schedule| {
        if source == send_round {
            let group = group.clone();
            schedule.repeat(group.size - 1, move |index, schedule| {
                schedule.send(group.get_rank(group.index_after(index + 1)), partial)
            });
        }
        let from = group.get_rank(source);
        match (source, group.local_index) {
            (0, 0) | (1, 1) => {}
            (1, 0) => schedule.receive_reduce(from, OperandSide::Right, partial, into),
            (0, 1) => schedule.receive_reduce(from, OperandSide::Left, partial, into),
            (0, _) => schedule.receive(from, into),
            _ if source == group.local_index => schedule.reduce(into, partial, into),
            _ => schedule.receive_reduce(from, OperandSide::Right, into, into),
        }
    });
    into
}

/// Exchanges full vectors within groups of k in each butterfly stage. Cost: (α + (k-1)mβ) log P.
///
/// Swing's peers are visited farthest first; in the opposite order, ranks would have different
/// reduction trees.
pub(super) fn build_recursive_doubling(
    schedule: &mut Schedule,
    call: &GroupCall,
    peer_order: PeerOrder,
) {
    let butterfly = Butterfly::new(call.group.size, call.get_value(&RADIX), peer_order);
    RankFolding::new(&call.group, butterfly.size, 0).allreduce(
        schedule,
        call,
        |schedule, active| {
            let stage_count = butterfly.stage_count();
            // A stage cannot write the buffer that it sends, so double-buffer, ending in the output.
            let buffers = [
                active.output,
                schedule.allocate_scratch(if stage_count > 1 { active.input.len } else { 0 }),
            ];
            let result = (0..stage_count).fold(active.input, |partial, stage| {
                let stage_group = butterfly.make_stage_group(&active.group, stage);
                exchange_and_reduce(
                    schedule,
                    &stage_group,
                    partial,
                    buffers[(stage_count - 1 - stage) % 2],
                )
            });
            schedule.copy(result, active.output);
        },
    );
}

/// Ring reduce-scatter and all-gather. Cost: 2(P-1)α + 2mβ(P-1)/P.
fn build_ring(schedule: &mut Schedule, call: &GroupCall) {
    limit_in_flight(schedule, call.get_value(&SENDS));
    patterns::make_ring(&call.group).allreduce(schedule, call);
}

fn build_from_pattern(schedule: &mut Schedule, call: &GroupCall, pattern: ExchangePattern) {
    build_cache_blocked(schedule, call, move |schedule, call| {
        pattern.allreduce(schedule, call)
    });
}

/// Butterfly reduce-scatter and all-gather. Cost: 2α log P + 2mβ(P-1)/P.
fn build_halving_doubling(schedule: &mut Schedule, call: &GroupCall, peer_order: PeerOrder) {
    let butterfly = Butterfly::new(call.group.size, call.get_value(&RADIX), peer_order);
    RankFolding::new(&call.group, butterfly.size, 0).allreduce(
        schedule,
        call,
        |schedule, active| {
            build_from_pattern(
                schedule,
                active,
                butterfly.make_permuted_pattern(active.group.local_index),
            );
        },
    );
}

/// 2D-torus all-reduce (Mikami et al.) on Y rows of X ranks. Cost: 2(X+Y-2)α + 2mβ(P-1)/P.
///
/// 1. Ring reduce-scatter along each row.
/// 2. Ring all-reduce of the resulting m/X bytes along each column.
/// 3. Ring all-gather along each row.
///
/// Ranks that do not fill a row are folded (see [`RankFolding`]).
fn build_torus2d(schedule: &mut Schedule, call: &GroupCall) {
    let size = call.group.size;
    let column_count = match call.get_value(&COLUMNS) {
        0 => compute_default_columns(size),
        column_count => column_count.min(size),
    };
    let row_count = size / column_count;
    if row_count == 1 || column_count == 1 {
        return build_ring(schedule, call);
    }
    limit_in_flight(schedule, call.get_value(&SENDS));
    RankFolding::new(&call.group, row_count * column_count, 0).allreduce(
        schedule,
        call,
        |schedule, grid| {
            let (y, x) = (
                grid.group.local_index / column_count,
                grid.group.local_index % column_count,
            );
            let row = grid.with_group(
                grid.group
                    .make_subgroup(column_count, x, move |x| y * column_count + x),
                0,
            );
            let column = grid.with_group(
                grid.group
                    .make_subgroup(row_count, y, move |y| y * column_count + x),
                0,
            );

            let block = patterns::make_ring(&row.group).reduce_scatter_in_output(schedule, &row);
            patterns::make_ring(&column.group)
                .allreduce(schedule, &column.with_vector(block, block));
            patterns::make_ring(&row.group)
                .allgather(schedule, &row.with_buffers(block, row.output));
        },
    );
}

/// Reduce to rank 0, then broadcast. Cost on a binomial tree: 2(α + mβ) log P.
fn build_reduce_bcast(schedule: &mut Schedule, call: &GroupCall, tree: &ContiguousTree) {
    reduce::build_tree(schedule, call, tree);
    super::bcast::build_tree(schedule, call, tree);
}
