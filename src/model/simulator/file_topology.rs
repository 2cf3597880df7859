//! Shortest-path routing on a network read from a topology file.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Result, ensure};

use super::graph::{LinkGraph, LinkProperties, Vertex};
use super::quantity::{Bandwidth, Seconds};
use crate::collectives::topology::Topology;

#[derive(Debug)]
pub struct FileTopology {
    topology: Topology,
    pub graph: LinkGraph,
    inbound_links: Vec<Vec<usize>>,
    /// For each destination host, the next hop from every vertex. Computed on first use.
    next_hops: Vec<OnceLock<Vec<u32>>>,
}

/// The quality of a path from a vertex to the destination.
#[derive(Clone, Copy)]
struct PathCost {
    hop_count: usize,
    min_bandwidth: f64,
    tie_breaker: u64,
}

impl FileTopology {
    /// `bandwidth` and `latency` are the defaults for links that specify none in the file.
    pub fn read(path: &Path, bandwidth: Option<Bandwidth>, latency: Seconds) -> Result<Self> {
        let topology = Topology::read(path, bandwidth.map(|rate| rate.0))?;
        let mut graph = LinkGraph::default();
        for link in topology.links() {
            let properties = LinkProperties {
                bandwidth: link.bandwidth as f64,
                latency: link.latency.unwrap_or(latency.0),
            };
            graph.add_link(link.from, link.to, properties)?;
        }
        let mut inbound_links = vec![Vec::new(); topology.names().len()];
        for (link_index, &(_, to, _)) in graph.links.iter().enumerate() {
            inbound_links[to].push(link_index);
        }
        Ok(Self {
            next_hops: vec![OnceLock::new(); topology.hosts().len()],
            topology,
            graph,
            inbound_links,
        })
    }

    pub fn host_count(&self) -> usize {
        self.topology.hosts().len()
    }

    pub fn get_vertex_name(&self, vertex: Vertex) -> &str {
        &self.topology.names()[vertex]
    }

    /// Appends the vertices from host `from` to host `to`, inclusive, to `path`.
    pub fn find_route(&self, from: Vertex, to: Vertex, path: &mut Vec<Vertex>) -> Result<()> {
        let next_hops = self.next_hops[to].get_or_init(|| self.compute_next_hops(to));
        ensure!(
            next_hops[from] != u32::MAX,
            "no path leads from `{}` to `{}`",
            self.get_vertex_name(from),
            self.get_vertex_name(to)
        );
        let next = |&vertex: &Vertex| (vertex != to).then(|| next_hops[vertex] as Vertex);
        path.extend(std::iter::successors(Some(from), next));
        Ok(())
    }

    /// Runs a breadth-first search backward from `destination`. Among the shortest paths it selects
    /// the widest, and breaks ties by a hash, as equal-cost multipath (ECMP) routing does.
    fn compute_next_hops(&self, destination: Vertex) -> Vec<u32> {
        let mut next_hops = vec![u32::MAX; self.inbound_links.len()];
        let mut costs = vec![None::<PathCost>; self.inbound_links.len()];
        costs[destination] = Some(PathCost {
            hop_count: 0,
            min_bandwidth: f64::INFINITY,
            tie_breaker: 0,
        });
        let mut queue = std::collections::VecDeque::from([destination]);
        while let Some(vertex) = queue.pop_front()
            && let Some(remaining) = costs[vertex]
        {
            for &link_index in &self.inbound_links[vertex] {
                let (from, _, properties) = self.graph.links[link_index];
                let cost = PathCost {
                    hop_count: remaining.hop_count + 1,
                    min_bandwidth: remaining.min_bandwidth.min(properties.bandwidth),
                    tie_breaker: hash_tie_breaker(link_index, destination),
                };
                if costs[from].is_none() {
                    queue.push_back(from);
                }
                if costs[from].is_none_or(|best| cost.is_better_than(best)) {
                    (costs[from], next_hops[from]) = (Some(cost), vertex as u32);
                }
            }
        }
        next_hops
    }
}

impl PathCost {
    fn is_better_than(self, other: Self) -> bool {
        self.hop_count == other.hop_count
            && (self.min_bandwidth, self.tie_breaker) > (other.min_bandwidth, other.tie_breaker)
    }
}

fn hash_tie_breaker(link: usize, destination: Vertex) -> u64 {
    use std::hash::BuildHasher;
    rustc_hash::FxBuildHasher.hash_one([link, destination].map(usize::to_le_bytes))
}
