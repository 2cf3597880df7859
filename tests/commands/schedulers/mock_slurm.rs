//! Uses tests/mock-slurm to test Slurm configurations that the test cluster does not have.

use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use super::{RUN, link_commands};
use crate::campaign::hang_injection::{assert_child_exit, wait_until};
use crate::campaign::{assert_prints, create_suite_directory};
use crate::support::{CommandAssert, TestDirectory};

const SUITE: &str = "collectives = 'barrier'\nalgorithms = 'default'\nnodes = 2\n";

struct MockSlurm {
    directory: TestDirectory,
}

impl MockSlurm {
    /// `settings` are the names and contents of the control files that tests/mock-slurm documents.
    fn new(site_keys: &str, settings: &[(&str, &str)]) -> Self {
        let directory = create_suite_directory(SUITE);
        let site = format!("kind = 'slurm'\npoll = '200ms'\n{site_keys}");
        directory.write("site.toml", site);
        let commands = ["sbatch", "squeue", "sacct", "scancel", "scontrol", "sinfo"];
        link_commands(&directory, "slurm", &commands);
        for (name, contents) in settings {
            directory.write(&format!("slurm/{name}"), contents);
        }
        Self { directory }
    }

    fn build_command(&self, arguments: &str) -> Command {
        let bin = self.directory.path().join("slurm/bin");
        let path = format!("{}:{}", bin.display(), std::env::var("PATH").unwrap());
        let mut command = self.directory.colltune(arguments);
        command.env("PATH", path);
        command
    }

    fn build_detached_run(&self) -> Command {
        self.build_command(&format!("{RUN} --detach"))
    }

    fn read_jobs(&self) -> String {
        self.directory.read("slurm/jobs")
    }
}

#[test]
fn status_and_cancel_find_job_despite_clusters_and_filter_variables() {
    for (site_keys, variable, banner, id) in [
        (
            "options = ['--clusters=second']",
            ("SBATCH_CLUSTERS", "third"),
            "",
            "7001;second",
        ),
        ("", ("SBATCH_CLUSTERS", "second"), "", "7001;second"),
        ("", ("SLURM_CLUSTERS", "second"), "", "7001;second"),
        (
            "",
            ("SQUEUE_PARTITION", "gpu"),
            "Core hours: 41250\n",
            "7001",
        ),
        ("", ("SCANCEL_PARTITION", "gpu"), "41250\n", "7001"),
    ] {
        let slurm = MockSlurm::new(site_keys, &[("banner", banner)]);
        for (arguments, expected) in [
            (&*format!("{RUN} --detach"), ""),
            ("status out", "is queued: Priority"),
            ("cancel out", &format!("Cancelled {id}.")),
        ] {
            let mut command = slurm.build_command(arguments);
            command.env(variable.0, variable.1);
            assert_prints(command, &[expected]);
        }
        assert_eq!(slurm.read_jobs(), "", "{variable:?}");
    }
}

#[test]
fn run_keeps_job_with_transient_pending_reason() {
    for reason in ["InvalidAccount", "PartitionNodeLimit"] {
        let slurm = MockSlurm::new("", &[("reason", reason)]);
        let mut command = slurm.build_command(RUN);
        let command = command.stdout(Stdio::null()).stderr(Stdio::piped());
        let submitter = command.spawn().unwrap();
        wait_until(|| slurm.directory.path().join("slurm/7001.sh").exists());
        // Longer than the three polls after which an unschedulable job is canceled.
        sleep(Duration::from_millis(1200));
        let expected = format!("is queued: {reason}");
        assert_prints(slurm.build_command("status out"), &[&expected]);
        slurm.build_command("cancel out").assert_success();
        assert_child_exit(submitter, false, "job 7001 was cancelled");
    }
}

#[test]
fn run_cancels_job_with_permanent_pending_reason() {
    for (reason, setting) in [
        ("InvalidAccount", ("enforce", "associations,limits")),
        (
            "PartitionNodeLimit",
            ("sinfo", "batch*|16|8|2:4:1|64000|infinite|1"),
        ),
        ("QOSMinCpuNotSatisfied", ("banner", "")),
    ] {
        let slurm = MockSlurm::new("max_nodes = 2", &[("reason", reason), setting]);
        (slurm.build_command(RUN)).assert_failure_contains(&["job 7001 can never start", reason]);
        assert_eq!(slurm.read_jobs(), "");
    }
}

#[test]
fn run_fails_on_uncontended_submit_limit() {
    let slurm = MockSlurm::new("", &[("submit_limit", "")]);
    (slurm.build_command(RUN))
        .assert_failure_contains(&["AssocMaxSubmitJobLimit", "exceeds it by itself"]);
}

#[test]
fn memory_request_respects_site_policy_and_user_options() {
    for (site_keys, rejected, expected) in [
        ("", "unused", &["#SBATCH --mem=0"][..]),
        ("", "mem=0", &["#SBATCH --mem=5120M"]),
        ("", "mem=", &[]),
        (
            "options = ['--mem-per-cpu 1G']",
            "unused",
            &["#SBATCH --mem-per-cpu 1G"],
        ),
        (
            "options = ['--exclusive=user']",
            "unused",
            &["#SBATCH --mem=5120M"],
        ),
    ] {
        let slurm = MockSlurm::new(site_keys, &[("reject", rejected)]);
        slurm.build_detached_run().assert_success();
        let script = slurm.directory.read("slurm/7001.sh");
        let requests = script.lines().filter(|line| line.contains("--mem"));
        assert_eq!(requests.collect::<Vec<_>>(), expected, "{site_keys}");
    }
}

#[test]
fn run_resubmits_job_blocked_by_memory_limit() {
    let slurm = MockSlurm::new("", &[("reason", "QOSMaxMemoryPerUser")]);
    slurm.build_detached_run().assert_success();
    assert!(slurm.read_jobs().starts_with("7002 "));
    assert!(
        slurm
            .directory
            .read("slurm/7002.sh")
            .contains("--mem=5120M")
    );
}

#[test]
fn run_requires_ranks_per_node_if_core_count_is_unknown() {
    let slurm = MockSlurm::new(
        "",
        &[("sinfo", "batch|16|128|2:64:1|64000|infinite|1-infinite")],
    );
    let dry_run = slurm.build_command(&format!("{RUN} --dry-run"));
    assert_prints(dry_run, &["--ntasks-per-node=128"]);

    slurm.directory.write("slurm/sinfo", "");
    slurm
        .build_detached_run()
        .assert_failure_contains(&["cores_per_node"]);
    slurm.build_command("init fresh").assert_success();
    let suite = slurm.directory.read("fresh/suite.toml");
    assert!(suite.contains("# ranks_per_node"), "{suite}");
    (slurm.directory).write("suite.toml", format!("{SUITE}ranks_per_node = 4"));
    slurm.build_detached_run().assert_success();
}

#[test]
fn run_reads_job_energy_after_last_step() {
    let slurm = MockSlurm::new("", &[("finish", "")]);
    slurm
        .directory
        .write("site.toml", "kind = 'slurm'\npoll = '10s'");
    // The mock job produces no rows, so the exit status is ignored.
    slurm.build_command(RUN).output().unwrap();
    assert_prints(slurm.build_command("status out"), &["using 900 J"]);
}

#[test]
fn status_reports_missing_pending_reason() {
    let slurm = MockSlurm::new("", &[("reason", "None")]);
    slurm.build_detached_run().assert_success();
    assert_prints(slurm.build_command("status out"), &["no reason yet"]);
}
