//! Measures the total power of all nodes. The lowest rank of each node reads its counters.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use mpi::collective::SystemOperation;

use super::output::WorkerOutput;
use super::timing_loop::TimingLoop;
use crate::harness::measure::ENERGY_WINDOW;
use crate::harness::measure::energy::PowerMeter;
use crate::harness::suite::MeasurementSettings;
use crate::model::results::{GPU_ONLY_ENERGY_NOTE, Row};
use crate::model::workloads::Workload;

/// Interval at which the ranks check collectively whether the measurement window is complete.
const SYNC_PERIOD: Duration = Duration::from_millis(20);
/// Limits the unexpected messages that can accumulate at a slower rank between synchronizations.
const MAX_CALLS_PER_SYNC: u64 = 256;

pub struct DistributedPowerMeter {
    /// `Some` on the lowest rank of each node.
    meter: Option<PowerMeter>,
    host: String,
    time_cap_s: f64,
    /// The idle power, or the reason that energy cannot be measured.
    pub idle_watts: Result<f64, String>,
    coverage_warning: Option<String>,
    /// Whether some node has counters for its GPUs only.
    is_gpu_only: bool,
}

impl DistributedPowerMeter {
    /// Collective. Detects the counters and measures the idle power while the ranks sleep.
    pub fn new(
        timing_loop: &mut TimingLoop,
        output: &mut WorkerOutput,
        settings: &MeasurementSettings,
    ) -> Result<Self> {
        let (layout, rank) = (
            timing_loop.resources.engine.layout(),
            timing_loop.sync.rank(),
        );
        let host = timing_loop.resources.host_names[rank].clone();
        let is_node_leader = layout.ranks_on(layout.node_of(rank))[0] == rank;
        let detected = is_node_leader.then(PowerMeter::detect).transpose();
        let detected = timing_loop
            .sync
            .agree_on_result(detected.with_context(|| host.clone()));
        let mut power = Self {
            meter: None,
            host,
            time_cap_s: settings.time_cap_s,
            idle_watts: Ok(0.0),
            coverage_warning: None,
            is_gpu_only: false,
        };
        let idle = match detected {
            Ok(meter) => {
                let warning = meter.as_ref().and_then(PowerMeter::coverage_warning);
                let gpu_warning = warning.filter(|text| text.starts_with(GPU_ONLY_ENERGY_NOTE));
                power.is_gpu_only = !timing_loop.sync.allreduce_and(gpu_warning.is_none());
                let warning = if power.is_gpu_only {
                    gpu_warning
                } else {
                    warning
                };
                power.coverage_warning = timing_loop
                    .sync
                    .broadcast_first_message(warning.map(str::to_owned));
                power.meter = meter;
                power.measure_total_power(timing_loop, |_| {
                    thread::sleep(SYNC_PERIOD);
                    output.report_startup()
                })?
            }
            Err(cause) => Err(cause),
        };
        power.idle_watts = idle.map_err(|cause| format!("{cause:#}"));
        Ok(power)
    }

    pub fn counter_names(&self) -> Vec<String> {
        let meter = self.meter.as_ref().filter(|_| self.idle_watts.is_ok());
        meter.map(PowerMeter::counter_names).unwrap_or_default()
    }

    /// Sets the energy of `row` to the mean power during repeated calls times `run_time_us`.
    /// `repeat` runs a range of repetitions of task `index`, each of which takes `cost_s`.
    pub fn add_energy_to_row(
        &mut self,
        row: &mut Row,
        index: usize,
        cost_s: f64,
        timing_loop: &mut TimingLoop,
        output: &mut WorkerOutput,
        mut repeat: impl FnMut(&mut TimingLoop, Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let workload = row.task.cell.subject.as_workload();
        let idle_watts = match &self.coverage_warning {
            Some(warning) if self.is_gpu_only && !matches!(workload, Some(Workload::Ga(..))) => {
                Err(format!(
                    "this call runs on the CPUs, and the measurable {warning}"
                ))
            }
            _ => self.idle_watts.clone(),
        };
        let watts = match &idle_watts {
            Err(cause) => Err(anyhow!("{cause}")),
            Ok(_) if 2.0 * cost_s > self.time_cap_s => Err(anyhow!(
                "one repetition takes more than half of the time cap"
            )),
            Ok(_) => {
                let batch_size = (SYNC_PERIOD.as_secs_f64() / cost_s) as u64;
                let batch_size = batch_size.clamp(1, MAX_CALLS_PER_SYNC);
                let mut call_count = 0;
                self.measure_total_power(timing_loop, |timing_loop| {
                    output.report_task_start(index, cost_s * batch_size as f64)?;
                    call_count += batch_size;
                    repeat(timing_loop, call_count - batch_size..call_count)
                })?
            }
        };
        row.idle_power_w = idle_watts.ok();
        row.power_w = watts.as_ref().ok().copied();
        row.energy_j = (row.power_w.zip(row.run_time_us)).map(|(watts, time)| watts * time / 1e6);
        let note = match watts {
            Ok(_) => self.coverage_warning.clone(),
            Err(cause) => Some(format!("no energy: {cause:#}")),
        };
        if let Some(note) = note {
            row.note += if row.note.is_empty() { "" } else { "; " };
            row.note += &note;
        }
        Ok(())
    }

    /// Repeats `run_batch` until every node's window is complete. The inner error is a counter
    /// fault.
    fn measure_total_power(
        &mut self,
        timing_loop: &mut TimingLoop,
        mut run_batch: impl FnMut(&mut TimingLoop) -> Result<()>,
    ) -> Result<Result<f64>> {
        let mut result = Ok(());
        let mut work = |is_done: &dyn Fn() -> bool| {
            while result.is_ok() && !timing_loop.sync.allreduce_and(is_done()) {
                result = run_batch(timing_loop);
            }
        };
        let local_watts = match &mut self.meter {
            Some(meter) => meter.measure_power(ENERGY_WINDOW, work),
            None => {
                work(&|| true);
                Ok(0.0)
            }
        };
        result?;
        let local_watts = timing_loop
            .sync
            .agree_on_result(local_watts.with_context(|| self.host.clone()));
        Ok(local_watts.map(|watts| {
            let milliwatts = [(watts * 1e3).round() as i64];
            timing_loop
                .sync
                .allreduce(&milliwatts, SystemOperation::sum())[0] as f64
                / 1e3
        }))
    }
}
