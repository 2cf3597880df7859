//! Starts a real multi-host Slurm cluster in Linux namespaces on this machine.

use std::ffi::OsStr;
use std::process::Command;

use super::{COLLTUNE, CommandAssert, TestDirectory};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/testbed");

/// Hosts `n1`, `n2`... with two CPUs each. Each cluster has its own namespaces, so tests can run
/// concurrently. Dropping it stops the cluster and all its processes.
pub struct Testbed {
    state_directory: TestDirectory,
}

impl Testbed {
    /// Starts a cluster with 1 Gbit/s links. It needs root.
    pub fn start(host_count: u32) -> Self {
        Self::start_with(host_count, "1gbit", 0)
    }

    /// Adds `phantom_node_count` nodes in the partition `phantom`, whose jobs are accepted but
    /// never start.
    pub fn start_with(host_count: u32, link_rate: &str, phantom_node_count: u32) -> Self {
        let testbed = Self {
            state_directory: TestDirectory::default(),
        };
        (testbed
            .build_script_command()
            .args(["up", &host_count.to_string(), link_rate]))
        .env("TESTBED_PHANTOM", phantom_node_count.to_string())
        .assert_success();
        testbed
    }

    /// Runs `program` in `directory` on the head node, with a timeout of 180 s.
    pub fn command(&self, directory: &TestDirectory, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.build_script_command();
        command.current_dir(directory.path());
        command
            .args(["run", "timeout", "-k", "5", "180"])
            .arg(program);
        command
    }

    /// Runs colltune on the head node, with `arguments` split by shell rules.
    pub fn colltune(&self, directory: &TestDirectory, arguments: &str) -> Command {
        let mut command = self.command(directory, COLLTUNE);
        command.args(shlex::split(arguments).unwrap());
        command
    }

    /// A bash script on the head node, in which `$COLLTUNE` is the path of colltune.
    pub fn shell(&self, directory: &TestDirectory, script: &str) -> Command {
        let mut command = self.command(directory, "bash");
        command.args(["-ec", script]).env("COLLTUNE", COLLTUNE);
        command
    }

    fn build_script_command(&self) -> Command {
        let mut command = Command::new(SCRIPT);
        command.env("TESTBED_DIR", self.state_directory.path());
        command
    }
}

impl Drop for Testbed {
    fn drop(&mut self) {
        let _ = self.build_script_command().arg("down").output();
    }
}
