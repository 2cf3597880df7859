//! Tracks which buffer holds each range of a rank's partial results during a reduce-scatter.

use std::ops::Range;

use crate::collectives::schedule::{Schedule, Span};

#[derive(Clone, Copy, PartialEq, Eq)]
enum PartialLocation {
    Input,
    Work,
    Result,
    /// Sent to another rank, which now owns the partial result.
    Sent,
}

/// An interval map from vector ranges to locations. It lets the first steps read the input and the
/// last steps write the result directly, without copies.
pub struct PartialResultMap {
    input: Span,
    /// A buffer as long as `input`, allocated on first use unless the caller provides one.
    work: Option<Span>,
    result: Span,
    /// The range of the vector that is stored in `result`.
    result_range: Range<usize>,
    /// The start offset and location of each interval, in ascending order from 0.
    intervals: Vec<(usize, PartialLocation)>,
}

impl PartialResultMap {
    pub fn new(input: Span, work: Option<Span>, result_range: Range<usize>, result: Span) -> Self {
        Self {
            input,
            work,
            result,
            result_range,
            intervals: vec![(0, PartialLocation::Input)],
        }
    }

    /// Marks `range` as sent and returns its span, or `None` if it was already sent.
    #[inline]
    pub fn take(&mut self, schedule: &mut Schedule, range: Range<usize>) -> Option<Span> {
        let location = self.replace_location(schedule, range.clone(), PartialLocation::Sent);
        (location != PartialLocation::Sent).then(|| self.get_span(schedule, range, location))
    }

    /// Returns the current span of `range` (`None` if it was sent) and the span for its new value.
    #[inline]
    pub fn update(&mut self, schedule: &mut Schedule, range: Range<usize>) -> (Option<Span>, Span) {
        let next = if range == self.result_range {
            PartialLocation::Result
        } else {
            PartialLocation::Work
        };
        let location = self.replace_location(schedule, range.clone(), next);
        let current = (location != PartialLocation::Sent)
            .then(|| self.get_span(schedule, range.clone(), location));
        (current, self.get_span(schedule, range, next))
    }

    /// Copies `result_range` into `result`, unless it is already there.
    pub fn finish(&mut self, schedule: &mut Schedule) {
        if !self.result_range.is_empty()
            && let Some(block) = self.take(schedule, self.result_range.clone())
        {
            schedule.copy(block, self.result);
        }
    }

    #[inline]
    fn get_span(
        &mut self,
        schedule: &mut Schedule,
        range: Range<usize>,
        location: PartialLocation,
    ) -> Span {
        match location {
            PartialLocation::Input => self.input.slice(range),
            PartialLocation::Work => (self
                .work
                .get_or_insert_with(|| schedule.allocate_scratch(self.input.len)))
            .slice(range),
            PartialLocation::Result => self.result,
            PartialLocation::Sent => {
                unreachable!("a pattern must not access a partially sent range")
            }
        }
    }

    /// Sets the location of `range` to `next` and returns its previous location. A range that
    /// covers several intervals is first coalesced into the work buffer.
    fn replace_location(
        &mut self,
        schedule: &mut Schedule,
        range: Range<usize>,
        next: PartialLocation,
    ) -> PartialLocation {
        // Finds the interval that contains `element`, scanning forward from `interval`.
        let find_interval = |element: usize, mut interval: usize| {
            while (self.intervals.get(interval + 1)).is_some_and(|&(start, _)| start <= element) {
                interval += 1;
            }
            interval
        };
        let first = find_interval(range.start, 0);
        let last = find_interval(range.end - 1, first);
        let following = find_interval(range.end, last);
        let location = match first == last {
            true => self.intervals[first].1,
            false => self.coalesce_intervals(schedule, &range, first..last + 1),
        };

        // Merge adjacent intervals with the same location, to keep the list short.
        let after = self.intervals[following].1;
        let mut write_index = first + usize::from(self.intervals[first].0 < range.start);
        let mut stale_end = following + 1;
        for (start, location) in [(range.start, next), (range.end, after)] {
            if write_index > 0 && self.intervals[write_index - 1].1 == location {
                continue;
            }
            if write_index < stale_end {
                self.intervals[write_index] = (start, location);
            } else {
                self.intervals.insert(write_index, (start, location));
                stale_end += 1;
            }
            write_index += 1;
        }
        if write_index < stale_end {
            self.intervals.drain(write_index..stale_end);
        }
        location
    }

    /// Copies the parts of `range` in `intervals` into the work buffer.
    fn coalesce_intervals(
        &mut self,
        schedule: &mut Schedule,
        range: &Range<usize>,
        intervals: Range<usize>,
    ) -> PartialLocation {
        for interval in intervals {
            let (start, source) = self.intervals[interval];
            let end = (self.intervals.get(interval + 1)).map_or(range.end, |next| next.0);
            let overlap = start.max(range.start)..end.min(range.end);
            let from = self.get_span(schedule, overlap.clone(), source);
            let into = self.get_span(schedule, overlap, PartialLocation::Work);
            schedule.copy(from, into);
        }
        PartialLocation::Work
    }
}
