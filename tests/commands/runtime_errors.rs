//! Tests of erroneous calls and allocation failures under `colltune exec`.

#![cfg(feature = "mpi")]

use std::path::PathBuf;
use std::process::Command;

use colltune::collectives::collective::Collective;
use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::{LayoutRules, Rule, Source, Table};
use colltune::runtime::library::Library;

use crate::runtime::count_calls;
use crate::support::{COLLTUNE, CommandAssert, TestDirectory};

/// The compiled `erroneous.c`, and a table whose selection changes at 1 KiB and at 4 KiB.
struct Fixture {
    directory: TestDirectory,
    program: PathBuf,
}

impl Fixture {
    fn new(layout_size: LayoutSize) -> Self {
        let directory = TestDirectory::default();
        let mut table = Table::new(Library::get_linked().unwrap().to_string(), Source::Measured);
        for collective in Collective::ALL {
            let large_algorithm = match collective {
                Collective::Allreduce => "recursive-doubling",
                Collective::Allgather => "ring",
                Collective::Alltoall => "pairwise",
                Collective::Bcast
                | Collective::Scatter
                | Collective::Gather
                | Collective::Reduce => "binomial",
                _ => "direct",
            };
            let rules = vec![
                Rule::new(0, &["direct"]),
                Rule::new(1024, &[]),
                Rule::new(4096, &[large_algorithm]),
            ];
            let layout = LayoutRules {
                layout_size,
                is_measured: true,
                rules,
            };
            table
                .collectives
                .insert(collective.to_string(), vec![layout]);
        }
        table.write(&directory.path().join("table.json")).unwrap();
        let program = directory.compile("mpicc", "erroneous.c", &["-O1", "-rdynamic", "-ldl"]);
        Self { directory, program }
    }

    fn add_program(&self, mut launcher: Command, options: &[&str], scenario: &str) -> Command {
        launcher
            .args([COLLTUNE, "exec", "--table=table.json"])
            .args(options);
        launcher
            .arg("--")
            .arg(&self.program)
            .args(scenario.split(' '));
        launcher
    }

    fn launch_on_one_node(&self, rank_count: usize, scenario: &str) -> Command {
        self.add_program(self.directory.mpirun(rank_count), &[], scenario)
    }

    fn launch_on_two_nodes(&self, rank_count: usize, scenario: &str) -> Command {
        let launcher =
            (self.directory).mpirun_in_namespaces(rank_count, "hostname host$((rank % 2))");
        self.add_program(launcher, &[], scenario)
    }
}

#[track_caller]
fn assert_passes_silently(mut command: Command) {
    let output = command.assert_success();
    assert!(output.stdout.contains("passed"), "{}", output.stdout);
    assert!(!output.stderr.contains("colltune:"), "{}", output.stderr);
}

#[test]
fn mismatched_counts_return_errors_and_later_calls_are_correct() {
    for rank_count in [2, 4] {
        let fixture = Fixture::new(LayoutSize::uniform(1, rank_count));
        assert_passes_silently(fixture.launch_on_one_node(rank_count as usize, "counts"));
    }
}

#[test]
fn mismatched_roots_collectives_and_operators_reach_the_error_handler() {
    let fixture = Fixture::new(LayoutSize::uniform(1, 3));
    let output = fixture.launch_on_one_node(3, "arguments").assert_success();
    assert!(output.stdout.contains("passed"));
    assert!(
        output
            .stderr
            .contains("MPI_Allreduce of 4 bytes failed on rank 0")
    );
}

#[test]
fn default_error_handler_aborts_after_naming_the_call() {
    let message = "MPI_Bcast of 16 bytes with root 0 failed on rank 1";
    (Fixture::new(LayoutSize::uniform(1, 2)).launch_on_one_node(2, "once 0 64 4"))
        .assert_failure_contains(&[message]);
}

#[test]
fn unmatched_library_call_aborts_the_job() {
    let fixture = Fixture::new(LayoutSize::uniform(1, 2));
    for scenario in ["once 200 4 300", "once 200 300 4"] {
        (fixture.launch_on_one_node(2, scenario))
            .assert_failure_contains(&["MPI_Bcast of", "made in the MPI library"]);
    }
}

#[test]
#[ignore = "needs root"]
fn mismatch_between_nodes_aborts_after_naming_the_call() {
    let fixture = Fixture::new(LayoutSize::uniform(2, 1));
    for counts in [
        "64 4",
        "4 64",
        "4 300",
        "300 4",
        "0 4",
        "4 0",
        "300000 2000",
    ] {
        (fixture.launch_on_two_nodes(2, &format!("once 0 {counts}")))
            .assert_failure_contains(&["MPI_Bcast of", "the ranks disagree"]);
    }
}

#[test]
#[ignore = "needs root"]
fn late_ranks_get_no_error() {
    assert_passes_silently(Fixture::new(LayoutSize::uniform(1, 3)).launch_on_one_node(3, "late"));
    assert_passes_silently(Fixture::new(LayoutSize::uniform(2, 2)).launch_on_two_nodes(4, "late"));
}

#[test]
fn invalid_arguments_get_the_error_classes_of_the_library() {
    let fixture = Fixture::new(LayoutSize::uniform(1, 2));
    let expected = (fixture
        .directory
        .mpirun(2)
        .arg(&fixture.program)
        .arg("invalid"))
    .assert_success();
    let actual = fixture.launch_on_one_node(2, "invalid").assert_success();
    assert_eq!(actual.stdout, expected.stdout);
}

#[test]
fn large_call_without_a_workspace_falls_back_to_the_library() {
    let fixture = Fixture::new(LayoutSize::uniform(1, 2));
    let launcher = fixture.directory.mpirun(2);
    let output = fixture
        .add_program(launcher, &["--stats"], "memory")
        .assert_success();
    // The large call, and the two legal ones of 1,200 bytes.
    assert_eq!(count_calls(&output, "allreduce", "default"), 3);
}
