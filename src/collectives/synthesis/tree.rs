//! A weighted spanning tree of hosts, stored as a parent array.

use itertools::Itertools;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The parent of a host that is not yet in a partial tree.
pub const UNREACHED: u32 = u32::MAX;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpanningTree {
    pub root: u32,
    /// The tree's weight: it carries the root's data in proportion to `copies`.
    pub copies: i64,
    /// Each host's parent. The root is its own parent.
    #[serde(
        serialize_with = "serialize_parents",
        deserialize_with = "deserialize_parents"
    )]
    pub parents: Vec<u32>,
}

impl SpanningTree {
    /// The (parent, child) pairs.
    pub fn edges(&self) -> impl Iterator<Item = (u32, u32)> {
        let edges = self.parents.iter().copied().zip(0..);
        edges.filter(|&(_, child)| child != self.root)
    }

    /// The hosts reachable from the root, in breadth-first order. Siblings are contiguous.
    pub fn list_breadth_first(&self) -> Vec<u32> {
        const NONE: u32 = u32::MAX;
        let mut first_child = vec![NONE; self.parents.len()];
        let mut next_sibling = first_child.clone();
        for (parent, child) in self.edges() {
            next_sibling[child as usize] =
                std::mem::replace(&mut first_child[parent as usize], child);
        }
        let mut order = vec![self.root];
        let mut visited_count = 0;
        while let Some(&parent) = order.get(visited_count) {
            let mut child = first_child[parent as usize];
            while child != NONE {
                order.push(child);
                child = next_sibling[child as usize];
            }
            visited_count += 1;
        }
        order
    }

    /// The number of edges from the root to the deepest host.
    pub fn depth(&self) -> usize {
        let deepest = self.list_breadth_first().pop().unwrap_or(self.root);
        self.path_to_root(deepest).count() - 1
    }

    /// Yields `host` and then its ancestors.
    pub(super) fn path_to_root(&self, host: u32) -> impl Iterator<Item = u32> {
        let parent = |&host: &u32| (host != self.root).then(|| self.parents[host as usize]);
        std::iter::successors(Some(host), parent)
    }

    /// Reduces the weight to `copies`, and returns any remainder as a separate tree.
    pub(super) fn split_off(&mut self, copies: i64) -> Option<Self> {
        let remainder = std::mem::replace(&mut self.copies, copies) - copies;
        (remainder > 0).then(|| Self {
            copies: remainder,
            ..self.clone()
        })
    }
}

/// Writes one string, since pretty-printed JSON would put each array element on its own line.
fn serialize_parents<S: Serializer>(parents: &[u32], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&parents.iter().join(" "))
}

fn deserialize_parents<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u32>, D::Error> {
    let line = String::deserialize(deserializer)?;
    let parents = line.split_whitespace().map(str::parse);
    (parents.collect::<Result<_, _>>())
        .map_err(|_| de::Error::custom("`parents` must be space-separated host indices"))
}
