//! Executes the schedules of all ranks symbolically until they complete or deadlock.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::in_flight::{ChannelKey, InFlightSlot};
use super::memory::reduce_values;
use super::rank::SymbolicRank;
use super::term::{SymbolicValue, TermInterner};
use super::{DeclaredProperties, result_check};
use crate::collectives::schedule::{Call, MAX_WINDOW, OperandSide, Schedule, Step};

/// Verifies one collective. `calls` has one entry per rank, in rank order.
pub fn verify_calls<'a>(
    calls: impl Iterator<Item = Call<'a>>,
    properties: DeclaredProperties,
    build_schedule: impl Fn(&Call) -> Schedule,
) -> Result<()> {
    let ranks: Vec<_> = calls
        .map(|call| SymbolicRank::new(call, properties, build_schedule(&call)))
        .try_collect()?;
    let mut execution = SymbolicExecution {
        terms: TermInterner::new(ranks.len()),
        is_queued: vec![false; ranks.len()],
        run_queue: VecDeque::new(),
        result: Vec::new(),
        ranks,
    };
    execution.run_to_completion()?;
    result_check::check_results(&execution.ranks, &execution.terms, properties)
}

struct SymbolicExecution<'a> {
    ranks: Vec<SymbolicRank<'a>>,
    terms: TermInterner,
    /// The ranks that may be able to make progress.
    run_queue: VecDeque<usize>,
    is_queued: Vec<bool>,
    /// The values that the current step will write.
    result: Vec<SymbolicValue>,
}

/// Identifies an in-flight step by rank and slot.
type RankSlot = (usize, InFlightSlot);

impl SymbolicExecution<'_> {
    /// Adding a step is linear in the number of in-flight steps, and few schedules need the full
    /// window, so the lookahead doubles only when all ranks are blocked.
    fn run_to_completion(&mut self) -> Result<()> {
        for lookahead in (1..=MAX_WINDOW.ilog2()).map(|power| 1 << power) {
            (0..self.ranks.len()).for_each(|rank| self.enqueue_rank(rank));
            while let Some(rank) = self.run_queue.pop_front() {
                self.advance_rank(rank, lookahead)?;
                self.is_queued[rank] = false;
            }
            if self.ranks.iter().all(|rank| rank.in_flight.count() == 0) {
                return Ok(());
            }
        }
        let blocked = (self.ranks.iter())
            .filter_map(|rank| Some(rank.describe_slot(rank.in_flight.oldest()?)));
        bail!("deadlock at {}", blocked.take(3).join("; "))
    }

    fn enqueue_rank(&mut self, rank: usize) {
        if !std::mem::replace(&mut self.is_queued[rank], true) {
            self.run_queue.push_back(rank);
        }
    }

    fn advance_rank(&mut self, rank: usize, lookahead: usize) -> Result<()> {
        loop {
            while let Some(slot) = self.ranks[rank].in_flight.start_ready_step() {
                self.try_execute_step((rank, slot))?;
            }
            if !self.ranks[rank].fetch_step(lookahead)? {
                return Ok(());
            }
        }
    }

    /// Executes a step that has just started, unless its matching send or receive has not started.
    fn try_execute_step(&mut self, current: RankSlot) -> Result<()> {
        let (rank, step) = (current.0, self.get_step(current));
        let Some(peer) = step.destination().or(step.source()) else {
            return self.execute_step(current, None);
        };
        let is_send = step.destination().is_some();
        let peer_channel = if is_send {
            ChannelKey::incoming(rank)
        } else {
            ChannelKey::outgoing(rank)
        };
        let Some(slot) = self.ranks[peer].in_flight.find_started_step(peer_channel) else {
            return Ok(());
        };
        self.enqueue_rank(peer);
        match is_send {
            true => self.execute_step((peer, slot), Some(current)),
            false => self.execute_step(current, Some((peer, slot))),
        }
    }

    /// Executes and completes the step `current`. For a receive, also completes the matching
    /// `send`.
    fn execute_step(&mut self, current: RankSlot, send: Option<RankSlot>) -> Result<()> {
        let (rank, slot) = current;
        self.compute_result(current, send)?;
        let step = self.get_step(current);
        if let Some((sender, slot)) = send {
            let [from, to] = self.ranks.get_disjoint_mut([sender, rank])?;
            to.known_arrivals.union_with(&from.fenced_arrivals);
            from.in_flight.complete(slot);
        }
        let rank = &mut self.ranks[rank];
        if step == Step::Fence {
            rank.fenced_arrivals.clone_from(&rank.known_arrivals);
        }
        rank.memory
            .get_mut(step.write_span())
            .copy_from_slice(&self.result);
        rank.in_flight.complete(slot);
        Ok(())
    }

    /// Computes the values that the step `current` writes, into `self.result`.
    fn compute_result(&mut self, current: RankSlot, send: Option<RankSlot>) -> Result<()> {
        let (ranks, step) = (&self.ranks, self.get_step(current));
        let describe = |(rank, slot): RankSlot| ranks[rank].describe_slot(slot);
        let operand = |location: RankSlot, index: usize| {
            let span = ranks[location.0].in_flight.step(location.1).read_spans()[index];
            ranks[location.0]
                .memory
                .read(span)
                .with_context(|| describe(location))
        };
        let first = operand(send.unwrap_or(current), 0)?;
        ensure!(
            first.len() == step.write_span().len,
            "{}: the message length differs from that of the matching send at {}",
            describe(current),
            describe(send.unwrap_or(current))
        );
        self.result.clear();
        let operands = match step {
            Step::ReceiveReduce { incoming, .. } => match incoming {
                OperandSide::Left => [first, operand(current, 0)?],
                OperandSide::Right => [operand(current, 0)?, first],
            },
            Step::Reduce { .. } => [first, operand(current, 1)?],
            _ => {
                self.result.extend_from_slice(first);
                return Ok(());
            }
        };
        reduce_values(operands, &mut self.terms, &mut self.result)
            .with_context(|| describe(current))
    }

    fn get_step(&self, (rank, slot): RankSlot) -> Step {
        *self.ranks[rank].in_flight.step(slot)
    }
}
