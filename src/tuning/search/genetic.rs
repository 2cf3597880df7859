//! Runs a genetic search in every cell of a campaign. Each batch holds one generation of all cells.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::budget_tracker::BudgetTracker;
use super::cell_search::GeneticSearch;
use super::crossovers::list_adjacent_winner_tasks;
use super::lacks_objective_metric;
use crate::collectives::algorithms::SearchSpace;
use crate::collectives::layout::Layout;
use crate::collectives::table::Objective;
use crate::harness::campaign::Campaign;
use crate::model::results::{Cell, Task};

/// A scheduler gets fewer, larger generations, because each one waits in the queue.
const GENERATION_COUNT: usize = 20;
const QUEUED_GENERATION_COUNT: usize = 6;

/// Without `--evaluations`, a cell evaluates this fraction of its search space, with a lower bound.
const DEFAULT_EVALUATION_FRACTION: f64 = 0.05;
const MIN_DEFAULT_EVALUATIONS: usize = 40;

pub fn run_search(
    campaign: &mut Campaign,
    tracker: &BudgetTracker,
    objective: Objective,
    max_evaluations: Option<usize>,
) -> Result<()> {
    ensure!(
        campaign.supports_any_task()?,
        "--genetic requires a site that can run any algorithm; a replay site has only the algorithms in its file"
    );
    let (mut searches, mut batch) = create_searches(campaign, max_evaluations)?;
    let generation_count = if campaign.uses_scheduler() {
        QUEUED_GENERATION_COUNT
    } else {
        GENERATION_COUNT
    };
    loop {
        let propose_generation = |(cell, search): &mut (Cell, GeneticSearch)| {
            let task = |name: String| Task {
                cell: cell.clone(),
                algorithm: name.into(),
            };
            search
                .ask(generation_count)
                .iter()
                .map(ToString::to_string)
                .map(task)
                .collect_vec()
        };
        let proposals = searches.iter_mut().map(propose_generation).collect_vec();
        batch.extend(proposals.iter().flatten().cloned());
        if batch.is_empty() {
            let tasks = list_adjacent_winner_tasks(campaign.rows(), objective);
            return tracker.measure_tasks(campaign, &tasks).map(drop);
        }
        let rows = tracker.measure_tasks(campaign, &batch)?;
        if rows.len() < batch.len() || lacks_objective_metric(campaign, objective) {
            return Ok(());
        }
        let costs: FxHashMap<_, _> = rows
            .iter()
            .map(|row| (&row.task, row.get_objective_value(objective)))
            .collect();
        for ((_, search), tasks) in searches.iter_mut().zip(&proposals) {
            search.tell(tasks.iter().map(|task| costs.get(task).copied().flatten()));
        }
        batch.clear();
    }
}

type CellSearches = Vec<(Cell, GeneticSearch)>;

/// Returns one search per cell, and the planned tasks outside their search spaces, such as
/// `default`.
fn create_searches(
    campaign: &Campaign,
    max_evaluations: Option<usize>,
) -> Result<(CellSearches, Vec<Task>)> {
    let mut cells = BTreeMap::<&Cell, Vec<&Task>>::new();
    for task in campaign.plan() {
        cells.entry(&task.cell).or_default().push(task);
    }
    let (mut searches, mut extra_tasks) = (Vec::new(), Vec::new());
    let suite = campaign.suite();
    for ((cell, planned_tasks), stream) in cells.into_iter().zip(0..) {
        let space = SearchSpace::new(
            cell.subject.to_collective()?,
            &Layout::from_block_mapping(cell.layout),
            cell.bytes as usize,
        );
        let default_evaluations = ((DEFAULT_EVALUATION_FRACTION * space.count_algorithms() as f64)
            as usize)
            .max(MIN_DEFAULT_EVALUATIONS);
        let is_allowed = |family: &str| {
            suite.algorithms.is_empty()
                || planned_tasks
                    .iter()
                    .any(|task| task.algorithm.family_name() == family)
        };
        let search = GeneticSearch::new(
            space,
            is_allowed,
            max_evaluations.unwrap_or(default_evaluations),
            suite.seed,
            stream,
        );
        extra_tasks.extend(
            planned_tasks
                .into_iter()
                .filter(|task| !search.includes_family(task.algorithm.family_name()))
                .cloned(),
        );
        searches.push((cell.clone(), search));
    }
    Ok((searches, extra_tasks))
}
