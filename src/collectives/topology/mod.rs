//! Network topologies: directed graphs of hosts and forwarding-only switches.

mod json;
mod names;
mod slurm;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use names::HostIndex;
use rustc_hash::{FxHashMap, FxHashSet};
pub use slurm::NoLinkSpeed;

use crate::util::{files, suggest};

/// Counts both hosts and switches.
pub const MAX_NODES: usize = 1 << 16;
pub const MAX_LINKS: usize = 1 << 20;
/// The unit, in bytes per second, of a bandwidth written as a bare number.
pub const GIGABYTE: u128 = 1_000_000_000;
/// Prevents overflow in sums of bandwidths.
const MAX_BANDWIDTH: u128 = GIGABYTE * GIGABYTE * GIGABYTE;

/// One direction of a cable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopologyLink {
    pub from: usize,
    pub to: usize,
    /// Bytes per second.
    pub bandwidth: u128,
    /// Seconds.
    pub latency: Option<f64>,
}

/// Nodes are indexed with hosts first, then switches. There are no parallel links.
#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    names: Vec<String>,
    host_count: usize,
    links: Vec<TopologyLink>,
}

impl Topology {
    /// Merges parallel links, summing their bandwidths and taking the maximum latency.
    pub fn new(
        compute: Vec<String>,
        switches: Vec<String>,
        links: Vec<TopologyLink>,
    ) -> Result<Self> {
        let host_count = compute.len();
        let names = [compute, switches].concat();
        ensure!(host_count > 0, "there are no compute nodes");
        check_size(names.len(), links.len())?;
        let mut seen = FxHashSet::default();
        for name in &names {
            ensure!(!name.is_empty(), "a node has an empty name");
            ensure!(seen.insert(name), "the name `{name}` is given twice");
        }
        for link in &links {
            let [from, to] = [&names[link.from], &names[link.to]];
            ensure!(link.from != link.to, "a link connects `{from}` to itself");
            ensure!(
                (1..=MAX_BANDWIDTH).contains(&link.bandwidth),
                "the link from `{from}` to `{to}` needs a bandwidth from 1 B/s to 1e18 GB/s"
            );
        }
        Ok(Self {
            names,
            host_count,
            links: merge_parallel_links(links),
        })
    }

    /// Reads a JSON topology or Slurm's `topology.conf`. `default_bandwidth`, in bytes per second,
    /// applies to links without a `LinkSpeed`.
    pub fn read(path: &Path, default_bandwidth: Option<f64>) -> Result<Self> {
        let text = files::read_text(path)?;
        let is_json = text.trim_start().starts_with(['{', '['])
            || (path.extension()).is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let topology = if is_json {
            json::parse(&text)
        } else {
            slurm::parse(&text, default_bandwidth.map(|rate| rate.round() as u128))
        };
        topology.with_context(|| format!("in the topology {}", path.display()))
    }

    /// The names of all nodes, by index.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The names of the compute nodes.
    pub fn hosts(&self) -> &[String] {
        &self.names[..self.host_count]
    }

    pub fn links(&self) -> &[TopologyLink] {
        &self.links
    }

    /// The minimum hop count from `sources` to each node or, if `is_reversed`, from each node to
    /// `sources`.
    pub fn compute_distances(&self, sources: Range<usize>, is_reversed: bool) -> Vec<Option<u32>> {
        let mut successors = vec![Vec::new(); self.names.len()];
        for &TopologyLink { from, to, .. } in &self.links {
            let (from, to) = if is_reversed { (to, from) } else { (from, to) };
            successors[from].push(to);
        }
        let mut distances = vec![None; self.names.len()];
        distances[sources.clone()].fill(Some(0));
        let mut queue: VecDeque<usize> = sources.collect();
        while let Some(node) = queue.pop_front() {
            for &successor in &successors[node] {
                if distances[successor].is_none() {
                    distances[successor] = distances[node].map(|distance| distance + 1);
                    queue.push_back(successor);
                }
            }
        }
        distances
    }

    /// Each node's hop count from the nearest host, or `u32::MAX` if it is unreachable.
    pub fn compute_tiers(&self) -> Vec<u32> {
        let distances = self
            .compute_distances(0..self.host_count, false)
            .into_iter();
        distances
            .map(|distance| distance.unwrap_or(u32::MAX))
            .collect()
    }

    /// Returns the subnetwork of a job on `hosts`, which are indexed first, in the given order and
    /// without duplicates. Other hosts become switches, and dead ends are removed.
    pub fn restrict_to_hosts(&self, hosts: &[impl AsRef<str>]) -> Result<Self> {
        let index = HostIndex::new(self.hosts());
        let mut is_selected = vec![false; self.names.len()];
        let mut selected = Vec::new();
        for name in hosts.iter().map(AsRef::as_ref) {
            let host = (index.find(name)).ok_or_else(|| {
                suggest::make_unknown_name_error("host in the topology", name, self.hosts())
            })?;
            if !std::mem::replace(&mut is_selected[host], true) {
                selected.push(host);
            }
        }
        let is_dead_end = self.find_dead_ends(&is_selected);
        let switches: Vec<usize> = (0..self.names.len())
            .filter(|&node| !is_selected[node] && !is_dead_end[node])
            .collect();
        let new_indices: FxHashMap<usize, usize> =
            selected.iter().chain(&switches).copied().zip(0..).collect();
        let links = self.links.iter().filter_map(|link| {
            let (from, to) = (*new_indices.get(&link.from)?, *new_indices.get(&link.to)?);
            Some(TopologyLink { from, to, ..*link })
        });
        let get_names =
            |nodes: &[usize]| nodes.iter().map(|&node| self.names[node].clone()).collect();
        Self::new(get_names(&selected), get_names(&switches), links.collect())
    }

    /// Marks nodes that are on no route between kept nodes, by repeatedly pruning leaves.
    fn find_dead_ends(&self, is_kept: &[bool]) -> Vec<bool> {
        let mut neighbors = vec![FxHashSet::default(); self.names.len()];
        for link in &self.links {
            neighbors[link.from].insert(link.to);
            neighbors[link.to].insert(link.from);
        }
        let mut is_dead_end = vec![false; self.names.len()];
        let mut candidates: Vec<usize> = (0..self.names.len()).collect();
        while let Some(node) = candidates.pop() {
            if !is_kept[node] && neighbors[node].len() <= 1 {
                is_dead_end[node] = true;
                for neighbor in std::mem::take(&mut neighbors[node]) {
                    neighbors[neighbor].remove(&node);
                    candidates.push(neighbor);
                }
            }
        }
        is_dead_end
    }
}

fn check_size(node_count: usize, link_count: usize) -> Result<()> {
    ensure!(
        node_count <= MAX_NODES,
        "{node_count} hosts and switches exceed the limit of {MAX_NODES}"
    );
    ensure!(
        link_count <= MAX_LINKS,
        "{link_count} links exceed the limit of {MAX_LINKS}"
    );
    Ok(())
}

fn merge_parallel_links(links: Vec<TopologyLink>) -> Vec<TopologyLink> {
    let mut indices = FxHashMap::default();
    let mut merged: Vec<TopologyLink> = Vec::with_capacity(links.len());
    for link in links {
        match indices.entry((link.from, link.to)) {
            Entry::Vacant(entry) => {
                entry.insert(merged.len());
                merged.push(link);
            }
            Entry::Occupied(entry) => {
                let first = &mut merged[*entry.get()];
                first.bandwidth += link.bandwidth;
                if link.latency > first.latency {
                    first.latency = link.latency;
                }
            }
        }
    }
    merged
}

/// Parses `12.5GB/s`, or a bare number of GB/s, to an integer number of bytes per second.
pub fn parse_bandwidth(text: &str) -> Result<u128> {
    let text = text.trim();
    let rate = match (text.parse::<u128>(), text.parse::<f64>()) {
        (Ok(integer), _) => integer.saturating_mul(GIGABYTE),
        // Shifting the decimal point in the text keeps 0.1 exact.
        (_, Ok(number)) => format!("{number}e9").parse::<f64>().unwrap_or(0.0).round() as u128,
        _ if text.starts_with('-') => 0,
        _ => crate::util::units::parse_bandwidth(text)?.round() as u128,
    };
    ensure!(
        rate > 0,
        "the bandwidth `{text}` must be positive, and at least 1 B/s"
    );
    Ok(rate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_bandwidth_is_exact() {
        assert_eq!(parse_bandwidth("0.1").unwrap(), 100_000_000);
        assert_eq!(parse_bandwidth("100 Gbit/s").unwrap(), 12_500_000_000);
        assert_eq!(
            parse_bandwidth("100000000003").unwrap(),
            100_000_000_003 * GIGABYTE
        );
        for invalid in ["0", "-1", "-1GB/s", "0GB/s", "NaN", "fast"] {
            assert!(parse_bandwidth(invalid).is_err(), "{invalid}");
        }
    }

    #[test]
    fn restrict_to_hosts_keeps_only_connecting_switches() {
        let text = "SwitchName=a Nodes=n[0-1]\nSwitchName=b Nodes=n[2-3]\n\
                    SwitchName=c Nodes=n[4-5]\nSwitchName=top Switches=a,b,c";
        let topology = slurm::parse(text, Some(1)).unwrap();
        let job = topology
            .restrict_to_hosts(&["N3.site", "n0", "n3"])
            .unwrap();
        assert_eq!(job.hosts(), ["n3", "n0"]);
        assert_eq!(job.names()[2..], ["a", "b", "top"]);
        assert_eq!(job.links().len(), 8);
    }
}
