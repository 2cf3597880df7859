//! Parses and validates the machine model in a simulated site's TOML file.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, Serialize};
use strum::{Display, VariantArray};

use super::network_model::{MAX_NODES, NetworkModel, NetworkSource};
use super::quantity::{Bandwidth, Seconds, Watts};
use super::regular_network::RegularNetwork;
use crate::util::suggest;
use crate::util::toml_document::{TomlDocument, deserialize_scalar};

macro_rules! profiles {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../jobs/simulated/", $name, ".toml")))),*]
    };
}

/// The name and TOML text of each built-in profile.
pub const BUILTIN_MACHINES: &[(&str, &str)] = profiles!(
    "nurion",
    "switch",
    "fat-tree",
    "torus",
    "dragonfly",
    "two-sites"
);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachineModel {
    kind: SimulatedKind,
    pub(super) network: NetworkModel,
    #[serde(default)]
    pub(super) node: NodeModel,
    pub(super) power: Option<PowerModel>,
    /// The resolved `network.shape`.
    #[serde(skip)]
    pub(super) network_source: NetworkSource,
}

#[derive(Clone, Copy, Debug, Serialize, Display, VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum SimulatedKind {
    Simulated,
}

impl<'de> Deserialize<'de> for SimulatedKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, |name| {
            suggest::parse_enum_variant("kind of simulated site", name)
        })
    }
}

/// The `[node]` table.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeModel {
    /// Per rank and direction, for intra-node messages.
    pub bandwidth: Bandwidth,
    /// Per intra-node message.
    pub latency: Seconds,
    /// Shared by all of a node's intra-node messages.
    pub memory_bandwidth: Option<Bandwidth>,
    /// CPU time per inter-node message, at both the sender and the receiver.
    pub overhead: Seconds,
    /// Output bytes per second and rank.
    pub reduce_bandwidth: Option<Bandwidth>,
    pub copy_bandwidth: Option<Bandwidth>,
    /// The time that a sleeping rank takes to notice a message.
    pub wake_up: Seconds,
}

impl Default for NodeModel {
    fn default() -> Self {
        Self {
            bandwidth: Bandwidth(10e9),
            latency: Seconds(200e-9),
            memory_bandwidth: None,
            overhead: Seconds(0.0),
            reduce_bandwidth: None,
            copy_bandwidth: None,
            wake_up: Seconds(0.0),
        }
    }
}

/// The `[power]` table. All other values are added to `idle`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PowerModel {
    /// Per node.
    pub idle: Watts,
    /// Per rank that is reducing, copying or processing a message.
    pub working: Watts,
    /// Per rank that is busy-waiting in the call.
    pub spinning: Watts,
    pub sleeping: Watts,
    /// Per link and direction, while it transmits.
    pub link: Watts,
}

impl MachineModel {
    /// Reads a site file, or the built-in profile `name`.
    pub fn load(name: &Path) -> Result<Self> {
        Self::parse(&TomlDocument::load_file_or_builtin(
            "simulated site",
            name,
            BUILTIN_MACHINES,
        )?)
    }

    pub fn parse(profile: &TomlDocument) -> Result<Self> {
        let mut model: Self = profile.parse()?;
        let origin = || profile.origin.display().to_string();
        model.network_source = model.network.resolve_source(profile).with_context(origin)?;
        model
            .network
            .validate(&model.network_source)
            .with_context(origin)?;
        if let NetworkSource::Shape(shape) = model.network_source {
            RegularNetwork::new(shape, &model.network, 1).with_context(origin)?;
        }
        Ok(model)
    }

    /// Serializes the model. A topology file's path is absolute, so the result is relocatable.
    pub fn to_toml(&self) -> Result<String> {
        Ok(toml::to_string(self)?)
    }

    /// The maximum node count of a job.
    pub fn max_node_count(&self) -> usize {
        self.machine_node_count().unwrap_or(MAX_NODES)
    }

    pub fn is_from_topology_file(&self) -> bool {
        matches!(self.network_source, NetworkSource::File(_))
    }

    /// The idle power of one node, if the site has a power model.
    pub fn idle_watts(&self) -> Option<f64> {
        self.power.as_ref().map(|power| power.idle.0)
    }

    /// The machine's node count, or `None` if it is sized to each job.
    pub fn machine_node_count(&self) -> Option<usize> {
        match &self.network_source {
            NetworkSource::File(file) => Some(file.host_count()),
            NetworkSource::Shape(_) => self.network.node_count.or(self.network.torus_node_count()),
        }
    }
}
