//! Models the cost of a measurement, for search budgets and the replay site.

use super::results::Cell;

/// The number of collective calls that a measurement is assumed to make.
const CALLS_PER_MEASUREMENT: f64 = 10.0;

/// The cost of one measurement in a cell, as an affine function of its latency.
#[derive(Clone, Copy)]
pub struct CostModel {
    pub fixed_cost: f64,
    cost_per_microsecond: f64,
}

impl CostModel {
    /// Creates a model in node-seconds.
    pub fn new(cell: &Cell, fixed_node_seconds: f64) -> Self {
        Self {
            fixed_cost: fixed_node_seconds,
            cost_per_microsecond: f64::from(cell.layout.node_count) * CALLS_PER_MEASUREMENT * 1e-6,
        }
    }

    /// Converts a model in node-seconds to one in seconds.
    pub fn convert_to_seconds(self, node_count: u32) -> Self {
        Self {
            fixed_cost: self.fixed_cost / f64::from(node_count),
            cost_per_microsecond: self.cost_per_microsecond / f64::from(node_count),
        }
    }

    /// A measurement without a latency has only the fixed cost.
    pub fn estimate_cost(self, latency_us: Option<f64>) -> f64 {
        self.fixed_cost + self.cost_per_microsecond * latency_us.unwrap_or(0.0)
    }
}
