//! Hierarchical collectives with one block per rank, and the barrier. Each node's ranks are split
//! into one group per leader, and the flat algorithm runs among all leaders on their groups'
//! blocks.

use std::ops::Range;

use itertools::Itertools;

use super::NodeHierarchy;
use crate::collectives::algorithms::primitives::group_call::GroupCall;
use crate::collectives::algorithms::primitives::partition::BlockPartition;
use crate::collectives::algorithms::primitives::segmentation::build_segmented;
use crate::collectives::algorithms::primitives::tree::ContiguousTree;
use crate::collectives::schedule::{Schedule, Span};

/// The leader groups of a range of nodes.
#[derive(Clone)]
struct LeaderGroups {
    /// The ranks of all groups, concatenated.
    members: Vec<usize>,
    /// The start of each group in `members`, followed by `members.len()`.
    offsets: Vec<usize>,
}

impl LeaderGroups {
    fn from_nodes(hierarchy: &NodeHierarchy, nodes: Range<usize>) -> Self {
        let (mut members, mut offsets) = (Vec::new(), vec![0]);
        for node in nodes {
            let first = members.len();
            hierarchy
                .list_node_ranks(node)
                .for_each(|rank| members.push(rank));
            let count = hierarchy.leader_count.min(members.len() - first);
            let partition = BlockPartition::even(members.len() - first, count);
            offsets.extend((0..count).map(|group| first + partition.get_range(group).end));
        }
        Self { members, offsets }
    }

    fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    fn get(&self, group: usize) -> &[usize] {
        &self.members[self.offsets[group]..self.offsets[group + 1]]
    }

    fn iter(&self) -> impl Iterator<Item = &[usize]> {
        (0..self.count()).map(|group| self.get(group))
    }
}

/// Returns the index of the leader in `members`: the root if it is a member, otherwise 0.
fn get_leader_index(hierarchy: &NodeHierarchy, members: &[usize]) -> usize {
    members
        .iter()
        .position(|&rank| rank == hierarchy.call.root)
        .unwrap_or(0)
}

/// Returns the call within this rank's leader group, on that group's blocks, and its tree.
fn make_local_phase(hierarchy: &NodeHierarchy) -> (GroupCall, ContiguousTree) {
    let groups =
        LeaderGroups::from_nodes(hierarchy, hierarchy.local_node..hierarchy.local_node + 1);
    let members = groups
        .iter()
        .find(|members| members.contains(&hierarchy.rank()));
    let members = members.expect("every rank belongs to a leader group");
    let partition = BlockPartition::from_lengths(
        members
            .iter()
            .map(|&rank| hierarchy.call.partition.get_range(rank).len()),
    );
    let leader = get_leader_index(hierarchy, members);
    let mut call = hierarchy
        .call
        .with_group(hierarchy.make_group(members.to_vec()), leader);
    call.partition = partition;
    let tree = hierarchy.make_local_tree(&call.group, leader);
    (call, tree)
}

/// The phase among the leaders. It operates on a *staged* vector, whose blocks are ordered by
/// leader group instead of by rank.
struct LeaderPhase<'a> {
    hierarchy: &'a NodeHierarchy<'a>,
    groups: LeaderGroups,
    call: GroupCall,
}

impl<'a> LeaderPhase<'a> {
    fn new(hierarchy: &'a NodeHierarchy) -> Self {
        let groups = LeaderGroups::from_nodes(hierarchy, 0..hierarchy.node_count);
        let leaders: Vec<_> = groups
            .iter()
            .map(|members| members[get_leader_index(hierarchy, members)])
            .collect();
        let root = leaders.iter().position(|&rank| rank == hierarchy.call.root);
        let mut call = hierarchy.call.with_group(
            hierarchy.make_group(leaders),
            root.expect("the root leads its group"),
        );
        let len = |members: &[usize]| {
            members
                .iter()
                .map(|&rank| hierarchy.call.partition.get_range(rank).len())
                .sum()
        };
        call.partition = BlockPartition::from_lengths(groups.iter().map(len));
        Self {
            hierarchy,
            groups,
            call,
        }
    }

    fn build(&self, schedule: &mut Schedule, input: Span, output: Span) {
        (self.hierarchy.build_inter_node)(schedule, &self.call.with_buffers(input, output));
    }

    fn get_local_block(&self, staged: Span) -> Span {
        self.call.get_block(staged, self.call.group.local_index)
    }

    /// Returns the staging buffer for `vector`, which is `vector` itself if the orders are equal.
    fn allocate_staging(&self, schedule: &mut Schedule, vector: Span) -> Span {
        if self.groups.members.is_sorted() {
            vector
        } else {
            schedule.allocate_scratch(vector.len)
        }
    }

    /// Returns the contiguous spans of `vector`, each paired with its span in `staged`.
    fn list_staging_pairs(&self, vector: Span, staged: Span) -> impl Iterator<Item = (Span, Span)> {
        let blocks =
            (self.groups.members.iter()).map(|&rank| self.hierarchy.call.partition.get_range(rank));
        let coalesced = blocks.coalesce(|a: Range<usize>, b| {
            if a.end == b.start {
                Ok(a.start..b.end)
            } else {
                Err((a, b))
            }
        });
        coalesced.scan(0, move |end, range| {
            *end += range.len();
            Some((
                vector.slice(range.clone()),
                staged.slice(*end - range.len()..*end),
            ))
        })
    }

    fn stage(&self, schedule: &mut Schedule, vector: Span) -> Span {
        let staged = self.allocate_staging(schedule, vector);
        self.list_staging_pairs(vector, staged)
            .for_each(|(from, into)| schedule.copy(from, into));
        staged
    }

    fn unstage(&self, schedule: &mut Schedule, staged: Span, vector: Span) {
        self.list_staging_pairs(vector, staged)
            .for_each(|(into, from)| schedule.copy(from, into));
    }
}

/// Gathers the group's blocks into the staged output, runs the flat algorithm among the leaders,
/// and permutes the result into rank order.
fn gather_at_leader(
    schedule: &mut Schedule,
    hierarchy: &NodeHierarchy,
    local_call: &GroupCall,
    tree: &ContiguousTree,
) {
    let leaders = LeaderPhase::new(hierarchy);
    let staged = leaders.allocate_staging(schedule, hierarchy.call.output);
    let local_data = leaders.get_local_block(staged);
    tree.gather(
        schedule,
        &local_call.with_buffers(hierarchy.call.input, local_data),
    );
    leaders.build(schedule, local_data, staged);
    leaders.unstage(schedule, staged, hierarchy.call.output);
}

/// Gather within each group, all-gather among leaders, broadcast within each group.
pub fn allgather(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (local_call, tree) = make_local_phase(hierarchy);
    if local_call.is_root() {
        gather_at_leader(schedule, hierarchy, &local_call, &tree);
    } else {
        tree.gather(
            schedule,
            &local_call.with_buffers(hierarchy.call.input, Span::EMPTY),
        );
    }
    build_segmented(schedule, local_call.segment_len, |schedule| {
        tree.neighbors()
            .bcast(schedule, &local_call.group, hierarchy.call.output)
    });
}

/// Gather within each group, then among leaders.
pub fn gather(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (local_call, tree) = make_local_phase(hierarchy);
    if hierarchy.call.is_root() {
        return gather_at_leader(schedule, hierarchy, &local_call, &tree);
    }
    let local_data = schedule.allocate_scratch(if local_call.is_root() {
        local_call.partition.len
    } else {
        0
    });
    tree.gather(
        schedule,
        &local_call.with_buffers(hierarchy.call.input, local_data),
    );
    if local_call.is_root() {
        LeaderPhase::new(hierarchy).build(schedule, local_data, Span::EMPTY);
    }
}

/// Scatter among leaders, then within each group.
pub fn scatter(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (local_call, tree) = make_local_phase(hierarchy);
    let mut local_data = Span::EMPTY;
    if hierarchy.call.is_root() {
        let leaders = LeaderPhase::new(hierarchy);
        let staged = leaders.stage(schedule, hierarchy.call.input);
        local_data = leaders.get_local_block(staged);
        leaders.build(schedule, staged, local_data);
    } else if local_call.is_root() {
        local_data = schedule.allocate_scratch(local_call.partition.len);
        LeaderPhase::new(hierarchy).build(schedule, Span::EMPTY, local_data);
    }
    tree.scatter(
        schedule,
        &local_call.with_buffers(local_data, hierarchy.call.output),
    );
}

/// Reduce within each group, reduce-scatter among leaders, scatter within each group.
pub fn reduce_scatter(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (local_call, tree) = make_local_phase(hierarchy);
    let (mut partial, mut local_data) = (Span::EMPTY, Span::EMPTY);
    build_segmented(schedule, local_call.segment_len, |schedule| {
        partial = tree.neighbors().reduce(
            schedule,
            &local_call.group,
            hierarchy.call.input,
            Span::EMPTY,
        );
    });
    if local_call.is_root() {
        let leaders = LeaderPhase::new(hierarchy);
        let staged = leaders.stage(schedule, partial);
        local_data = schedule.allocate_scratch(local_call.partition.len);
        leaders.build(schedule, staged, local_data);
    }
    tree.scatter(
        schedule,
        &local_call.with_buffers(local_data, hierarchy.call.output),
    );
}

/// Gather full inputs within each group, all-to-all among leaders, scatter full outputs within each
/// group.
pub fn alltoall(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (mut local_call, tree) = make_local_phase(hierarchy);
    local_call.partition = BlockPartition::even(
        hierarchy.call.input.len * local_call.group.size,
        local_call.group.size,
    );
    let rows = schedule.allocate_scratch(if local_call.is_root() {
        local_call.partition.len
    } else {
        0
    });
    tree.gather(
        schedule,
        &local_call.with_buffers(hierarchy.call.input, rows),
    );
    if local_call.is_root() {
        exchange_tiles(schedule, &LeaderPhase::new(hierarchy), rows);
    }
    tree.scatter(
        schedule,
        &local_call.with_buffers(rows, hierarchy.call.output),
    );
}

/// Replaces the group's inputs in `rows` with its outputs. Each pair of leaders exchanges a tile
/// with one block per (sender, receiver) pair of their groups. All tiles must have the same size,
/// so smaller groups pad them by repeating their last member.
fn exchange_tiles(schedule: &mut Schedule, leaders: &LeaderPhase, rows: Span) {
    let (groups, rank_count) = (&leaders.groups, leaders.hierarchy.call.group.size);
    let row_count = groups.get(leaders.call.group.local_index).len();
    let tile_side = groups.iter().map(<[_]>::len).max().unwrap_or(1);
    let (row_blocks, tile_blocks) = (
        row_count * rank_count,
        groups.count() * tile_side * tile_side,
    );
    let [sent, received] =
        [(); 2].map(|()| schedule.allocate_scratch(rows.len / row_blocks * tile_blocks));
    let get_row_block =
        move |member: usize, rank: usize| rows.block(member * rank_count + rank, row_blocks);
    let get_tile_block = move |tiles: Span, group: usize, from: usize, to: usize| {
        tiles.block((group * tile_side + from) * tile_side + to, tile_blocks)
    };

    let destination_groups = groups.clone();
    schedule.repeat(groups.count(), move |group, schedule| {
        let members = destination_groups.get(group);
        for (from, to) in (0..tile_side).cartesian_product(0..tile_side) {
            let block = get_row_block(from.min(row_count - 1), members[to.min(members.len() - 1)]);
            schedule.copy(block, get_tile_block(sent, group, from, to));
        }
    });
    (leaders.hierarchy.build_inter_node)(schedule, &leaders.call.with_vector(sent, received));
    let source_groups = groups.clone();
    schedule.repeat(groups.count(), move |group, schedule| {
        for ((from, &rank), to) in source_groups
            .get(group)
            .iter()
            .enumerate()
            .cartesian_product(0..row_count)
        {
            schedule.copy(
                get_tile_block(received, group, from, to),
                get_row_block(to, rank),
            );
        }
    });
}

/// Each group signals its leader, the leaders run the flat barrier, and each releases its group.
pub fn barrier(schedule: &mut Schedule, hierarchy: &NodeHierarchy) {
    let (local_call, tree) = make_local_phase(hierarchy);
    tree.neighbors()
        .barrier(schedule, &local_call.group, |schedule| {
            LeaderPhase::new(hierarchy).build(schedule, Span::EMPTY, Span::EMPTY)
        });
}
