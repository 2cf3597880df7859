//! Tests the confirmed speedup that `tune` reports.

use std::fs;

use colltune::model::results;
use colltune::tuning::validation::TuningOutcome;
use itertools::Itertools;
use statrs::statistics::Statistics;

use super::{assert_prints, create_suite_directory};
use crate::support::CommandAssert;

const TUNE: &str = "tune suite.toml --site switch --out out";

#[test]
fn tune_reports_no_speedup_for_a_table_of_defaults() {
    let directory = create_suite_directory(
        "collectives = 'allreduce'\nalgorithms = 'default'\nnodes = 4\nbytes = [8, 64]",
    );
    let expected = "selects the library default in all 4 cells";
    let stdout = assert_prints(directory.colltune(TUNE), &[expected]);
    let page = directory.read("out/report.html");
    assert!(page.contains(expected) && !page.contains("id=\"speedup\""));
    assert!(!stdout.contains("Speedup in"), "{stdout}");
    let outcome = TuningOutcome::find(&directory.path().join("out"))
        .unwrap()
        .unwrap();
    assert!(outcome.cell_speedups.is_empty() && outcome.speedup.is_none());
}

#[test]
fn tune_reports_noisy_speedup_from_an_independent_sample_with_an_interval() {
    let directory = create_suite_directory(
        "collectives = 'allreduce'\nalgorithms = ['torus2d', 'swing']\nnodes = 12\n\
         bytes = ['4k', '32k', '256k']\narrivals = 'random:20us'",
    );
    let stdout = directory.colltune(TUNE).assert_success().stdout;
    let campaign_directory = directory.path().join("out");
    let entries = fs::read_dir(campaign_directory.join("confirm")).unwrap();
    let samples = entries.map(|entry| entry.unwrap().path()).sorted();
    let samples = samples.map(|path| results::read(&path.join("results.csv")).unwrap());
    let (first, second) = samples.collect_tuple().unwrap();
    let repeated = first.iter().find(|row| row.task == second[0].task).unwrap();
    assert_ne!(repeated.skew_us, second[0].skew_us);

    let latencies = second.iter().map(|row| row.latency_us.unwrap());
    let ratios = latencies.tuples().map(|(default, tuned)| default / tuned);
    let outcome = TuningOutcome::find(&campaign_directory).unwrap().unwrap();
    let speedup = outcome.speedup.unwrap();
    assert_eq!(outcome.cell_speedups.len(), second.len() / 2);
    assert!((speedup.estimate - ratios.geometric_mean()).abs() < 1e-9);
    let (low, high) = speedup.interval.unwrap();
    assert!(low < speedup.estimate && speedup.estimate < high);
    for text in [stdout, directory.read("out/report.html")] {
        assert!(
            text.contains(&format!("interval {low:.2}x to {high:.2}x")),
            "{text}"
        );
    }
}

#[test]
fn report_reads_an_outcome_without_an_interval() {
    let directory = create_suite_directory(
        "collectives = 'bcast'\nalgorithms = 'default'\nnodes = 2\nbytes = 8",
    );
    directory.colltune(TUNE).assert_success();
    directory.write(
        "out/outcome.json",
        r#"{"version":1,"objective":"latency","how_to_use":"","gains":[[{"collective":"bcast",
        "shape":{"nodes":2,"ranks_per_node":1,"ranks":2},"bytes":8,"arrival":"balanced",
        "datatype":"","op":"","placement":"block","buffers":"rewritten"},1.5]]}"#,
    );
    directory.colltune("report out").assert_success();
    assert!(
        directory
            .read("out/report.html")
            .contains("\"speedup\">1.50x<")
    );
}
