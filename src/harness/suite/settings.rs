//! Measurement settings: target precision, repetition counts and time limits.

use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::Suite;
use crate::model::workloads::WorkloadConfig;

/// Limits memory use, because every rank stores all samples of a cell.
const MAX_REPETITIONS: u32 = 100_000;
const SECONDS_PER_DAY: f64 = 86400.0;

/// The suite's measurement keys, with defaults applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MeasurementSettings {
    /// Random seed for the arrival patterns and the order of the algorithms.
    pub seed: u64,
    /// Target half-width of the median's 95% confidence interval, as a fraction of the median.
    pub precision: f64,
    pub min_repetitions: u32,
    pub max_repetitions: u32,
    /// Soft limit: a task with `min_repetitions` samples stops after this time, even if `precision`
    /// is not met.
    pub max_time_s: f64,
    /// Hard limit: no call starts that would exceed it, even below `min_repetitions`.
    pub time_cap_s: f64,
    /// Whether to measure energy, on nodes that have counters.
    pub energy: bool,
    pub workloads: WorkloadConfig,
}

impl Default for MeasurementSettings {
    fn default() -> Self {
        Self {
            seed: 0,
            precision: 0.02,
            min_repetitions: 7,
            max_repetitions: 1000,
            max_time_s: 0.25,
            time_cap_s: 10.0,
            energy: true,
            workloads: WorkloadConfig::default(),
        }
    }
}

impl MeasurementSettings {
    /// Adjusts any default that would conflict with an explicit key.
    pub(super) fn from_suite(suite: &Suite, defaults: &Self) -> Result<Self> {
        let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
        let max_time_s = seconds(suite.max_time).unwrap_or(defaults.max_time_s);
        let min_repetitions = suite.min_repetitions;
        let max_repetitions = (suite.max_repetitions)
            .unwrap_or(defaults.max_repetitions.max(min_repetitions.unwrap_or(0)));
        let settings = Self {
            seed: suite.seed,
            precision: suite.precision.unwrap_or(defaults.precision),
            min_repetitions: min_repetitions
                .unwrap_or(defaults.min_repetitions.min(max_repetitions)),
            max_repetitions,
            max_time_s,
            time_cap_s: seconds(suite.time_cap).unwrap_or(defaults.time_cap_s.max(max_time_s)),
            energy: suite.energy.unwrap_or(defaults.energy),
            workloads: suite.load_workload_config(&defaults.workloads)?,
        };
        match settings.find_invalid_key() {
            Some((key, cause)) => Err(suite.document.make_error_for_key(key, "", cause)),
            None => Ok(settings),
        }
    }

    /// Validates settings that were deserialized directly, not built from a suite.
    pub fn validate(&self) -> Result<()> {
        (self.find_invalid_key()).map_or(Ok(()), |(_, cause)| Err(anyhow!(cause)))
    }

    /// Returns the first key whose value is out of range, with an error message.
    fn find_invalid_key(&self) -> Option<(&'static str, String)> {
        let is_valid_time = |seconds: f64| seconds > 0.0 && seconds <= SECONDS_PER_DAY;
        let time_range = "greater than 0 and at most 24 hours";
        let repetition_range = format!("at most {MAX_REPETITIONS}");
        let (min, max) = (self.min_repetitions, self.max_repetitions);
        let is_valid_precision = self.precision > 0.0 && self.precision < 1.0;
        let rules = [
            ("precision", is_valid_precision, "between 0 and 1"),
            ("min_repetitions", min <= MAX_REPETITIONS, &repetition_range),
            ("max_repetitions", max <= MAX_REPETITIONS, &repetition_range),
            (
                "min_repetitions",
                (1..=max).contains(&min),
                "from 1 to `max_repetitions`",
            ),
            ("max_time", is_valid_time(self.max_time_s), time_range),
            ("time_cap", is_valid_time(self.time_cap_s), time_range),
        ];
        let (key, _, range) = rules.into_iter().find(|(_, is_valid, _)| !is_valid)?;
        Some((key, format!("`{key}` must be {range}")))
    }
}
