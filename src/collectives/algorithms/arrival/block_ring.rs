//! The final phase of the arrival-aware all-gathers: each block is forwarded around the
//! arrival-sorted ring only to the ranks that lack it.

use super::ArrivalEstimates;
use super::arrival_order::{get_ring_neighbors, sort_by_arrival};
use crate::collectives::algorithms::primitives::group::RankGroup;
use crate::collectives::schedule::{Call, Schedule, Span};

/// The blocks of an all-gather, indexed by arrival position.
#[derive(Clone)]
pub struct BlockRing {
    pub group: RankGroup,
    pub input: Span,
    output: Span,
}

impl BlockRing {
    pub fn new(call: &Call, estimates: &ArrivalEstimates) -> Self {
        Self {
            group: sort_by_arrival(estimates, call.rank),
            input: call.input(),
            output: call.output(),
        }
    }

    pub fn get_output_block(&self, position: usize) -> Span {
        (self.output).block(self.group.get_rank(position), self.group.size)
    }

    /// Returns the span from which this rank sends the block of `position`.
    pub fn get_send_block(&self, position: usize) -> Span {
        if position == self.group.local_index {
            self.input
        } else {
            self.get_output_block(position)
        }
    }

    /// Receives `count` blocks into scratch space before this rank arrives, then copies them to the
    /// output. Block `index` comes from position `sender(index)`.
    pub fn receive_before_arrival(
        &self,
        schedule: &mut Schedule,
        count: usize,
        sender: impl Fn(usize) -> usize + Clone + Send + 'static,
    ) {
        if count == 0 {
            return;
        }
        let staging = schedule.allocate_scratch(count * self.input.len);
        let (group, from) = (self.group.clone(), sender.clone());
        schedule.repeat(count, move |index, schedule| {
            schedule.receive(group.get_rank(from(index)), staging.block(index, count))
        });
        schedule.wait_for_arrival();
        let blocks = self.clone();
        schedule.repeat(count, move |index, schedule| {
            schedule.copy(
                staging.block(index, count),
                blocks.get_output_block(sender(index)),
            )
        });
    }

    /// Forwards the block of each position for `hops(position)` hops. Segment `s` makes hop `h` in
    /// round `s + h`.
    pub fn build_ring_phase(
        self,
        schedule: &mut Schedule,
        segment_count: usize,
        hops: impl Fn(usize) -> usize,
    ) {
        let [previous, next] = get_ring_neighbors(&self.group);
        let is_forwarded =
            |hop: usize, distance: usize| hop < hops(self.group.index_before(distance));
        let active_hops: Vec<_> = (0..self.group.size - 1)
            .map(|hop| (hop, is_forwarded(hop, hop), is_forwarded(hop, hop + 1)))
            .filter(|&(_, sends, receives)| sends || receives)
            .collect();
        schedule.copy(self.input, self.get_output_block(self.group.local_index));
        schedule.repeat(
            self.group.size + segment_count - 2,
            move |round, schedule| {
                let first = active_hops.partition_point(|&(hop, ..)| hop + segment_count <= round);
                for &(hop, sends, receives) in active_hops[first..]
                    .iter()
                    .take_while(|entry| entry.0 <= round)
                {
                    let get_segment = |block: Span| block.block(round - hop, segment_count);
                    if sends {
                        schedule.send(
                            next,
                            get_segment(self.get_send_block(self.group.index_before(hop))),
                        );
                    }
                    if receives {
                        schedule.receive(
                            previous,
                            get_segment(self.get_output_block(self.group.index_before(hop + 1))),
                        );
                    }
                }
            },
        );
    }
}
