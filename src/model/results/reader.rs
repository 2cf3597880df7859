//! Parses results CSV files into [`Row`]s.

use std::cell::LazyCell;
use std::fmt::Display;
use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use strum::VariantArray;

use super::columns::{
    CONDITION_COLUMNS, COUNT_COLUMNS, KEY_COLUMNS, METRIC_COLUMNS, ResultsColumn, TEXT_COLUMNS,
    VERSION, VERSION_COLUMN, WORKLOAD_METRICS_COLUMN,
};
use super::{CallColumns, Cell, CsvReader, HOST_MEMORY, Row, Status, Task};
use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::table::Source;
use crate::util::suggest;

const REQUIRED_COLUMNS: [&str; 6] = [
    "collective",
    "algorithm",
    "nodes",
    "ranks_per_node",
    "bytes",
    "latency_us",
];

/// Reads every row of a results file.
pub fn read(path: &Path) -> Result<Vec<Row>> {
    ResultsReader::open(path)?.collect()
}

/// Reads a file whose [`ResultsWriter`](super::ResultsWriter) may be running or may have been
/// killed. An unterminated last line is ignored, unless another program saved the file.
pub fn read_complete_rows(path: &Path) -> Result<Vec<Row>> {
    let mut text = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    if !is_writer_output(&text) {
        return read(path);
    }
    text.truncate(complete_lines_len(&text));
    if text.is_empty() {
        return Ok(Vec::new());
    }
    ResultsReader::new(CsvReader::new(path, Cursor::new(text), &REQUIRED_COLUMNS)?)?.collect()
}

/// Returns whether `text` starts with a complete or truncated `ResultsWriter` header of any
/// release.
fn is_writer_output(text: &[u8]) -> bool {
    let prefix = KEY_COLUMNS.as_bytes();
    match text.iter().position(|&byte| byte == b'\n') {
        Some(end) => text.starts_with(prefix) && text[..end].ends_with(VERSION_COLUMN.as_bytes()),
        None => prefix.starts_with(text) || text.starts_with(prefix) && !text.contains(&b'\r'),
    }
}

/// Returns the length of `text` up to and including its last newline.
pub(super) fn complete_lines_len(text: &[u8]) -> usize {
    text.iter()
        .rposition(|&byte| byte == b'\n')
        .map_or(0, |index| index + 1)
}

/// The optional columns that are present in a file, with their indices.
type PresentColumns<T> = Vec<(usize, &'static ResultsColumn<T>)>;

/// Maps algorithm names that differ only in case to the first spelling seen.
struct NameInterner(FxHashMap<String, AlgorithmId>);

impl Default for NameInterner {
    fn default() -> Self {
        Self([(DEFAULT.into(), DEFAULT.into())].into_iter().collect())
    }
}

impl NameInterner {
    fn intern(&mut self, name: &str) -> AlgorithmId {
        if let Some(canonical) = self.0.get(name) {
            return canonical.clone();
        }
        let canonical = self.0.entry(name.to_lowercase());
        canonical.or_insert_with(|| name.into()).clone()
    }
}

/// A streaming iterator over the rows of a results file.
pub struct ResultsReader {
    csv: CsvReader,
    call_columns: CallColumns,
    algorithm_column: usize,
    algorithm_names: NameInterner,
    status_column: Option<usize>,
    source_column: Option<usize>,
    version_column: Option<usize>,
    workload_metrics_column: Option<usize>,
    metric_columns: PresentColumns<Option<f64>>,
    count_columns: PresentColumns<Option<u32>>,
    text_columns: PresentColumns<String>,
}

impl ResultsReader {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(CsvReader::open(path, &REQUIRED_COLUMNS)?)
    }

    fn new(csv: CsvReader) -> Result<Self> {
        Ok(Self {
            call_columns: CallColumns::find(&csv)?,
            algorithm_column: csv.find_required_column("algorithm")?,
            algorithm_names: NameInterner::default(),
            status_column: csv.find_column("status")?,
            source_column: csv.find_column("source")?,
            version_column: csv.find_column(VERSION_COLUMN)?,
            workload_metrics_column: csv.find_column(WORKLOAD_METRICS_COLUMN)?,
            metric_columns: find_present_columns(&csv, METRIC_COLUMNS)?,
            count_columns: find_present_columns(&csv, COUNT_COLUMNS)?,
            text_columns: find_present_columns(&csv, CONDITION_COLUMNS.iter().chain(TEXT_COLUMNS))?,
            csv,
        })
    }

    /// If the file records exactly one `system`, assigns it to the rows that have none. Such rows
    /// come from a campaign that was started by a release without that column.
    pub fn infer_missing_systems(self) -> impl Iterator<Item = Result<Row>> {
        let path = self.csv.path().to_owned();
        let only_system = LazyCell::new(move || find_only_system(path).unwrap_or_default());
        self.map_ok(move |mut row| {
            if row.system.is_empty() {
                row.system.clone_from(&only_system);
            }
            row
        })
    }

    fn parse_row(&mut self) -> Result<Row> {
        self.check_version()?;
        let (collective, layout, bytes) = self.call_columns.read(&self.csv)?;
        let algorithm = self
            .algorithm_names
            .intern(&self.csv.get_required_text(self.algorithm_column)?);
        let cell = Cell::new(collective, layout, bytes);
        let status = self.parse_enum_field("status", self.status_column)?;
        let source = self.parse_enum_field("source", self.source_column)?;
        let mut row = Row::new(
            Task { cell, algorithm },
            status.unwrap_or(Status::Ok),
            source.unwrap_or(Source::Measured),
        );
        for &(index, column) in &self.metric_columns {
            (column.set)(&mut row, self.csv.parse_metric(index)?);
        }
        for &(index, column) in &self.count_columns {
            (column.set)(&mut row, self.csv.parse_count(index)?);
        }
        for &(index, column) in &self.text_columns {
            let text = self.csv.get_text(index);
            if !text.is_empty() {
                (column.set)(&mut row, text.into_owned());
            }
        }
        if row.task.cell.subject.as_workload().is_some()
            && let Some(column) = self.workload_metrics_column
            && let json = self.csv.get_text(column)
            && !json.is_empty()
        {
            let make_error = |cause| {
                self.csv
                    .make_field_error(column, format!("invalid JSON: {cause}"))
            };
            row.workload_metrics = Some(serde_json::from_str(&json).map_err(make_error)?);
        }
        let memory = &mut row.task.cell.memory;
        memory.make_ascii_lowercase();
        if memory == HOST_MEMORY {
            memory.clear();
        }
        if status.is_none() && row.latency_us.is_none() {
            row.status = Status::Failed;
        }
        Ok(row)
    }

    fn check_version(&self) -> Result<()> {
        if let Some(column) = self.version_column
            && let Some(version) = self.csv.parse_count(column)?
            && version > VERSION
        {
            let cause = format!(
                "version {version} needs a newer colltune; this release reads version {VERSION}"
            );
            return Err(self.csv.make_field_error(column, cause));
        }
        Ok(())
    }

    fn parse_enum_field<T>(&self, kind: &str, column: Option<usize>) -> Result<Option<T>>
    where
        T: VariantArray + Display + Copy,
    {
        let Some(column) = column.filter(|&column| !self.csv.get_text(column).is_empty()) else {
            return Ok(None);
        };
        let variant = suggest::parse_enum_variant(kind, &self.csv.get_text(column));
        variant
            .map(Some)
            .map_err(|cause| self.csv.make_field_error(column, cause))
    }
}

impl Iterator for ResultsReader {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        match self.csv.advance() {
            Ok(has_row) => has_row.then(|| self.parse_row()),
            Err(error) => Some(Err(error)),
        }
    }
}

fn find_only_system(path: PathBuf) -> Option<String> {
    // A pipe cannot be read twice.
    let mut csv = path
        .is_file()
        .then(|| CsvReader::open(&path, &REQUIRED_COLUMNS))?
        .ok()?;
    let (column, mut only_system) = (csv.find_column("system").ok()??, None::<String>);
    while csv.advance().ok()? {
        let system = csv.get_text(column);
        if !system.is_empty() && *only_system.get_or_insert_with(|| system.to_string()) != system {
            return None;
        }
    }
    only_system
}

fn find_present_columns<T>(
    csv: &CsvReader,
    columns: impl IntoIterator<Item = &'static ResultsColumn<T>>,
) -> Result<PresentColumns<T>> {
    let mut present = Vec::new();
    for column in columns {
        present.extend(csv.find_column(column.name)?.map(|index| (index, column)));
    }
    Ok(present)
}
