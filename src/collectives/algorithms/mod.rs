//! The collective algorithms. Each is a pure function from a call to one rank's schedule.
//!
//! An [`AlgorithmFamily`] is a parameterized algorithm, and an [`Algorithm`] is a family with a
//! value for each [`AlgorithmParameter`]. CONTRIBUTING.md describes how to add one.

mod algorithm;
pub mod arrival;
mod catalog;
mod flat;
pub mod forest;
mod hierarchy;
pub mod parameter;
mod primitives;
mod search_space;
mod sweep;
#[cfg(test)]
mod tests;
mod verification;

pub use algorithm::{Algorithm, AlgorithmFamily, RequiredContext, WaitMode};
pub use catalog::{get_catalog, list_families};
pub use parameter::AlgorithmParameter;
pub use search_space::{SearchAxis, SearchSpace};
pub use sweep::list_sweep_candidates;
pub use verification::AlgorithmVerifier;

/// Inputs other than the call that some algorithms require. Must be identical on all ranks.
#[derive(Clone, Debug, Default)]
pub struct PlanningContext {
    /// `None` means balanced arrivals.
    pub arrivals: Option<arrival::ArrivalEstimates>,
    pub forest: Option<forest::MappedForest>,
}
