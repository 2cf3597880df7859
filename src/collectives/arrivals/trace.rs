//! Reads, writes and replays JSON traces of an application's arrival times.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::MAX_DELAY_SECONDS;
use crate::util::files;
use crate::util::outputs::OutputKind;

const VERSION: u32 = 1;

/// Recorded calls. There is at least one call, and each has at least one rank.
#[derive(Clone, Debug, PartialEq)]
pub struct ArrivalTrace {
    /// Shared with the results of `select_nearest_calls`.
    calls: Vec<Arc<TracedCall>>,
    max_delay_us: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TracedCall {
    pub collective: String,
    pub bytes: u64,
    /// Each rank's delay after the first arrival.
    pub delays_us: Vec<f64>,
}

impl TracedCall {
    /// `arrivals_ns` holds each rank's arrival time on a common clock.
    pub fn from_arrivals(collective: &str, bytes: u64, arrivals_ns: &[i64]) -> Self {
        let first = arrivals_ns.iter().min().copied().unwrap_or(0);
        let delays = arrivals_ns.iter().map(|time| (time - first) as f64 / 1e3);
        Self {
            collective: collective.to_owned(),
            bytes,
            delays_us: delays.collect(),
        }
    }
}

impl ArrivalTrace {
    pub fn new(calls: Vec<TracedCall>) -> Result<Self> {
        ensure!(!calls.is_empty(), "the trace contains no calls");
        let is_valid_delay = |delay_us: &f64| (0.0..=MAX_DELAY_SECONDS * 1e6).contains(delay_us);
        for (call, number) in calls.iter().zip(1..) {
            ensure!(
                !call.delays_us.is_empty() && call.delays_us.iter().all(is_valid_delay),
                "call {number} needs `delays_us` from 0 to {MAX_DELAY_SECONDS} s, one for each rank"
            );
        }
        Ok(Self::from_shared_calls(
            calls.into_iter().map(Arc::new).collect(),
        ))
    }

    fn from_shared_calls(calls: Vec<Arc<TracedCall>>) -> Self {
        let delays = calls.iter().flat_map(|call| &call.delays_us);
        Self {
            max_delay_us: delays.copied().fold(0.0, f64::max),
            calls,
        }
    }

    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct TraceFile {
            calls: Vec<TracedCall>,
        }
        let text = files::read_text(path)?;
        let parse = || Self::new(files::parse_versioned::<TraceFile>(&text, VERSION)?.calls);
        parse().with_context(|| format!("cannot use {} as an arrival trace", path.display()))
    }

    /// Writes the trace as JSON with one call per line.
    pub fn write(&self, path: &Path) -> Result<()> {
        let calls: Vec<_> = self.calls.iter().map(serde_json::to_string).try_collect()?;
        let calls = calls.join(",\n");
        let text = format!("{{\"version\":{VERSION},\"calls\":[\n{calls}\n]}}\n");
        OutputKind::TRACE.check(path)?;
        files::write_atomically(path, text)
    }

    pub fn calls(&self) -> &[Arc<TracedCall>] {
        &self.calls
    }

    /// Selects the calls whose size class is nearest to that of `bytes`, considering only calls of
    /// `collective` if there are any.
    pub(super) fn select_nearest_calls(&self, collective: &str, bytes: u64) -> Self {
        let nearest = self.calls.iter().min_set_by_key(|call| {
            let is_other_collective = !call.collective.eq_ignore_ascii_case(collective);
            (
                is_other_collective,
                get_size_class(call.bytes).abs_diff(get_size_class(bytes)),
            )
        });
        Self::from_shared_calls(nearest.into_iter().cloned().collect())
    }

    /// Returns delays in seconds. Repetitions cycle through the calls, and the traced ranks are
    /// resampled to `rank_count`.
    pub(super) fn compute_delays(&self, rank_count: usize, repetition: u64) -> Vec<f64> {
        let traced = &self.calls[(repetition % self.calls.len() as u64) as usize].delays_us;
        let delay = |rank| traced[rank * traced.len() / rank_count] / 1e6;
        (0..rank_count).map(delay).collect()
    }

    pub(super) fn max_delay(&self) -> f64 {
        self.max_delay_us / 1e6
    }
}

/// Returns floor(log2(`bytes`)), or 0 for an empty message.
pub(super) fn get_size_class(bytes: u64) -> u32 {
    bytes.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::arrivals::ArrivalPattern;
    use crate::collectives::layout::{Layout, LayoutSize};

    #[test]
    fn trace_round_trips_and_cycles_through_nearest_calls() {
        const SECOND: i64 = 1_000_000_000;
        let directory = tempfile::tempdir().unwrap();
        let calls = vec![
            TracedCall::from_arrivals("allreduce", 1024, &[5 * SECOND, 6 * SECOND]),
            TracedCall::from_arrivals("bcast", 4096, &[0, 7 * SECOND]),
            TracedCall::from_arrivals("allreduce", 8, &[0, 8 * SECOND]),
            TracedCall::from_arrivals("allreduce", 1500, &[2 * SECOND, 0]),
        ];
        let trace = ArrivalTrace::new(calls).unwrap();
        trace.write(&directory.path().join("t.json")).unwrap();

        let pattern = ArrivalPattern::parse_relative_to("trace:t.json", directory.path()).unwrap();
        assert_eq!(
            pattern.to_string().parse::<ArrivalPattern>().unwrap(),
            pattern
        );
        let pattern = ArrivalPattern::for_cell(&pattern.to_string(), "allreduce", 4096).unwrap();
        let layout = Layout::from_block_mapping(LayoutSize::uniform(2, 2));
        assert_eq!(
            pattern.compute_delays(&layout, 0, 1, 0.0),
            [2.0, 2.0, 0.0, 0.0]
        );
        assert_eq!(
            pattern.compute_delays(&layout, 0, 2, 0.0),
            [0.0, 0.0, 1.0, 1.0]
        );
        assert_eq!(pattern.compute_max_delay(0.0), 2.0);
    }

    #[test]
    fn read_reports_path_and_cause_of_invalid_trace() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("t.json");
        let negative = r#"{"version":1,"calls":[{"collective":"a","bytes":1,"delays_us":[-1]}]}"#;
        for (text, expected) in [
            (r#"{"version":2,"frames":[]}"#, "version 2"),
            (r#"{"version":1,"calls":[]}"#, "no calls"),
            (r#"{"version":1,"calls":[{"#, "line 1"),
            (negative, "call 1"),
        ] {
            files::write_atomically(&path, text).unwrap();
            let error = format!("{:#}", ArrivalTrace::read(&path).unwrap_err());
            assert!(
                error.contains("t.json") && error.contains(expected),
                "{error}"
            );
        }
    }
}
