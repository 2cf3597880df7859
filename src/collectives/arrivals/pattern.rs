//! Parses and formats arrival patterns, and computes their per-rank delays.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use strum::{Display, VariantArray};

use super::ArrivalTrace;
use super::trace::get_size_class;
use crate::collectives::layout::Layout;
use crate::util::{suggest, units};

/// The upper bound for an absolute or traced delay.
pub const MAX_DELAY_SECONDS: f64 = 3600.0;
const MAX_LATENCY_MULTIPLE: f64 = 1e6;

/// An arrival pattern, such as `balanced`, `one-late:5ms`, `random:2x` or `trace:FILE`.
#[derive(Clone, Debug, PartialEq)]
pub enum ArrivalPattern {
    Balanced,
    Skewed(SkewProfile, SkewMagnitude),
    Traced(PathBuf, Arc<ArrivalTrace>),
}

/// The distribution of delays over the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum SkewProfile {
    /// One rank, chosen pseudorandomly from the seed.
    OneLate,
    FirstLate,
    LastLate,
    /// Independent uniform delays, resampled for each repetition.
    Random,
    Ascending,
    Descending,
    /// The upper half of the ranks.
    HalfLate,
    /// All ranks of one node, chosen pseudorandomly from the seed.
    NodeLate,
}

/// The maximum delay of a skewed pattern.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SkewMagnitude {
    Nanoseconds(u64),
    /// A multiple of the library default's latency with balanced arrivals in the same cell.
    LatencyMultiple(f64),
}

impl ArrivalPattern {
    /// Parses `text`, resolving a relative trace path against `directory`.
    pub fn parse_relative_to(text: &str, directory: &Path) -> Result<Self> {
        let (name, argument) = match text.split_once(':') {
            Some((name, argument)) => (name, Some(argument.trim())),
            None => (text, None),
        };
        match name.trim().to_lowercase().replace('_', "-").as_str() {
            "balanced" => {
                ensure!(
                    argument.is_none(),
                    "`balanced` takes no delay argument, got `{text}`"
                );
                Ok(Self::Balanced)
            }
            "blas" | "ga" => bail!("`{text}` is a workload, which requires real MPI processes"),
            "trace" => {
                let file = (argument.filter(|file| !file.is_empty()))
                    .context("`trace` needs a file, as in `trace:arrivals.json`")?;
                let path = std::path::absolute(directory.join(file))?;
                let trace = ArrivalTrace::read(&path)?;
                Ok(Self::Traced(path, Arc::new(trace)))
            }
            name => {
                let profile = SkewProfile::from_name(name)?;
                let magnitude =
                    argument.map_or(Ok(SkewMagnitude::LatencyMultiple(1.0)), str::parse);
                let magnitude =
                    magnitude.with_context(|| format!("in the arrival pattern `{text}`"))?;
                Ok(Self::Skewed(profile, magnitude))
            }
        }
    }

    /// Parses a cell's `arrival`, filtering a trace to the calls nearest to `collective` and
    /// `bytes`. Planning calls this for every task, so loaded and filtered traces are cached.
    pub fn for_cell(arrival: &str, collective: &str, bytes: u64) -> Result<Self> {
        type FilteredTraces = BTreeMap<(String, u32), Arc<ArrivalTrace>>;
        static TRACES: Mutex<BTreeMap<PathBuf, (ArrivalTrace, FilteredTraces)>> =
            Mutex::new(BTreeMap::new());

        let path = match (arrival, arrival.strip_prefix("trace:")) {
            ("" | "balanced", _) => return Ok(Self::Balanced),
            (_, Some(file)) => PathBuf::from(file),
            (_, None) => return arrival.parse(),
        };
        let mut traces = TRACES.lock().unwrap_or_else(PoisonError::into_inner);
        let (full_trace, filtered) = match traces.entry(path.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert((ArrivalTrace::read(&path)?, FilteredTraces::new()))
            }
        };
        let trace = (filtered.entry((collective.into(), get_size_class(bytes))))
            .or_insert_with(|| full_trace.select_nearest_calls(collective, bytes).into());
        Ok(Self::Traced(path, trace.clone()))
    }

    /// Whether [`Self::compute_delays`] depends on `balanced_latency`.
    pub fn is_relative(&self) -> bool {
        matches!(self, Self::Skewed(_, SkewMagnitude::LatencyMultiple(_)))
    }

    pub fn varies_by_repetition(&self) -> bool {
        matches!(
            self,
            Self::Skewed(SkewProfile::Random, _) | Self::Traced(..)
        )
    }

    /// Returns the maximum delay. The result and `balanced_latency` are in seconds.
    pub fn compute_max_delay(&self, balanced_latency: f64) -> f64 {
        match self {
            Self::Balanced => 0.0,
            Self::Skewed(_, SkewMagnitude::Nanoseconds(nanoseconds)) => *nanoseconds as f64 / 1e9,
            Self::Skewed(_, SkewMagnitude::LatencyMultiple(multiple)) => {
                multiple * balanced_latency
            }
            Self::Traced(_, trace) => trace.max_delay(),
        }
    }

    /// Returns each rank's delay after the first arrival. All times are in seconds.
    pub fn compute_delays(
        &self,
        layout: &Layout,
        seed: u64,
        repetition: u64,
        balanced_latency: f64,
    ) -> Vec<f64> {
        let mut delays = match self {
            Self::Balanced => vec![0.0; layout.rank_count()],
            Self::Traced(_, trace) => trace.compute_delays(layout.rank_count(), repetition),
            Self::Skewed(profile, _) => {
                let max_delay = self.compute_max_delay(balanced_latency);
                let fractions = profile.compute_delay_fractions(layout, seed, repetition);
                fractions
                    .into_iter()
                    .map(|fraction| fraction * max_delay)
                    .collect()
            }
        };
        let first = delays.iter().copied().fold(f64::INFINITY, f64::min);
        delays.iter_mut().for_each(|delay| *delay -= first);
        delays
    }
}

impl SkewProfile {
    fn from_name(name: &str) -> Result<Self> {
        suggest::parse_enum_variant("", name).map_err(|_| {
            let profiles = Self::VARIANTS.iter().map(Self::to_string);
            let names = profiles.chain(["balanced".into(), "trace".into()]);
            suggest::make_unknown_name_error("arrival pattern", name, names)
        })
    }

    /// Returns each rank's delay as a fraction of the maximum delay.
    fn compute_delay_fractions(self, layout: &Layout, seed: u64, repetition: u64) -> Vec<f64> {
        let rank_count = layout.rank_count();
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let late_rank = rng.random_range(0..rank_count);
        let late_node = rng.random_range(0..layout.node_count());
        rng.set_stream(repetition);
        let ramp = |rank: usize| rank as f64 / (rank_count - 1).max(1) as f64;
        let fraction = |rank| match self {
            Self::OneLate => f64::from(rank == late_rank),
            Self::FirstLate => f64::from(rank == 0),
            Self::LastLate => f64::from(rank == rank_count - 1),
            Self::Random => rng.random(),
            Self::Ascending => ramp(rank),
            Self::Descending => ramp(rank_count - 1 - rank),
            Self::HalfLate => f64::from(rank >= rank_count.div_ceil(2)),
            Self::NodeLate => f64::from(layout.node_of(rank) == late_node),
        };
        (0..rank_count).map(fraction).collect()
    }
}

impl FromStr for ArrivalPattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse_relative_to(text, Path::new(""))
    }
}

impl FromStr for SkewMagnitude {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(number) = text.strip_suffix(['x', 'X', '×']) {
            return (number.trim().parse().ok())
                .filter(|multiple| (0.0..=MAX_LATENCY_MULTIPLE).contains(multiple))
                .map(Self::LatencyMultiple)
                .with_context(|| {
                    format!("`{text}` is not a multiple from 0x to {MAX_LATENCY_MULTIPLE}x")
                });
        }
        let seconds = units::parse_seconds(text)?;
        ensure!(
            seconds <= MAX_DELAY_SECONDS,
            "the delay `{text}` exceeds the limit of {MAX_DELAY_SECONDS}s"
        );
        Ok(Self::Nanoseconds((seconds * 1e9).round() as u64))
    }
}

impl fmt::Display for ArrivalPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Balanced => write!(f, "balanced"),
            Self::Skewed(profile, magnitude) => write!(f, "{profile}:{magnitude}"),
            Self::Traced(path, _) => write!(f, "trace:{}", path.display()),
        }
    }
}

impl fmt::Display for SkewMagnitude {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::LatencyMultiple(multiple) => write!(f, "{multiple}x"),
            Self::Nanoseconds(time @ ..1_000) => write!(f, "{time}ns"),
            Self::Nanoseconds(time @ ..1_000_000) => write!(f, "{}us", time as f64 / 1e3),
            Self::Nanoseconds(time @ ..1_000_000_000) => write!(f, "{}ms", time as f64 / 1e6),
            Self::Nanoseconds(time) => write!(f, "{}s", time as f64 / 1e9),
        }
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::collectives::layout::LayoutSize;

    fn compute_delays(pattern: &str, seed: u64, repetition: u64) -> Vec<f64> {
        let layout = Layout::from_hosts([0, 1, 0, 1, 2]);
        let pattern: ArrivalPattern = pattern.parse().unwrap();
        pattern.compute_delays(&layout, seed, repetition, 2.0)
    }

    #[test]
    fn parse_normalizes_equivalent_patterns() {
        for (text, canonical) in [
            (" Balanced ", "balanced"),
            ("ONE_LATE : 0.15 s", "one-late:150ms"),
            ("half-late:1500us", "half-late:1.5ms"),
            ("random:2.0X", "random:2x"),
            ("ascending", "ascending:1x"),
        ] {
            let pattern: ArrivalPattern = text.parse().unwrap();
            assert_eq!(pattern.to_string(), canonical);
            assert_eq!(canonical.parse::<ArrivalPattern>().unwrap(), pattern);
        }
    }

    #[test]
    fn parse_reports_cause_of_invalid_pattern() {
        for (text, expected) in [
            ("one-lat:5ms", "did you mean `one-late`"),
            ("balansed", "did you mean `balanced`"),
            ("one-late:5", "needs a unit"),
            ("one-late:-5ms", "not a time"),
            ("one-late:2d", "exceeds the limit"),
            ("random:NaNx", "not a multiple"),
            ("balanced:5ms", "takes no delay"),
            ("trace:", "needs a file"),
        ] {
            let error = format!("{:#}", text.parse::<ArrivalPattern>().unwrap_err());
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn deterministic_profiles_delay_expected_ranks() {
        assert_eq!(compute_delays("balanced", 0, 0), [0.0; 5]);
        assert_eq!(
            compute_delays("first-late:4s", 0, 0),
            [4.0, 0.0, 0.0, 0.0, 0.0]
        );
        assert_eq!(
            compute_delays("last-late:2x", 0, 0),
            [0.0, 0.0, 0.0, 0.0, 4.0]
        );
        assert_eq!(
            compute_delays("ascending:4s", 0, 0),
            [0.0, 1.0, 2.0, 3.0, 4.0]
        );
        assert_eq!(
            compute_delays("descending:4s", 0, 0),
            [4.0, 3.0, 2.0, 1.0, 0.0]
        );
        assert_eq!(
            compute_delays("half-late:4s", 0, 0),
            [0.0, 0.0, 0.0, 4.0, 4.0]
        );
    }

    #[test]
    fn late_rank_selection_depends_only_on_seed() {
        let list_late_sets = |pattern| {
            let list_late_ranks = |seed| {
                assert_eq!(
                    compute_delays(pattern, seed, 0),
                    compute_delays(pattern, seed, 9)
                );
                let delays = compute_delays(pattern, seed, 0).into_iter();
                delays.positions(|delay| delay > 0.0).collect_vec()
            };
            (0..60).map(list_late_ranks).sorted().dedup().collect_vec()
        };
        assert_eq!(list_late_sets("one-late:1s"), [[0], [1], [2], [3], [4]]);
        assert_eq!(list_late_sets("node-late:1s"), [&[0, 2][..], &[1, 3], &[4]]);
    }

    #[test]
    fn random_profile_depends_on_seed_and_repetition() {
        let sample = compute_delays("random:1s", 1, 2);
        assert_eq!(sample, compute_delays("random:1s", 1, 2));
        assert_ne!(sample, compute_delays("random:1s", 1, 3));
        assert_ne!(sample, compute_delays("random:1s", 2, 2));
        assert!(sample.contains(&0.0) && sample.iter().all(|delay| (0.0..1.0).contains(delay)));
    }

    #[test]
    fn compute_delays_returns_zero_for_single_rank() {
        let layout = Layout::from_block_mapping(LayoutSize::uniform(1, 1));
        for &profile in SkewProfile::VARIANTS {
            let pattern = ArrivalPattern::Skewed(profile, SkewMagnitude::LatencyMultiple(1.0));
            assert_eq!(pattern.compute_delays(&layout, 0, 0, 1.0), [0.0]);
        }
    }
}
