//! Runs the commands on a campaign directory that release 0.1.0 wrote.

use crate::support::{CommandAssert, TestDirectory};

fn copy_fixtures() -> TestDirectory {
    let directory = TestDirectory::default();
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/.");
    directory
        .command("cp")
        .args(["-r", fixtures, "."])
        .assert_success();
    directory
}

#[test]
fn status_and_report_read_a_format_1_campaign() {
    let directory = copy_fixtures();
    let status = directory.colltune("status tuned").assert_success().stdout;
    for expected in [
        "34 measured rows",
        "ct001-b2f40d1c",
        "completed",
        "Complete",
    ] {
        assert!(status.contains(expected), "{status}");
    }
    let rows = colltune::model::results::read(&directory.path().join("tuned/results.csv"));
    assert_eq!(rows.unwrap().len(), 34);
    directory.colltune("report tuned").assert_success();
    assert!(directory.read("tuned/report.html").contains("1.37"));
}

#[test]
fn fit_select_and_export_read_format_1_results_and_tables() {
    let directory = copy_fixtures();
    (directory.colltune("fit tuned/results.csv --out refit.json")).assert_success();
    assert!(directory.read("refit.json").contains("\"forests\""));

    let query = "collective,nodes,ranks_per_node,bytes\nallgather,3,1,262144\n";
    directory.write("query.csv", query);
    let selected =
        (directory.colltune("select tuned/table.json --queries query.csv")).assert_success();
    assert!(selected.stdout.contains("forest:chunk=8KiB:trees=shallow"));

    let export = "export tuned/table.json --format openmpi-4.1 --assume-commutative --out";
    (directory.colltune(&format!("{export} tuned/export"))).assert_success();
    let rules = directory.read("tuned/export/rules.conf");
    assert!(rules.contains("allreduce"), "{rules}");
}
