//! Tests resuming a campaign, and rejecting incompatible results.

use std::fs::File;

use colltune::collectives::table::Table;
use colltune::model::results;
use itertools::Itertools;

use super::{assert_complete, assert_prints, create_suite_directory, read_rows};
use crate::support::{CommandAssert, TestDirectory};

const RUN: &str = "run suite.toml --site switch --out out";
const SUITE: &str = "collectives = 'allreduce'\nalgorithms = ['default', 'swing']\nnodes = 4\n";

fn create_completed_campaign() -> TestDirectory {
    let directory = create_suite_directory(&format!("{SUITE}bytes = [8, 64]"));
    directory.colltune(RUN).assert_success();
    assert_complete(&directory, "out", 4);
    directory
}

#[test]
fn run_remeasures_only_a_truncated_row() {
    let directory = create_completed_campaign();
    let complete_text = directory
        .read("out/results.csv")
        .replacen("simulated", "imported", 1);
    directory.write(
        "out/results.csv",
        &complete_text[..complete_text.len() - 30],
    );
    assert_prints(directory.colltune("status out"), &["To resume"]);
    directory.colltune(RUN).assert_success();
    assert_eq!(directory.read("out/results.csv"), complete_text);
    assert_prints(directory.colltune("status out"), &["Complete"]);
}

#[test]
fn run_rejects_changed_suite_or_site() {
    let directory = create_completed_campaign();
    let before = directory.read("out/results.csv");
    directory.write(
        "suite.toml",
        format!("# Reworded\n{SUITE}bytes = ['64B', 8]\nprecision = '2%'"),
    );
    directory.colltune(RUN).assert_success();
    directory
        .colltune("run suite.toml --site torus --out out")
        .assert_failure_contains(&["another site"]);
    directory.write(
        "suite.toml",
        format!("{SUITE}bytes = [8, 64]\nseed = 1\nmax_time = '1s'"),
    );
    (directory.colltune(RUN).arg("--extend")).assert_failure_contains(&["`seed`, `max_time`"]);
    directory.write("suite.toml", format!("{SUITE}bytes = [8, 64, 512]"));
    directory
        .colltune(RUN)
        .assert_failure_contains(&["`bytes`", "--extend"]);
    assert_eq!(directory.read("out/results.csv"), before);

    directory.colltune(RUN).arg("--extend").assert_success();
    assert_complete(&directory, "out", 6);
}

#[test]
fn status_excludes_earlier_rows_from_completion_of_an_extension() {
    let directory = create_completed_campaign();
    directory.write("suite.toml", format!("{SUITE}bytes = 512"));
    directory.colltune(RUN).arg("--extend").assert_success();
    assert_prints(directory.colltune("status out"), &["Complete"]);
    let complete_text = directory.read("out/results.csv");
    directory.write(
        "out/results.csv",
        &complete_text[..complete_text.len() - 30],
    );
    assert_prints(directory.colltune("status out"), &["To resume"]);
}

#[test]
fn run_rejects_changed_trace() {
    let directory = create_suite_directory(&format!("{SUITE}bytes = 8\narrivals = 'trace:t.json'"));
    let trace = r#"{"version":1,"calls":[{"collective":"a","bytes":1,"delays_us":[0,5]}]}"#;
    directory.write("t.json", trace);
    directory.colltune(RUN).assert_success();
    directory.write("t.json", trace.replace('5', "6"));
    (directory.colltune(RUN).arg("--extend")).assert_failure_contains(&["t.json has changed"]);
}

/// These files reproduce format 1 and must not be updated. The release that wrote them had other
/// defaults, another `quick` suite and fewer algorithms.
#[test]
fn run_resumes_format_1_campaign_with_its_original_settings() {
    let settings = r#"{"seed":0,"precision":0.07,"min_repetitions":3,"max_repetitions":50,
        "max_time_s":0.1,"time_cap_s":5.0,"energy":true,"workloads":{"library":null,"threads":1,
        "stated_limits":null,"population":64,"generations":9,"functions":{}}}"#;
    let campaign = r#"{"version":1,"colltune":"0.1.0","started":"2027-01-01T00:00:00Z",
        "host":"login","directory":"/home","command":"colltune run quick","site_name":"site.toml",
        "site":{"kind":"simulated","network":{"shape":"switch","bandwidth":"1GB/s"}},
        "shipped_suite":"quick","suite_text":"collectives = 'allreduce'\nnodes = 4\nbytes = 8",
        "suite":{"collectives":["allreduce"],"nodes":[4],"bytes":[8]},"traces":{},
        "settings":SETTINGS,"defaults":SETTINGS,"planned":2,"rows_when_done":2}"#;
    let job = r#"{"version":1,"system":"slurm","nodes":4,"walltime":{"secs":180,"nanos":0},
        "allowance":null,"settings":SETTINGS,"patience":{"secs":60,"nanos":0},"table":null,
        "equipment":{"launcher":null,"blas":null,"topology":null,"link_bandwidth":null},
        "tasks":[{"algorithm":"default","cell":{"collective":"allreduce",
        "shape":{"nodes":4,"ranks_per_node":1,"ranks":4},"bytes":8,"arrival":"balanced",
        "datatype":"float","op":"sum","placement":"block","buffers":"rewritten"}}],"errand":null}"#;
    let launch = "collective,algorithm,nodes,ranks_per_node,bytes,latency_us,source,arrival,\
                  datatype,op,placement,buffers\n\
                  allreduce,default,4,1,8,77,simulated,balanced,float,sum,block,rewritten\n";
    let directory = TestDirectory::default();
    directory.write("out/campaign.json", campaign.replace("SETTINGS", settings));
    for (name, text) in [
        ("job.json", job.replace("SETTINGS", settings).as_str()),
        (
            "ticket.json",
            r#"{"id":"41","closed":"ran out of time","energy_j":null}"#,
        ),
        (
            "usage.json",
            r#"{"node_seconds":720.0,"ending":"interrupted"}"#,
        ),
        ("001.csv", launch),
    ] {
        directory.write(&format!("out/jobs/ct001-0a1b2c3d/{name}"), text);
    }
    let site = "kind = 'simulated'\n[network]\nshape = 'switch'\nbandwidth = '1GB/s'";
    directory.write("site.toml", site);

    let expected_fragments = [
        "1 simulated rows",
        "0.200  exceeded its walltime",
        "To resume",
    ];
    assert_prints(directory.colltune("status out"), &expected_fragments);
    for _ in 0..2 {
        (directory.colltune("run quick --site site.toml --out out")).assert_success();
    }
    let rows = read_rows(&directory, "out");
    assert!(rows.len() > 2 && rows.iter().map(|row| &row.task.cell).all_equal());
    assert_eq!(rows[0].latency_us, Some(77.0));
    assert_eq!(
        directory
            .read("out/campaign.json")
            .matches(r#""precision": 0.07"#)
            .count(),
        2
    );

    directory.write("out/campaign.json", r#"{"version":2}"#);
    (directory.colltune("status out")).assert_failure_contains(&["campaign.json", "version 2"]);
}

#[test]
fn run_rejects_locked_directory_or_foreign_results() {
    let directory = create_completed_campaign();
    let lock = File::open(directory.path().join("out/.lock")).unwrap();
    lock.lock().unwrap();
    directory
        .colltune(RUN)
        .assert_failure_contains(&["another colltune"]);
    assert_prints(directory.colltune("status out"), &["In progress"]);

    directory.write("user/results.csv", "user data");
    directory
        .colltune("run suite.toml --site switch --out user")
        .assert_failure_contains(&["results.csv", "would be overwritten"]);
    assert_eq!(directory.read("user/results.csv"), "user data");
    directory
        .colltune("status user")
        .assert_failure_contains(&["contains no campaign"]);
}

#[test]
fn tune_confirms_its_table_between_the_swept_sizes() {
    let directory = TestDirectory::default();
    let suite = "collectives = 'allreduce'\nalgorithms = ['torus2d', 'swing']\nnodes = 12\nbytes = ['4k', '32k', '256k']";
    directory.write("suite.toml", suite);
    let tune = directory.colltune("tune suite.toml --site switch --out out");
    let stdout = assert_prints(tune, &["simulated again"]);

    let swept = read_rows(&directory, "out");
    assert_eq!(
        swept.iter().map(|row| row.task.cell.bytes).unique().count(),
        3
    );
    let table = Table::read(&directory.path().join("out/table.json")).unwrap();
    let confirmed = results::read(&directory.path().join("out/confirmation.csv")).unwrap();
    let mut tuned_intermediate_count = 0;
    for (default, tuned) in confirmed.iter().tuples() {
        let cell = &tuned.task.cell;
        assert_eq!(
            [&default.task.algorithm, &tuned.task.algorithm],
            ["default", "table"]
        );
        if table.select("allreduce", cell.layout, cell.bytes) != "default" {
            assert!(tuned.latency_us.unwrap() * 0.97 <= default.latency_us.unwrap());
            tuned_intermediate_count +=
                usize::from(swept.iter().all(|row| row.task.cell.bytes != cell.bytes));
        }
    }
    assert!(tuned_intermediate_count > 0, "{stdout}");
}
