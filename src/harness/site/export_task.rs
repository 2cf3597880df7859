//! Describes an export that runs inside a job, because its validation needs MPI ranks.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::harness::launch::RankLauncher;
use crate::model::results::Cell;

/// Runs an [`ExportTask`] on a job's ranks, and stores the result at its report path.
pub type ExportFunction = fn(&ExportTask, &mut dyn RankLauncher) -> Result<()>;

/// Up to this node count, the export is validated on every layout.
const SMALL_ALLOCATION_NODE_COUNT: u32 = 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportTask {
    #[serde(rename = "table")]
    pub table_path: PathBuf,
    #[serde(rename = "folder")]
    pub output_directory: PathBuf,
    /// The cells that the table was fitted to.
    pub cells: Vec<Cell>,
}

impl ExportTask {
    pub fn new(table_path: &Path, output_directory: &Path, cells: Vec<Cell>) -> Self {
        Self {
            table_path: table_path.into(),
            output_directory: output_directory.into(),
            cells,
        }
    }

    /// Drops the layouts that would leave more than half of a large allocation idle.
    pub(super) fn restrict_to_one_allocation(&self) -> Self {
        let max_node_count = self
            .cells
            .iter()
            .map(|cell| cell.layout.node_count)
            .max()
            .unwrap_or(1);
        let mut restricted = self.clone();
        restricted.cells.retain(|cell| {
            max_node_count <= SMALL_ALLOCATION_NODE_COUNT
                || 2 * cell.layout.node_count >= max_node_count
        });
        restricted
    }

    pub fn is_done(&self) -> bool {
        self.get_report_path().exists()
    }

    pub fn get_report_path(&self) -> PathBuf {
        self.table_path.with_file_name("delivery.json")
    }
}
