//! An all-reduce for one late rank, based on StragglAR (arXiv 2505.23523).
//!
//! While waiting, the P - 1 early ranks reduce-scatter P - 1 chunks. In round `r`, the straggler
//! and early rank `r` exchange and reduce their partial results for chunk `r`. Concurrently, each
//! fully reduced chunk spreads by recursive doubling. If P is a power of two, this takes P + log2 P
//! - 2 rounds after the straggler arrives, compared with 2P - 2 for the ring.
//!
//! The rounds must stay in lockstep, which fails over TCP once a message exceeds what a connection
//! sends at once. Chunks can therefore be split into segments, each with its own rounds.

use fixedbitset::FixedBitSet;

use super::ArrivalEstimates;
use super::arrival_order::{get_ring_neighbors, sort_by_arrival};
use super::plan::{TransferPlan, TransferPlanInputs};
use crate::collectives::algorithms::primitives::group::RankGroup;
use crate::collectives::schedule::{Call, InFlightLimits, OperandSide, Schedule, Span};

pub fn allreduce(call: &Call, estimates: &ArrivalEstimates, segment_count: usize) -> Schedule {
    let (input, output, chunk_count) = (call.input(), call.output(), call.rank_count() - 1);
    let mut schedule = Schedule::default();
    if chunk_count == 0 {
        schedule.copy(input, output);
        return schedule;
    }
    // Enforce lockstep: chunks that shared a link would all complete only at the end.
    schedule.set_limits(InFlightLimits {
        window: 2,
        max_sends: 1,
    });
    let group = sort_by_arrival(estimates, call.rank);
    let (local_index, straggler) = (group.local_index, chunk_count);
    let partial =
        (local_index != straggler).then(|| reduce_scatter(&mut schedule, &group, input, output));
    let inputs = TransferPlanInputs {
        planner: "stragglar",
        arrivals: Vec::new(),
        segment_count: chunk_count,
        root: straggler,
    };
    let plan = TransferPlan::get_or_compute(inputs, |_| {
        StragglerPhase::new(chunk_count).compute_plan().0
    });
    let transfer_count = plan.transfers(local_index).len();
    schedule.repeat(segment_count * transfer_count, move |index, schedule| {
        let transfer = plan.transfers(local_index)[index % transfer_count];
        let (peer, chunk) = (group.get_rank(transfer.peer()), transfer.segment());
        let get_segment = |chunk: Span| chunk.block(index / transfer_count, segment_count);
        let result = get_segment(output.block(chunk, chunk_count));
        let is_straggler_exchange =
            [(chunk, straggler), (straggler, chunk)].contains(&(local_index, transfer.peer()));
        // Both ranks use the straggler's data as the right operand, for bitwise identical results.
        let (local_data, incoming) = match partial {
            Some(partial) => (get_segment(partial), OperandSide::Right),
            None => (
                get_segment(input.block(chunk, chunk_count)),
                OperandSide::Left,
            ),
        };
        match (is_straggler_exchange, transfer.is_send) {
            (true, true) => schedule.send(peer, local_data),
            (true, false) => schedule.receive_reduce(peer, incoming, local_data, result),
            (false, true) => schedule.send(peer, result),
            (false, false) => schedule.receive(peer, result),
        }
    });
    schedule
}

/// Adds a ring reduce-scatter among the early positions and returns this rank's partial chunk. That
/// is in scratch space, because it is still being sent while the final chunk is written.
fn reduce_scatter(schedule: &mut Schedule, group: &RankGroup, input: Span, output: Span) -> Span {
    let (local_index, chunk_count) = (group.local_index, group.size - 1);
    let ring = group.make_subgroup(chunk_count, local_index, |position| position);
    let [previous, next] = get_ring_neighbors(&ring);
    let partial = schedule.allocate_scratch(input.block(local_index, chunk_count).len);
    if chunk_count == 1 {
        schedule.copy(input, partial);
    }
    schedule.repeat(chunk_count - 1, move |round, schedule| {
        let source = if round == 0 { input } else { output };
        schedule.send(
            next,
            source.block(ring.index_before(round + 1), chunk_count),
        );
        let chunk = ring.index_before(round + 2);
        let into = if chunk == local_index {
            partial
        } else {
            output.block(chunk, chunk_count)
        };
        schedule.receive_reduce(
            previous,
            OperandSide::Left,
            input.block(chunk, chunk_count),
            into,
        );
    });
    partial
}

/// Plans the rounds after the straggler arrives. The straggler has position `early_count`.
struct StragglerPhase {
    early_count: usize,
    /// The number of doubling rounds that a chunk needs to reach all ranks.
    depth: usize,
    /// The fully reduced chunks that some rank still lacks, oldest first, with the early positions
    /// that hold them.
    active_chunks: Vec<(usize, FixedBitSet)>,
    plan: TransferPlan,
}

impl StragglerPhase {
    fn new(early_count: usize) -> Self {
        Self {
            early_count,
            depth: (early_count + 1).next_power_of_two().ilog2() as usize,
            active_chunks: Vec::new(),
            plan: TransferPlan::new(early_count + 1, 2 * early_count),
        }
    }

    /// Returns the plan and its round count.
    fn compute_plan(mut self) -> (TransferPlan, usize) {
        let mut round = 0;
        while round < self.early_count || !self.active_chunks.is_empty() {
            self.forward_chunks(round);
            if round < self.early_count {
                self.plan.add_transfer(self.early_count, round, round);
                self.plan.add_transfer(round, self.early_count, round);
                let mut holders = FixedBitSet::with_capacity(self.early_count);
                holders.insert(round);
                self.active_chunks.push((round, holders));
            }
            self.active_chunks.retain(|(_, holders)| !holders.is_full());
            round += 1;
        }
        (self.plan, round)
    }

    /// Assigns receivers to the newest chunks first. Prefers ranks that have no recent chunk to
    /// forward and that will not be exchanging with the straggler when they must forward this one.
    fn forward_chunks(&mut self, round: usize) {
        let mut receivers: Vec<_> = (0..self.early_count)
            .filter(|&rank| rank != round)
            .collect();
        receivers.sort_by_cached_key(|&rank| {
            (self.active_chunks.iter()).rposition(|(_, holders)| holders.contains(rank))
        });
        let mut has_sent = FixedBitSet::with_capacity(self.early_count + 1);
        let mut has_received = has_sent.clone();
        if round < self.early_count {
            has_sent.extend([round, self.early_count]);
        }
        for (chunk, holders) in self.active_chunks.iter_mut().rev() {
            let senders = holders.ones().chain([self.early_count]);
            let senders: Vec<_> = senders.filter(|&rank| !has_sent[rank]).collect();
            let candidates = receivers.iter().copied().filter(|&rank| !holders[rank]);
            let (soon_busy, free): (Vec<_>, Vec<_>) =
                candidates.partition(|rank| (round..*chunk + self.depth).contains(rank));
            for (from, to) in senders.into_iter().zip(free.into_iter().chain(soon_busy)) {
                self.plan.add_transfer(from, to, *chunk);
                has_sent.insert(from);
                holders.insert(to);
                has_received.insert(to);
            }
            receivers.retain(|&rank| !has_received[rank]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_rounds(rank_count: usize) -> usize {
        StragglerPhase::new(rank_count - 1).compute_plan().1
    }

    #[test]
    fn round_count_matches_paper_for_powers_of_two() {
        assert_eq!([4, 8, 16, 32, 64].map(count_rounds), [4, 9, 18, 35, 68]);
    }

    #[test]
    fn round_count_is_at_most_rank_count_plus_depth() {
        for rank_count in 2..=70usize {
            let depth = rank_count.next_power_of_two().ilog2() as usize;
            assert!(
                count_rounds(rank_count) <= rank_count + depth,
                "{rank_count}: {}",
                count_rounds(rank_count)
            );
        }
    }
}
