//! Process arrival patterns, synthetic or traced: the time at which each rank enters a collective.

mod pattern;
mod trace;

pub use pattern::{ArrivalPattern, MAX_DELAY_SECONDS, SkewMagnitude, SkewProfile};
pub use trace::{ArrivalTrace, TracedCall};
