//! Reduces the depth of packed trees by local search, within the same edge capacities.
//!
//! The trees that are packed last get the remaining edges, and tend to be deep. A move reattaches a
//! host of a deep tree to a shallower parent, either over an edge with residual capacity or by
//! swapping parents with another tree. Every move shortens the longest path that it affects, so the
//! search terminates.

use super::SpanningTree;
use super::flow::FlowEdge;

/// The limit on tree and node visits, which take tens of milliseconds in total.
const MAX_OPERATIONS: usize = 1 << 23;

/// `edges` have the capacities that `trees` were packed into.
pub fn reduce_depth(trees: Vec<SpanningTree>, edges: &[FlowEdge]) -> Vec<SpanningTree> {
    let host_count = trees[0].parents.len();
    if trees.len() * host_count > MAX_OPERATIONS / 16 {
        return trees;
    }
    let mut incoming_edges = vec![Vec::new(); host_count];
    for &edge in edges {
        incoming_edges[edge.to as usize].push(edge);
    }
    let mut reducer = DepthReducer {
        max_tree_count: trees.len() * 3 / 2,
        trees: trees.into_iter().map(AnnotatedTree::new).collect(),
        residual_capacities: vec![0; host_count],
        operation_count: 0,
    };
    let mut has_improved = true;
    while has_improved && reducer.operation_count < MAX_OPERATIONS {
        let max_depth = reducer
            .trees
            .iter()
            .map(AnnotatedTree::depth)
            .max()
            .unwrap_or(0);
        has_improved = false;
        for (host, incoming_edges) in incoming_edges.iter().enumerate() {
            has_improved |= reducer.shorten_paths(host, incoming_edges, max_depth);
        }
    }
    reducer
        .trees
        .into_iter()
        .map(|annotated| annotated.tree)
        .collect()
}

#[derive(Clone)]
struct AnnotatedTree {
    tree: SpanningTree,
    /// For each host, its distance from the root, and its maximum distance to a leaf below it.
    depths: Vec<u32>,
    heights: Vec<u32>,
}

impl AnnotatedTree {
    fn new(tree: SpanningTree) -> Self {
        let order = tree.list_breadth_first();
        let edges =
            (order[1..].iter()).map(|&host| (tree.parents[host as usize] as usize, host as usize));
        let (mut depths, mut heights) = (vec![0; order.len()], vec![0; order.len()]);
        for (parent, child) in edges.clone() {
            depths[child] = depths[parent] + 1;
        }
        for (parent, child) in edges.rev() {
            heights[parent] = u32::max(heights[parent], heights[child] + 1);
        }
        Self {
            tree,
            depths,
            heights,
        }
    }

    fn depth(&self) -> u32 {
        self.heights[self.tree.root as usize]
    }

    fn get_parent(&self, host: usize) -> usize {
        self.tree.parents[host] as usize
    }

    /// The length of the longest root-to-leaf path through `host` if its parent were `parent`.
    fn compute_path_length(&self, parent: usize, host: usize) -> u32 {
        self.depths[parent] + 1 + self.heights[host]
    }

    fn is_in_subtree(&self, mut node: usize, subtree_root: usize) -> bool {
        while self.depths[node] > self.depths[subtree_root] {
            node = self.get_parent(node);
        }
        node == subtree_root
    }
}

struct DepthReducer {
    trees: Vec<AnnotatedTree>,
    /// A swap between trees with different `copies` splits the larger one, up to this tree count.
    max_tree_count: usize,
    /// The residual capacity from each host to the host that `shorten_paths` is processing.
    residual_capacities: Vec<i64>,
    operation_count: usize,
}

impl DepthReducer {
    /// Tries to shorten the paths of length `max_depth` through `host`, and returns whether any
    /// changed.
    fn shorten_paths(&mut self, host: usize, incoming_edges: &[FlowEdge], max_depth: u32) -> bool {
        for edge in incoming_edges {
            self.residual_capacities[edge.from as usize] = edge.capacity;
        }
        for annotated in self
            .trees
            .iter()
            .filter(|annotated| annotated.depths[host] > 0)
        {
            self.residual_capacities[annotated.get_parent(host)] -= annotated.tree.copies;
        }
        self.operation_count += self.trees.len() + incoming_edges.len();
        let mut has_improved = false;
        for tree_index in 0..self.trees.len() {
            let annotated = &self.trees[tree_index];
            let is_deep = annotated.depths[host] > 1
                && annotated.depths[host] + annotated.heights[host] == max_depth;
            if is_deep && self.operation_count < MAX_OPERATIONS {
                self.operation_count += self.trees.len() + incoming_edges.len();
                has_improved |= self.try_reparent(tree_index, host, incoming_edges)
                    || self.try_swap_parents(tree_index, host);
            }
        }
        has_improved
    }

    fn try_reparent(
        &mut self,
        tree_index: usize,
        host: usize,
        incoming_edges: &[FlowEdge],
    ) -> bool {
        let deep_tree = &self.trees[tree_index];
        let parent = (incoming_edges.iter().map(|edge| edge.from as usize))
            .filter(|&parent| self.residual_capacities[parent] >= deep_tree.tree.copies)
            .filter(|&parent| deep_tree.depths[parent] + 1 < deep_tree.depths[host])
            .min_by_key(|&parent| deep_tree.depths[parent]);
        (parent.map(|parent| self.set_parent(tree_index, host, parent))).is_some()
    }

    fn try_swap_parents(&mut self, tree_index: usize, host: usize) -> bool {
        let deep_tree = &self.trees[tree_index];
        let old_parent = deep_tree.get_parent(host);
        let swaps = self
            .trees
            .iter()
            .enumerate()
            .filter_map(|(partner, partner_tree)| {
                let new_parent = partner_tree.get_parent(host);
                let length = (deep_tree.compute_path_length(new_parent, host))
                    .max(partner_tree.compute_path_length(old_parent, host));
                if length >= deep_tree.compute_path_length(old_parent, host)
                    || partner_tree.is_in_subtree(old_parent, host)
                {
                    return None;
                }
                let surplus = deep_tree.tree.copies - partner_tree.tree.copies;
                let needs_split = self.residual_capacities[new_parent] < surplus
                    || self.residual_capacities[old_parent] < -surplus;
                (!needs_split || self.trees.len() < self.max_tree_count).then_some((
                    needs_split,
                    length,
                    partner,
                ))
            });
        let Some((needs_split, _, partner)) = swaps.min() else {
            return false;
        };
        if needs_split {
            self.equalize_copies([tree_index, partner]);
        }
        self.set_parent(tree_index, host, self.trees[partner].get_parent(host));
        self.set_parent(partner, host, old_parent);
        true
    }

    /// Gives two trees equal `copies` by splitting the surplus off as a new tree.
    fn equalize_copies(&mut self, pair: [usize; 2]) {
        let [first, second] = pair.map(|tree_index| self.trees[tree_index].tree.copies);
        for tree_index in pair {
            let surplus = self.trees[tree_index].tree.split_off(first.min(second));
            self.trees.extend(surplus.map(AnnotatedTree::new));
        }
    }

    fn set_parent(&mut self, tree_index: usize, host: usize, parent: usize) {
        let mut tree = self.trees[tree_index].tree.clone();
        self.residual_capacities[tree.parents[host] as usize] += tree.copies;
        self.residual_capacities[parent] -= tree.copies;
        tree.parents[host] = parent as u32;
        self.operation_count += 4 * tree.parents.len();
        self.trees[tree_index] = AnnotatedTree::new(tree);
    }
}
