//! The optimized Clairvoyant planner. Segment ownership is stored in bit sets indexed both by rank
//! and by segment, so finding a segment and its sender takes a few word operations. Idle rounds are
//! skipped.

use std::array;
use std::cmp::Reverse;

use super::super::plan::{TransferPlan, TransferPlanInputs};

/// The capacity of the widest bit set that `compute_plan` uses.
pub const MAX_SEGMENTS: usize = 64 * 64;

/// `inputs.arrivals` is in units of rounds.
pub fn compute_plan(inputs: &TransferPlanInputs) -> TransferPlan {
    // Fixed-width bit sets are vectorized, which halves the planning time.
    match inputs.segment_count.div_ceil(64) {
        ..=1 => ClairvoyantPlanner::<1>::new(inputs).plan_rounds(&inputs.arrivals),
        2..=8 => ClairvoyantPlanner::<8>::new(inputs).plan_rounds(&inputs.arrivals),
        _ => ClairvoyantPlanner::<64>::new(inputs).plan_rounds(&inputs.arrivals),
    }
}

/// A *position* is a rank's priority: the root is 0, followed by the other ranks in ascending
/// order. A received segment becomes available at the end of the round.
struct ClairvoyantPlanner<const WORDS: usize> {
    root: usize,
    /// The segments that each position holds.
    segments_by_position: Vec<[u64; WORDS]>,
    /// The transpose of `segments_by_position`, in rows of `idle_senders.len()` words.
    positions_by_segment: Vec<u64>,
    /// The active positions that have not sent in this round.
    idle_senders: Vec<u64>,
    /// A superset of the segments that can still be transferred in this round.
    candidate_segments: [u64; WORDS],
    /// The (position, segment) pairs received in this round.
    received: Vec<(usize, usize)>,
    plan: TransferPlan,
}

impl<const WORDS: usize> ClairvoyantPlanner<WORDS> {
    fn new(inputs: &TransferPlanInputs) -> Self {
        let (rank_count, segment_count) = (inputs.arrivals.len(), inputs.segment_count);
        let (mut all_positions, mut all_segments) = (vec![0; rank_count.div_ceil(64)], [0; WORDS]);
        (0..rank_count).for_each(|position| set_bit(&mut all_positions, position));
        (0..segment_count).for_each(|segment| set_bit(&mut all_segments, segment));
        Self {
            root: inputs.root,
            segments_by_position: vec![all_segments; rank_count],
            positions_by_segment: all_positions.repeat(segment_count),
            idle_senders: all_positions,
            candidate_segments: all_segments,
            received: Vec::new(),
            plan: TransferPlan::new(rank_count, 2 * segment_count),
        }
    }

    fn plan_rounds(mut self, arrivals: &[u64]) -> TransferPlan {
        let get_sort_key = |position| (Reverse(arrivals[self.get_rank(position)]), position);
        let mut pending: Vec<_> = (0..arrivals.len()).map(get_sort_key).collect();
        pending.sort_unstable();
        let mut group = Vec::new();
        let mut round = 0;
        loop {
            if group.len() < 2 {
                match pending.last() {
                    Some(&(Reverse(arrival), _)) => round = round.max(arrival),
                    None => return self.plan,
                }
            }
            while let Some((_, position)) = pending.pop_if(|(arrival, _)| arrival.0 <= round) {
                group.insert(group.partition_point(|&other| other < position), position);
            }
            self.plan_round(group[0], &group[1..]);
            group.retain(|&position| {
                position == 0 || self.segments_by_position[position] != [0; WORDS]
            });
            round += 1;
        }
    }

    fn get_rank(&self, position: usize) -> usize {
        match position {
            0 => self.root,
            _ => position - usize::from(position <= self.root),
        }
    }

    fn plan_round(&mut self, sink: usize, others: &[usize]) {
        self.idle_senders.fill(0);
        set_bit(&mut self.idle_senders, sink);
        let (mut held_once, mut held_twice) = ([0; WORDS], [0; WORDS]);
        for &position in others {
            set_bit(&mut self.idle_senders, position);
            held_twice = compute_union(
                held_twice,
                compute_intersection(held_once, self.segments_by_position[position]),
            );
            held_once = compute_union(held_once, self.segments_by_position[position]);
        }
        self.candidate_segments = compute_union(
            held_twice,
            compute_intersection(held_once, self.segments_by_position[sink]),
        );

        if let Some(segment) = find_first_common_bit(&held_once, &held_once) {
            self.try_receive(sink, segment);
        }
        for &position in others {
            self.receive_lowest_segment(position, others.len() + 1 - self.received.len());
        }
        while let Some((position, segment)) = self.received.pop() {
            set_bit(&mut self.segments_by_position[position], segment);
            set_bit(
                &mut self.positions_by_segment[segment * self.idle_senders.len()..],
                position,
            );
        }
    }

    /// Tries candidate segments one by one while that is cheaper than computing the union over all
    /// idle senders.
    fn receive_lowest_segment(&mut self, position: usize, idle_count: usize) {
        let can_send = test_bit(&self.idle_senders, position);
        for _ in 0..=idle_count / 32 {
            let Some(segment) = find_first_common_bit(
                &self.segments_by_position[position],
                &self.candidate_segments,
            ) else {
                return;
            };
            if self.try_receive(position, segment) {
                return;
            }
            if can_send {
                break;
            }
            clear_bit(&mut self.candidate_segments, segment);
        }
        let local_segments =
            std::mem::replace(&mut self.segments_by_position[position], [0; WORDS]);
        let available = self.collect_available_segments();
        self.segments_by_position[position] = local_segments;
        self.candidate_segments = if can_send {
            compute_union(available, local_segments)
        } else {
            available
        };
        if let Some(segment) = find_first_common_bit(&local_segments, &available) {
            self.try_receive(position, segment);
        }
    }

    fn collect_available_segments(&self) -> [u64; WORDS] {
        let mut segments = [0; WORDS];
        for index in 0..self.idle_senders.len() {
            let mut position_bits = self.idle_senders[index];
            while position_bits != 0 {
                let position = 64 * index + position_bits.trailing_zeros() as usize;
                segments = compute_union(segments, self.segments_by_position[position]);
                position_bits &= position_bits - 1;
            }
        }
        segments
    }

    /// Plans a transfer of `segment` to `position` from its first idle holder. Returns whether
    /// there is one.
    fn try_receive(&mut self, position: usize, segment: usize) -> bool {
        let holders = &mut self.positions_by_segment[segment * self.idle_senders.len()..];
        clear_bit(holders, position);
        let Some(from) = find_first_common_bit(holders, &self.idle_senders) else {
            set_bit(holders, position);
            return false;
        };
        clear_bit(holders, from);
        clear_bit(&mut self.idle_senders, from);
        clear_bit(&mut self.segments_by_position[from], segment);
        clear_bit(&mut self.segments_by_position[position], segment);
        self.received.push((position, segment));
        (self.plan).add_transfer(self.get_rank(from), self.get_rank(position), segment);
        true
    }
}

#[inline(always)]
fn compute_union<const WORDS: usize>(left: [u64; WORDS], right: [u64; WORDS]) -> [u64; WORDS] {
    array::from_fn(|word| left[word] | right[word])
}

#[inline(always)]
fn compute_intersection<const WORDS: usize>(
    left: [u64; WORDS],
    right: [u64; WORDS],
) -> [u64; WORDS] {
    array::from_fn(|word| left[word] & right[word])
}

fn set_bit(words: &mut [u64], bit: usize) {
    words[bit / 64] |= 1 << (bit % 64);
}

fn clear_bit(words: &mut [u64], bit: usize) {
    words[bit / 64] &= !(1 << (bit % 64));
}

fn test_bit(words: &[u64], bit: usize) -> bool {
    words[bit / 64] & (1 << (bit % 64)) != 0
}

#[inline(always)]
fn find_first_common_bit(left: &[u64], right: &[u64]) -> Option<usize> {
    for index in 0..left.len().min(right.len()) {
        let common = left[index] & right[index];
        if common != 0 {
            return Some(64 * index + common.trailing_zeros() as usize);
        }
    }
    None
}
