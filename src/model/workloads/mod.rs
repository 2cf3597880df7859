//! Names, configuration and metrics of the compute workloads (BLAS and a genetic algorithm).
//!
//! A workload is measured as an ordinary task: it is the cell's subject, and the task's algorithm
//! is a [`DataLayout`] or [`Granularity`].

mod ga;
mod metrics;
mod routine;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};
pub use ga::{FitnessFunction, Granularity};
pub use metrics::{WorkloadMetrics, find_slow_nodes};
pub use routine::{BlasOperand, BlasRoutine, DataLayout, OperationCounts};
use serde::{Deserialize, Serialize};

pub const ELEMENT_BYTES: usize = size_of::<f64>();

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Workload {
    /// A routine and its vector length or matrix order.
    Blas(BlasRoutine, usize),
    /// A fitness function name and the gene count.
    Ga(String, usize),
}

/// The workload settings that are sent to the ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkloadConfig {
    /// The BLAS library, or `None` for the system default.
    pub library: Option<String>,
    /// BLAS threads per rank.
    #[serde(rename = "threads")]
    pub thread_count: usize,
    /// User-specified peak flop/s and bytes/s per rank. Measured if `None`.
    #[serde(rename = "stated_limits")]
    pub peak_rates: Option<[f64; 2]>,
    /// Individuals per island.
    #[serde(rename = "population")]
    pub population_size: usize,
    #[serde(rename = "generations")]
    pub generation_count: usize,
    pub functions: BTreeMap<String, FitnessFunction>,
}

impl Default for WorkloadConfig {
    fn default() -> Self {
        Self {
            library: None,
            thread_count: 1,
            peak_rates: None,
            population_size: 1024,
            generation_count: 150,
            functions: BTreeMap::new(),
        }
    }
}

impl WorkloadConfig {
    pub fn get_function(&self, name: &str) -> Result<&FitnessFunction> {
        (self.functions.get(name))
            .with_context(|| format!("fitness function `{name}` is not defined"))
    }
}

impl Workload {
    /// Parses a full name, `KIND:KERNEL:SIZE`, from the `collective` or `arrival` column.
    pub fn from_name(name: &str) -> Option<Self> {
        let (kind, rest) = name.split_once(':')?;
        let (kernel, size) = rest.rsplit_once(':')?;
        let size = size.parse().ok().filter(|&size| size > 0)?;
        match kind {
            "blas" => Some(Self::Blas(BlasRoutine::from_name(kernel).ok()?, size)),
            "ga" => Some(Self::Ga(kernel.to_owned(), size)),
            _ => None,
        }
    }

    /// The kind, the routine or function, and the size.
    pub fn name_parts(&self) -> (&'static str, &str, usize) {
        match self {
            Self::Blas(routine, size) => ("blas", (*routine).into(), *size),
            Self::Ga(function, gene_count) => ("ga", function, *gene_count),
        }
    }

    /// Bytes accessed by one iteration: a call's operands, or a generation's genomes.
    pub fn working_set_bytes(&self, config: &WorkloadConfig) -> u64 {
        match *self {
            Self::Blas(routine, size) => routine.count_operations(size).bytes_read as u64,
            Self::Ga(_, gene_count) => (config.population_size * gene_count * ELEMENT_BYTES) as u64,
        }
    }

    /// A conservative estimate for one call or generation.
    pub fn estimate_iteration_seconds(&self, config: &WorkloadConfig) -> f64 {
        let bytes = self.working_set_bytes(config) as f64;
        match *self {
            Self::Blas(routine, size) => routine.count_operations(size).flops / 2e9 + bytes / 2e9,
            Self::Ga(..) => 1e-3 + bytes / 1e8,
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (kind, kernel, size) = self.name_parts();
        write!(f, "{kind}:{kernel}:{size}")
    }
}
