//! Tests campaigns on the real Slurm cluster of tests/testbed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use colltune::harness::site::Job;
use colltune::model::results;
use itertools::Itertools;

use super::{RUN, SHORT_SUITE, create_campaign_fixture, format_six_size_suite};
use crate::campaign::hang_injection::{
    assert_child_exit, count_rows_per_job, spawn_with_hang_after,
};
use crate::campaign::{assert_complete, assert_prints};
use crate::support::testbed::Testbed;
use crate::support::{CommandAssert, TestDirectory};

const SLURM: &str = "kind = 'slurm'";

/// Returns one `squeue` line per submitted job, including ended jobs.
fn list_jobs(testbed: &Testbed, directory: &TestDirectory, format: &str) -> Vec<String> {
    let squeue = format!("squeue -h -t all -S i -o '{format}'");
    testbed
        .shell(directory, &squeue)
        .assert_success()
        .stdout
        .lines()
        .map(String::from)
        .collect()
}

#[test]
#[ignore = "needs root"]
fn run_resumes_after_kill_and_cancel() {
    let testbed = Testbed::start(2);
    let directory = create_campaign_fixture(&format_six_size_suite(), SLURM);
    let build_command = |arguments| testbed.colltune(&directory, arguments);
    let submitter = testbed.shell(&directory, &format!("echo $$ >pid; exec $COLLTUNE {RUN}"));
    let submitter = spawn_with_hang_after(1, &directory, submitter);
    testbed
        .shell(&directory, "kill -KILL $(<pid)")
        .assert_success();
    assert_child_exit(submitter, false, "");
    assert_prints(build_command("status out"), &["is running", "In progress"]);
    assert_prints(build_command("cancel out"), &["Cancelled 1"]);

    let submitter = spawn_with_hang_after(3, &directory, build_command(RUN));
    build_command(RUN).assert_failure_contains(&["another colltune"]);
    testbed.shell(&directory, "scancel 2").assert_success();
    assert_child_exit(submitter, false, "job 2 was cancelled");

    build_command(RUN).assert_success();
    assert_complete(&directory, "out", 6);
    assert_eq!(count_rows_per_job(&directory, "out"), [1, 2, 3]);
    assert_eq!(list_jobs(&testbed, &directory, "%i"), ["1", "2", "3"]);
}

#[test]
#[ignore = "needs root"]
fn run_resubmits_after_node_failure_without_failure_rows() {
    let testbed = Testbed::start(3);
    let directory = create_campaign_fixture(&format_six_size_suite(), SLURM);
    let submitter = spawn_with_hang_after(2, &directory, testbed.colltune(&directory, RUN));
    let set_node_down = "scontrol update nodename=n2 state=down reason=test";
    testbed.shell(&directory, set_node_down).assert_success();
    assert_child_exit(submitter, true, "lost its nodes");
    assert_complete(&directory, "out", 6);
    assert_eq!(count_rows_per_job(&directory, "out"), [2, 4]);
}

#[test]
#[ignore = "needs root"]
fn run_retries_submit_limit_and_looks_up_timed_out_submission() {
    let testbed = Testbed::start(3);
    let directory = create_campaign_fixture(SHORT_SUITE, SLURM);
    let sbatch = r#"#!/bin/bash
        echo >>"$0.calls"
        case $(wc -l <"$0.calls") in
            1) echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" ;;
            2) echo "sbatch: error: Unable to contact slurm controller (connect failure)" ;;
            *) PATH=${PATH#*:} sbatch "$@" >/dev/null
               echo "sbatch: error: Socket timed out on send/recv operation" ;;
        esac >&2
        exit 1"#;
    fs::set_permissions(
        directory.write("bin/sbatch", sbatch),
        Permissions::from_mode(0o755),
    )
    .unwrap();
    testbed
        .shell(&directory, &format!("PATH=$PWD/bin:$PATH $COLLTUNE {RUN}"))
        .assert_success();
    assert_complete(&directory, "out", 4);
    assert_eq!(directory.read("bin/sbatch.calls").len(), 3);
    assert_eq!(list_jobs(&testbed, &directory, "%D"), ["3"]);
}

#[test]
#[ignore = "needs root"]
fn run_submits_jobs_of_512_and_1024_nodes() {
    let testbed = Testbed::start_with(1, "1gbit", 1024);
    let suite = "collectives = 'allreduce'\nnodes = [512, 1024]";
    let directory = create_campaign_fixture(suite, "kind = 'slurm'\nqueue = 'phantom'");
    let dry_run = testbed
        .colltune(&directory, RUN)
        .arg("--dry-run")
        .assert_success()
        .stdout;
    assert!(dry_run.contains("#SBATCH --nodes=1024") && dry_run.contains("node-hours"));
    assert!(list_jobs(&testbed, &directory, "%i").is_empty());

    for _ in 0..2 {
        testbed
            .colltune(&directory, RUN)
            .arg("--detach")
            .assert_success();
    }
    let jobs = list_jobs(&testbed, &directory, "%D nodes, %C CPUs, %T");
    assert_eq!(jobs.len(), dry_run.matches("#!/bin/bash").count());
    let distinct_jobs = jobs.iter().dedup().collect_vec();
    assert_eq!(
        distinct_jobs,
        [
            "1024 nodes, 65536 CPUs, PENDING",
            "512 nodes, 32768 CPUs, PENDING"
        ]
    );
    testbed.colltune(&directory, "cancel out").assert_success();
    assert!(
        list_jobs(&testbed, &directory, "%T")
            .iter()
            .all(|state| state == "CANCELLED")
    );

    directory.write("suite.toml", "nodes = 1025");
    testbed
        .colltune(&directory, RUN)
        .assert_failure_contains(&["line 1", "limit is 1024"]);
}

#[test]
#[ignore = "needs root"]
fn tune_budget_defaults_to_ten_node_hours() {
    let testbed = Testbed::start_with(1, "1gbit", 8);
    let suite = "collectives = 'allreduce'\nalgorithms = 'swing'\nlayouts = '8x1'\n\
                 arrivals = 'one-late:1s'\nmax_time = '10min'";
    let directory = create_campaign_fixture(suite, "kind = 'slurm'\nqueue = 'phantom'");
    // 25% of the budget is reserved for validation.
    for (out, budget, max_node_hours) in [("capped", "", 7.5), ("given", "--budget 20nh", 15.0)] {
        let tune = format!("tune suite.toml --site site.toml --detach --out {out} {budget}");
        testbed.colltune(&directory, &tune).assert_success();
        let jobs = Job::list_in_directory(&directory.path().join(out)).unwrap();
        let budgets = jobs
            .iter()
            .map(|job| job.read_spec().unwrap().budget_node_seconds.unwrap());
        let node_hours = budgets.sum::<f64>() / 3600.0;
        assert!(
            (0.6 * max_node_hours..1.001 * max_node_hours).contains(&node_hours),
            "{node_hours}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn run_fails_on_failed_or_unschedulable_job() {
    let testbed = Testbed::start(3);
    let directory = create_campaign_fixture(
        SHORT_SUITE,
        "kind = 'slurm'\nsetup = 'echo no such module; exit 7'",
    );
    testbed
        .colltune(&directory, RUN)
        .assert_failure_contains(&["job 1 failed", "no such module"]);
    directory.write("site.toml", "kind = 'slurm'\nmax_nodes = 9\npoll = '2s'");
    directory.write("suite.toml", "collectives = 'barrier'\nnodes = 9");
    testbed
        .colltune(&directory, RUN)
        .assert_failure_contains(&["job 2 can never start"]);
    assert_eq!(
        list_jobs(&testbed, &directory, "%T"),
        ["FAILED", "CANCELLED"]
    );
}

#[test]
#[ignore = "needs root"]
fn run_uses_existing_allocation_with_srun_or_mpirun() {
    let testbed = Testbed::start(3);
    let is_open_mpi = colltune::runtime::library::Library::get_linked()
        .unwrap()
        .to_string()
        .contains("Open MPI");
    let plugin = if is_open_mpi { "pmix" } else { "pmi2" };
    let directory = create_campaign_fixture(
        SHORT_SUITE,
        &format!("{SLURM}\nlauncher = 'srun --mpi={plugin}'"),
    );
    let runs = format!("$COLLTUNE {RUN} && $COLLTUNE run suite.toml --out local");
    testbed
        .shell(&directory, &format!("salloc -N 3 bash -c '{runs}'"))
        .assert_success();
    assert_complete(&directory, "out", 4);
    assert_complete(&directory, "local", 4);
    assert_eq!(list_jobs(&testbed, &directory, "%i").len(), 1);
}

#[test]
#[ignore = "needs root"]
fn tune_validates_in_second_job_and_records_bound_efficiency() {
    let testbed = Testbed::start_with(3, "100mbit", 0);
    let suite = "collectives = 'bcast'\nalgorithms = ['chain:segment=8k', 'forest:chunk=16k']\n\
                 layouts = '3x1'\nbytes = '256k'\nmax_repetitions = 7\nenergy = false";
    let directory = create_campaign_fixture(
        suite,
        "kind = 'slurm'\ntopology = 'topology.conf'\nlink_bandwidth = '100Mbit/s'",
    );
    directory.write("topology.conf", "SwitchName=s Nodes=n[1-3]\n");
    testbed
        .colltune(&directory, "tune suite.toml --site site.toml --out out")
        .assert_success();
    let sweep_rows = assert_complete(&directory, "out", 3);
    for row in &sweep_rows {
        let bound_us = row.bound_efficiency.unwrap() * row.latency_us.unwrap();
        assert!(
            (bound_us / (262_144.0 * 8.0 / 100.0) - 1.0).abs() < 0.01,
            "{row:?}"
        );
        // A link's token bucket allows a short burst above its rate.
        assert!(row.run_time_us > Some(0.8 * bound_us), "{row:?}");
    }
    let validation_rows = results::read(&directory.path().join("out/confirmation.csv")).unwrap();
    assert!(
        validation_rows
            .iter()
            .all(|row| row.job != sweep_rows[0].job)
    );
    assert_eq!(list_jobs(&testbed, &directory, "%i").len(), 2);
}

#[test]
#[ignore = "needs root"]
fn tune_skips_validation_job_for_default_only_table() {
    let testbed = Testbed::start(2);
    let suite = "collectives = 'bcast'\nalgorithms = 'default'\nlayouts = ['1x2', '2x1']\n\
                 bytes = 8\nmax_repetitions = 5\nenergy = false";
    let directory = create_campaign_fixture(suite, "kind = 'slurm'");
    let mut tune = testbed.colltune(&directory, "tune suite.toml --site site.toml --out out");
    assert!(
        tune.assert_success()
            .stdout
            .contains("selects the library default in all 2 cells")
    );
    let rows = assert_complete(&directory, "out", 2);
    assert_eq!(rows[0].system, rows[1].system);
    assert!(rows[0].system.contains("; partition="), "{rows:?}");
    let job_count = std::fs::read_dir(directory.path().join("out/jobs"))
        .unwrap()
        .count();
    assert_eq!(list_jobs(&testbed, &directory, "%i").len(), job_count);
}

#[test]
#[ignore = "needs root"]
fn run_supports_slurm_filename_patterns_in_directory_name() {
    let testbed = Testbed::start(1);
    let suite = "collectives = 'barrier'\nalgorithms = 'default'\nlayouts = '1x2'\n\
                 max_repetitions = 3\nenergy = false";
    let directory = create_campaign_fixture(suite, "kind = 'slurm'\nsetup = 'echo logged'");
    for out in ["10%sweep", "a\\b"] {
        let mut run = testbed.colltune(&directory, "run suite.toml --site site.toml --out");
        run.arg(out).assert_success();
        assert_complete(&directory, out, 1);
        let jobs = Job::list_in_directory(&directory.path().join(out)).unwrap();
        let log = fs::read_to_string(jobs[0].directory.join("job.log")).unwrap();
        assert!(log.contains("logged"), "{log}");
    }
}

#[test]
#[ignore = "needs root"]
fn site_file_overrides_sbatch_variables() {
    let testbed = Testbed::start_with(1, "1gbit", 1100);
    let site = "kind = 'slurm'\nqueue = 'phantom'\naccount = 'mine'\nnode_resources = 'intel&ib'";
    let directory = create_campaign_fixture(
        "collectives = 'barrier'\nalgorithms = 'default'\nnodes = 2",
        site,
    );
    let script =
        "scontrol update nodename=p[1-4] availablefeatures=intel,ib activefeatures=intel,ib
                  scontrol update partition=phantom maxnodes=1024";
    testbed.shell(&directory, script).assert_success();
    let variables = [
        ("SBATCH_ACCOUNT", "other"),
        ("SBATCH_PARTITION", "main"),
        ("SBATCH_CONSTRAINT", "other"),
        ("SBATCH_TIMELIMIT", "600"),
        ("SQUEUE_PARTITION", "main"),
        ("SINFO_PARTITION", "main"),
    ];
    (testbed
        .colltune(&directory, RUN)
        .arg("--detach")
        .envs(variables))
    .assert_success();
    let jobs = list_jobs(&testbed, &directory, "%a %P %f %l %m");
    assert_eq!(jobs.last().unwrap(), "mine phantom intel&ib 3:00 0");

    directory.write("suite.toml", "nodes = 1025");
    (testbed.colltune(&directory, RUN)).assert_failure_contains(&["limit is 1024", "MaxNodes"]);
}

#[test]
#[ignore = "needs root"]
fn run_reduces_memory_request_to_partition_limit() {
    let testbed = Testbed::start(3);
    let directory = create_campaign_fixture(SHORT_SUITE, SLURM);
    let script = "scontrol update partition=main maxmempernode=1000";
    testbed.shell(&directory, script).assert_success();
    testbed.colltune(&directory, RUN).assert_success();
    assert_complete(&directory, "out", 4);
    assert_eq!(list_jobs(&testbed, &directory, "%m"), ["0", "921M"]);
}
