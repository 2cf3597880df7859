//! All-to-all algorithms.

use super::{FlatAlgorithm, limit_in_flight, make_algorithm};
use crate::collectives::algorithms::parameter::{MAX_PEERS, PEERS, RADIX, SEGMENT};
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::patterns::{
    get_round_distances, list_powers_below,
};
use crate::collectives::algorithms::primitives::segmentation::build_segmented;
use crate::collectives::schedule::{Schedule, Span};

pub(super) fn list_algorithms() -> Vec<FlatAlgorithm> {
    let throttled = |schedule: &mut Schedule, call: &GroupCall, peer_count| {
        limit_in_flight(schedule, peer_count);
        build_direct(schedule, call, peer_count);
    };
    vec![
        make_algorithm(
            "direct",
            "each rank sends every block to its owner",
            |schedule, call| build_direct(schedule, call, MAX_PEERS),
        )
        .with_parameters(&[&SEGMENT]),
        make_algorithm(
            "pairwise",
            "one peer at a time, at increasing distances",
            move |schedule, call| throttled(schedule, call, 1),
        ),
        make_algorithm(
            "scattered",
            "direct exchange with `peers` ranks at a time",
            move |schedule, call| throttled(schedule, call, call.get_value(&PEERS)),
        )
        .with_parameters(&[&PEERS]),
        make_algorithm(
            "bruck",
            "Bruck's algorithm: packed blocks move by one digit of their distance per stage",
            build_bruck,
        )
        .with_parameters(&[&RADIX]),
    ]
}

/// Returns the span to send from: the input, or for an in-place call a scratch copy of it.
fn prepare_send_buffer(schedule: &mut Schedule, call: &GroupCall) -> Span {
    if call.input != call.output {
        return call.input;
    }
    let (copy, local_range) = (
        schedule.allocate_scratch(call.input.len),
        call.partition.get_range(call.group.local_index),
    );
    for peer_range in [0..local_range.start, local_range.end..copy.len] {
        schedule.copy(call.input.slice(peer_range.clone()), copy.slice(peer_range));
    }
    copy
}

fn copy_local_block(schedule: &mut Schedule, call: &GroupCall) {
    let local_index = call.group.local_index;
    schedule.copy(
        call.get_block(call.input, local_index),
        call.get_block(call.output, local_index),
    );
}

/// Sends to the ranks at distances 1, 2, … and receives from those at -1, -2, …, `peer_count` per
/// round. Cost: (P-1)(α/peer_count + mβ).
fn build_direct(schedule: &mut Schedule, call: &GroupCall, peer_count: usize) {
    let (source, call) = (prepare_send_buffer(schedule, call), call.clone());
    let round_count = (call.group.size - 1).div_ceil(peer_count).max(1);
    schedule.repeat(round_count, move |round, schedule| {
        let (group, distances) = (
            &call.group,
            get_round_distances(call.group.size, peer_count, round),
        );
        build_segmented(schedule, call.segment_len, |schedule| {
            for to in distances
                .clone()
                .map(|distance| group.index_after(distance))
            {
                schedule.send(group.get_rank(to), call.get_block(source, to));
            }
            if round == 0 {
                copy_local_block(schedule, &call);
            }
            for from in distances.map(|distance| group.index_before(distance)) {
                schedule.receive(group.get_rank(from), call.get_block(call.output, from));
            }
        });
    });
}

/// Bruck et al.: each stage moves every block by one base-k digit of its total distance, with one
/// packed message per digit value. Cost: (α + Pmβ(k-1)/k) log P.
///
/// Between stages, a block with total distance d is stored in the output block of the member at
/// distance -d.
fn build_bruck(schedule: &mut Schedule, call: &GroupCall) {
    let (size, radix) = (call.group.size, call.get_value(&RADIX));
    limit_in_flight(schedule, radix);
    let source = prepare_send_buffer(schedule, call);
    copy_local_block(schedule, call);
    let [sent, received] = [(); 2].map(|()| schedule.allocate_scratch(call.input.len));
    for weight in list_powers_below(size, radix) {
        let stage = BruckStage {
            size,
            radix,
            weight,
        };
        let get_transit_block = move |call: &GroupCall, distance| {
            call.get_block(call.output, call.group.index_before(distance))
        };
        stage.for_each_block(schedule, call, move |schedule, call, distance, slot| {
            let from = match distance % weight {
                0 => call.get_block(source, call.group.index_after(distance)),
                _ => get_transit_block(call, distance),
            };
            schedule.copy(from, call.get_block(sent, slot));
        });
        for digit in 1..radix {
            let (group, slots) = (
                &call.group,
                stage.get_first_slot(digit)..stage.get_first_slot(digit + 1),
            );
            schedule.send(
                group.get_rank(group.index_after(digit * weight)),
                sent.blocks(slots.clone(), size),
            );
            schedule.receive(
                group.get_rank(group.index_before(digit * weight)),
                received.blocks(slots, size),
            );
        }
        stage.for_each_block(schedule, call, move |schedule, call, distance, slot| {
            schedule.copy(
                call.get_block(received, slot),
                get_transit_block(call, distance),
            );
        });
    }
}

/// The stage for the digit with place value `weight`. Its packed messages are ordered by digit.
#[derive(Clone, Copy)]
struct BruckStage {
    size: usize,
    radix: usize,
    weight: usize,
}

impl BruckStage {
    /// Returns the number of distances whose digit is less than `digit`.
    fn get_first_slot(self, digit: usize) -> usize {
        let (period, slots_per_period) = (self.weight * self.radix, self.weight * digit);
        self.size / period * slots_per_period + slots_per_period.min(self.size % period)
    }

    /// Calls `visit` with the distance and pack buffer slot of each block that this stage moves.
    fn for_each_block(
        self,
        schedule: &mut Schedule,
        call: &GroupCall,
        visit: impl Fn(&mut Schedule, &GroupCall, usize, usize) + Send + 'static,
    ) {
        let call = call.clone();
        schedule.repeat(self.size, move |distance, schedule| {
            let (high, low) = (distance / self.weight, distance % self.weight);
            let digit = high % self.radix;
            if digit > 0 {
                let slot = self.get_first_slot(digit) + high / self.radix * self.weight + low;
                visit(schedule, &call, distance, slot);
            }
        });
    }
}
