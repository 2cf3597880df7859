//! Tests of arrival-aware algorithms in real programs: prediction, hints, announcements and
//! recording.

#![cfg(feature = "mpi")]

use std::path::PathBuf;
use std::time::Duration;
use std::{env, thread};

use colltune::collectives::algorithms::{Algorithm, RequiredContext, get_catalog};
use colltune::collectives::arrivals::ArrivalTrace;
use colltune::collectives::collective::Collective::{self, Allgather, Allreduce};
use colltune::collectives::layout::LayoutSize;
use colltune::collectives::reduction::{Datatype, Op};
use colltune::collectives::table::{LayoutRules, Rule, Source, Table};
use colltune::runtime::engine::Operation;
use colltune::runtime::{Policy, Tuned};
use itertools::Itertools;
use mpi::traits::Communicator;

use crate::runtime::count_calls;
use crate::support::{COLLTUNE, CapturedOutput, CommandAssert, TestDirectory};

const RANK_COUNT: usize = 3;

/// A test directory and the compiled `skewed_arrivals.c`.
struct SkewedProgram(TestDirectory, PathBuf);

impl SkewedProgram {
    fn new() -> Self {
        let directory = TestDirectory::default();
        let program = directory.compile("mpicc", "skewed_arrivals.c", &["-O1", "-Wall", "-Werror"]);
        Self(directory, program)
    }

    /// Runs the program with a table that ranks `algorithm` first and `direct` second.
    fn run(
        &self,
        collective: Collective,
        algorithm: &str,
        options: &str,
        arguments: &str,
    ) -> CapturedOutput {
        let mut table = Table::new("", Source::Measured);
        let layout = LayoutRules {
            layout_size: LayoutSize::uniform(1, RANK_COUNT as u32),
            is_measured: true,
            rules: vec![Rule::new(0, &[algorithm, "direct"])],
        };
        table
            .collectives
            .insert(collective.to_string(), vec![layout]);
        self.0.write("table.json", table.to_json().unwrap());
        (self.0.mpirun(RANK_COUNT))
            .args([COLLTUNE, "exec", "--stats", "--table=table.json"])
            .args(options.split_whitespace())
            .arg(&self.1)
            .args(arguments.split_whitespace())
            .assert_success()
    }
}

#[test]
fn arrival_aware_algorithms_tolerate_wrong_and_missing_hints() {
    let program = SkewedProgram::new();
    for family in get_catalog()
        .iter()
        .filter(|family| family.required_context == RequiredContext::Arrivals)
    {
        let (collective, name) = (family.collective, &family.name);
        let output = program.run(
            collective,
            name,
            "",
            &format!("{collective} 40000 30 4 erratic"),
        );
        let count_for = |algorithm| count_calls(&output, collective.name(), algorithm);
        assert!(
            count_for(name) > 0,
            "{collective} {name}: {}",
            output.stderr
        );
        assert_eq!(count_for(name) + count_for("direct"), 30);
    }
}

#[test]
fn finalize_completes_with_an_announced_call_that_is_never_made() {
    let arguments = "allgather 40000 3 4 stopping";
    let output = SkewedProgram::new().run(Allgather, "early-ring", "", arguments);
    let count_for = |algorithm| count_calls(&output, "allgather", algorithm);
    assert_eq!(count_for("early-ring") + count_for("direct"), 3);
}

#[test]
fn predictor_uses_history_for_an_unmodified_program() {
    let program = SkewedProgram::new();
    // On a loaded machine, messages are so slow that only a longer delay counts as skew.
    let is_predicted = [40, 200, 1000].iter().any(|delay_ms| {
        let arguments = format!("allreduce 4096 12 {delay_ms} plain");
        let output = program.run(Allreduce, "prr", "", &arguments);
        assert!(count_calls(&output, "allreduce", "direct") >= 3);
        count_calls(&output, "allreduce", "prr") >= 5
    });
    assert!(is_predicted);
}

#[test]
fn predictor_selects_the_next_algorithm_for_balanced_arrivals() {
    let program = SkewedProgram::new();
    // Ranks that share a core can arrive in a periodic pattern.
    assert!((0..4).any(|_| {
        let output = program.run(Allgather, "bdr", "", "allgather 64 600 0 plain");
        count_calls(&output, "allgather", "direct") > 300
    }));
}

#[test]
fn exec_reorders_floats_only_with_reorder_floats() {
    let program = SkewedProgram::new();
    let run = |options| {
        program.run(
            Allreduce,
            "slt",
            options,
            "allreduce-float 4096 30 4 erratic",
        )
    };
    let ordered_output = run("");
    assert_eq!(count_calls(&ordered_output, "allreduce", "direct"), 30);
    assert_eq!(ordered_output.stderr.matches("--reorder-floats").count(), 1);
    assert!(count_calls(&run("--reorder-floats"), "allreduce", "slt") > 0);
}

#[test]
fn progress_hints_are_no_ops_without_the_runtime() {
    let SkewedProgram(directory, program) = SkewedProgram::new();
    let arguments = ["gather", "64", "3", "1", "prepared"];
    let output = directory
        .mpirun(2)
        .arg(program)
        .args(arguments)
        .assert_success();
    assert_eq!(output.stdout.split_whitespace().count(), 2);
}

#[test]
fn run_replays_a_recorded_arrival_trace() {
    let program = SkewedProgram::new();
    program.run(
        Allreduce,
        "default",
        "--record-arrivals=trace.json",
        "allreduce 64 9 100 plain",
    );
    let directory = &program.0;
    let trace = ArrivalTrace::read(&directory.path().join("trace.json")).unwrap();
    assert_eq!(trace.calls().len(), 9);
    let delays = trace
        .calls()
        .iter()
        .map(|call| call.delays_us[RANK_COUNT - 1]);
    let median = delays.sorted_by(f64::total_cmp).nth(4).unwrap();
    assert!((50e3..200e3).contains(&median), "{median}");

    let suite = r#"collectives = ["allreduce"]
        algorithms = ["ring"]
        nodes = [3]
        ranks_per_node = [1]
        bytes = ["64B"]
        arrivals = ["trace:trace.json"]"#;
    directory.write("suite.toml", suite);
    directory
        .colltune("run suite.toml --site switch --out out")
        .assert_success();
    let rows = colltune::model::results::read(&directory.path().join("out/results.csv")).unwrap();
    assert!(
        rows.iter().all(|row| row.skew_us.unwrap() > 10e3),
        "{rows:?}"
    );
}

/// The test launches its own executable under `mpirun`.
#[test]
fn tuned_predicts_arrivals_from_progress_hints() {
    if env::var_os("AS_RANK").is_none() {
        let directory = TestDirectory::default();
        let name = "arrivals::tuned_predicts_arrivals_from_progress_hints";
        let launch = directory
            .mpirun(RANK_COUNT)
            .env("AS_RANK", "1")
            .arg(env::current_exe().unwrap())
            .args(["--exact", name])
            .assert_success();
        assert_eq!(launch.stdout.matches("1 passed").count(), RANK_COUNT);
        return;
    }
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    let world = universe.world();
    let policy = Policy::default().force(Algorithm::parse(Allgather, "early-ring").unwrap());
    let mut tuned = Tuned::new(&world, &policy).unwrap();
    let announced = Operation {
        collective: Allgather,
        count: 5000,
        datatype: Datatype::Int32,
        op: Op::Sum,
        root: 0,
        in_place: false,
    };
    // Rank 1 predicts a delay that is significant however loaded the machine is.
    let fraction = if world.rank() == 1 { 1e-3 } else { 0.5 };
    let half_phase = Duration::from_millis(50);
    for step in 0..6 {
        tuned.begin();
        tuned.prepare(&announced).unwrap();
        thread::sleep(half_phase);
        tuned.progress(fraction).unwrap();
        thread::sleep(half_phase);
        let mut gathered = vec![0; RANK_COUNT * announced.count];
        tuned
            .allgather(&vec![step + world.rank(); announced.count], &mut gathered)
            .unwrap();
        assert!(
            gathered
                .into_iter()
                .dedup()
                .eq(step..step + RANK_COUNT as i32)
        );
    }
    assert!(tuned.predicted_call_count() >= 3);
    assert!(tuned.progress(1.5).is_err());
}
