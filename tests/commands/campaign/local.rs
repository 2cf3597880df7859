//! Tests campaigns with real MPI ranks on this machine.

use std::fs;
use std::process::Command;

use colltune::collectives::table::Table;
use colltune::model::results::Status;
use itertools::Itertools;

use super::hang_injection::{
    SIX_SIZES, assert_child_exit, count_rows_per_job, spawn_with_hang_after, wait_until,
};
use super::{assert_complete, assert_prints, create_suite_directory, read_rows};
use crate::support::{COLLTUNE, CommandAssert, TestDirectory};

const RUN: &str = "run suite.toml --out out";
const SHORT_SUITE: &str = "collectives = 'allreduce'\nmax_repetitions = 5\nenergy = false\n";

/// Counts the launchers and ranks whose command lines contain `directory`.
fn count_processes(directory: &TestDirectory) -> usize {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let lines =
        processes.filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok());
    lines
        .filter(|line| line.contains(directory.path().to_str().unwrap()))
        .count()
}

fn build_faulty_command(directory: &TestDirectory, fault: &str) -> Command {
    let library = directory.compile("mpicc", "faulty_library.c", &["-shared", "-fPIC"]);
    let mut command = directory.colltune(RUN);
    command.env("LD_PRELOAD", library).env("FAULT", fault);
    command
}

#[test]
fn tune_writes_results_and_table_and_prints_usage() {
    let directory = create_suite_directory(&format!(
        "{SHORT_SUITE}ranks_per_node = 2\nalgorithms = 'direct'\nbytes = [64, 4096]"
    ));
    let tune = || directory.colltune("tune suite.toml --out out");
    let stdout = assert_prints(tune(), &["cells", "out/table.json"]);
    let rows = assert_complete(&directory, "out", 4);
    let table = Table::read(&directory.path().join("out/table.json")).unwrap();
    assert!(!table.library.is_empty() && table.library == rows[0].library);

    assert_eq!(tune().assert_success().stdout, stdout);
    assert_eq!(count_rows_per_job(&directory, "out"), [4]);
    assert_prints(directory.colltune("status out"), &["Complete"]);
}

#[test]
fn run_allows_oversubscription() {
    let rank_count = std::thread::available_parallelism().unwrap().get() + 1;
    let directory = create_suite_directory(&format!(
        "{SHORT_SUITE}algorithms = 'ring'\nbytes = 64\nranks_per_node = {rank_count}"
    ));
    directory.colltune(RUN).assert_success();
    assert_complete(&directory, "out", 1);
}

#[test]
fn run_records_hang_or_crash_and_continues() {
    let suite = "ranks_per_node = 2\nalgorithms = ['default', 'ring']\nbytes = 64";
    for (fault, timeout, status) in [("hang", 6, Status::Timeout), ("crash", 60, Status::Crashed)] {
        let directory =
            create_suite_directory(&format!("{SHORT_SUITE}{suite}\ntimeout = '{timeout}s'"));
        build_faulty_command(&directory, fault)
            .assert_failure_contains(&["1 of 2 measurements failed", "allreduce default"]);
        let statuses = read_rows(&directory, "out")
            .into_iter()
            .map(|row| (row.task.algorithm, row.status));
        assert_eq!(
            statuses.collect_vec(),
            [("default".into(), status), ("ring".into(), Status::Ok)]
        );
        assert_eq!(count_processes(&directory), 0);
    }
}

#[test]
fn run_attributes_crash_during_baseline_measurement_to_default() {
    let suite = "ranks_per_node = 2\nalgorithms = ['ring', 'default']\nbytes = 64";
    let directory =
        create_suite_directory(&format!("{SHORT_SUITE}{suite}\narrivals = 'one-late:2x'"));
    build_faulty_command(&directory, "crash")
        .assert_failure_contains(&["depend on the latency of `default`"]);
    let statuses = read_rows(&directory, "out")
        .into_iter()
        .map(|row| row.status);
    assert_eq!(statuses.collect_vec(), [Status::Failed, Status::Crashed]);
}

#[test]
fn run_stops_all_ranks_and_keeps_rows_after_a_signal() {
    let directory = create_suite_directory(&format!("{SIX_SIZES}ranks_per_node = 2"));
    for (signal, row_count, expected_fragment) in
        [("INT", 1, "repeat the command to resume"), ("KILL", 3, "")]
    {
        let child = spawn_with_hang_after(row_count, &directory, directory.colltune(RUN));
        assert!(count_processes(&directory) > 2);
        assert_prints(directory.colltune("status out"), &["In progress"]);
        let kill = format!("kill -s {signal} {}", child.id());
        directory.command("sh").args(["-c", &kill]).assert_success();
        assert_child_exit(child, false, expected_fragment);
        match signal {
            "INT" => assert_eq!(count_processes(&directory), 0),
            _ => wait_until(|| count_processes(&directory) == 0),
        }
    }
    directory.colltune(RUN).assert_success();
    assert_complete(&directory, "out", 6);
    assert_eq!(count_rows_per_job(&directory, "out"), [1, 2, 3]);
}

#[test]
fn run_rejects_oversized_cells_before_launching() {
    for (suite, expected_fragments) in [
        (
            "collectives = 'alltoall'\nbytes = [8, '100TiB']",
            ["line 2", "GiB of memory"],
        ),
        ("bytes = 8\nnodes = 2", ["line 2", "--site"]),
    ] {
        let directory = create_suite_directory(suite);
        directory
            .colltune(RUN)
            .assert_failure_contains(&expected_fragments);
        assert!(!directory.path().join("out").exists());
    }
}

#[test]
fn run_measures_nothing_if_launcher_starts_wrong_rank_count() {
    let directory = create_suite_directory(&format!(
        "{SHORT_SUITE}ranks_per_node = 2\nalgorithms = 'ring'\nbytes = 64"
    ));
    directory.write(
        "site.toml",
        "kind = 'local'\nlauncher = 'env ASKED={ranks}'",
    );
    let failure =
        (directory.colltune(RUN).args(["--site", "site.toml"])).assert_failure_contains(&[]);
    let causes = failure.stderr.matches("2 ranks were requested");
    assert_eq!(causes.count(), 1, "{}", failure.stderr);
    // If no rank reports an error, the launcher's output is quoted.
    directory.write("site.toml", "kind = 'local'\nlauncher = 'ls absent{ranks}'");
    (directory.colltune(RUN).args(["--site", "site.toml"]))
        .assert_failure_contains(&["ended with", "absent2"]);
    assert_complete(&directory, "out", 0);
    directory.colltune(RUN).assert_success();
    assert_complete(&directory, "out", 1);
}

#[test]
#[ignore = "needs root"]
fn run_records_no_algorithm_failure_for_a_full_disk() {
    let suite =
        "ranks_per_node = 2\nalgorithms = 'ring'\nbytes = { from = 8, to = 800, factor = 1.01 }";
    let directory = create_suite_directory(&format!("{SHORT_SUITE}{suite}"));
    let script = r#"
        mkdir disk && mount -t tmpfs -o size=132k tmpfs disk
        if "$0" run suite.toml --out disk/out 2>failure; then exit 1; fi
        cp -r disk/out part
        mount -o remount,size=8m disk
        "$0" run suite.toml --out disk/out
        cp -r disk/out out"#;
    directory
        .command("unshare")
        .args(["--mount", "bash", "-ec", script, COLLTUNE])
        .assert_success();
    assert!(
        directory.read("failure").contains("No space left"),
        "{}",
        directory.read("failure")
    );
    let row_count = count_rows_per_job(&directory, "out").iter().sum();
    // The launch's own file may have been finished before the merged one filled the disk.
    let merged =
        colltune::model::results::read_complete_rows(&directory.path().join("part/results.csv"));
    assert!(count_rows_per_job(&directory, "part")[0] > 0 && merged.unwrap().len() < row_count);
    assert_complete(&directory, "out", row_count);
}
