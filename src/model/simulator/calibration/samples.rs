//! Selects the result rows to calibrate on, and splits them into training and held-out sets.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::collectives::algorithms::{Algorithm, PlanningContext};
use crate::model::results::{BALANCED, Row, Status, Task};
use crate::model::simulator::{MachineModel, SimulatedCall};
use crate::util::statistics::compute_median;

/// Limits the training set, which a fit simulates about 100 times.
const FIT_BUDGET: SimulationBudget = SimulationBudget {
    task_count: 400,
    step_count: 1 << 22,
};
/// Limits the training and held-out sets together.
const COMPARISON_BUDGET: SimulationBudget = SimulationBudget {
    task_count: 20_000,
    step_count: 1 << 27,
};
/// One task in this many is held out for validation.
const HOLDOUT_INTERVAL: usize = 4;
const MIN_TASKS_FOR_HOLDOUT: usize = 12;

#[derive(Clone, Copy)]
struct SimulationBudget {
    task_count: usize,
    step_count: usize,
}

impl SimulationBudget {
    /// Deducts one task if it fits. No task may use over 1/8 of the steps in `total`.
    fn try_reserve(&mut self, step_count: usize, total: Self) -> bool {
        let fits = self.task_count > 0 && step_count <= self.step_count.min(total.step_count / 8);
        if fits {
            (self.task_count, self.step_count) =
                (self.task_count - 1, self.step_count - step_count);
        }
        fits
    }
}

/// A task that was measured and can be simulated.
pub struct CalibrationSample {
    pub task: Task,
    /// The median of its rows, in seconds.
    pub latency: f64,
    call: SimulatedCall,
    algorithm: Algorithm,
}

#[derive(Default)]
pub struct CalibrationDataset {
    pub training: Vec<CalibrationSample>,
    pub held_out: Vec<CalibrationSample>,
    /// Keyed by the reason.
    pub skipped_row_counts: BTreeMap<&'static str, usize>,
    /// Whether only `default` rows are usable, whose actual algorithms are unknown.
    pub is_default_only: bool,
}

impl CalibrationDataset {
    /// Selects the usable rows, or a deterministic random subset if they exceed the budget.
    pub fn from_rows(rows: &[Row], model: &MachineModel) -> Result<Self> {
        let mut dataset = Self::default();
        let mut tasks = dataset
            .group_latencies_by_task(rows)?
            .into_iter()
            .collect_vec();
        tasks.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
        let has_holdout = tasks.len() >= MIN_TASKS_FOR_HOLDOUT;
        let (mut fit_budget, mut comparison_budget) = (FIT_BUDGET, COMPARISON_BUDGET);
        for (position, (task, latencies)) in (1..).zip(tasks) {
            let row_count = latencies.len();
            let over_budget = "a simulation cost over the calibration budget";
            if comparison_budget.task_count == 0 {
                dataset.skip_rows(over_budget, row_count);
                continue;
            }
            let Some(sample) = CalibrationSample::new(task, latencies, model) else {
                dataset.skip_rows(
                    "a layout or algorithm that the site cannot simulate",
                    row_count,
                );
                continue;
            };
            let step_count = sample.estimate_step_count(comparison_budget.step_count);
            let is_held_out = has_holdout && position % HOLDOUT_INTERVAL == 0;
            if !comparison_budget.try_reserve(step_count, COMPARISON_BUDGET) {
                dataset.skip_rows(over_budget, row_count);
            } else if !is_held_out && fit_budget.try_reserve(step_count, FIT_BUDGET) {
                dataset.training.push(sample);
            } else {
                dataset.held_out.push(sample);
            }
        }
        if dataset.training.is_empty() {
            std::mem::swap(&mut dataset.training, &mut dataset.held_out);
        }
        let reasons = (dataset.skipped_row_counts.iter())
            .map(|(reason, count)| format!("; {count} with {reason}"));
        ensure!(
            !dataset.training.is_empty(),
            "none of the {} rows can be simulated{}",
            rows.len(),
            reasons.format("")
        );
        Ok(dataset)
    }

    fn group_latencies_by_task<'a>(
        &mut self,
        rows: &'a [Row],
    ) -> Result<BTreeMap<&'a Task, Vec<f64>>> {
        let mut usable = Vec::new();
        for row in rows {
            match row
                .latency_us
                .filter(|&latency_us| latency_us > 0.0 && row.status == Status::Ok)
            {
                None => self.skip_rows("no latency", 1),
                Some(_) if !["", BALANCED].contains(&row.task.cell.arrival.as_str()) => {
                    self.skip_rows("unbalanced arrivals", 1);
                }
                Some(latency_us) => usable.push((row, latency_us / 1e6)),
            }
        }
        let libraries = usable.iter().map(|(row, _)| &row.library);
        let libraries = libraries
            .filter(|name| !name.is_empty())
            .unique()
            .collect_vec();
        ensure!(
            libraries.len() <= 1,
            "the results come from several libraries ({}); calibrate a site for each",
            libraries.iter().join(", ")
        );

        let has_schedule = |task: &Task| {
            let collective = task.cell.subject.to_collective();
            collective.is_ok_and(|collective| Algorithm::parse(collective, &task.algorithm).is_ok())
        };
        self.is_default_only = !usable.iter().any(|(row, _)| has_schedule(&row.task));
        let mut latencies = BTreeMap::<_, Vec<_>>::new();
        for (row, latency) in usable {
            if has_schedule(&row.task) || (self.is_default_only && row.task.algorithm.is_default())
            {
                latencies.entry(&row.task).or_default().push(latency);
            } else {
                self.skip_rows("an algorithm whose schedule is not known", 1);
            }
        }
        Ok(latencies)
    }

    fn skip_rows(&mut self, reason: &'static str, row_count: usize) {
        *self.skipped_row_counts.entry(reason).or_default() += row_count;
    }
}

impl CalibrationSample {
    fn new(task: &Task, latencies: Vec<f64>, model: &MachineModel) -> Option<Self> {
        let call = SimulatedCall::new(&task.cell, model).ok()?;
        let algorithm = call.resolve_algorithm(&task.algorithm).ok()?;
        let is_usable = call.as_call().rank_count() > 1
            && !algorithm.uses_arrivals()
            && algorithm.is_applicable(&call.as_call(), &PlanningContext::default());
        is_usable.then_some(Self {
            task: task.clone(),
            latency: compute_median(latencies)?,
            call,
            algorithm,
        })
    }

    /// Estimates the total step count from one rank's, stopping just above `limit`.
    fn estimate_step_count(&self, limit: usize) -> usize {
        let mut call = self.call.as_call();
        call.rank = call.rank_count() / 2;
        let steps = self
            .algorithm
            .build_schedule(&call, &PlanningContext::default());
        (steps.take(limit / call.rank_count() + 1).count() + 1) * call.rank_count()
    }
}

/// Each sample's latency on `model`, in seconds.
pub fn simulate_latencies(model: &MachineModel, samples: &[CalibrationSample]) -> Result<Vec<f64>> {
    let simulate_sample = |sample: &CalibrationSample| {
        let timing = model.simulate_call(&sample.algorithm, &sample.call.as_call(), &[]);
        let context = || format!("cannot simulate {:?}", sample.algorithm);
        Ok(timing.with_context(context)?.latency)
    };
    samples.par_iter().map(simulate_sample).collect()
}
