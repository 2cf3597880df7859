//! A directed graph of network links.

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;

/// A host or a switch.
pub type Vertex = usize;

/// Each direction counts as one link.
const MAX_LINKS: usize = 1 << 21;

/// The bandwidth and latency of one direction of a link.
#[derive(Clone, Copy, Debug)]
pub struct LinkProperties {
    /// Bytes per second.
    pub bandwidth: f64,
    /// Seconds.
    pub latency: f64,
}

#[derive(Clone, Debug, Default)]
pub struct LinkGraph {
    pub links: Vec<(Vertex, Vertex, LinkProperties)>,
    link_indices: FxHashMap<[u32; 2], u32>,
}

impl LinkGraph {
    /// Adds a directed link. Parallel links are merged by summing their bandwidths.
    pub fn add_link(&mut self, from: Vertex, to: Vertex, properties: LinkProperties) -> Result<()> {
        let link_count = self.links.len();
        ensure!(
            link_count < MAX_LINKS,
            "the network exceeds the limit of {MAX_LINKS} links"
        );
        let index =
            *(self.link_indices.entry([from as u32, to as u32])).or_insert(link_count as u32);
        match self.links.get_mut(index as usize) {
            Some((_, _, parallel)) => parallel.bandwidth += properties.bandwidth,
            None => self.links.push((from, to, properties)),
        }
        Ok(())
    }

    /// Adds a link in both directions, unless it exists.
    pub fn add_duplex_link(
        &mut self,
        first: Vertex,
        second: Vertex,
        properties: LinkProperties,
    ) -> Result<()> {
        if self.find_link(first, second).is_none() {
            self.add_link(first, second, properties)?;
            self.add_link(second, first, properties)?;
        }
        Ok(())
    }

    /// Returns the link's index in `links`.
    pub fn find_link(&self, from: Vertex, to: Vertex) -> Option<usize> {
        let index = self.link_indices.get(&[from as u32, to as u32])?;
        Some(*index as usize)
    }
}
