//! Finds the Cray and RAPL counters under /sys.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;

use super::counter::{CounterKind, EnergyCounter, read_number};

pub const MICRO: f64 = 1e-6;

/// Reads only the node total; the other files in `pm_counters` are subsets of it.
pub fn find_cray_counter(root: &Path) -> Result<Vec<EnergyCounter>> {
    let path = Some(root.join("cray/pm_counters/energy")).filter(|path| path.exists());
    let counter =
        |path| EnergyCounter::from_file("node", path, CounterKind::Cumulative { range: None }, 1.0);
    Ok(path.map(counter).into_iter().collect())
}

/// Uses the `package` and `dram` zones. `core` and `uncore` are subsets of a package, `psys`
/// includes all of them, and the `intel-rapl-mmio` zones duplicate the packages.
pub fn find_rapl_counters(root: &Path) -> Result<Vec<EnergyCounter>> {
    let mut zones = BTreeMap::new();
    find_zones(&root.join("class/powercap"), 3, &mut zones);
    let find_by_prefix = |prefix: &str, is_optional| {
        let zones = zones
            .values()
            .map(|zone| (read_trimmed(&zone.join("name")), zone));
        let zones = zones.filter(|(name, _)| name.starts_with(prefix));
        let counters = zones.map(|(name, zone)| {
            let range = read_number(&zone.join("max_energy_range_uj")).ok();
            let counter = EnergyCounter::from_file(
                &name,
                zone.join("energy_uj"),
                CounterKind::Cumulative { range },
                MICRO,
            );
            EnergyCounter {
                is_optional,
                ..counter
            }
        });
        counters.collect_vec()
    };
    let mut counters = remove_mirrored_dies(find_by_prefix("package", false));
    if counters.is_empty() {
        return Ok(find_by_prefix("psys", false));
    }
    counters.extend(find_by_prefix("dram", true));
    Ok(counters)
}

/// On some AMD processors every `package-N-die-M` zone reports the one counter of socket N.
fn remove_mirrored_dies(zones: Vec<EnergyCounter>) -> Vec<EnergyCounter> {
    fn get_package(zone: &EnergyCounter) -> Option<&str> {
        Some(zone.name.split(' ').next()?.split_once("-die-")?.0)
    }
    let mut distinct: Vec<EnergyCounter> = Vec::new();
    for zone in zones {
        let package = get_package(&zone);
        let mut siblings =
            (distinct.iter()).filter(|other| package.is_some() && get_package(other) == package);
        if !siblings.any(|other| other.is_mirrored_by(&zone)) {
            distinct.push(zone);
        }
    }
    distinct
}

/// `zones` is keyed by directory name, because several paths lead to each zone.
fn find_zones(directory: &Path, depth: u32, zones: &mut BTreeMap<String, PathBuf>) {
    for (name, path) in list_directory(directory) {
        if depth > 0 && (name == "intel-rapl" || name.starts_with("intel-rapl:")) {
            find_zones(&path, depth - 1, zones);
            zones.insert(name, path);
        }
    }
}

/// Returns names and paths in natural order: `energy2` before `energy10`.
pub fn list_directory(directory: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    (entries.map(|entry| {
        (
            entry.file_name().to_string_lossy().into_owned(),
            entry.path(),
        )
    }))
    .sorted_by_key(|(name, _)| (name.len(), name.clone()))
    .collect()
}

pub fn read_trimmed(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.trim().to_owned()
}
