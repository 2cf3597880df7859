//! Rejects a simulation that does not fit in memory, since a failed allocation aborts the process.

use anyhow::{Result, ensure};

use crate::util::memory_limits::get_memory_limits;

/// Covers the allocator's granularity, and the growth between two checks.
const MIN_RESERVE_BYTES: u64 = 128 << 20;

fn to_gib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

/// Reserves 20% of each limit for the rest of the process.
pub fn check_estimate(required_bytes: u64) -> Result<()> {
    for limit in get_memory_limits() {
        let usable_bytes = limit.bytes / 5 * 4;
        ensure!(
            required_bytes <= usable_bytes,
            "the simulation needs about {:.1} GiB, and the {} of {:.1} GiB leaves {:.1} GiB; \
             simulate fewer ranks",
            to_gib(required_bytes),
            limit.name,
            to_gib(limit.bytes),
            to_gib(usable_bytes)
        );
    }
    Ok(())
}

/// Catches the growth that the estimate misses, such as unexpected messages.
#[derive(Default)]
pub struct MemoryMonitor {
    /// For each limit, at the previous check.
    usage_bytes: Vec<u64>,
}

impl MemoryMonitor {
    /// `growth_bytes` is the largest allocation that may precede the next check.
    pub fn check_usage(&mut self, growth_bytes: u64) -> Result<()> {
        let limits = get_memory_limits();
        self.usage_bytes.resize(limits.len(), u64::MAX);
        for (limit, previous) in limits.iter().zip(&mut self.usage_bytes) {
            let usage = limit.read_usage_bytes().unwrap_or(0);
            // Constant usage means that the allocator reuses an earlier simulation's memory.
            ensure!(
                usage <= *previous || usage + growth_bytes + MIN_RESERVE_BYTES <= limit.bytes,
                "the simulation would exceed the {} of {:.1} GiB; simulate fewer ranks",
                limit.name,
                to_gib(limit.bytes)
            );
            *previous = usage;
        }
        Ok(())
    }
}
