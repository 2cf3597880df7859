//! Tests of `fit` and `select`.

mod choices;
mod conditions;
mod files;

use std::fmt::Write;

use crate::support::{CommandAssert, TestDirectory};

pub const RESULTS_HEADER: &str = "collective,algorithm,nodes,ranks_per_node,bytes,latency_us";

/// Formats all-reduce results with one rank per node, from 8 B to 8 MiB. `get_latency` takes the
/// algorithm, node count and size, and returns `None` to omit the row.
pub fn format_sweep_csv(
    algorithms: &[&str],
    node_counts: &[u32],
    mut get_latency: impl FnMut(&str, f64, f64) -> Option<f64>,
) -> String {
    let mut text = format!("{RESULTS_HEADER}\n");
    for &node_count in node_counts {
        for bytes in (3..=23).step_by(2).map(|power| 1u32 << power) {
            for algorithm in algorithms {
                if let Some(latency) = get_latency(algorithm, node_count.into(), bytes.into()) {
                    writeln!(
                        text,
                        "allreduce,{algorithm},{node_count},1,{bytes},{latency:.4}"
                    )
                    .unwrap();
                }
            }
        }
    }
    text
}

/// An alpha-beta model in which `short` is latency-optimal, `long` is bandwidth-optimal, and any
/// other algorithm is 1.5 times slower than the better of the two.
pub fn compute_model_latency(algorithm: &str, node_count: f64, bytes: f64) -> f64 {
    let short = node_count.log2() * (2.0 + bytes / 1000.0);
    let long = 4.0 * node_count + bytes / 1000.0;
    match algorithm {
        "short" => short,
        "long" => long,
        _ => 1.5 * short.min(long),
    }
}

/// Returns a test directory in which `results` has been fitted to `table.json`.
fn fit_results(results: &str) -> TestDirectory {
    let directory = TestDirectory::default();
    directory.write("results.csv", results);
    directory
        .colltune("fit results.csv --out table.json")
        .assert_success();
    directory
}

/// Returns the algorithm that `table.json` selects for an all-reduce.
pub fn select_allreduce(directory: &TestDirectory, node_count: u32, bytes: u64) -> String {
    let command =
        format!("select table.json --collective allreduce --nodes {node_count} --bytes {bytes}");
    directory
        .colltune(&command)
        .assert_success()
        .stdout
        .trim()
        .to_owned()
}
