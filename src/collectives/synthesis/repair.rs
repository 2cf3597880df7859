//! Completes blocked trees by exchanging edges with complete trees.
//!
//! When all host links are saturated, the residual edges left for the last trees form many small
//! cycles, and finding each as a violated cut is slow. Instead, a complete tree switches to a
//! residual edge into a host, which frees its previous edge for the blocked tree. This heuristic
//! may fail, but any result is feasible by construction.

use itertools::Itertools;

use super::SpanningTree;
use super::flow::FlowEdge;
use super::tree::UNREACHED;

/// The limit on node visits, which take under a second in total.
const MAX_OPERATIONS: usize = 1 << 27;
/// The number of feasible exchanges from which the shallowest is selected.
const MAX_CANDIDATE_SWAPS: usize = 32;

/// Completes `blocked_trees` with `residual_edges`, and returns all trees.
pub fn repair_trees(
    complete_trees: Vec<SpanningTree>,
    blocked_trees: Vec<SpanningTree>,
    residual_edges: Vec<FlowEdge>,
    host_count: usize,
) -> Option<Vec<SpanningTree>> {
    let mut incoming_edges = vec![Vec::new(); host_count];
    for edge in residual_edges {
        incoming_edges[edge.to as usize].push(edge);
    }
    let mut repairer = TreeRepairer {
        complete_trees,
        blocked_trees,
        incoming_edges,
        next_partner: 0,
        operation_count: 0,
    };
    while let Some(mut tree) = repairer.blocked_trees.pop() {
        let mut missing =
            (tree.parents.iter().positions(|&parent| parent == UNREACHED)).collect_vec();
        while !missing.is_empty() {
            let missing_count = missing.len();
            missing.retain(|&host| {
                repairer.operation_count > MAX_OPERATIONS
                    || !repairer.try_attach_host(&mut tree, host)
            });
            if missing.len() == missing_count {
                return None;
            }
        }
        repairer.complete_trees.push(tree);
    }
    Some(repairer.complete_trees)
}

struct TreeRepairer {
    complete_trees: Vec<SpanningTree>,
    blocked_trees: Vec<SpanningTree>,
    /// The edges into each host that have residual capacity.
    incoming_edges: Vec<Vec<FlowEdge>>,
    next_partner: usize,
    operation_count: usize,
}

impl TreeRepairer {
    fn try_attach_host(&mut self, tree: &mut SpanningTree, host: usize) -> bool {
        let Some((edge_index, partner)) = self.choose_edge(tree, host) else {
            return false;
        };
        let edge = self.incoming_edges[host][edge_index];
        let mut copies = tree.copies.min(edge.capacity);
        let mut parent = edge.from;
        if let Some(partner) = partner {
            let partner_tree = &mut self.complete_trees[partner];
            copies = copies.min(partner_tree.copies);
            let remainder = partner_tree.split_off(copies);
            parent = std::mem::replace(&mut partner_tree.parents[host], edge.from);
            self.push_remainder(remainder, true);
            self.next_partner = partner + 1;
        }
        self.push_remainder(tree.split_off(copies), false);
        tree.parents[host] = parent;
        self.incoming_edges[host][edge_index].capacity -= copies;
        self.incoming_edges[host].retain(|edge| edge.capacity > 0);
        true
    }

    fn push_remainder(&mut self, remainder: Option<SpanningTree>, is_complete: bool) {
        if let Some(remainder) = remainder {
            self.operation_count += 16 * remainder.parents.len();
            match is_complete {
                true => self.complete_trees.push(remainder),
                false => self.blocked_trees.push(remainder),
            }
        }
    }

    /// Returns the index of a residual edge into `host` and, if `tree` cannot use that edge
    /// directly, the index of the complete tree to exchange with.
    fn choose_edge(&mut self, tree: &SpanningTree, host: usize) -> Option<(usize, Option<usize>)> {
        // The depth of `parent`, or `None` if it is unreached or a descendant of `host`.
        let mut depth = |tree: &SpanningTree, parent: u32| {
            let mut ancestors = tree
                .path_to_root(parent)
                .inspect(|_| self.operation_count += 1);
            ancestors.try_fold(0usize, |depth, node| {
                (node as usize != host && tree.parents[node as usize] != UNREACHED)
                    .then_some(depth + 1)
            })
        };
        let incoming_edges = self.incoming_edges[host].iter().enumerate();
        let direct = (incoming_edges.clone())
            .filter_map(|(edge_index, edge)| Some((depth(tree, edge.from)?, edge_index)));
        if let Some((_, edge_index)) = direct.min() {
            return Some((edge_index, None));
        }
        let partners = (self.next_partner..self.complete_trees.len()).chain(0..self.next_partner);
        let swaps = partners.cartesian_product(incoming_edges).filter_map(
            |(partner, (edge_index, edge))| {
                let partner_tree = &self.complete_trees[partner];
                let max_depth =
                    depth(tree, partner_tree.parents[host])?.max(depth(partner_tree, edge.from)?);
                Some((max_depth, edge_index, partner))
            },
        );
        let (_, edge_index, partner) = swaps.take(MAX_CANDIDATE_SWAPS).min()?;
        Some((edge_index, Some(partner)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Repairs 3 copies of a tree that lacks hosts 1 and 2, whose only residual edges connect them
    /// to each other.
    fn repair_with_stars(star_copies: &[i64]) -> Option<Vec<SpanningTree>> {
        let tree = |copies, parent| SpanningTree {
            root: 0,
            copies,
            parents: vec![0, parent, parent],
        };
        let complete_trees = star_copies.iter().map(|&copies| tree(copies, 0)).collect();
        let residual_edges = [(1, 2), (2, 1)].map(|(from, to)| FlowEdge {
            from,
            to,
            capacity: 3,
        });
        repair_trees(
            complete_trees,
            vec![tree(3, UNREACHED)],
            residual_edges.to_vec(),
            3,
        )
    }

    #[test]
    fn repair_splits_trees_with_unequal_copies() {
        let trees = repair_with_stars(&[2, 5]).unwrap();
        assert!(
            trees
                .iter()
                .all(|tree| tree.list_breadth_first().len() == 3)
        );
        assert_eq!(trees.iter().map(|tree| tree.copies).sum::<i64>(), 10);
        let uses = (trees.iter()).flat_map(|tree| tree.edges().map(|edge| (edge, tree.copies)));
        let loads = uses.into_grouping_map().sum().into_iter().sorted();
        assert_eq!(
            loads.collect_vec(),
            [((0, 1), 7), ((0, 2), 7), ((1, 2), 3), ((2, 1), 3)]
        );
    }

    #[test]
    fn repair_fails_on_violated_cut() {
        assert!(repair_with_stars(&[2]).is_none());
    }
}
