//! The verifier's state for one rank: its schedule, buffers and in-flight steps.

use anyhow::{Context, Result, ensure};
use fixedbitset::FixedBitSet;

use super::DeclaredProperties;
use super::in_flight::{InFlightSlot, InFlightSteps};
use super::memory::SymbolicMemory;
use crate::collectives::collective::Collective;
use crate::collectives::schedule::{BufferKind, Call, Schedule, Step};

pub struct SymbolicRank<'a> {
    pub call: Call<'a>,
    pub memory: SymbolicMemory,
    pub in_flight: InFlightSteps,
    /// In a barrier, the ranks known to have arrived.
    pub known_arrivals: FixedBitSet,
    /// `known_arrivals` at the last fence. A signal propagates this set to its receiver.
    pub fenced_arrivals: FixedBitSet,
    schedule: Schedule,
    allows_pre_arrival_steps: bool,
    has_post_arrival_step: bool,
}

impl<'a> SymbolicRank<'a> {
    pub fn new(call: Call<'a>, properties: DeclaredProperties, schedule: Schedule) -> Result<Self> {
        let mut known_arrivals = FixedBitSet::new();
        if call.collective == Collective::Barrier {
            known_arrivals.grow(call.rank_count());
            known_arrivals.insert(call.rank);
        }
        Ok(Self {
            call,
            memory: SymbolicMemory::new(&call)?,
            in_flight: InFlightSteps::default(),
            fenced_arrivals: known_arrivals.clone(),
            known_arrivals,
            schedule,
            allows_pre_arrival_steps: properties.has_pre_arrival_steps,
            has_post_arrival_step: false,
        })
    }

    /// Moves the schedule's next step in flight, if the window has capacity and fewer than
    /// `lookahead` steps are in flight. Returns whether it did.
    pub fn fetch_step(&mut self, lookahead: usize) -> Result<bool> {
        let limits = self.schedule.limits();
        if self.in_flight.count() >= lookahead || !self.in_flight.has_capacity(limits) {
            return Ok(false);
        }
        let Some(step) = self.schedule.next() else {
            return Ok(false);
        };
        self.check_step(&step)
            .with_context(|| self.describe_step(self.in_flight.next_index(), &step))?;
        self.in_flight.add(step, limits);
        Ok(true)
    }

    fn check_step(&mut self, step: &Step) -> Result<()> {
        self.memory
            .resize(BufferKind::Scratch, self.schedule.scratch_len())?;
        self.memory.check_spans(step)?;
        if let Some(peer) = step.destination().or(step.source()) {
            ensure!(
                peer < self.call.rank_count(),
                "peer rank {peer} is out of range"
            );
            ensure!(peer != self.call.rank, "rank {peer} is its own peer");
        }
        if *step == Step::Arrive {
            ensure!(
                self.allows_pre_arrival_steps,
                "the algorithm does not declare `has_pre_arrival_steps`"
            );
            ensure!(
                !self.has_post_arrival_step,
                "a step before `Arrive` requires the rank to have entered the call"
            );
        }
        if self.allows_pre_arrival_steps {
            let mut spans = step.read_spans().into_iter().chain([step.write_span()]);
            self.has_post_arrival_step |= *step == Step::Arrive
                || self.call.collective == Collective::Barrier
                || spans.any(|span| !span.is_empty() && span.buffer != BufferKind::Scratch);
        }
        Ok(())
    }

    pub fn describe_slot(&self, slot: InFlightSlot) -> String {
        self.describe_step(self.in_flight.index(slot), self.in_flight.step(slot))
    }

    fn describe_step(&self, index: usize, step: &Step) -> String {
        format!("rank {}, step {index} ({step:?})", self.call.rank)
    }
}
