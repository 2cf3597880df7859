//! Runs the synthesis pipeline for one phase: scaling, switch removal, tree packing and routing.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::bound::find_tightest_cut;
use super::cuts::CutSet;
use super::depth_reduction::reduce_depth;
use super::flow::FlowEdge;
use super::graph::PhaseGraph;
use super::split::LogicalEdge;
use super::{Fraction, SpanningTree, TreePhase, TreeStyle, scale, split, tree_packing};
use crate::collectives::topology::Topology;

/// The host limit for packing trees. It does not apply to the bound.
pub const MAX_HOSTS: usize = 2048;
pub const MAX_TREES_PER_ROOT: u32 = 1 << 16;
/// The tree count times host count up to which packing is fast and the result is small.
const TREE_NODE_BUDGET: usize = 1 << 21;
/// The maximum number of logical edges that one link is divided among.
const MAX_FAN_OUT: i64 = 128;

/// A path between two hosts whose intermediate nodes are all switches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostRoute {
    /// Nodes, in the direction in which data moves.
    pub path: Vec<u32>,
    /// The number of tree copies that use this path.
    pub copies: i64,
}

/// The routes of each (parent, child) pair in any tree, shortest first.
type RouteMap = FxHashMap<(u32, u32), Vec<HostRoute>>;

/// Weighted spanning trees whose combined load fits a topology.
#[derive(Clone, Debug)]
pub struct TreePacking {
    /// The sum of `copies` over each root's trees.
    pub copies_per_root: i64,
    /// Sorted by root.
    pub trees: Vec<SpanningTree>,
    pub routes: RouteMap,
    /// The algorithm bandwidth, in GB/s, at which the busiest link is saturated.
    pub algbw: Fraction,
    /// Each link's utilization at `algbw`.
    pub loads: Vec<Fraction>,
}

#[derive(Clone, Copy)]
struct PackingOptions {
    style: TreeStyle,
    copies: i64,
    /// The factor by which throughput may be reduced to remove an unbalanced switch.
    max_slowdown: i128,
}

impl TreePacking {
    /// Packs the optimum, or the best packing that divides a root's data into `trees_per_root`
    /// equal parts.
    pub fn new(
        topology: &Topology,
        phase: TreePhase,
        root: usize,
        style: TreeStyle,
        trees_per_root: Option<u32>,
    ) -> Result<Self> {
        let graph = build_packing_graph(topology, phase, root)?;
        let (rate, _) = find_tightest_cut(&graph);
        let copies = trees_per_root.map_or(*rate.numer() as i64, i64::from);
        Self::from_graph(
            &graph,
            rate,
            PackingOptions {
                style,
                copies,
                max_slowdown: 1,
            },
        )
    }

    /// Packs trees for execution, where more trees mean smaller messages. Uses the optimal number
    /// of copies per root if it is within a limit of at most 128; otherwise the first power of two
    /// that reaches 99% of the optimal rate, or else the limit.
    pub(super) fn with_bounded_tree_count(
        topology: &Topology,
        phase: TreePhase,
        root: usize,
        style: TreeStyle,
    ) -> Result<Self> {
        let graph = build_packing_graph(topology, phase, root)?;
        let (rate, _) = find_tightest_cut(&graph);
        let max_copies = (TREE_NODE_BUDGET / graph.host_count.pow(2)).clamp(1, 128) as i64;
        let mut copies = *rate.numer() as i64;
        if copies > max_copies {
            copies = 1;
            let target_rate = rate * Fraction::new(99, 100);
            while copies < max_copies
                && scale::find_min_scale(&graph, rate, copies)?.recip() * i128::from(copies)
                    < target_rate
            {
                copies = (2 * copies).min(max_copies);
            }
        }
        let max_slowdown = graph.host_count as i128;
        Self::from_graph(
            &graph,
            rate,
            PackingOptions {
                style,
                copies,
                max_slowdown,
            },
        )
    }

    fn from_graph(graph: &PhaseGraph, rate: Fraction, options: PackingOptions) -> Result<Self> {
        let copies = options.copies;
        let (mut logical_edges, mut cuts) = build_logical_edges(graph, rate, options)?;
        logical_edges.sort_by_key(|logical_edge| {
            (
                logical_edge.edge.from,
                logical_edge.edge.to,
                logical_edge.via.len(),
            )
        });
        let edges = logical_edges
            .iter()
            .map(|logical_edge| logical_edge.edge)
            .coalesce(|a, b| {
                let capacity = a.capacity + b.capacity;
                match (a.from, a.to) == (b.from, b.to) {
                    true => Ok(FlowEdge { capacity, ..a }),
                    false => Err((a, b)),
                }
            });
        let (edges, roots) = (edges.collect_vec(), graph.roots.clone());
        let trees = tree_packing::pack_trees(graph.host_count, &edges, roots, copies, &mut cuts)
            .with_context(|| {
                let limit = tree_packing::MAX_TREE_NODES / graph.host_count;
                format!("the packing exceeds the limit of {limit} trees; request fewer per root")
            })?;
        let trees = merge_identical_trees(reduce_depth(trees, &edges));
        let routes = assign_routes(graph, &trees, &logical_edges);
        let link_times = compute_link_times(graph, &routes);
        let max_time = *link_times.iter().max().expect("hosts are linked");
        Ok(Self {
            copies_per_root: copies,
            trees,
            routes,
            algbw: graph.unit / max_time * (i128::from(copies) * graph.roots.len() as i128),
            loads: link_times.into_iter().map(|time| time / max_time).collect(),
        })
    }
}

fn build_packing_graph(
    topology: &Topology,
    phase: TreePhase,
    root: usize,
) -> Result<PhaseGraph<'_>> {
    let host_count = topology.hosts().len();
    ensure!(
        host_count <= MAX_HOSTS,
        "{host_count} compute nodes exceed the limit of {MAX_HOSTS} for packing trees"
    );
    PhaseGraph::new(topology, phase, root)
}

/// Removes the switches. This can fail if a switch is unbalanced, either in the topology or through
/// rounding; the scale is then increased in growing steps. An integer scale has no rounding error.
fn build_logical_edges(
    graph: &PhaseGraph,
    rate: Fraction,
    options: PackingOptions,
) -> Result<(Vec<LogicalEdge>, CutSet)> {
    let mut scale = scale::find_min_scale(graph, rate, options.copies)?;
    let max_scale = match graph.find_unbalanced_switch(&graph.edges) {
        Some(_) => (scale * options.max_slowdown).min(scale::compute_max_scale(graph)),
        None => scale.ceil(),
    };
    let mut increment = 1;
    loop {
        let (edges, mut cuts) = (graph.scale_edges(scale), CutSet::new(graph.node_count));
        let logical_edges = split::remove_switches(
            graph,
            &edges,
            options.copies,
            choose_fan_out(graph, options),
            &mut cuts,
        );
        match logical_edges {
            Some(logical_edges) => {
                return Ok((logical_edges, cuts.restrict_to_hosts(graph.host_count)));
            }
            None if scale == max_scale => return Err(graph.make_imbalance_error()),
            None => {
                scale =
                    scale::increase_scale(graph, 0..edges.len(), scale, increment).min(max_scale)
            }
        }
        increment += increment / 4 + 1;
    }
}

/// A root's copies can split at every logical edge, so many copies require a smaller fan-out.
fn choose_fan_out(graph: &PhaseGraph, options: PackingOptions) -> i64 {
    let copy_budget = (TREE_NODE_BUDGET / (graph.host_count * graph.roots.len())) as i64;
    match options.style {
        TreeStyle::Narrow => 1,
        TreeStyle::Shallow if options.copies <= copy_budget => MAX_FAN_OUT,
        TreeStyle::Shallow => copy_budget.clamp(4, MAX_FAN_OUT),
    }
}

/// Also sorts the trees by root, then by descending `copies`.
fn merge_identical_trees(mut trees: Vec<SpanningTree>) -> Vec<SpanningTree> {
    trees.sort_by(|a, b| (a.root, &a.parents).cmp(&(b.root, &b.parents)));
    trees.dedup_by(|later, first| {
        let is_same = later.parents == first.parents;
        first.copies += if is_same { later.copies } else { 0 };
        is_same
    });
    trees.sort_by_key(|tree| (tree.root, Reverse(tree.copies)));
    trees
}

/// Assigns the traffic between each pair of hosts to the pair's logical edges, first fit.
fn assign_routes(
    graph: &PhaseGraph,
    trees: &[SpanningTree],
    logical_edges: &[LogicalEdge],
) -> RouteMap {
    let host_count = graph.host_count;
    let mut unrouted = vec![0; host_count * host_count];
    for tree in trees {
        for (parent, child) in tree.edges() {
            unrouted[parent as usize * host_count + child as usize] += tree.copies;
        }
    }
    let mut routes = RouteMap::default();
    for LogicalEdge { edge, via } in logical_edges {
        let unrouted = &mut unrouted[edge.from as usize * host_count + edge.to as usize];
        let copies = edge.capacity.min(*unrouted);
        if copies == 0 {
            continue;
        }
        *unrouted -= copies;
        let mut path = [&[edge.from], &*via.to_path(), &[edge.to]].concat();
        if graph.is_reversed {
            path.reverse();
        }
        let pair_routes = routes.entry((edge.from, edge.to)).or_default();
        match pair_routes.iter_mut().find(|route| route.path == path) {
            Some(existing) => existing.copies += copies,
            None => pair_routes.push(HostRoute { path, copies }),
        }
    }
    routes
}

/// The number of tree copies on each link, divided by its capacity.
fn compute_link_times(graph: &PhaseGraph, routes: &RouteMap) -> Vec<Fraction> {
    let mut copies: FxHashMap<(u32, u32), i64> = FxHashMap::default();
    for route in routes.values().flatten() {
        for (&from, &to) in route.path.iter().tuple_windows() {
            let edge = if graph.is_reversed {
                (to, from)
            } else {
                (from, to)
            };
            *copies.entry(edge).or_default() += route.copies;
        }
    }
    let times = graph.edges.iter().map(|edge| {
        let copies = copies.get(&(edge.from, edge.to)).copied().unwrap_or(0);
        Fraction::new(copies.into(), edge.capacity.into())
    });
    times.collect()
}
