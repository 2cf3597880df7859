//! An all-gather for a few ranks that arrive much later than the rest.
//!
//! While waiting, the early ranks send their blocks directly to the late ranks and run a ring
//! all-gather among themselves. The late ranks' blocks are then pipelined through all ranks in
//! small segments:
//!
//! ```text
//! before rank 3 arrives   0 → 1 → 2 → 0, and each → 3
//! after                   3 → 0 → 1 → 2
//! ```
//!
//! It transfers as much before the last arrival as BDR, but as one continuous stream per link
//! instead of between all pairs. With balanced arrivals it equals the standard ring.

use super::ArrivalEstimates;
use super::arrival_order::{compute_sorted_delays, get_ring_neighbors};
use super::block_ring::BlockRing;
use crate::collectives::schedule::{Call, Schedule};

pub fn allgather(call: &Call, estimates: &ArrivalEstimates, segment_count: usize) -> Schedule {
    let (blocks, rank_count) = (BlockRing::new(call, estimates), call.rank_count());
    let early_count = choose_early_count(&compute_sorted_delays(estimates, call.bytes()));
    let mut schedule = Schedule::default();
    if blocks.group.local_index < early_count {
        build_early_phase(&mut schedule, blocks.clone(), early_count);
    } else if estimates.has_background_progress() {
        blocks.receive_before_arrival(&mut schedule, early_count, move |round| {
            get_early_sender(round, early_count)
        });
    } else {
        let blocks = blocks.clone();
        schedule.repeat(early_count, move |round, schedule| {
            let position = get_early_sender(round, early_count);
            schedule.receive(
                blocks.group.get_rank(position),
                blocks.get_output_block(position),
            )
        });
    }
    let segment_count = if early_count == 0 { 1 } else { segment_count };
    blocks.build_ring_phase(&mut schedule, segment_count, |position| {
        if position < early_count {
            0
        } else {
            rank_count - 1
        }
    });
    schedule
}

/// Returns the number of early positions that minimizes the completion time. Each sends P - 1
/// blocks, starting when the last early position arrives, and then forwards the late blocks.
fn choose_early_count(delays: &[u64]) -> usize {
    let (rank_count, last) = (delays.len() as u64, delays[delays.len() - 1]);
    let get_end_time = |&early_count: &usize| match early_count {
        0 => last + rank_count - 1,
        _ => last.max(delays[early_count - 1] + rank_count - 1) + rank_count - early_count as u64,
    };
    (0..delays.len()).min_by_key(get_end_time).unwrap_or(0)
}

/// Returns the early position that sends to the late ranks in `round`. One sender per round gives
/// the same message order with or without background progress. The sender moves against the ring
/// direction, so that the stalls that it causes do not accumulate.
fn get_early_sender(round: usize, early_count: usize) -> usize {
    early_count - 1 - round
}

/// Adds an early position's steps: the ring among the early positions and the sends to late ranks.
fn build_early_phase(schedule: &mut Schedule, blocks: BlockRing, early_count: usize) {
    let ring =
        (blocks.group).make_subgroup(early_count, blocks.group.local_index, |position| position);
    let [previous, next] = get_ring_neighbors(&ring);
    schedule.repeat(early_count, move |round, schedule| {
        if get_early_sender(round, early_count) == ring.local_index {
            let (group, input) = (blocks.group.clone(), blocks.input);
            schedule.repeat(group.size - early_count, move |index, schedule| {
                schedule.send(group.get_rank(early_count + index), input)
            });
        }
        if round + 1 < early_count {
            schedule.send(next, blocks.get_send_block(ring.index_before(round)));
            schedule.receive(
                previous,
                blocks.get_output_block(ring.index_before(round + 1)),
            );
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choose_early_count_minimizes_completion_time() {
        assert_eq!(choose_early_count(&[0, 0, 0, 0]), 0);
        assert_eq!(choose_early_count(&[0, 0, 0, 1]), 0);
        assert_eq!(choose_early_count(&[0, 0, 0, 2]), 3);
        assert_eq!(choose_early_count(&[0, 0, 9, 9]), 2);
    }
}
