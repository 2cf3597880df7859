//! Tests of the algorithms and thresholds that `fit` selects.

use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::Table;
use itertools::Itertools;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{
    RESULTS_HEADER, compute_model_latency, fit_results, format_sweep_csv, select_allreduce,
};
use crate::support::{CommandAssert, TestDirectory};

const ALGORITHMS: [&str; 3] = ["default", "short", "long"];

fn format_model_sweep(node_counts: &[u32]) -> String {
    format_sweep_csv(&ALGORITHMS, node_counts, |algorithm, node_count, bytes| {
        Some(compute_model_latency(algorithm, node_count, bytes))
    })
}

fn read_table(directory: &TestDirectory) -> Table {
    Table::read(&directory.path().join("table.json")).unwrap()
}

#[test]
fn fit_sets_threshold_at_latency_intersection() {
    // 4 (2 + b / 1000) = 64 + b / 1000 at b = 18,667, between the sizes 8 KiB and 32 KiB.
    let table = read_table(&fit_results(&format_model_sweep(&[16])));
    let rules = table
        .find_rules("allreduce", LayoutSize::uniform(16, 1))
        .unwrap();
    let first_choices: Vec<_> = rules.iter().map(|rule| rule.ranking[0].as_str()).collect();
    assert_eq!(first_choices, ["short", "long"]);
    assert!(rules[1].from_bytes.abs_diff(18_667) < 600, "{rules:?}");
    assert_eq!(rules[0].speedups, [1.5]);
}

#[test]
fn fit_predicts_crossover_for_unmeasured_node_counts() {
    let table = read_table(&fit_results(&format_model_sweep(&[4, 16, 256])));
    for node_count in [8, 64, 100, 512] {
        let regret = |bytes: u64| {
            let time =
                |algorithm| compute_model_latency(algorithm, node_count.into(), bytes as f64);
            time(table.select("allreduce", LayoutSize::uniform(node_count, 1), bytes))
                / time("short").min(time("long"))
        };
        let mean = (0..24).map(|power| regret(3 << power)).sum::<f64>() / 24.0;
        assert!(mean < 1.05, "{node_count} nodes: {mean}");
    }
}

#[test]
fn select_returns_default_beyond_extrapolation_limit() {
    let directory = fit_results(&format_model_sweep(&[4, 8]));
    assert_eq!(select_allreduce(&directory, 12, 8), "short");
    assert_eq!(select_allreduce(&directory, 1, 8), "default");
    let explain = "select table.json --collective allreduce --nodes 4096 --bytes 8 --explain";
    let stdout = directory.colltune(explain).assert_success().stdout;
    assert!(
        stdout.starts_with("default\n") && stdout.contains("beyond the extrapolation limit"),
        "{stdout}"
    );

    let one_node = fit_results(&format!(
        "{RESULTS_HEADER}\nallreduce,default,1,4,8,9\nallreduce,custom,1,4,8,1\n"
    ));
    let table = read_table(&one_node);
    assert_eq!(
        table.select("allreduce", LayoutSize::uniform(1, 4), 8),
        "custom"
    );
    assert_eq!(
        table.select("allreduce", LayoutSize::uniform(2, 2), 8),
        "default"
    );
    assert_eq!(
        table.select("allreduce", LayoutSize::uniform(1, 4), 1 << 20),
        "default"
    );
}

#[test]
fn fit_selects_default_for_ties_and_noise() {
    let tie =
        |algorithm: &str, _, bytes| Some(bytes * if algorithm == "default" { 1.0 } else { 0.99 });
    assert_eq!(
        select_allreduce(
            &fit_results(&format_sweep_csv(&ALGORITHMS, &[8], tie)),
            8,
            512
        ),
        "default"
    );

    for repeats in [1, 5] {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let noisy = |_: &str, _, bytes| Some((9.0 + bytes) * rng.random_range(0.95..1.05));
        let table = read_table(&fit_results(&format_sweep_csv(
            &ALGORITHMS.repeat(repeats),
            &[4, 8],
            noisy,
        )));
        let mut rules = table.collectives["allreduce"]
            .iter()
            .flat_map(|layout| &layout.rules);
        assert!(rules.all(|rule| rule.ranking == ["default"]), "{table:?}");
    }
}

#[test]
fn fit_ignores_speedup_within_confidence_interval() {
    let directory = fit_results(&format!(
        "{RESULTS_HEADER},latency_low_us,latency_high_us\n\
         allreduce,default,4,1,8,100,99,101\nallreduce,custom,4,1,8,88,87,89\n\
         allreduce,default,8,1,8,100,80,120\nallreduce,custom,8,1,8,88,70,110\n"
    ));
    assert_eq!(
        [4, 8].map(|node_count| select_allreduce(&directory, node_count, 8)),
        ["custom", "default"]
    );
}

#[test]
fn fit_lowers_significance_threshold_with_more_discoveries() {
    // Each cell is measured twice, and the second run is 1.75 times slower for every algorithm.
    let select_with_faster = |faster_algorithms: &[&str]| {
        let names = ["default", "a", "b", "c", "d", "e", "f", "g"];
        let rows = itertools::iproduct!(names, [8, 64, 512], [1.0, 1.75]);
        let rows = rows.map(|(name, bytes, run_factor)| {
            let time = run_factor
                * if faster_algorithms.contains(&name) {
                    5.0
                } else {
                    10.0
                };
            format!("allreduce,{name},8,1,{bytes},{time}\n")
        });
        let results = format!("{RESULTS_HEADER}\n{}", rows.collect::<String>());
        select_allreduce(&fit_results(&results), 8, 64)
    };
    assert_eq!(select_with_faster(&["a"]), "default");
    assert_ne!(
        select_with_faster(&["a", "b", "c", "d", "e", "f"]),
        "default"
    );
}

#[test]
fn fit_ignores_outliers() {
    let repeats = "allreduce,default,8,1,8,10\n".repeat(3)
        + "allreduce,good,8,1,8,5\nallreduce,good,8,1,8,900\nallreduce,good,8,1,8,5.1\n\
           allreduce,bad,8,1,8,20\nallreduce,bad,8,1,8,0.1\nallreduce,bad,8,1,8,21\n";
    assert_eq!(
        select_allreduce(&fit_results(&format!("{RESULTS_HEADER}\n{repeats}")), 8, 8),
        "good"
    );

    let with_outlier = format_sweep_csv(&ALGORITHMS, &[8], |algorithm, node_count, bytes| {
        Some(if (algorithm, bytes) == ("long", 128.0) {
            0.3
        } else {
            compute_model_latency(algorithm, node_count, bytes)
        })
    });
    assert_eq!(
        select_allreduce(&fit_results(&with_outlier), 8, 128),
        "short"
    );
}

#[test]
fn fit_infers_power_of_two_restriction() {
    let results = format_sweep_csv(
        &["default", "pow2", "any"],
        &[4, 6, 8, 12, 16, 48],
        |algorithm, node_count, _| match algorithm {
            "pow2" => (node_count as u32).is_power_of_two().then_some(10.0),
            "any" => Some(13.0),
            _ => Some(30.0),
        },
    );
    let directory = fit_results(&results);
    let choices = [8, 12, 24, 32].map(|node_count| select_allreduce(&directory, node_count, 64));
    assert_eq!(choices, ["pow2", "any", "any", "pow2"]);
}

#[test]
fn fit_interpolates_missing_rows_but_not_failed_rows() {
    let with_missing_row = format_sweep_csv(&ALGORITHMS, &[8], |algorithm, node_count, bytes| {
        ((algorithm, bytes) != ("short", 128.0))
            .then(|| compute_model_latency(algorithm, node_count, bytes))
    });
    assert_eq!(
        select_allreduce(&fit_results(&with_missing_row), 8, 128),
        "short"
    );
    let failed = fit_results(&format!("{with_missing_row}allreduce,short,8,1,128,\n"));
    let choices = [32, 100, 128, 512].map(|bytes| select_allreduce(&failed, 8, bytes));
    assert_eq!(choices, ["short", "default", "default", "short"]);
}

#[test]
fn fit_excludes_algorithm_with_incorrect_result() {
    let results = format_model_sweep(&[4, 8]).replacen('\n', ",status\n", 1)
        + "allreduce,short,4,1,4,1,wrong\n";
    let directory = fit_results(&results);
    assert!(!directory.read("table.json").contains("short"));
    assert_eq!(select_allreduce(&directory, 8, 1 << 20), "long");
}

#[test]
fn fit_ranks_best_algorithm_of_each_provider() {
    let names = ["default", "custom", "openmpi/short", "openmpi/long"];
    let results = format_sweep_csv(&names, &[16], |algorithm, node_count, bytes| {
        let time =
            compute_model_latency(algorithm.trim_start_matches("openmpi/"), node_count, bytes);
        Some(if algorithm == "custom" {
            time / 3.0
        } else {
            time
        })
    });
    let table = read_table(&fit_results(&results));
    let rules = table
        .find_rules("allreduce", LayoutSize::uniform(16, 1))
        .unwrap();
    let rankings: Vec<_> = rules
        .iter()
        .map(|rule| rule.ranking.iter().join(" "))
        .collect();
    assert_eq!(
        rankings,
        [
            "custom openmpi/short default",
            "custom openmpi/long default"
        ]
    );
}

#[test]
fn fit_reports_cross_validated_regret_and_missing_default() {
    let directory = TestDirectory::default();
    let fit = |results: String| {
        directory.write("results.csv", results);
        directory
            .colltune("fit results.csv --out table.json")
            .assert_success()
            .stdout
    };
    let summary = fit(format_model_sweep(&[4, 16, 64]));
    let line = summary
        .lines()
        .find(|line| line.starts_with("allreduce"))
        .unwrap();
    let values: Vec<f64> = line
        .split_whitespace()
        .filter_map(|token| token.parse().ok())
        .collect();
    assert!(
        matches!(values[..], [3.0, _, 1.5, 1.0, 1.0..1.1]),
        "{summary}"
    );
    assert!(summary.contains("held-out node counts"), "{summary}");

    let summary = fit(format_sweep_csv(
        &ALGORITHMS[1..],
        &[16],
        |name, node_count, bytes| Some(compute_model_latency(name, node_count, bytes)),
    ));
    assert!(summary.contains("`default` was not measured"), "{summary}");
    assert_eq!(
        [8, 1 << 20].map(|bytes| select_allreduce(&directory, 16, bytes)),
        ["short", "long"]
    );
}
