//! Tests of `colltune algorithms` and `colltune verify`.

use crate::support::{CommandAssert, TestDirectory};

fn capture_stdout(arguments: &str) -> String {
    TestDirectory::default()
        .colltune(arguments)
        .assert_success()
        .stdout
}

#[test]
fn algorithms_lists_every_collective() {
    let csv = capture_stdout("algorithms --csv");
    assert!(csv.starts_with("collective,algorithm,"));
    for collective in colltune::collectives::collective::Collective::ALL {
        assert!(csv.contains(&format!("\n{collective},direct,")));
        assert!(csv.contains(&format!("\n{collective},hierarchical-direct,")));
    }
    let text = capture_stdout("algorithms --collective Barrier");
    assert!(text.contains("dissemination") && !text.contains("rabenseifner"));
}

#[test]
fn algorithms_markdown_matches_manual() {
    assert!(
        include_str!("../../docs/algorithms.md")
            .ends_with(&capture_stdout("algorithms --markdown")),
        "replace the tables that end docs/algorithms.md with `colltune algorithms --markdown`"
    );
}

#[test]
fn verify_passes_entire_catalog() {
    // The default rank counts take minutes in a debug build.
    let ranks = if cfg!(debug_assertions) {
        "--ranks 1-7"
    } else {
        ""
    };
    let report = capture_stdout(&format!("verify {ranks}"));
    let algorithm_count = capture_stdout("algorithms --csv").lines().count() - 1;
    assert!(
        report.contains(&format!("Algorithms verified: {algorithm_count}.")),
        "{report}"
    );
}

#[test]
fn verify_accepts_algorithm_and_rank_selection() {
    let report = capture_stdout("verify --algorithm torus2d:columns=32 --ranks 67,96");
    assert!(
        report.ends_with("Algorithms verified: 1. Cases: 2.\n"),
        "{report}"
    );
}

/// At these rank counts, a rank's steps no longer all fit in its window.
#[test]
fn verify_passes_pre_arrival_algorithms_on_more_ranks_than_window() {
    capture_stdout("verify --algorithm early-ring,bdr,bslb --ranks 140-151");
}

#[test]
fn verify_and_algorithms_report_invalid_arguments() {
    for (arguments, expected) in [
        (
            "verify --algorithm rabenseiner",
            "did you mean `rabenseifner`",
        ),
        (
            "verify --algorithm torus2d:rows=2",
            "unknown parameter `rows`",
        ),
        (
            "verify --collective bcast --algorithm torus2d",
            "unknown algorithm `torus2d`",
        ),
        ("verify --ranks 0-4", "from 1 to 2048"),
        ("verify --ranks 9-4", "`9-4` exceeds its end"),
        (
            "verify --algorithm forest --ranks 1",
            "nothing was verified",
        ),
        (
            "algorithms --collective alreduce",
            "did you mean `allreduce`",
        ),
    ] {
        TestDirectory::default()
            .colltune(arguments)
            .assert_failure_contains(&[expected]);
    }
}
