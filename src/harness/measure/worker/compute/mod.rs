//! Runs workloads on all ranks, either as benchmarks or to record their arrival patterns.

mod arrival_trace;
mod blas;
mod ga;

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::Worker;
use super::timing_loop::TimingLoop;
use crate::collectives::arrivals::ArrivalPattern;
use crate::collectives::table::Source;
use crate::harness::measure::blas::{BlasCall, BlasLibrary, Roofline};
use crate::harness::measure::ga::{FitnessEvaluator, Island, OpenClDevice};
use crate::harness::measure::{Launch, MAX_RELATIVE_ERROR};
use crate::harness::suite::MeasurementSettings;
use crate::model::results::{Cell, Row, Status};
use crate::model::workloads::{
    BlasRoutine, DataLayout, Granularity, Workload, WorkloadMetrics, find_slow_nodes,
};

/// A rank's BLAS library and OpenCL devices, loaded only if the launch needs them.
pub struct WorkloadResources {
    blas: Option<BlasLibrary>,
    roofline: Roofline,
    /// Number of times that a routine still exceeded its bound after the roofline was remeasured.
    failed_recalibration_count: u32,
    devices: Vec<OpenClDevice>,
    rank: usize,
    local_rank: usize,
    traces: HashMap<Workload, ArrivalPattern>,
}

impl WorkloadResources {
    /// Collective. Fails on all ranks if any rank lacks a library or cannot compile a function.
    pub fn new(launch: &Launch, timing_loop: &TimingLoop) -> Result<Self> {
        let (layout, rank) = (
            timing_loop.resources.engine.layout(),
            timing_loop.sync.rank(),
        );
        let node_ranks = layout.ranks_on(layout.node_of(rank));
        let mut resources = Self {
            blas: None,
            roofline: Roofline::new(&launch.settings.workloads, node_ranks.len()),
            failed_recalibration_count: 0,
            devices: Vec::new(),
            rank,
            local_rank: node_ranks.iter().filter(|&&other| other < rank).count(),
            traces: HashMap::new(),
        };
        let cells = launch.tasks.iter().map(|task| &task.cell);
        let get_workloads = |cell: &Cell| {
            [
                cell.subject.as_workload().cloned(),
                Workload::from_name(&cell.arrival),
            ]
        };
        let mut workloads = cells.flat_map(get_workloads).flatten().unique();
        let loaded = workloads
            .try_for_each(|workload| resources.load_dependencies(&workload, &launch.settings));
        let host = || timing_loop.resources.host_names[rank].clone();
        timing_loop
            .sync
            .agree_on_result(loaded.with_context(host))?;
        Ok(resources)
    }

    fn load_dependencies(
        &mut self,
        workload: &Workload,
        settings: &MeasurementSettings,
    ) -> Result<()> {
        let config = &settings.workloads;
        match workload {
            Workload::Blas(..) if self.blas.is_some() => {}
            Workload::Blas(..) => {
                self.blas = Some(BlasLibrary::load(
                    config.library.as_deref(),
                    config.thread_count,
                )?);
            }
            Workload::Ga(function, gene_count) => {
                if self.devices.is_empty() {
                    self.devices = OpenClDevice::find_all()?;
                }
                self.create_island(
                    function,
                    *gene_count,
                    Granularity::single_batch(1),
                    settings,
                )?;
            }
        }
        Ok(())
    }

    fn blas(&self) -> Result<&BlasLibrary> {
        self.blas.as_ref().context("no BLAS library was loaded")
    }

    fn create_blas_call(
        &self,
        routine: BlasRoutine,
        size: usize,
        data_layout: DataLayout,
    ) -> Result<BlasCall> {
        BlasCall::new(self.blas()?, routine, size, data_layout)
    }

    fn create_island(
        &mut self,
        function: &str,
        gene_count: usize,
        granularity: Granularity,
        settings: &MeasurementSettings,
    ) -> Result<Island> {
        let function = settings.workloads.get_function(function)?;
        let (devices, local_rank) = (&mut self.devices, self.local_rank);
        let evaluator =
            FitnessEvaluator::new(devices, local_rank, function, gene_count, granularity)?;
        let (size, seed) = (
            settings.workloads.population_size,
            [settings.seed, self.rank as u64],
        );
        Ok(Island::new(evaluator, function, gene_count, size, seed))
    }
}

/// One rank's measurements for a workload task.
struct WorkloadResult {
    /// Median time of one call or generation.
    seconds: f64,
    repetition_count: usize,
    metrics: WorkloadMetrics,
    note: &'static str,
}

impl Worker<'_> {
    /// Writes a row for each task in `indices`. All of them must run `workload`.
    pub(super) fn measure_workload(
        &mut self,
        workload: &Workload,
        indices: &[usize],
    ) -> Result<()> {
        for &index in indices {
            self.report_workload_start(index, workload)?;
            match *workload {
                Workload::Blas(routine, size) => self.measure_blas_routine(index, routine, size)?,
                Workload::Ga(ref function, gene_count) => {
                    self.measure_ga(index, function, gene_count)?
                }
            }
        }
        Ok(())
    }

    /// Waits for rank 0 to record the task index, so that a crash is attributed to this task.
    fn report_workload_start(&mut self, index: usize, workload: &Workload) -> Result<()> {
        let iteration_s = workload.estimate_iteration_seconds(&self.launch.settings.workloads);
        self.output.report_task_start(index, iteration_s)?;
        self.timing_loop.sync.synchronize_ranks();
        Ok(())
    }

    /// Returns the maximum error over all ranks. If it exceeds the tolerance, writes a `wrong` row
    /// and returns `None`.
    fn validate_workload_error(&mut self, index: usize, local_error: f64) -> Result<Option<f64>> {
        let errors = self.timing_loop.sync.allgather(&[local_error]);
        let rank = (errors.iter().position_max_by(|a, b| a.total_cmp(b))).unwrap_or_default();
        let (error, host) = (errors[rank], &self.timing_loop.resources.host_names[rank]);
        if error <= MAX_RELATIVE_ERROR {
            return Ok(Some(error));
        }
        let task = self.launch.tasks[index].clone();
        self.output.write_row(Row {
            note: format!(
                "the result on {host} differs from the reference by a relative error of {error:.1e}"
            ),
            ..Row::new(task, Status::Wrong, Source::Measured)
        })?;
        Ok(None)
    }

    /// Sums each rate over all ranks and divides it by the node count.
    fn average_per_node<const N: usize>(&self, rates: [f64; N]) -> [f64; N] {
        let gathered = self.timing_loop.sync.allgather(&rates);
        let node_count = self.timing_loop.resources.engine.layout().node_count() as f64;
        std::array::from_fn(|index| gathered[index..].iter().step_by(N).sum::<f64>() / node_count)
    }

    /// Writes a task's row. `repeat` runs iterations of `calls_per_iteration` calls each for the
    /// power measurement.
    fn record_workload(
        &mut self,
        index: usize,
        mut result: WorkloadResult,
        calls_per_iteration: u64,
        mut repeat: impl FnMut(Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let times = self.timing_loop.sync.allgather(&[result.seconds]);
        let (layout, hosts) = (
            self.timing_loop.resources.engine.layout(),
            &self.timing_loop.resources.host_names,
        );
        let get_node_time = |node| {
            let ranks = layout.ranks_on(node);
            let slowest = ranks.iter().map(|&rank| times[rank]).fold(0.0, f64::max);
            (hosts[ranks[0]].as_str(), slowest)
        };
        result.metrics.slow_nodes =
            find_slow_nodes(&(0..layout.node_count()).map(get_node_time).collect_vec());

        let slowest = times.iter().copied().fold(0.0, f64::max);
        let fastest = times.iter().copied().fold(slowest, f64::min);
        let mut row = Row {
            latency_us: Some(slowest * 1e6),
            run_time_us: Some(slowest * 1e6),
            skew_us: Some((slowest - fastest) * 1e6),
            repetition_count: Some(result.repetition_count as u32),
            workload_metrics: Some(Box::new(result.metrics)),
            note: result.note.to_owned(),
            ..Row::new(
                self.launch.tasks[index].clone(),
                Status::Ok,
                Source::Measured,
            )
        };
        if let Some(power) = &mut self.power {
            let (timing_loop, output) = (&mut self.timing_loop, &mut self.output);
            let cost_s = slowest * calls_per_iteration as f64;
            power.add_energy_to_row(
                &mut row,
                index,
                cost_s,
                timing_loop,
                output,
                |_, iterations| repeat(iterations),
            )?;
        }
        self.output.write_row(row)
    }
}
