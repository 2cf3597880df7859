//! Budgeted search by batch active learning. Each round refits the model and measures the tasks
//! with the highest expected regret reduction per unit cost. A round depends only on the campaign's
//! rows, so resuming or extending a search needs no other state.

use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;

use super::acquisition::{self, JointPosterior};
use super::batch_selection::{CandidateCosts, CandidatePool};
use super::budget_tracker::{BudgetTracker, compute_overhead_factor};
use super::{SearchInputs, crossovers, lacks_objective_metric};
use crate::collectives::table::Objective;
use crate::harness::campaign::Campaign;
use crate::model::fit::dataset::{CollectiveDataset, ConditionDataset, DEFAULT_INDEX};
use crate::model::results::Task;

struct RoundSchedule {
    /// The planned number of rounds. Cumulative spending grows quadratically, so that little is
    /// spent while the model is least informed.
    target_round_count: usize,
    /// The limit if measurements cost less than estimated.
    max_round_count: usize,
    /// The spent fraction of the budget at which the search stops.
    stop_fraction: f64,
    pool_size: usize,
}

const IMMEDIATE_SCHEDULE: RoundSchedule = RoundSchedule {
    target_round_count: 16,
    max_round_count: 48,
    stop_fraction: 0.99,
    pool_size: 1024,
};
const QUEUED_SCHEDULE: RoundSchedule = RoundSchedule {
    target_round_count: 3,
    max_round_count: 4,
    stop_fraction: 0.85,
    pool_size: 2048,
};

/// A round's measurements cost at least this multiple of the previous round's launch overhead.
const MIN_ROUND_TO_OVERHEAD_RATIO: f64 = 3.0;

/// The spent fraction of the budget at which crossover midpoints become candidates.
const REFINEMENT_START_FRACTION: f64 = 0.3;

pub fn run_search(
    campaign: &mut Campaign,
    tracker: &BudgetTracker,
    inputs: &SearchInputs,
) -> Result<()> {
    let schedule = if campaign.uses_scheduler() {
        QUEUED_SCHEDULE
    } else {
        IMMEDIATE_SCHEDULE
    };
    let objective = inputs.fit_options.objective;
    let can_refine = campaign.supports_any_task()?;
    // Collect any jobs that an earlier run left in the queue.
    tracker.measure_tasks(campaign, &[])?;
    let mut overhead_fraction = 0.0;
    for round in 1..=schedule.max_round_count {
        let spent_fraction = tracker.compute_spent(campaign) / tracker.search_budget;
        if spent_fraction >= schedule.stop_fraction || lacks_objective_metric(campaign, objective) {
            break;
        }
        let progress = if round == schedule.max_round_count {
            1.0
        } else {
            spent_fraction.sqrt() + 1.0 / schedule.target_round_count as f64
        };
        // Cost above the model's estimate may be launch overhead, which must not shrink the round's
        // target. It does reduce `remaining`, because a job that exhausts the budget loses entire
        // layouts.
        let overhead_factor = compute_overhead_factor(campaign);
        let scaled_budget = tracker.search_budget / overhead_factor.min(1.0);
        let round_budget = RoundBudget {
            target: (progress.min(1.0).powi(2) - spent_fraction)
                .max(MIN_ROUND_TO_OVERHEAD_RATIO * overhead_fraction)
                * scaled_budget,
            remaining: (1.0 - spent_fraction) * tracker.search_budget / overhead_factor,
        };
        let mut measurements = inputs.collect_measurements(campaign, campaign.plan())?;
        if can_refine && spent_fraction >= REFINEMENT_START_FRACTION {
            for task in crossovers::list_midpoint_tasks(campaign.rows(), objective) {
                measurements.add_planned_task(&task)?;
            }
        }
        let collective_datasets = measurements.into_datasets()?;
        let mut pools = build_candidate_pools(
            &collective_datasets,
            campaign,
            tracker,
            objective,
            round_budget.remaining,
            schedule.pool_size,
        );
        let (tasks, batch_cost) = select_batch(&mut pools, round_budget);
        if tasks.is_empty() || tracker.measure_tasks(campaign, &tasks)?.len() < tasks.len() {
            break;
        }
        overhead_fraction = tracker.compute_spent(campaign) / tracker.search_budget
            - spent_fraction
            - batch_cost / scaled_budget;
    }
    Ok(())
}

/// Both amounts are in the cost model's units, without overhead.
#[derive(Clone, Copy)]
struct RoundBudget {
    target: f64,
    remaining: f64,
}

fn build_candidate_pools<'a>(
    collective_datasets: &'a [CollectiveDataset],
    campaign: &Campaign,
    tracker: &BudgetTracker,
    objective: Objective,
    max_cost: f64,
    pool_size: usize,
) -> Vec<CandidatePool<'a>> {
    let datasets = collective_datasets.iter().flat_map(|collective_data| {
        collective_data
            .datasets
            .iter()
            .map(move |dataset| (collective_data, dataset))
    });
    let attach_costs =
        |(collective_data, dataset): (&'a CollectiveDataset, &'a ConditionDataset)| {
            let points = acquisition::subsample_points(collective_data, dataset);
            let get_cost_model = |&point| {
                tracker.get_cost_model(
                    campaign,
                    &collective_data.make_task(dataset, point, DEFAULT_INDEX),
                )
            };
            let costs = CandidateCosts {
                cost_models: points.iter().map(get_cost_model).collect(),
                uses_predicted_latency: objective == Objective::Latency,
                max_cost,
            };
            (collective_data, dataset, points, costs)
        };
    let datasets = datasets.filter(|(_, dataset)| !dataset.points.is_empty());
    // A joint posterior is large, so each is dropped as soon as its pool is built.
    (datasets.map(attach_costs).collect_vec().into_par_iter())
        .map(|(collective_data, dataset, points, costs)| {
            let posterior = JointPosterior::new(collective_data, dataset, points);
            CandidatePool::new(collective_data, dataset, &posterior, &costs, pool_size)
        })
        .collect()
}

/// Greedily selects tasks by value per cost until `round_budget.target` is reached. Returns them
/// with their total expected cost.
fn select_batch(pools: &mut [CandidatePool], round_budget: RoundBudget) -> (Vec<Task>, f64) {
    let (mut tasks, mut batch_cost) = (Vec::new(), 0.0);
    while batch_cost < round_budget.target {
        let best_per_pool = pools.iter().enumerate().filter_map(|(pool_index, pool)| {
            Some((
                pool_index,
                pool.find_best(round_budget.remaining - batch_cost)?,
            ))
        });
        let Some((pool_index, (candidate_index, candidate))) =
            best_per_pool.max_by(|(_, a), (_, b)| {
                a.1.compute_value_per_cost()
                    .total_cmp(&b.1.compute_value_per_cost())
            })
        else {
            break;
        };
        batch_cost += candidate.expected_cost;
        tasks.push(pools[pool_index].select_candidate(candidate_index));
    }
    (tasks, batch_cost)
}
