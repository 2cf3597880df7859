//! General utilities: files, host lists, output rules, statistics, tables, units and suggestions.

pub mod files;
pub mod hostlist;
#[cfg(feature = "cli")]
pub mod memory_limits;
pub mod outputs;
#[cfg(feature = "cli")]
pub mod state_files;
#[cfg(feature = "cli")]
pub mod statistics;
pub mod suggest;
#[cfg(feature = "cli")]
pub mod text_table;
#[cfg(feature = "cli")]
pub mod toml_document;
pub mod units;
