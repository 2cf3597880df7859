//! Scatters on a tree sorted by arrival time (Proficz): SLIN on a star and SBN on a binomial tree.
//! In the background variants, BSLN and BSBN, a rank receives and forwards data while it is still
//! computing, and its call only copies its own block to the output.

use super::ArrivalEstimates;
use super::tree::{SortedTree, TreeDirection};
use crate::collectives::schedule::{Call, InFlightLimits, MAX_WINDOW, Schedule};

/// One send at a time, so that sends to late ranks take no bandwidth from sends to early ranks.
pub const SERIAL_SEND_LIMITS: InFlightLimits = InFlightLimits {
    window: MAX_WINDOW,
    max_sends: 1,
};

pub fn build_linear(call: &Call, estimates: &ArrivalEstimates, in_background: bool) -> Schedule {
    let tree = SortedTree::star(estimates, call.rank, call.root, TreeDirection::FromRoot);
    build_scatter(call, &tree, in_background)
}

pub fn build_binomial(call: &Call, estimates: &ArrivalEstimates, in_background: bool) -> Schedule {
    let tree = SortedTree::binomial(estimates, call.rank, call.root, TreeDirection::FromRoot);
    build_scatter(call, &tree, in_background)
}

fn build_scatter(call: &Call, tree: &SortedTree, in_background: bool) -> Schedule {
    let mut schedule = Schedule::default();
    schedule.set_limits(SERIAL_SEND_LIMITS);
    let Some(parent) = tree.parent else {
        send_from_root(&mut schedule, call, tree);
        return schedule;
    };
    let block_count = tree.subtree.len();
    let data = if block_count > 1 || in_background {
        schedule.allocate_scratch(block_count * call.count)
    } else {
        call.output()
    };
    schedule.receive(parent, data);
    for subtree in &tree.child_subtrees {
        schedule.send(
            tree.get_child_rank(subtree),
            tree.get_child_blocks(data, subtree),
        );
    }
    if in_background {
        schedule.wait_for_arrival();
    }
    schedule.copy(data.block(0, block_count), call.output());
    schedule
}

/// Messages hold blocks in tree order, so the root packs each multi-block message.
fn send_from_root(schedule: &mut Schedule, call: &Call, tree: &SortedTree) {
    let block = |index| {
        call.input()
            .block(tree.group.get_rank(index), call.rank_count())
    };
    for subtree in &tree.child_subtrees {
        let mut data = block(subtree.start);
        if subtree.len() > 1 {
            data = schedule.allocate_scratch(subtree.len() * call.count);
            for (offset, index) in subtree.clone().enumerate() {
                schedule.copy(block(index), data.block(offset, subtree.len()));
            }
        }
        schedule.send(tree.get_child_rank(subtree), data);
    }
    schedule.copy(block(0), call.output());
}
