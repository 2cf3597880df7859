//! Displays a batch's progress bar on stderr.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::harness::campaign::BatchProgress;

pub fn start_progress_bar(title: &'static str, row_count: u64) -> Result<Box<dyn BatchProgress>> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} in {elapsed}")?;
    let bar = ProgressBar::new(row_count)
        .with_style(style)
        .with_message(title);
    Ok(Box::new(bar.with_finish(ProgressFinish::AndClear)))
}

impl BatchProgress for ProgressBar {
    fn count_row(&self) {
        self.inc(1);
    }

    fn log_message(&self, message: String) {
        // A closed stderr must not stop the measurements.
        self.suspend(|| drop(writeln!(io::stderr(), "{message}")));
    }
}
