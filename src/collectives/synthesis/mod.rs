//! Synthesizes bandwidth-optimal spanning trees for any topology, after Zhao and Krishnamurthy
//! (arXiv 2305.18461).
//!
//! By Edmonds' branching theorem, the trees fit if and only if every node set that contains a host
//! has enough incoming capacity for all trees rooted outside it. [`ThroughputBound`] is the maximum
//! rate at which this holds. To reach it, `split` removes the switches by edge splitting, and
//! `tree_packing` packs trees into the resulting graph of hosts. The paper computes maximum flows
//! before every step; here both stages are greedy, with lazily generated cut constraints (`cuts`).

mod bound;
mod cuts;
mod depth_reduction;
mod flow;
mod forest;
mod graph;
mod packing;
mod rank_mapping;
mod repair;
mod scale;
mod split;
mod tree;
mod tree_packing;

pub use bound::{Bottleneck, ThroughputBound, fraction_to_f64};
pub use forest::Forest;
pub use packing::{HostRoute, MAX_HOSTS, MAX_TREES_PER_ROOT, TreePacking};
pub use rank_mapping::{ForestNeighbors, MappedForest, TreeEdge};
use serde::{Deserialize, Serialize};
use strum::Display;
pub use tree::SpanningTree;

use crate::collectives::collective::Collective;

pub type Fraction = num_rational::Ratio<i128>;

/// The preference among packings of equal throughput. It has no effect without switches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TreeStyle {
    /// Few peers per host, so that messages seldom share a link.
    Narrow,
    /// Many peers per host, so that the pipeline fills sooner.
    Shallow,
}

/// A pattern of data movement along trees. Every supported collective has one or two phases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, Serialize, Deserialize)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum TreePhase {
    ReduceScatter,
    Allgather,
    Reduce,
    Bcast,
}

impl TreePhase {
    /// The phases of a collective, in order; empty if it is unsupported.
    pub fn for_collective(collective: Collective) -> &'static [Self] {
        match collective {
            Collective::Allgather => &[Self::Allgather],
            Collective::ReduceScatter | Collective::ReduceScatterBlock => &[Self::ReduceScatter],
            Collective::Allreduce => &[Self::ReduceScatter, Self::Allgather],
            Collective::Bcast => &[Self::Bcast],
            Collective::Reduce => &[Self::Reduce],
            _ => &[],
        }
    }

    /// Whether data flows toward the roots. Such trees are packed with every link reversed.
    pub fn is_inward(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Reduce)
    }

    /// Whether one host is the root of all trees.
    pub fn has_one_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Bcast)
    }
}
