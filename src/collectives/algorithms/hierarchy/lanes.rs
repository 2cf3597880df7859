//! Multi-lane hierarchical allreduce, reduce and bcast. The vector is split into one *lane* per
//! leader, and the lanes run concurrently, each with one leader on every node. On a node with fewer
//! ranks than lanes, a rank leads several lanes.

use super::NodeHierarchy;
use crate::collectives::algorithms::primitives::group::RankGroup;
use crate::collectives::algorithms::primitives::segmentation::build_segmented;
use crate::collectives::algorithms::primitives::tree::TreeNeighbors;
use crate::collectives::schedule::{Schedule, Span};

/// This rank's view of one lane.
struct VectorLane {
    index: usize,
    /// The communicator rank of the lane's leader on this node.
    leader: usize,
    /// This rank's neighbors in the intra-node tree rooted at `leader`.
    neighbors: TreeNeighbors,
    input: Span,
    output: Span,
}

struct LaneSet<'a> {
    hierarchy: &'a NodeHierarchy<'a>,
    local_group: RankGroup,
    lanes: Vec<VectorLane>,
}

impl<'a> LaneSet<'a> {
    fn new(hierarchy: &'a NodeHierarchy) -> Self {
        let local_group =
            hierarchy.make_group(hierarchy.list_node_ranks(hierarchy.local_node).collect());
        let lane = |index| {
            let leader = get_leader_index(hierarchy, hierarchy.local_node, index);
            VectorLane {
                index,
                leader: local_group.get_rank(leader),
                neighbors: hierarchy.make_local_tree(&local_group, leader).neighbors(),
                input: hierarchy.call.input.block(index, hierarchy.leader_count),
                output: hierarchy.call.output.block(index, hierarchy.leader_count),
            }
        };
        let lanes = (0..hierarchy.leader_count).map(lane).collect();
        Self {
            hierarchy,
            local_group,
            lanes,
        }
    }

    /// Reduces each lane within this node. Returns the lanes that this rank leads, each with its
    /// partial result.
    fn reduce_locally(&self, schedule: &mut Schedule) -> Vec<(&VectorLane, Span)> {
        let mut led_lanes = Vec::new();
        build_segmented(schedule, self.hierarchy.call.segment_len, |schedule| {
            for lane in &self.lanes {
                let partial =
                    lane.neighbors
                        .reduce(schedule, &self.local_group, lane.input, lane.output);
                led_lanes.extend(lane.neighbors.parent.is_none().then_some((lane, partial)));
            }
        });
        led_lanes
    }

    fn bcast_locally(&self, schedule: &mut Schedule) {
        build_segmented(schedule, self.hierarchy.call.segment_len, |schedule| {
            for lane in &self.lanes {
                lane.neighbors
                    .bcast(schedule, &self.local_group, lane.output);
            }
        });
    }

    /// Adds the flat algorithm among the leaders of `lane`.
    fn build_inter_node(
        &self,
        schedule: &mut Schedule,
        lane: &VectorLane,
        input: Span,
        output: Span,
    ) {
        let hierarchy = self.hierarchy;
        let leader = |node| {
            hierarchy
                .list_node_ranks(node)
                .nth(get_leader_index(hierarchy, node, lane.index))
        };
        let leaders = RankGroup::from_ranks(
            (0..hierarchy.node_count).filter_map(leader).collect(),
            hierarchy.local_node,
        );
        (hierarchy.build_inter_node)(
            schedule,
            &hierarchy
                .call
                .with_group(leaders, hierarchy.root_node())
                .with_vector(input, output),
        );
    }

    /// On the root's node, returns the lanes whose leader is not the root. Elsewhere returns none.
    fn list_root_peer_lanes(&self) -> impl Iterator<Item = &VectorLane> {
        let hierarchy = self.hierarchy;
        (self.lanes.iter()).filter(move |lane| {
            hierarchy.local_node == hierarchy.root_node() && lane.leader != hierarchy.call.root
        })
    }
}

/// Returns the index of the leader of `lane` among the ranks of `node`. The root leads lane 0.
fn get_leader_index(hierarchy: &NodeHierarchy, node: usize, lane: usize) -> usize {
    let first = hierarchy
        .list_node_ranks(node)
        .position(|rank| rank == hierarchy.call.root);
    (first.unwrap_or(0) + lane) % hierarchy.list_node_ranks(node).count()
}

/// Intra-node reduce, inter-node all-reduce, intra-node broadcast.
pub fn allreduce(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let lanes = LaneSet::new(hierarchy);
    for (lane, partial) in lanes.reduce_locally(schedule) {
        lanes.build_inter_node(schedule, lane, partial, lane.output);
    }
    lanes.bcast_locally(schedule);
}

/// Intra-node reduce, then inter-node reduce. The root then gathers the lanes from its node's
/// leaders.
pub fn reduce(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (lanes, call) = (LaneSet::new(hierarchy), &hierarchy.call);
    let mut results = Vec::new();
    for (lane, partial) in lanes.reduce_locally(schedule) {
        let forwards_to_root = hierarchy.local_node == hierarchy.root_node() && !call.is_root();
        let result = if forwards_to_root {
            schedule.allocate_scratch(partial.len)
        } else {
            lane.output
        };
        lanes.build_inter_node(schedule, lane, partial, result);
        results.extend(forwards_to_root.then_some(result));
    }
    results
        .into_iter()
        .for_each(|result| schedule.send(call.root, result));
    if call.is_root() {
        (lanes.list_root_peer_lanes()).for_each(|lane| schedule.receive(lane.leader, lane.output));
    }
}

/// The root scatters the lanes to its node's leaders, followed by inter-node and intra-node
/// broadcasts.
pub fn bcast(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (lanes, call) = (LaneSet::new(hierarchy), &hierarchy.call);
    for lane in lanes.list_root_peer_lanes() {
        if call.is_root() {
            schedule.send(lane.leader, lane.output);
        } else if lane.leader == hierarchy.rank() {
            schedule.receive(call.root, lane.output);
        }
    }
    for lane in lanes
        .lanes
        .iter()
        .filter(|lane| lane.leader == hierarchy.rank())
    {
        lanes.build_inter_node(schedule, lane, Span::EMPTY, lane.output);
    }
    if hierarchy.local_node != hierarchy.root_node() {
        return lanes.bcast_locally(schedule);
    }
    // The root's buffer is read-only, so on its node the root broadcasts all lanes itself.
    let root_tree = &lanes.lanes[0].neighbors;
    build_segmented(schedule, call.segment_len, |schedule| {
        root_tree.bcast(schedule, &lanes.local_group, call.output)
    });
}
