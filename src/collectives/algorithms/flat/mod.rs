//! Flat (single-level) algorithms, which require no planning context, grouped by collective.
//!
//! Costs use the Hockney model for P ranks and m bytes, with latency α and time per byte β.

mod allgather;
mod allreduce;
mod alltoall;
mod barrier;
mod bcast;
mod gather_scatter;
mod reduce;
mod reduce_scatter;

use std::sync::Arc;

use super::parameter::{CHAINS, HIGH_RADIX, RADIX};
use super::primitives::group_call::{GroupBuilder, GroupCall};
use super::primitives::tree::ContiguousTree;
use super::primitives::tree_shapes::TreeShape;
use super::{AlgorithmFamily, AlgorithmParameter, hierarchy};
use crate::collectives::collective::Collective;
use crate::collectives::schedule::{InFlightLimits, Schedule};

/// An algorithm that runs on any rank group, and therefore also has a hierarchical variant.
struct FlatAlgorithm {
    name: &'static str,
    summary: &'static str,
    parameters: Vec<&'static AlgorithmParameter>,
    preserves_rank_order: bool,
    max_sweep_ranks: usize,
    build: Arc<GroupBuilder>,
}

fn make_algorithm(
    name: &'static str,
    summary: &'static str,
    build: impl Fn(&mut Schedule, &GroupCall) + Send + Sync + 'static,
) -> FlatAlgorithm {
    FlatAlgorithm {
        name,
        summary,
        parameters: Vec::new(),
        preserves_rank_order: false,
        max_sweep_ranks: usize::MAX,
        build: Arc::new(build),
    }
}

impl FlatAlgorithm {
    fn with_parameters(mut self, parameters: &[&'static AlgorithmParameter]) -> Self {
        self.parameters.extend(parameters);
        self
    }

    fn with_rank_order(mut self) -> Self {
        self.preserves_rank_order = true;
        self
    }

    /// Limits default sweeps to 64 ranks, for algorithms in which one rank handles P full messages.
    fn with_sweep_limit(mut self) -> Self {
        self.max_sweep_ranks = 64;
        self
    }

    fn to_family(&self, collective: Collective) -> AlgorithmFamily {
        let build = self.build.clone();
        let family = AlgorithmFamily::new(
            collective,
            self.name,
            self.summary,
            move |algorithm, call, _| {
                let mut schedule = Schedule::default();
                build(&mut schedule, &GroupCall::new(algorithm, call));
                schedule
            },
        );
        let mut family = family.with_parameters(&self.parameters);
        family.max_sweep_ranks = self.max_sweep_ranks;
        if self.preserves_rank_order {
            family.with_rank_order()
        } else {
            family
        }
    }
}

pub(super) fn make_families() -> Vec<AlgorithmFamily> {
    let (mut families, mut hierarchical) = (Vec::new(), Vec::new());
    for &collective in Collective::ALL {
        for flat in list_algorithms(collective) {
            let family = flat.to_family(collective);
            hierarchical.push(hierarchy::make_family(flat.name, &family, flat.build));
            families.push(family);
        }
    }
    families.extend(hierarchical);
    families
}

fn list_algorithms(collective: Collective) -> Vec<FlatAlgorithm> {
    use Collective::*;
    match collective {
        Allreduce => allreduce::list_algorithms(),
        Reduce => reduce::list_algorithms(),
        Bcast => bcast::list_algorithms(),
        Allgather => allgather::list_algorithms(),
        ReduceScatter | ReduceScatterBlock => reduce_scatter::list_algorithms(),
        Alltoall => alltoall::list_algorithms(),
        Gather => gather_scatter::list_gather_algorithms(),
        Scatter => gather_scatter::list_scatter_algorithms(),
        Barrier => barrier::list_algorithms(),
    }
}

type TreeBuilder = fn(&mut Schedule, &GroupCall, &ContiguousTree);

fn make_tree_algorithm(
    name: &'static str,
    summary: &'static str,
    get_shape: fn(&GroupCall) -> TreeShape,
    build: TreeBuilder,
) -> FlatAlgorithm {
    make_algorithm(name, summary, move |schedule, call| {
        build(
            schedule,
            call,
            &get_shape(call).make_tree(&call.group, call.root),
        )
    })
}

/// Returns the binomial-type trees, which minimize the number of sequential messages.
fn list_binomial_trees(build: TreeBuilder) -> [FlatAlgorithm; 3] {
    let knomial = |call: &GroupCall| TreeShape::Knomial(call.get_value(&RADIX));
    [
        make_tree_algorithm("binomial", "binomial tree", knomial, build).with_rank_order(),
        make_tree_algorithm("knomial", "k-nomial tree", knomial, build)
            .with_parameters(&[&HIGH_RADIX])
            .with_rank_order(),
        make_tree_algorithm(
            "bine",
            "binomial tree with Swing's shorter peer distances",
            |_| TreeShape::Bine,
            build,
        ),
    ]
}

/// Returns the trees with a bounded number of children, which suit pipelining.
fn list_low_degree_trees(build: TreeBuilder) -> [FlatAlgorithm; 3] {
    let kary = |call: &GroupCall| TreeShape::Kary(call.get_value(&RADIX));
    let chains = |call: &GroupCall| TreeShape::Chains(call.get_value(&CHAINS));
    [
        make_tree_algorithm("binary", "binary tree", kary, build).with_rank_order(),
        make_tree_algorithm("kary", "k-ary tree", kary, build)
            .with_parameters(&[&HIGH_RADIX])
            .with_rank_order(),
        make_tree_algorithm(
            "chain",
            "chains attached to the root; a single chain is a pipeline",
            chains,
            build,
        )
        .with_parameters(&[&CHAINS]),
    ]
}

/// Returns all trees, each with the `segment` parameter.
fn list_segmented_trees(build: TreeBuilder) -> impl Iterator<Item = FlatAlgorithm> {
    let trees = list_binomial_trees(build)
        .into_iter()
        .chain(list_low_degree_trees(build));
    trees.map(|tree| tree.with_parameters(&[&super::parameter::SEGMENT]))
}

/// Limits the schedule to `max_sends` messages in flight in each direction. Long, regular schedules
/// do not benefit from a larger window.
fn limit_in_flight(schedule: &mut Schedule, max_sends: usize) {
    schedule.set_limits(InFlightLimits {
        window: 2 * max_sends + 1,
        max_sends,
    });
}
