//! Serializes the JSON file that `synthesize --out` writes.

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::ser::SerializeSeq;
use serde::{Serialize, Serializer};

use super::{PhaseSolution, combine_sequential_algbw};
use crate::collectives::collective::Collective;
use crate::collectives::synthesis::{Fraction, TreePacking};
use crate::collectives::topology::Topology;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct TreesFile<'a> {
    version: u32,
    collective: Collective,
    unit: &'static str,
    algbw: String,
    bound: String,
    k: i64,
    bottleneck: Vec<&'a str>,
    /// The first phase of an all-reduce.
    #[serde(skip_serializing_if = "Option::is_none")]
    reduce_scatter_trees: Option<TreeList<'a>>,
    trees: TreeList<'a>,
}

/// Serialized one tree at a time, because there can be millions of routes.
struct TreeList<'a> {
    names: &'a [String],
    packing: &'a TreePacking,
}

#[derive(Serialize)]
struct TreeRecord<'a> {
    root: &'a str,
    #[serde(rename = "share")]
    fraction: FractionString,
    routes: Vec<RouteRecord<'a>>,
}

#[derive(Serialize)]
struct RouteRecord<'a> {
    path: Vec<&'a str>,
    #[serde(rename = "share")]
    fraction: FractionString,
}

struct FractionString(Fraction);

pub fn serialize_trees(
    topology: &Topology,
    collective: Collective,
    solutions: &[PhaseSolution],
) -> Result<Vec<u8>> {
    let names = topology.names();
    let (last, earlier) = solutions.split_last().expect("a collective has a phase");
    let cut = last.bottleneck.nodes.iter();
    let mut json = serde_json::to_vec(&TreesFile {
        version: VERSION,
        collective,
        unit: "GB/s",
        algbw: combine_sequential_algbw(solutions.iter().map(|solution| solution.packing.algbw))
            .to_string(),
        bound: combine_sequential_algbw(solutions.iter().map(|solution| solution.bottleneck.algbw))
            .to_string(),
        k: last.packing.copies_per_root,
        bottleneck: cut.map(|&node| names[node as usize].as_str()).collect(),
        reduce_scatter_trees: (earlier.first())
            .map(|PhaseSolution { packing, .. }| TreeList { names, packing }),
        trees: TreeList {
            names,
            packing: &last.packing,
        },
    })?;
    json.push(b'\n');
    Ok(json)
}

impl Serialize for TreeList<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let get_name = |&node: &u32| self.names[node as usize].as_str();
        let total_copies = self.packing.copies_per_root;
        let to_fraction =
            |copies: i64| FractionString(Fraction::new(copies.into(), total_copies.into()));
        // Each host pair's routes are consumed in order.
        let mut remaining_routes: FxHashMap<_, _> = self.packing.routes.clone();
        let mut sequence = serializer.serialize_seq(None)?;
        for tree in &self.packing.trees {
            let mut routes = Vec::with_capacity(tree.parents.len());
            for &child in &tree.list_breadth_first()[1..] {
                let mut unrouted = tree.copies;
                let pair_routes = remaining_routes.get_mut(&(tree.parents[child as usize], child));
                for route in pair_routes.into_iter().flatten() {
                    let copies = route.copies.min(unrouted);
                    if copies > 0 {
                        (route.copies, unrouted) = (route.copies - copies, unrouted - copies);
                        let path = route.path.iter().map(get_name).collect();
                        let fraction = to_fraction(copies);
                        routes.push(RouteRecord { path, fraction });
                    }
                }
            }
            sequence.serialize_element(&TreeRecord {
                root: get_name(&tree.root),
                fraction: to_fraction(tree.copies),
                routes,
            })?;
        }
        sequence.end()
    }
}

impl Serialize for FractionString {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}
