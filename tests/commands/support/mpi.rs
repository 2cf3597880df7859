//! Compiles and launches test programs with the MPI library that colltune was built against.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use colltune::runtime::library::{Library, LibraryFamily};

use super::{CommandAssert, TestDirectory};

/// The tool `name` from the same installation as the build's `mpicc`: `mpirun.mpich` for
/// `mpicc.mpich`.
pub fn get_mpi_tool_path(name: &str) -> String {
    let mpicc = Path::new(option_env!("MPICC").unwrap_or("mpicc"));
    let file_name = mpicc
        .file_name()
        .unwrap()
        .to_string_lossy()
        .replace("mpicc", name);
    mpicc.with_file_name(file_name).display().to_string()
}

static YIELD_WHEN_IDLE_LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let library_path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("yield_when_idle.so");
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/programs/yield_when_idle.c"
    );
    Command::new("cc")
        .args(["-shared", "-fPIC", source, "-ldl", "-o"])
        .arg(&library_path)
        .assert_success();
    library_path
});

impl TestDirectory {
    /// An `mpirun` command to append a program to. It allows oversubscription and times out after
    /// 180 s.
    pub fn mpirun(&self, rank_count: usize) -> Command {
        let mut command = self.command("timeout");
        command.args([
            "-k",
            "5",
            "180",
            &get_mpi_tool_path("mpirun"),
            "-np",
            &rank_count.to_string(),
        ]);
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
        ]);
        if Library::get_linked().is_some_and(|library| library.family == LibraryFamily::Mpich) {
            command.env("LD_PRELOAD", &*YIELD_WHEN_IDLE_LIBRARY);
        }
        command
    }

    /// Runs each rank in its own UTS namespace, after `script`, which gets `$rank` and may set the
    /// host name. Needs root.
    pub fn mpirun_in_namespaces(&self, rank_count: usize, script: &str) -> Command {
        let script = format!("rank=${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}}; {script}; exec \"$@\"");
        let mut launcher = self.mpirun(rank_count);
        launcher.args(["unshare", "--uts", "sh", "-ec", &script, "sh"]);
        launcher
    }

    /// Builds a file of `tests/programs` with a wrapper such as `mpicc`.
    pub fn compile(&self, wrapper: &str, source: &str, flags: &[&str]) -> PathBuf {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let program = self.path().join(source).with_extension("");
        self.command(get_mpi_tool_path(wrapper))
            .arg(root.join("tests/programs").join(source))
            .arg("-I")
            .arg(root.join("include"))
            .arg("-o")
            .arg(&program)
            .args(flags)
            .assert_success();
        program
    }
}
