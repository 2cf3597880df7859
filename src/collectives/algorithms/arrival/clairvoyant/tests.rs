use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// Sender, receiver and segment.
type SegmentTransfer = (usize, usize, usize);

fn make_inputs(arrivals: &[u64], segment_count: usize, root: usize) -> TransferPlanInputs {
    TransferPlanInputs {
        planner: "clairvoyant",
        arrivals: arrivals.to_vec(),
        segment_count,
        root,
    }
}

/// An unoptimized reference implementation of the Clairvoyant rule.
fn compute_reference_rounds(inputs: &TransferPlanInputs) -> Vec<Vec<SegmentTransfer>> {
    let (rank_count, root) = (inputs.arrivals.len(), inputs.root);
    let mut has_segment = vec![vec![true; inputs.segment_count]; rank_count];
    let mut rounds = Vec::new();
    loop {
        let unfinished =
            (0..rank_count).filter(|&rank| rank == root || has_segment[rank].contains(&true));
        let mut group: Vec<_> = unfinished.collect();
        if group == [root] {
            return rounds;
        }
        group.retain(|&rank| inputs.arrivals[rank] <= rounds.len() as u64);
        group.sort_by_key(|&rank| rank != root);
        let mut round: Vec<SegmentTransfer> = Vec::new();
        for &to in &group {
            let can_send = |from: usize, segment: usize| {
                let is_used = |&(sender, receiver, sent_segment): &SegmentTransfer| {
                    sender == from || (receiver, sent_segment) == (from, segment)
                };
                from != to && has_segment[from][segment] && !round.iter().any(is_used)
            };
            let choice = (0..inputs.segment_count)
                .filter(|&segment| has_segment[to][segment] || to == group[0])
                .flat_map(|segment| group.iter().map(move |&from| (from, segment)))
                .find(|&(from, segment)| can_send(from, segment));
            if let Some((from, segment)) = choice {
                (has_segment[from][segment], has_segment[to][segment]) = (false, true);
                round.push((from, to, segment));
            }
        }
        rounds.push(round);
    }
}

/// Asserts that the optimized planner matches the reference, and returns the reference's rounds.
fn check_against_reference(
    arrivals: &[u64],
    segment_count: usize,
    root: usize,
) -> Vec<Vec<SegmentTransfer>> {
    let inputs = make_inputs(arrivals, segment_count, root);
    let rounds = compute_reference_rounds(&inputs);
    let mut plan = TransferPlan::new(arrivals.len(), 0);
    for &(from, to, segment) in rounds.iter().flatten() {
        plan.add_transfer(from, to, segment);
    }
    assert_eq!(
        planner::compute_plan(&inputs),
        plan,
        "{arrivals:?}, root {root}"
    );
    rounds
}

#[test]
fn planner_matches_known_schedule_for_four_ranks_and_segments() {
    let expected = [
        vec![(1, 0, 0), (0, 1, 1), (3, 2, 0), (2, 3, 1)],
        vec![(2, 0, 0), (3, 1, 1), (0, 2, 2), (1, 3, 2)],
        vec![(1, 0, 1), (0, 1, 3), (3, 2, 2), (2, 3, 3)],
        vec![(2, 0, 2), (3, 1, 3)],
        vec![(1, 0, 3)],
    ];
    assert_eq!(check_against_reference(&[0; 4], 4, 0), expected);
}

#[test]
fn planner_minimizes_rounds_for_balanced_arrivals() {
    for rank_count in [2usize, 3, 4, 5, 7, 8, 12, 16, 33, 64] {
        for segment_count in [1, 2, 7, 33] {
            let min_rounds = segment_count + rank_count.next_power_of_two().ilog2() as usize - 1;
            assert_eq!(
                check_against_reference(&vec![0; rank_count], segment_count, 0).len(),
                min_rounds
            );
        }
    }
}

#[test]
fn planner_matches_known_round_counts_for_late_ranks() {
    let count_rounds =
        |arrivals: &[u64], segment_count| check_against_reference(arrivals, segment_count, 0).len();
    assert_eq!(count_rounds(&[0, 0, 0, 2], 4), 7);
    assert_eq!(count_rounds(&[0, 1, 2, 3], 4), 8);
    assert_eq!(count_rounds(&[0, 0, 0, 8], 4), 12);
    assert_eq!(count_rounds(&[8, 0, 0, 0], 4), 12);
    assert_eq!(count_rounds(&[0, 0, 0, 0, 0, 0, 0, 20], 8), 28);
}

#[test]
fn planner_matches_reference_on_random_arrivals() {
    let mut rng = ChaCha8Rng::seed_from_u64(5);
    for case in 0..200 {
        let size_range = if case < 1 { 65..80 } else { 1..14 };
        let (rank_count, segment_count) = (
            rng.random_range(size_range.clone()),
            rng.random_range(size_range),
        );
        let max_delay = rng.random_range(1..60);
        let arrivals: Vec<_> = (0..rank_count)
            .map(|_| rng.random_range(0..max_delay))
            .collect();
        check_against_reference(&arrivals, segment_count, rng.random_range(0..rank_count));
    }
}

#[test]
fn planner_matches_reference_at_every_bit_set_width() {
    for segment_count in [64, 65, 512, 513] {
        check_against_reference(&[40, 0, 3, 0], segment_count, 2);
    }
}

#[test]
fn planner_skips_idle_rounds() {
    let plan = |delay| planner::compute_plan(&make_inputs(&[0, 0, delay], 4, 0));
    assert_eq!(plan(1 << 60), plan(100));
}
