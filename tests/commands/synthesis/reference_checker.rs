//! Validates a trees file against its topology, independently of the library's code.

use std::collections::HashMap;

use itertools::Itertools;
use num_rational::Ratio;
use serde_json::Value;

pub type Rational = Ratio<i128>;

pub fn parse_rational(value: &Value) -> Rational {
    value.as_str().unwrap().parse().unwrap()
}

fn as_array(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// A topology, with links reversed if data flows toward the roots.
pub struct ReferenceChecker {
    node_indices: HashMap<Value, usize>,
    host_count: usize,
    roots: Vec<usize>,
    links: HashMap<(usize, usize), Rational>,
    is_inward: bool,
}

impl ReferenceChecker {
    /// A rooted collective has the first host as its root.
    pub fn new(topology: &Value, collective: &str) -> Self {
        let (compute, switches) = (
            as_array(&topology["compute"]),
            as_array(&topology["switches"]),
        );
        let node_indices: HashMap<_, _> =
            compute.iter().chain(switches).cloned().zip(0..).collect();
        let is_inward = collective.starts_with("reduce");
        let links = as_array(&topology["links"]).iter().map(|link| {
            let (from, to) = (node_indices[&link[0]], node_indices[&link[1]]);
            (
                if is_inward { (to, from) } else { (from, to) },
                parse_rational(&link[2]),
            )
        });
        let is_rooted = matches!(collective, "bcast" | "reduce");
        Self {
            links: links.into_grouping_map().sum(),
            node_indices,
            host_count: compute.len(),
            roots: (0..if is_rooted { 1 } else { compute.len() }).collect(),
            is_inward,
        }
    }

    /// For every node set that contains a root and omits a host: the bandwidths of its outgoing
    /// links, and its root count.
    fn enumerate_cuts(&self) -> impl Iterator<Item = (Vec<Rational>, i128)> {
        (0..1usize << self.node_indices.len()).filter_map(|set| {
            let contains = |node: usize| set >> node & 1 == 1;
            let root_count = self.roots.iter().filter(|&&root| contains(root)).count();
            let leaving =
                (self.links.iter()).filter(|((from, to), _)| contains(*from) && !contains(*to));
            (root_count > 0 && !(0..self.host_count).all(contains))
                .then(|| (leaving.map(|(_, &rate)| rate).collect(), root_count as i128))
        })
    }

    pub fn compute_optimum(&self) -> Rational {
        let rates = (self.enumerate_cuts())
            .map(|(links, root_count)| links.iter().sum::<Rational>() / root_count);
        rates.min().unwrap() * self.roots.len() as i128
    }

    /// The optimum with `per_root` equally weighted trees per root. A cut carries `n` trees at the
    /// n-th highest quotient of its bandwidths divided by 1, 2, 3... (the D'Hondt method).
    pub fn compute_integral_optimum(&self, per_root: i128) -> Rational {
        let rates = self.enumerate_cuts().map(|(links, root_count)| {
            let tree_count = root_count * per_root;
            let quotients = links
                .iter()
                .map(|&rate| (1..).map(move |divisor| rate / divisor));
            let mut descending = quotients.kmerge_by(|a: &Rational, b| a > b);
            descending.nth(tree_count as usize - 1).unwrap()
        });
        rates.min().unwrap() * per_root * self.roots.len() as i128
    }

    /// Asserts that the trees span the hosts, carry all data and overload no link at `algbw`.
    /// Returns the maximum depth.
    pub fn assert_valid_trees(&self, trees: &Value, algbw: Rational) -> usize {
        let mut fractions: HashMap<usize, Rational> = HashMap::new();
        let mut loads = HashMap::new();
        let mut max_depth = 0;
        for tree in as_array(trees) {
            let (root, fraction) = (
                self.node_indices[&tree["root"]],
                parse_rational(&tree["share"]),
            );
            *fractions.entry(root).or_default() += fraction;
            let routes = as_array(&tree["routes"]).iter();
            let pairs = routes.map(|route| self.add_route_load(route, &mut loads));
            let pairs = pairs.into_grouping_map().sum();
            assert!(pairs.values().all(|&sum| sum == fraction), "{tree}");
            assert_eq!(pairs.len(), self.host_count - 1, "{tree}");
            let parents: HashMap<_, _> = pairs.keys().map(|&(from, to)| (to, from)).collect();
            for host in 0..self.host_count {
                let ancestors =
                    std::iter::successors(Some(host), |node| parents.get(node).copied());
                let depth = ancestors
                    .take(self.host_count)
                    .position(|node| node == root);
                max_depth = max_depth.max(depth.expect("the tree spans"));
            }
        }
        let expected = self.roots.iter().map(|&root| (root, Rational::from(1)));
        assert_eq!(fractions, expected.collect());
        for (link, load) in loads {
            let rate = load * algbw / self.roots.len() as i128;
            assert!(rate <= self.links[&link], "{link:?} carries {rate}");
        }
        max_depth
    }

    /// Adds a route to `loads`, and returns its endpoints and its fraction of the data.
    fn add_route_load(
        &self,
        route: &Value,
        loads: &mut HashMap<(usize, usize), Rational>,
    ) -> ((usize, usize), Rational) {
        let mut path = as_array(&route["path"])
            .iter()
            .map(|name| self.node_indices[name])
            .collect_vec();
        if self.is_inward {
            path.reverse();
        }
        let hosts = path.iter().positions(|&node| node < self.host_count);
        assert_eq!(hosts.collect_vec(), [0, path.len() - 1], "{route}");
        let fraction = parse_rational(&route["share"]);
        assert!(
            fraction > Rational::from(0) && path.iter().all_unique(),
            "{route}"
        );
        for link in path.iter().copied().tuple_windows() {
            *loads.entry(link).or_default() += fraction;
        }
        ((path[0], path[path.len() - 1]), fraction)
    }
}
