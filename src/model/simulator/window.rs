//! A sliding window over a rank's steps, with dependency tracking.
//!
//! A blocked step registers with its latest incomplete dependency only, and searches further back
//! when that completes. Finding all dependencies at once would scan the window for every step.

use std::ops::Range;

use super::slot::{Dependents, StepIndex, StepSlot, StepState};

/// The admitted steps, starting at the oldest incomplete one. Steps beyond `width` are prefetched,
/// so that a batch can be admitted at once, and cannot start yet.
pub struct StepWindow {
    /// A ring buffer that grows on demand. Its length is a power of two.
    slots: Vec<StepSlot>,
    oldest: StepIndex,
    end: StepIndex,
    /// The schedule's limit on concurrent steps.
    width: StepIndex,
    /// No step at or after this index is deferred.
    deferred_end: StepIndex,
}

/// The number of preceding steps that a prefetched step searches for a dependency.
const LOOKBACK_DISTANCE: StepIndex = 4;

impl StepWindow {
    pub fn new(width: usize) -> Self {
        Self {
            slots: Vec::new(),
            oldest: 0,
            end: 0,
            width: width as StepIndex,
            deferred_end: 0,
        }
    }

    pub fn width(&self) -> usize {
        self.width as usize
    }

    /// Whether the next step would be within `width`.
    #[inline]
    pub fn has_capacity(&self) -> bool {
        self.end - self.oldest < self.width
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.oldest == self.end
    }

    #[inline]
    pub fn slot_mut(&mut self, index: StepIndex) -> &mut StepSlot {
        let position = index as usize & (self.slots.len() - 1);
        &mut self.slots[position]
    }

    /// Appends the schedule's next step. Fences are never admitted: admission stops at them.
    #[inline]
    pub fn admit(&mut self, slot: &StepSlot) -> StepIndex {
        let index = self.end;
        if (index - self.oldest) as usize == self.slots.len() {
            self.grow();
        }
        *self.slot_mut(index) = *slot;
        self.end += 1;
        index
    }

    /// Whether the step is within `width` and its dependencies are complete. If not,
    /// [`StepWindow::complete_step`] returns the step when it should be checked again.
    #[inline]
    pub fn may_start(&mut self, index: StepIndex) -> bool {
        if index - self.oldest >= self.width {
            self.defer_step(index);
            return false;
        }
        index == self.oldest || self.are_dependencies_met(index)
    }

    fn are_dependencies_met(&mut self, index: StepIndex) -> bool {
        let &mut StepSlot {
            independent_from,
            throttle_distance,
            ..
        } = self.slot_mut(index);
        if self.wait_on_latest_dependency(index, self.oldest..independent_from) {
            return false;
        }
        self.slot_mut(index).independent_from = 0;
        let throttling_send = index - StepIndex::from(throttle_distance);
        let is_throttled = throttle_distance != 0
            && throttling_send >= self.oldest
            && !self.slot_mut(throttling_send).is_complete();
        if is_throttled {
            self.slot_mut(throttling_send)
                .dependents
                .insert(throttle_distance.into());
        }
        !is_throttled
    }

    /// Registers a step beyond `width` with a nearby dependency, which saves a later check, or else
    /// marks it as deferred.
    #[inline]
    fn defer_step(&mut self, index: StepIndex) {
        let nearby = index.saturating_sub(LOOKBACK_DISTANCE).max(self.oldest)
            ..self.slot_mut(index).independent_from;
        if !self.wait_on_latest_dependency(index, nearby) {
            self.slot_mut(index).state = StepState::Deferred;
            self.deferred_end = self.deferred_end.max(index + 1);
        }
    }

    /// Returns whether the step depends on an incomplete step in `candidates`. The caller
    /// guarantees that it depends on no later one.
    #[inline(always)]
    fn wait_on_latest_dependency(
        &mut self,
        index: StepIndex,
        candidates: Range<StepIndex>,
    ) -> bool {
        let slots = &mut self.slots[..];
        let index_mask = slots.len() - 1;
        let step_position = index as usize & index_mask;
        for earlier in candidates.rev() {
            let earlier_position = earlier as usize & index_mask;
            if !slots[earlier_position].is_complete()
                && slots[step_position].depends_on(&slots[earlier_position])
            {
                slots[step_position].independent_from = earlier + 1;
                slots[earlier_position].dependents.insert(index - earlier);
                return true;
            }
        }
        false
    }

    /// Returns the step's dependents, and the range of steps that have entered the window and may
    /// [have been deferred](Self::was_deferred).
    #[inline]
    pub fn complete_step(&mut self, index: StepIndex) -> (Dependents, Range<StepIndex>) {
        let slot = self.slot_mut(index);
        slot.state = StepState::Complete;
        let (dependents, old_window_end) = (slot.dependents, self.oldest + self.width);
        if index == self.oldest {
            self.oldest += 1;
            while self.oldest < self.end && self.slot_mut(self.oldest).is_complete() {
                self.oldest += 1;
            }
        }
        let new_window_end = (self.oldest + self.width).min(self.deferred_end);
        (dependents, old_window_end..new_window_end)
    }

    /// Whether a step was waiting only to enter the window.
    pub fn was_deferred(&mut self, index: StepIndex) -> bool {
        self.slot_mut(index).state == StepState::Deferred
    }

    #[cold]
    fn grow(&mut self) {
        // Duplicating the contents keeps every step addressable under the doubled index mask.
        match self.slots.len() {
            0 => self.slots = vec![StepSlot::default(); 4],
            _ => self.slots.extend_from_within(..),
        }
    }
}
