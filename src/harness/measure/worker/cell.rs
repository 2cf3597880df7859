//! Measures one cell: interleaves sample batches of its algorithms in random order until each has
//! converged or reached a limit.

use std::slice;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rand::seq::SliceRandom;

use super::Worker;
use super::delay_injection::DelayInjector;
use super::task_state::{Convergence, TaskState};
use super::timing_loop::CallConditions;
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::arrivals::ArrivalPattern;
use crate::collectives::collective::Collective;
use crate::collectives::reduction::Datatype;
use crate::collectives::table::Source;
use crate::harness::measure::estimate::estimate_latency;
use crate::model::results::{Cell, Row, Status, Task};
use crate::model::workloads::Workload;
use crate::runtime::engine::Operation;
use crate::util::statistics::compute_upper_median;
use crate::util::suggest;

impl Worker<'_> {
    /// Writes a row for each task in `indices`. All of them must belong to the same cell.
    pub(super) fn measure_cell(&mut self, indices: &[usize]) -> Result<()> {
        let tasks = &self.launch.tasks;
        let cell = &tasks[indices[0]].cell;
        if let Some(workload) = cell.subject.as_workload() {
            return self.measure_workload(workload, indices);
        }
        let pattern = match Workload::from_name(&cell.arrival) {
            Some(workload) => self.get_workload_arrivals(workload, indices[0])?,
            None => ArrivalPattern::for_cell(&cell.arrival, cell.subject.name(), cell.bytes),
        };
        self.output
            .report_task_start(indices[0], estimate_latency(cell))?;
        let conditions = match self.prepare_cell(cell, pattern) {
            Ok(conditions) if conditions.delay_injector.pattern.is_relative() => {
                self.measure_baseline_latency(conditions, indices[0])?
            }
            other => other,
        };
        let conditions = match conditions {
            Ok(conditions) => conditions,
            Err(cause) => {
                return (indices.iter())
                    .try_for_each(|&index| self.record_unsupported(index, &cause));
            }
        };

        let mut states = Vec::new();
        for &index in indices {
            match self.prepare_task(index, &tasks[index], &conditions)? {
                Ok(state) => states.push(state),
                Err(cause) => self.record_unsupported(index, &cause)?,
            }
            // Write a terminated task's row now, without waiting for the other tasks' warm-up.
            self.record_terminated_tasks(&mut states, &conditions, None)?;
        }
        let mut core_latency = None;
        while self.run_round(&mut states, &conditions, &mut core_latency)? {
            self.record_terminated_tasks(&mut states, &conditions, core_latency)?;
        }
        (states.iter()).try_for_each(|state| self.record_task(state, &conditions, core_latency))
    }

    fn prepare_cell(
        &mut self,
        cell: &Cell,
        pattern: Result<ArrivalPattern>,
    ) -> Result<CallConditions> {
        let seed = self.launch.settings.seed;
        let conditions = pattern.and_then(|pattern| parse_conditions(cell, pattern, seed));
        let conditions = conditions.and_then(|conditions| {
            let engine = &self.timing_loop.resources.engine;
            let call = conditions.operation.to_call(engine.layout(), engine.rank());
            self.timing_loop
                .buffers
                .prepare(&conditions.operation, &call)?;
            Ok(conditions)
        });
        self.timing_loop.sync.agree_on_result(conditions)
    }

    /// Measures the balanced latency of `default` in the cell of task `index`, to scale relative
    /// delays. The inner error means that `default` does not support the cell.
    fn measure_baseline_latency(
        &mut self,
        mut conditions: CallConditions,
        index: usize,
    ) -> Result<Result<CallConditions>> {
        let task = Task {
            cell: self.launch.tasks[index].cell.clone(),
            algorithm: DEFAULT.into(),
        };
        let mut balanced = conditions.clone();
        balanced.delay_injector.pattern = ArrivalPattern::Balanced;
        self.output.is_measuring_baseline = true;
        let mut state = self.prepare_task(index, &task, &balanced)?;
        let mut core_latency = None;
        while let Ok(state) = &mut state
            && self.run_round(slice::from_mut(state), &balanced, &mut core_latency)?
        {}
        self.output.is_measuring_baseline = false;
        let state =
            state.context("cannot measure the latency of `default`, which scales the delays");
        Ok(state.map(|state| {
            conditions.delay_injector.balanced_latency =
                state.summarize(core_latency).latency / 1e9;
            conditions
        }))
    }

    /// Prepares and warms up a task. The inner error means that the task is unsupported.
    fn prepare_task(
        &mut self,
        index: usize,
        task: &Task,
        conditions: &CallConditions,
    ) -> Result<Result<TaskState>> {
        let delay = conditions.delay_injector.max_delay_ns() as f64 / 1e9;
        (self.output).report_task_start(index, estimate_latency(&task.cell) + 2.0 * delay)?;
        // Wait for rank 0 to record the task index, so that a crash is attributed to this task.
        self.timing_loop.sync.synchronize_ranks();
        let candidate = self
            .timing_loop
            .resources
            .prepare_candidate(task, &conditions.operation);
        match self.timing_loop.sync.agree_on_result(candidate) {
            Ok(candidate) => {
                TaskState::warm_up(index, candidate, &mut self.timing_loop, conditions).map(Ok)
            }
            Err(cause) => Ok(Err(cause)),
        }
    }

    /// Runs one batch of every task that is not exhausted, and updates `core_latency` to the median
    /// over all batches. Returns false, without running any, if no task needs more samples.
    fn run_round(
        &mut self,
        states: &mut [TaskState],
        conditions: &CallConditions,
        core_latency: &mut Option<f64>,
    ) -> Result<bool> {
        let settings = &self.launch.settings;
        let statuses = states
            .iter()
            .map(|state| state.check_convergence(settings, *core_latency));
        let statuses = statuses.collect_vec();
        if !statuses.contains(&Convergence::NotConverged) {
            return Ok(false);
        }
        let active_indices = statuses
            .iter()
            .positions(|&status| status != Convergence::Exhausted);
        let mut active_indices = active_indices.collect_vec();
        active_indices.shuffle(&mut self.rng);
        for index in active_indices {
            states[index].run_sample_batch(
                &mut self.timing_loop,
                &mut self.output,
                conditions,
                settings,
            )?;
        }
        *core_latency = compute_upper_median(states.iter().flat_map(TaskState::core_latencies));
        Ok(true)
    }

    /// Writes and removes the tasks that failed validation or reached the time cap.
    fn record_terminated_tasks(
        &mut self,
        states: &mut Vec<TaskState>,
        conditions: &CallConditions,
        core_latency: Option<f64>,
    ) -> Result<()> {
        let is_terminated = |state: &mut TaskState| {
            state.is_incorrect || state.has_reached_time_cap(&self.launch.settings)
        };
        let terminated = states.extract_if(.., is_terminated).collect_vec();
        (terminated.iter()).try_for_each(|state| self.record_task(state, conditions, core_latency))
    }

    fn record_task(
        &mut self,
        state: &TaskState,
        conditions: &CallConditions,
        core_latency: Option<f64>,
    ) -> Result<()> {
        let mut row = state.build_row(
            &self.launch.tasks[state.index],
            &conditions.operation,
            &self.launch.settings,
            core_latency,
        );
        if let Some(power) = self.power.as_mut().filter(|_| !state.is_incorrect) {
            power.add_energy_to_row(
                &mut row,
                state.index,
                state.repetition_cost_s,
                &mut self.timing_loop,
                &mut self.output,
                |timing_loop, repetitions| {
                    timing_loop.run_untimed_calls(&state.candidate, conditions, repetitions)
                },
            )?;
        }
        self.output.write_row(row)
    }

    pub(super) fn record_unsupported(&mut self, index: usize, cause: &anyhow::Error) -> Result<()> {
        let task = self.launch.tasks[index].clone();
        self.output.write_row(Row {
            note: format!("{cause:#}"),
            ..Row::new(task, Status::Unsupported, Source::Measured)
        })
    }
}

/// Empty fields of `cell` take their default values.
fn parse_conditions(cell: &Cell, pattern: ArrivalPattern, seed: u64) -> Result<CallConditions> {
    let rewrites_buffers = match cell.buffers.as_str() {
        "" | "rewritten" => true,
        "warm" => false,
        other => bail!(suggest::make_unknown_name_error(
            "buffer mode",
            other,
            ["rewritten", "warm"]
        )),
    };
    Ok(CallConditions {
        operation: parse_operation(cell)?,
        delay_injector: DelayInjector {
            pattern,
            seed,
            balanced_latency: 0.0,
        },
        rewrites_buffers,
    })
}

fn parse_operation(cell: &Cell) -> Result<Operation> {
    let collective = cell.subject.to_collective()?;
    let bytes = match collective {
        Collective::Barrier => 0,
        _ => cell.bytes as usize,
    };
    let divides_evenly = |datatype: Datatype| bytes.is_multiple_of(datatype.size_bytes());
    let datatype = match cell.datatype.as_str() {
        "" if collective.is_reduction() || divides_evenly(Datatype::default()) => {
            Datatype::default()
        }
        "" => Datatype::Uint8,
        name => name.parse()?,
    };
    ensure!(
        divides_evenly(datatype),
        "bytes = {bytes} is not a multiple of the size of `{datatype}`"
    );
    let op = match cell.op.as_str() {
        "" => Default::default(),
        name => name.parse()?,
    };
    let count = bytes / datatype.size_bytes();
    (i32::try_from(count).ok()).context("the element count exceeds MPI's limit of 2^31 - 1")?;
    Ok(Operation {
        collective,
        count,
        datatype,
        op,
        root: 0,
        in_place: false,
    })
}
