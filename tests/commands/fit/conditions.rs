//! Tests of objectives, and of results with several values of a condition.

use super::{RESULTS_HEADER, fit_results, select_allreduce};
use crate::support::{CommandAssert, TestDirectory};

/// Formats one cell under two values of a condition. `first` and `second` are each best under one
/// value, and `robust` is within 10% of the best under both.
fn format_two_condition_results(column: &str, values: [&str; 2]) -> String {
    let latencies_by_algorithm = [
        ("default", [200, 2000]),
        ("first", [100, 4000]),
        ("second", [400, 1000]),
        ("robust", [110, 1100]),
    ];
    let rows = latencies_by_algorithm
        .iter()
        .flat_map(|(algorithm, latencies)| {
            [0, 1].map(|index| {
                format!(
                    "allreduce,{algorithm},8,1,64,{},{}\n",
                    latencies[index], values[index]
                )
            })
        });
    format!("{RESULTS_HEADER},{column}\n{}", rows.collect::<String>())
}

fn refit(directory: &TestDirectory, options: &str) -> String {
    directory
        .colltune(&format!("fit results.csv --out table.json {options}"))
        .assert_success();
    select_allreduce(directory, 8, 64)
}

#[test]
fn fit_minimizes_mean_regret_over_arrival_patterns() {
    let directory = fit_results(&format_two_condition_results(
        "arrival",
        ["balanced", "one-late:5ms"],
    ));
    assert_eq!(select_allreduce(&directory, 8, 64), "robust");
    assert_eq!(refit(&directory, "--where arrival=balanced"), "first");
    assert_eq!(refit(&directory, "--where Arrival=one-late:5ms"), "second");
    let unmatched_command = "fit results.csv --out table.json --where arrival=random:1ms";
    directory
        .colltune(unmatched_command)
        .assert_failure_contains(&["no row matches --where"]);
}

#[test]
fn fit_rejects_algorithm_slower_than_default_on_any_datatype() {
    let directory = fit_results(&format!(
        "{RESULTS_HEADER},datatype\nallreduce,default,8,1,64,100,float\nallreduce,custom,8,1,64,10,float\n\
         allreduce,default,8,1,64,100,int8\nallreduce,custom,8,1,64,130,int8\n"
    ));
    assert_eq!(select_allreduce(&directory, 8, 64), "default");
    assert_eq!(refit(&directory, "--where datatype=float"), "custom");
}

#[test]
fn fit_warns_and_skips_conditions_without_default() {
    let directory = TestDirectory::default();
    directory.write(
        "results.csv",
        format!(
            "{RESULTS_HEADER},datatype\nallreduce,default,8,1,64,100,\nallreduce,custom,8,1,64,10,float\n"
        ),
    );
    let summary = (directory.colltune("fit results.csv --out table.json"))
        .assert_success()
        .stdout;
    assert!(
        summary.contains("float, measured) were skipped"),
        "{summary}"
    );
    assert_eq!(select_allreduce(&directory, 8, 64), "default");
}

#[test]
fn fit_combines_systems_only_with_across() {
    for (column, values) in [
        ("library", ["Open MPI 4.1.4", "MPICH 4.0.2"]),
        ("placement", ["block", "cyclic"]),
        ("source", ["measured", "simulated"]),
        ("system", ["fugaku", "leonardo"]),
        ("memory", ["device", "managed"]),
    ] {
        let directory = TestDirectory::default();
        directory.write("results.csv", format_two_condition_results(column, values));
        let expected_fragments = [column, values[0], values[1], "--where", "--across"];
        directory
            .colltune("fit results.csv --out table.json")
            .assert_failure_contains(&expected_fragments);
        assert_eq!(
            refit(&directory, &format!("--where '{column}={}'", values[0])),
            "first"
        );
        assert!(directory.read("table.json").contains(values[0]));
        assert_eq!(refit(&directory, &format!("--across {column}")), "robust");
        assert_eq!(
            directory.read("table.json").contains("simulated"),
            column == "source"
        );
    }
}

#[test]
fn fit_never_mixes_host_and_device_rows() {
    for host in ["", "Host"] {
        let directory = TestDirectory::default();
        directory.write(
            "results.csv",
            format_two_condition_results("memory", [host, "device"]),
        );
        for options in ["", "--across memory"] {
            directory
                .colltune(&format!("fit results.csv --out table.json {options}"))
                .assert_failure_contains(&["`memory` (`host`, `device`)", "--where"]);
        }
        assert_eq!(refit(&directory, "--where memory=host"), "first");
        assert_eq!(refit(&directory, "--where memory=device"), "second");
        assert!(
            directory
                .read("table.json")
                .contains(r#""memory":["device"]"#)
        );
    }
}

#[test]
fn fit_minimizes_requested_objective() {
    let directory = fit_results(&format!(
        "{RESULTS_HEADER},elapsed_us,energy_j\nallreduce,default,8,1,64,100,100,100\n\
         allreduce,fast,8,1,64,20,90,90\nallreduce,early,8,1,64,90,20,90\n\
         allreduce,efficient,8,1,64,90,90,20\nallreduce,both,8,1,64,30,90,30\n"
    ));
    let choices = ["latency", "elapsed", "energy", "energy-delay"]
        .map(|objective| refit(&directory, &format!("--objective {objective}")));
    assert_eq!(choices, ["fast", "early", "efficient", "both"]);

    directory.write(
        "results.csv",
        format_two_condition_results("note", ["no counter", ""]),
    );
    let energy_command = "fit results.csv --out table.json --objective energy";
    directory
        .colltune(energy_command)
        .assert_failure_contains(&["results.csv", "`energy_j` (no counter)"]);
}
