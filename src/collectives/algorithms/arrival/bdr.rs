//! The background disseminated ring (BDR) all-gather (Proficz).
//!
//! The ring is sorted by arrival. Until the last rank arrives, each arrived rank sends its block
//! directly to its predecessors, one per time slot, and ranks that are still computing receive in
//! the background. Each block is then forwarded around the ring only to the ranks that lack it.
//! With balanced arrivals it equals the standard ring.

use super::ArrivalEstimates;
use super::arrival_order::compute_sorted_delays;
use super::block_ring::BlockRing;
use super::plan::{TransferPlan, TransferPlanInputs};
use crate::collectives::schedule::{Call, Schedule};

pub fn allgather(call: &Call, estimates: &ArrivalEstimates, segment_count: usize) -> Schedule {
    let blocks = BlockRing::new(call, estimates);
    let (local_index, rank_count) = (blocks.group.local_index, call.rank_count());
    let inputs = TransferPlanInputs {
        planner: "bdr",
        arrivals: compute_sorted_delays(estimates, call.bytes()),
        segment_count: rank_count,
        root: 0,
    };
    let plan = TransferPlan::get_or_compute(inputs, |inputs| plan_early_sends(&inputs.arrivals));
    let mut schedule = Schedule::default();
    let staged_count = if estimates.has_background_progress() {
        plan.pre_arrival_count(local_index)
    } else {
        0
    };
    let early_plan = plan.clone();
    blocks.receive_before_arrival(&mut schedule, staged_count, move |index| {
        early_plan.transfers(local_index)[index].peer()
    });
    let (early_plan, early_blocks) = (plan.clone(), blocks.clone());
    schedule.repeat(
        plan.transfers(local_index).len() - staged_count,
        move |index, schedule| {
            let transfer = early_plan.transfers(local_index)[staged_count + index];
            let peer = early_blocks.group.get_rank(transfer.peer());
            if transfer.is_send {
                schedule.send(peer, early_blocks.input);
            } else {
                schedule.receive(peer, early_blocks.get_output_block(transfer.peer()));
            }
        },
    );
    blocks.build_ring_phase(&mut schedule, segment_count, |position| {
        rank_count - 1 - plan.send_count(position)
    });
    schedule
}

/// Plans the sends before the last arrival. `arrivals` is sorted and in units of time slots.
pub(super) fn plan_early_sends(arrivals: &[u64]) -> TransferPlan {
    let rank_count = arrivals.len();
    let mut plan = TransferPlan::new(rank_count, 0);
    let mut last_receive_slot = vec![None; rank_count];
    // Sorted by descending arrival, then by position.
    let mut senders: Vec<usize> = Vec::new();
    let (mut arrived_count, mut slot) = (0, 0);
    loop {
        if senders.is_empty() {
            slot = arrivals[arrived_count];
        }
        let new_arrivals = arrived_count..arrivals.partition_point(|&arrival| arrival <= slot);
        new_arrivals
            .clone()
            .for_each(|position| plan.mark_arrival(position));
        arrived_count = new_arrivals.end;
        if arrived_count == rank_count {
            return plan;
        }
        senders.splice(..0, new_arrivals);
        senders.retain(|&from| {
            let to = (from + rank_count - 1 - plan.send_count(from)) % rank_count;
            if last_receive_slot[to].replace(slot) != Some(slot) {
                plan.add_transfer(from, to, from);
            }
            plan.send_count(from) < rank_count - 1
        });
        slot += 1;
    }
}
