//! Finds violated cuts by maximum flow: checks that every host can receive the total supply.
//!
//! All hosts share one flow, as in Hao and Orlin's minimum-cut algorithm. After a host is checked
//! it becomes a source of unlimited supply, since any violation that involves it has been reported.
//! Augmenting paths to later hosts are therefore short.

/// A directed edge that can carry `capacity` trees.
#[derive(Clone, Copy, Debug)]
pub struct FlowEdge {
    pub from: u32,
    pub to: u32,
    pub capacity: i64,
}

/// Exceeds any real capacity, and can still be summed without overflow.
pub const UNLIMITED: i64 = 1 << 61;

const UNVISITED: u32 = u32::MAX;

/// A set of nodes that contains a host, and whose incoming capacity is `deficit` less than the
/// supply outside it.
pub struct ViolatedCut {
    pub nodes: Vec<u32>,
    pub deficit: i64,
}

/// The result is empty if and only if no violated cut contains one of `hosts`.
pub fn find_violated_cuts<H: IntoIterator<Item = usize>>(
    edges: &[FlowEdge],
    supply: Vec<i64>,
    hosts: H,
) -> impl Iterator<Item = ViolatedCut> + use<H> {
    let demand = supply.iter().sum();
    let mut flow = ResidualNetwork::new(edges, supply);
    (hosts.into_iter()).filter_map(move |host| flow.check_sink(host as u32, demand))
}

/// A residual arc, stored in the adjacency list of its head.
#[derive(Clone, Copy, Default)]
struct ResidualArc {
    from: u32,
    reverse_index: u32,
    capacity: i64,
}

struct ResidualNetwork {
    /// The start of each node's incoming arcs in `arcs` (compressed sparse row format).
    arc_offsets: Vec<usize>,
    arcs: Vec<ResidualArc>,
    supply: Vec<i64>,
    /// The distance from the sink, for the nodes in `visited`.
    levels: Vec<u32>,
    visited: Vec<u32>,
    /// Each node's first arc that may still lead to supply.
    current_arcs: Vec<usize>,
}

impl ResidualNetwork {
    fn new(edges: &[FlowEdge], supply: Vec<i64>) -> Self {
        let mut arc_offsets = vec![0; supply.len() + 1];
        for edge in edges {
            arc_offsets[edge.from as usize + 1] += 1;
            arc_offsets[edge.to as usize + 1] += 1;
        }
        for node in 0..supply.len() {
            arc_offsets[node + 1] += arc_offsets[node];
        }
        let mut current_arcs = arc_offsets.clone();
        let mut arcs = vec![ResidualArc::default(); 2 * edges.len()];
        for edge in edges {
            let [forward, backward] = [edge.to, edge.from].map(|node| {
                current_arcs[node as usize] += 1;
                current_arcs[node as usize] - 1
            });
            let make_arc = |from, reverse_index: usize, capacity| ResidualArc {
                from,
                reverse_index: reverse_index as u32,
                capacity,
            };
            arcs[forward] = make_arc(edge.from, backward, edge.capacity);
            arcs[backward] = make_arc(edge.to, forward, 0);
        }
        Self {
            arc_offsets,
            arcs,
            levels: vec![UNVISITED; supply.len()],
            supply,
            visited: Vec::new(),
            current_arcs,
        }
    }

    /// Runs Dinic's algorithm backward from `sink`, until the flow reaches `demand`.
    fn check_sink(&mut self, sink: u32, demand: i64) -> Option<ViolatedCut> {
        let mut deficit = demand - std::mem::take(&mut self.supply[sink as usize]);
        while deficit > 0 && self.build_level_graph(sink, deficit) {
            deficit -= self.push_blocking_flow(sink, deficit);
        }
        self.supply[sink as usize] = UNLIMITED;
        (deficit > 0).then(|| ViolatedCut {
            nodes: self.visited.clone(),
            deficit,
        })
    }

    /// Runs a breadth-first search up to the first level at which the supply found covers
    /// `deficit`. Returns whether it found any supply.
    fn build_level_graph(&mut self, sink: u32, deficit: i64) -> bool {
        for node in self.visited.drain(..) {
            self.levels[node as usize] = UNVISITED;
        }
        self.set_level(sink, 0);
        let (mut found_supply, mut layer) = (0i64, 0..1);
        while found_supply < deficit && !layer.is_empty() {
            for index in layer.clone() {
                let node = self.visited[index] as usize;
                for arc in self.arc_offsets[node]..self.arc_offsets[node + 1] {
                    let ResidualArc { from, capacity, .. } = self.arcs[arc];
                    if capacity > 0 && self.levels[from as usize] == UNVISITED {
                        self.set_level(from, self.levels[node] + 1);
                        found_supply = found_supply.saturating_add(self.supply[from as usize]);
                    }
                }
            }
            layer = layer.end..self.visited.len();
        }
        found_supply > 0
    }

    fn set_level(&mut self, node: u32, level: u32) {
        self.levels[node as usize] = level;
        self.current_arcs[node as usize] = self.arc_offsets[node as usize];
        self.visited.push(node);
    }

    /// Pushes up to `deficit` units to `sink` through the level graph, and returns the amount.
    fn push_blocking_flow(&mut self, sink: u32, deficit: i64) -> i64 {
        let max_level = self.levels[self.visited[self.visited.len() - 1] as usize];
        let mut path: Vec<usize> = Vec::new();
        let mut pushed = 0;
        while pushed < deficit {
            let node = path.last().map_or(sink, |&arc| self.arcs[arc].from) as usize;
            if self.supply[node] > 0 {
                let amount = self.augment_path(&mut path, self.supply[node].min(deficit - pushed));
                if self.supply[node] != UNLIMITED {
                    self.supply[node] -= amount;
                }
                pushed += amount;
            } else if let Some(arc) = self.find_admissible_arc(node, max_level) {
                path.push(arc);
            } else if path.pop().is_some() {
                self.levels[node] = UNVISITED;
            } else {
                break;
            }
        }
        pushed
    }

    fn find_admissible_arc(&mut self, node: usize, max_level: u32) -> Option<usize> {
        let next_level = self.levels[node] + 1;
        if next_level > max_level {
            return None;
        }
        let arc = (self.current_arcs[node]..self.arc_offsets[node + 1]).find(|&arc| {
            let ResidualArc { from, capacity, .. } = self.arcs[arc];
            capacity > 0 && self.levels[from as usize] == next_level
        })?;
        self.current_arcs[node] = arc;
        Some(arc)
    }

    /// Pushes up to `max_amount` along `path`, and truncates `path` at its first saturated arc.
    fn augment_path(&mut self, path: &mut Vec<usize>, max_amount: i64) -> i64 {
        let amount = (path.iter().map(|&arc| self.arcs[arc].capacity)).fold(max_amount, i64::min);
        for &arc in path.iter() {
            let reverse_index = self.arcs[arc].reverse_index as usize;
            self.arcs[arc].capacity -= amount;
            self.arcs[reverse_index].capacity += amount;
        }
        if let Some(saturated) = path.iter().position(|&arc| self.arcs[arc].capacity == 0) {
            path.truncate(saturated);
        }
        amount
    }
}
