//! Computes one member's parent and children in star, k-nomial, k-ary, chain, Bine and double
//! binary trees.

use std::cmp::Reverse;

use super::butterfly::{apply_swing_distance, compute_swing_distance, find_swing_peer};
use super::folding::RankFolding;
use super::group::RankGroup;
use super::partition::{BlockPartition, CyclicRange};
use super::patterns::list_powers_below;
use super::tree::{ContiguousTree, TreeNeighbors};

#[derive(Clone, Copy)]
pub enum TreeShape {
    /// The root is the parent of all other members.
    Star,
    /// A k-nomial tree with this radix: the members are split recursively into k ranges, and the
    /// first member of each is a child of the enclosing range's root. Radix 2 is the binomial tree.
    Knomial(usize),
    /// A k-ary tree: a member's descendants are split into k ranges, each rooted at its first
    /// member.
    Kary(usize),
    /// This number of chains attached to the root.
    Chains(usize),
    /// A Bine tree (De Sensi et al.): a binomial tree on Swing's peers, whose distances are about a
    /// third shorter.
    Bine,
}

impl TreeShape {
    /// `Star`, `Knomial` and `Kary` preserve rank order for any root, because their subtrees never
    /// wrap around.
    pub fn make_tree(self, group: &RankGroup, root: usize) -> ContiguousTree {
        let rotated = |make_tree: &dyn Fn(&RankGroup) -> ContiguousTree| {
            let shift = |index| (index + root) % group.size;
            make_tree(&group.rotate_to(root)).map_indices(shift, |range| {
                CyclicRange::new(shift(range.first), range.len)
            })
        };
        match self {
            Self::Star if group.local_index == root => make_knomial(group, root, group.size.max(2)),
            Self::Star => ContiguousTree::leaf(Some(root), group.local_index),
            Self::Knomial(radix) => make_knomial(group, root, radix),
            Self::Kary(radix) => make_kary(group, root, radix),
            Self::Chains(count) => rotated(&|group| make_chains(group, count)),
            Self::Bine => rotated(&make_bine),
        }
    }
}

/// A walk from the root down to the local member, which records its parent and children.
struct TreeWalk {
    local_index: usize,
    size: usize,
    current: usize,
    tree: ContiguousTree,
}

impl TreeWalk {
    fn new(group: &RankGroup, root: usize) -> Self {
        Self {
            local_index: group.local_index,
            size: group.size,
            current: root,
            tree: ContiguousTree {
                parent: None,
                subtree: CyclicRange::new(0, group.size),
                children: Vec::new(),
            },
        }
    }

    /// Records `children`, farthest first, if `current` is the local member. Otherwise descends
    /// into the child whose subtree contains the local member.
    fn visit_children(&mut self, children: impl Iterator<Item = (usize, CyclicRange)>) {
        let (local_index, subtree_root, old_child_count) =
            (self.local_index, self.current, self.tree.children.len());
        for (child, range) in children {
            if subtree_root == local_index {
                self.tree.children.push((child, range));
            } else if range.contains(local_index, self.size) {
                (self.tree.parent, self.tree.subtree, self.current) =
                    (Some(subtree_root), range, child);
                break;
            }
        }
        self.tree.children[old_child_count..]
            .sort_by_key(|(child, _)| Reverse(child.abs_diff(local_index)));
    }
}

fn make_knomial(group: &RankGroup, root: usize, radix: usize) -> ContiguousTree {
    let mut walk = TreeWalk::new(group, root);
    for width in list_powers_below(group.size, radix).into_iter().rev() {
        let subtree_root = walk.current;
        let starts = (subtree_root - subtree_root % (width * radix)..group.size)
            .step_by(width)
            .take(radix);
        let child_starts = starts.filter(|first| first / width != subtree_root / width);
        walk.visit_children(child_starts.map(|first| {
            (
                first,
                CyclicRange::new(first, width.min(group.size - first)),
            )
        }));
    }
    walk.tree
}

fn make_kary(group: &RankGroup, root: usize, radix: usize) -> ContiguousTree {
    let mut walk = TreeWalk::new(group, root);
    loop {
        let (subtree_root, range) = (walk.current, walk.tree.subtree);
        let left = CyclicRange::new(range.first, subtree_root - range.first);
        let right = CyclicRange::new(subtree_root + 1, range.len - left.len - 1);
        let left_child_count = match (left.len, right.len) {
            (0, _) => 0,
            (_, 0) => radix,
            _ => (radix * left.len / range.len).max(1),
        };
        walk.visit_children(
            split_range(left, left_child_count).chain(split_range(right, radix - left_child_count)),
        );
        if subtree_root == group.local_index {
            return walk.tree;
        }
    }
}

/// Splits `range` into at most `count` nearly equal ranges, each paired with its first member.
fn split_range(range: CyclicRange, count: usize) -> impl Iterator<Item = (usize, CyclicRange)> {
    let partition = BlockPartition::even(range.len, count);
    (0..count.min(range.len)).map(move |index| {
        let block = partition.get_range(index);
        let first = range.first + block.start;
        (first, CyclicRange::new(first, block.len()))
    })
}

fn make_chains(group: &RankGroup, count: usize) -> ContiguousTree {
    let mut walk = TreeWalk::new(group, 0);
    walk.visit_children(split_range(CyclicRange::new(1, group.size - 1), count));
    let (local_index, mut tree) = (group.local_index, walk.tree);
    if local_index > 0 {
        let descendant_count = tree.subtree.first + tree.subtree.len - local_index - 1;
        tree.parent = Some(if local_index == walk.current {
            0
        } else {
            local_index - 1
        });
        tree.subtree = CyclicRange::new(local_index, descendant_count + 1);
        tree.children =
            split_range(CyclicRange::new(local_index + 1, descendant_count), 1).collect();
    }
    tree
}

fn make_bine(group: &RankGroup) -> ContiguousTree {
    let step_count = group.size.ilog2() as usize;
    let folding = RankFolding::new(group, 1 << step_count, 0);
    let Some(active) = folding.active_group() else {
        return ContiguousTree::leaf(folding.partner(), group.local_index);
    };
    let mut walk = TreeWalk::new(&active, 0);
    for step in (0..step_count).rev() {
        let child = find_swing_peer(walk.current, step, active.size);
        walk.visit_children([(child, compute_bine_subtree(child, step, active.size))].into_iter());
    }
    let mut tree = (walk.tree).map_indices(
        |index| folding.get_representative(index),
        |range| folding.unfold_range(range),
    );
    tree.children.extend(
        folding
            .partner()
            .map(|partner| (partner, CyclicRange::single(partner))),
    );
    tree
}

/// Returns the members that `subtree_root` reaches in steps `0..step_count`.
fn compute_bine_subtree(subtree_root: usize, step_count: usize, size: usize) -> CyclicRange {
    let (min_offset, max_offset) = (0..step_count).map(compute_swing_distance).fold(
        (0, 0),
        |(min_offset, max_offset), distance| {
            (
                isize::min(min_offset, distance - max_offset),
                isize::max(max_offset, distance - min_offset),
            )
        },
    );
    CyclicRange::new(
        apply_swing_distance(
            subtree_root,
            [min_offset, max_offset][subtree_root % 2],
            size,
        ),
        1 << step_count,
    )
}

/// Two-tree algorithm (Sanders, Speck and Träff): two binary trees below the root, in which the
/// interior members of one are leaves of the other. With half of the data on each tree, a member
/// sends no more than it receives.
pub fn make_double_binary_tree(group: &RankGroup, root: usize) -> [TreeNeighbors; 2] {
    let (size, local_index) = (group.size, group.index_before(root));
    let non_root_count = size - 1;
    // The second tree mirrors the first, or is shifted by one if mirroring would preserve parity.
    let to_second_tree = |index: usize, shift: usize| match index {
        0 => 0,
        _ if non_root_count % 2 == 0 => size - index,
        _ => (index - 1 + shift) % non_root_count + 1,
    };
    let first = make_in_order_binary(size, local_index);
    let second = make_in_order_binary(
        size,
        to_second_tree(local_index, non_root_count.saturating_sub(1)),
    )
    .map_indices(|index| to_second_tree(index, 1));
    [first, second].map(|neighbors| neighbors.map_indices(|index| (index + root) % size))
}

/// Builds the in-order binary tree in which a member's height is the number of trailing zeros in
/// its index, so odd members are leaves.
fn make_in_order_binary(size: usize, local_index: usize) -> TreeNeighbors {
    let bit = 1 << (local_index | size.next_power_of_two()).trailing_zeros();
    let halves = list_powers_below(bit, 2).into_iter().rev();
    let upper = halves
        .map(|half| local_index + half)
        .find(|&child| child < size);
    let lower = (local_index > 0 && bit > 1).then(|| local_index - bit / 2);
    let parent = [(local_index ^ bit) | (2 * bit), local_index ^ bit]
        .into_iter()
        .find(|&parent| parent < size);
    TreeNeighbors {
        parent: parent.filter(|_| local_index > 0),
        children: lower.into_iter().chain(upper).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_parents(
        size: usize,
        get_neighbors: impl Fn(&RankGroup) -> TreeNeighbors,
    ) -> Vec<usize> {
        let parent =
            |local_index| get_neighbors(&RankGroup::new(size, local_index, |rank| rank)).parent;
        (0..size).filter_map(parent).collect()
    }

    #[test]
    fn make_tree_matches_published_shapes() {
        let list_shape_parents =
            |shape: TreeShape| list_parents(8, |group| shape.make_tree(group, 0).neighbors());
        assert_eq!(
            list_shape_parents(TreeShape::Knomial(2)),
            [0, 0, 2, 0, 4, 4, 6]
        );
        assert_eq!(list_shape_parents(TreeShape::Bine), [0, 3, 0, 3, 4, 7, 0]);
        assert_eq!(
            list_parents(8, |group| make_double_binary_tree(group, 0)[0].clone()),
            [2, 4, 2, 0, 6, 4, 6]
        );
    }

    #[test]
    fn double_binary_tree_has_at_most_two_children_per_member() {
        for size in 1..40 {
            for local_index in 0..size {
                let [first, second] = make_double_binary_tree(
                    &RankGroup::new(size, local_index, |rank| rank),
                    size / 3,
                );
                assert!(first.children.len() + second.children.len() <= 2);
            }
        }
    }
}
