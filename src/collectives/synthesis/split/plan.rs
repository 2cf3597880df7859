//! Heuristics for edge splitting: the order of switch removal, and the classification of ports.
//!
//! They do not affect throughput; they keep routes short and trees shallow.

use std::cmp::Reverse;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::LogicalEdge;
use crate::collectives::synthesis::graph::PhaseGraph;

pub struct RemovalPlan<'a> {
    pub graph: &'a PhaseGraph<'a>,
    pub copies_per_root: i64,
    fan_out: i64,
    /// The switches by descending tier, then ascending link bandwidth, which favors up/down routes.
    pub order: Vec<u32>,
    /// Each switch's index in `order`, and `order.len()` for hosts.
    pub removal_indices: Vec<usize>,
    tiers: Vec<u32>,
    neighbors: Vec<Vec<u32>>,
    /// [`SwitchPort::region`], keyed by switch and neighbor.
    regions: FxHashMap<(u32, u32), u32>,
}

/// The link through which a logical edge enters or leaves a switch.
pub struct SwitchPort {
    pub neighbor: u32,
    /// Whether the neighbor is in a lower tier.
    pub is_below: bool,
    /// Equal for neighbors that lower or faster switches connect, such as the GPUs of one server.
    pub region: u32,
}

impl<'a> RemovalPlan<'a> {
    pub fn new(graph: &'a PhaseGraph, copies_per_root: i64, fan_out: i64) -> Self {
        let tiers = graph.topology.compute_tiers();
        let mut neighbors = vec![Vec::new(); graph.node_count];
        let mut max_capacities = vec![0; graph.node_count];
        for edge in &graph.edges {
            neighbors[edge.from as usize].push(edge.to);
            neighbors[edge.to as usize].push(edge.from);
            max_capacities[edge.to as usize] = edge.capacity.max(max_capacities[edge.to as usize]);
        }
        let sort_key = |&node: &u32| (tiers[node as usize], Reverse(max_capacities[node as usize]));
        let mut order = (graph.host_count as u32..graph.node_count as u32).collect_vec();
        order.sort_by_key(|switch| Reverse(sort_key(switch)));
        let mut removal_indices = vec![order.len(); graph.node_count];
        for (index, &switch) in order.iter().enumerate() {
            removal_indices[switch as usize] = index;
        }
        let hosts = (0..graph.host_count as u32).collect_vec();
        let groups = order.chunk_by(|a, b| sort_key(a) == sort_key(b));
        Self {
            regions: compute_regions(groups.chain([&hosts[..]]).rev(), &neighbors),
            graph,
            copies_per_root,
            fan_out,
            order,
            removal_indices,
            tiers,
            neighbors,
        }
    }

    /// The initial capacity of a new logical edge: a multiple of `copies_per_root`.
    pub fn compute_initial_quantum(&self, switch: u32, inward: &[LogicalEdge]) -> i64 {
        let inflow: i64 = inward
            .iter()
            .map(|logical_edge| logical_edge.edge.capacity)
            .sum();
        let cable_count = (self.neighbors[switch as usize].len() / 2).max(1) as i64;
        (inflow / (cable_count * self.fan_out) / self.copies_per_root + 1) * self.copies_per_root
    }

    pub fn get_port(&self, switch: u32, LogicalEdge { edge, via }: &LogicalEdge) -> SwitchPort {
        let neighbor = match edge.to == switch {
            true => via.last().unwrap_or(edge.from),
            false => via.first().unwrap_or(edge.to),
        };
        SwitchPort {
            neighbor,
            is_below: self.tiers[neighbor as usize] < self.tiers[switch as usize],
            region: self.regions[&(switch, neighbor)],
        }
    }
}

/// Maps each (node, neighbor) pair to the neighbor's connected component in the subgraph of the
/// tiers before the node's, using union-find.
fn compute_regions<'a>(
    tiers: impl Iterator<Item = &'a [u32]>,
    neighbors: &[Vec<u32>],
) -> FxHashMap<(u32, u32), u32> {
    let mut parents = (0..neighbors.len() as u32).collect_vec();
    let mut is_added = vec![false; neighbors.len()];
    let mut regions = FxHashMap::default();
    for tier in tiers {
        let links = (tier.iter()).flat_map(|&node| {
            (neighbors[node as usize].iter()).map(move |&neighbor| (node, neighbor))
        });
        for (node, neighbor) in links.clone() {
            regions.insert(
                (node, neighbor),
                find_representative(&mut parents, neighbor),
            );
            is_added[node as usize] = true;
        }
        for (node, neighbor) in links.filter(|&(_, neighbor)| is_added[neighbor as usize]) {
            let [first, second] =
                [node, neighbor].map(|end| find_representative(&mut parents, end));
            parents[first as usize] = second;
        }
    }
    regions
}

fn find_representative(parents: &mut [u32], mut node: u32) -> u32 {
    while parents[node as usize] != node {
        parents[node as usize] = parents[parents[node as usize] as usize];
        node = parents[node as usize];
    }
    node
}
