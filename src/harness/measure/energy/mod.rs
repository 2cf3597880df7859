//! Measures a node's power from Cray pm_counters, RAPL, hwmon or NVML.

mod accumulator;
mod counter;
mod hwmon;
mod nvml;
pub mod slurm;
mod sources;
mod sysfs;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use accumulator::EnergyAccumulator;
use anyhow::{Context, Result, anyhow, ensure};
use counter::EnergyCounter;
use itertools::Itertools;
use sources::CounterCoverage;

use crate::model::results::GPU_ONLY_ENERGY_NOTE;

/// Much shorter than the wraparound period of any counter.
const POLL_PERIOD: Duration = Duration::from_millis(5);

/// A set of non-overlapping counters that covers a node or its processors.
pub struct PowerMeter {
    counters: Vec<EnergyCounter>,
    coverage_warning: Option<String>,
}

impl PowerMeter {
    /// Searches /sys and NVML, or only `COLLTUNE_SYSFS` if that is set. Errors include a remedy.
    pub fn detect() -> Result<Self> {
        match env::var_os("COLLTUNE_SYSFS").filter(|root| !root.is_empty()) {
            Some(root) => Self::detect_in(&PathBuf::from(root), Vec::new),
            None => Self::detect_in(Path::new("/sys"), nvml::find_gpu_counters),
        }
    }

    fn detect_in(root: &Path, find_nvidia_gpus: fn() -> Vec<EnergyCounter>) -> Result<Self> {
        let find_gpus = || hwmon::find_gpus(root).into_iter().chain(find_nvidia_gpus());
        let mut failures = Vec::new();
        for source in sources::SOURCES {
            match (source.find)(root).and_then(counter::retain_readable) {
                Ok(counters) if counters.is_empty() => {}
                Ok(mut counters) => {
                    if source.coverage != CounterCoverage::CpusAndGpus {
                        counters.extend(find_gpus());
                    }
                    let coverage_warning =
                        (source.coverage == CounterCoverage::Unknown).then(|| {
                            let summary = "energy is from hwmon chips that may not cover the node";
                            let causes = failures.iter().map(String::as_str);
                            std::iter::once(summary).chain(causes).join("; ")
                        });
                    return Ok(Self {
                        counters,
                        coverage_warning,
                    });
                }
                Err(failure) => failures.push(format!("{failure:#}")),
            }
        }
        if failures.is_empty() {
            failures.push(format!(
                "{} has no RAPL, hwmon or Cray counter for the CPUs; on a physical node, load \
                 intel_rapl_msr",
                root.display()
            ));
        }
        let (counters, failure) = (find_gpus().collect_vec(), failures.join("; "));
        if counters.is_empty() {
            return Err(anyhow!(failure));
        }
        let coverage_warning = Some(format!("{GPU_ONLY_ENERGY_NOTE}: {failure}"));
        Ok(Self {
            counters,
            coverage_warning,
        })
    }

    pub fn counter_names(&self) -> Vec<String> {
        let names = self.counters.iter().map(|counter| counter.name.clone());
        names.collect()
    }

    /// A warning if the counters may not cover the entire node.
    pub fn coverage_warning(&self) -> Option<&str> {
        self.coverage_warning.as_deref()
    }

    /// Returns the mean power in watts while `work` runs. `work` must continue until its callback
    /// returns true, which happens after `min_window` once every counter has enough updates.
    pub fn measure_power(
        &mut self,
        min_window: Duration,
        work: impl FnOnce(&dyn Fn() -> bool),
    ) -> Result<f64> {
        let is_done = AtomicBool::new(false);
        let mut accumulators = self
            .counters
            .iter()
            .map(EnergyAccumulator::new)
            .collect_vec();
        thread::scope(|scope| {
            // Dropping the sender ends the polling, also when `work` panics.
            let (_stop_sender, stop_receiver) = mpsc::channel::<()>();
            let (accumulators, is_done) = (&mut accumulators, &is_done);
            scope.spawn(move || {
                let start = Instant::now();
                loop {
                    accumulators
                        .iter_mut()
                        .for_each(|accumulator| accumulator.poll(start));
                    let is_complete = accumulators.iter().all(EnergyAccumulator::is_complete);
                    is_done.store(is_complete && start.elapsed() >= min_window, Relaxed);
                    let received = stop_receiver.recv_timeout(POLL_PERIOD);
                    if received != Err(RecvTimeoutError::Timeout) {
                        break;
                    }
                }
            });
            work(&|| is_done.load(Relaxed));
        });

        let compute_watts = |accumulator: &EnergyAccumulator| {
            accumulator
                .compute_watts()
                .with_context(|| accumulator.counter.name.clone())
        };
        // Some processors list a DRAM zone that never advances. Drop it so that later windows do
        // not wait for it.
        let (inactive, active): (Vec<_>, Vec<_>) = (accumulators.iter()).partition(|accumulator| {
            accumulator.counter.is_optional && accumulator.never_advanced()
        });
        ensure!(!active.is_empty(), "no energy counter advances");
        let total = active.into_iter().map(compute_watts).sum();
        let inactive = inactive
            .iter()
            .map(|accumulator| accumulator.counter.name.clone());
        let inactive = inactive.collect_vec();
        self.counters
            .retain(|counter| !inactive.contains(&counter.name));
        total
    }
}

#[cfg(test)]
mod tests;
