//! Tests `doctor`, `init` and the directory tree that `make install` creates.

#![cfg(feature = "mpi")]

use std::path::Path;

use crate::support::testbed::Testbed;
use crate::support::{COLLTUNE, CommandAssert, TestDirectory};

#[test]
fn doctor_reports_found_and_missing_components() {
    let directory = TestDirectory::default();
    let build_doctor = || {
        let mut doctor = directory.colltune("doctor");
        doctor.env("COLLTUNE_SYSFS", directory.path());
        // Without a configuration, Slurm's commands would look for a controller on the network.
        doctor.env("SLURM_CONF", directory.write("slurm.conf", ""));
        doctor
    };
    let report = build_doctor().assert_success().stdout;
    for expected in [
        "found    launcher",
        "libcolltune_preload.so",
        "missing  energy counters",
        "intel_rapl",
    ] {
        assert!(report.contains(expected), "{report}");
    }
    let report = build_doctor()
        .env("COLLTUNE_LAUNCHER", "absent-mpirun")
        .assert_failure_contains(&["launcher"])
        .stdout;
    assert!(report.contains("cannot find the launcher `absent-mpirun`"));
}

#[test]
#[ignore = "needs root"]
fn init_uses_cluster_limits_and_does_not_overwrite_files() {
    let testbed = Testbed::start(4);
    let directory = TestDirectory::default();
    testbed.colltune(&directory, "init").assert_success();
    assert!(
        directory
            .read("suite.toml")
            .contains("nodes = [2, 4]\nranks_per_node = [1, 2]")
    );
    let plan = testbed
        .colltune(
            &directory,
            "tune suite.toml --site site.toml --out tuned --dry-run",
        )
        .assert_success();
    assert!(plan.stdout.contains("#SBATCH"));
    directory
        .colltune("init")
        .assert_failure_contains(&["suite.toml is not empty"]);
}

#[test]
fn install_creates_relocatable_tree() {
    let directory = TestDirectory::default();
    let install = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install");
    directory
        .command(install)
        .arg(Path::new(COLLTUNE).parent().unwrap())
        .args(["first", "1.0"])
        .assert_success();
    std::fs::rename(
        directory.path().join("first"),
        directory.path().join("moved"),
    )
    .unwrap();
    let preloaded = directory
        .command(directory.path().join("moved/bin/colltune"))
        .args(["exec", "printenv", "LD_PRELOAD"])
        .assert_success();
    assert!(
        preloaded
            .stdout
            .contains("moved/lib/libcolltune_preload.so")
    );
    assert!(
        directory
            .read("moved/share/man/man1/colltune-tune.1")
            .contains("budget")
    );
    assert!(
        directory
            .read("moved/share/bash-completion/completions/colltune")
            .contains("--against")
    );
    assert!(
        directory
            .read("moved/include/colltune.h")
            .contains("colltune_")
    );
}
