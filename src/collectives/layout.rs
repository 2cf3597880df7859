//! The mapping of a communicator's ranks to nodes.

use std::fmt;
use std::hash::Hash;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// The dimensions of a layout, used as a key in results and tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LayoutSize {
    #[serde(rename = "nodes")]
    pub node_count: u32,
    /// The maximum over all nodes.
    pub ranks_per_node: u32,
    /// Less than `node_count * ranks_per_node` if the nodes are unevenly filled.
    #[serde(rename = "ranks")]
    pub rank_count: u32,
}

impl LayoutSize {
    pub fn uniform(node_count: u32, ranks_per_node: u32) -> Self {
        Self {
            node_count,
            ranks_per_node,
            rank_count: node_count.saturating_mul(ranks_per_node),
        }
    }

    /// Reduces the total to `rank_count`. Fails if that count does not fit the nodes.
    pub fn with_rank_count(self, rank_count: u32) -> Result<Self> {
        ensure!(
            (self.node_count..=self.rank_count).contains(&rank_count),
            "{rank_count} ranks do not fit {} nodes with up to {} ranks each",
            self.node_count,
            self.ranks_per_node
        );
        Ok(Self { rank_count, ..self })
    }
}

impl fmt::Display for LayoutSize {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{}", self.node_count, self.ranks_per_node)?;
        if *self != Self::uniform(self.node_count, self.ranks_per_node) {
            write!(f, " ({} ranks)", self.rank_count)?;
        }
        Ok(())
    }
}

/// The node of every rank. Nodes are numbered in the order of their lowest ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    node_of_rank: Vec<usize>,
    ranks_of_node: Vec<Vec<usize>>,
    size: LayoutSize,
}

impl Layout {
    /// Builds a layout from one node identifier per rank, such as a host name, in rank order.
    pub fn from_hosts<T: Hash + Eq>(hosts: impl IntoIterator<Item = T>) -> Self {
        let mut node_indices = FxHashMap::default();
        let mut node_of_rank = Vec::new();
        let mut ranks_of_node: Vec<Vec<usize>> = Vec::new();
        for (rank, host) in hosts.into_iter().enumerate() {
            let node = *node_indices.entry(host).or_insert_with(|| {
                ranks_of_node.push(Vec::new());
                ranks_of_node.len() - 1
            });
            node_of_rank.push(node);
            ranks_of_node[node].push(rank);
        }
        let size = LayoutSize {
            node_count: ranks_of_node.len() as u32,
            ranks_per_node: ranks_of_node.iter().map(Vec::len).max().unwrap_or(0) as u32,
            rank_count: node_of_rank.len() as u32,
        };
        Self {
            node_of_rank,
            ranks_of_node,
            size,
        }
    }

    /// Maps consecutive ranks to the same node, filling lower nodes first but leaving none empty.
    pub fn from_block_mapping(size: LayoutSize) -> Self {
        let node_of = |rank: u32| {
            let min_node = (rank + size.node_count).saturating_sub(size.rank_count);
            (rank / size.ranks_per_node).max(min_node)
        };
        Self::from_hosts((0..size.rank_count).map(node_of))
    }

    pub fn size(&self) -> LayoutSize {
        self.size
    }

    pub fn rank_count(&self) -> usize {
        self.node_of_rank.len()
    }

    pub fn node_count(&self) -> usize {
        self.ranks_of_node.len()
    }

    pub fn node_of(&self, rank: usize) -> usize {
        self.node_of_rank[rank]
    }

    /// Returns the ranks on `node` in ascending order.
    pub fn ranks_on(&self, node: usize) -> &[usize] {
        &self.ranks_of_node[node]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_hosts_groups_interleaved_ranks_by_host() {
        let layout = Layout::from_hosts(["b", "a", "b", "c", "a", "b"]);
        assert_eq!(layout.ranks_on(0), [0, 2, 5]);
        assert_eq!(layout.node_of(3), 2);
        assert_eq!(layout.size().to_string(), "3x3 (6 ranks)");
    }

    #[test]
    fn from_block_mapping_preserves_layout_size() {
        for rank_count in 6..=12 {
            let size = LayoutSize {
                node_count: 3,
                ranks_per_node: 4,
                rank_count,
            };
            assert_eq!(Layout::from_block_mapping(size).size(), size);
        }
    }
}
