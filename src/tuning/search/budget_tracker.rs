//! Tracks a campaign's spending and enforces its budget. Costs are in node-seconds, or in seconds
//! for a time budget.

use anyhow::Result;
use itertools::Itertools;

use super::Budget;
use crate::harness::campaign::Campaign;
use crate::model::cost::CostModel;
use crate::model::results::{Row, Task};

pub struct BudgetTracker {
    /// The part of the budget that is not reserved for validating the table.
    pub search_budget: f64,
    /// The total budget, if it is a duration.
    time_budget_seconds: Option<f64>,
}

impl BudgetTracker {
    pub fn new(campaign: &mut Campaign, budget: Option<Budget>) -> Self {
        let total = match budget {
            None => f64::INFINITY,
            Some(Budget::NodeHours(hours)) => hours * 3600.0,
            Some(Budget::SweepFraction(fraction)) => fraction * campaign.estimate_sweep_cost(),
            Some(Budget::Time(time)) => time.as_secs_f64(),
        };
        let time_budget_seconds = matches!(budget, Some(Budget::Time(_))).then_some(total);
        if time_budget_seconds.is_none() && total.is_finite() {
            campaign.set_budget(total);
        }
        Self {
            search_budget: total * (1.0 - campaign.get_reserved_fraction()),
            time_budget_seconds,
        }
    }

    pub fn covers_full_sweep(&self, campaign: &Campaign) -> bool {
        let min_node_count = campaign
            .plan()
            .iter()
            .map(|task| task.cell.layout.node_count)
            .min();
        let node_count = min_node_count
            .filter(|_| self.time_budget_seconds.is_some())
            .unwrap_or(1);
        self.search_budget * f64::from(node_count) >= campaign.estimate_sweep_cost()
    }

    pub fn compute_spent(&self, campaign: &Campaign) -> f64 {
        let costs = campaign.rows().iter().map(|row| {
            self.get_cost_model(campaign, &row.task)
                .estimate_cost(row.latency_us)
        });
        costs.sum::<f64>() * compute_overhead_factor(campaign)
    }

    /// Returns the cost model in the budget's unit, without the [overhead
    /// factor](compute_overhead_factor).
    pub fn get_cost_model(&self, campaign: &Campaign, task: &Task) -> CostModel {
        let model = CostModel::new(&task.cell, campaign.estimate_node_seconds(task));
        match self.time_budget_seconds {
            Some(_) => model.convert_to_seconds(task.cell.layout.node_count),
            None => model,
        }
    }

    /// Measures as many of `tasks` as the budget allows, and returns their rows.
    pub fn measure_tasks(&self, campaign: &mut Campaign, tasks: &[Task]) -> Result<Vec<Row>> {
        let Some(seconds) = self.time_budget_seconds else {
            return campaign.measure(tasks);
        };
        // Sites enforce node-seconds, and seconds convert exactly only for a single node count. A
        // scheduler should receive all jobs at once, so there the batch's mean node count is used.
        let is_queued = campaign.uses_scheduler();
        let groups = tasks
            .iter()
            .cloned()
            .into_group_map_by(|task| (!is_queued).then_some(task.cell.layout.node_count));
        let mut rows = Vec::new();
        for (_, group) in groups.into_iter().sorted_by_key(|group| group.0) {
            let cost_limit = self.convert_to_node_seconds(campaign, &group, self.search_budget);
            campaign.set_budget(cost_limit / (1.0 - campaign.get_reserved_fraction()));
            rows.extend(campaign.measure(&group)?);
        }
        campaign.set_budget(self.convert_to_node_seconds(campaign, campaign.plan(), seconds));
        Ok(rows)
    }

    /// Returns the campaign's cost in node-seconds at a total time of `seconds`, if the remaining
    /// time is spent on `tasks`.
    fn convert_to_node_seconds(&self, campaign: &Campaign, tasks: &[Task], seconds: f64) -> f64 {
        let node_seconds: f64 = tasks
            .iter()
            .map(|task| campaign.estimate_node_seconds(task))
            .sum();
        let time: f64 = tasks
            .iter()
            .map(|task| self.get_cost_model(campaign, task).fixed_cost)
            .sum();
        campaign.get_used_node_seconds()
            + (seconds - self.compute_spent(campaign)).max(0.0) * node_seconds / time
    }
}

/// Returns the actual cost so far divided by the modeled cost, which omits launch overhead.
pub fn compute_overhead_factor(campaign: &Campaign) -> f64 {
    let estimate_row_cost = |row: &Row| {
        CostModel::new(&row.task.cell, campaign.estimate_node_seconds(&row.task))
            .estimate_cost(row.latency_us)
    };
    let factor = campaign.get_used_node_seconds()
        / campaign.rows().iter().map(estimate_row_cost).sum::<f64>();
    if factor.is_normal() { factor } else { 1.0 }
}
