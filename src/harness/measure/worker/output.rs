//! Writes the results, progress, provenance and trace files on rank 0. A no-op on other ranks.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::collectives::arrivals::ArrivalTrace;
use crate::harness::measure::{Launch, Provenance, WorkerProgress, WorkerStage};
use crate::model::results::{ResultsWriter, Row};
use crate::util::files;

/// A job runner on another NFS client sees progress updates only after a flush.
const FLUSH_PERIOD: Duration = Duration::from_secs(2);

pub struct WorkerOutput<'a> {
    launch: &'a Launch,
    library: String,
    system: String,
    progress_file: Option<File>,
    /// Opened lazily, so that a rejected launch creates no results file.
    results_writer: Option<ResultsWriter<File>>,
    heartbeat: u64,
    max_record_len: usize,
    last_flush: Instant,
    /// Whether a write failed. Such a failure is not attributed to a task.
    pub has_write_error: bool,
    /// Whether `default` is being timed to scale a cell's relative delays.
    pub is_measuring_baseline: bool,
}

impl<'a> WorkerOutput<'a> {
    pub fn open(launch: &'a Launch, rank: usize) -> Result<Self> {
        let path = launch.progress_path();
        let create = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            File::create(&path)
        };
        let progress = (rank == 0).then(create).transpose();
        let mut output = Self {
            launch,
            library: String::new(),
            system: String::new(),
            progress_file: progress.with_context(|| format!("cannot write {}", path.display()))?,
            results_writer: None,
            heartbeat: 0,
            max_record_len: 0,
            last_flush: Instant::now(),
            has_write_error: false,
            is_measuring_baseline: false,
        };
        output.report_startup()?;
        Ok(output)
    }

    pub fn report_startup(&mut self) -> Result<()> {
        self.write_progress(WorkerStage::Starting, 0.0)
    }

    pub fn report_task_start(&mut self, index: usize, expected_s: f64) -> Result<()> {
        match self.is_measuring_baseline {
            true => self.write_progress(WorkerStage::MeasuringBaseline(index), expected_s),
            false => self.write_progress(WorkerStage::Measuring(index), expected_s),
        }
    }

    /// Overwrites the record in place. That takes about 1 µs, against up to 1 ms for a rename, and
    /// works on a full disk.
    pub fn write_progress(&mut self, stage: WorkerStage, expected_s: f64) -> Result<()> {
        let Some(file) = &self.progress_file else {
            return Ok(());
        };
        self.heartbeat += 1;
        let is_final = matches!(stage, WorkerStage::Finished | WorkerStage::Rejected(_));
        let mut record = serde_json::to_vec(&WorkerProgress {
            heartbeat: self.heartbeat,
            expected_s,
            stage,
        })?;
        self.max_record_len = self.max_record_len.max(record.len());
        record.resize(self.max_record_len, b' ');
        let mut result = file.write_all_at(&record, 0);
        if is_final || self.last_flush.elapsed() > FLUSH_PERIOD {
            result = result.and_then(|()| file.sync_data());
            self.last_flush = Instant::now();
        }
        self.has_write_error |= result.is_err();
        result.with_context(|| format!("cannot write {}", self.launch.progress_path().display()))
    }

    /// Writes the provenance file, and stores its library and system for subsequent rows.
    pub fn write_provenance(&mut self, provenance: &Provenance) -> Result<()> {
        if self.progress_file.is_none() {
            return Ok(());
        }
        self.library.clone_from(&provenance.library);
        self.system.clone_from(&provenance.system);
        let text = serde_json::to_string_pretty(provenance)? + "\n";
        let result = files::write_atomically(&self.launch.provenance_path(), text);
        self.has_write_error |= result.is_err();
        result
    }

    pub fn write_trace(&mut self, trace: &ArrivalTrace, path: &Path) -> Result<()> {
        let result = (self.progress_file.as_ref()).map_or(Ok(()), |_| trace.write(path));
        self.has_write_error |= result.is_err();
        result
    }

    pub fn write_row(&mut self, row: Row) -> Result<()> {
        if self.progress_file.is_none() {
            return Ok(());
        }
        let path = &self.launch.results_path;
        let write = || {
            let results = match &mut self.results_writer {
                Some(results) => results,
                unopened => unopened.insert(ResultsWriter::append(path)?),
            };
            let result = results.write(&Row {
                library: self.library.clone(),
                system: self.system.clone(),
                job: self.launch.job.clone(),
                ..row
            });
            result.with_context(|| format!("cannot append to {}", path.display()))
        };
        let result = write();
        self.has_write_error |= result.is_err();
        result
    }
}
