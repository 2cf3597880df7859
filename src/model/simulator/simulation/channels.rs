//! Matches sends with receives, and transmits the messages of each channel in FIFO order.
//!
//! Rendezvous protocol (above the eager limit): a message departs when its receive can start, and
//! its send completes on delivery. Eager protocol: a message departs immediately, and its send
//! completes when all links have transmitted it. In both, a channel's next message departs without
//! waiting for the previous one's latency.

use std::collections::VecDeque;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::{RankState, Simulation};
use crate::model::simulator::event_queue::{SimulationEvent, Ticks};
use crate::model::simulator::fabric::{Fabric, FabricPath};
use crate::model::simulator::slot::{NONE, StepIndex, StepKind, StepState};
use crate::model::simulator::window::StepWindow;

/// The pending and in-flight messages from one rank to another.
#[derive(Default)]
struct MessageChannel {
    /// The sender and the receiver; [`NONE`] while the channel is not in use.
    ranks: [u32; 2],
    /// The sends that have not started, and the unmatched receives.
    queues: [StepQueue; 2],
    is_busy: bool,
    path: FabricPath,
    /// Eager messages without a matching receive.
    unexpected: VecDeque<u32>,
}

const SENDER: usize = 0;
const RECEIVER: usize = 1;

/// A FIFO queue of one rank's steps, linked through
/// [`StepSlot::next`](crate::model::simulator::slot::StepSlot::next).
#[derive(Clone, Copy)]
struct StepQueue {
    first: StepIndex,
    last: StepIndex,
}

impl Default for StepQueue {
    fn default() -> Self {
        Self {
            first: NONE,
            last: NONE,
        }
    }
}

impl StepQueue {
    fn is_empty(self) -> bool {
        self.first == NONE
    }

    fn push(&mut self, step: StepIndex, window: &mut StepWindow) {
        match self.first {
            NONE => self.first = step,
            _ => window.slot_mut(self.last).next = step,
        }
        self.last = step;
    }

    fn pop(&mut self, window: &mut StepWindow) -> StepIndex {
        let first = self.first;
        self.first = window.slot_mut(first).next;
        first
    }

    #[inline]
    fn pop_ready_receive(&mut self, window: &mut StepWindow) -> Option<StepIndex> {
        (!self.is_empty() && window.may_start(self.first)).then(|| self.pop(window))
    }
}

#[derive(Clone, Copy, Default)]
struct InFlightMessage {
    channel: u32,
    ranks: [u32; 2],
    /// The send, and the receive or [`NONE`].
    steps: [StepIndex; 2],
    /// One `UncontendedFinish`, plus one for each shared link that is still transmitting it.
    pending_event_count: u32,
    is_eager: bool,
    is_delivered: bool,
    crosses_network: bool,
}

/// A slab allocator: the indices of released items are reused.
#[derive(Default)]
struct Slab<T> {
    items: Vec<T>,
    free_indices: Vec<u32>,
}

impl<T: Default> Slab<T> {
    fn allocate(&mut self) -> u32 {
        self.free_indices.pop().unwrap_or_else(|| {
            self.items.push(T::default());
            self.items.len() as u32 - 1
        })
    }

    fn get_mut(&mut self, index: u32) -> &mut T {
        &mut self.items[index as usize]
    }
}

/// A channel's slab entry and its entry in `channel_indices`.
const CHANNEL_ENTRY_BYTES: usize = size_of::<MessageChannel>() + size_of::<([u32; 2], u32)>();
/// The smallest heap allocation of a path.
const PATH_BYTES: usize = 80;

pub fn estimate_channel_bytes(channel_count: usize) -> u64 {
    (channel_count.next_power_of_two() * CHANNEL_ENTRY_BYTES + channel_count * PATH_BYTES) as u64
}

pub struct MessageTransport<'a> {
    pub fabric: Fabric<'a>,
    max_eager_elements: u64,
    channels: Slab<MessageChannel>,
    channel_indices: FxHashMap<[u32; 2], u32>,
    messages: Slab<InFlightMessage>,
    finished_messages: Vec<u32>,
}

impl<'a> MessageTransport<'a> {
    pub fn new(fabric: Fabric<'a>, max_eager_elements: u64) -> Self {
        Self {
            fabric,
            max_eager_elements,
            channels: Slab::default(),
            channel_indices: FxHashMap::default(),
            messages: Slab::default(),
            finished_messages: Vec::new(),
        }
    }

    /// The bytes that doubling both slabs would allocate.
    pub fn get_growth_bytes(&self) -> u64 {
        let channel_bytes = self.channels.items.len() * CHANNEL_ENTRY_BYTES;
        let message_bytes =
            self.messages.items.len() * size_of::<(InFlightMessage, Ticks, SimulationEvent)>();
        (channel_bytes + message_bytes) as u64
    }

    pub fn crosses_network(&mut self, channel: u32) -> bool {
        self.channels.get_mut(channel).path.crosses_network
    }

    /// Appends a send or a receive to its channel's queue, and returns whether it is at the head.
    #[inline]
    pub fn enqueue_step(
        &mut self,
        rank_state: &mut RankState,
        step: StepIndex,
        kind: StepKind,
        [rank, peer]: [u32; 2],
    ) -> Result<bool> {
        let (side, ranks) = match kind {
            StepKind::Send => (SENDER, [rank, peer]),
            _ => (RECEIVER, [peer, rank]),
        };
        let mut channel_index = rank_state.recent_channels[side];
        if channel_index == NONE || self.channels.get_mut(channel_index).ranks != ranks {
            channel_index = self.open_channel(ranks)?;
            rank_state.recent_channels[side] = channel_index;
        }
        rank_state.window.slot_mut(step).channel = channel_index;
        let queue = &mut self.channels.get_mut(channel_index).queues[side];
        queue.push(step, &mut rank_state.window);
        Ok(queue.first == step)
    }

    fn open_channel(&mut self, ranks: [u32; 2]) -> Result<u32> {
        let mut is_new = false;
        let channel_index = *self.channel_indices.entry(ranks).or_insert_with(|| {
            is_new = true;
            self.channels.allocate()
        });
        if is_new {
            let channel = self.channels.get_mut(channel_index);
            channel.ranks = ranks;
            self.fabric.find_path(ranks, &mut channel.path)?;
        }
        Ok(channel_index)
    }

    /// Releases an idle channel, because an all-to-all has too many channels to keep.
    fn close_if_idle(&mut self, channel_index: u32) {
        let channel = self.channels.get_mut(channel_index);
        let is_empty = channel.queues.iter().all(|queue| queue.is_empty());
        let is_open = channel.ranks[SENDER] != NONE;
        if is_open && is_empty && !channel.is_busy && channel.unexpected.is_empty() {
            self.channel_indices.remove(&channel.ranks);
            channel.ranks = [NONE; 2];
            self.channels.free_indices.push(channel_index);
        }
    }
}

impl Simulation<'_> {
    /// Starts the sends and matches the receives that have become possible on a channel.
    #[inline(always)]
    pub fn progress_channel(&mut self, channel_index: u32) {
        let channel = self.transport.channels.get_mut(channel_index);
        if !channel.unexpected.is_empty() {
            self.progress_channel_with_unexpected(channel_index);
        } else if channel.queues[SENDER].is_empty() {
            self.transport.close_if_idle(channel_index);
        } else if self.is_send_ready(channel_index) {
            self.try_start_send(channel_index);
        }
    }

    fn progress_channel_with_unexpected(&mut self, channel_index: u32) {
        if self.is_send_ready(channel_index) {
            self.try_start_send(channel_index);
        }
        self.match_unexpected_messages(channel_index);
        if self.is_send_ready(channel_index) {
            self.try_start_send(channel_index);
        }
        self.transport.close_if_idle(channel_index);
    }

    /// Whether the channel is idle and its next send is in [`StepState::Ready`].
    #[inline(always)]
    fn is_send_ready(&mut self, channel_index: u32) -> bool {
        let channel = self.transport.channels.get_mut(channel_index);
        let (sends, sender) = (channel.queues[SENDER], channel.ranks[SENDER] as usize);
        !channel.is_busy
            && !sends.is_empty()
            && self.ranks[sender].window.slot_mut(sends.first).state == StepState::Ready
    }

    fn match_unexpected_messages(&mut self, channel_index: u32) {
        loop {
            let channel = self.transport.channels.get_mut(channel_index);
            let rank = channel.ranks[RECEIVER];
            let window = &mut self.ranks[rank as usize].window;
            let Some(&message_index) = channel.unexpected.front() else {
                return;
            };
            let Some(step) = channel.queues[RECEIVER].pop_ready_receive(window) else {
                return;
            };
            channel.unexpected.pop_front();
            let message = self.transport.messages.get_mut(message_index);
            message.steps[RECEIVER] = step;
            if message.is_delivered {
                let end_time = self.complete_receive(message_index);
                self.schedule_compute_done(end_time, rank, step);
            }
        }
    }

    /// Starts the [ready](Self::is_send_ready) send, unless it is a rendezvous send whose receive
    /// cannot start.
    fn try_start_send(&mut self, channel_index: u32) {
        let transport = &mut self.transport;
        let channel = transport.channels.get_mut(channel_index);
        let [sender, receiver] = channel.ranks.map(|rank| rank as usize);
        let element_count = (self.ranks[sender]
            .window
            .slot_mut(channel.queues[SENDER].first))
        .len;
        let is_eager = element_count <= transport.max_eager_elements;
        let receive = match channel.unexpected.is_empty() {
            true => channel.queues[RECEIVER].pop_ready_receive(&mut self.ranks[receiver].window),
            false => None,
        };
        if receive.is_none() && !is_eager {
            return;
        }
        let message_index = transport.messages.allocate();
        let send = channel.queues[SENDER].pop(&mut self.ranks[sender].window);
        *transport.messages.get_mut(message_index) = InFlightMessage {
            channel: channel_index,
            ranks: channel.ranks,
            steps: [send, receive.unwrap_or(NONE)],
            pending_event_count: 1,
            is_eager,
            is_delivered: false,
            crosses_network: channel.path.crosses_network,
        };
        channel.is_busy = true;
        if receive.is_none() {
            channel.unexpected.push_back(message_index);
        }
        let on_contention = |message| transport.messages.get_mut(message).pending_event_count += 1;
        (transport.fabric).start_transfer(
            message_index,
            element_count,
            &channel.path,
            &mut self.events,
            on_contention,
        );
    }

    pub fn handle_shared_link_finish(&mut self, link: u32) -> Result<()> {
        let mut finished_messages = std::mem::take(&mut self.transport.finished_messages);
        (self.transport.fabric).collect_finished(link, &mut self.events, &mut finished_messages);
        (finished_messages.drain(..))
            .try_for_each(|message| self.complete_link_transfer(message))?;
        self.transport.finished_messages = finished_messages;
        Ok(())
    }

    /// Counts down a message's pending events. After the last one, schedules its delivery.
    #[inline(always)]
    pub fn complete_link_transfer(&mut self, message_index: u32) -> Result<()> {
        let message = self.transport.messages.get_mut(message_index);
        message.pending_event_count -= 1;
        if message.pending_event_count > 0 {
            return Ok(());
        }
        let message = *message;
        let channel = self.transport.channels.get_mut(message.channel);
        channel.is_busy = false;
        let delivery = self.events.now() + channel.path.latency;
        (self.events).push(
            delivery,
            SimulationEvent::Delivery {
                message: message_index,
            },
        );
        self.progress_channel(message.channel);
        match message.is_eager {
            true => self.complete_step(message.ranks[SENDER], message.steps[SENDER]),
            false => Ok(()),
        }
    }

    #[inline]
    pub fn deliver_message(&mut self, message_index: u32) -> Result<()> {
        let message = self.transport.messages.get_mut(message_index);
        message.is_delivered = true;
        let InFlightMessage { ranks, steps, .. } = *message;
        if steps[RECEIVER] == NONE {
            return Ok(());
        }
        if !message.is_eager {
            self.complete_step(ranks[SENDER], steps[SENDER])?;
        }
        match self.complete_receive(message_index) {
            None => self.complete_step(ranks[RECEIVER], steps[RECEIVER])?,
            end_time => self.schedule_compute_done(end_time, ranks[RECEIVER], steps[RECEIVER]),
        }
        Ok(())
    }

    /// Releases a delivered message, and calls [`Simulation::reserve_cpu`] for its receive.
    #[inline(always)]
    fn complete_receive(&mut self, message_index: u32) -> Option<Ticks> {
        let message = *self.transport.messages.get_mut(message_index);
        self.transport.messages.free_indices.push(message_index);
        let (rank, step) = (message.ranks[RECEIVER], message.steps[RECEIVER]);
        self.reserve_cpu(rank, step, message.crosses_network)
    }
}
