//! Tests `colltune synthesize` and the `forest` algorithm.

mod forest;
mod input;
mod optimum;
mod reference_checker;

use serde_json::Value;

use crate::support::{CommandAssert, TestDirectory};

/// Writes `net.json` with `tests/make-topology`, and returns it.
fn make_topology(directory: &TestDirectory, arguments: &str) -> Value {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/make-topology");
    let output = (directory.command(script).args(arguments.split(' '))).assert_success();
    directory.write("net.json", &output.stdout);
    serde_json::from_str(&output.stdout).unwrap()
}

/// Runs `synthesize ARGUMENTS`, and returns the trees file.
fn synthesize_trees(directory: &TestDirectory, arguments: &str) -> Value {
    (directory.colltune(&format!("synthesize {arguments} --out trees.json"))).assert_success();
    serde_json::from_str(&directory.read("trees.json")).unwrap()
}
