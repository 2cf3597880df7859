//! The timing loop: runs a batch of synchronized calls and reduces the timestamps over all ranks.

use std::ops::Range;

use anyhow::Result;
use itertools::Itertools;
use mpi::collective::SystemOperation;

use super::buffers::TestBuffers;
use super::candidate::{PreparedAlgorithm, WorkerResources};
use super::delay_injection::DelayInjector;
use super::samples::TimingSample;
use super::sync::RankSynchronizer;
use crate::collectives::arrivals::ArrivalPattern;
use crate::collectives::collective::Collective;
use crate::runtime::engine::Operation;

/// Upper bound on the clock difference between cores of one host.
const CLOCK_TOLERANCE_NS: i64 = 1000;

pub struct TimingLoop<'w> {
    pub sync: RankSynchronizer,
    pub resources: WorkerResources<'w>,
    pub buffers: TestBuffers,
}

/// The arguments, arrival delays and buffer mode of a cell's calls.
#[derive(Clone)]
pub struct CallConditions {
    pub operation: Operation,
    pub delay_injector: DelayInjector,
    pub rewrites_buffers: bool,
}

pub struct SampleBatchRequest {
    /// Repetition indices, which determine the injected delays.
    pub repetitions: Range<u64>,
    /// Whether to validate the output of the last call.
    pub validates_output: bool,
    /// A rank that finishes early idles until this long after the last arrival, because its
    /// messages and memory writes would slow the other ranks.
    pub typical_latency_ns: i64,
}

impl SampleBatchRequest {
    pub const SINGLE_VALIDATED_CALL: Self = Self {
        repetitions: 0..1,
        validates_output: true,
        typical_latency_ns: 0,
    };
}

/// Identical on all ranks.
pub struct SampleBatch {
    pub samples: Vec<TimingSample>,
    pub is_correct: bool,
    pub duration_ns: i64,
}

/// One rank's timestamps for one call, on the synchronized clock.
struct CallTimestamps {
    arrival: i64,
    finish: i64,
    start_error_ns: i64,
}

/// Minima and maxima of one call's timestamps over all ranks.
struct TimestampRange {
    first_arrival: i64,
    last_arrival: i64,
    first_finish: i64,
    last_finish: i64,
    max_start_error_ns: i64,
}

impl TimingLoop<'_> {
    pub fn run_sample_batch(
        &mut self,
        candidate: &PreparedAlgorithm,
        conditions: &CallConditions,
        request: SampleBatchRequest,
    ) -> Result<SampleBatch> {
        let SampleBatchRequest {
            repetitions,
            validates_output,
            typical_latency_ns,
        } = request;
        let (layout, rank) = (self.resources.engine.layout(), self.sync.rank());
        let delays = repetitions.map(|repetition| {
            conditions
                .delay_injector
                .compute_delays(layout, rank, repetition)
        });
        let delays = delays.collect_vec();
        let mut timestamps = Vec::with_capacity(delays.len());

        let batch_start = self.sync.synchronize_ranks();
        let core_latency_before = self.measure_core_latency();
        let mut caller = self
            .resources
            .create_caller(candidate, &conditions.operation)?;
        for delay in delays {
            if conditions.rewrites_buffers {
                self.buffers.rewrite();
            }
            let (input, output) = self.buffers.as_call_arguments();
            let start = self.sync.agree_on_start();
            let arrival = delay.wait_for_arrival_time(&self.sync, start, &mut *caller)?;
            let result = caller.call(input, output);
            let finish = self.sync.clock.now();
            result?;
            timestamps.push(CallTimestamps {
                arrival: arrival.actual,
                finish,
                start_error_ns: arrival.actual - arrival.scheduled,
            });
            (self.sync)
                .poll_until(arrival.last_scheduled + typical_latency_ns + typical_latency_ns / 8);
        }
        drop(caller);
        let ranges = self.reduce_timestamps(&timestamps);
        let samples = self.build_samples(&timestamps, &ranges, core_latency_before);
        let is_correct =
            !validates_output || self.validate_output(conditions.operation.collective, &ranges);
        Ok(SampleBatch {
            samples,
            is_correct,
            duration_ns: self.sync.synchronize_ranks() - batch_start,
        })
    }

    fn reduce_timestamps(&self, timestamps: &[CallTimestamps]) -> Vec<TimestampRange> {
        let local_values = timestamps.iter().flat_map(|call| {
            [
                -call.arrival,
                call.arrival,
                -call.finish,
                call.finish,
                call.start_error_ns,
            ]
        });
        let maxima = self
            .sync
            .allreduce(&local_values.collect_vec(), SystemOperation::max());
        let make_range = |values: &[i64; 5]| TimestampRange {
            first_arrival: -values[0],
            last_arrival: values[1],
            first_finish: -values[2],
            last_finish: values[3],
            max_start_error_ns: values[4],
        };
        maxima.as_chunks().0.iter().map(make_range).collect()
    }

    fn build_samples(
        &mut self,
        timestamps: &[CallTimestamps],
        ranges: &[TimestampRange],
        core_latency_before: Option<f64>,
    ) -> Vec<TimingSample> {
        let elapsed = timestamps
            .iter()
            .map(|call| call.finish - call.arrival)
            .collect_vec();
        let elapsed = self.sync.allreduce(&elapsed, SystemOperation::sum());
        let core_latencies = core_latency_before
            .zip(self.measure_core_latency())
            .map(Into::into);
        let rank_count = self.resources.engine.layout().rank_count() as f64;
        let make_sample = |(call, elapsed): (&TimestampRange, i64)| TimingSample {
            latency: (call.last_finish - call.last_arrival) as f64,
            elapsed: elapsed as f64 / rank_count,
            skew: (call.last_arrival - call.first_arrival) as f64,
            start_error_ns: call.max_start_error_ns as f64,
            core_latencies,
        };
        ranges.iter().zip(elapsed).map(make_sample).collect()
    }

    fn validate_output(&mut self, collective: Collective, ranges: &[TimestampRange]) -> bool {
        if collective == Collective::Barrier {
            let tolerance = CLOCK_TOLERANCE_NS + 2 * self.sync.clock.error_ns();
            return ranges
                .iter()
                .all(|call| call.first_finish >= call.last_arrival - tolerance);
        }
        let is_correct = self.sync.allreduce_and(self.buffers.validate_output());
        if !is_correct {
            // With warm buffers, the next algorithm would otherwise start from corrupted data.
            self.buffers.rewrite();
        }
        is_correct
    }

    /// Returns rank 0's core-to-core latency in nanoseconds, on all ranks.
    fn measure_core_latency(&mut self) -> Option<f64> {
        if self.sync.is_oversubscribed || self.resources.engine.layout().ranks_on(0).len() < 2 {
            return None;
        }
        let local_latency = (self.resources.engine.measure_core_to_core_latency_ns())
            .filter(|_| self.sync.rank() == 0);
        let [latency] = self
            .sync
            .allreduce_max([local_latency.map_or(0, |time| time.round() as i64)]);
        (latency > 0).then_some(latency as f64)
    }

    /// Runs calls for the power measurement, back to back unless delays are injected or predicted.
    pub fn run_untimed_calls(
        &mut self,
        candidate: &PreparedAlgorithm,
        conditions: &CallConditions,
        repetitions: Range<u64>,
    ) -> Result<()> {
        let (layout, rank) = (self.resources.engine.layout(), self.sync.rank());
        let injector = &conditions.delay_injector;
        let delays =
            repetitions.map(|repetition| injector.compute_delays(layout, rank, repetition));
        let delays = delays.collect_vec();
        let mut caller = self
            .resources
            .create_caller(candidate, &conditions.operation)?;
        let (input, output) = self.buffers.as_call_arguments();
        let needs_start_sync =
            injector.pattern != ArrivalPattern::Balanced || caller.predicts_arrivals();
        for delay in delays {
            if needs_start_sync {
                let start = self.sync.agree_on_start();
                delay.wait_for_arrival_time(&self.sync, start, &mut *caller)?;
            }
            caller.call(input, output)?;
        }
        Ok(())
    }
}
