//! Tests regression detection by `colltune report --against`.

use std::process::Command;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustc_hash::FxHashMap;

use crate::fit::{RESULTS_HEADER, format_sweep_csv};
use crate::support::{CommandAssert, TestDirectory};

const ALGORITHMS: [&str; 5] = ["default", "fastest", "second", "openmpi/a", "openmpi/b"];
const NODE_COUNTS: [u32; 4] = [2, 4, 8, 16];

/// A sweep of 11 sizes with 1% noise. `scale(algorithm, node_count, bytes)` multiplies each
/// latency.
fn format_results(seed: u64, mut scale: impl FnMut(&str, f64, f64) -> f64) -> String {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    format_sweep_csv(&ALGORITHMS, &NODE_COUNTS, |algorithm, node_count, bytes| {
        let relative_latency = match algorithm {
            "fastest" => 0.5,
            "second" => 0.7,
            _ => 1.0,
        };
        let noise = rng.random_range(0.99..1.01);
        Some(
            relative_latency
                * (node_count + bytes / 1000.0)
                * noise
                * scale(algorithm, node_count, bytes),
        )
    })
}

fn create_baseline(results: String) -> TestDirectory {
    let directory = TestDirectory::default();
    directory.write("before/results.csv", results);
    directory
}

fn build_comparison_command(directory: &TestDirectory, after: String) -> Command {
    directory.write("after.csv", after);
    directory.colltune("report after.csv --against before")
}

/// Results in which the latencies selected by `is_slower` are multiplied by `factor`.
fn format_slowed_results(factor: f64, is_slower: impl Fn(&str, f64, f64) -> bool) -> String {
    format_results(2, |algorithm, node_count, bytes| {
        match is_slower(algorithm, node_count, bytes) {
            true => factor,
            false => 1.0,
        }
    })
}

#[test]
fn report_flags_single_launch_slowdown_only_for_selected_algorithm() {
    let directory = create_baseline(format_results(1, |_, _, _| 1.0));
    let compare_single_launch = |name: &str| {
        let is_slower = |algorithm: &str, node_count, bytes| {
            (algorithm, node_count) == (name, 4.0) && bytes < 4096.0
        };
        build_comparison_command(&directory, format_slowed_results(3.0, is_slower))
    };
    let stdout = compare_single_launch("openmpi/a").assert_success().stdout;
    assert!(stdout.contains("5 other slowdowns"), "{stdout}");
    assert!(directory.read("report.html").contains("may be noise"));
    compare_single_launch("second").assert_success();
    compare_single_launch("fastest").assert_failure_contains(&["5 measurements"]);
    let stdout = compare_single_launch("default")
        .assert_failure_contains(&["5 measurements"])
        .stdout;
    assert!(
        stdout.contains("allreduce of 2KiB on 4x1, default: from"),
        "{stdout}"
    );
    assert!(directory.read("report.html").contains("5 significant"));

    directory
        .colltune("fit before/results.csv --out table.json")
        .assert_success();
    let table = directory.read("table.json").replace("fastest", "openmpi/b");
    directory.write("before/table.json", table);
    compare_single_launch("fastest").assert_success();
    for selected_algorithm in ["openmpi/b", "second"] {
        compare_single_launch(selected_algorithm).assert_failure_contains(&["5 measurements"]);
    }
}

#[test]
fn report_requires_larger_slowdown_in_fewer_cells() {
    let directory = create_baseline(format_results(1, |_, _, _| 1.0));
    let one_cell =
        |name: &str, node_count, bytes| (name, node_count, bytes) == ("default", 4.0, 2048.0);
    build_comparison_command(&directory, format_slowed_results(2.0, one_cell)).assert_success();
    build_comparison_command(&directory, format_slowed_results(2.5, one_cell))
        .assert_failure_contains(&["1 measurements"]);
    let one_algorithm = |name: &str, _, _| name == "openmpi/a";
    build_comparison_command(&directory, format_slowed_results(1.05, one_algorithm))
        .assert_success();
    build_comparison_command(&directory, format_slowed_results(1.15, one_algorithm))
        .assert_failure_contains(&["44 measurements"]);
    build_comparison_command(&directory, format_slowed_results(1.15, |_, _, _| true))
        .assert_failure_contains(&["220 measurements"]);
    build_comparison_command(&directory, format_slowed_results(0.5, |_, _, _| true))
        .assert_success();
}

#[test]
fn report_exits_with_3_for_single_launch_regressions() {
    let directory = create_baseline(format_results(1, |_, _, _| 1.0));
    for (slow_node_counts, expected_status) in [(&[4.0][..], 3), (&[2.0, 4.0, 8.0], 1)] {
        let is_slower =
            |name: &str, node_count, _| name == "default" && slow_node_counts.contains(&node_count);
        let output =
            build_comparison_command(&directory, format_slowed_results(3.0, is_slower)).output();
        assert_eq!(output.unwrap().status.code(), Some(expected_status));
    }
}

#[test]
fn report_detects_slowdown_despite_other_speedups() {
    let directory = create_baseline(format_results(1, |_, _, _| 1.0));
    let upgraded = format_results(2, |algorithm, _, _| match algorithm {
        "default" => 1.2,
        "openmpi/a" | "openmpi/b" => 0.3,
        _ => 1.0,
    });
    build_comparison_command(&directory, upgraded).assert_failure_contains(&["44 measurements"]);
}

#[test]
fn report_raises_threshold_for_noisy_launches() {
    let format_noisy_results = |seed, factor_of_default: f64| {
        let (mut rng, mut launch_factors) = (ChaCha8Rng::seed_from_u64(seed), FxHashMap::default());
        format_results(seed, |algorithm, node_count, _| {
            let curve = launch_factors.entry((algorithm.to_owned(), node_count as u32));
            let launch_factor = *curve.or_insert_with(|| rng.random_range(0.9..1.1));
            let factor = if algorithm == "default" {
                factor_of_default
            } else {
                1.0
            };
            launch_factor * factor * rng.random_range(0.9..1.1)
        })
    };
    let directory = create_baseline(format_noisy_results(0, 1.0));
    for seed in 1..=5 {
        build_comparison_command(&directory, format_noisy_results(seed, 1.0)).assert_success();
        build_comparison_command(&directory, format_noisy_results(seed, 2.0))
            .assert_failure_contains(&["regressed"]);
    }
}

#[test]
fn report_flags_new_failures_and_rejects_incomparable_results() {
    let header = format!("{RESULTS_HEADER},status,library,source,handover_ns");
    let directory = create_baseline(format!(
        "{header}\nbcast,fastest,2,1,8,1,ok,Old,,50\nbcast,other,2,1,8,,crashed,,,\n"
    ));
    let after = |row: &str| build_comparison_command(&directory, format!("{header}\n{row}\n"));
    after("bcast,fastest,2,1,8,1,ok,New,,55").assert_success();
    let stdout = after("bcast,fastest,2,1,8,,crashed,,,").assert_failure_contains(&["regressed"]);
    assert!(stdout.stdout.contains("from 1 us to crashed"));
    after("bcast,fastest,2,1,8,9,ok,New,,230")
        .assert_failure_contains(&["core-to-core latencies differ"]);
    after("bcast,fastest,2,1,8,1,ok,,simulated,")
        .assert_failure_contains(&["no measurement can be compared"]);
    after("gather,fastest,2,1,8,1,ok,New,,")
        .assert_failure_contains(&["no measurement can be compared"]);
}
