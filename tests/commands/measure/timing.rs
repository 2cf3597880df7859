//! Tests of the timing columns: latency, skew, run time and clock synchronization.
//!
//! Injected delays are much longer than scheduling noise, and the assertions use medians or lower
//! quartiles, so they hold on a loaded machine.

use colltune::collectives::arrivals::{ArrivalTrace, TracedCall};
use colltune::collectives::collective::Collective;
use colltune::collectives::table::{LayoutRules, Rule, Source, Table};
use colltune::model::results::Status;
use itertools::Itertools;

use super::{TestLaunch, assert_near};

#[test]
fn worker_measures_and_validates_every_collective() {
    let mut test = TestLaunch::with_rank_count(3);
    test.launch.settings.min_repetitions = 1;
    test.launch.settings.max_repetitions = 2;
    for collective in Collective::ALL {
        for (bytes, buffers) in [(0, "rewritten"), (8, "warm"), (40_004, "rewritten")] {
            let mut cell = test.make_cell(collective.name(), bytes);
            cell.buffers = buffers.into();
            test.add_tasks(cell, &["default", "direct"]);
        }
    }
    let reductions = [
        ("int8", "sum"),
        ("double", "prod"),
        ("uint16", "band"),
        ("int64", "lxor"),
    ];
    for (datatype, op) in reductions {
        let mut cell = test.make_cell("allreduce", 4096);
        (cell.datatype, cell.op) = (datatype.into(), op.into());
        test.add_tasks(cell, &["default", "ring"]);
    }
    for row in test.run(&[]) {
        assert_eq!(row.status, Status::Ok, "{row:?}");
        assert!(
            row.latency_us > Some(0.0) && row.run_time_us >= row.latency_us,
            "{row:?}"
        );
        assert!(row.library.contains("MPI") && row.job == "test");
    }
    let provenance = test.read_provenance();
    assert_eq!(provenance.hosts[0].ranks, [0, 1, 2]);
    assert_eq!(provenance.hosts[0].cpus.len(), 3);
    assert_eq!(provenance.clock_error_ns, 0.0);
}

#[test]
fn worker_reports_arrival_delay_as_skew_not_latency() {
    let mut test = TestLaunch::with_rank_count(2);
    let trace = test.directory.path().join("trace.json");
    let call = TracedCall::from_arrivals("allreduce", 64, &[200_000_000, 0]);
    ArrivalTrace::new(vec![call])
        .unwrap()
        .write(&trace)
        .unwrap();
    for arrival in [
        "one-late:200ms".into(),
        format!("trace:{}", trace.display()),
    ] {
        test.add_tasks(test.make_skewed_cell(&arrival), &["default", "prr"]);
    }
    for row in test.run(&[]) {
        assert_near(row.skew_us, 200e3, 0.25);
        assert!(row.latency_us < Some(100e3), "{row:?}");
        assert_near(row.run_time_us, 250e3, 0.4);
        // One of the two ranks waits for the duration of the skew.
        let excess_us = row.elapsed_us.unwrap() - row.skew_us.unwrap() / 2.0;
        assert!((-15e3..80e3).contains(&excess_us), "{row:?}");
        // Discarded samples can leave fewer than the six that a confidence interval needs.
        let interval = row.latency_low_us.zip(row.latency_high_us);
        assert_eq!(
            interval.is_some(),
            row.repetition_count >= Some(6),
            "{row:?}"
        );
        assert!(interval.is_none_or(|(low, high)| (low..=high).contains(&row.latency_us.unwrap())));
    }
}

#[test]
fn worker_scales_relative_delay_by_default_latency() {
    let mut test = TestLaunch::with_rank_count(2);
    test.launch.settings.min_repetitions = 5;
    test.add_tasks(test.make_skewed_cell("last-late:0.5x"), &["ring"]);
    // The fault makes `default` take 400 ms and does not affect `ring`.
    assert_near(
        test.run(&test.build_fault_environment("slow"))[0].skew_us,
        200e3,
        0.25,
    );
}

#[test]
fn worker_stops_slow_task_at_time_cap() {
    let mut test = TestLaunch::with_rank_count(2);
    test.launch.settings.time_cap_s = 0.5;
    test.launch.settings.min_repetitions = 100;
    test.add_tasks(test.make_cell("allreduce", 64), &["default"]);
    let row = &test.run(&test.build_fault_environment("slow"))[0];
    assert!(row.latency_us > Some(390e3), "{row:?}");
    assert_eq!((row.repetition_count, row.latency_low_us), (Some(1), None));
    assert!(row.note.contains("time cap"), "{}", row.note);
}

#[test]
fn worker_corrects_clock_offset_and_drift() {
    let mut test = TestLaunch::with_rank_count(2);
    test.launch.settings.min_repetitions = 20;
    test.launch.settings.max_repetitions = 20;
    test.add_tasks(test.make_skewed_cell("last-late:200ms"), &["default"]);
    test.run(&test.build_fault_environment("clock"));
    assert!(test.read_provenance().clock_error_ns > 0.0);

    let [first, second] = ["arrivals.0", "arrivals.1"].map(|log| {
        let times = test.directory.read(log);
        times
            .lines()
            .map(|time| time.parse::<i64>().unwrap())
            .collect_vec()
    });
    let errors = first
        .iter()
        .zip(second)
        .map(|(first, second)| (second - first - 200_000_000).abs());
    // Without drift correction, every error would be at least 2% of 200 ms, or 4 ms. Preemption
    // only affects some calls, so check the lower quartile.
    let errors = errors.sorted().collect_vec();
    assert!(errors[errors.len() / 4] < 2_000_000, "{errors:?}");
}

#[test]
fn worker_runs_algorithm_selected_by_table() {
    let mut test = TestLaunch::with_rank_count(2);
    test.launch.settings.time_cap_s = 0.5;
    let mut table = Table::new("", Source::Measured);
    let layout = LayoutRules {
        layout_size: test.launch.layout,
        is_measured: true,
        rules: vec![
            Rule::new(0, &["default"]),
            Rule::new(64, &["prr", "ring", "default"]),
        ],
    };
    table.collectives.insert("allreduce".into(), vec![layout]);
    let path = test.directory.path().join("table.json");
    table.write(&path).unwrap();
    test.launch.table_path = Some(path);
    test.add_tasks(test.make_cell("allreduce", 8), &["table"]);
    test.add_tasks(test.make_cell("allreduce", 64), &["table"]);
    test.add_tasks(test.make_skewed_cell("one-late:10ms"), &["table"]);
    let rows = test.run(&test.build_fault_environment("slow"));
    assert!(rows[2].status == Status::Ok && rows[2].note.contains("--reorder-floats"));
    assert!(
        rows[0].latency_us > Some(390e3) && rows[1].latency_us < Some(390e3),
        "{rows:?}"
    );
}
