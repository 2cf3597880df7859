//! Gathers ordered by arrival time (Proficz). In the background variants, a rank receives while it
//! is still computing, so that ranks that have arrived can leave the call.

use super::ArrivalEstimates;
use super::scatter::SERIAL_SEND_LIMITS;
use super::tree::{SortedTree, TreeDirection};
use crate::collectives::schedule::{Call, Schedule, Span};

/// The size of the first reply to the root's request. The remainder of the block overlaps with the
/// request to the next rank.
const FIRST_SEGMENT_BYTES: usize = 1024;

/// Sorted linear synchronized gather (SLS, or BSLS in the background): the root requests each block
/// in arrival order, which avoids unexpected messages.
pub fn build_linear_sync(
    call: &Call,
    estimates: &ArrivalEstimates,
    root: usize,
    in_background: bool,
) -> Schedule {
    let mut schedule = Schedule::default();
    let first_len = call.count.min(FIRST_SEGMENT_BYTES);
    let split_block = |block: Span| [block.slice(0..first_len), block.slice(first_len..block.len)];
    if call.rank != root {
        schedule.receive_signal(root);
        schedule.fence();
        for segment in split_block(call.input()) {
            schedule.send(root, segment);
        }
        return schedule;
    }
    let tree = SortedTree::star(estimates, root, root, TreeDirection::ToRoot);
    receive_at_root(
        &mut schedule,
        call,
        &tree,
        in_background,
        |schedule, from, into| {
            let [first, rest] = split_block(into);
            schedule.send_signal(from);
            schedule.receive(from, first);
            schedule.fence();
            schedule.receive(from, rest);
        },
    );
    schedule
}

/// Sorted binomial gather (SBN, or BSBN in the background).
pub fn build_binomial(call: &Call, estimates: &ArrivalEstimates, in_background: bool) -> Schedule {
    let mut schedule = Schedule::default();
    let tree = SortedTree::binomial(estimates, call.rank, call.root, TreeDirection::ToRoot);
    let Some(parent) = tree.parent else {
        receive_at_root(&mut schedule, call, &tree, in_background, Schedule::receive);
        return schedule;
    };
    let block_count = tree.subtree.len();
    let data = if block_count > 1 {
        schedule.allocate_scratch(block_count * call.count)
    } else {
        call.input()
    };
    for subtree in &tree.child_subtrees {
        schedule.receive(
            tree.get_child_rank(subtree),
            tree.get_child_blocks(data, subtree),
        );
    }
    if in_background && block_count > 1 {
        schedule.wait_for_arrival();
    }
    schedule.copy(call.input(), data.block(0, block_count));
    schedule.send(parent, data);
    schedule
}

/// BSLB all-gather: a BSLS gather to the rank expected last, then a binomial broadcast.
pub fn build_gather_bcast(call: &Call, estimates: &ArrivalEstimates) -> Schedule {
    let root = estimates.order()[call.rank_count() - 1];
    let mut schedule =
        build_linear_sync(call, estimates, root, estimates.has_background_progress());
    schedule.set_limits(SERIAL_SEND_LIMITS);
    let tree = SortedTree::binomial(estimates, call.rank, root, TreeDirection::FromRoot);
    if let Some(parent) = tree.parent {
        schedule.receive(parent, call.output());
    }
    for subtree in &tree.child_subtrees {
        schedule.send(tree.get_child_rank(subtree), call.output());
    }
    schedule
}

fn receive_at_root(
    schedule: &mut Schedule,
    call: &Call,
    tree: &SortedTree,
    in_background: bool,
    receive: impl Fn(&mut Schedule, usize, Span),
) {
    let block = |index| {
        call.output()
            .block(tree.group.get_rank(index), call.rank_count())
    };
    let mut staged = Vec::new();
    for subtree in &tree.child_subtrees {
        let mut into = block(subtree.start);
        if in_background || subtree.len() > 1 {
            into = schedule.allocate_scratch(subtree.len() * call.count);
            staged.push((subtree, into));
        }
        receive(schedule, tree.get_child_rank(subtree), into);
    }
    if in_background {
        schedule.wait_for_arrival();
    }
    schedule.copy(call.input(), block(0));
    for (subtree, data) in staged {
        for (offset, index) in subtree.clone().enumerate() {
            schedule.copy(data.block(offset, subtree.len()), block(index));
        }
    }
}
