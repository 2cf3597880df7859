//! Splits off the edges of one switch, by pairing incoming with outgoing capacity.

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::LogicalEdge;
use super::plan::{RemovalPlan, SwitchPort};
use super::switch_path::SwitchPath;
use crate::collectives::synthesis::cuts::{CutSet, select_cuts};
use crate::collectives::synthesis::flow::{FlowEdge, UNLIMITED};

pub struct SwitchSplitState<'a> {
    switch: u32,
    inward: Vec<LogicalEdge>,
    outward: Vec<LogicalEdge>,
    /// The capacity joined so far, keyed by indices into `inward` and `outward`.
    joins: FxHashMap<(usize, usize), i64>,
    cuts: &'a CutSet,
    /// Each cut's slack with the switch outside it and inside it. Both must stay non-negative.
    slack: Vec<[i128; 2]>,
}

impl<'a> SwitchSplitState<'a> {
    pub fn new(
        switch: u32,
        logical_edges: Vec<LogicalEdge>,
        cuts: &'a CutSet,
        slack: &[i128],
    ) -> Self {
        let (mut inward, mut outward): (Vec<_>, Vec<_>) =
            (logical_edges.into_iter()).partition(|logical_edge| logical_edge.edge.to == switch);
        inward.sort_by_key(|logical_edge| logical_edge.edge.from);
        outward.sort_by_key(|logical_edge| logical_edge.edge.to);
        let inflow = inward
            .iter()
            .map(|logical_edge| i128::from(logical_edge.edge.capacity))
            .sum();
        let mut slack_deltas: Vec<i128> = vec![inflow; slack.len()];
        for LogicalEdge { edge, .. } in inward.iter().chain(&outward) {
            let neighbor = if edge.to == switch {
                edge.from
            } else {
                edge.to
            };
            for cut in cuts.get_cuts_containing(neighbor).ones() {
                slack_deltas[cut] -= i128::from(edge.capacity);
            }
        }
        let slack_pairs = slack.iter().zip(slack_deltas).enumerate();
        let slack_pairs =
            slack_pairs.map(
                |(cut, (&slack, delta))| match cuts.get_cuts_containing(switch)[cut] {
                    true => [slack - delta, slack],
                    false => [slack, slack + delta],
                },
            );
        Self {
            switch,
            inward,
            outward,
            joins: FxHashMap::default(),
            cuts,
            slack: slack_pairs.collect(),
        }
    }

    /// Joins edges in order of preference: upward and downward transit, then turns between
    /// different regions, then pairs with different neighbors, then any pair.
    pub fn join_all(&mut self, plan: &RemovalPlan) {
        let quantum = plan.compute_initial_quantum(self.switch, &self.inward);
        let ports = |logical_edges: &[LogicalEdge]| {
            let ports = logical_edges
                .iter()
                .map(|logical_edge| plan.get_port(self.switch, logical_edge));
            ports.collect_vec()
        };
        let (entries, exits) = (ports(&self.inward), ports(&self.outward));
        for (from_below, to_below) in [(true, false), (false, true), (true, true), (false, false)] {
            let inward = filter_ports_by_side(&entries, from_below);
            let outward = interleave_regions(filter_ports_by_side(&exits, to_below), &exits);
            let needs_switch = |from: usize, to: usize| entries[from].region != exits[to].region;
            self.distribute_capacity(inward, outward, quantum, needs_switch);
        }
        let all_indices = |ports: &[SwitchPort]| (0..ports.len()).collect_vec();
        let has_distinct_neighbors =
            |from: usize, to: usize| entries[from].neighbor != exits[to].neighbor;
        self.distribute_capacity(
            all_indices(&entries),
            all_indices(&exits),
            quantum,
            has_distinct_neighbors,
        );
        self.distribute_capacity(
            all_indices(&entries),
            all_indices(&exits),
            UNLIMITED,
            |_, _| true,
        );
    }

    /// Joins each inward edge with the outward edges in round-robin order, `quantum` at a time, and
    /// repeats with twice the quantum. On a single switch this yields a de Bruijn graph, which has
    /// a small diameter.
    fn distribute_capacity(
        &mut self,
        mut inward: Vec<usize>,
        mut outward: Vec<usize>,
        mut quantum: i64,
        may_join: impl Fn(usize, usize) -> bool,
    ) {
        let mut next = 1;
        while !inward.is_empty() {
            outward.retain(|&to| self.outward[to].edge.capacity > 0);
            inward.retain(|&from| {
                let initial_capacity = self.inward[from].edge.capacity;
                for _ in 0..outward.len() {
                    if self.inward[from].edge.capacity == 0 {
                        break;
                    }
                    let to = outward[next % outward.len()];
                    next += 1;
                    if may_join(from, to) {
                        self.join_edges(from, to, quantum);
                    }
                }
                // Slack never increases, so an edge that could not be joined can be dropped.
                (1..initial_capacity).contains(&self.inward[from].edge.capacity)
            });
            quantum = (2 * quantum).min(UNLIMITED);
        }
    }

    /// Joins as much capacity of two edges as the cuts allow, up to `max_amount`.
    fn join_edges(&mut self, from: usize, to: usize, max_amount: i64) {
        let (inward, outward) = (&mut self.inward[from].edge, &mut self.outward[to].edge);
        let max_amount = max_amount.min(inward.capacity).min(outward.capacity);
        if max_amount == 0 {
            return;
        }
        // A cut loses incoming capacity if it separates the switch from both endpoints: it contains
        // both endpoints but not the switch (side 0), or only the switch (side 1).
        let (start, end) = (
            self.cuts.get_cuts_containing(inward.from),
            self.cuts.get_cuts_containing(outward.to),
        );
        let affected_cuts = || {
            let both =
                select_cuts([start, end, end], |start, end, _| start & end).map(|cut| (cut, 0));
            let neither = select_cuts([start, end, end], |start, end, _| !(start | end));
            both.chain(
                neither
                    .take_while(|&cut| cut < start.len())
                    .map(|cut| (cut, 1)),
            )
        };
        let slack = affected_cuts().map(|(cut, side)| self.slack[cut][side]);
        let amount = slack.fold(i128::from(max_amount), i128::min) as i64;
        if amount > 0 {
            affected_cuts().for_each(|(cut, side)| self.slack[cut][side] -= i128::from(amount));
            inward.capacity -= amount;
            outward.capacity -= amount;
            *self.joins.entry((from, to)).or_default() += amount;
        }
    }

    pub fn joined_edges(&self) -> impl Iterator<Item = LogicalEdge> {
        self.joins.iter().sorted().map(|(&(from, to), &capacity)| {
            let (inward, outward) = (&self.inward[from], &self.outward[to]);
            let (from, to) = (inward.edge.from, outward.edge.to);
            LogicalEdge {
                edge: FlowEdge { from, to, capacity },
                via: SwitchPath::join(&inward.via, self.switch, &outward.via),
            }
        })
    }

    pub fn into_residual_edges(self) -> impl Iterator<Item = LogicalEdge> {
        self.inward.into_iter().chain(self.outward)
    }

    /// Each cut's slack after the switch and its unjoined capacity are removed.
    pub fn compute_slack_after_removal(&self) -> Vec<i128> {
        let mut slack = self
            .slack
            .iter()
            .map(|[without_switch, _]| *without_switch)
            .collect_vec();
        for LogicalEdge { edge, .. } in self
            .outward
            .iter()
            .filter(|logical_edge| logical_edge.edge.capacity > 0)
        {
            for cut in self.cuts.get_cuts_containing(edge.to).ones() {
                slack[cut] -= i128::from(edge.capacity);
            }
        }
        slack
    }
}

fn filter_ports_by_side(ports: &[SwitchPort], is_below: bool) -> Vec<usize> {
    (ports.iter().positions(|port| port.is_below == is_below)).collect()
}

/// Orders edges round-robin by region, so that consecutive edges lead to different regions.
fn interleave_regions(edge_indices: Vec<usize>, ports: &[SwitchPort]) -> Vec<usize> {
    let mut counts: FxHashMap<u32, usize> = FxHashMap::default();
    let numbered = edge_indices.into_iter().map(|index| {
        let count = counts.entry(ports[index].region).or_default();
        *count += 1;
        (*count, index)
    });
    numbered.sorted().map(|(_, index)| index).collect()
}
