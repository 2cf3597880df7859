//! Tests of the genetic algorithm workload on two PoCL devices.

use std::process::Command;

use colltune::model::results;
use itertools::Itertools;

use super::{ComputeRow, RUN_COMMAND, create_suite_directory};
use crate::support::{CommandAssert, TestDirectory};

const BASE_SUITE: &str =
    "ranks_per_node = 2\nenergy = false\ntime_cap = '5min'\ntimeout = '5min'\n";

fn build_run_command(directory: &TestDirectory) -> Command {
    let mut command = directory.colltune(RUN_COMMAND);
    command.env("OCL_ICD_VENDORS", "pocl.icd");
    command.env("POCL_DEVICES", "pthread pthread");
    command
}

fn create_custom_function_suite(source: &str) -> TestDirectory {
    let directory = create_suite_directory(&format!(
        "{BASE_SUITE}workloads = 'ga:Mine.cl:5'\n\
         [ga]\nrange = [-4, 4]\npopulation = 32\ngenerations = 60\nwork_items = [1, 3]"
    ));
    directory.write("Mine.cl", source);
    directory
}

#[test]
fn ga_solves_rastrigin_and_matches_host_at_every_granularity() {
    let directory = create_suite_directory(&format!(
        "{BASE_SUITE}workloads = ['ga:rastrigin:10', 'ga:rosenbrock:10']\n\
         [ga]\npopulation = 96\nwork_items = [1, 4]\nbatch = 40\ndevices = [1, 2, 3]"
    ));
    let stdout = build_run_command(&directory).assert_success().stdout;
    assert!(stdout.contains(":batch=40:devices=2"), "{stdout}");
    let rows = ComputeRow::read_all(&directory);
    let (unsupported, measured): (Vec<_>, Vec<_>) =
        rows.iter().partition(|row| row.get_text("devices") == "3");
    assert!((unsupported.iter()).all(|row| row.get_text("note").contains("the node has 2")));
    assert_eq!(measured.len(), 8);
    for row in &measured {
        assert!(row.get_number("error") < 1e-12, "{row:?}");
        assert!(row.get_number("evaluations_per_s") > 0.0, "{row:?}");
        let devices = row.get_text("ran_on").matches("%)").count();
        assert_eq!(devices.to_string(), row.get_text("devices"));
        assert!(row.get_text("routine") != "rastrigin" || row.get_number("best_fitness") < 1.0);
    }
    assert_eq!(
        measured
            .iter()
            .filter(|row| row.get_text("is_best") == "true")
            .count(),
        2
    );
}

#[test]
fn ga_reports_compile_error_line_and_minimizes_corrected_function() {
    let source = "double evaluate(genome x) {\n    double sum = 0;\n    \
                  FOR_EACH(i, GENES) sum += fabs(y[i] - 1);\n    return TOTAL(sum) - 7;\n}";
    let directory = create_custom_function_suite(source);
    build_run_command(&directory).assert_failure_contains(&["Mine.cl:3:", "'y'"]);

    directory.write("Mine.cl", source.replace("y[i]", "x[i]"));
    build_run_command(&directory).assert_success();
    let rows = ComputeRow::read_all(&directory);
    assert_eq!(rows.len(), 2);
    for row in rows {
        assert!(
            (-7.0..-6.5).contains(&row.get_number("best_fitness")),
            "{row:?}"
        );
    }

    directory.write("Mine.cl", source.replace("y[i]", "2 * x[i]"));
    build_run_command(&directory).assert_failure_contains(&["the suite has changed"]);
}

#[test]
fn ga_detects_missing_total_in_work_groups() {
    let directory = create_custom_function_suite(
        "double evaluate(genome x) { double s = 0; FOR_EACH(i, GENES) s += x[i]; return s; }",
    );
    build_run_command(&directory)
        .assert_failure_contains(&["group=3", "differs from the reference"]);
    let rows = ComputeRow::read_all(&directory);
    let statuses = rows.iter().map(|row| row.get_text("status")).collect_vec();
    assert_eq!(statuses, ["ok", "wrong"]);
}

#[test]
fn ga_supplies_arrival_pattern() {
    let directory = create_suite_directory(&format!(
        "{BASE_SUITE}collectives = 'bcast'\nalgorithms = 'default'\nbytes = 8\nmax_repetitions = 5\n\
         arrivals = 'GA:Rastrigin'\n[ga]\npopulation = 96"
    ));
    build_run_command(&directory).assert_success();
    let rows = results::read(&directory.path().join("out/results.csv")).unwrap();
    assert_eq!(rows[0].task.cell.arrival, "ga:rastrigin:10");
    assert!(rows[0].skew_us > Some(0.0));
    assert!(!directory.path().join("out/compute.csv").exists());
}
