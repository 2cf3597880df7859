//! Verifies schedules by symbolic execution of all ranks.
//!
//! Execution uses the strictest semantics that the [rules](crate::collectives::schedule) allow:
//! sends are synchronous, and each channel carries one message at a time. A schedule that
//! terminates under these semantics terminates under any other with the same values, because the
//! rules order every pair of conflicting steps.

mod case;
mod execution;
mod in_flight;
mod memory;
mod rank;
mod result_check;
mod term;
#[cfg(test)]
mod tests;

pub use case::{InPlaceRanks, VerificationCase};

/// The properties that an algorithm declares and the verifier checks.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeclaredProperties {
    /// Reductions combine the ranks' inputs in rank order.
    pub preserves_rank_order: bool,
    /// Schedules may contain an [`Arrive`](crate::collectives::schedule::Step::Arrive) step.
    pub has_pre_arrival_steps: bool,
}
