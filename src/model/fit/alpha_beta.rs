//! The alpha-beta (Hockney) cost model of the classic collective algorithms (Thakur, Rabenseifner
//! and Gropp, 2005), with typical machine parameters. It is the Gaussian process's prior mean.

use crate::collectives::layout::LayoutSize;

/// Alpha: the latency of one step within a node, and between nodes.
const STEP_LATENCY_US: [f64; 2] = [0.5, 1.5];
/// 1 / beta: the bandwidth of one rank.
const BYTES_PER_US: f64 = 5000.0;

/// An algorithm's communication pattern. Below, p is the rank count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AlgorithmClass {
    /// O(p) steps, with the minimum data volume.
    Ring,
    /// O(log p) steps, each on half the data of the previous one.
    Halving,
    /// O(log p) steps, each on all the data.
    Doubling,
    /// One rank communicates directly with all others.
    Linear,
    Chain,
    Tree,
}

/// Substrings of algorithm names that identify a class. The first match applies.
const CLASS_KEYWORDS: [(&str, AlgorithmClass); 18] = [
    ("ring", AlgorithmClass::Ring),
    ("pairwise", AlgorithmClass::Ring),
    ("neighbo", AlgorithmClass::Ring),
    ("rabenseifner", AlgorithmClass::Halving),
    ("halving", AlgorithmClass::Halving),
    ("scatter", AlgorithmClass::Halving),
    ("butterfly", AlgorithmClass::Halving),
    ("doubling", AlgorithmClass::Doubling),
    ("bruck", AlgorithmClass::Doubling),
    ("dissemination", AlgorithmClass::Doubling),
    ("linear", AlgorithmClass::Linear),
    ("chain", AlgorithmClass::Chain),
    ("pipeline", AlgorithmClass::Chain),
    ("binomial", AlgorithmClass::Tree),
    ("binary", AlgorithmClass::Tree),
    ("knomial", AlgorithmClass::Tree),
    ("tree", AlgorithmClass::Tree),
    ("overlapping", AlgorithmClass::Tree),
];

impl AlgorithmClass {
    pub const ALL: [Self; 6] = [
        Self::Ring,
        Self::Halving,
        Self::Doubling,
        Self::Linear,
        Self::Chain,
        Self::Tree,
    ];

    /// Infers the class from a family name; `None` if no keyword matches.
    pub fn from_family(family: &str) -> Option<Self> {
        let family = family.to_lowercase();
        CLASS_KEYWORDS
            .iter()
            .find(|(keyword, _)| family.contains(keyword))
            .map(|&(_, class)| class)
    }
}

/// The properties of a collective that determine its cost.
#[derive(Clone, Copy)]
pub struct CollectiveTraits {
    /// `bytes` is the size of the entire vector, not of one rank's block.
    is_vector: bool,
    /// The input and the output are both entire vectors.
    preserves_size: bool,
    is_rooted: bool,
    is_personalized: bool,
}

impl CollectiveTraits {
    /// Matches substrings of the name, so that variants such as `iallreduce` and `gatherv` also
    /// work.
    pub fn from_name(collective: &str) -> Self {
        let has = |keyword| collective.contains(keyword);
        let is_reduce_scatter = has("reduce") && has("scatter");
        let preserves_size = (has("reduce") || has("bcast") || has("scan")) && !is_reduce_scatter;
        let has_root = ["reduce", "bcast", "gather", "scatter"]
            .into_iter()
            .any(has);
        Self {
            is_vector: preserves_size || (is_reduce_scatter && !has("block")),
            preserves_size,
            is_rooted: has_root && !has("all") && !is_reduce_scatter,
            is_personalized: has("alltoall"),
        }
    }

    /// Returns the size per rank if `bytes` is a vector, or the total size if it is one rank's
    /// block.
    pub fn compute_dual_bytes(self, layout: LayoutSize, bytes: u64) -> f64 {
        bytes as f64 * f64::from(layout.rank_count).powi(if self.is_vector { -1 } else { 1 })
    }

    /// Returns the minimum time of the ring, halving and doubling classes.
    pub fn estimate_best_time_us(self, layout: LayoutSize, bytes: u64) -> f64 {
        let times = [
            AlgorithmClass::Ring,
            AlgorithmClass::Halving,
            AlgorithmClass::Doubling,
        ]
        .map(|class| self.estimate_time_us(class, layout, bytes));
        times.into_iter().fold(f64::INFINITY, f64::min)
    }

    pub fn estimate_time_us(self, class: AlgorithmClass, layout: LayoutSize, bytes: u64) -> f64 {
        let (steps, volume) = self.compute_cost_terms(class, f64::from(layout.rank_count.max(2)));
        let total_bytes = (bytes as f64).max(self.compute_dual_bytes(layout, bytes));
        let is_multi_node = layout.node_count > 1;
        // A node's ranks share its network link, but part of their traffic is intra-node.
        let contention = if is_multi_node {
            (f64::from(layout.rank_count) / f64::from(layout.node_count)).sqrt()
        } else {
            1.0
        };
        STEP_LATENCY_US[usize::from(is_multi_node)] * (1.0 + steps)
            + volume * total_bytes * contention / BYTES_PER_US
    }

    /// Returns the number of sequential steps, and the busiest rank's data volume as a multiple of
    /// the total size.
    fn compute_cost_terms(self, class: AlgorithmClass, rank_count: f64) -> (f64, f64) {
        let levels = rank_count.log2();
        let phases = if self.preserves_size { 2.0 } else { 1.0 };
        let min_volume = phases * (rank_count - 1.0) / rank_count;
        let log_step_volume = if self.is_personalized {
            levels / 2.0
        } else {
            min_volume
        };
        let directions = if self.is_rooted || self.is_personalized {
            1.0
        } else {
            2.0
        };
        let moves_blocks_once = !self.preserves_size && directions == 1.0;
        // Messages to different ranks overlap, so each costs a fraction of a step.
        let overlapped_steps = directions * rank_count / 4.0;
        match class {
            AlgorithmClass::Ring => (phases * (rank_count - 1.0), min_volume),
            AlgorithmClass::Doubling if self.preserves_size => (levels, levels),
            AlgorithmClass::Halving | AlgorithmClass::Doubling => {
                (phases * levels, log_step_volume)
            }
            AlgorithmClass::Tree if moves_blocks_once => (levels, log_step_volume),
            AlgorithmClass::Tree => (directions * levels, directions * levels),
            AlgorithmClass::Linear if moves_blocks_once => (overlapped_steps, min_volume),
            AlgorithmClass::Linear if self.is_vector => {
                (overlapped_steps, directions * (rank_count - 1.0))
            }
            AlgorithmClass::Linear => (overlapped_steps, levels),
            // The geometric mean of the unsegmented and perfectly pipelined volumes.
            AlgorithmClass::Chain => (rank_count - 1.0, (rank_count - 1.0).sqrt()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_time_favors_doubling_for_small_and_ring_for_large_messages() {
        let time = |name, bytes| {
            CollectiveTraits::from_name("allreduce").estimate_time_us(
                AlgorithmClass::from_family(name).unwrap(),
                LayoutSize::uniform(64, 1),
                bytes,
            )
        };
        assert!(time("mpich/recursive_doubling", 8) * 10.0 < time("Ring", 8));
        assert!(time("Ring", 1 << 28) * 2.0 < time("mpich/recursive_doubling", 1 << 28));
        assert_eq!(AlgorithmClass::from_family("vendor7"), None);
    }
}
