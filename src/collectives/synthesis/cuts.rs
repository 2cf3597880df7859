//! Runs a greedy algorithm under lazily generated cut constraints.
//!
//! A *cut* is a set of nodes that contains a host. Its *slack* is its incoming capacity minus the
//! number of trees that have yet to enter it. All trees can be completed if and only if no slack is
//! negative, and no step increases a slack. Few cuts become tight, so a stage tracks only those
//! that it has violated before. When the periodic max-flow check finds new violated cuts, the stage
//! rolls back to its last verified state and retries with them. Every rollback adds a cut, so the
//! procedure terminates.

use fixedbitset::{Block, FixedBitSet};
use itertools::izip;

use super::flow::{FlowEdge, ViolatedCut};

/// The cuts found so far.
pub struct CutSet {
    /// For each node, the indices of the cuts that contain it.
    cuts_by_node: Vec<FixedBitSet>,
    count: usize,
}

impl CutSet {
    pub fn new(node_count: usize) -> Self {
        Self {
            cuts_by_node: vec![FixedBitSet::new(); node_count],
            count: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn get_cuts_containing(&self, node: u32) -> &FixedBitSet {
        &self.cuts_by_node[node as usize]
    }

    /// Auxiliary nodes of the max-flow check are ignored.
    pub fn add_cuts(&mut self, sets: impl Iterator<Item = Vec<u32>>) {
        for set in sets {
            for node in set {
                if let Some(cuts) = self.cuts_by_node.get_mut(node as usize) {
                    cuts.grow_and_insert(self.count);
                }
            }
            self.count += 1;
        }
        for cuts in &mut self.cuts_by_node {
            cuts.grow(self.count);
        }
    }

    /// Projects the cuts onto the hosts. Single-host cuts are dropped, since a tree enters a host
    /// only once.
    pub fn restrict_to_hosts(&self, host_count: usize) -> Self {
        let mut sets = vec![Vec::new(); self.count];
        for host in 0..host_count as u32 {
            (self.get_cuts_containing(host).ones()).for_each(|cut| sets[cut].push(host));
        }
        sets.retain(|set| set.len() > 1);
        sets.sort_unstable();
        sets.dedup();
        let mut cuts = Self::new(host_count);
        cuts.add_cuts(sets.into_iter());
        cuts
    }

    /// The incoming capacity of each cut.
    pub fn compute_inflows(&self, edges: impl Iterator<Item = FlowEdge>) -> Vec<i128> {
        let mut inflows = vec![0; self.count];
        for edge in edges {
            let [from, to] = [edge.from, edge.to].map(|node| self.get_cuts_containing(node));
            for cut in select_cuts([from, to, to], |from, to, _| to & !from) {
                inflows[cut] += i128::from(edge.capacity);
            }
        }
        inflows
    }
}

/// Yields the indices of the bits that a bitwise `predicate` sets, given three bit sets of equal
/// length.
pub fn select_cuts(
    [a, b, c]: [&FixedBitSet; 3],
    predicate: impl Fn(Block, Block, Block) -> Block + Copy,
) -> impl Iterator<Item = usize> {
    let blocks = izip!(a.as_slice(), b.as_slice(), c.as_slice()).enumerate();
    blocks.flat_map(move |(block_index, (&a, &b, &c))| {
        let mut bits = predicate(a, b, c);
        std::iter::from_fn(move || {
            let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some(block_index * Block::BITS as usize + lowest)
        })
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepOutcome {
    Advanced,
    Done,
    /// Every step would violate a known cut.
    Blocked,
}

/// A greedy algorithm whose steps consume slack.
pub trait GreedyStage: Clone {
    /// The number of steps before the first check.
    const INITIAL_CHECK_INTERVAL: usize;

    fn recompute_slack(&mut self, cuts: &CutSet);

    /// Performs one step without violating any of `cuts`.
    fn run_step(&mut self, cuts: &CutSet) -> StepOutcome;

    /// The exact max-flow check.
    fn find_violated_cuts(&self) -> impl Iterator<Item = ViolatedCut>;
}

pub enum StageError {
    /// No step is possible although no cut is violated. In theory this requires an unbalanced
    /// switch.
    Blocked,
    CheckLimitReached,
}

/// Runs a stage to completion from a feasible state, with at most `max_check_count` checks. The
/// check interval doubles after a passed check, and halves after a failed one.
pub fn run_stage<S: GreedyStage>(
    mut verified: S,
    cuts: &mut CutSet,
    max_check_count: usize,
) -> Result<S, StageError> {
    let mut check_interval = S::INITIAL_CHECK_INTERVAL;
    for _ in 0..max_check_count {
        let mut trial = verified.clone();
        trial.recompute_slack(cuts);
        let (mut step_count, mut outcome) = (0, StepOutcome::Advanced);
        while step_count < check_interval && outcome == StepOutcome::Advanced {
            outcome = trial.run_step(cuts);
            step_count += 1;
        }
        let known_cut_count = cuts.count();
        cuts.add_cuts(trial.find_violated_cuts().map(|cut| cut.nodes));
        match outcome {
            _ if cuts.count() > known_cut_count => check_interval = step_count.div_ceil(2),
            StepOutcome::Advanced => {
                (verified, check_interval) = (trial, check_interval.saturating_mul(2))
            }
            StepOutcome::Done => return Ok(trial),
            StepOutcome::Blocked => return Err(StageError::Blocked),
        }
    }
    Err(StageError::CheckLimitReached)
}
