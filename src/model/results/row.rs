//! Defines cells, tasks and result rows.

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use super::Subject;
use crate::collectives::algorithm_id::AlgorithmId;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::{Objective, Source};
use crate::model::workloads::WorkloadMetrics;

/// The default arrival pattern.
pub const BALANCED: &str = "balanced";

/// The memory type that an empty [`Cell::memory`] denotes.
pub const HOST_MEMORY: &str = "host";

/// Marks a row whose energy excludes the CPUs. The energy objectives ignore such rows.
pub const GPU_ONLY_ENERGY_NOTE: &str = "energy is the GPUs' alone";

/// A subject, layout, message size and set of conditions. Algorithms are compared within a cell.
///
/// The conditions are free-form, because results files may hold any value. Empty means unknown.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Cell {
    #[serde(rename = "collective")]
    pub subject: Subject,
    #[serde(rename = "shape")]
    pub layout: LayoutSize,
    /// The size of the vector for allreduce, reduce, bcast and reduce_scatter; otherwise of one
    /// rank's block.
    pub bytes: u64,
    /// The arrival pattern, such as `balanced` or `one-late:5ms`.
    pub arrival: String,
    pub datatype: String,
    pub op: String,
    /// The mapping of ranks to nodes and cores.
    pub placement: String,
    /// `rewritten` before each call, or left `warm`.
    pub buffers: String,
    /// The buffers' memory type: `device`, `managed`, or empty for host memory.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub memory: String,
}

impl Cell {
    /// Creates a cell with balanced arrivals and no other conditions.
    pub fn new(subject: impl Into<Subject>, layout: LayoutSize, bytes: u64) -> Self {
        Self {
            subject: subject.into(),
            layout,
            bytes,
            arrival: BALANCED.to_owned(),
            datatype: String::new(),
            op: String::new(),
            placement: String::new(),
            buffers: String::new(),
            memory: String::new(),
        }
    }
}

/// One algorithm in one cell: the unit of work that a site measures.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Task {
    pub cell: Cell,
    pub algorithm: AlgorithmId,
}

/// The outcome of a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Ok,
    /// The output was incorrect, which excludes the algorithm from the table.
    Wrong,
    Timeout,
    Crashed,
    /// The algorithm cannot run in this cell, or the library would substitute another.
    Unsupported,
    /// No latency was measured, for any other reason.
    Failed,
}

/// One row of a results file. A missing metric is `None`, and `note` gives the reason.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub task: Task,
    pub status: Status,
    pub source: Source,
    /// Last finish minus last arrival. All times are medians over the repetitions.
    pub latency_us: Option<f64>,
    /// The 95% confidence interval of the median latency.
    pub latency_low_us: Option<f64>,
    pub latency_high_us: Option<f64>,
    /// Last finish minus first arrival.
    pub run_time_us: Option<f64>,
    /// Mean time in the call over all ranks.
    pub elapsed_us: Option<f64>,
    /// Last arrival minus first arrival, as measured.
    pub skew_us: Option<f64>,
    pub repetition_count: Option<u32>,
    /// Repetitions discarded because a rank missed the synchronized start time.
    pub missed_start_count: Option<u32>,
    /// The energy of one call, summed over all nodes.
    pub energy_j: Option<f64>,
    pub power_w: Option<f64>,
    pub idle_power_w: Option<f64>,
    /// The time to transfer a cache line between two ranks of a node, probed during the
    /// measurement.
    pub core_to_core_latency_ns: Option<f64>,
    /// The lower bound on time from the site's topology, divided by the latency.
    pub bound_efficiency: Option<f64>,
    /// The MPI library and its version.
    pub library: String,
    /// The [system description](crate::runtime::system) as text; empty if unknown.
    pub system: String,
    pub job: String,
    pub note: String,
    /// For a workload, the metrics from which `compute.csv` is generated.
    pub workload_metrics: Option<Box<WorkloadMetrics>>,
}

impl Row {
    /// Creates a row without metrics.
    pub fn new(task: Task, status: Status, source: Source) -> Self {
        Self {
            task,
            status,
            source,
            latency_us: None,
            latency_low_us: None,
            latency_high_us: None,
            run_time_us: None,
            elapsed_us: None,
            skew_us: None,
            repetition_count: None,
            missed_start_count: None,
            energy_j: None,
            power_w: None,
            idle_power_w: None,
            core_to_core_latency_ns: None,
            bound_efficiency: None,
            library: String::new(),
            system: String::new(),
            job: String::new(),
            note: String::new(),
            workload_metrics: None,
        }
    }

    /// Returns the value of `objective`, if the row succeeded and has the required metrics.
    pub fn get_objective_value(&self, objective: Objective) -> Option<f64> {
        use Objective::*;
        match objective {
            _ if self.status != Status::Ok => None,
            Latency => self.latency_us,
            Elapsed => self.elapsed_us,
            Energy | EnergyDelay if self.note.contains(GPU_ONLY_ENERGY_NOTE) => None,
            Energy => self.energy_j,
            EnergyDelay => Some(self.energy_j? * self.latency_us?),
        }
    }
}
