//! Schedules: the sends, receives, reductions and copies that one rank executes in a collective.
//!
//! An algorithm lists steps in program order. The verifier, the simulator and the engine may
//! execute them out of order, subject to these rules:
//!
//! 1. A step starts after every earlier step that it [depends on](Step::depends_on) has completed.
//! 2. The k-th send from one rank to another matches the k-th receive there and has the same
//!    length. Steps [on the same channel](Step::shares_channel_with) start in order, and a message
//!    may be delayed until the previous one completes.
//! 3. A send may or may not be buffered, so it may block until its receive has started.
//! 4. Step `i` starts after all steps up to `i - window` have completed, and send `k` after send `k
//!    - max_sends` has completed (see [`InFlightLimits`]).

mod call;
mod span;
mod step;

use std::ops::Range;

pub use call::Call;
pub use span::{BufferKind, Span};
pub use step::{OperandSide, Step};

/// The upper bound of [`InFlightLimits::window`].
pub const MAX_WINDOW: usize = 128;

/// Limits on the steps that a rank executes concurrently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InFlightLimits {
    /// The length of the sliding window of steps, which starts at the oldest incomplete step.
    pub window: usize,
    pub max_sends: usize,
}

impl Default for InFlightLimits {
    fn default() -> Self {
        Self {
            window: MAX_WINDOW,
            max_sends: MAX_WINDOW,
        }
    }
}

type RoundBuilder = Box<dyn FnMut(usize, &mut Schedule) + Send>;

enum ScheduleItem {
    Step(Step),
    /// The payload moves into an [`ActiveLoop`] when iteration reaches it.
    Loop(Option<(Range<usize>, RoundBuilder)>),
}

/// A loop being expanded. Its current batch of rounds is `items[start_index..]`.
struct ActiveLoop {
    rounds: Range<usize>,
    build: RoundBuilder,
    start_index: usize,
    /// The index of the item after the loop.
    resume_index: usize,
}

/// A loop builds rounds until its batch has this many items, to amortize the cost of short rounds.
const MIN_ITEMS_PER_BATCH: usize = 8;

/// A lazily expanded list of steps, built by an algorithm and consumed as an iterator.
///
/// Data steps with empty spans are dropped, so algorithms need no special case for empty blocks.
#[derive(Default)]
pub struct Schedule {
    /// The top-level items, followed by the current batch of each active loop.
    items: Vec<ScheduleItem>,
    next_index: usize,
    /// A stack, with the outermost loop first.
    active_loops: Vec<ActiveLoop>,
    scratch_len: usize,
    limits: InFlightLimits,
}

impl Schedule {
    #[inline]
    pub fn send(&mut self, to: usize, data: Span) {
        self.push_unless_empty(data, Step::Send { to, data });
    }

    #[inline]
    pub fn receive(&mut self, from: usize, into: Span) {
        self.push_unless_empty(into, Step::Receive { from, into });
    }

    /// Stores `message op with` in `into`, or `with op message` if `incoming` is `Right`.
    #[inline]
    pub fn receive_reduce(&mut self, from: usize, incoming: OperandSide, with: Span, into: Span) {
        self.push_unless_empty(
            into,
            Step::ReceiveReduce {
                from,
                incoming,
                with,
                into,
            },
        );
    }

    pub fn reduce(&mut self, left: Span, right: Span, into: Span) {
        self.push_unless_empty(into, Step::Reduce { left, right, into });
    }

    /// Adds no step if `from == into`, as in an in-place call.
    pub fn copy(&mut self, from: Span, into: Span) {
        if from != into {
            self.push_unless_empty(into, Step::Copy { from, into });
        }
    }

    /// Sends a zero-length message.
    pub fn send_signal(&mut self, to: usize) {
        self.push(Step::Send {
            to,
            data: Span::EMPTY,
        });
    }

    /// Receives a zero-length message. Later steps wait for it only after a [fence](Self::fence).
    pub fn receive_signal(&mut self, from: usize) {
        self.push(Step::Receive {
            from,
            into: Span::EMPTY,
        });
    }

    pub fn fence(&mut self) {
        self.push(Step::Fence);
    }

    /// Ends the steps that may run before the rank enters the call. See [`Step::Arrive`].
    pub fn wait_for_arrival(&mut self) {
        self.push(Step::Arrive);
    }

    /// Adds a loop over rounds `0..count`, which are built lazily. Use it for loops over all ranks
    /// to bound memory: a ring on 8192 ranks has 134 million messages.
    pub fn repeat(&mut self, count: usize, round: impl FnMut(usize, &mut Self) + Send + 'static) {
        (self.items).push(ScheduleItem::Loop(Some((0..count, Box::new(round)))));
    }

    pub fn allocate_scratch(&mut self, len: usize) -> Span {
        let start = self.scratch_len;
        self.scratch_len += len;
        Span {
            buffer: BufferKind::Scratch,
            start,
            len,
        }
    }

    /// The scratch elements allocated so far. The value is final once all steps are consumed.
    pub fn scratch_len(&self) -> usize {
        self.scratch_len
    }

    /// Sets the limits for the entire schedule. Must not be called inside [`Self::repeat`].
    pub fn set_limits(&mut self, limits: InFlightLimits) {
        assert!((1..=MAX_WINDOW).contains(&limits.window) && limits.max_sends > 0);
        self.limits = limits;
    }

    pub fn limits(&self) -> InFlightLimits {
        self.limits
    }

    /// Estimates heap usage, assuming that each loop closure owns twice its inline size in total.
    pub fn estimate_heap_bytes(&self) -> usize {
        let closure_bytes = self.items.iter().map(|item| match item {
            ScheduleItem::Loop(Some((_, build))) => 2 * size_of_val(&**build),
            _ => 0,
        });
        self.items.capacity() * size_of::<ScheduleItem>() + closure_bytes.sum::<usize>()
    }

    /// Appends `step`, even if its spans are empty.
    #[inline]
    pub fn push(&mut self, step: Step) {
        self.items.push(ScheduleItem::Step(step));
    }

    #[inline]
    fn push_unless_empty(&mut self, span: Span, step: Step) {
        if !span.is_empty() {
            self.push(step);
        }
    }

    /// Like [`Iterator::next`], but returns a reference to avoid a copy.
    #[inline(always)]
    pub fn next_step(&mut self) -> Option<&Step> {
        while !matches!(self.items.get(self.next_index), Some(ScheduleItem::Step(_))) {
            self.build_rounds()?;
        }
        self.next_index += 1;
        match &self.items[self.next_index - 1] {
            ScheduleItem::Step(step) => Some(step),
            ScheduleItem::Loop(_) => None,
        }
    }

    /// Builds the next batch of rounds, from the loop at `next_index` or else from the innermost
    /// active loop. Returns `None` at the end of the schedule.
    fn build_rounds(&mut self) -> Option<()> {
        let start_index = self.items.len();
        let mut active = match self.items.get_mut(self.next_index) {
            Some(ScheduleItem::Loop(payload)) => payload.take().map(|(rounds, build)| ActiveLoop {
                rounds,
                build,
                start_index,
                resume_index: self.next_index + 1,
            }),
            _ => self.active_loops.pop(),
        }?;
        self.items.truncate(active.start_index);
        while self.items.len() < active.start_index + MIN_ITEMS_PER_BATCH
            && let Some(round) = active.rounds.next()
        {
            (active.build)(round, self);
        }
        if self.items.len() == active.start_index {
            self.next_index = active.resume_index;
        } else {
            self.next_index = active.start_index;
            self.active_loops.push(active);
        }
        Some(())
    }
}

impl Iterator for Schedule {
    type Item = Step;

    #[inline]
    fn next(&mut self) -> Option<Step> {
        self.next_step().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeat_yields_nested_rounds_in_program_order() {
        let mut schedule = Schedule::default();
        schedule.send_signal(0);
        schedule.repeat(2, |outer, schedule| {
            schedule.repeat(2, move |inner, schedule| {
                schedule.send_signal(1 + 3 * outer + inner)
            });
            schedule.send_signal(3 + 3 * outer);
        });
        schedule.send_signal(7);
        let peers: Vec<_> = schedule.filter_map(|step| step.destination()).collect();
        assert_eq!(peers, [0, 1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn depends_on_requires_an_overlapping_write() {
        let vector = Span::from_start(BufferKind::Output, 10);
        let send = |data| Step::Send { to: 1, data };
        let receive = |into| Step::Receive { from: 1, into };
        assert!(!send(vector).depends_on(&send(vector)));
        assert!(send(vector).depends_on(&receive(vector.block(1, 3))));
        assert!(receive(vector.block(1, 3)).depends_on(&send(vector)));
        assert!(!receive(vector.block(1, 3)).depends_on(&send(vector.block(0, 3))));
    }
}
