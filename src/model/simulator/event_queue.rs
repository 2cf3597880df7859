//! The clock and the priority queue of the discrete-event simulation.

/// Picoseconds since the first arrival. Integer time keeps symmetric ranks exactly simultaneous.
pub type Ticks = u64;

pub const TICKS_PER_SECOND: f64 = 1e12;

/// The maximum simulated time, about 26 days. It prevents overflow in sums of times.
pub const MAX_TICKS: Ticks = 1 << 61;

/// Rounds to the nearest tick, saturating at [`MAX_TICKS`].
#[inline]
pub fn round_to_ticks(exact_ticks: f64) -> Ticks {
    (exact_ticks + 0.5).min(MAX_TICKS as f64) as i64 as Ticks
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SimulationEvent {
    /// A rank enters the collective.
    Arrival { rank: u32 },
    /// A rank's CPU completes the computation for a step.
    ComputeDone { rank: u32, step: u32 },
    /// A message's transfer time without contention has elapsed.
    UncontendedFinish { message: u32 },
    /// A shared link may have finished transmitting one of its messages.
    SharedLinkFinish { link: u32 },
    /// A message reaches its receiver.
    Delivery { message: u32 },
}

const DIGIT_BITS: u32 = 6;
const RADIX: usize = 1 << DIGIT_BITS;
const LEVEL_COUNT: usize = Ticks::BITS.div_ceil(DIGIT_BITS) as usize;

/// A radix heap (Ahuja, Mehlhorn, Orlin and Tarjan, 1990). An event's bucket is determined by the
/// most significant digit in which its time differs from `now`. Simultaneous events, of which a
/// collective has thousands, need no comparisons and are popped in FIFO order.
pub struct EventQueue {
    now: Ticks,
    current_events: Vec<(Ticks, SimulationEvent)>,
    popped_count: usize,
    /// Indexed by `level * RADIX + digit`.
    buckets: Vec<Vec<(Ticks, SimulationEvent)>>,
    /// For each level, a bit mask of the non-empty buckets.
    occupancy_masks: [u64; LEVEL_COUNT],
    /// Empty buckets, reused in LIFO order to keep the working set small.
    free_buckets: Vec<Vec<(Ticks, SimulationEvent)>>,
}

impl Default for EventQueue {
    fn default() -> Self {
        Self {
            now: 0,
            current_events: Vec::new(),
            popped_count: 0,
            buckets: vec![Vec::new(); LEVEL_COUNT * RADIX],
            occupancy_masks: [0; LEVEL_COUNT],
            free_buckets: Vec::new(),
        }
    }
}

impl EventQueue {
    pub fn now(&self) -> Ticks {
        self.now
    }

    /// `time` must be at least `now`.
    #[inline(always)]
    pub fn push(&mut self, time: Ticks, event: SimulationEvent) {
        debug_assert!(time >= self.now);
        let Some(bit) = (time ^ self.now).checked_ilog2() else {
            return self.current_events.push((time, event));
        };
        let level = (bit / DIGIT_BITS) as usize;
        let digit = (time >> (level as u32 * DIGIT_BITS)) as usize % RADIX;
        if self.occupancy_masks[level] & 1 << digit == 0 {
            self.allocate_bucket(level, digit);
        }
        self.buckets[level * RADIX + digit].push((time, event));
    }

    fn allocate_bucket(&mut self, level: usize, digit: usize) {
        self.occupancy_masks[level] |= 1 << digit;
        self.buckets[level * RADIX + digit] = self.free_buckets.pop().unwrap_or_default();
    }

    /// Removes the earliest event and advances the clock to its time.
    #[inline]
    pub fn pop(&mut self) -> Option<SimulationEvent> {
        if self.popped_count == self.current_events.len() {
            self.advance_clock()?;
        }
        self.popped_count += 1;
        Some(self.current_events[self.popped_count - 1].1)
    }

    fn advance_clock(&mut self) -> Option<()> {
        let level = self.occupancy_masks.iter().position(|&mask| mask != 0)?;
        let digit = self.occupancy_masks[level].trailing_zeros() as usize;
        let mut bucket = std::mem::take(&mut self.buckets[level * RADIX + digit]);
        self.occupancy_masks[level] &= !(1 << digit);
        self.current_events.clear();
        self.popped_count = 0;
        self.now = bucket.first()?.0;
        if bucket.iter().all(|&(time, _)| time == self.now) {
            std::mem::swap(&mut self.current_events, &mut bucket);
        } else {
            self.now = bucket.iter().map(|&(time, _)| time).min()?;
            (bucket.drain(..)).for_each(|(time, event)| self.push(time, event));
        }
        self.free_buckets.push(bucket);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_queue_pops_by_time_then_insertion_order() {
        let mut queue = EventQueue::default();
        let mut events: Vec<_> = (0..500)
            .map(|rank| (rank * 7919 % 97 * 1001, rank))
            .collect();
        for &(time, rank) in &events {
            queue.push(time.into(), SimulationEvent::Arrival { rank });
        }
        events.sort_unstable();
        for (time, rank) in events {
            assert_eq!(queue.pop(), Some(SimulationEvent::Arrival { rank }));
            assert_eq!(queue.now(), Ticks::from(time));
        }
        assert_eq!(queue.pop(), None);
    }
}
