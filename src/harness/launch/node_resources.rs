//! Detects a node's cores and memory, and checks that a cell fits in them.

use std::collections::HashSet;
use std::fs;
use std::thread::available_parallelism;

use anyhow::{Result, ensure};

use crate::harness::measure::estimate_memory_per_rank;
use crate::model::results::Cell;
use crate::util::memory_limits::read_physical_limit;

/// Oversubscription is useful for testing, but a mistyped rank count could overload the node.
const MAX_RANKS_PER_CPU: u32 = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NodeResources {
    pub core_count: Option<u32>,
    /// Hardware threads.
    pub cpu_count: Option<u32>,
    pub memory_bytes: Option<u64>,
}

impl NodeResources {
    /// Returns the resources of this machine that are available to this process.
    pub fn detect_local() -> Self {
        let cpus = available_parallelism().ok().map(|cpus| cpus.get() as u32);
        Self {
            core_count: count_physical_cores().into_iter().chain(cpus).min(),
            cpu_count: cpus,
            memory_bytes: read_physical_limit(),
        }
    }

    /// Returns the CPU model name, which usually distinguishes a login node from a compute node.
    pub fn read_cpu_model() -> Option<String> {
        let text = fs::read_to_string("/proc/cpuinfo").ok()?;
        let line = text.lines().find(|line| line.starts_with("model name"))?;
        Some(line.split_once(':')?.1.trim().into())
    }

    /// Returns an error if the cell exceeds [`MAX_RANKS_PER_CPU`] or 80% of the node's memory.
    pub fn check_cell(&self, cell: &Cell) -> Result<()> {
        let cpus = self.cpu_count.unwrap_or(u32::MAX);
        ensure!(
            cell.layout.ranks_per_node <= cpus.saturating_mul(MAX_RANKS_PER_CPU),
            "`ranks_per_node` may be at most {MAX_RANKS_PER_CPU} times the node's {cpus} processors"
        );
        let to_gib = |bytes: u64| bytes as f64 / f64::from(1 << 30);
        let required_bytes =
            estimate_memory_per_rank(cell).saturating_mul(cell.layout.ranks_per_node.into());
        let usable_bytes = self.memory_bytes.map_or(u64::MAX, |bytes| bytes / 5 * 4);
        ensure!(
            required_bytes <= usable_bytes,
            "it needs {:.1} GiB of memory on a node, but only {:.1} GiB is usable",
            to_gib(required_bytes),
            to_gib(usable_bytes)
        );
        Ok(())
    }
}

fn count_physical_cores() -> Option<u32> {
    let cpus = fs::read_dir("/sys/devices/system/cpu").ok()?.flatten();
    let cores: HashSet<_> = cpus
        .filter_map(|cpu| fs::read(cpu.path().join("topology/thread_siblings_list")).ok())
        .collect();
    (!cores.is_empty()).then_some(cores.len() as u32)
}
