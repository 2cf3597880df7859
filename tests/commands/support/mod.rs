//! Helpers that run colltune in a temporary directory and assert on its output.

#[cfg(feature = "mpi")]
pub mod mpi;
pub mod testbed;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const COLLTUNE: &str = env!("CARGO_BIN_EXE_colltune");

/// A temporary working directory for commands.
pub struct TestDirectory {
    working_directory: tempfile::TempDir,
    /// A private Open MPI session directory. A launcher deletes the shared one on exit, which races
    /// with other launchers' startup.
    session_directory: tempfile::TempDir,
}

impl Default for TestDirectory {
    fn default() -> Self {
        Self {
            working_directory: tempfile::tempdir().unwrap(),
            session_directory: tempfile::tempdir().unwrap(),
        }
    }
}

impl TestDirectory {
    pub fn path(&self) -> &Path {
        self.working_directory.path()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path().join(name);
        colltune::util::files::write_atomically(&path, contents).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path().join(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path());
        command.env("OMPI_MCA_orte_tmpdir_base", self.session_directory.path());
        command
    }

    /// A colltune command, with `arguments` split by shell rules.
    pub fn colltune(&self, arguments: &str) -> Command {
        let mut command = self.command(COLLTUNE);
        command.args(shlex::split(arguments).unwrap());
        command
    }
}

pub struct CapturedOutput {
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command and asserts on its exit status.
pub trait CommandAssert {
    fn assert_success(&mut self) -> CapturedOutput;

    /// Asserts that the command fails without a panic, and that stderr contains all
    /// `expected_fragments`.
    fn assert_failure_contains(&mut self, expected_fragments: &[&str]) -> CapturedOutput;
}

impl CommandAssert for Command {
    #[track_caller]
    fn assert_success(&mut self) -> CapturedOutput {
        run_and_assert_status(self, true)
    }

    #[track_caller]
    fn assert_failure_contains(&mut self, expected_fragments: &[&str]) -> CapturedOutput {
        let captured = run_and_assert_status(self, false);
        assert!(!captured.stderr.contains("panicked"), "{}", captured.stderr);
        for fragment in expected_fragments {
            assert!(
                captured.stderr.contains(fragment),
                "no `{fragment}` in: {}",
                captured.stderr
            );
        }
        captured
    }
}

#[track_caller]
fn run_and_assert_status(command: &mut Command, should_succeed: bool) -> CapturedOutput {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let status = output.status;
    assert_eq!(
        status.success(),
        should_succeed,
        "{command:?}: {status}\n{stdout}\n{stderr}"
    );
    CapturedOutput { stdout, stderr }
}
