//! Converts a topology to the flow graph of one phase: edges are oriented so that trees point away
//! from the roots, and capacities are small integers.

use std::ops::Range;

use anyhow::{Error, Result, anyhow, bail, ensure};
use fixedbitset::FixedBitSet;
use itertools::Itertools;
use num_integer::Integer;

use super::flow::{FlowEdge, UNLIMITED};
use super::{Fraction, TreePhase, fraction_to_f64};
use crate::collectives::topology::{GIGABYTE, Topology};

pub struct PhaseGraph<'a> {
    pub topology: &'a Topology,
    pub node_count: usize,
    pub host_count: usize,
    pub roots: Range<usize>,
    /// The topology's links, in the same order, with capacities in multiples of `unit`.
    pub edges: Vec<FlowEdge>,
    /// GB/s.
    pub unit: Fraction,
    /// Whether data moves against the edges.
    pub is_reversed: bool,
}

impl<'a> PhaseGraph<'a> {
    /// `root` is ignored unless the phase has a single root.
    pub fn new(topology: &'a Topology, phase: TreePhase, root: usize) -> Result<Self> {
        let (names, host_count, links) =
            (topology.names(), topology.hosts().len(), topology.links());
        ensure!(
            host_count > 1,
            "a collective needs two compute nodes, and `{}` is the only one",
            names[0]
        );
        ensure_connected(topology, phase, root)?;
        let unit = links.iter().fold(0, |unit, link| link.bandwidth.gcd(&unit));
        check_capacity_range(topology, unit)?;
        let edges = links.iter().map(|link| {
            let (from, to) = match phase.is_inward() {
                true => (link.to as u32, link.from as u32),
                false => (link.from as u32, link.to as u32),
            };
            let capacity = (link.bandwidth / unit) as i64;
            FlowEdge { from, to, capacity }
        });
        Ok(Self {
            topology,
            node_count: names.len(),
            host_count,
            roots: match phase.has_one_root() {
                true => root..root + 1,
                false => 0..host_count,
            },
            edges: edges.collect(),
            unit: Fraction::new(unit as i128, GIGABYTE as i128),
            is_reversed: phase.is_inward(),
        })
    }

    /// Returns each node's supply: `per_root` at the roots, and 0 elsewhere.
    pub fn build_supply(&self, per_root: i64) -> Vec<i64> {
        let mut supply = vec![0; self.node_count];
        supply[self.roots.clone()].fill(per_root);
        supply
    }

    /// The edges with their capacities multiplied by `factor` and rounded down.
    pub fn scale_edges(&self, factor: Fraction) -> Vec<FlowEdge> {
        let scaled = self.edges.iter().map(|&edge| FlowEdge {
            capacity: (i128::from(edge.capacity) * factor.numer() / factor.denom()) as i64,
            ..edge
        });
        scaled.collect()
    }

    /// The indices of the edges that enter `nodes`.
    pub fn list_entering_edges(&self, nodes: &[u32]) -> Vec<usize> {
        let inside: FixedBitSet = nodes.iter().map(|&node| node as usize).collect();
        let enters = |edge: FlowEdge| inside[edge.to as usize] && !inside[edge.from as usize];
        (0..self.edges.len())
            .filter(|&edge| enters(self.edges[edge]))
            .collect()
    }

    pub fn count_roots_outside(&self, nodes: &[u32]) -> usize {
        let is_root = |node: &&u32| self.roots.contains(&(**node as usize));
        self.roots.len() - nodes.iter().filter(is_root).count()
    }

    /// Each node's total incoming and outgoing capacity in `edges`.
    pub fn compute_degrees(&self, edges: &[FlowEdge]) -> Vec<[i64; 2]> {
        let mut degrees = vec![[0; 2]; self.node_count];
        for edge in edges {
            degrees[edge.to as usize][0] += edge.capacity;
            degrees[edge.from as usize][1] += edge.capacity;
        }
        degrees
    }

    /// Returns one host from each equivalence class. Hosts are equivalent if they have identical
    /// links and both or neither are roots; their cuts are then symmetric. On a single switch, most
    /// hosts are equivalent.
    pub fn list_representative_hosts(&self) -> Vec<usize> {
        let mut links = vec![Vec::new(); self.node_count];
        for edge in &self.edges {
            links[edge.from as usize].push((true, edge.to, edge.capacity));
            links[edge.to as usize].push((false, edge.from, edge.capacity));
        }
        links
            .iter_mut()
            .for_each(|node_links| node_links.sort_unstable());
        let class_key = |&host: &usize| (self.roots.contains(&host), &links[host]);
        (0..self.host_count).unique_by(class_key).collect()
    }

    /// Finds a switch with less incoming than outgoing capacity. Switches do not replicate data, so
    /// the bound may then be unreachable.
    pub fn find_unbalanced_switch(&self, edges: &[FlowEdge]) -> Option<usize> {
        let degrees = self.compute_degrees(edges);
        (self.host_count..self.node_count).find(|&switch| degrees[switch][0] < degrees[switch][1])
    }

    /// The error for a failure of switch removal.
    pub fn make_imbalance_error(&self) -> Error {
        let Some(switch) = self.find_unbalanced_switch(&self.edges) else {
            return anyhow!("the switches could not be removed, though they are balanced");
        };
        let mut degree = self.compute_degrees(&self.edges)[switch];
        if self.is_reversed {
            degree.reverse();
        }
        let [inflow, outflow] = degree.map(|sum| fraction_to_f64(self.unit * i128::from(sum)));
        anyhow!(
            "the switch `{}` has {inflow} GB/s in and {outflow} GB/s out, and no trees were found \
             that reach the bound through it; make them equal, or list both directions of a cable",
            self.topology.names()[switch]
        )
    }
}

/// Every root must reach every host or, if the phase is inward, be reachable from it.
fn ensure_connected(topology: &Topology, phase: TreePhase, root: usize) -> Result<()> {
    let hosts = topology.hosts();
    for is_reversed in [false, true] {
        if phase.has_one_root() && is_reversed != phase.is_inward() {
            continue;
        }
        let distances = topology.compute_distances(root..root + 1, is_reversed);
        if let Some(host) = distances[..hosts.len()].iter().position(Option::is_none) {
            let (from, to) = if is_reversed {
                (host, root)
            } else {
                (root, host)
            };
            let (from, to) = (&hosts[from], &hosts[to]);
            bail!("the network is disconnected: no route leads from `{from}` to `{to}`");
        }
    }
    Ok(())
}

/// Prevents overflow when capacities are later multiplied by up to the host count.
fn check_capacity_range(topology: &Topology, unit: u128) -> Result<()> {
    let mut totals = vec![0; topology.names().len()];
    for link in topology.links() {
        totals[link.from] += link.bandwidth / unit;
        totals[link.to] += link.bandwidth / unit;
    }
    let limit = UNLIMITED as u128 / topology.hosts().len() as u128;
    for (name, total) in topology.names().iter().zip(totals) {
        ensure!(
            total < limit,
            "the links of `{name}` add up to {total} times the common divisor of all bandwidths, \
             which exceeds the limit of {limit}; write bandwidths with fewer digits"
        );
    }
    Ok(())
}
