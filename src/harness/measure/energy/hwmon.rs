//! Finds the energy counters and ACPI power meters under /sys/class/hwmon.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::accumulator::MAX_SENSOR_INTERVAL_SECONDS;
use super::counter::{CounterKind, EnergyCounter, read_number};
use super::sysfs::{MICRO, list_directory, read_trimmed};

const GPU_DRIVERS: &[&str] = &["i915", "xe", "amdgpu", "nouveau"];
/// Display controllers and processing accelerators.
const GPU_PCI_CLASSES: &[&str] = &["0x03", "0x12"];

struct HwmonChip {
    name: String,
    directory: PathBuf,
}

impl HwmonChip {
    /// Older drivers keep their files under `device`.
    fn find_file(&self, name: &str) -> Option<PathBuf> {
        let paths =
            [&self.directory, &self.directory.join("device")].map(|directory| directory.join(name));
        paths.into_iter().find(|path| path.exists())
    }

    fn read_attribute(&self, name: &str) -> String {
        self.find_file(name)
            .map(|path| read_trimmed(&path))
            .unwrap_or_default()
    }

    /// The energy of an Intel GPU tile is already included in the device's counter.
    fn is_gpu_tile(&self) -> bool {
        self.name.starts_with("i915_gt")
    }

    fn is_gpu(&self) -> bool {
        let class = self.read_attribute("class");
        self.is_gpu_tile()
            || GPU_DRIVERS.contains(&self.name.as_str())
            || GPU_PCI_CLASSES
                .iter()
                .any(|prefix| class.starts_with(prefix))
    }

    /// Sorted by index. Excludes AMD's per-core counters.
    fn list_energy_counters(&self) -> Vec<EnergyCounter> {
        let files = [
            list_directory(&self.directory),
            list_directory(&self.directory.join("device")),
        ]
        .concat();
        let counters =
            (files.into_iter().unique_by(|(file, _)| file.clone())).filter_map(|(file, path)| {
                let number = file.strip_prefix("energy")?.strip_suffix("_input")?;
                let label = self.read_attribute(&format!("energy{number}_label"));
                let name = format!("{label} of {}", self.name);
                let kind = CounterKind::Cumulative { range: None };
                (!label.starts_with("Ecore")).then(|| {
                    EnergyCounter::from_file(name.trim_start_matches(" of "), path, kind, MICRO)
                })
            });
        counters.collect()
    }

    /// A chip's other counters may measure subsets of the first.
    fn find_first_counter(self) -> Option<EnergyCounter> {
        self.list_energy_counters().into_iter().next()
    }
}

fn list_chips(root: &Path) -> impl Iterator<Item = HwmonChip> {
    let directories = list_directory(&root.join("class/hwmon")).into_iter();
    directories.map(|(_, directory)| {
        let mut chip = HwmonChip {
            name: String::new(),
            directory,
        };
        chip.name = chip.read_attribute("name");
        chip
    })
}

/// Two drivers may publish the same sockets, so only one chip is used.
pub fn find_amd_sockets(root: &Path) -> Result<Vec<EnergyCounter>> {
    let mut sockets_by_chip = list_chips(root).map(|chip| {
        let mut counters = chip.list_energy_counters();
        counters.retain(|counter| counter.name.starts_with("Esocket"));
        counters
    });
    Ok(sockets_by_chip
        .find(|sockets| !sockets.is_empty())
        .unwrap_or_default())
}

/// Returns one readable counter per GPU. They are optional, because the counter of a suspended GPU
/// does not advance.
pub fn find_gpus(root: &Path) -> Vec<EnergyCounter> {
    let gpus = list_chips(root).filter(|chip| chip.is_gpu() && !chip.is_gpu_tile());
    (gpus.filter_map(HwmonChip::find_first_counter))
        .filter(|counter| (counter.read)().is_ok())
        .map(|counter| EnergyCounter {
            is_optional: true,
            ..counter
        })
        .collect()
}

pub fn find_other_counters(root: &Path) -> Result<Vec<EnergyCounter>> {
    let chips = list_chips(root).filter(|chip| !chip.is_gpu());
    Ok(chips.filter_map(HwmonChip::find_first_counter).collect())
}

/// Grace Hopper's modules, each of which contains a socket, its GPU and their memory.
pub fn find_grace_modules(root: &Path) -> Result<Vec<EnergyCounter>> {
    find_meters(root, |domain| domain.starts_with("Module Power Socket"))
}

/// Grace's sockets, each of which contains its `CPU` and `SysIO` domains.
pub fn find_grace_sockets(root: &Path) -> Result<Vec<EnergyCounter>> {
    find_meters(root, |domain| domain.starts_with("Grace Power Socket"))
}

/// An ACPI meter is assumed to cover the node if it is the only one that is not tied to a socket.
pub fn find_node_meter(root: &Path) -> Result<Vec<EnergyCounter>> {
    let meters = find_meters(root, |domain| !domain.contains("Power Socket"))?;
    ensure!(
        meters.len() <= 1,
        "the node has {} ACPI power meters, which may overlap; make RAPL readable",
        meters.len()
    );
    Ok(meters)
}

/// The ACPI meters whose domain, as the firmware describes it, satisfies `is_selected`.
fn find_meters(root: &Path, is_selected: fn(&str) -> bool) -> Result<Vec<EnergyCounter>> {
    let chips = list_chips(root).filter(|chip| chip.name.contains("power_meter"));
    let chips = chips.filter(|chip| is_selected(&chip.read_attribute("power1_oem_info")));
    let meters = chips.filter_map(|chip| {
        let path = (chip.find_file("power1_input")).or(chip.find_file("power1_average"))?;
        Some(open_meter(&chip, path))
    });
    meters.collect()
}

fn open_meter(chip: &HwmonChip, path: PathBuf) -> Result<EnergyCounter> {
    let interval_path = chip
        .find_file("power1_average_interval")
        .unwrap_or_default();
    let interval = read_number(&interval_path).unwrap_or(0) as f64 / 1e3;
    ensure!(
        interval <= MAX_SENSOR_INTERVAL_SECONDS,
        "the ACPI power meter's averaging interval of {interval} s exceeds the limit of \
         {MAX_SENSOR_INTERVAL_SECONDS} s; ask an administrator to lower {}, or to make RAPL readable",
        interval_path.display()
    );
    Ok(EnergyCounter::from_file(
        &chip.name,
        path,
        CounterKind::PowerSensor { interval },
        MICRO,
    ))
}
