//! Parses and validates the `[network]` table of a simulated site's TOML file.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Deserializer, Serialize};
use strum::{Display, VariantArray};

use super::file_topology::FileTopology;
use super::quantity::{Bandwidth, Blocking, Bytes, Seconds};
use crate::util::suggest;
use crate::util::toml_document::{TomlDocument, deserialize_scalar};

pub const MAX_NODES: usize = 1 << 16;

/// The `[network]` table.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NetworkModel {
    pub(super) shape: String,
    /// Per link and direction, unless a topology file specifies it.
    pub bandwidth: Option<Bandwidth>,
    /// Per link.
    #[serde(default)]
    pub latency: Seconds,
    /// The largest message that is sent before its receive is posted.
    pub eager_limit: Option<Bytes>,
    /// Defaults to the job's node count.
    #[serde(rename = "nodes")]
    pub node_count: Option<usize>,
    pub allocation: Option<NodeAllocation>,
    pub seed: Option<u64>,
    pub nodes_per_switch: Option<usize>,
    pub blocking: Option<Blocking>,
    pub switches_per_group: Option<usize>,
    #[serde(rename = "sites")]
    pub site_count: Option<usize>,
    pub dimensions: Option<Vec<usize>>,
    #[serde(rename = "uplinks")]
    pub uplink_count: Option<usize>,
    pub uplink_bandwidth: Option<Bandwidth>,
    pub uplink_latency: Option<Seconds>,
}

/// Which of the machine's nodes a job gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Display, VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum NodeAllocation {
    /// The first nodes.
    Packed,
    /// A random sample determined by `seed`, in ascending order.
    Scattered,
}

impl<'de> Deserialize<'de> for NodeAllocation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, |name| {
            suggest::parse_enum_variant("allocation", name)
        })
    }
}

/// The parameterized network families.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum NetworkShape {
    Switch,
    FatTree,
    Torus,
    Dragonfly,
    Sites,
}

#[derive(Clone, Debug)]
pub(super) enum NetworkSource {
    Shape(NetworkShape),
    File(Arc<FileTopology>),
}

impl Default for NetworkSource {
    fn default() -> Self {
        Self::Shape(NetworkShape::Switch)
    }
}

impl NetworkModel {
    pub(super) fn resolve_source(&mut self, profile: &TomlDocument) -> Result<NetworkSource> {
        let shape = suggest::parse_enum_variant("shape", &self.shape.replace(['_', ' '], "-"));
        let path = profile.resolve_path(&self.shape);
        match shape {
            Ok(shape) => Ok(NetworkSource::Shape(shape)),
            Err(error) if !self.shape.contains(['.', '/']) && !path.is_file() => Err(error),
            Err(_) => {
                let file = FileTopology::read(&path, self.bandwidth, self.latency)?;
                self.shape = std::path::absolute(path)?.display().to_string();
                Ok(NetworkSource::File(Arc::new(file)))
            }
        }
    }

    pub(super) fn torus_node_count(&self) -> Option<usize> {
        let sizes = self.dimensions.as_ref()?.iter();
        Some(sizes.fold(1, |product, &size| size.saturating_mul(product)))
    }

    pub(super) fn validate(&self, source: &NetworkSource) -> Result<()> {
        let shape = match source {
            NetworkSource::Shape(shape) => Some(*shape),
            NetworkSource::File(_) => None,
        };
        ensure!(
            shape.is_none() || self.bandwidth.is_some(),
            "`network.bandwidth` is missing; specify a value such as \"12.5GB/s\""
        );
        self.check_keys_apply(shape)?;
        let torus_node_count = self.torus_node_count();
        for (key, count) in [
            ("nodes", self.node_count),
            ("nodes_per_switch", self.nodes_per_switch),
            ("switches_per_group", self.switches_per_group),
            ("sites", self.site_count),
            ("uplinks", self.uplink_count),
            ("dimensions", torus_node_count),
        ] {
            if let Some(count) = count.filter(|count| !(1..=MAX_NODES).contains(count)) {
                bail!("`network.{key}` evaluates to {count}; it must be from 1 to {MAX_NODES}");
            }
        }
        if let Some((node_count, product)) = self.node_count.zip(torus_node_count) {
            ensure!(
                node_count == product,
                "`network.nodes` is {node_count}, but the product of `network.dimensions` is {product}"
            );
        }
        ensure!(
            self.allocation != Some(NodeAllocation::Scattered)
                || shape.is_none()
                || self.node_count.or(torus_node_count).is_some(),
            "a scattered allocation needs `network.nodes`, the size of the machine"
        );
        Ok(())
    }

    /// Rejects keys of other shapes, which would otherwise be silently ignored.
    fn check_keys_apply(&self, shape: Option<NetworkShape>) -> Result<()> {
        use NetworkShape::*;
        #[rustfmt::skip]
        let keys: [(_, _, &[NetworkShape]); _] = [
            ("nodes", self.node_count.is_some(), NetworkShape::VARIANTS),
            ("nodes_per_switch", self.nodes_per_switch.is_some(), &[FatTree, Dragonfly]),
            ("blocking", self.blocking.is_some(), &[FatTree]),
            ("switches_per_group", self.switches_per_group.is_some(), &[Dragonfly]),
            ("sites", self.site_count.is_some(), &[Sites]),
            ("dimensions", self.dimensions.is_some(), &[Torus]),
            ("uplinks", self.uplink_count.is_some(), &[FatTree, Dragonfly]),
            ("uplink_bandwidth", self.uplink_bandwidth.is_some(), &[Dragonfly, Sites]),
            ("uplink_latency", self.uplink_latency.is_some(), &[FatTree, Dragonfly, Sites]),
        ];
        for (key, is_set, shapes) in keys {
            ensure!(
                !is_set || shape.is_some_and(|shape| shapes.contains(&shape)),
                "`network.{key}` does not apply to the shape `{}`, only to: {}",
                self.shape,
                itertools::join(shapes, ", ")
            );
        }
        Ok(())
    }
}
