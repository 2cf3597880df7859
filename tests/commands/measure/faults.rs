//! Worker behavior on incorrect results, crashes and invalid launches.

use colltune::harness::measure::WorkerStage;
use colltune::model::results::{Cell, Status};

use super::TestLaunch;
use crate::support::CommandAssert;

/// Task 2 is the library allreduce that receives the injected fault, between two engine algorithms.
fn create_fault_launch() -> TestLaunch {
    let mut test = TestLaunch::with_rank_count(2);
    test.add_tasks(test.make_cell("bcast", 64), &["default"]);
    test.add_tasks(
        test.make_cell("allreduce", 64),
        &["ring", "default", "recursive-doubling"],
    );
    test
}

#[test]
fn worker_marks_incorrect_algorithm_and_continues() {
    let mut test = create_fault_launch();
    test.add_tasks(test.make_cell("barrier", 0), &["default", "dissemination"]);
    let rows = test.run(&test.build_fault_environment("wrong"));
    for (index, row) in rows.iter().enumerate() {
        let is_correct = ![2, 4].contains(&index);
        let status = if is_correct {
            Status::Ok
        } else {
            Status::Wrong
        };
        assert_eq!(
            (row.status, row.latency_us.is_some()),
            (status, is_correct),
            "{row:?}"
        );
    }
}

#[test]
fn worker_crash_is_attributed_to_its_task_and_keeps_earlier_rows() {
    let test = create_fault_launch();
    test.build_command(2, &test.build_fault_environment("crash"))
        .assert_failure_contains(&[]);
    assert_eq!(test.read_stage(), WorkerStage::Measuring(2));
    assert_eq!(test.read_rows()[0].task, test.launch.tasks[0]);
}

#[test]
fn worker_rejects_unexpected_rank_count() {
    let test = create_fault_launch();
    for (rank_count, cause) in [(1, "MPI_COMM_WORLD has size 1"), (3, "gave 1x3")] {
        test.build_command(rank_count, &[])
            .assert_failure_contains(&[cause]);
        assert!(
            matches!(test.read_stage(), WorkerStage::Rejected(reason) if reason.contains(cause))
        );
        assert!(!test.launch.results_path.exists());
    }
}

#[test]
fn worker_rejects_launch_with_incompatible_results_file() {
    let test = create_fault_launch();
    test.directory.write("rows.csv", "someone,else's\n");
    test.build_command(2, &[])
        .assert_failure_contains(&["rows.csv"]);
    assert!(matches!(test.read_stage(), WorkerStage::Rejected(_)));
    assert_eq!(test.directory.read("rows.csv"), "someone,else's\n");
}

#[test]
fn worker_records_reason_for_unsupported_task() {
    let mut test = TestLaunch::with_rank_count(2);
    let cell = test.make_cell("allreduce", 64);
    let cases = [
        (cell.clone(), "rnig", "did you mean `ring`"),
        (cell.clone(), "table", "no table"),
        (cell.clone(), "forest", "does not apply"),
        (
            Cell {
                bytes: 6,
                ..cell.clone()
            },
            "ring",
            "not a multiple of",
        ),
        (
            Cell {
                bytes: 1 << 40,
                ..cell.clone()
            },
            "default",
            "2^31",
        ),
        (
            Cell {
                op: "bxor".into(),
                ..cell.clone()
            },
            "default",
            "does not define",
        ),
        (
            Cell {
                arrival: "trace:gone.json".into(),
                ..cell
            },
            "ring",
            "gone.json",
        ),
    ];
    for (cell, algorithm, _) in &cases {
        test.add_tasks(cell.clone(), &[algorithm]);
    }
    for (row, (.., cause)) in test.run(&[]).iter().zip(cases) {
        assert!(
            row.status == Status::Unsupported && row.note.contains(cause),
            "{row:?}"
        );
    }
}
