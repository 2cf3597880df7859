//! Packs spanning arborescences into a graph of hosts (Edmonds' branching theorem).
//!
//! All trees grow breadth-first in round-robin order, one level per step, so that none is left with
//! only long paths. Identical copies of a tree grow as one [`PartialTree`], which is split when an
//! edge can carry only some of them.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::SpanningTree;
use super::cuts::{self, CutSet, GreedyStage, StageError, StepOutcome, select_cuts};
use super::flow::{self, FlowEdge, ViolatedCut};
use super::repair::repair_trees;
use super::tree::UNREACHED;

/// The limit on the tree count times the host count.
pub const MAX_TREE_NODES: usize = 1 << 25;

/// The limit on checks times roots times hosts before the first attempt at [`repair_trees`].
const INITIAL_CHECK_BUDGET: usize = 1 << 18;

/// Packs `copies` trees per root into `edges`, which must have enough capacity. Returns `None` only
/// if the result exceeds [`MAX_TREE_NODES`].
pub fn pack_trees(
    host_count: usize,
    edges: &[FlowEdge],
    roots: Range<usize>,
    copies: i64,
    cuts: &mut CutSet,
) -> Option<Vec<SpanningTree>> {
    let mut outgoing_edges = vec![Vec::new(); host_count];
    for &edge in edges {
        outgoing_edges[edge.from as usize].push(edge);
    }
    let mut max_check_count = INITIAL_CHECK_BUDGET.div_ceil(host_count * roots.len());
    let packer = TreePacker {
        outgoing_edges,
        partial_trees: (roots.map(|root| PartialTree::new(root as u32, copies, host_count)))
            .collect(),
        complete_trees: Vec::new(),
        slack: Vec::new(),
        best_candidates: vec![None; host_count],
    };
    loop {
        match cuts::run_stage(packer.clone(), cuts, max_check_count) {
            Ok(finished) => return Some(finished.complete_trees),
            Err(StageError::Blocked) => return None,
            Err(StageError::CheckLimitReached) => max_check_count *= 4,
        }
        if let Some(trees) = packer.clone().grow_and_repair(cuts) {
            return Some(trees);
        }
    }
}

#[derive(Clone)]
struct PartialTree {
    tree: SpanningTree,
    /// The tree's nodes, in breadth-first order.
    reached: Vec<u32>,
    /// The range of `reached` that gets children in the next step.
    frontier: Range<usize>,
    /// The cuts that contain a node of the tree.
    entered_cuts: FixedBitSet,
}

impl PartialTree {
    fn new(root: u32, copies: i64, host_count: usize) -> Self {
        let mut parents = vec![UNREACHED; host_count];
        parents[root as usize] = root;
        Self {
            tree: SpanningTree {
                root,
                copies,
                parents,
            },
            reached: vec![root],
            frontier: 0..1,
            entered_cuts: FixedBitSet::new(),
        }
    }

    fn is_spanning(&self) -> bool {
        self.reached.len() == self.tree.parents.len()
    }

    /// The cuts that `edge` enters although the tree already has a node in them. These lose slack.
    fn list_reentered_cuts<'a>(
        &'a self,
        edge: FlowEdge,
        cuts: &'a CutSet,
    ) -> impl Iterator<Item = usize> {
        let sets = [
            cuts.get_cuts_containing(edge.from),
            cuts.get_cuts_containing(edge.to),
            &self.entered_cuts,
        ];
        select_cuts(sets, |from, to, entered| to & !from & entered)
    }
}

/// An edge that could extend a partial tree.
#[derive(Clone, Copy)]
struct CandidateEdge {
    /// The number of copies that can use the edge, then its capacity. Higher is better.
    score: (i64, i64),
    from: u32,
    edge_index: usize,
}

#[derive(Clone)]
struct TreePacker {
    /// Each host's outgoing edges, with their residual capacities.
    outgoing_edges: Vec<Vec<FlowEdge>>,
    partial_trees: VecDeque<PartialTree>,
    complete_trees: Vec<SpanningTree>,
    slack: Vec<i128>,
    /// Scratch space: the best candidate edge into each host.
    best_candidates: Vec<Option<CandidateEdge>>,
}

impl TreePacker {
    /// Grows all trees without max-flow checks, and then repairs the blocked ones.
    fn grow_and_repair(mut self, cuts: &CutSet) -> Option<Vec<SpanningTree>> {
        self.recompute_slack(cuts);
        let mut blocked_trees = Vec::new();
        while !self.partial_trees.is_empty() {
            if self.is_too_large() {
                return None;
            }
            if self.run_step(cuts) == StepOutcome::Blocked {
                blocked_trees.push(self.partial_trees.pop_back()?.tree);
            }
        }
        let residual_edges = self.residual_edges().collect();
        repair_trees(
            self.complete_trees,
            blocked_trees,
            residual_edges,
            self.outgoing_edges.len(),
        )
    }

    fn is_too_large(&self) -> bool {
        (self.partial_trees.len() + self.complete_trees.len()) * self.outgoing_edges.len()
            > MAX_TREE_NODES
    }

    /// The number of copies of `partial` that can use `edge` without violating a known cut.
    fn compute_max_copies(&self, partial: &PartialTree, edge: FlowEdge, cuts: &CutSet) -> i64 {
        let slack = partial
            .list_reentered_cuts(edge, cuts)
            .map(|cut| self.slack[cut]);
        slack.fold(partial.tree.copies.min(edge.capacity).into(), i128::min) as i64
    }

    /// The best edge from the frontier to each unreached host, by descending score.
    fn list_candidate_edges(&mut self, partial: &PartialTree, cuts: &CutSet) -> Vec<CandidateEdge> {
        let mut destinations = Vec::new();
        for &from in &partial.reached[partial.frontier.clone()] {
            for (edge_index, &edge) in self.outgoing_edges[from as usize].iter().enumerate() {
                let to = edge.to as usize;
                if edge.capacity == 0 || partial.tree.parents[to] != UNREACHED {
                    continue;
                }
                let best_score =
                    self.best_candidates[to].map_or((0, i64::MAX), |candidate| candidate.score);
                if (partial.tree.copies.min(edge.capacity), edge.capacity) <= best_score {
                    continue;
                }
                let score = (self.compute_max_copies(partial, edge, cuts), edge.capacity);
                let candidate = CandidateEdge {
                    score,
                    from,
                    edge_index,
                };
                if score > best_score && self.best_candidates[to].replace(candidate).is_none() {
                    destinations.push(to);
                }
            }
        }
        let candidates = destinations
            .into_iter()
            .filter_map(|to| self.best_candidates[to].take());
        candidates
            .sorted_by_key(|candidate| Reverse(candidate.score))
            .collect()
    }

    /// Adds the edge, unless edges added since have lowered its score. Copies that do not fit are
    /// split off, and grow next.
    fn try_add_edge(
        &mut self,
        partial: &mut PartialTree,
        candidate: CandidateEdge,
        cuts: &CutSet,
    ) -> bool {
        let edge = self.outgoing_edges[candidate.from as usize][candidate.edge_index];
        let copies = self.compute_max_copies(partial, edge, cuts);
        if copies < candidate.score.0.min(partial.tree.copies) {
            return false;
        }
        if copies < partial.tree.copies {
            let mut remainder = partial.clone();
            remainder.tree.copies -= copies;
            partial.tree.copies = copies;
            self.partial_trees.push_front(remainder);
        }
        for cut in partial.list_reentered_cuts(edge, cuts) {
            self.slack[cut] -= i128::from(copies);
        }
        self.outgoing_edges[candidate.from as usize][candidate.edge_index].capacity -= copies;
        partial.tree.parents[edge.to as usize] = edge.from;
        partial.reached.push(edge.to);
        partial
            .entered_cuts
            .union_with(cuts.get_cuts_containing(edge.to));
        true
    }

    fn residual_edges(&self) -> impl Iterator<Item = FlowEdge> {
        let edges = self.outgoing_edges.iter().flatten().copied();
        edges.filter(|edge| edge.capacity > 0)
    }
}

impl GreedyStage for TreePacker {
    /// Complete trees are feasible by construction, so the first attempt runs to the end unchecked.
    const INITIAL_CHECK_INTERVAL: usize = usize::MAX;

    fn recompute_slack(&mut self, cuts: &CutSet) {
        self.slack = cuts.compute_inflows(self.residual_edges());
        for partial in &mut self.partial_trees {
            partial.entered_cuts = FixedBitSet::with_capacity(cuts.count());
            for &node in &partial.reached {
                partial
                    .entered_cuts
                    .union_with(cuts.get_cuts_containing(node));
            }
            for cut in partial.entered_cuts.zeroes() {
                self.slack[cut] -= i128::from(partial.tree.copies);
            }
        }
    }

    /// Adds a level to the partial tree at the head of the queue.
    fn run_step(&mut self, cuts: &CutSet) -> StepOutcome {
        if self.is_too_large() {
            return StepOutcome::Blocked;
        }
        let Some(mut partial) = self.partial_trees.pop_front() else {
            return StepOutcome::Done;
        };
        let mut may_grow = true;
        while may_grow && !partial.is_spanning() {
            may_grow = false;
            for candidate in self.list_candidate_edges(&partial, cuts) {
                may_grow |= !self.try_add_edge(&mut partial, candidate, cuts);
            }
        }
        if partial.is_spanning() {
            self.complete_trees.push(partial.tree);
            return StepOutcome::Advanced;
        }
        // Slack never increases, so a rejected edge stays rejected and earlier levels are
        // exhausted.
        partial.frontier = partial.frontier.end..partial.reached.len();
        let is_blocked = partial.frontier.is_empty();
        self.partial_trees.push_back(partial);
        match is_blocked {
            true => StepOutcome::Blocked,
            false => StepOutcome::Advanced,
        }
    }

    /// Models each partial tree as an auxiliary node that supplies its copies to the hosts that it
    /// has reached.
    fn find_violated_cuts(&self) -> impl Iterator<Item = ViolatedCut> {
        let host_count = self.outgoing_edges.len();
        let mut edges = self.residual_edges().collect_vec();
        let mut supply = vec![0; host_count];
        for partial in &self.partial_trees {
            let (from, capacity) = (supply.len() as u32, flow::UNLIMITED);
            edges.extend(
                partial
                    .reached
                    .iter()
                    .map(|&to| FlowEdge { from, to, capacity }),
            );
            supply.push(partial.tree.copies);
        }
        flow::find_violated_cuts(&edges, supply, 0..host_count)
    }
}
