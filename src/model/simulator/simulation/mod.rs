//! The event loop, and the execution of each rank's steps.

mod channels;

use std::ops::Range;

use anyhow::{Result, bail, ensure};
pub use channels::MessageTransport;
use channels::estimate_channel_bytes;
use itertools::Itertools;

use super::event_queue::{
    EventQueue, MAX_TICKS, SimulationEvent, TICKS_PER_SECOND, Ticks, round_to_ticks,
};
use super::memory::MemoryMonitor;
use super::model::NodeModel;
use super::quantity::Bandwidth;
use super::slot::{NONE, StepIndex, StepKind, StepReader, StepSlot, StepState};
use super::step_source::{ProducerThread, StepSource};
use super::window::StepWindow;
use super::{MAX_STEPS, make_step_limit_error};
use crate::collectives::schedule::{MAX_WINDOW, Schedule, Step};

/// The minimum number of a rank's steps that are built and admitted to its window together.
const MIN_BATCH_LEN: usize = 32;
/// Above this, steps are built one at a time, because batches would need gigabytes.
const MAX_RANKS_FOR_BATCHES: usize = 1 << 15;
/// The total step count from which a producer thread is faster than inline generation.
const MIN_STEPS_FOR_THREAD: usize = 1 << 17;
const STEPS_PER_LIMIT_CHECK: usize = 1 << 15;

/// A rank's state, and the smallest allocation of its batch.
const RANK_BYTES: usize = size_of::<(RankState, StepReader, [StepSlot; 4])>();

/// Estimates the bytes that `rank_count` ranks with a similar schedule need for their first window.
pub fn estimate_memory_bytes(schedule: Schedule, rank_count: usize) -> u64 {
    let (schedule_bytes, width) = (schedule.estimate_heap_bytes(), schedule.limits().window);
    let window = (schedule.take(width))
        .take_while(|step| !matches!(step, Step::Fence | Step::Arrive))
        .collect_vec();
    let channel_count = window.iter().filter_map(Step::destination).unique().count();
    let window_bytes = window.len().next_power_of_two() * size_of::<StepSlot>();
    let rank_bytes = RANK_BYTES + schedule_bytes + window_bytes;
    rank_bytes as u64 * rank_count as u64 + estimate_channel_bytes(channel_count * rank_count)
}

pub struct RankState {
    pub window: StepWindow,
    batch: Vec<StepSlot>,
    /// The index in `batch` of the next step to admit.
    batch_position: usize,
    is_schedule_exhausted: bool,
    /// While a fence blocks the rank, the earliest time at which it can be released.
    fence_until: Option<Ticks>,
    /// The channels of the last send and receive, cached to avoid a hash lookup.
    pub recent_channels: [u32; 2],
    /// The CPU executes the rank's computations serially.
    busy_until: Ticks,
    pub busy_ticks: Ticks,
    pub arrival: Ticks,
    pub finish: Option<Ticks>,
}

impl RankState {
    /// Unless `starts_early` is set, no step starts before `arrival`.
    pub fn new(window_width: usize, arrival: Ticks, starts_early: bool) -> Self {
        Self {
            window: StepWindow::new(window_width),
            batch: Vec::new(),
            batch_position: 0,
            is_schedule_exhausted: false,
            fence_until: (!starts_early).then_some(arrival),
            recent_channels: [NONE; 2],
            busy_until: 0,
            busy_ticks: 0,
            arrival,
            finish: None,
        }
    }
}

/// The CPU time of a step.
pub struct CpuCosts {
    overhead: Ticks,
    ticks_per_reduced_element: f64,
    ticks_per_copied_element: f64,
}

impl CpuCosts {
    pub fn new(node: &NodeModel, element_bytes: usize) -> Self {
        let ticks_per_element = |bandwidth: Option<Bandwidth>| {
            bandwidth.map_or(0.0, |rate| element_bytes as f64 * TICKS_PER_SECOND / rate.0)
        };
        Self {
            overhead: round_to_ticks(node.overhead.0 * TICKS_PER_SECOND),
            ticks_per_reduced_element: ticks_per_element(node.reduce_bandwidth),
            ticks_per_copied_element: ticks_per_element(node.copy_bandwidth),
        }
    }

    #[inline]
    fn compute_step_cost(
        &self,
        kind: StepKind,
        element_count: u64,
        crosses_network: bool,
    ) -> Ticks {
        let overhead = if crosses_network { self.overhead } else { 0 };
        let ticks_per_element = match kind {
            StepKind::ReceiveReduce | StepKind::Reduce => self.ticks_per_reduced_element,
            StepKind::Copy => self.ticks_per_copied_element,
            _ => return overhead,
        };
        overhead + round_to_ticks(element_count as i64 as f64 * ticks_per_element)
    }
}

/// The state of one simulated call. Steps complete only in the event loop, which bounds recursion.
pub struct Simulation<'a> {
    pub ranks: Vec<RankState>,
    pub transport: MessageTransport<'a>,
    pub events: EventQueue,
    step_source: StepSource,
    costs: CpuCosts,
    step_count: usize,
    /// The `step_count` above which the step and memory limits are checked again.
    next_limit_check: usize,
    monitor: MemoryMonitor,
}

impl<'a> Simulation<'a> {
    /// `typical_step_count` is the approximate number of steps per rank.
    pub fn new(
        (ranks, readers): (Vec<RankState>, Vec<StepReader>),
        typical_step_count: usize,
        transport: MessageTransport<'a>,
        costs: CpuCosts,
    ) -> Result<Self> {
        let is_batched = ranks.len() <= MAX_RANKS_FOR_BATCHES && typical_step_count > MAX_WINDOW;
        // A batch is at least as long as a window, so that no rank needs two batches at once.
        let widths = ranks.iter().map(|rank| rank.window.width());
        let batch_len = match is_batched {
            true => widths.fold(MIN_BATCH_LEN, usize::max),
            false => 1,
        };
        let step_source =
            match is_batched && typical_step_count * ranks.len() >= MIN_STEPS_FOR_THREAD {
                true => StepSource::Threaded(ProducerThread::spawn(readers, batch_len)?),
                false => StepSource::Inline { readers, batch_len },
            };
        Ok(Self {
            ranks,
            transport,
            events: EventQueue::default(),
            step_source,
            costs,
            step_count: 0,
            next_limit_check: STEPS_PER_LIMIT_CHECK,
            monitor: MemoryMonitor::default(),
        })
    }

    /// Runs until every rank has finished.
    pub fn run(&mut self) -> Result<()> {
        for rank in 0..self.ranks.len() as u32 {
            let arrival = self.ranks[rank as usize].arrival;
            self.events.push(arrival, SimulationEvent::Arrival { rank });
            self.admit_steps(rank)?;
        }
        while let Some(event) = self.events.pop() {
            ensure!(
                self.events.now() < MAX_TICKS,
                "the simulated time exceeds the simulator's limit of {:.0} days",
                MAX_TICKS as f64 / TICKS_PER_SECOND / 86400.0
            );
            match event {
                SimulationEvent::Arrival { rank } => self.admit_steps(rank)?,
                SimulationEvent::ComputeDone { rank, step } => {
                    self.handle_compute_done(rank, step)?
                }
                SimulationEvent::UncontendedFinish { message } => {
                    self.complete_link_transfer(message)?
                }
                SimulationEvent::SharedLinkFinish { link } => {
                    self.handle_shared_link_finish(link)?
                }
                SimulationEvent::Delivery { message } => self.deliver_message(message)?,
            }
        }
        match self.ranks.iter().position(|rank| rank.finish.is_none()) {
            Some(rank) => bail!("the schedules deadlock: rank {rank} never finishes"),
            None => Ok(()),
        }
    }

    /// Admits steps from a rank's schedule until its window is full or a fence blocks it.
    fn admit_steps(&mut self, rank: u32) -> Result<()> {
        let now = self.events.now();
        loop {
            let rank_state = &mut self.ranks[rank as usize];
            let is_fenced = (rank_state.fence_until)
                .is_some_and(|until| now < until || !rank_state.window.is_empty());
            let needs_batch = rank_state.batch_position == rank_state.batch.len();
            if is_fenced || (needs_batch && !rank_state.window.has_capacity()) {
                return Ok(());
            }
            rank_state.fence_until = None;
            if needs_batch && !rank_state.is_schedule_exhausted {
                self.step_source
                    .refill_batch(rank as usize, &mut rank_state.batch)?;
                (rank_state.batch_position, rank_state.is_schedule_exhausted) =
                    (0, rank_state.batch.is_empty());
                self.step_count += rank_state.batch.len();
                if self.step_count > self.next_limit_check {
                    ensure!(self.step_count <= MAX_STEPS, make_step_limit_error());
                    self.monitor
                        .check_usage(self.transport.get_growth_bytes())?;
                    self.next_limit_check =
                        (self.step_count + STEPS_PER_LIMIT_CHECK).min(MAX_STEPS);
                }
            }
            if rank_state.is_schedule_exhausted {
                if rank_state.window.is_empty() {
                    rank_state.finish.get_or_insert(now.max(rank_state.arrival));
                }
                return Ok(());
            }
            self.admit_up_to_fence(rank)?;
        }
    }

    /// Admits the rest of a rank's batch, stopping at the first fence.
    fn admit_up_to_fence(&mut self, rank: u32) -> Result<()> {
        loop {
            let rank_state = &mut self.ranks[rank as usize];
            let Some(slot) = rank_state.batch.get(rank_state.batch_position) else {
                return Ok(());
            };
            rank_state.batch_position += 1;
            let (kind, peer) = (slot.kind, slot.channel);
            if slot.is_fence() {
                let needs_arrival = kind == StepKind::Arrive;
                rank_state.fence_until = Some(if needs_arrival { rank_state.arrival } else { 0 });
                return Ok(());
            }
            let step = rank_state.window.admit(slot);
            let is_queue_head = peer != NONE
                && self
                    .transport
                    .enqueue_step(rank_state, step, kind, [rank, peer])?;
            // A receive behind the head of its queue is examined only when its message is
            // available.
            if is_queue_head || !kind.is_receive() {
                self.try_start_step(rank, step);
            }
        }
    }

    #[inline(always)]
    fn try_start_step(&mut self, rank: u32, step: StepIndex) {
        let rank_state = &mut self.ranks[rank as usize];
        let &mut StepSlot { kind, channel, .. } = rank_state.window.slot_mut(step);
        if kind.is_receive() {
            self.progress_channel(channel);
        } else if rank_state.window.may_start(step) {
            let is_send = kind == StepKind::Send;
            let crosses_network = is_send && self.transport.crosses_network(channel);
            match self.reserve_cpu(rank, step, crosses_network) {
                None if is_send => self.mark_send_ready(rank, step),
                end_time => self.schedule_compute_done(end_time, rank, step),
            }
        }
    }

    /// Reserves CPU time for a step. Returns the end time, or `None` if the step costs nothing.
    #[inline(always)]
    pub fn reserve_cpu(
        &mut self,
        rank: u32,
        step: StepIndex,
        crosses_network: bool,
    ) -> Option<Ticks> {
        let rank_state = &mut self.ranks[rank as usize];
        let slot = rank_state.window.slot_mut(step);
        let cost = self
            .costs
            .compute_step_cost(slot.kind, slot.len, crosses_network);
        (cost > 0).then(|| {
            rank_state.busy_until =
                (rank_state.busy_until.max(self.events.now()) + cost).min(MAX_TICKS);
            rank_state.busy_ticks = rank_state.busy_ticks.saturating_add(cost);
            rank_state.busy_until
        })
    }

    pub fn schedule_compute_done(&mut self, end_time: Option<Ticks>, rank: u32, step: StepIndex) {
        let end_time = end_time.unwrap_or(self.events.now());
        self.events
            .push(end_time, SimulationEvent::ComputeDone { rank, step });
    }

    fn handle_compute_done(&mut self, rank: u32, step: StepIndex) -> Result<()> {
        if self.ranks[rank as usize].window.slot_mut(step).kind != StepKind::Send {
            return self.complete_step(rank, step);
        }
        self.mark_send_ready(rank, step);
        Ok(())
    }

    #[inline]
    fn mark_send_ready(&mut self, rank: u32, step: StepIndex) {
        let slot = self.ranks[rank as usize].window.slot_mut(step);
        slot.state = StepState::Ready;
        let channel = slot.channel;
        self.progress_channel(channel);
    }

    #[inline(always)]
    pub fn complete_step(&mut self, rank: u32, step: StepIndex) -> Result<()> {
        let window = &mut self.ranks[rank as usize].window;
        let (dependents, newly_in_window) = window.complete_step(step);
        let has_capacity = window.has_capacity();
        for distance in dependents {
            self.try_start_step(rank, step + distance);
        }
        if !newly_in_window.is_empty() {
            self.start_deferred(rank, newly_in_window);
        }
        match has_capacity {
            true => self.admit_steps(rank),
            false => Ok(()),
        }
    }

    fn start_deferred(&mut self, rank: u32, steps: Range<StepIndex>) {
        for step in steps {
            if self.ranks[rank as usize].window.was_deferred(step) {
                self.try_start_step(rank, step);
            }
        }
    }
}
