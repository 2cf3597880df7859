//! Energy measurement against a mock sysfs whose counters advance in real time.

use std::time::{Duration, Instant};
use std::{fs, thread};

use colltune::model::results::{Row, Status};
use itertools::Itertools;

use super::{TestLaunch, assert_near};
use crate::support::{CommandAssert, TestDirectory};

const POWERCAP_DIRECTORY: &str = "sys/class/powercap";
/// At 100 W the counter wraps every 1.2 s: at least twice per launch, but not twice within a
/// scheduling stall.
const RANGE_UJ: i128 = 120_000_000;

fn create_energy_launch() -> TestLaunch {
    let mut test = TestLaunch::with_rank_count(2);
    test.launch.settings.energy = true;
    test.add_tasks(test.make_cell("allreduce", 4096), &["default"]);
    test.add_tasks(test.make_skewed_cell("one-late:5ms"), &["ring:wait=sleep"]);
    test.launch.settings.workloads.peak_rates = Some([1e12, 1e12]);
    test.add_tasks(test.make_cell("blas:dgemm:32", 0), &["nn"]);
    test
}

/// Runs the launch while each (directory, name, watts) zone's counter changes at that power.
fn run_with_zones(test: &TestLaunch, zones: &[(&str, &str, i128)], has_range: bool) -> Vec<Row> {
    let start = Instant::now();
    let update_counters = || {
        for (zone, _, watts) in zones {
            let energy = (start.elapsed().as_micros() as i128 * watts).rem_euclid(RANGE_UJ);
            let directory = test.directory.path().join(POWERCAP_DIRECTORY).join(zone);
            fs::write(directory.join("next"), format!("{energy}\n")).unwrap();
            fs::rename(directory.join("next"), directory.join("energy_uj")).unwrap();
        }
    };
    for (zone, name, _) in zones {
        test.directory
            .write(&format!("{POWERCAP_DIRECTORY}/{zone}/name"), name);
        if has_range {
            let path = format!("{POWERCAP_DIRECTORY}/{zone}/max_energy_range_uj");
            test.directory.write(&path, RANGE_UJ.to_string());
        }
    }
    update_counters();
    let variable = format!("COLLTUNE_SYSFS={}/sys", test.directory.path().display());
    thread::scope(|scope| {
        let worker = scope.spawn(|| test.run(&[variable]));
        while !worker.is_finished() {
            update_counters();
            thread::sleep(Duration::from_millis(2));
        }
        worker.join().unwrap()
    })
}

#[test]
fn worker_measures_power_across_rapl_wraparound() {
    let mut test = create_energy_launch();
    test.add_tasks(test.make_cell("bcast", 4096), &["default", "direct"]);
    let zones = [
        ("intel-rapl:0", "package-0", 100),
        ("intel-rapl:0:0", "core", 60),
        ("intel-rapl:1", "psys", 130),
        ("intel-rapl-mmio:0", "package-0", 100),
    ];
    let rows = run_with_zones(&test, &zones, true);
    // Preemption can distort one window, so only the median has a tight bound.
    for row in &rows {
        assert!(row.power_w.is_some(), "{}", row.note);
        assert_near(row.power_w, 100.0, 0.25);
        assert_near(row.idle_power_w, 100.0, 0.25);
        let expected_joules = row.power_w.unwrap() * row.run_time_us.unwrap() / 1e6;
        assert_near(row.energy_j, expected_joules, 0.01);
    }
    let powers = rows.iter().filter_map(|row| row.power_w);
    assert_near(
        powers.sorted_by(f64::total_cmp).nth(rows.len() / 2),
        100.0,
        0.05,
    );
    assert_eq!(test.read_provenance().hosts[0].energy_counters.len(), 1);
}

#[test]
fn worker_measures_latency_without_a_usable_energy_counter() {
    // The counter decreases at every update, so any window sees an apparent wraparound.
    let package = [("intel-rapl:0", "package-0", -1)];
    for (zones, reason) in [(&package[..], "range is unknown"), (&[], "intel_rapl_msr")] {
        let test = create_energy_launch();
        for row in run_with_zones(&test, zones, false) {
            assert!(row.status == Status::Ok && row.latency_us.is_some());
            assert_eq!([row.energy_j, row.power_w, row.idle_power_w], [None; 3]);
            assert!(row.note.contains(reason), "{}", row.note);
        }
        assert!(
            test.read_provenance()
                .energy_missing
                .unwrap()
                .contains(reason)
        );
    }
}

#[test]
fn worker_omits_cpu_energy_with_slow_meter_or_gpu_only_counter() {
    let slow_meter = [
        ("name", "power_meter"),
        ("power1_average", "100000000"),
        ("power1_average_interval", "300000"),
    ];
    let gpu = [("name", "i915"), ("energy1_input", "30")];
    for (files, reason) in [
        (&slow_meter[..], "interval of 300 s"),
        (&gpu, "GPUs' alone"),
    ] {
        let test = create_energy_launch();
        for (name, contents) in files {
            test.directory
                .write(&format!("sys/class/hwmon/hwmon0/{name}"), contents);
        }
        for row in run_with_zones(&test, &[], false) {
            assert!(row.status == Status::Ok && row.latency_us.is_some());
            assert_eq!([row.energy_j, row.power_w, row.idle_power_w], [None; 3]);
            assert!(row.note.contains(reason), "{}", row.note);
        }
    }
}

#[test]
fn fit_rejects_gpu_only_energy_as_objective() {
    let directory = TestDirectory::default();
    directory.write(
        "results.csv",
        "collective,algorithm,nodes,ranks_per_node,bytes,latency_us,energy_j,note\n\
         allreduce,default,2,1,8,9,2,energy is the GPUs' alone: cannot read package-0\n\
         allreduce,ring,2,1,8,9,1,energy is the GPUs' alone: cannot read package-0\n",
    );
    for objective in ["energy", "energy-delay"] {
        (directory.colltune(&format!(
            "fit results.csv --out table.json --objective {objective}"
        )))
        .assert_failure_contains(&["GPUs' alone"]);
    }
}
