//! Parses the collective, layout and message size from a row of a results or queries file.

use anyhow::Result;

use super::CsvReader;
use crate::collectives::collective::normalize_collective_name;
use crate::collectives::layout::LayoutSize;

/// The indices of the columns that identify a call.
pub struct CallColumns {
    collective: usize,
    nodes: usize,
    ranks_per_node: usize,
    ranks: Option<usize>,
    bytes: usize,
}

impl CallColumns {
    pub const REQUIRED: [&str; 4] = ["collective", "nodes", "ranks_per_node", "bytes"];

    pub fn find(csv: &CsvReader) -> Result<Self> {
        Ok(Self {
            collective: csv.find_required_column("collective")?,
            nodes: csv.find_required_column("nodes")?,
            ranks_per_node: csv.find_required_column("ranks_per_node")?,
            ranks: csv.find_column("ranks")?,
            bytes: csv.find_required_column("bytes")?,
        })
    }

    /// Parses the collective, layout and size of the current row.
    pub fn read(&self, csv: &CsvReader) -> Result<(String, LayoutSize, u64)> {
        let collective = normalize_collective_name(&csv.get_required_text(self.collective)?);
        let parse_positive = |column| {
            let count = csv.parse_count(column)?.filter(|&count| count > 0);
            count.ok_or_else(|| csv.make_field_error(column, "expected a positive integer"))
        };
        let mut layout = LayoutSize::uniform(
            parse_positive(self.nodes)?,
            parse_positive(self.ranks_per_node)?,
        );
        if let Some(column) = self.ranks
            && let Some(rank_count) = csv.parse_count(column)?
        {
            layout = layout
                .with_rank_count(rank_count)
                .map_err(|cause| csv.make_field_error(column, cause))?;
        }
        Ok((collective, layout, csv.parse_size(self.bytes)?))
    }
}
