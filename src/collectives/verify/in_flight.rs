//! Tracks a rank's in-flight steps and the dependencies between them.

use crate::collectives::schedule::{InFlightLimits, Span, Step};

/// An index into the table of in-flight steps. The lowest free slot is reused, for cache locality.
pub type InFlightSlot = usize;

fn iterate_slots(mut bits: u128) -> impl Iterator<Item = InFlightSlot> {
    std::iter::from_fn(move || {
        let slot = (bits != 0).then(|| bits.trailing_zeros() as InFlightSlot)?;
        bits &= bits - 1;
        Some(slot)
    })
}

/// A direction and a peer rank, encoded as one integer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ChannelKey(usize);

impl ChannelKey {
    const NONE: Self = Self(usize::MAX);

    pub fn outgoing(rank: usize) -> Self {
        Self(2 * rank)
    }

    pub fn incoming(rank: usize) -> Self {
        Self(2 * rank + 1)
    }

    fn from_step(step: &Step) -> Self {
        let channel = step.destination().map(Self::outgoing);
        channel
            .or(step.source().map(Self::incoming))
            .unwrap_or(Self::NONE)
    }
}

/// The write range and two read ranges of a step, in one address space for all buffers. It is a
/// fast, conservative filter for [`Step::depends_on`], since most pairs of steps do not overlap.
#[derive(Clone, Copy)]
struct AccessSet([(usize, usize); 3]);

impl AccessSet {
    fn from_step(step: &Step) -> Self {
        if matches!(step, Step::Fence | Step::Arrive) {
            return Self([(0, usize::MAX); 3]);
        }
        let addresses = |span: Span| {
            let start = (span.buffer as usize + 1) << (usize::BITS - 2) | span.start;
            (start, start + span.len)
        };
        let [first, second] = step.read_spans();
        Self([
            addresses(step.write_span()),
            addresses(first),
            addresses(second),
        ])
    }

    fn may_conflict_with(&self, other: &Self) -> bool {
        let overlap = |a: (usize, usize), b: (usize, usize)| (a.0 < b.1) & (b.0 < a.1);
        let ([writes, read_a, read_b], [other_writes, other_read_a, other_read_b]) =
            (self.0, other.0);
        overlap(writes, other_writes)
            | overlap(writes, other_read_a)
            | overlap(writes, other_read_b)
            | overlap(read_a, other_writes)
            | overlap(read_b, other_writes)
    }
}

struct InFlightStep {
    step: Step,
    index: usize,
    channel: ChannelKey,
    accesses: AccessSet,
    /// For a send, the number of earlier sends.
    send_index: Option<usize>,
    /// The number of incomplete steps that this step waits for.
    dependency_count: usize,
    /// A bit mask of the slots that wait for this step.
    dependents: u128,
}

/// `incomplete`, `ready` and `started` are bit masks indexed by slot.
#[derive(Default)]
pub struct InFlightSteps {
    entries: Vec<InFlightStep>,
    incomplete: u128,
    ready: u128,
    started: u128,
    oldest: Option<InFlightSlot>,
    next_index: usize,
    send_count: usize,
}

impl InFlightSteps {
    pub fn count(&self) -> usize {
        self.incomplete.count_ones() as usize
    }

    pub fn next_index(&self) -> usize {
        self.next_index
    }

    pub fn oldest(&self) -> Option<InFlightSlot> {
        self.oldest
    }

    pub fn has_capacity(&self, limits: InFlightLimits) -> bool {
        self.oldest()
            .is_none_or(|slot| self.next_index - self.index(slot) < limits.window)
    }

    pub fn step(&self, slot: InFlightSlot) -> &Step {
        &self.entries[slot].step
    }

    pub fn index(&self, slot: InFlightSlot) -> usize {
        self.entries[slot].index
    }

    pub fn add(&mut self, step: Step, limits: InFlightLimits) {
        let slot = self.incomplete.trailing_ones() as InFlightSlot;
        self.oldest.get_or_insert(slot);
        let mut added = InFlightStep {
            step,
            index: self.next_index,
            channel: ChannelKey::from_step(&step),
            accesses: AccessSet::from_step(&step),
            send_index: step.destination().map(|_| self.send_count),
            dependency_count: 0,
            dependents: 0,
        };
        let limiting_send = added
            .send_index
            .and_then(|index| index.checked_sub(limits.max_sends));
        for earlier in iterate_slots(self.incomplete) {
            let earlier = &mut self.entries[earlier];
            if (added.channel == earlier.channel && added.channel != ChannelKey::NONE)
                || (limiting_send.is_some() && earlier.send_index == limiting_send)
                || (added.accesses.may_conflict_with(&earlier.accesses)
                    && step.depends_on(&earlier.step))
            {
                earlier.dependents |= 1 << slot;
                added.dependency_count += 1;
            }
        }
        self.incomplete |= 1 << slot;
        self.ready |= u128::from(added.dependency_count == 0) << slot;
        self.next_index += 1;
        self.send_count += usize::from(added.send_index.is_some());
        match self.entries.get_mut(slot) {
            Some(entry) => *entry = added,
            None => self.entries.push(added),
        }
    }

    /// Marks a step without pending dependencies as started and returns its slot.
    pub fn start_ready_step(&mut self) -> Option<InFlightSlot> {
        let slot = iterate_slots(self.ready).next()?;
        self.ready &= !(1 << slot);
        self.started |= 1 << slot;
        Some(slot)
    }

    pub fn find_started_step(&self, channel: ChannelKey) -> Option<InFlightSlot> {
        iterate_slots(self.started).find(|&slot| self.entries[slot].channel == channel)
    }

    pub fn complete(&mut self, slot: InFlightSlot) {
        self.incomplete &= !(1 << slot);
        self.started &= !(1 << slot);
        if self.oldest == Some(slot) {
            self.oldest = iterate_slots(self.incomplete).min_by_key(|&slot| self.index(slot));
        }
        for later in iterate_slots(self.entries[slot].dependents) {
            self.entries[later].dependency_count -= 1;
            self.ready |= u128::from(self.entries[later].dependency_count == 0) << later;
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;
    use crate::collectives::schedule::BufferKind;

    #[test]
    fn access_set_detects_every_dependency() {
        let buffers = [BufferKind::Output, BufferKind::Scratch];
        let spans = iproduct!(buffers, 0..3).map(|(buffer, start)| Span {
            buffer,
            start,
            len: 2,
        });
        let mut steps = vec![
            Step::Fence,
            Step::Arrive,
            Step::Send {
                to: 0,
                data: Span::EMPTY,
            },
        ];
        for (left, right, into) in iproduct!(spans.clone(), spans.clone(), spans) {
            steps.extend([
                Step::Reduce { left, right, into },
                Step::Receive { from: 0, into },
            ]);
        }
        for (later, earlier) in iproduct!(&steps, &steps) {
            let may_conflict =
                AccessSet::from_step(later).may_conflict_with(&AccessSet::from_step(earlier));
            assert!(
                may_conflict || !later.depends_on(earlier),
                "{later:?} {earlier:?}"
            );
        }
    }
}
