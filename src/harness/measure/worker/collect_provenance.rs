//! Collects the provenance of a launch from all ranks.

use std::fs;
use std::time::SystemTime;

use super::power::DistributedPowerMeter;
use super::timing_loop::TimingLoop;
use crate::harness::measure::{HostProvenance, Launch, Provenance};
use crate::runtime::library::Library;
use crate::runtime::system::SystemDescription;

/// Returns the `system` column as detected on this rank. Only rank 0's value is recorded.
pub fn detect_system(launch: &Launch) -> String {
    let system = SystemDescription::parse(&launch.system);
    system.with_cpu().with_interposers().to_string()
}

/// Collective. `hosts` is filled only on rank 0.
pub fn collect_provenance(
    launch: &Launch,
    timing_loop: &TimingLoop,
    power: Option<&DistributedPowerMeter>,
) -> Provenance {
    let (sync, layout) = (&timing_loop.sync, timing_loop.resources.engine.layout());
    let cpus = sync.gather_strings(&read_allowed_cpus().unwrap_or_default());
    let counters = power
        .map(DistributedPowerMeter::counter_names)
        .unwrap_or_default();
    let counters = sync.gather_strings(&counters.join("\n"));
    let describe_host = |node| {
        let ranks = layout.ranks_on(node);
        Some(HostProvenance {
            name: timing_loop.resources.host_names[ranks[0]].clone(),
            energy_counters: counters.get(ranks[0])?.lines().map(str::to_owned).collect(),
            cpus: ranks.iter().map(|&rank| cpus[rank].clone()).collect(),
            ranks: ranks.to_vec(),
        })
    };
    Provenance {
        version: Provenance::VERSION,
        colltune_version: env!("CARGO_PKG_VERSION").to_owned(),
        job: launch.job.clone(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        library: Library::get_linked()
            .map(Library::to_string)
            .unwrap_or_default(),
        system: detect_system(launch),
        layout: layout.size(),
        hosts: (0..layout.node_count()).filter_map(describe_host).collect(),
        settings: launch.settings.clone(),
        clock_error_ns: sync.clock.error_ns() as f64,
        clock_tick_ns: sync.resolution.tick_ns as f64,
        clock_read_ns: sync.resolution.read_ns as f64,
        oversubscribed: sync.is_oversubscribed,
        energy_missing: match power {
            Some(power) => power.idle_watts.clone().err(),
            None => Some("disabled by `energy = false`".to_owned()),
        },
    }
}

fn read_allowed_cpus() -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let list = (status.lines()).find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    Some(list.trim().to_owned())
}
