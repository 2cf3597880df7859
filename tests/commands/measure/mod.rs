//! Tests of `colltune worker` on MPI ranks.

#![cfg(feature = "mpi")]

mod energy;
mod faults;
mod timing;

use std::fs;
use std::process::Command;

use colltune::collectives::layout::LayoutSize;
use colltune::harness::measure::{Launch, Provenance, WorkerProgress, WorkerStage};
use colltune::model::results::{self, Cell, Row, Task};

use crate::support::{COLLTUNE, CommandAssert, TestDirectory};

/// A single-node launch with short time limits.
struct TestLaunch {
    directory: TestDirectory,
    launch: Launch,
}

impl TestLaunch {
    fn with_rank_count(rank_count: u32) -> Self {
        let directory = TestDirectory::default();
        let results_path = directory.path().join("rows.csv");
        let mut launch = Launch::new(
            LayoutSize::uniform(1, rank_count),
            "test",
            results_path,
            Vec::new(),
        );
        launch.settings.max_time_s = 0.01;
        launch.settings.energy = false;
        Self { directory, launch }
    }

    fn make_cell(&self, collective: &str, bytes: u64) -> Cell {
        Cell::new(collective, self.launch.layout, bytes)
    }

    /// Returns a 64-byte allreduce cell with the given arrival pattern.
    fn make_skewed_cell(&self, arrival: &str) -> Cell {
        Cell {
            arrival: arrival.into(),
            ..self.make_cell("allreduce", 64)
        }
    }

    fn add_tasks(&mut self, cell: Cell, algorithms: &[&str]) {
        self.launch
            .tasks
            .extend(algorithms.iter().map(|&algorithm| Task {
                cell: cell.clone(),
                algorithm: algorithm.into(),
            }));
    }

    /// `environment` holds `NAME=value` pairs that are set for the ranks but not for the launcher.
    fn build_command(&self, rank_count: u32, environment: &[String]) -> Command {
        let path = self.directory.path().join("launch.json");
        self.launch.write(&path).unwrap();
        let mut command = self.directory.mpirun(rank_count as usize);
        command
            .arg("env")
            .args(environment)
            .args([COLLTUNE, "worker", "launch.json"]);
        command
    }

    /// Preloads tests/programs/faulty_library.c with `fault` enabled.
    fn build_fault_environment(&self, fault: &str) -> Vec<String> {
        let flags = ["-shared", "-fPIC", "-ldl"];
        let library = self.directory.compile("mpicc", "faulty_library.c", &flags);
        vec![
            format!("LD_PRELOAD={}", library.display()),
            format!("FAULT={fault}"),
        ]
    }

    /// Runs the launch to completion and returns the rows in task order.
    fn run(&self, environment: &[String]) -> Vec<Row> {
        self.build_command(self.launch.layout.rank_count, environment)
            .assert_success();
        assert_eq!(self.read_stage(), WorkerStage::Finished);
        let mut rows = self.read_rows();
        rows.sort_by_key(|row| self.launch.tasks.iter().position(|task| *task == row.task));
        assert!(rows.iter().map(|row| &row.task).eq(&self.launch.tasks));
        rows
    }

    fn read_rows(&self) -> Vec<Row> {
        results::read(&self.launch.results_path).unwrap()
    }

    fn read_stage(&self) -> WorkerStage {
        WorkerProgress::read(&self.launch.progress_path())
            .unwrap()
            .stage
    }

    fn read_provenance(&self) -> Provenance {
        serde_json::from_slice(&fs::read(self.launch.provenance_path()).unwrap()).unwrap()
    }
}

#[track_caller]
fn assert_near(actual: Option<f64>, expected: f64, relative_tolerance: f64) {
    let actual = actual.unwrap();
    assert!(
        (actual - expected).abs() <= relative_tolerance * expected,
        "{actual} differs from {expected} by more than a fraction of {relative_tolerance}"
    );
}
