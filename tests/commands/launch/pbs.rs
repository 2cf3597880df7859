//! Tests launches inside a user's PBS job, on hosts with node-local temporary directories.

use std::process::Command;

use super::{format_suite, write_script};
use crate::campaign::hang_injection::{SIX_SIZES, assert_child_exit, spawn_with_hang_after};
use crate::campaign::{assert_complete, create_suite_directory};
use crate::support::testbed::Testbed;
use crate::support::{CommandAssert, TestDirectory};

const MOM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mock-pbs-mom");
const RUN: &str = "exec $COLLTUNE run suite.toml --out out";

/// A job on three hosts, with fully qualified names in its node file.
struct PbsJob {
    testbed: Testbed,
    directory: TestDirectory,
}

impl PbsJob {
    fn start(suite: &str) -> Self {
        let (testbed, directory) = (Testbed::start(3), create_suite_directory(suite));
        directory.write("nodes", "n1.test\nn2.test\nn3.test\n");
        write_script(
            &directory,
            "bin/pbs_tmrsh",
            &format!("exec '{MOM}' spawn_task \"$@\""),
        );
        Self { testbed, directory }
    }

    /// Runs `script` on the first host.
    fn create_command(&self, script: &str) -> Command {
        self.directory.write("job.sh", script);
        let start = format!(
            "export HOME=$PWD PBS_JOBID=1.head PBS_NODEFILE=$PWD/nodes PATH=$PWD/bin:$PATH
            exec '{MOM}' start_job n1 bash -e job.sh"
        );
        self.testbed.shell(&self.directory, &start)
    }
}

#[test]
#[ignore = "needs root"]
fn tune_completes_in_a_directory_with_a_space() {
    let suite = format_suite("['2x1', '3x1']").replace("'default'", "['default', 'ring']");
    let job = PbsJob::start(&suite);
    job.create_command("$COLLTUNE tune suite.toml --out 'a b'")
        .assert_success();
    assert_complete(&job.directory, "a b", 4);
    assert!(job.directory.path().join("a b/table.json").exists());
}

#[test]
#[ignore = "needs root"]
fn remote_ranks_inherit_job_environment_with_special_characters_in_tmpdir() {
    let job = PbsJob::start(&format!("{SIX_SIZES}layouts = '2x1'"));
    let script = format!(
        "export TMPDIR=\"$PWD/a b:c,d\" SITE_SETTING='x y'; mkdir \"$TMPDIR\"; echo $$ >pid; {RUN}"
    );
    let campaign = spawn_with_hang_after(1, &job.directory, job.create_command(&script));
    let read_environment = "for pid in $(pgrep -f 'colltune worker'); do
            if [[ $(ip netns identify $pid) == n2 ]]; then tr '\\0' '\\n' </proc/$pid/environ; fi
        done
        kill $(<pid)";
    let environment = job
        .testbed
        .shell(&job.directory, read_environment)
        .assert_success();
    assert!(environment.stdout.contains("SITE_SETTING=x y\n"));
    assert_child_exit(campaign, false, "interrupted");
    assert_complete(&job.directory, "out", 1);
}

#[test]
#[ignore = "needs root"]
fn run_reports_output_of_failed_remote_daemon() {
    let job = PbsJob::start(&format_suite("'2x1'"));
    // Replaces the daemon's command, which is the second-to-last argument.
    let body = format!(
        r#"exec '{MOM}' spawn_task "${{@:1:$#-2}}" 'echo "libhwloc is missing" >&2; exit 127' "${{@: -1}}""#
    );
    write_script(&job.directory, "bin/pbs_tmrsh", &body);
    let error = job
        .create_command(RUN)
        .assert_failure_contains(&["host n2.test", "libhwloc is missing"]);
    assert!(!error.stderr.contains("never started"), "{}", error.stderr);
}

#[test]
#[ignore = "needs root"]
fn run_reports_host_unreachable_at_launch() {
    let job = PbsJob::start(&format_suite("'3x1'"));
    job.directory.write("dead.n3.test", "");
    job.create_command(RUN)
        .assert_failure_contains(&["host n3.test is unreachable"]);
}

#[test]
#[ignore = "needs root"]
fn run_reports_host_failure_without_relaunching() {
    let job = PbsJob::start(&format!("{SIX_SIZES}layouts = '2x1'"));
    let campaign = spawn_with_hang_after(2, &job.directory, job.create_command(RUN));
    job.directory.write("dead.n2.test", "");
    let kill_processes = "for pid in $(ip netns pids n2); do kill -KILL $pid || true; done";
    job.testbed
        .shell(&job.directory, kill_processes)
        .assert_success();
    assert_child_exit(campaign, false, "host n2.test is unreachable");
    assert_complete(&job.directory, "out", 2);
    let logs = job
        .testbed
        .shell(&job.directory, "ls out/jobs/*/0*.log")
        .assert_success();
    assert_eq!(logs.stdout.lines().count(), 1);
}
