//! Maps a forest's trees of hosts onto the ranks of a communicator.
//!
//! A rank's data uses the trees rooted at its host. On each host, one relay rank forwards it to the
//! relays of the child hosts and to the other local ranks.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{Forest, SpanningTree, TreePhase, TreeStyle};
use crate::collectives::collective::Collective;
use crate::collectives::topology::HostIndex;

/// A [`Forest`] mapped onto a communicator.
#[derive(Clone, Debug)]
pub struct MappedForest(Arc<RankMapping>);

#[derive(Debug)]
struct RankMapping {
    forest: Arc<Forest>,
    host_of_rank: Vec<u32>,
    ranks_on_host: Vec<Vec<usize>>,
    /// For each phase and style, a lazily built [`TreeIndex`] per tree.
    tree_indices: [[OnceLock<Vec<TreeIndex>>; 2]; 4],
}

/// One rank's parent and children in one tree.
#[derive(Clone, Debug)]
pub struct ForestNeighbors {
    /// The tree carries the fraction `copy_range / total_copies` of the origin's data.
    pub copy_range: Range<u64>,
    pub total_copies: u64,
    /// None at the origin.
    pub parent: Option<TreeEdge>,
    pub children: Vec<TreeEdge>,
}

/// A tree edge as seen from one endpoint. Both endpoints agree on all fields except `peer`.
#[derive(Clone, Copy, Debug)]
pub struct TreeEdge {
    pub peer: usize,
    /// The number of inter-host edges between the origin and this edge.
    pub depth: u32,
    /// The number of preceding siblings, summed over this edge and its ancestors.
    pub sibling_offset: u32,
}

impl MappedForest {
    pub(super) fn new(forest: &Arc<Forest>, rank_hosts: &[impl AsRef<str>]) -> Option<Self> {
        let index = HostIndex::new(forest.hosts());
        let hosts = rank_hosts
            .iter()
            .map(|name| Some(index.find(name.as_ref())? as u32));
        let host_of_rank = hosts.collect::<Option<Vec<_>>>()?;
        let mut ranks_on_host = vec![Vec::new(); forest.hosts().len()];
        for (rank, &host) in host_of_rank.iter().enumerate() {
            ranks_on_host[host as usize].push(rank);
        }
        let has_every_host = ranks_on_host.iter().all(|ranks| !ranks.is_empty());
        has_every_host.then(|| {
            Self(Arc::new(RankMapping {
                forest: Arc::clone(forest),
                host_of_rank,
                ranks_on_host,
                tree_indices: Default::default(),
            }))
        })
    }

    /// `root` is a rank, and matters only for rooted collectives.
    pub fn has_trees_for(&self, style: TreeStyle, collective: Collective, root: usize) -> bool {
        let has_trees = |&phase: &TreePhase| !self.find_tree_range(phase, style, root).is_empty();
        Forest::supports(collective) && TreePhase::for_collective(collective).iter().all(has_trees)
    }

    /// The planned paths between hosts, as node names, with weights that divide a pair's traffic
    /// among its paths. Empty for a deserialized forest.
    pub fn list_routes(
        &self,
        style: TreeStyle,
        collective: Collective,
        root: usize,
    ) -> Vec<(Vec<&str>, f64)> {
        let phases = TreePhase::for_collective(collective).iter();
        let routes = phases.flat_map(|&phase| {
            self.0
                .forest
                .list_routes(phase, style, self.0.host_of_rank[root])
        });
        routes.collect()
    }

    /// The neighbors of `rank` in each tree that carries the data of `origin`.
    pub fn list_neighbors(
        &self,
        phase: TreePhase,
        style: TreeStyle,
        origin: usize,
        rank: usize,
    ) -> Vec<ForestNeighbors> {
        let trees = self.0.forest.get_trees(phase, style);
        let tree_indices = self.0.tree_indices[phase as usize][style as usize]
            .get_or_init(|| trees.iter().map(TreeIndex::new).collect());
        let tree_range = self.find_tree_range(phase, style, origin);
        let total_copies = trees[tree_range.clone()]
            .iter()
            .map(|tree| tree.copies as u64)
            .sum();
        let mut end = 0;
        let neighbors = tree_range.map(|index| {
            let (tree, start) = (&trees[index], end);
            end += tree.copies as u64;
            let (parent, children) =
                self.list_incident_edges(tree, &tree_indices[index], origin, rank);
            ForestNeighbors {
                copy_range: start..end,
                total_copies,
                parent,
                children,
            }
        });
        neighbors.collect()
    }

    fn find_tree_range(&self, phase: TreePhase, style: TreeStyle, origin: usize) -> Range<usize> {
        let (trees, host) = (
            self.0.forest.get_trees(phase, style),
            self.0.host_of_rank[origin],
        );
        trees.partition_point(|tree| tree.root < host)
            ..trees.partition_point(|tree| tree.root <= host)
    }

    fn list_incident_edges(
        &self,
        tree: &SpanningTree,
        tree_index: &TreeIndex,
        origin: usize,
        rank: usize,
    ) -> (Option<TreeEdge>, Vec<TreeEdge>) {
        let ranks_on = |host: u32| &self.0.ranks_on_host[host as usize];
        let local_index = ranks_on(tree.root).partition_point(|&other| other < origin);
        let relay = |host: u32| ranks_on(host)[local_index % ranks_on(host).len()];
        let host = self.0.host_of_rank[rank];
        let HostPosition {
            depth,
            sibling_offset,
            ref children,
        } = tree_index.positions[host as usize];
        let child_hosts = &tree_index.order[children.start as usize..children.end as usize];
        let local_ranks = ranks_on(host).iter().filter(|&&other| other != relay(host));
        let peers = child_hosts
            .iter()
            .map(|&child| relay(child))
            .chain(local_ranks.copied());
        let mut edges = (peers.zip(sibling_offset..)).map(|(peer, sibling_offset)| TreeEdge {
            peer,
            depth,
            sibling_offset,
        });
        if rank != relay(host) {
            let parent_edge = edges.find(|edge| edge.peer == rank);
            let peer = relay(host);
            return (
                parent_edge.map(|edge| TreeEdge { peer, ..edge }),
                Vec::new(),
            );
        }
        let parent = (host != tree.root).then(|| TreeEdge {
            peer: relay(tree.parents[host as usize]),
            depth: depth - 1,
            sibling_offset,
        });
        (parent, edges.collect())
    }
}

/// Top-down adjacency for a tree that is stored as a parent array.
#[derive(Debug)]
struct TreeIndex {
    /// The hosts in breadth-first order.
    order: Vec<u32>,
    positions: Vec<HostPosition>,
}

#[derive(Clone, Debug, Default)]
struct HostPosition {
    depth: u32,
    sibling_offset: u32,
    /// A range of `order`.
    children: Range<u32>,
}

impl TreeIndex {
    fn new(tree: &SpanningTree) -> Self {
        let order = tree.list_breadth_first();
        let mut positions = vec![HostPosition::default(); order.len()];
        for (order_index, &host) in (0..).zip(&order).skip(1) {
            let parent = &mut positions[tree.parents[host as usize] as usize];
            if parent.children.is_empty() {
                parent.children.start = order_index;
            }
            parent.children.end = order_index + 1;
            positions[host as usize] = HostPosition {
                depth: parent.depth + 1,
                sibling_offset: parent.sibling_offset + order_index - parent.children.start,
                children: 0..0,
            };
        }
        Self { order, positions }
    }
}
