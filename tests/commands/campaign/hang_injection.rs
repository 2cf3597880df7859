//! Injects a hang into a campaign's ranks after a fixed number of rows, so that tests do not depend
//! on timing.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use colltune::model::results;
use itertools::Itertools;

use crate::support::TestDirectory;

/// A suite of six measurements. A hang can be injected before any of them.
pub const SIX_SIZES: &str = r#"
collectives = "allreduce"
algorithms = "default"
bytes = { from = 8, to = 256 }
max_repetitions = 3
timeout = "10min"
energy = false
"#;

/// Makes the first launch that completes `row_count` rows of [`SIX_SIZES`] hang. Returns a trigger
/// file, which is deleted when the hang starts.
pub fn install_hang_injection(
    row_count: u32,
    directory: &TestDirectory,
    command: &mut Command,
) -> PathBuf {
    let directory_define = format!("-DDIRECTORY={:?}", directory.path());
    // Every process of the campaign preloads this library, so it must not link the MPI library.
    let flags = [
        "-shared",
        "-fPIC",
        "-Wl,--as-needed",
        "-ldl",
        &directory_define,
    ];
    command.env(
        "LD_PRELOAD",
        directory.compile("mpicc", "inject_hang.c", &flags),
    );
    directory.write(&format!("trap.{}", 2 << row_count), "")
}

/// Spawns `command` and returns once its ranks hang after `row_count` rows.
#[track_caller]
pub fn spawn_with_hang_after(
    row_count: u32,
    directory: &TestDirectory,
    mut command: Command,
) -> Child {
    let trigger_path = install_hang_injection(row_count, directory, &mut command);
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    wait_until(|| !trigger_path.exists() || child.try_wait().unwrap().is_some());
    assert!(!trigger_path.exists(), "{:?}", child.wait_with_output());
    child
}

#[track_caller]
pub fn assert_child_exit(child: Child, should_succeed: bool, expected_fragment: &str) {
    let output = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.success(), should_succeed, "{stderr}");
    assert!(stderr.contains(expected_fragment), "{stderr}");
}

/// The number of rows that each job of a campaign wrote, including duplicates.
pub fn count_rows_per_job(directory: &TestDirectory, campaign: &str) -> Vec<usize> {
    let list_directory =
        |path: PathBuf| path.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let count_job_rows = |job| {
        let launches = list_directory(job).filter(|path| path.extension() == Some("csv".as_ref()));
        let rows = launches.flat_map(|path| results::read_complete_rows(&path).unwrap());
        rows.count()
    };
    let jobs = list_directory(directory.path().join(campaign).join("jobs"));
    jobs.sorted().map(count_job_rows).collect()
}

#[track_caller]
pub fn wait_until(mut predicate: impl FnMut() -> bool) {
    let start = Instant::now();
    while !predicate() {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "timed out after 120 s"
        );
        sleep(Duration::from_millis(20));
    }
}
