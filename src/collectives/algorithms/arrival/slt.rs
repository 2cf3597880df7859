//! The sorted linear tree (SLT) all-reduce (Proficz).
//!
//! Segments are reduced along a chain from the first rank to arrive to the last, and the results
//! are then forwarded around the same ring:
//!
//! ```text
//! reduce      0 → 1 → 2 → 3
//! broadcast               3 → 0 → 1 → 2
//! ```
//!
//! If the other ranks are early enough, only the last rank's input remains to be reduced when it
//! arrives. With small segments the call then takes little more than the lower bound, which is the
//! time for that rank to send its vector once. With balanced arrivals it is slower than the ring.

use itertools::Itertools;

use super::ArrivalEstimates;
use super::arrival_order::{compute_sorted_delays, get_ring_neighbors, sort_by_arrival};
use crate::collectives::schedule::{Call, OperandSide, Schedule};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SegmentStream {
    SendPartial,
    SendResult,
    ReceivePartial,
    ReceiveResult,
}

pub fn allreduce(call: &Call, estimates: &ArrivalEstimates, segment_count: usize) -> Schedule {
    let (input, output) = (call.input(), call.output());
    let mut schedule = Schedule::default();
    if call.rank_count() == 1 {
        schedule.copy(input, output);
        return schedule;
    }
    schedule.set_limits(estimates.compute_pipeline_limits(call.bytes() / segment_count));
    let group = sort_by_arrival(estimates, call.rank);
    let [previous, next] = get_ring_neighbors(&group);
    let delays = compute_sorted_delays(estimates, call.bytes() / segment_count);
    let streams = list_streams(&delays, group.local_index, segment_count as u64);
    let step_count = streams.len() * segment_count;
    // Sort steps by estimated start time, so that runnable steps are inside the window.
    let list_events = |(start, stream)| {
        (0..segment_count).map(move |segment| (start + segment as u64, stream, segment))
    };
    let mut timeline = streams.into_iter().map(list_events).kmerge();
    schedule.repeat(step_count, move |_, schedule| {
        let Some((_, stream, segment)) = timeline.next() else {
            return;
        };
        let (local_data, result) = (
            input.block(segment, segment_count),
            output.block(segment, segment_count),
        );
        match stream {
            SegmentStream::SendPartial if group.local_index == 0 => schedule.send(next, local_data),
            SegmentStream::SendPartial | SegmentStream::SendResult => schedule.send(next, result),
            SegmentStream::ReceivePartial => {
                schedule.receive_reduce(previous, OperandSide::Left, local_data, result)
            }
            SegmentStream::ReceiveResult => schedule.receive(previous, result),
        }
    });
    schedule
}

/// Returns the segment streams of position `local_index`, each with its estimated start time.
fn list_streams(
    delays: &[u64],
    local_index: usize,
    segment_count: u64,
) -> Vec<(u64, SegmentStream)> {
    let rank_count = delays.len();
    let mut start_times: Vec<u64> = Vec::new();
    let mut streams = Vec::new();
    for hop in 0..2 * rank_count - 2 {
        let (from, to) = (hop % rank_count, (hop + 1) % rank_count);
        let after_previous_hop = start_times.last().map_or(0, |start| start + 1);
        let link_free_time = hop
            .checked_sub(rank_count)
            .map_or(0, |earlier_hop| start_times[earlier_hop] + segment_count);
        let start = after_previous_hop.max(link_free_time).max(delays[to]);
        start_times.push(start);
        let (send, receive) = if hop < rank_count - 1 {
            (SegmentStream::SendPartial, SegmentStream::ReceivePartial)
        } else {
            (SegmentStream::SendResult, SegmentStream::ReceiveResult)
        };
        streams.extend((from == local_index).then_some((start, send)));
        streams.extend((to == local_index).then_some((start, receive)));
    }
    streams
}
