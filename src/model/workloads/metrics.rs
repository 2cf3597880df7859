//! Workload-specific result metrics, and slow node detection.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::util::statistics::compute_lower_median;

/// A node is slow if its time exceeds that of the median node by this factor.
const SLOW_NODE_RATIO: f64 = 1.15;

/// Rates are per node: the sum over all ranks divided by the node count.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkloadMetrics {
    pub gflops: Option<f64>,
    pub bound_gflops: Option<f64>,
    /// The limiting resource: `arithmetic`, a cache level or `memory`.
    #[serde(rename = "limit")]
    pub bottleneck: String,
    pub peak_gflops: Option<f64>,
    /// Bandwidth of the outermost memory level that the operands reach.
    pub gbytes_per_s: Option<f64>,
    pub evaluations_per_s: Option<f64>,
    pub best_fitness: Option<f64>,
    /// Maximum relative error against the reference.
    pub error: Option<f64>,
    /// Rank 0's BLAS library, or its OpenCL devices with their work fractions.
    #[serde(rename = "ran_on")]
    pub implementation: String,
    /// Host name and slowdown relative to the median node.
    pub slow_nodes: BTreeMap<String, f64>,
}

impl WorkloadMetrics {
    pub fn efficiency(&self) -> Option<f64> {
        Some(self.gflops? / self.bound_gflops?)
    }

    /// The rate by which data layouts or granularities are ranked.
    pub fn throughput(&self) -> Option<f64> {
        self.gflops.or(self.evaluations_per_s)
    }
}

/// `times` holds each node's host name and time.
pub fn find_slow_nodes(times: &[(&str, f64)]) -> BTreeMap<String, f64> {
    // Use the lower median, so that one of two nodes can be reported.
    let median = compute_lower_median(times.iter().map(|node| node.1)).unwrap_or_default();
    let slow = times
        .iter()
        .filter(|node| node.1 > SLOW_NODE_RATIO * median);
    slow.map(|&(name, time)| (name.to_owned(), time / median))
        .collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn find_slow_nodes_compares_with_the_lower_median() {
        let slow = |times| find_slow_nodes(times).into_iter().collect_vec();
        let times = [("a", 1.0), ("b", 2.0), ("c", 2.1), ("d", 3.0), ("e", 2.0)];
        assert_eq!(slow(&times), [("d".to_owned(), 1.5)]);
        assert_eq!(slow(&times[..2]), [("b".to_owned(), 2.0)]);
        assert_eq!(slow(&times[..1]), []);
    }
}
