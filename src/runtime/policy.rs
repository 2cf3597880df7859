//! The selection policy: a table, and forced algorithms that override it.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use super::library::Library;
use super::{Error, RuntimeSettings};
use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Table;

/// Determines the algorithm of each call. The default policy sends every call to the MPI library.
#[derive(Clone, Default)]
pub struct Policy {
    table: Option<Table>,
    forced_algorithms: BTreeMap<Collective, Option<Algorithm>>,
    pub(super) reorders_floats: bool,
}

/// The algorithms to try, in order, for sizes from `from_bytes` up to the next ranking's.
pub(super) struct SizeRanking {
    pub from_bytes: u64,
    /// The arrival-aware algorithms at the top of the ranking, tried only when skew is predicted.
    pub arrival_aware: Vec<Algorithm>,
    pub algorithms: Vec<Algorithm>,
}

impl SizeRanking {
    fn new(from_bytes: u64, ranked: impl Iterator<Item = Algorithm> + Clone) -> Self {
        Self {
            from_bytes,
            arrival_aware: ranked
                .clone()
                .take_while(Algorithm::uses_arrivals)
                .collect(),
            algorithms: ranked
                .filter(|algorithm| !algorithm.uses_arrivals())
                .collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.arrival_aware.is_empty() && self.algorithms.is_empty()
    }
}

impl Policy {
    /// Uses `table` without checking its provenance.
    pub fn from_table(table: Table) -> Self {
        Self {
            table: Some(table),
            ..Self::default()
        }
    }

    /// Reads a table.
    ///
    /// # Errors
    /// [`Error::InvalidPolicy`] if it is unreadable, simulated, or tuned on another MPI library.
    pub fn read(path: impl Into<std::path::PathBuf>) -> Result<Self, Error> {
        Self::from_settings(&RuntimeSettings {
            table: Some(path.into()),
            ..RuntimeSettings::default()
        })
    }

    /// Reads the table and parses the forced algorithms that `settings` names.
    ///
    /// # Errors
    /// [`Error::InvalidPolicy`] if a forced algorithm is invalid, or as for [`Policy::read`].
    pub fn from_settings(settings: &RuntimeSettings) -> Result<Self, Error> {
        let mut policy = Self {
            table: None,
            forced_algorithms: settings
                .parse_forced_algorithms()
                .map_err(Error::from_policy)?
                .into_iter()
                .collect(),
            reorders_floats: settings.reorder_floats,
        };
        if let Some(path) = &settings.table {
            let table = Table::read(path).map_err(Error::from_policy)?;
            check_provenance(&table, settings)
                .with_context(|| path.display().to_string())
                .map_err(Error::from_policy)?;
            policy.table = Some(table);
        }
        Ok(policy)
    }

    /// Forces `algorithm` for its collective, at every size and layout where it is applicable.
    pub fn force(mut self, algorithm: Algorithm) -> Self {
        self.forced_algorithms
            .insert(algorithm.collective(), Some(algorithm));
        self
    }

    /// Lets floating-point reductions combine values in arrival order, so that their rounding may
    /// vary from call to call.
    pub fn reorder_floats(mut self) -> Self {
        self.reorders_floats = true;
        self
    }

    pub(super) fn table(&self) -> Option<&Table> {
        self.table.as_ref()
    }

    /// A hash of everything that affects selection, for comparing policies across ranks.
    pub(super) fn fingerprint(&self) -> u64 {
        let forced_algorithms: Vec<_> = (self.forced_algorithms.iter())
            .map(|(collective, algorithm)| {
                (collective, algorithm.as_ref().map(Algorithm::to_string))
            })
            .collect();
        FxBuildHasher.hash_one((
            forced_algorithms,
            self.reorders_floats,
            self.table.as_ref().map(|table| table.to_json().ok()),
        ))
    }

    /// A warning about the collectives and algorithms in the table that the runtime does not know.
    pub(super) fn describe_unknown_names(&self) -> Option<String> {
        const MAX_LISTED_ERRORS: usize = 3;
        let mut errors = Vec::new();
        for (name, layouts) in &self.table()?.collectives {
            let rules = layouts.iter().flat_map(|layout| &layout.rules);
            let rules = rules.unique_by(|rule| &rule.ranking);
            match name.parse::<Collective>() {
                Ok(collective) => errors.extend(
                    rules
                        .flat_map(|rule| rule.parse_engine_ranking(collective))
                        .filter_map(|parsed| Some(format!("{name}: {:#}", parsed.err()?))),
                ),
                Err(error) => errors.push(format!("{error:#}")),
            }
        }
        let errors = errors.into_iter().unique().collect_vec();
        let mut listing = errors.iter().take(MAX_LISTED_ERRORS).join(" | ");
        if errors.len() > MAX_LISTED_ERRORS {
            listing += &format!(" | and {} more", errors.len() - MAX_LISTED_ERRORS);
        }
        (!errors.is_empty()).then(|| format!("skipping invalid names in the table: {listing}"))
    }

    /// In ascending order of size. Omits algorithms that the engine lacks, such as a library's own.
    pub(super) fn build_rankings(
        &self,
        collective: Collective,
        layout_size: LayoutSize,
    ) -> Vec<SizeRanking> {
        if let Some(forced) = self.forced_algorithms.get(&collective) {
            return vec![SizeRanking {
                algorithms: forced.iter().cloned().collect(),
                ..SizeRanking::new(0, forced.iter().cloned())
            }];
        }
        let rules = self
            .table()
            .and_then(|table| table.find_rules(collective.name(), layout_size));
        let rules = rules.unwrap_or_default().iter();
        rules
            .map(|rule| {
                let ranked = rule.parse_engine_ranking(collective).filter_map(Result::ok);
                SizeRanking::new(rule.from_bytes, ranked)
            })
            .collect()
    }
}

fn check_provenance(table: &Table, settings: &RuntimeSettings) -> Result<()> {
    if table.is_simulated() {
        ensure!(
            settings.allow_simulated,
            "the table is simulated, and --allow-simulated was not given"
        );
    } else if let Some(library) = Library::get_linked().filter(|_| !table.library.is_empty()) {
        ensure!(
            table.library == library.to_string(),
            "the table was made on {}, but the loaded MPI library is {library}; tune again",
            table.library
        );
    }
    Ok(())
}
