//! Tests campaigns on a real Slurm cluster, on mock Slurm clients, and on a mock PBS that runs the
//! job scripts.

#![cfg(feature = "mpi")]

mod mock_slurm;
mod pbs;
mod slurm;

use std::fs;
use std::os::unix::fs::symlink;

use crate::campaign::create_suite_directory;
use crate::campaign::hang_injection::SIX_SIZES;
use crate::support::TestDirectory;

const RUN: &str = "run suite.toml --site site.toml --out out";

/// Two measurements on each of two layouts, one of them uneven.
const SHORT_SUITE: &str = r#"
collectives = "allreduce"
algorithms = ["default", "ring"]
layouts = ["2x1", { nodes = 3, ranks_per_node = 2, ranks = 4 }]
bytes = 64
max_repetitions = 3
energy = false
"#;

fn format_six_size_suite() -> String {
    format!("{SIX_SIZES}layouts = '2x1'")
}

/// Creates a directory with a suite file and a site file that has a short polling interval.
fn create_campaign_fixture(suite: &str, site: &str) -> TestDirectory {
    let directory = create_suite_directory(suite);
    directory.write("site.toml", format!("{site}\npoll = '2s'"));
    directory
}

/// Symlinks `commands` in `SCHEDULER/bin` to tests/mock-SCHEDULER.
fn link_commands(directory: &TestDirectory, scheduler: &str, commands: &[&str]) {
    let mock_path = format!("{}/tests/mock-{scheduler}", env!("CARGO_MANIFEST_DIR"));
    let bin = directory.path().join(scheduler).join("bin");
    fs::create_dir_all(&bin).unwrap();
    for command in commands {
        symlink(&mock_path, bin.join(command)).unwrap();
    }
}
