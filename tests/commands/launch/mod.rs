//! Tests launcher options, CPU binding, and the remote shell of a PBS job.

#![cfg(feature = "mpi")]

mod options;
mod pbs;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::TestDirectory;

/// Returns a suite with one measurement per layout.
fn format_suite(layouts: &str) -> String {
    format!(
        "collectives = 'allreduce'\nalgorithms = 'default'\nbytes = 8\nmax_repetitions = 3\n\
         energy = false\nlayouts = {layouts}"
    )
}

fn write_script(directory: &TestDirectory, name: &str, body: &str) {
    let path = directory.write(name, format!("#!/bin/bash\n{body}\n"));
    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
}
