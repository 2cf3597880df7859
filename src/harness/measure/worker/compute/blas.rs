//! Times a BLAS routine on all ranks concurrently and compares it with its roofline bound.

use std::time::Instant;

use anyhow::Result;

use super::WorkloadResult;
use crate::harness::measure::blas::{BlasCall, RooflineBound};
use crate::harness::measure::worker::Worker;
use crate::model::workloads::{BlasRoutine, DataLayout, OperationCounts, WorkloadMetrics};
use crate::util::statistics::compute_median;

/// Short calls are batched until one sample takes at least this long.
const MIN_SAMPLE_NS: i64 = 200_000;
const MAX_FAILED_RECALIBRATIONS: u32 = 3;
/// A higher efficiency cannot be explained by measurement noise.
const MAX_PLAUSIBLE_EFFICIENCY: f64 = 1.05;
const ABOVE_BOUND_NOTE: &str = "faster than the roofline bound: set `peak_gflops` and `bandwidth` \
    if the library uses an accelerator, or `threads` if it starts its own threads";

impl Worker<'_> {
    pub(super) fn measure_blas_routine(
        &mut self,
        index: usize,
        routine: BlasRoutine,
        size: usize,
    ) -> Result<()> {
        let data_layout = DataLayout::parse(routine, &self.launch.tasks[index].algorithm);
        let call = data_layout
            .and_then(|data_layout| self.compute.create_blas_call(routine, size, data_layout));
        let mut call = match self.timing_loop.sync.agree_on_result(call) {
            Ok(call) => call,
            Err(cause) => return self.record_unsupported(index, &cause),
        };
        let Some(error) = self.validate_workload_error(index, call.measure_error())? else {
            return Ok(());
        };
        let (times, calls_per_sample) = self.time_blas_calls(index, &mut call)?;

        // The bound uses the peak measured rates, so compare it with the minimum time.
        let min_seconds = times.iter().copied().fold(f64::INFINITY, f64::min);
        let counts = routine.count_operations(size);
        let bound = self.measure_roofline_bound(counts, min_seconds);
        let rates = [
            counts.flops / min_seconds,
            counts.flops / bound.seconds,
            bound.peak_flops,
            bound.bandwidth,
        ];
        let [gflops, bound_gflops, peak_gflops, gbytes_per_s] =
            self.average_per_node(rates).map(|rate| Some(rate / 1e9));
        let metrics = WorkloadMetrics {
            gflops,
            bound_gflops,
            peak_gflops,
            gbytes_per_s,
            bottleneck: bound.bottleneck,
            error: Some(error),
            implementation: self.compute.blas()?.description.clone(),
            ..WorkloadMetrics::default()
        };
        let is_implausible = metrics.efficiency() > Some(MAX_PLAUSIBLE_EFFICIENCY);
        let result = WorkloadResult {
            repetition_count: times.len(),
            seconds: compute_median(times).expect("at least one repetition ran"),
            metrics,
            note: if is_implausible { ABOVE_BOUND_NOTE } else { "" },
        };
        self.record_workload(index, result, calls_per_sample, |samples| {
            call.run(calls_per_sample * (samples.end - samples.start));
            Ok(())
        })
    }

    /// Returns this rank's seconds per call in each sample, and the number of calls per sample.
    fn time_blas_calls(&mut self, index: usize, call: &mut BlasCall) -> Result<(Vec<f64>, u64)> {
        let settings = &self.launch.settings;
        let (mut times, mut calls_per_sample) = (Vec::new(), 1);
        let start = self.timing_loop.sync.synchronize_ranks();
        loop {
            let sample_start = Instant::now();
            call.run(calls_per_sample);
            let duration = sample_start.elapsed();
            let sync = &self.timing_loop.sync;
            let [max_duration, now] =
                sync.allreduce_max([duration.as_nanos() as i64, sync.clock.now()]);
            if max_duration < MIN_SAMPLE_NS {
                calls_per_sample *= 2;
                times.clear();
                continue;
            }
            times.push(duration.as_secs_f64() / calls_per_sample as f64);
            let [max_duration, elapsed_s] =
                [max_duration, now - start].map(|time| time as f64 / 1e9);
            let sample_count = times.len() as u32;
            if sample_count >= settings.max_repetitions
                || sample_count >= settings.min_repetitions && elapsed_s >= settings.max_time_s
                || elapsed_s + max_duration > settings.time_cap_s
            {
                return Ok((times, calls_per_sample));
            }
            self.output.report_task_start(index, max_duration)?;
        }
    }

    /// Remeasures the peak rates if the call beats the bound, because the node may have been busy
    /// during the microbenchmarks.
    fn measure_roofline_bound(
        &mut self,
        counts: OperationCounts,
        min_seconds: f64,
    ) -> RooflineBound {
        let (sync, compute) = (&self.timing_loop.sync, &mut self.compute);
        let any_rank = |value: bool| !sync.allreduce_and(!value);
        let roofline = &mut compute.roofline;
        roofline.measure_peak_rates(counts, false, &any_rank);
        if compute.failed_recalibration_count < MAX_FAILED_RECALIBRATIONS
            && any_rank(min_seconds < roofline.compute_bound(counts).seconds)
        {
            roofline.measure_peak_rates(counts, true, &any_rank);
            let exceeds_bound =
                MAX_PLAUSIBLE_EFFICIENCY * min_seconds < roofline.compute_bound(counts).seconds;
            compute.failed_recalibration_count += u32::from(any_rank(exceeds_bound));
        }
        roofline.compute_bound(counts)
    }
}
