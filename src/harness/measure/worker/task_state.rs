//! Tracks a task during measurement: its samples, its cost, the batch size and the stopping rule.

use anyhow::Result;

use super::candidate::PreparedAlgorithm;
use super::output::WorkerOutput;
use super::samples::{SampleSet, SampleSummary};
use super::timing_loop::{CallConditions, SampleBatch, SampleBatchRequest, TimingLoop};
use crate::collectives::arrivals::{ArrivalPattern, SkewMagnitude, SkewProfile};
use crate::collectives::collective::Collective;
use crate::collectives::table::Source;
use crate::harness::suite::MeasurementSettings;
use crate::model::results::{Row, Status, Task};
use crate::runtime::engine::Operation;
use crate::util::statistics::compute_median;

/// Samples within a batch are correlated, so the confidence interval needs several batches.
const MIN_BATCH_COUNT: u32 = 5;
/// The target duration of a batch is `max_time` divided by this.
const BATCHES_PER_MAX_TIME: f64 = 12.0;
const BASE_CALLS_PER_BATCH: u32 = 16;
/// Factor by which `min_repetitions` and `max_time` grow if samples are discarded or noisy.
const MAX_RETRY_FACTOR: u32 = 3;
/// A confidence interval wider than this indicates interference, such as from another process.
const NOISY_RELATIVE_HALF_WIDTH: f64 = 0.25;
/// If each batch is a single long call, only one in this many batches is validated, because
/// validation costs as much as the call.
const LONG_CALL_VALIDATION_PERIOD: u32 = 4;
/// Delay injected into one rank to verify that a barrier blocks the others.
const BARRIER_CHECK_DELAY_NS: u64 = 50_000;

pub struct TaskState {
    /// Index into `Launch::tasks`.
    pub index: usize,
    pub candidate: PreparedAlgorithm,
    pub is_incorrect: bool,
    warm_up_samples: SampleSet,
    samples: SampleSet,
    batch_count: u32,
    spent_s: f64,
    /// Duration of one repetition, including synchronization and buffer rewriting.
    pub repetition_cost_s: f64,
    typical_latency_ns: i64,
}

impl TaskState {
    /// Makes one validated warm-up call. Its time is reported only if the time cap allows no other
    /// call.
    pub fn warm_up(
        index: usize,
        candidate: PreparedAlgorithm,
        timing_loop: &mut TimingLoop,
        conditions: &CallConditions,
    ) -> Result<Self> {
        let warm_up_conditions = CallConditions {
            rewrites_buffers: true,
            ..conditions.clone()
        };
        let batch = timing_loop.run_sample_batch(
            &candidate,
            &warm_up_conditions,
            SampleBatchRequest::SINGLE_VALIDATED_CALL,
        )?;
        let mut state = Self {
            index,
            candidate,
            is_incorrect: false,
            warm_up_samples: SampleSet::new(timing_loop.sync.resolution),
            samples: SampleSet::new(timing_loop.sync.resolution),
            batch_count: 0,
            spent_s: 0.0,
            repetition_cost_s: 0.0,
            typical_latency_ns: 0,
        };
        state.record_batch(&batch);
        state.warm_up_samples.push(batch.samples[0]);
        if conditions.operation.collective == Collective::Barrier {
            state.check_barrier(timing_loop, warm_up_conditions)?;
        }
        Ok(state)
    }

    fn check_barrier(
        &mut self,
        timing_loop: &mut TimingLoop,
        mut conditions: CallConditions,
    ) -> Result<()> {
        let delay = BARRIER_CHECK_DELAY_NS
            + 4 * (timing_loop.sync.clock.error_ns() + timing_loop.sync.margin_ns()) as u64;
        for profile in [SkewProfile::FirstLate, SkewProfile::LastLate] {
            conditions.delay_injector.pattern =
                ArrivalPattern::Skewed(profile, SkewMagnitude::Nanoseconds(delay));
            self.is_incorrect |= !timing_loop
                .run_sample_batch(
                    &self.candidate,
                    &conditions,
                    SampleBatchRequest::SINGLE_VALIDATED_CALL,
                )?
                .is_correct;
        }
        Ok(())
    }

    fn record_batch(&mut self, batch: &SampleBatch) {
        let duration_s = batch.duration_ns as f64 / 1e9;
        self.is_incorrect |= !batch.is_correct;
        self.spent_s += duration_s;
        self.repetition_cost_s = duration_s / batch.samples.len() as f64;
    }

    pub fn run_sample_batch(
        &mut self,
        timing_loop: &mut TimingLoop,
        output: &mut WorkerOutput,
        conditions: &CallConditions,
        settings: &MeasurementSettings,
    ) -> Result<()> {
        let sample_count = self.samples.len();
        let target_batch_s = settings.max_time_s.min(settings.time_cap_s) / BATCHES_PER_MAX_TIME;
        let max_call_count =
            (target_batch_s.min(self.remaining_seconds(settings)) / self.repetition_cost_s) as u32;
        // Another algorithm ran last, so discard one short call to warm the instruction cache.
        let discarded_count = u32::from(max_call_count > 1);
        let timed_count = (max_call_count - discarded_count)
            .min(BASE_CALLS_PER_BATCH.max(sample_count / 8))
            .min(settings.max_repetitions / MIN_BATCH_COUNT)
            .min(settings.max_repetitions - sample_count)
            .max(1);
        // Repetition indices determine the delays, so all algorithms of a cell see the same
        // sequence.
        let repetitions = u64::from(sample_count + 1 - discarded_count)
            ..u64::from(sample_count + 1 + timed_count);
        self.batch_count += 1;
        // Warm buffers are not rewritten, so corruption must be detected before the next algorithm
        // runs.
        let validates_output = discarded_count > 0
            || !conditions.rewrites_buffers
            || self.batch_count.is_multiple_of(LONG_CALL_VALIDATION_PERIOD);
        let request = SampleBatchRequest {
            repetitions,
            validates_output,
            typical_latency_ns: self.typical_latency_ns,
        };

        output.report_task_start(
            self.index,
            self.repetition_cost_s * f64::from(discarded_count + timed_count),
        )?;
        let batch = timing_loop.run_sample_batch(&self.candidate, conditions, request)?;
        self.record_batch(&batch);
        let samples = &batch.samples[discarded_count as usize..];
        samples.iter().for_each(|&sample| self.samples.push(sample));
        // Limit the growth, so that one noisy batch does not lengthen the waits of the next.
        let latency = compute_median(samples.iter().map(|sample| sample.latency))
            .expect("a batch is not empty") as i64;
        self.typical_latency_ns = match self.typical_latency_ns {
            0 => latency.min(self.warm_up_samples.summarize(None).latency as i64),
            previous => latency.min(2 * previous),
        };
        Ok(())
    }

    pub fn core_latencies(&self) -> impl Iterator<Item = f64> {
        self.samples.core_latencies()
    }

    fn remaining_seconds(&self, settings: &MeasurementSettings) -> f64 {
        settings.time_cap_s - self.spent_s
    }

    /// Whether one more call would exceed the time cap.
    pub fn has_reached_time_cap(&self, settings: &MeasurementSettings) -> bool {
        self.repetition_cost_s > self.remaining_seconds(settings)
    }

    /// Applies the stopping rule.
    pub fn check_convergence(
        &self,
        settings: &MeasurementSettings,
        core_latency: Option<f64>,
    ) -> Convergence {
        let sample_count = self.samples.len();
        if self.is_incorrect
            || self.has_reached_time_cap(settings)
            || sample_count >= settings.max_repetitions
        {
            return Convergence::Exhausted;
        }
        if sample_count < settings.min_repetitions {
            return Convergence::NotConverged;
        }
        let summary = self.samples.summarize(core_latency);
        let lacks_samples =
            summary.has_locality_mismatch || summary.repetition_count < settings.min_repetitions;
        let time_factor = if summary.meets_precision(NOISY_RELATIVE_HALF_WIDTH) {
            1
        } else {
            MAX_RETRY_FACTOR
        };
        if lacks_samples && sample_count < MAX_RETRY_FACTOR * settings.min_repetitions {
            Convergence::NotConverged
        } else if self.spent_s >= f64::from(time_factor) * settings.max_time_s {
            Convergence::Exhausted
        } else if lacks_samples
            || self.batch_count < MIN_BATCH_COUNT
            || !summary.meets_precision(settings.precision)
        {
            Convergence::NotConverged
        } else {
            Convergence::Converged
        }
    }

    pub fn summarize(&self, core_latency: Option<f64>) -> SampleSummary {
        match self.samples.len() {
            0 => self.warm_up_samples.summarize(None),
            _ => self.samples.summarize(core_latency),
        }
    }

    /// Builds the task's row, without the energy columns.
    pub fn build_row(
        &self,
        task: &Task,
        operation: &Operation,
        settings: &MeasurementSettings,
        core_latency: Option<f64>,
    ) -> Row {
        if self.is_incorrect {
            let note = match operation.collective {
                Collective::Barrier => "a rank exited the barrier before another rank entered it",
                _ => "a rank's output was incorrect, or its input was modified",
            };
            return Row {
                note: note.into(),
                ..Row::new(task.clone(), Status::Wrong, Source::Measured)
            };
        }
        let summary = self.summarize(core_latency);
        let lacks_samples = summary.repetition_count < settings.min_repetitions;
        let reorders_floats = matches!(
            self.candidate,
            PreparedAlgorithm::Table {
                predicts_arrivals: true
            }
        ) && operation.collective.is_reduction()
            && operation.datatype.is_floating_point();
        let notes = [
            (reorders_floats, "measured as with exec --reorder-floats"),
            (
                self.samples.len() == 0,
                "no warm-up: the time cap allowed only one call",
            ),
            (
                self.samples.len() > 0 && lacks_samples && self.has_reached_time_cap(settings),
                "stopped by the time cap",
            ),
            (
                summary.has_start_jitter,
                "ranks could not start on time; see skew_us",
            ),
            (
                summary.has_locality_mismatch,
                "core-to-core latency differed from the rest of the cell",
            ),
        ];
        let notes = notes
            .iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, note)| *note);
        let to_microseconds = |nanoseconds: f64| Some((nanoseconds * 10.0).round() / 1e4);
        Row {
            latency_us: to_microseconds(summary.latency),
            latency_low_us: summary.interval.and_then(|[low, _]| to_microseconds(low)),
            latency_high_us: summary.interval.and_then(|[_, high]| to_microseconds(high)),
            run_time_us: to_microseconds(summary.run_time),
            elapsed_us: to_microseconds(summary.elapsed),
            skew_us: to_microseconds(summary.skew),
            repetition_count: Some(summary.repetition_count),
            missed_start_count: Some(summary.missed_start_count),
            core_to_core_latency_ns: summary.core_latency,
            note: notes.collect::<Vec<_>>().join("; "),
            ..Row::new(task.clone(), Status::Ok, Source::Measured)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Convergence {
    NotConverged,
    /// The confidence interval meets `settings.precision`. Sampling continues so that all
    /// algorithms in the cell stay interleaved.
    Converged,
    /// Failed validation, or reached a time or repetition limit.
    Exhausted,
}
