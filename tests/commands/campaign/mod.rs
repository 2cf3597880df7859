//! Tests `run` and `tune` on sites without a scheduler.

#[cfg(feature = "mpi")]
pub mod hang_injection;
#[cfg(feature = "mpi")]
mod local;
mod resume;
mod speedup;
mod suites;
mod systems;

use std::process::Command;

use colltune::model::results::{self, Row, Status};
use itertools::Itertools;

use crate::support::{CommandAssert, TestDirectory};

/// Asserts that `command` succeeds and that stdout contains all `expected_fragments`.
#[track_caller]
pub fn assert_prints(mut command: Command, expected_fragments: &[&str]) -> String {
    let stdout = command.assert_success().stdout;
    for fragment in expected_fragments {
        assert!(stdout.contains(fragment), "no `{fragment}` in: {stdout}");
    }
    stdout
}

pub fn read_rows(directory: &TestDirectory, campaign: &str) -> Vec<Row> {
    results::read_complete_rows(&directory.path().join(campaign).join("results.csv"))
        .unwrap_or_default()
}

/// Asserts that there are `row_count` rows, all with status `ok` and distinct tasks.
#[track_caller]
pub fn assert_complete(directory: &TestDirectory, campaign: &str, row_count: usize) -> Vec<Row> {
    let rows = read_rows(directory, campaign);
    assert!(rows.iter().map(|row| &row.task).all_unique(), "{rows:#?}");
    assert!(rows.iter().all(|row| row.status == Status::Ok), "{rows:#?}");
    assert_eq!(rows.len(), row_count);
    rows
}

pub fn create_suite_directory(suite: &str) -> TestDirectory {
    let directory = TestDirectory::default();
    directory.write("suite.toml", suite);
    directory
}
