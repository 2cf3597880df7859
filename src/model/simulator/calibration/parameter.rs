//! The machine parameters that calibration can fit.

use std::str::FromStr;

use strum::{Display, VariantArray};

use crate::model::simulator::MachineModel;
use crate::model::simulator::quantity::{Bandwidth, Seconds};
use crate::util::suggest;

/// A key of a site file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
pub enum MachineParameter {
    #[strum(to_string = "network.bandwidth")]
    Bandwidth,
    #[strum(to_string = "network.latency")]
    Latency,
    #[strum(to_string = "network.uplink_bandwidth")]
    UplinkBandwidth,
    #[strum(to_string = "network.uplink_latency")]
    UplinkLatency,
    #[strum(to_string = "node.bandwidth")]
    NodeBandwidth,
    #[strum(to_string = "node.latency")]
    NodeLatency,
    #[strum(to_string = "node.memory_bandwidth")]
    MemoryBandwidth,
    #[strum(to_string = "node.overhead")]
    Overhead,
    #[strum(to_string = "node.reduce_bandwidth")]
    ReduceBandwidth,
    #[strum(to_string = "node.copy_bandwidth")]
    CopyBandwidth,
}

/// The initial value of a cost that is zero in the site file, since the solver scales costs.
const INITIAL_SECONDS: f64 = 20e-9;
const INITIAL_SECONDS_PER_BYTE: f64 = 1.0 / 100e9;

impl MachineParameter {
    /// Excludes a topology file's links, and the optional link parameters that `model` leaves
    /// unset.
    pub(super) fn list_fittable(model: &MachineModel) -> impl Iterator<Item = Self> {
        Self::VARIANTS
            .iter()
            .copied()
            .filter(|parameter| match parameter {
                Self::Bandwidth | Self::Latency => !model.is_from_topology_file(),
                Self::UplinkBandwidth | Self::UplinkLatency | Self::MemoryBandwidth => {
                    parameter.get_cost(model) > 0.0
                }
                _ => true,
            })
    }

    pub(super) fn is_link_parameter(self) -> bool {
        !matches!(
            self,
            Self::Overhead | Self::ReduceBandwidth | Self::CopyBandwidth
        )
    }

    fn is_duration(self) -> bool {
        use MachineParameter::*;
        matches!(self, Latency | UplinkLatency | NodeLatency | Overhead)
    }

    /// Formats the value in the syntax of a site file.
    pub fn format_value(self, model: &MachineModel) -> String {
        match self.get_cost(model) {
            cost if self.is_duration() => Seconds(cost).into(),
            0.0 => "unlimited".into(),
            cost => Bandwidth(1.0 / cost).into(),
        }
    }

    /// Seconds, or seconds per byte. A simulated latency is piecewise linear in these costs.
    pub(super) fn get_cost(self, model: &MachineModel) -> f64 {
        let (network, node) = (&model.network, &model.node);
        let per_byte = |bandwidth: Option<Bandwidth>| bandwidth.map_or(0.0, |rate| 1.0 / rate.0);
        match self {
            Self::Bandwidth => per_byte(network.bandwidth),
            Self::Latency => network.latency.0,
            Self::UplinkBandwidth => per_byte(network.uplink_bandwidth),
            Self::UplinkLatency => network.uplink_latency.unwrap_or_default().0,
            Self::NodeBandwidth => per_byte(Some(node.bandwidth)),
            Self::NodeLatency => node.latency.0,
            Self::MemoryBandwidth => per_byte(node.memory_bandwidth),
            Self::Overhead => node.overhead.0,
            Self::ReduceBandwidth => per_byte(node.reduce_bandwidth),
            Self::CopyBandwidth => per_byte(node.copy_bandwidth),
        }
    }

    pub(super) fn get_initial_cost(self, model: &MachineModel) -> f64 {
        match self.get_cost(model) {
            0.0 if self.is_duration() => INITIAL_SECONDS,
            0.0 => INITIAL_SECONDS_PER_BYTE,
            cost => cost,
        }
    }

    pub(super) fn set_cost(self, model: &mut MachineModel, cost: f64) {
        let (network, node) = (&mut model.network, &mut model.node);
        let bandwidth = (cost > 0.0).then(|| Bandwidth((1.0 / cost).max(1.0)));
        match self {
            Self::Bandwidth => network.bandwidth = bandwidth,
            Self::Latency => network.latency = Seconds(cost),
            Self::UplinkBandwidth => network.uplink_bandwidth = bandwidth,
            Self::UplinkLatency => network.uplink_latency = Some(Seconds(cost)),
            Self::NodeBandwidth => node.bandwidth = bandwidth.unwrap_or(node.bandwidth),
            Self::NodeLatency => node.latency = Seconds(cost),
            Self::MemoryBandwidth => node.memory_bandwidth = bandwidth,
            Self::Overhead => node.overhead = Seconds(cost),
            Self::ReduceBandwidth => node.reduce_bandwidth = bandwidth,
            Self::CopyBandwidth => node.copy_bandwidth = bandwidth,
        }
    }
}

impl FromStr for MachineParameter {
    type Err = anyhow::Error;

    fn from_str(key: &str) -> anyhow::Result<Self> {
        suggest::parse_enum_variant("parameter", key)
    }
}
