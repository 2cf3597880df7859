//! Reads and writes `outcome.json`, the result of a campaign's latest `tune`.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Confirmation, Speedup};
use crate::collectives::table::Objective;
use crate::harness::site;
use crate::model::results::Cell;
use crate::util::files;

const VERSION: u32 = 1;
const FILE_NAME: &str = "outcome.json";

#[derive(Serialize, Deserialize)]
pub struct TuningOutcome {
    version: u32,
    pub objective: Objective,
    #[serde(rename = "how_to_use")]
    pub usage_instructions: String,
    /// The table's confirmed speedup over the default in each measured cell.
    #[serde(rename = "gains")]
    pub cell_speedups: Vec<(Cell, f64)>,
    /// The geometric mean of `cell_speedups`. `None` if there are none, and in files from release
    /// 0.1.0.
    #[serde(default)]
    pub speedup: Option<Speedup>,
    /// Sentences that say which cells `speedup` covers.
    #[serde(default)]
    pub notes: Vec<String>,
}

impl TuningOutcome {
    pub fn new(
        objective: Objective,
        confirmation: Option<&Confirmation>,
        usage_instructions: &str,
    ) -> Self {
        let comparisons = confirmation
            .iter()
            .flat_map(|confirmation| &confirmation.comparisons);
        Self {
            version: VERSION,
            objective,
            usage_instructions: usage_instructions.into(),
            cell_speedups: comparisons
                .map(|comparison| (comparison.cell.clone(), comparison.speedup))
                .collect(),
            speedup: confirmation.and_then(Confirmation::compute_speedup),
            notes: confirmation
                .map(Confirmation::list_notes)
                .unwrap_or_default(),
        }
    }

    /// `None` if `directory` has not been tuned.
    pub fn find(directory: &Path) -> Result<Option<Self>> {
        site::read_versioned_json(&directory.join(FILE_NAME), VERSION)
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        files::write_atomically(
            &directory.join(FILE_NAME),
            serde_json::to_string(self)? + "\n",
        )
    }
}
