//! Arrival-aware algorithms, which plan around each rank's estimated arrival time. They are correct
//! for any actual arrival times, provided that all ranks use the same [`ArrivalEstimates`].

mod arrival_order;
mod bdr;
mod block_ring;
mod clairvoyant;
mod early_ring;
mod estimates;
mod families;
mod gather;
mod plan;
mod prr;
mod scatter;
mod slt;
mod stragglar;
#[cfg(test)]
mod tests;
mod tree;

pub use estimates::{ArrivalEstimates, MessageCost};
pub(super) use families::make_families;

/// The note on result rows whose algorithm was given the actual arrival times.
pub const ORACLE_NOTE: &str = "perfect foresight: planned from the true arrivals, at no cost";
