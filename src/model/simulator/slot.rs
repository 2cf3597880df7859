//! Encodes schedule steps in the compact form that the event loop uses.

use std::collections::VecDeque;

use crate::collectives::schedule::{BufferKind, InFlightLimits, MAX_WINDOW, Schedule, Span, Step};

/// A step's index in its rank's schedule, not counting fences.
pub type StepIndex = u32;

/// The sentinel for an absent step or channel.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StepKind {
    Send,
    Receive,
    ReceiveReduce,
    Reduce,
    Copy,
    #[default]
    Fence,
    Arrive,
}

impl StepKind {
    #[inline]
    pub fn is_receive(self) -> bool {
        matches!(self, Self::Receive | Self::ReceiveReduce)
    }
}

/// A span's start in a flat address space, in which the buffers cannot overlap.
type SpanAddress = u64;

/// The address of spans that cannot conflict: empty spans, and spans of the read-only input.
const NO_ADDRESS: SpanAddress = 0;

#[inline]
fn get_address(span: &Span) -> SpanAddress {
    match span.buffer {
        _ if span.len == 0 => NO_ADDRESS,
        BufferKind::Input => NO_ADDRESS,
        BufferKind::Output => (1 << 62) + span.start as SpanAddress,
        BufferKind::Scratch => (2 << 62) + span.start as SpanAddress,
    }
}

/// A bit set of the later steps that wait for a step. Iterates over their distances, ascending.
#[derive(Clone, Copy, Default)]
pub struct Dependents([u64; MAX_WINDOW / 64]);

impl Dependents {
    #[inline]
    pub fn insert(&mut self, distance: StepIndex) {
        self.0[distance as usize / 64] |= 1 << (distance % 64);
    }
}

impl Iterator for Dependents {
    type Item = StepIndex;

    #[inline]
    fn next(&mut self) -> Option<StepIndex> {
        let (word_index, bits) = (0..).zip(&mut self.0).find(|(_, bits)| **bits != 0)?;
        let lowest = bits.trailing_zeros();
        *bits &= *bits - 1;
        Some(64 * word_index + lowest)
    }
}

/// A step and its state, in one cache line.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct StepSlot {
    pub dependents: Dependents,
    reads: [SpanAddress; 2],
    writes: SpanAddress,
    /// The element count of each of its spans.
    pub len: u64,
    /// The peer of a send or a receive; once the step is in its window, their channel.
    pub channel: u32,
    /// The next step on the same channel.
    pub next: StepIndex,
    /// This step depends on no incomplete step at or after this index.
    pub independent_from: StepIndex,
    /// The distance back to the send that must complete first because of
    /// `InFlightLimits::max_sends`, or 0.
    pub throttle_distance: u8,
    pub kind: StepKind,
    pub state: StepState,
}

const _: () = assert!(size_of::<StepSlot>() == 64);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum StepState {
    #[default]
    Admitted,
    /// Examined while beyond the window's width, with no dependency to wait on.
    Deferred,
    /// A send that starts as soon as its channel allows.
    Ready,
    Complete,
}

impl StepSlot {
    /// Initializes a default slot in place, which is twice as fast as constructing and moving one.
    #[inline]
    fn encode_step(&mut self, step: &Step) {
        let empty = &Span::EMPTY;
        let (kind, peer, first_read, second_read, writes) = match step {
            Step::Send { to, data } => (StepKind::Send, *to as u32, data, empty, empty),
            Step::Receive { from, into } => (StepKind::Receive, *from as u32, empty, empty, into),
            Step::ReceiveReduce {
                from, with, into, ..
            } => (StepKind::ReceiveReduce, *from as u32, with, empty, into),
            Step::Reduce { left, right, into } => (StepKind::Reduce, NONE, left, right, into),
            Step::Copy { from, into } => (StepKind::Copy, NONE, from, empty, into),
            Step::Fence => (StepKind::Fence, NONE, empty, empty, empty),
            Step::Arrive => (StepKind::Arrive, NONE, empty, empty, empty),
        };
        (self.kind, self.channel, self.next) = (kind, peer, NONE);
        self.reads = [get_address(first_read), get_address(second_read)];
        self.writes = get_address(writes);
        self.len = writes.len.max(first_read.len) as u64;
    }

    #[inline]
    pub fn is_complete(&self) -> bool {
        self.state == StepState::Complete
    }

    #[inline]
    pub fn is_fence(&self) -> bool {
        matches!(self.kind, StepKind::Fence | StepKind::Arrive)
    }

    /// [`Step::depends_on`], for steps that are not fences.
    #[inline]
    pub fn depends_on(&self, earlier: &Self) -> bool {
        let overlap = |address: SpanAddress, earlier_address: SpanAddress| {
            (address != NO_ADDRESS)
                & (address < earlier_address + earlier.len)
                & (earlier_address < address + self.len)
        };
        overlap(self.reads[0], earlier.writes)
            || overlap(self.writes, earlier.writes)
                | overlap(self.writes, earlier.reads[0])
                | overlap(self.writes, earlier.reads[1])
                | overlap(self.reads[1], earlier.writes)
    }
}

/// Converts a rank's schedule to slots.
pub struct StepReader {
    schedule: Schedule,
    limits: InFlightLimits,
    index: StepIndex,
    recent_sends: VecDeque<StepIndex>,
    /// The steps since `run_start` access disjoint ranges, all within `run_extent`.
    run_start: StepIndex,
    run_extent: (SpanAddress, SpanAddress),
}

impl StepReader {
    pub fn new(schedule: Schedule) -> Self {
        Self {
            limits: schedule.limits(),
            schedule,
            index: 0,
            recent_sends: VecDeque::new(),
            run_start: 0,
            run_extent: (SpanAddress::MAX, 0),
        }
    }

    /// Replaces `batch` with up to `count` next steps.
    pub fn read_batch(&mut self, count: usize, batch: &mut Vec<StepSlot>) {
        batch.clear();
        // Clearing all slots first also moves their cache lines from the other thread in one pass.
        batch.resize(count, StepSlot::default());
        let mut filled_count = 0;
        for slot in batch.iter_mut() {
            let Some(step) = self.schedule.next_step() else {
                break;
            };
            slot.encode_step(step);
            slot.independent_from = self.extend_disjoint_run(slot);
            if slot.kind == StepKind::Send && self.limits.max_sends < self.limits.window {
                slot.throttle_distance = self.compute_throttle_distance();
            }
            self.index += StepIndex::from(!slot.is_fence());
            filled_count += 1;
        }
        batch.truncate(filled_count);
    }

    /// Returns the index from which no step can conflict with `slot`. This avoids a quadratic
    /// number of comparisons in a linear pass over a buffer, as in an all-to-all.
    #[inline]
    fn extend_disjoint_run(&mut self, slot: &StepSlot) -> StepIndex {
        let (mut low, mut high) = (SpanAddress::MAX, 0);
        for start in [slot.writes, slot.reads[0], slot.reads[1]] {
            if start != NO_ADDRESS {
                (low, high) = (low.min(start), high.max(start + slot.len));
            }
        }
        let (run_low, run_high) = self.run_extent;
        if low == SpanAddress::MAX {
            return 0;
        }
        if low < run_high && run_low < high {
            (self.run_start, self.run_extent) = (self.index, (low, high));
        } else {
            self.run_extent = (low.min(run_low), high.max(run_high));
        }
        self.run_start
    }

    fn compute_throttle_distance(&mut self) -> u8 {
        self.recent_sends.push_back(self.index);
        if self.recent_sends.len() <= self.limits.max_sends {
            return 0;
        }
        let distance = self
            .recent_sends
            .pop_front()
            .map(|earlier_send| self.index - earlier_send);
        (distance.filter(|&distance| (distance as usize) < self.limits.window)).unwrap_or(0) as u8
    }
}
