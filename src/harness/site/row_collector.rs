//! Incrementally reads the rows that launches append to a job's CSV files.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use itertools::Itertools;

use super::bounds::LatencyBounds;
use super::{Job, RowSink};
use crate::model::results;

/// Tracks a read position per file, so that each row reaches the sink exactly once.
#[derive(Default)]
pub struct RowCollector {
    read_positions: HashMap<PathBuf, ReadPosition>,
    next_poll_time: Option<Instant>,
}

#[derive(Default)]
struct ReadPosition {
    byte_count: u64,
    row_count: usize,
}

impl RowCollector {
    /// Passes the job's new rows to `sink`, and returns their count.
    pub fn collect_rows(&mut self, job: &Job, sink: RowSink) -> Result<usize> {
        let entries = fs::read_dir(&job.directory)
            .with_context(|| format!("cannot read {}", job.directory.display()))?;
        let paths = entries.flatten().map(|entry| entry.path());
        let files = paths.filter(|path| path.extension() == Some("csv".as_ref()));
        files
            .sorted()
            .map(|path| self.collect_file(&path, sink))
            .sum()
    }

    /// Like [`Self::collect_rows`], but rate-limited to about 2% of a core, to avoid disturbing the
    /// ranks.
    pub fn collect_rows_throttled(&mut self, job: &Job, sink: RowSink) -> Result<()> {
        let start = Instant::now();
        if self
            .next_poll_time
            .is_none_or(|poll_time| poll_time <= start)
        {
            self.collect_rows(job, sink)?;
            let interval =
                (50 * start.elapsed()).clamp(Duration::from_millis(200), Duration::from_secs(5));
            self.next_poll_time = Some(start + interval);
        }
        Ok(())
    }

    fn collect_file(&mut self, path: &Path, sink: RowSink) -> Result<usize> {
        let position = self.read_positions.entry(path.to_owned()).or_default();
        // Unlike `stat`, `open` makes NFS revalidate its cached attributes.
        let byte_count = fs::File::open(path)?.metadata()?.len();
        if byte_count == position.byte_count {
            return Ok(0);
        }
        let previous_row_count = position.row_count;
        let bounds = LatencyBounds::read_for_results(path)?;
        for mut row in results::read_complete_rows(path)?
            .into_iter()
            .skip(previous_row_count)
        {
            row.bound_efficiency = bounds.compute_efficiency(&row);
            sink(row)?;
            position.row_count += 1;
        }
        position.byte_count = byte_count;
        Ok(position.row_count - previous_row_count)
    }
}
