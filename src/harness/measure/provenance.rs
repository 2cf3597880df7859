//! The provenance file: the software, hosts and settings of a launch.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::collectives::layout::LayoutSize;
use crate::harness::suite::MeasurementSettings;
use crate::util::files;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    /// File format version.
    pub version: u32,
    #[serde(rename = "colltune")]
    pub colltune_version: String,
    pub job: String,
    /// Start time in RFC 3339 format.
    pub started: String,
    /// The MPI library and its version, as in the `library` column.
    pub library: String,
    /// As in the `system` column.
    #[serde(default)]
    pub system: String,
    #[serde(rename = "shape")]
    pub layout: LayoutSize,
    pub hosts: Vec<HostProvenance>,
    pub settings: MeasurementSettings,
    /// Upper bound on the difference between two ranks' clocks; 0 if all ranks share a clock.
    pub clock_error_ns: f64,
    /// Clock resolution.
    pub clock_tick_ns: f64,
    /// Overhead of one clock read, which is included in every measured time.
    pub clock_read_ns: f64,
    /// Whether ranks outnumbered cores on some machine.
    pub oversubscribed: bool,
    /// Why energy was not measured, and the remedy.
    pub energy_missing: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostProvenance {
    pub name: String,
    pub ranks: Vec<usize>,
    /// The CPU affinity list of each rank, such as `0-3,8`.
    pub cpus: Vec<String>,
    /// The counters whose sum is this host's energy.
    pub energy_counters: Vec<String>,
}

impl Provenance {
    pub const VERSION: u32 = 1;

    pub fn read(path: &Path) -> Result<Self> {
        files::parse_versioned(&files::read_text(path)?, Self::VERSION)
    }
}
