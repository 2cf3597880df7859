//! The selection table: which algorithms to use for each collective, layout and size.

mod explain;
mod file;
mod lookup;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
pub use lookup::{ExtrapolationLimit, compute_layout_distance, find_rule};
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr, VariantArray};

use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::layout::LayoutSize;
use crate::collectives::synthesis::Forest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    version: u32,
    /// The MPI library that was measured; empty if unknown.
    #[serde(default)]
    pub library: String,
    /// The system that was measured; empty if unknown or if there were several.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub system: String,
    /// `Simulated` if any input row was simulated.
    pub source: Source,
    #[serde(default)]
    pub objective: Objective,
    /// The values of each condition in the results, such as `arrival`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub conditions: BTreeMap<String, Vec<String>>,
    #[serde(default, rename = "reach")]
    pub extrapolation_limit: ExtrapolationLimit,
    /// Each collective's rules, sorted by layout.
    pub collectives: BTreeMap<String, Vec<LayoutRules>>,
    /// The spanning trees of the `forest` algorithm, for each set of hosts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forests: Vec<Arc<Forest>>,
}

/// The rules for one layout. They also apply to unlisted layouts for which it is the nearest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayoutRules {
    #[serde(rename = "layout")]
    pub layout_size: LayoutSize,
    /// If false, the rules are predicted from other layouts.
    #[serde(rename = "measured")]
    pub is_measured: bool,
    /// Sorted by `from_bytes`, starting at 0.
    pub rules: Vec<Rule>,
}

/// The algorithm ranking for message sizes from `from_bytes` up to the next rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub from_bytes: u64,
    /// Best first, `default` last. The runtime or exporter uses the first that it can apply safely.
    pub ranking: Vec<AlgorithmId>,
    /// The expected speedup of each algorithm ranked above `default`; empty if unknown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub speedups: Vec<f64>,
}

impl Rule {
    /// Creates a rule that ranks `algorithms`, then `default`.
    pub fn new(from_bytes: u64, algorithms: &[&str]) -> Self {
        let preferred = algorithms.iter().take_while(|&&name| name != DEFAULT);
        Self {
            from_bytes,
            ranking: preferred
                .chain([&DEFAULT])
                .map(|&name| name.into())
                .collect(),
            speedups: Vec::new(),
        }
    }

    /// Returns the expected speedup of `ranking[index]` over `default`.
    pub fn get_speedup(&self, index: usize) -> Option<f64> {
        let is_default = self.ranking.get(index)?.is_default();
        self.speedups
            .get(index)
            .copied()
            .or(is_default.then_some(1.0))
    }
}

impl Table {
    /// Creates a table without rules, which selects `default` for every call.
    pub fn new(library: impl Into<String>, source: Source) -> Self {
        Self {
            version: file::VERSION,
            library: library.into(),
            system: String::new(),
            source,
            objective: Objective::default(),
            conditions: BTreeMap::new(),
            extrapolation_limit: ExtrapolationLimit::default(),
            collectives: BTreeMap::new(),
            forests: Vec::new(),
        }
    }

    /// Copies the forests from `campaign_directory` into the table, if any rule ranks `forest`.
    pub fn embed_forests(&mut self, campaign_directory: &Path) -> Result<()> {
        let rules = self
            .collectives
            .values()
            .flatten()
            .flat_map(|layout| &layout.rules);
        let mut names = rules.flat_map(|rule| &rule.ranking);
        if names.any(|name| name.family_name() == "forest") {
            for forest in Forest::load_from(campaign_directory)? {
                Arc::unwrap_or_clone(forest).merge_into(&mut self.forests);
            }
        }
        Ok(())
    }

    pub fn is_simulated(&self) -> bool {
        self.source == Source::Simulated
    }
}

/// The origin of measurements.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Display,
    IntoStaticStr,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Measured,
    Simulated,
    Replayed,
    Imported,
}

/// The metric that a table minimizes.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Display,
    IntoStaticStr,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Objective {
    /// Last finish minus last arrival
    #[default]
    Latency,
    /// Mean time in the call over all ranks
    Elapsed,
    /// Energy of one call, summed over all nodes
    Energy,
    /// Energy times latency
    EnergyDelay,
}

impl Objective {
    /// Returns the results column that the objective requires.
    pub fn get_required_column(self) -> &'static str {
        match self {
            Self::Latency => "latency_us",
            Self::Elapsed => "elapsed_us",
            Self::Energy | Self::EnergyDelay => "energy_j",
        }
    }
}
