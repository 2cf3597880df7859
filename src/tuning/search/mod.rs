//! Selects the tasks that `tune` measures: a full sweep, budgeted active learning, or a genetic
//! search.

mod acquisition;
mod active_learning;
mod batch_selection;
mod budget;
mod budget_tracker;
mod cell_search;
mod crossovers;
mod genetic;

use anyhow::{Context, Result, ensure};
pub use budget::Budget;
use budget_tracker::BudgetTracker;
use itertools::Itertools;

use crate::collectives::table::{Objective, Source};
use crate::harness::campaign::Campaign;
use crate::harness::site::{self, TaskBatch};
use crate::model::fit::{self, Condition, FitResult, Measurements, subsample_evenly};
use crate::model::results::{Row, Status, Task};
use crate::util::units::format_cost;

/// Limits on the tasks that a `--prior` site evaluates, to bound simulation time.
const MAX_PRIOR_TASKS: usize = 4000;
const MAX_PRIOR_RANKS: u32 = 512;

/// The flags of `colltune tune` document the fields.
#[derive(Clone, Debug, Default)]
pub struct SearchOptions {
    pub budget: Option<Budget>,
    pub genetic: bool,
    pub evaluations: Option<u32>,
    pub prior: Option<String>,
}

/// The model's inputs other than the campaign's rows.
struct SearchInputs {
    fit_options: fit::FitOptions,
    prior_rows: Vec<Row>,
}

impl SearchInputs {
    fn collect_measurements(
        &self,
        campaign: &Campaign,
        planned_tasks: &[Task],
    ) -> Result<Measurements<'_>> {
        let mut measurements = Measurements::new(&self.fit_options);
        let system = campaign.find_required_system()?;
        for row in campaign.rows() {
            match system.as_ref().filter(|_| row.system.is_empty()) {
                // The row was measured on the same site by a release without the `system` column.
                Some(system) => measurements.add_row(&Row {
                    system: system.clone(),
                    ..row.clone()
                })?,
                None => measurements.add_row(row)?,
            }
        }
        planned_tasks
            .iter()
            .try_for_each(|task| measurements.add_planned_task(task))?;
        self.prior_rows
            .iter()
            .try_for_each(|row| measurements.add_prior_row(row))?;
        Ok(measurements)
    }
}

/// Measures the campaign's plan, or the subset that the search selects within the budget, and fits
/// a table that covers the entire plan.
pub fn tune_campaign(
    campaign: &mut Campaign,
    options: &SearchOptions,
    objective: Objective,
) -> Result<FitResult> {
    let inputs = SearchInputs {
        fit_options: fit::FitOptions {
            objective,
            // One table serves all the conditions of a suite.
            across: Condition::SYSTEM_CONDITIONS.into(),
            ..fit::FitOptions::default()
        },
        prior_rows: options
            .prior
            .as_deref()
            .map_or(Ok(Vec::new()), |site| collect_prior_rows(campaign, site))?,
    };
    let budget = options.budget.or(campaign
        .get_default_budget_node_hours()
        .map(Budget::NodeHours));
    let tracker = BudgetTracker::new(campaign, budget);
    let mut plan = campaign.plan().to_vec();
    if options.genetic {
        genetic::run_search(
            campaign,
            &tracker,
            objective,
            options.evaluations.map(|count| count as usize),
        )?;
        plan.clear();
    } else if tracker.covers_full_sweep(campaign) {
        tracker.measure_tasks(campaign, &plan)?;
    } else {
        active_learning::run_search(campaign, &tracker, &inputs)?;
    }
    ensure!(
        !campaign.rows().is_empty(),
        "the budget is too small for one measurement; the full sweep of {} measurements costs {}",
        campaign.plan().len(),
        format_cost(campaign.estimate_sweep_cost())
    );

    let mut fit = inputs.collect_measurements(campaign, &plan)?.fit()?;
    if budget.is_some() {
        let (spent, sweep_cost) = (
            campaign.get_used_node_seconds(),
            campaign.estimate_sweep_cost(),
        );
        fit.summary.notes.push(format!(
            "{} measurements cost {}, {:.2}% of the full sweep of {}",
            campaign.rows().len(),
            format_cost(spent),
            100.0 * spent / sweep_cost,
            campaign.plan().len()
        ));
    }
    if let Some(site) = &options.prior {
        fit.summary.notes.push(format!(
            "predictions for unmeasured cells use the prior `{site}`"
        ));
    }
    Ok(fit)
}

/// Returns whether rows succeed but none has the objective, for example without an energy counter.
/// Further measurements would be useless.
fn lacks_objective_metric(campaign: &Campaign, objective: Objective) -> bool {
    let rows = || campaign.rows().iter();
    rows().any(|row| row.status == Status::Ok)
        && rows().all(|row| row.get_objective_value(objective).is_none())
}

/// Evaluates a subsample of the plan on the simulated or replay site `name`.
fn collect_prior_rows(campaign: &Campaign, name: &str) -> Result<Vec<Row>> {
    let mut site = site::open_site(name)?.site;
    ensure!(
        site.source() != Source::Measured,
        "--prior requires a simulated or replay site, but `{name}` runs real measurements"
    );
    if !campaign.allows_mixed_systems() {
        site.check_single_system()
            .with_context(|| format!("--prior {name}"))?;
    }
    let eligible = campaign
        .plan()
        .iter()
        .filter(|task| task.cell.layout.rank_count <= MAX_PRIOR_RANKS);
    let eligible = eligible
        .filter(|task| site.check_task(task).is_ok())
        .collect_vec();
    let tasks = subsample_evenly(&eligible, MAX_PRIOR_TASKS)
        .map(|&task| task.clone())
        .collect_vec();
    let (temp_directory, mut rows) = (tempfile::tempdir()?, Vec::new());
    site.measure_batch(
        TaskBatch::new(&tasks, campaign.suite(), temp_directory.path()),
        &mut |row| {
            rows.extend(row.latency_us.is_some().then_some(row));
            Ok(())
        },
    )?;
    ensure!(
        !rows.is_empty(),
        "--prior: `{name}` has no latency for any of the suite's cells of up to {MAX_PRIOR_RANKS} ranks"
    );
    Ok(rows)
}
