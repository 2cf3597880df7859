//! The Clairvoyant reduce (Marendic et al.; Proficz and Ocetkiewicz).
//!
//! The vector is split into S segments. In each round, every rank that has arrived receives and
//! reduces the lowest segment that it shares with another arrived rank, and the sender drops that
//! segment. The first arrived rank in priority order (the root, if it has arrived) also receives
//! segments that it has dropped. Balanced arrivals take the optimal S + log2 P - 1 rounds, and a
//! very late rank adds S rounds after its arrival.

mod planner;
#[cfg(test)]
mod tests;

pub use planner::MAX_SEGMENTS;

use super::ArrivalEstimates;
use super::plan::{TransferPlan, TransferPlanInputs};
use crate::collectives::schedule::{Call, OperandSide, Schedule};

pub fn reduce(call: &Call, estimates: &ArrivalEstimates, segment_count: usize) -> Schedule {
    let (rank, input) = (call.rank, call.input());
    let mut schedule = Schedule::default();
    if call.rank_count() == 1 {
        schedule.copy(input, call.output());
        return schedule;
    }
    let inputs = TransferPlanInputs {
        planner: "clairvoyant",
        arrivals: estimates.delays_in_messages(call.bytes() / segment_count),
        segment_count,
        root: call.root,
    };
    let plan = TransferPlan::get_or_compute(inputs, planner::compute_plan);
    let accumulator = if call.is_root() {
        call.output()
    } else {
        schedule.allocate_scratch(input.len)
    };
    let mut partials: Vec<_> = (0..segment_count)
        .map(|segment| Some(input.block(segment, segment_count)))
        .collect();
    schedule.repeat(plan.transfers(rank).len(), move |index, schedule| {
        let transfer = plan.transfers(rank)[index];
        let (peer, into) = (
            transfer.peer(),
            accumulator.block(transfer.segment(), segment_count),
        );
        let previous = std::mem::replace(
            &mut partials[transfer.segment()],
            (!transfer.is_send).then_some(into),
        );
        match previous {
            Some(data) if transfer.is_send => schedule.send(peer, data),
            Some(with) => schedule.receive_reduce(peer, OperandSide::Left, with, into),
            None => schedule.receive(peer, into),
        }
    });
    schedule
}
