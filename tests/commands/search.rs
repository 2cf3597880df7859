//! Tests of budgeted search, the replay site and genetic search.

use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::{Source, Table};
use colltune::model::results::{self, Row};
use itertools::Itertools;

use crate::fit::{RESULTS_HEADER, compute_model_latency, format_sweep_csv};
use crate::support::{CommandAssert, TestDirectory};

const NODE_COUNTS: [u32; 5] = [4, 8, 16, 64, 256];

fn compute_latency(algorithm: &str, node_count: f64, bytes: f64) -> f64 {
    compute_model_latency(algorithm, node_count, bytes)
        * if algorithm == "awful" { 30.0 } else { 1.0 }
}

fn create_sweep_fixture() -> TestDirectory {
    let directory = TestDirectory::default();
    let names = ["default", "short", "long", "awful"];
    directory.write(
        "sweep.csv",
        format_sweep_csv(&names, &NODE_COUNTS, |name, node_count, bytes| {
            Some(compute_latency(name, node_count, bytes))
        }),
    );
    directory
}

fn read_rows(directory: &TestDirectory, file: &str) -> Vec<Row> {
    results::read(&directory.path().join(file)).unwrap()
}

fn estimate_seconds(row: &Row) -> f64 {
    0.05 + 10.0 * row.latency_us.unwrap() * 1e-6
}

fn sum_node_seconds(rows: &[Row]) -> f64 {
    rows.iter()
        .map(|row| f64::from(row.task.cell.layout.node_count) * estimate_seconds(row))
        .sum()
}

fn tune_with_replay(directory: &TestDirectory, options: &str, output_directory: &str) -> Vec<Row> {
    directory
        .colltune(&format!(
            "tune --site replay:sweep.csv {options} --out {output_directory}"
        ))
        .assert_success();
    read_rows(directory, &format!("{output_directory}/results.csv"))
}

/// Returns the table's mean regret over the cells of the sweep.
fn compute_mean_regret(directory: &TestDirectory, output_directory: &str) -> f64 {
    let table = Table::read(&directory.path().join(output_directory).join("table.json")).unwrap();
    let cells = NODE_COUNTS.iter().cartesian_product((3..=23).step_by(2));
    let regrets = cells.map(|(&node_count, power)| {
        let time = |algorithm| compute_latency(algorithm, node_count.into(), f64::from(1 << power));
        time(table.select("allreduce", LayoutSize::uniform(node_count, 1), 1 << power))
            / time("short").min(time("long"))
    });
    regrets.sum::<f64>() / (11 * NODE_COUNTS.len()) as f64
}

#[test]
fn tune_finds_best_algorithms_on_small_budget_and_extends_search() {
    let directory = create_sweep_fixture();
    let sweep_cost = sum_node_seconds(&read_rows(&directory, "sweep.csv"));
    let first = tune_with_replay(&directory, "--budget 2%", "run");
    assert!((0.015..=0.02).contains(&(sum_node_seconds(&first) / sweep_cost)));
    assert!(first.iter().all(|row| row.source == Source::Replayed));
    assert!(
        compute_mean_regret(&directory, "run") < 1.1,
        "the regret must be well below the default's 1.5"
    );

    let second = tune_with_replay(&directory, "--budget 10%", "run");
    assert!(sum_node_seconds(&second) <= 0.1 * sweep_cost && second.len() > first.len());
    assert!(first.iter().all(|row| second.contains(row)));
    assert!(second.iter().map(|row| &row.task).all_unique());
    let count = |name| {
        second
            .iter()
            .filter(|row| row.task.algorithm == name)
            .count()
    };
    assert!(
        2 * count("awful") < count("short"),
        "the search must rarely measure a clearly slower algorithm"
    );
}

#[test]
fn tune_reports_unmeasured_node_counts() {
    let directory = create_sweep_fixture();
    let tune = |budget: &str| {
        let command = format!("tune --site replay:sweep.csv --budget {budget} --out run");
        directory.colltune(&command).assert_success().stdout
    };
    assert!(tune("1%").contains("did not reach allreduce on more than"));
    assert!(!tune("100%").contains("did not reach"));
}

#[test]
fn tune_stays_within_node_hour_and_time_budgets() {
    let directory = create_sweep_fixture();
    let spent = sum_node_seconds(&tune_with_replay(&directory, "--budget 0.002nh", "hours"));
    assert!((6.0..=7.2).contains(&spent), "{spent}");
    let spent: f64 = tune_with_replay(&directory, "--budget 1s", "time")
        .iter()
        .map(estimate_seconds)
        .sum();
    assert!((0.8..=1.0).contains(&spent), "{spent}");
    assert_eq!(
        tune_with_replay(&directory, "--budget 100%", "all").len(),
        220
    );

    let tune = |budget| {
        directory.colltune(&format!(
            "tune --site replay:sweep.csv --out none --budget {budget}"
        ))
    };
    tune("1ms").assert_failure_contains(&["too small for one measurement"]);
    tune("5").assert_failure_contains(&["invalid budget"]);
}

#[test]
fn tune_stops_early_if_rows_lack_objective() {
    let directory = create_sweep_fixture();
    directory
        .colltune("tune --site replay:sweep.csv --budget 50% --objective energy --out run")
        .assert_failure_contains(&["`energy_j`"]);
    let [spent, sweep_cost] =
        ["run/results.csv", "sweep.csv"].map(|file| sum_node_seconds(&read_rows(&directory, file)));
    assert!(spent < 0.05 * sweep_cost, "{spent} of {sweep_cost}");
}

#[test]
fn tune_is_independent_of_unmeasured_replay_rows() {
    let directory = create_sweep_fixture();
    let measured_rows = tune_with_replay(&directory, "--budget 0.002nh", "first");
    let mut altered = read_rows(&directory, "sweep.csv");
    for row in altered.iter_mut().filter(|row| {
        measured_rows
            .iter()
            .all(|measured| measured.task != row.task)
    }) {
        row.latency_us = row.latency_us.map(|latency| latency + 1.0);
    }
    results::write(&directory.path().join("sweep.csv"), &altered).unwrap();
    assert_eq!(
        tune_with_replay(&directory, "--budget 0.002nh", "second"),
        measured_rows
    );
    assert_eq!(
        directory.read("first/table.json"),
        directory.read("second/table.json")
    );
}

#[test]
fn tune_uses_prior_until_measurements_override_it() {
    let directory = create_sweep_fixture();
    tune_with_replay(
        &directory,
        "--budget 1s --prior replay:sweep.csv",
        "accurate",
    );
    assert!(compute_mean_regret(&directory, "accurate") < 1.03);

    let swapped = directory
        .read("sweep.csv")
        .replace("short", "x")
        .replace("awful", "short")
        .replace(",x,", ",awful,");
    directory.write("misleading.csv", swapped);
    tune_with_replay(
        &directory,
        "--budget 100% --prior replay:misleading.csv",
        "misled",
    );
    assert!(compute_mean_regret(&directory, "misled") < 1.01);
}

#[test]
fn replay_site_returns_median_and_rejects_genetic_search() {
    let directory = TestDirectory::default();
    let repeats = [5, 1, 90].map(|latency| format!("scan,default,2,1,8,{latency}\n"));
    directory.write(
        "sweep.csv",
        format!("{RESULTS_HEADER}\n{}", repeats.concat()),
    );
    let rows = tune_with_replay(&directory, "", "run");
    assert_eq!(
        rows.iter().map(|row| row.latency_us).collect_vec(),
        [Some(5.0)]
    );
    directory
        .colltune("tune --site replay:sweep.csv --genetic --out genetic")
        .assert_failure_contains(&["--genetic"]);
}

#[test]
fn tune_refines_crossovers_between_suite_sizes() {
    let directory = TestDirectory::default();
    directory.write(
        "suite.toml",
        "collectives = ['allreduce']\nalgorithms = ['ring:segment=0', 'recursive-doubling', 'binomial']\n\
         nodes = [8, 16, 32]\nbytes = ['64B', '4KiB', '4MiB']\n",
    );
    directory
        .colltune("tune suite.toml --site switch --budget 70% --out run")
        .assert_success();
    let rows = read_rows(&directory, "run/results.csv");
    assert!(
        rows.iter()
            .any(|row| (4097..4 << 20).contains(&row.task.cell.bytes))
    );
}

#[test]
fn genetic_search_is_deterministic_and_improves_on_first_generation() {
    let directory = TestDirectory::default();
    let search = |seed: u32, output_directory: &str| {
        let suite = "collectives = ['bcast']\nnodes = [8]\nranks_per_node = [4]\nbytes = ['64KiB']";
        directory.write("suite.toml", format!("{suite}\nseed = {seed}\n"));
        directory
            .colltune(&format!(
                "tune suite.toml --site nurion --genetic --evaluations 60 --out {output_directory}"
            ))
            .assert_success();
        let mut rows = read_rows(&directory, &format!("{output_directory}/results.csv"));
        rows.retain(|row| !["default", "forest"].contains(&row.task.algorithm.family_name()));
        rows
    };
    let rows = search(1, "first");
    assert_eq!(rows.len(), 60);
    assert_eq!(search(1, "again"), rows);
    assert_ne!(search(2, "other"), rows);
    let best = |rows: &[Row]| {
        rows.iter()
            .filter_map(|row| row.latency_us)
            .fold(f64::MAX, f64::min)
    };
    assert!(best(&rows) < best(&rows[..12]));
}
