//! Models link contention by processor sharing: a link divides its bandwidth equally among its
//! unfinished messages.
//!
//! A message enters all links of its route at once, and finishes when each has transmitted it.
//! There is no backpressure between links, so a message costs a few operations per link, whereas
//! max-min fair sharing must recompute the rates of all messages in flight.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::event_queue::{EventQueue, MAX_TICKS, SimulationEvent, Ticks};

/// One direction of a link.
#[derive(Clone, Default)]
pub struct LinkState {
    /// Fast path: the only message on a link needs no `SharedLinkFinish` event.
    exclusive_message: u32,
    exclusive_until: Ticks,
    is_shared: bool,
    sharing: Option<Box<ProcessorSharing>>,
}

/// Processor sharing in virtual time, as in fair queuing. `virtual_time` is the service that a
/// message present from the start would have received, so each message's finish tag is constant.
#[derive(Clone, Default)]
struct ProcessorSharing {
    finish_tags: BinaryHeap<Reverse<(Ticks, u32)>>,
    virtual_time: Ticks,
    last_update: Ticks,
    /// The time of the link's only valid event. Events at other times are stale and ignored.
    next_event_time: Option<Ticks>,
}

impl LinkState {
    /// Adds a message whose transmission takes `duration` without contention. Calls `on_contention`
    /// with each message that [`LinkState::collect_finished`] will now report.
    #[inline]
    pub fn add_message(
        &mut self,
        link: u32,
        message: u32,
        duration: Ticks,
        events: &mut EventQueue,
        mut on_contention: impl FnMut(u32),
    ) {
        let now = events.now();
        if !self.is_shared && self.exclusive_until <= now {
            (self.exclusive_message, self.exclusive_until) = (message, now + duration);
            return;
        }
        let sharing = self.sharing.get_or_insert_default();
        if self.is_shared {
            sharing.advance_virtual_time(now);
        } else {
            self.is_shared = true;
            (sharing.virtual_time, sharing.last_update) = (0, now);
            sharing.add_message(self.exclusive_message, self.exclusive_until - now);
            self.exclusive_until = now;
            on_contention(self.exclusive_message);
        }
        sharing.add_message(message, duration);
        on_contention(message);
        sharing.schedule_next_finish(link, events);
    }

    /// Handles a [`SimulationEvent::SharedLinkFinish`]: appends the fully transmitted messages to
    /// `finished_messages`.
    pub fn collect_finished(
        &mut self,
        link: u32,
        events: &mut EventQueue,
        finished_messages: &mut Vec<u32>,
    ) {
        let now = events.now();
        let Some(sharing) = self
            .sharing
            .as_mut()
            .filter(|sharing| sharing.next_event_time == Some(now))
        else {
            return;
        };
        sharing.next_event_time = None;
        sharing.advance_virtual_time(now);
        while let Some(&Reverse((finish_tag, message))) = sharing.finish_tags.peek()
            && finish_tag <= sharing.virtual_time
        {
            sharing.finish_tags.pop();
            finished_messages.push(message);
        }
        self.is_shared = !sharing.finish_tags.is_empty();
        sharing.schedule_next_finish(link, events);
    }
}

impl ProcessorSharing {
    fn add_message(&mut self, message: u32, duration: Ticks) {
        self.finish_tags
            .push(Reverse((self.virtual_time + duration, message)));
    }

    /// Carries the division's remainder over to the next call, so that rounding loses no bandwidth.
    fn advance_virtual_time(&mut self, now: Ticks) {
        let message_count = self.finish_tags.len() as Ticks;
        let service = (now - self.last_update) / message_count;
        self.virtual_time += service;
        self.last_update += service * message_count;
    }

    /// Ensures that an event is scheduled no later than the next message's finish time.
    fn schedule_next_finish(&mut self, link: u32, events: &mut EventQueue) {
        let Some(&Reverse((finish_tag, _))) = self.finish_tags.peek() else {
            return;
        };
        let remaining = (finish_tag.saturating_sub(self.virtual_time))
            .saturating_mul(self.finish_tags.len() as Ticks);
        let finish_time = (self.last_update + remaining.min(MAX_TICKS)).max(events.now());
        if self
            .next_event_time
            .is_none_or(|scheduled| finish_time < scheduled)
        {
            self.next_event_time = Some(finish_time);
            events.push(finish_time, SimulationEvent::SharedLinkFinish { link });
        }
    }
}
