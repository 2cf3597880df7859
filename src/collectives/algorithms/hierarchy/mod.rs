//! Derives the hierarchical (node-aware) variant of a flat algorithm: trees within each node, and
//! the flat algorithm among the node leaders. Any rank-to-node mapping is supported.

mod lanes;
mod leader_groups;

use std::sync::Arc;

use super::parameter::{GROUP, LEADERS, LOCAL};
use super::primitives::group::RankGroup;
use super::primitives::group_call::{GroupBuilder, GroupCall};
use super::primitives::tree::ContiguousTree;
use super::primitives::tree_shapes::TreeShape;
use super::{Algorithm, AlgorithmFamily};
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::schedule::{Call, InFlightLimits, MAX_WINDOW, Schedule};

/// `local=auto` selects `direct` up to this many ranks per leader, and `binomial` above.
const MAX_DIRECT_RANKS_PER_LEADER: usize = 4;

pub(super) fn make_family(
    name: &'static str,
    flat: &AlgorithmFamily,
    build_inter_node: Arc<GroupBuilder>,
) -> AlgorithmFamily {
    let build = move |algorithm: &Algorithm, call: &Call, _: &_| {
        build_schedule(algorithm, call, &*build_inter_node)
    };
    let summary = "the flat algorithm between node leaders, trees within nodes";
    let family = AlgorithmFamily::new(
        flat.collective,
        &format!("hierarchical-{name}"),
        summary,
        build,
    );
    let mut family = family
        .with_parameters(flat.specific_parameters())
        .with_parameters(&[&LEADERS, &LOCAL, &GROUP]);
    family.inter_node_family = Some(name);
    family.max_sweep_ranks = flat.max_sweep_ranks;
    family
}

fn build_schedule(algorithm: &Algorithm, call: &Call, build_inter_node: &GroupBuilder) -> Schedule {
    use Collective::*;
    let hierarchy = NodeHierarchy::new(algorithm, call, build_inter_node);
    let mut schedule = Schedule::default();
    let build_phases = match call.collective {
        Allreduce => lanes::allreduce,
        Reduce => lanes::reduce,
        Bcast => lanes::bcast,
        Allgather => leader_groups::allgather,
        ReduceScatter | ReduceScatterBlock => leader_groups::reduce_scatter,
        Alltoall => leader_groups::alltoall,
        Gather => leader_groups::gather,
        Scatter => leader_groups::scatter,
        Barrier => leader_groups::barrier,
    };
    build_phases(&mut schedule, &hierarchy);
    // The flat algorithm's limits may be too low for concurrent transfers to all local ranks.
    let local_step_count = 2 * hierarchy.list_node_ranks(hierarchy.local_node).count();
    schedule.set_limits(InFlightLimits {
        window: schedule
            .limits()
            .window
            .max(local_step_count.min(MAX_WINDOW)),
        max_sends: schedule.limits().max_sends.max(hierarchy.leader_count),
    });
    schedule
}

/// The two-level view of a call. A node here is `group` consecutive physical nodes.
struct NodeHierarchy<'a> {
    /// The call on all ranks.
    call: GroupCall,
    build_inter_node: &'a GroupBuilder,
    layout: &'a Layout,
    physical_nodes_per_node: usize,
    node_count: usize,
    local_node: usize,
    /// The number of leaders on the node with the most ranks.
    leader_count: usize,
    local_shape: TreeShape,
}

impl<'a> NodeHierarchy<'a> {
    fn new(algorithm: &Algorithm, call: &Call<'a>, build_inter_node: &'a GroupBuilder) -> Self {
        let physical_nodes_per_node = algorithm.get_value(&GROUP);
        let max_node_ranks = (physical_nodes_per_node * call.layout.size().ranks_per_node as usize)
            .min(call.rank_count());
        let leader_count = algorithm.get_value(&LEADERS).min(max_node_ranks);
        Self {
            call: GroupCall::new(algorithm, call),
            build_inter_node,
            layout: call.layout,
            physical_nodes_per_node,
            node_count: call.layout.node_count().div_ceil(physical_nodes_per_node),
            local_node: call.layout.node_of(call.rank) / physical_nodes_per_node,
            leader_count,
            local_shape: match LOCAL.format(algorithm.get_value(&LOCAL)).as_str() {
                "auto" if max_node_ranks <= leader_count * MAX_DIRECT_RANKS_PER_LEADER => {
                    TreeShape::Star
                }
                "direct" => TreeShape::Star,
                "binary" => TreeShape::Kary(2),
                "chain" => TreeShape::Chains(1),
                _ => TreeShape::Knomial(2),
            },
        }
    }

    fn rank(&self) -> usize {
        self.call.group.local_index
    }

    fn list_node_ranks(&self, node: usize) -> impl Iterator<Item = usize> + Clone {
        let nodes = (node * self.physical_nodes_per_node..self.layout.node_count())
            .take(self.physical_nodes_per_node);
        nodes.flat_map(|node| self.layout.ranks_on(node)).copied()
    }

    fn root_node(&self) -> usize {
        self.layout.node_of(self.call.root) / self.physical_nodes_per_node
    }

    /// Creates a group of `ranks`, which must contain this rank.
    fn make_group(&self, ranks: Vec<usize>) -> RankGroup {
        let local_index = ranks.iter().position(|&rank| rank == self.rank());
        RankGroup::from_ranks(ranks, local_index.expect("`ranks` contains the local rank"))
    }

    fn make_local_tree(&self, group: &RankGroup, leader: usize) -> ContiguousTree {
        self.local_shape.make_tree(group, leader)
    }
}
