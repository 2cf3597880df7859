//! Reads the energy of NVIDIA GPUs through NVML, if the library is installed.

use std::io;
use std::sync::Arc;

use nvml_wrapper::Nvml;

use super::counter::{CounterKind, EnergyCounter};

/// Only Volta and later GPUs have an energy counter.
pub fn find_gpu_counters() -> Vec<EnergyCounter> {
    let Ok(nvml) = Nvml::init().map(Arc::new) else {
        return Vec::new();
    };
    let create_counter = |index| {
        let nvml = Arc::clone(&nvml);
        let read = move || nvml.device_by_index(index)?.total_energy_consumption();
        EnergyCounter {
            name: format!("GPU {index} (NVML)"),
            kind: CounterKind::Cumulative { range: None },
            scale: 1e-3,
            is_optional: false,
            read: Box::new(move || read().map_err(io::Error::other)),
        }
    };
    let counters = (0..nvml.device_count().unwrap_or(0)).map(create_counter);
    counters.filter(|gpu| (gpu.read)().is_ok()).collect()
}
