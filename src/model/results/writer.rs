//! Writes [`Row`]s to results CSV files.

use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};

use super::Row;
use super::columns::{
    CONDITION_COLUMNS, COUNT_COLUMNS, KEY_COLUMNS, METRIC_COLUMNS, TEXT_COLUMNS, VERSION,
    VERSION_COLUMN, WORKLOAD_METRICS_COLUMN,
};
use super::formula::escape_formula;
use super::reader::{complete_lines_len, read_complete_rows};
use crate::util::files;
use crate::util::units::round_to_significant_digits;

/// Hides floating-point rounding error: 0.1 + 0.2 is written as 0.3.
const SIGNIFICANT_DIGITS: usize = 12;

/// Replaces a results file atomically.
pub fn write<'a>(path: &Path, rows: impl IntoIterator<Item = &'a Row>) -> Result<()> {
    let mut text = Vec::new();
    let mut writer = ResultsWriter::new(&mut text)?;
    rows.into_iter().try_for_each(|row| writer.write(row))?;
    files::write_atomically(path, text)
}

/// Streams rows to a file. Each row is one line and one write, so only the last can be incomplete.
pub struct ResultsWriter<W> {
    output: W,
}

impl<W: Write> ResultsWriter<W> {
    /// Writes the header to `output`.
    pub fn new(mut output: W) -> Result<Self> {
        output.write_all(format_header().as_bytes())?;
        Ok(Self { output })
    }

    pub fn write(&mut self, row: &Row) -> Result<()> {
        self.output.write_all(&format_row(row)?)?;
        Ok(self.output.flush()?)
    }
}

impl ResultsWriter<File> {
    /// Opens or creates a results file for appending, and truncates an incomplete last row. A file
    /// with other columns or another CSV dialect is converted first.
    pub fn append(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            let mut output = OpenOptions::new()
                .read(true)
                .append(true)
                .create(true)
                .open(path)?;
            let mut text = Vec::new();
            output.read_to_end(&mut text)?;
            let header = format_header();
            if !text.starts_with(header.as_bytes()) && !header.as_bytes().starts_with(&text) {
                convert_file(path, &text)?;
                return Ok(Self {
                    output: OpenOptions::new().append(true).open(path)?,
                });
            }
            let complete_len = complete_lines_len(&text);
            output.set_len(complete_len as u64)?;
            if complete_len == 0 {
                Self::new(output)
            } else {
                Ok(Self { output })
            }
        };
        open().with_context(|| format!("cannot append to {}", path.display()))
    }
}

/// Rewrites `path` in the format of [`ResultsWriter`]. That drops unknown columns and comments, so
/// the `original` contents are saved as `NAME.N.bak`.
fn convert_file(path: &Path, original: &[u8]) -> Result<()> {
    let rows = read_complete_rows(path)?;
    for backup_number in 1.. {
        let mut backup_path = path.as_os_str().to_owned();
        backup_path.push(format!(".{backup_number}.bak"));
        match fs::symlink_metadata(&backup_path) {
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => {
                files::write_atomically(backup_path.as_ref(), original)?;
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    write(path, &rows)
}

fn format_header() -> String {
    let mut names = vec![KEY_COLUMNS];
    names.extend(METRIC_COLUMNS.iter().map(|column| column.name));
    names.extend(COUNT_COLUMNS.iter().map(|column| column.name));
    names.extend(["status", "source"]);
    names.extend(
        CONDITION_COLUMNS
            .iter()
            .chain(TEXT_COLUMNS)
            .map(|column| column.name),
    );
    names.extend([WORKLOAD_METRICS_COLUMN, VERSION_COLUMN]);
    names.join(",") + "\n"
}

fn format_row(row: &Row) -> Result<Vec<u8>> {
    fn format_optional(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    let cell = &row.task.cell;
    let mut csv = (csv::WriterBuilder::new().buffer_capacity(512)).from_writer(Vec::new());
    for name in [cell.subject.name(), &row.task.algorithm] {
        csv.write_field(&*escape_formula(name))?;
    }
    for count in [
        cell.layout.node_count,
        cell.layout.ranks_per_node,
        cell.layout.rank_count,
    ] {
        csv.write_field(count.to_string())?;
    }
    csv.write_field(cell.bytes.to_string())?;
    for column in METRIC_COLUMNS {
        let value = (column.get)(row).filter(|value| value.is_finite() && *value >= 0.0);
        csv.write_field(format_optional(
            value.map(|value| round_to_significant_digits(value, SIGNIFICANT_DIGITS)),
        ))?;
    }
    for column in COUNT_COLUMNS {
        csv.write_field(format_optional(*(column.get)(row)))?;
    }
    csv.write_field(row.status.to_string())?;
    csv.write_field(row.source.to_string())?;
    for column in CONDITION_COLUMNS.iter().chain(TEXT_COLUMNS) {
        csv.write_field(&*escape_formula((column.get)(row)))?;
    }
    let metrics_json = row.workload_metrics.as_ref().map(serde_json::to_string);
    csv.write_field(metrics_json.transpose()?.unwrap_or_default())?;
    csv.write_record([VERSION.to_string()])?;
    Ok(csv.into_inner()?)
}
