//! The tuning pipeline: search, validation, export and the report.

pub mod export;
pub mod pipeline;
pub mod report;
pub mod search;
pub mod validation;
