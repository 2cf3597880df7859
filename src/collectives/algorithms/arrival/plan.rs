//! Global transfer plans, for algorithms that must plan all ranks' transfers together.

use std::cell::RefCell;
use std::sync::Arc;

/// The largest supported plan (64 MiB). Planning time and memory are linear in the transfer count,
/// so algorithms with P² transfers apply up to 2048 ranks.
pub const MAX_TRANSFERS: usize = 1 << 22;

/// The send or receive side of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferEndpoint {
    peer: u32,
    segment: u16,
    pub is_send: bool,
}

impl TransferEndpoint {
    pub fn peer(self) -> usize {
        self.peer as usize
    }

    pub fn segment(self) -> usize {
        self.segment.into()
    }
}

/// Each participant's transfers. All lists follow one global order, so they cannot deadlock.
#[derive(Debug, PartialEq, Eq)]
pub struct TransferPlan(Vec<ParticipantPlan>);

#[derive(Debug, PartialEq, Eq)]
struct ParticipantPlan {
    transfers: Vec<TransferEndpoint>,
    send_count: usize,
    pre_arrival_count: usize,
}

/// The inputs that determine a plan, used as its cache key.
#[derive(PartialEq, Eq)]
pub struct TransferPlanInputs {
    pub planner: &'static str,
    pub arrivals: Vec<u64>,
    pub segment_count: usize,
    pub root: usize,
}

impl TransferPlan {
    /// Creates an empty plan with `capacity` transfers reserved per participant.
    pub fn new(participant_count: usize, capacity: usize) -> Self {
        let make_participant = |_| ParticipantPlan {
            transfers: Vec::with_capacity(capacity),
            send_count: 0,
            pre_arrival_count: 0,
        };
        Self((0..participant_count).map(make_participant).collect())
    }

    /// Caches the last plan per thread, because the verifier and simulator request it for each
    /// rank.
    pub fn get_or_compute(
        inputs: TransferPlanInputs,
        compute: impl FnOnce(&TransferPlanInputs) -> Self,
    ) -> Arc<Self> {
        thread_local! {
            static CACHE: RefCell<Option<(TransferPlanInputs, Arc<TransferPlan>)>> = const { RefCell::new(None) };
        }
        CACHE.with_borrow_mut(|cache| {
            cache.take_if(|(cached_inputs, _)| *cached_inputs != inputs);
            let (_, plan) = cache.get_or_insert_with(|| {
                let plan = Arc::new(compute(&inputs));
                (inputs, plan)
            });
            plan.clone()
        })
    }

    pub fn add_transfer(&mut self, from: usize, to: usize, segment: usize) {
        let make_endpoint = |peer: usize, is_send| TransferEndpoint {
            peer: peer as u32,
            segment: segment as u16,
            is_send,
        };
        self.0[from].transfers.push(make_endpoint(to, true));
        self.0[from].send_count += 1;
        self.0[to].transfers.push(make_endpoint(from, false));
    }

    /// Marks the transfers added so far for `participant` as preceding its arrival.
    pub fn mark_arrival(&mut self, participant: usize) {
        self.0[participant].pre_arrival_count = self.0[participant].transfers.len();
    }

    pub fn transfers(&self, participant: usize) -> &[TransferEndpoint] {
        &self.0[participant].transfers
    }

    pub fn pre_arrival_count(&self, participant: usize) -> usize {
        self.0[participant].pre_arrival_count
    }

    pub fn send_count(&self, participant: usize) -> usize {
        self.0[participant].send_count
    }
}
