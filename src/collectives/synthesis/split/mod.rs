//! Removes switches by edge splitting: pairs each unit of a switch's incoming capacity with a unit
//! of its outgoing capacity, and replaces the pair with a direct edge.

mod plan;
mod switch_path;
mod switch_state;

use itertools::Itertools;
use plan::RemovalPlan;
use switch_path::SwitchPath;
use switch_state::SwitchSplitState;

use super::cuts::{self, CutSet, GreedyStage, StepOutcome};
use super::flow::{self, FlowEdge, ViolatedCut};
use super::graph::PhaseGraph;

/// Limits the search if a switch is unbalanced, because a feasible splitting may not exist.
const MAX_CHECKS_IF_UNBALANCED: usize = 256;

/// An edge that represents a walk through removed switches.
#[derive(Clone)]
pub struct LogicalEdge {
    pub edge: FlowEdge,
    pub via: SwitchPath,
}

/// Returns host-to-host edges that can carry `copies_per_root` trees from every root, provided that
/// `edges` can. Each link is divided among about `fan_out` logical edges; a larger fan-out allows
/// shallower trees.
pub fn remove_switches(
    graph: &PhaseGraph,
    edges: &[FlowEdge],
    copies_per_root: i64,
    fan_out: i64,
    cuts: &mut CutSet,
) -> Option<Vec<LogicalEdge>> {
    let plan = RemovalPlan::new(graph, copies_per_root, fan_out);
    let mut splitter = EdgeSplitter {
        plan: &plan,
        removed_count: 0,
        edge_buckets: vec![Vec::new(); plan.order.len() + 1],
        slack: Vec::new(),
    };
    for &edge in edges {
        let via = SwitchPath::default();
        splitter.insert_edge(LogicalEdge { edge, via });
    }
    cuts.add_cuts((0..graph.host_count as u32).map(|host| vec![host]));
    let max_check_count = graph
        .find_unbalanced_switch(edges)
        .map_or(usize::MAX, |_| MAX_CHECKS_IF_UNBALANCED);
    let mut logical_edges = cuts::run_stage(splitter, cuts, max_check_count)
        .ok()?
        .edge_buckets
        .pop()?;
    for logical_edge in &mut logical_edges {
        logical_edge.via = SwitchPath::Flat(logical_edge.via.to_path());
    }
    Some(logical_edges)
}

#[derive(Clone)]
struct EdgeSplitter<'a> {
    plan: &'a RemovalPlan<'a>,
    removed_count: usize,
    /// The edges, bucketed by the lower removal index of their two endpoints.
    edge_buckets: Vec<Vec<LogicalEdge>>,
    slack: Vec<i128>,
}

impl EdgeSplitter<'_> {
    fn insert_edge(&mut self, logical_edge: LogicalEdge) {
        let FlowEdge { from, to, capacity } = logical_edge.edge;
        if capacity > 0 && from != to {
            let bucket = self.plan.removal_indices[from as usize]
                .min(self.plan.removal_indices[to as usize]);
            self.edge_buckets[bucket].push(logical_edge);
        }
    }

    fn edges(&self) -> impl Iterator<Item = FlowEdge> {
        self.edge_buckets
            .iter()
            .flatten()
            .map(|logical_edge| logical_edge.edge)
    }
}

impl GreedyStage for EdgeSplitter<'_> {
    const INITIAL_CHECK_INTERVAL: usize = 1;

    fn recompute_slack(&mut self, cuts: &CutSet) {
        self.slack = cuts.compute_inflows(self.edges());
        for root in self.plan.graph.roots.clone() {
            for cut in cuts.get_cuts_containing(root as u32).zeroes() {
                self.slack[cut] -= i128::from(self.plan.copies_per_root);
            }
        }
    }

    fn run_step(&mut self, cuts: &CutSet) -> StepOutcome {
        let Some(&switch) = self.plan.order.get(self.removed_count) else {
            return StepOutcome::Done;
        };
        let logical_edges = std::mem::take(&mut self.edge_buckets[self.removed_count]);
        let mut switch_state = SwitchSplitState::new(switch, logical_edges, cuts, &self.slack);
        switch_state.join_all(self.plan);
        for logical_edge in switch_state.joined_edges() {
            self.insert_edge(logical_edge);
        }
        self.slack = switch_state.compute_slack_after_removal();
        if self.slack.iter().any(|&slack| slack < 0) {
            switch_state
                .into_residual_edges()
                .for_each(|logical_edge| self.insert_edge(logical_edge));
            return StepOutcome::Blocked;
        }
        self.removed_count += 1;
        match self.removed_count == self.plan.order.len() {
            true => StepOutcome::Done,
            false => StepOutcome::Advanced,
        }
    }

    fn find_violated_cuts(&self) -> impl Iterator<Item = ViolatedCut> {
        let RemovalPlan {
            graph,
            copies_per_root,
            ..
        } = self.plan;
        flow::find_violated_cuts(
            &self.edges().collect_vec(),
            graph.build_supply(*copies_per_root),
            0..graph.host_count,
        )
    }
}
