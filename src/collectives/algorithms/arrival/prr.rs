//! The pre-reduced ring (PRR) all-reduce (Proficz).
//!
//! In round `t` of a ring, position `i` forwards segment `i - t`. PRR sorts the ring by arrival and
//! lets early positions start at a negative round, so some segments are partially reduced before
//! the last rank arrives. With balanced arrivals it equals the standard ring.

use super::ArrivalEstimates;
use super::arrival_order::{compute_sorted_delays, get_ring_neighbors, sort_by_arrival};
use crate::collectives::schedule::{Call, OperandSide, Schedule};

pub fn allreduce(call: &Call, estimates: &ArrivalEstimates) -> Schedule {
    let (input, output, rank_count) = (call.input(), call.output(), call.rank_count());
    let mut schedule = Schedule::default();
    if rank_count == 1 {
        schedule.copy(input, output);
        return schedule;
    }
    schedule.set_limits(estimates.compute_pipeline_limits(call.bytes() / rank_count));
    let group = sort_by_arrival(estimates, call.rank);
    let [previous, next] = get_ring_neighbors(&group);
    let early_rounds =
        count_early_rounds(&compute_sorted_delays(estimates, call.bytes() / rank_count));
    let start_positions = compute_start_positions(&early_rounds);
    let max_early_rounds = early_rounds[0];
    // Returns the segment that `position` sends in `round` and its hop number, if it sends one.
    let find_transfer = move |position: usize, round: usize| {
        let segment = (position + max_early_rounds + 3 * rank_count - round) % rank_count;
        let hop = (round + segment - start_positions[segment]).checked_sub(max_early_rounds)?;
        (hop < 2 * rank_count - 2).then_some((segment, hop))
    };
    schedule.repeat(
        max_early_rounds + 2 * rank_count - 2,
        move |round, schedule| {
            if let Some((segment, hop)) = find_transfer(group.local_index, round) {
                let source = if hop == 0 { input } else { output };
                schedule.send(next, source.block(segment, rank_count));
            }
            if let Some((segment, hop)) = find_transfer(group.index_before(1), round) {
                let into = output.block(segment, rank_count);
                if hop < rank_count - 1 {
                    schedule.receive_reduce(
                        previous,
                        OperandSide::Left,
                        input.block(segment, rank_count),
                        into,
                    );
                } else {
                    schedule.receive(previous, into);
                }
            }
        },
    );
    schedule
}

/// Returns the number of rounds that each position can execute before the last arrival.
fn count_early_rounds(delays: &[u64]) -> Vec<usize> {
    let last = delays.len() - 1;
    let mut early_rounds = vec![0; delays.len()];
    for position in (0..last).rev() {
        let round_count = early_rounds[position + 1];
        let has_time = delays[last] - delays[position + 1] > round_count as u64;
        early_rounds[position] = round_count + usize::from(has_time);
    }
    early_rounds
}

/// Returns the position at which each segment starts.
fn compute_start_positions(early_rounds: &[usize]) -> Vec<usize> {
    let mut start_positions = Vec::with_capacity(early_rounds.len());
    for (position, round_count) in early_rounds.iter().enumerate() {
        start_positions.resize(position + round_count + 1, position);
    }
    start_positions
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prr_starts_more_segments_at_early_positions() {
        let early_rounds = count_early_rounds(&[0, 0, 0, 2]);
        assert_eq!(early_rounds, [2, 1, 0, 0]);
        assert_eq!(compute_start_positions(&early_rounds), [0, 0, 0, 3]);
    }
}
