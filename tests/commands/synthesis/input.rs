//! Tests the topology formats that `synthesize` reads, and its errors for invalid input.

use serde_json::{Value, json};

use super::reference_checker::{ReferenceChecker, parse_rational};
use super::{make_topology, synthesize_trees};
use crate::support::{CommandAssert, TestDirectory};

const RACKS: &str = "# two racks\r\nswitchname=rack_a  Nodes=n[01-03] LinkSpeed=10\r\n\
                     SwitchName = rack_b Nodes=n04,\\\r\nn[05-06] linkspeed=10 # new\r\n\r\n\
                     SwitchName=top Switches=rack_a,rack_b\r\n";

fn make_two_host_topology(links: Value) -> Value {
    json!({"compute": ["a", "b"], "switches": ["hub"], "links": links})
}

#[test]
fn synthesize_accepts_fractional_bandwidths_and_units() {
    let directory = TestDirectory::default();
    for rate in [
        json!(12.5),
        json!("12.5"),
        json!("12.5GB/s"),
        json!("100 Gbit/s"),
    ] {
        let links = json!([["a", "b", rate, "1us"], ["b", "a", 20]]);
        directory.write("net.json", make_two_host_topology(links).to_string());
        assert_eq!(
            synthesize_trees(&directory, "net.json")["algbw"],
            "25",
            "{rate}"
        );
    }
}

#[test]
fn synthesize_reads_topology_conf_for_all_or_selected_hosts() {
    let directory = TestDirectory::default();
    directory.write("topology.conf", RACKS);
    for (options, algbw) in [
        ("", "2"),
        ("--bandwidth 3", "6"),
        ("--nodes 3", "15"),
        ("--hosts n[01-02],n06 --bandwidth 4", "6"),
    ] {
        let file = synthesize_trees(&directory, &format!("topology.conf {options}"));
        assert_eq!(file["algbw"], algbw, "{options}");
    }
    let file = synthesize_trees(&directory, "topology.conf --collective bcast --root n05");
    assert_eq!(file["trees"][0]["root"], "n05");
    for line_end in ["\n", "\r"] {
        directory.write("other.conf", RACKS.replace("\r\n", line_end));
        assert_eq!(synthesize_trees(&directory, "other.conf")["algbw"], "2");
    }
}

#[test]
fn synthesize_accepts_simulated_sites() {
    let directory = TestDirectory::default();
    assert_eq!(
        synthesize_trees(&directory, "switch --nodes 5")["algbw"],
        "125/8"
    );
    for site in ["fat-tree", "torus", "dragonfly"] {
        let file = synthesize_trees(&directory, &format!("{site} --nodes 40"));
        assert_eq!(file["algbw"], file["bound"], "{site}");
    }
    (directory.colltune("synthesize nurion --nodes 4096 --bound-only")).assert_success();
    let output =
        (directory.colltune("synthesize switch --nodes 50001 --bound-only")).assert_success();
    assert!(output.stdout.contains("algbw 50001/4000 GB/s"));
    (directory.colltune("synthesize nurion --nodes 4096"))
        .assert_failure_contains(&["4096", "limit of 2048"]);
    (directory.colltune("synthesize nurion")).assert_failure_contains(&["--nodes"]);
}

#[test]
fn synthesize_reaches_optimum_or_names_unbalanced_switch() {
    let directory = TestDirectory::default();
    let mut topology = make_topology(&directory, "star 8 8 8 8");
    assert_eq!(topology["links"][1], json!(["switch", "n1", "8"]));
    topology["links"][1][2] = json!("3");
    directory.write("net.json", topology.to_string());
    let file = synthesize_trees(&directory, "net.json");
    assert_eq!(file["algbw"], "4");
    ReferenceChecker::new(&topology, "allgather")
        .assert_valid_trees(&file["trees"], parse_rational(&file["algbw"]));
    (directory.colltune("synthesize net.json --collective reduce_scatter"))
        .assert_failure_contains(&["`switch`", "32 GB/s in", "27 GB/s out"]);
}

#[test]
fn synthesize_reports_invalid_links_and_writes_no_output() {
    let directory = TestDirectory::default();
    let return_link = json!(["b", "a", 1]);
    for (link, fragments) in [
        (json!(["a", "hub", 1]), &["disconnected", "`a`", "`b`"][..]),
        (json!(["a", "hbu", 1]), &["link 2", "`hbu`", "`hub`"]),
        (
            json!(["a", "b", 0]),
            &["link 2", "\"a\", \"b\"", "positive"],
        ),
        (json!(["a", "b", -2.5]), &["link 2", "-2.5", "positive"]),
        (json!(["a", "b", "9 parsecs"]), &["link 2", "`parsecs`"]),
        (json!(["a", "b", 1, 5]), &["link 2", "needs a unit"]),
        (json!(["a", "b"]), &["link 2", "[from, to, bandwidth]"]),
        (json!(["a", "a", 1]), &["`a` to itself"]),
        (json!(["a", "b", 1e300]), &["`a` to `b`", "1e18"]),
    ] {
        directory.write(
            "net.json",
            make_two_host_topology(json!([return_link, link])).to_string(),
        );
        let output = (directory.colltune("synthesize net.json --out trees.json"))
            .assert_failure_contains(fragments);
        assert!(output.stderr.contains("net.json"), "{}", output.stderr);
        assert!(!directory.path().join("trees.json").exists());
    }
}

#[test]
fn synthesize_rejects_invalid_files_and_options() {
    let directory = TestDirectory::default();
    for (text, fragments) in [
        (
            r#"{"compute": ["a", "a"], "links": []}"#,
            &["`a`", "twice"][..],
        ),
        (r#"{"compute": ["a"], "links": []}"#, &["two compute nodes"]),
        (r#"{"compute": ["a", "b"]}"#, &["links", "line 1"]),
        ("", &["no compute nodes"]),
        ("\nSwitchName=s Node=n1", &["line 2", "`Nodes`"]),
        ("SwitchName=s Nodes=n[1-99999999]", &["line 1", "65536"]),
        ("SwitchName=s Nodes=a,b Switches=t", &["line 1", "`t`"]),
    ] {
        directory.write("net", text);
        directory
            .colltune("synthesize net")
            .assert_failure_contains(fragments);
    }
    make_topology(&directory, "ring 3");
    for (options, fragment) in [
        ("--collective alltoall", "no trees for alltoall"),
        ("--collective bcast --root n9", "`n9`"),
        ("--root n1", "no --root"),
        ("--nodes 4", "has 3"),
        ("--out net.json", "is an input"),
    ] {
        (directory.colltune(&format!("synthesize net.json {options}")))
            .assert_failure_contains(&[fragment]);
    }
}
