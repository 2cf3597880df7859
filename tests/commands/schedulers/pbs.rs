//! Tests campaigns on PBS and Torque, through tests/mock-pbs.

use std::fs;
use std::process::Command;

use super::{RUN, SHORT_SUITE, create_campaign_fixture, format_six_size_suite, link_commands};
use crate::campaign::hang_injection::{
    assert_child_exit, count_rows_per_job, install_hang_injection, spawn_with_hang_after,
    wait_until,
};
use crate::campaign::{assert_complete, assert_prints};
use crate::support::testbed::Testbed;
use crate::support::{CommandAssert, TestDirectory};

const PBS: &str = "kind = 'pbs'";

/// A three-host testbed with the commands of tests/mock-pbs on `PATH`.
struct MockPbs {
    testbed: Testbed,
    directory: TestDirectory,
}

impl MockPbs {
    /// `mock_behaviors` are the control files that tests/mock-pbs documents.
    fn start(suite: &str, site: &str, mock_behaviors: &[&str]) -> Self {
        let (testbed, directory) = (Testbed::start(3), create_campaign_fixture(suite, site));
        let commands = ["qsub", "qstat", "qdel", "qselect", "pbsnodes", "pbs_tmrsh"];
        link_commands(&directory, "pbs", &commands);
        for behavior in mock_behaviors {
            directory.write(&format!("pbs/{behavior}"), "");
        }
        Self { testbed, directory }
    }

    fn build_shell_command(&self, script: &str) -> Command {
        self.testbed.shell(
            &self.directory,
            &format!("PATH=$PWD/pbs/bin:$PATH; {script}"),
        )
    }

    fn build_command(&self, arguments: &str) -> Command {
        self.build_shell_command(&format!("exec $COLLTUNE {arguments}"))
    }

    fn write_queue(&self, name: &str, attributes: &[&str]) {
        (self.directory).write(&format!("pbs/queues/{name}"), attributes.join("\n") + "\n");
    }

    /// Submits one barrier for each of `layouts`, as the campaign `out`.
    fn build_submission(&self, layouts: &str, out: &str) -> Command {
        let suite = format!("collectives = 'barrier'\nalgorithms = 'default'\nlayouts = {layouts}");
        self.directory.write("suite.toml", suite);
        self.build_command(&format!(
            "run suite.toml --site site.toml --detach --out {out}"
        ))
    }

    #[track_caller]
    fn assert_requests(&self, job_number: u32, expected: &[&str]) {
        let script = self
            .directory
            .read(&format!("pbs/jobs/{job_number}.head/script"));
        assert!(
            expected.iter().all(|text| script.contains(text)),
            "{script}"
        );
    }

    fn count_jobs(&self) -> usize {
        fs::read_dir(self.directory.path().join("pbs/jobs"))
            .unwrap()
            .count()
    }
}

#[test]
#[ignore = "needs root"]
fn run_retries_after_submit_limit_and_server_timeouts() {
    let pbs = MockPbs::start(
        SHORT_SUITE,
        PBS,
        &["submit_limit", "submit_timeout", "unreachable"],
    );
    let out = "it's a $directory; `here`";
    let quoted = shlex::try_quote(out).unwrap();
    pbs.build_command(&format!("run suite.toml --site site.toml --out {quoted}"))
        .assert_success();
    assert_complete(&pbs.directory, out, 4);
    assert_eq!(pbs.count_jobs(), 1);
    let script = pbs.directory.read("pbs/jobs/1.head/script");
    for line in [
        "select=3:ncpus=2:mpiprocs=2:mem=921mb",
        "place=scatter:excl",
        "walltime=00:02:00",
    ] {
        assert!(script.contains(line), "{script}");
    }
}

#[test]
#[ignore = "needs root"]
fn run_resubmits_after_walltime_kill() {
    for (site, mock_behaviors) in [
        (PBS, &["walltime", "history"][..]),
        (PBS, &["walltime"]),
        // Without a message from PBS, the duration of `setup` must count toward the walltime.
        ("kind = 'pbs'\nsetup = 'SECONDS=118'", &[]),
        ("kind = 'torque'", &["walltime", "history", "torque"]),
    ] {
        let pbs = MockPbs::start(&format_six_size_suite(), site, mock_behaviors);
        let submitter = spawn_with_hang_after(2, &pbs.directory, pbs.build_command(RUN));
        pbs.build_shell_command("qdel 1.head").assert_success();
        assert_child_exit(submitter, true, "exceeded its walltime");
        assert_complete(&pbs.directory, "out", 6);
        assert_eq!(count_rows_per_job(&pbs.directory, "out"), [2, 4]);
    }
}

#[test]
#[ignore = "needs root"]
fn tune_stops_job_when_node_hours_are_exhausted() {
    let pbs = MockPbs::start(
        &format_six_size_suite(),
        "kind = 'pbs'\nnode_hours = 0.002",
        &[],
    );
    let mut tune = pbs.build_command("tune suite.toml --site site.toml --out out");
    install_hang_injection(0, &pbs.directory, &mut tune);
    tune.assert_failure_contains(&["the budget is too small"]);
    assert_eq!(pbs.count_jobs(), 1);
}

#[test]
#[ignore = "needs root"]
fn run_waits_for_delayed_result_files() {
    let pbs = MockPbs::start(SHORT_SUITE, PBS, &["early_end"]);
    pbs.directory.write("site.toml", PBS);
    pbs.build_command(RUN).assert_success();
    assert_complete(&pbs.directory, "out", 4);
    assert_eq!(pbs.count_jobs(), 1);
    assert!(pbs.directory.read("pbs/calls").matches("qstat -f").count() <= 8);
}

#[test]
#[ignore = "needs root"]
fn detach_status_and_cancel_work_without_job_history() {
    let pbs = MockPbs::start(&format_six_size_suite(), PBS, &["hold"]);
    pbs.build_command(&format!("{RUN} --detach"))
        .assert_success();
    assert_prints(pbs.build_command("status out"), &["is queued"]);
    assert_prints(pbs.build_command("cancel out"), &["Cancelled 1.head"]);
    assert_prints(
        pbs.build_command("cancel out"),
        &["has no jobs in the queue"],
    );
    assert_prints(pbs.build_command("status out"), &["was cancelled"]);

    pbs.build_shell_command("rm pbs/hold").assert_success();
    let submitter = spawn_with_hang_after(2, &pbs.directory, pbs.build_command(RUN));
    pbs.build_shell_command("qdel 2.head").assert_success();
    assert_child_exit(submitter, false, "job 2.head was cancelled");

    pbs.build_command(&format!("{RUN} --detach"))
        .assert_success();
    wait_until(|| pbs.directory.path().join("pbs/jobs/3.head/end").exists());
    assert_prints(pbs.build_command("status out"), &["Complete"]);
    pbs.build_command(RUN).assert_success();
    assert_complete(&pbs.directory, "out", 6);
    assert_eq!(count_rows_per_job(&pbs.directory, "out"), [0, 2, 4]);
}

#[test]
#[ignore = "needs root"]
fn run_rejects_conflicting_work_until_queued_job_is_cancelled() {
    let pbs = MockPbs::start(&format_six_size_suite(), PBS, &["hold"]);
    let build_detached_run = || pbs.build_command(&format!("{RUN} --detach"));
    build_detached_run().assert_success();
    let allocation = pbs.directory.write("nodes", "n1\nn2\n");
    (pbs.build_command(RUN).env("PBS_NODEFILE", allocation))
        .assert_failure_contains(&["has queued jobs"]);

    pbs.directory
        .write("suite.toml", "collectives = 'barrier'\nnodes = 2");
    build_detached_run().assert_failure_contains(&["the suite has changed"]);
    pbs.build_command("cancel out").assert_success();
    build_detached_run().assert_success();
    assert_eq!(pbs.count_jobs(), 2);
}

#[test]
#[ignore = "needs root"]
fn run_fails_on_rejected_or_unschedulable_job() {
    let site = "kind = 'pbs'\nqueue = 'nope'\nmax_nodes = 512";
    let pbs = MockPbs::start("collectives = 'barrier'\nnodes = 512", site, &[]);
    pbs.build_command(RUN)
        .assert_failure_contains(&["rejected", "Unknown queue"]);
    pbs.directory
        .write("site.toml", site.replace("nope", "workq"));
    pbs.build_command(RUN)
        .assert_failure_contains(&["Can Never Run: Not enough total nodes"]);
    assert!(pbs.directory.read("pbs/calls").contains("qdel 1.head"));
}

#[test]
#[ignore = "needs root"]
fn status_distinguishes_active_and_ended_jobs_in_one_query() {
    let suite = "collectives = 'barrier'\nlayouts = ['1x2', '3x1']";
    let pbs = MockPbs::start(suite, PBS, &["hold"]);
    pbs.build_command(&format!("{RUN} --detach"))
        .assert_success();
    pbs.build_shell_command("qdel 1.head").assert_success();
    for expected_state in ["left the queue", "was cancelled"] {
        let status = pbs.build_command("status out").assert_success().stdout;
        let has_line = |id, state| {
            status
                .lines()
                .any(|line| line.contains(id) && line.contains(state))
        };
        assert!(
            has_line("1.head", expected_state) && has_line("2.head", "is queued"),
            "{status}"
        );
        pbs.directory.write("pbs/history", "");
    }
}

#[test]
#[ignore = "needs root"]
fn run_clamps_requests_to_queue_limits() {
    let pbs = MockPbs::start("", PBS, &["hold"]);
    for limit in [
        "resources_max.ncpus = 4",
        "max_queued_res.ncpus = [u:PBS_GENERIC=4]",
    ] {
        pbs.write_queue("workq", &[limit]);
        let name = limit.split(' ').next().unwrap();
        (pbs.build_submission("['1x2', '3x2']", "large"))
            .assert_failure_contains(&["6 CPUs", name]);
    }
    // A single job for both layouts would be 3x2, which exceeds the limit.
    pbs.build_submission("['2x2', '3x1']", "separate")
        .assert_success();
    pbs.assert_requests(1, &["select=3:ncpus=1:"]);
    pbs.assert_requests(2, &["select=2:ncpus=2:"]);

    let limits = [
        "resources_min.walltime = 00:10:00",
        "resources_min.ncpus = 4",
        "resources_max.mem = 1000mb",
    ];
    pbs.write_queue("workq", &limits);
    pbs.build_submission("'2x1'", "raised").assert_success();
    pbs.assert_requests(
        3,
        &["walltime=00:10:00", "=2:ncpus=2:mpiprocs=2:mem=500mb\n"],
    );

    let site = "kind = 'pbs'\nmin_walltime = '20min'\nnode_resources = 'mem=64mb'";
    pbs.directory.write("site.toml", site);
    pbs.build_submission("'2x1'", "custom").assert_success();
    pbs.assert_requests(4, &["walltime=00:20:00", "mpiprocs=2:mem=64mb\n"]);
}

#[test]
#[ignore = "needs root"]
fn run_applies_limits_of_routing_destinations() {
    let pbs = MockPbs::start("", "kind = 'pbs'\nqueue = 'route'", &["hold", "history"]);
    pbs.write_queue("route", &["route_destinations = small,inner"]);
    pbs.write_queue("inner", &["route_destinations = large"]);
    let small = [
        "resources_max.nodect = 1",
        "resources_max.walltime = 00:02:00",
    ];
    pbs.write_queue("small", &small);
    let large = [
        "resources_min.nodect = 3",
        "resources_min.walltime = 01:00:00",
    ];
    pbs.write_queue("large", &large);
    pbs.build_submission("['1x2', '2x1']", "out")
        .assert_success();
    pbs.assert_requests(1, &["select=3:", "walltime=01:00:00"]);
    pbs.assert_requests(2, &["select=1:", "walltime=00:02:00"]);

    pbs.write_queue("route", &["route_destinations = small"]);
    (pbs.build_submission("'2x1'", "wide"))
        .assert_failure_contains(&["routing queue route", "of queue small"]);
    pbs.write_queue("small", &["acl_groups = others"]);
    (pbs.build_submission("'2x1'", "denied"))
        .assert_failure_contains(&["every destination of a routing queue"]);
}

#[test]
#[ignore = "needs root"]
fn status_reports_cancelled_job_that_is_still_listed_as_running() {
    let pbs = MockPbs::start(&format_six_size_suite(), PBS, &["slow_delete"]);
    let submitter = spawn_with_hang_after(1, &pbs.directory, pbs.build_command(RUN));
    pbs.build_command("cancel out").assert_success();
    let status = assert_prints(
        pbs.build_command("status out"),
        &["was cancelled", "Cancelled."],
    );
    assert!(!status.contains("In progress"), "{status}");
    pbs.build_shell_command("rm pbs/slow_delete")
        .assert_success();
    assert_child_exit(submitter, false, "was cancelled");
}

#[test]
#[ignore = "needs root"]
fn doctor_and_init_detect_pbs_despite_slurm_clients_and_invalid_json() {
    let pbs = MockPbs::start("", PBS, &["badjson"]);
    let configuration = pbs.directory.write("slurm.conf", "");
    let build_command = |arguments: &str| {
        pbs.build_shell_command(&format!(
            "SLURM_CONF={} $COLLTUNE {arguments}",
            configuration.display()
        ))
    };
    assert_prints(build_command("doctor"), &["use --site pbs"]);
    build_command("init fresh").assert_success();
    assert!(
        pbs.directory
            .read("fresh/site.toml")
            .contains("kind = \"pbs\"")
    );
    assert!((pbs.directory.read("fresh/suite.toml")).contains("\nranks_per_node = [1, 2]"));
}
