//! The settings that `colltune exec` passes to the preloaded runtime in environment variables.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;
use crate::util::outputs::{OutputKind, check_outputs};

const TABLE_VARIABLE: &str = "COLLTUNE_TABLE";
const FORCE_VARIABLE: &str = "COLLTUNE_FORCE";
const STATS_VARIABLE: &str = "COLLTUNE_STATS";
const STATS_SUITE_VARIABLE: &str = "COLLTUNE_STATS_SUITE";
const REORDER_FLOATS_VARIABLE: &str = "COLLTUNE_REORDER_FLOATS";
const RECORD_ARRIVALS_VARIABLE: &str = "COLLTUNE_RECORD_ARRIVALS";
const ALLOW_SIMULATED_VARIABLE: &str = "COLLTUNE_ALLOW_SIMULATED";

/// Each field is the `colltune exec` option of the same name.
#[derive(Clone, Debug, Default)]
pub struct RuntimeSettings {
    pub table: Option<PathBuf>,
    pub force: Vec<String>,
    pub stats: bool,
    pub stats_suite: Option<PathBuf>,
    pub allow_simulated: bool,
    pub reorder_floats: bool,
    pub record_arrivals: Option<PathBuf>,
}

impl RuntimeSettings {
    pub fn from_environment() -> Self {
        let value = |name| env::var_os(name).filter(|value| !value.is_empty());
        let is_enabled = |name| value(name).is_some_and(|value| value != "0");
        let force = value(FORCE_VARIABLE).unwrap_or_default();
        Self {
            table: value(TABLE_VARIABLE).map(PathBuf::from),
            force: force
                .to_string_lossy()
                .split_whitespace()
                .map(String::from)
                .collect(),
            stats: is_enabled(STATS_VARIABLE),
            stats_suite: value(STATS_SUITE_VARIABLE).map(PathBuf::from),
            allow_simulated: is_enabled(ALLOW_SIMULATED_VARIABLE),
            reorder_floats: is_enabled(REORDER_FLOATS_VARIABLE),
            record_arrivals: value(RECORD_ARRIVALS_VARIABLE).map(PathBuf::from),
        }
    }

    /// The variables for the settings that are set. Paths are made absolute, since the program may
    /// change its working directory.
    pub fn to_environment(&self) -> Result<Vec<(&'static str, OsString)>> {
        let mut variables = Vec::new();
        for (name, path) in [
            (TABLE_VARIABLE, &self.table),
            (STATS_SUITE_VARIABLE, &self.stats_suite),
            (RECORD_ARRIVALS_VARIABLE, &self.record_arrivals),
        ] {
            if let Some(path) = path {
                variables.push((name, std::path::absolute(path)?.into()));
            }
        }
        for (name, is_enabled) in [
            (STATS_VARIABLE, self.stats),
            (ALLOW_SIMULATED_VARIABLE, self.allow_simulated),
            (REORDER_FLOATS_VARIABLE, self.reorder_floats),
        ] {
            if is_enabled {
                variables.push((name, "1".into()));
            }
        }
        if !self.force.is_empty() {
            let assignments: Vec<_> = self
                .force
                .iter()
                .map(|assignment| assignment.replace(' ', ""))
                .collect();
            variables.push((FORCE_VARIABLE, assignments.join(" ").into()));
        }
        Ok(variables)
    }

    /// Checks that the files written at `MPI_Finalize` would not overwrite an input or an unrelated
    /// file.
    pub fn check_outputs(&self) -> Result<()> {
        let outputs = [
            (OutputKind::STATS_SUITE, self.stats_suite.as_deref()),
            (OutputKind::TRACE, self.record_arrivals.as_deref()),
        ];
        check_outputs(&outputs, self.table.as_deref().as_slice())
    }

    /// The forced algorithms. `None` forces the MPI library's default.
    pub fn parse_forced_algorithms(&self) -> Result<Vec<(Collective, Option<Algorithm>)>> {
        let parse = |assignment: &str| {
            let (collective, name) = assignment
                .split_once('=')
                .context("expected COLLECTIVE=ALGORITHM, such as allreduce=ring")?;
            let collective = collective.parse()?;
            let is_engine_algorithm = !name.trim().eq_ignore_ascii_case(DEFAULT);
            let algorithm = is_engine_algorithm.then(|| Algorithm::parse(collective, name.trim()));
            anyhow::Ok((collective, algorithm.transpose()?))
        };
        let assignments = self.force.iter();
        assignments
            .map(|assignment| {
                parse(assignment).with_context(|| format!("cannot force `{assignment}`"))
            })
            .collect()
    }
}
