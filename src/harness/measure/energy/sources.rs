//! Lists the sources of a node's energy counters by priority.

use std::path::Path;

use anyhow::Result;

use super::counter::EnergyCounter;
use super::{hwmon, sysfs};

/// An interface to a node's energy counters. Sources overlap, so only one is used.
pub struct EnergySource {
    /// Returns no counter if the node lacks this source, and an error if it is unusable.
    pub find: fn(&Path) -> Result<Vec<EnergyCounter>>,
    pub coverage: CounterCoverage,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CounterCoverage {
    CpusAndGpus,
    Cpus,
    Unknown,
}

/// In order of preference.
#[rustfmt::skip]
pub const SOURCES: &[EnergySource] = &[
    EnergySource { find: sysfs::find_cray_counter, coverage: CounterCoverage::CpusAndGpus },
    EnergySource { find: sysfs::find_rapl_counters, coverage: CounterCoverage::Cpus },
    EnergySource { find: hwmon::find_amd_sockets, coverage: CounterCoverage::Cpus },
    EnergySource { find: hwmon::find_grace_modules, coverage: CounterCoverage::CpusAndGpus },
    EnergySource { find: hwmon::find_grace_sockets, coverage: CounterCoverage::Cpus },
    EnergySource { find: hwmon::find_node_meter, coverage: CounterCoverage::CpusAndGpus },
    EnergySource { find: hwmon::find_other_counters, coverage: CounterCoverage::Unknown },
];
