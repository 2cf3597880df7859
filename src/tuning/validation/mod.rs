//! Validates a table against the library default, and records the confirmed speedup.

mod confirm;
mod confirmation_summary;
mod outcome;
mod revert;
mod speedup;

pub use confirm::confirm_table;
pub use confirmation_summary::Confirmation;
pub use outcome::TuningOutcome;
pub use speedup::Speedup;
