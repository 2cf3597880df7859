//! Maintains `results.csv`, merging in the rows from each job's own files.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::harness::site::{Job, RowCollector};
use crate::model::results::{self, ResultsWriter, Row, Task};

pub const RESULTS_FILE: &str = "results.csv";
/// Holds one store per confirmation sample.
pub const CONFIRMATION_DIRECTORY: &str = "confirm";

/// Keeps the first row received for each task.
pub struct ResultStore {
    directory: PathBuf,
    rows: Vec<Row>,
    row_indices: HashMap<Task, usize>,
    writer: Option<ResultsWriter<File>>,
}

impl ResultStore {
    /// Reads all rows without modifying any file.
    pub fn read(directory: &Path) -> Result<Self> {
        Self::load(directory, false)
    }

    /// Reads all rows, and appends those that the results file lacks, now and as they are added.
    /// The caller must hold the campaign's lock.
    pub fn open(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        Self::load(directory, true)
    }

    fn load(directory: &Path, is_writable: bool) -> Result<Self> {
        let mut store = Self {
            directory: directory.to_owned(),
            rows: Vec::new(),
            row_indices: HashMap::new(),
            writer: None,
        };
        let path = store.results_path();
        if path.exists() {
            let rows = results::read_complete_rows(&path)?;
            rows.into_iter().try_for_each(|row| store.add_row(row))?;
        }
        store.writer = is_writable
            .then(|| ResultsWriter::append(&path))
            .transpose()?;
        for job in Job::list_in_directory(directory)? {
            RowCollector::default().collect_rows(&job, &mut |row| store.add_row(row))?;
        }
        Ok(store)
    }

    pub fn results_path(&self) -> PathBuf {
        self.directory.join(RESULTS_FILE)
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub fn find_row(&self, task: &Task) -> Option<&Row> {
        self.row_indices.get(task).map(|&index| &self.rows[index])
    }

    /// The distinct `tasks` that have no row.
    pub fn list_missing_tasks(&self, tasks: &[Task]) -> Vec<Task> {
        let missing = tasks.iter().filter(|task| self.find_row(task).is_none());
        missing.unique().cloned().collect()
    }

    pub fn add_row(&mut self, row: Row) -> Result<()> {
        if self.row_indices.contains_key(&row.task) {
            return Ok(());
        }
        if let Some(writer) = &mut self.writer {
            (writer.write(&row))
                .with_context(|| format!("cannot append to {}", self.results_path().display()))?;
        }
        self.row_indices.insert(row.task.clone(), self.rows.len());
        self.rows.push(row);
        Ok(())
    }
}

/// The directories of a campaign's confirmation samples.
pub fn list_sample_directories(campaign_directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(campaign_directory.join(CONFIRMATION_DIRECTORY))
        .into_iter()
        .flatten()
        .flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
        .sorted()
        .collect()
}
