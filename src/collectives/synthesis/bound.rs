//! Computes the cut-based upper bound on a collective's throughput on a topology.

use anyhow::Result;

use super::flow::find_violated_cuts;
use super::graph::PhaseGraph;
use super::{Fraction, TreePhase};
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::topology::{GIGABYTE, Topology};

/// The cut that limits a phase's throughput.
#[derive(Clone, Debug)]
pub struct Bottleneck {
    /// The phase's optimal algorithm bandwidth (vector size over time), in GB/s.
    pub algbw: Fraction,
    /// The nodes that the data must enter or, if the phase is inward, leave.
    pub nodes: Vec<u32>,
    /// The indices of the links that cross the cut.
    pub links: Vec<usize>,
    /// The number of roots outside `nodes`. All of their data crosses the cut.
    pub outside_root_count: usize,
}

impl Bottleneck {
    pub fn find(topology: &Topology, phase: TreePhase, root: usize) -> Result<Self> {
        let graph = PhaseGraph::new(topology, phase, root)?;
        let (rate, mut nodes) = find_tightest_cut(&graph);
        nodes.sort_unstable();
        Ok(Self {
            algbw: rate * graph.unit * graph.roots.len() as i128,
            links: graph.list_entering_edges(&nodes),
            outside_root_count: graph.count_roots_outside(&nodes),
            nodes,
        })
    }
}

/// Returns the maximum rate at which every root can send to all hosts, and the cut that limits it.
///
/// Uses the discrete Newton (Dinkelbach) method: tests the rate of the tightest cut found so far,
/// until no cut is violated.
pub(super) fn find_tightest_cut(graph: &PhaseGraph) -> (Fraction, Vec<u32>) {
    let single_hosts = (0..graph.host_count as u32).zip(graph.compute_degrees(&graph.edges));
    let mut tightest = single_hosts
        .filter_map(|(host, [inflow, _])| {
            let outside_root_count = graph.count_roots_outside(&[host]) as i128;
            (outside_root_count > 0)
                .then(|| (Fraction::new(inflow.into(), outside_root_count), vec![host]))
        })
        .min()
        .expect("a graph has at least two hosts");
    let hosts = graph.list_representative_hosts();
    loop {
        let rate = tightest.0;
        let edges = graph.scale_edges(Fraction::from(*rate.denom()));
        let violated_cuts = find_violated_cuts(
            &edges,
            graph.build_supply(*rate.numer() as i64),
            hosts.clone(),
        );
        let rates = violated_cuts.map(|cut| {
            let outside_root_count = graph.count_roots_outside(&cut.nodes) as i128;
            let excess = Fraction::new(cut.deficit.into(), outside_root_count * rate.denom());
            (rate - excess, cut.nodes)
        });
        match rates.min() {
            Some(tighter) => tightest = tighter,
            None => return tightest,
        }
    }
}

/// An upper bound on the throughput of any algorithm for a collective. It ignores latency.
#[derive(Clone, Copy, Debug)]
pub struct ThroughputBound {
    /// Algorithm bandwidth (vector size over time), in GB/s.
    pub algbw: Fraction,
    collective: Collective,
    host_count: usize,
}

impl ThroughputBound {
    /// Computes the bound with the first host as root. Returns `None` for a single host, or for a
    /// collective without [phases](TreePhase::for_collective).
    pub fn compute(topology: &Topology, collective: Collective) -> Result<Option<Self>> {
        let host_count = topology.hosts().len();
        let algbw = match TreePhase::for_collective(collective) {
            _ if host_count == 1 => return Ok(None),
            [] => return Ok(None),
            [phase] => Bottleneck::find(topology, *phase, 0)?.algbw,
            _ => compute_allreduce_bound(topology)?,
        };
        Ok(Some(Self {
            algbw,
            collective,
            host_count,
        }))
    }

    /// The minimum time of a call, with `bytes` as in the results. Returns `None` if the node count
    /// differs from the topology's, or if each rank owns a block and the ranks per node are uneven.
    pub fn compute_min_seconds(&self, bytes: u64, layout: LayoutSize) -> Option<f64> {
        use Collective::*;
        let is_even = layout == LayoutSize::uniform(layout.node_count, layout.ranks_per_node);
        let block_count = match self.collective {
            _ if layout.node_count as usize != self.host_count => return None,
            Allgather | ReduceScatter | ReduceScatterBlock if !is_even => return None,
            Allgather | ReduceScatterBlock => layout.rank_count,
            _ => 1,
        };
        let rate = fraction_to_f64(self.algbw) * GIGABYTE as f64;
        Some(bytes as f64 * f64::from(block_count) / rate)
    }
}

/// An all-reduce need not consist of a reduce-scatter and an all-gather, so the sum of their times
/// is not a bound. This uses two constraints that hold for any algorithm: the vector crosses every
/// cut between hosts in both directions, and N hosts send and receive it 2(N - 1) times in total.
fn compute_allreduce_bound(topology: &Topology) -> Result<Fraction> {
    let graph = PhaseGraph::new(topology, TreePhase::Allgather, 0)?;
    let degrees = &graph.compute_degrees(&graph.edges)[..graph.host_count];
    let sum_degrees =
        |direction: usize| degrees.iter().map(|degree| degree[direction]).sum::<i64>();
    let transfer_count = 2 * (graph.host_count as i128 - 1);
    let mut algbw =
        graph.unit * Fraction::new(sum_degrees(0).min(sum_degrees(1)).into(), transfer_count);
    for phase in [TreePhase::Bcast, TreePhase::Reduce] {
        algbw = algbw.min(Bottleneck::find(topology, phase, 0)?.algbw);
    }
    Ok(algbw)
}

pub fn fraction_to_f64(fraction: Fraction) -> f64 {
    *fraction.numer() as f64 / *fraction.denom() as f64
}
