//! Tests the arguments, host file and environment that each kind of launcher receives.

use std::fs;
use std::process::Command;

use colltune::runtime::library::{Library, LibraryFamily};
use itertools::Itertools;

use super::{format_suite, write_script};
use crate::campaign::create_suite_directory;
use crate::support::{CommandAssert, TestDirectory};

const RUN: &str = "run suite.toml --out out";

/// Builds a `run` command whose mock launcher, `name`, records its arguments, host file and
/// environment, then fails.
fn build_run_with_mock_launcher(directory: &TestDirectory, name: &str, version: &str) -> Command {
    let body = format!(
        r#"[[ $1 != --version ]] || exec echo '{version}'
        echo "$*" >arguments; env >environment
        for argument; do [[ $argument != */hosts ]] || cp "$argument" hosts; done
        echo "the launcher's own message" >&2; exit 3"#
    );
    write_script(directory, name, &body);
    let mut command = directory.colltune(RUN);
    command.env("COLLTUNE_LAUNCHER", directory.path().join(name));
    command
}

#[test]
fn pals_receives_hosts_and_ranks_per_node() {
    let uneven = "[{ nodes = 3, ranks_per_node = 2, ranks = 4 }]";
    for (layouts, expected_hosts, has_ppn) in
        [("'2x2'", "a\nb\n", true), (uneven, "a\na\nb\nc\n", false)]
    {
        let directory = create_suite_directory(&format_suite(layouts));
        build_run_with_mock_launcher(&directory, "mpiexec", "mpiexec version 1.8.0 revision 0")
            .env(
                "PBS_NODEFILE",
                directory.write("nodes", "a\na\nb\nb\nc\nc\n"),
            )
            .env("PALS_PPN", "64")
            .assert_failure_contains(&["the launcher's own message"]);
        let arguments = directory.read("arguments");
        assert!(
            arguments.starts_with("-n 4 --no-transfer --hostfile "),
            "{arguments}"
        );
        assert_eq!(arguments.contains("--ppn 2"), has_ppn, "{arguments}");
        assert_eq!(directory.read("hosts"), expected_hosts);
        assert!(!directory.read("environment").contains("PALS_PPN"));
    }
}

#[test]
fn srun_exports_full_environment_and_accepts_underscores_in_host_names() {
    let directory = create_suite_directory(&format_suite("'2x1'"));
    build_run_with_mock_launcher(&directory, "srun", "slurm 22.05")
        .env("SLURM_JOB_NODELIST", "gpu_n[1-2]")
        .envs([("SLURM_EXPORT_ENV", "NONE"), ("SRUN_EXPORT_ENV", "NONE")])
        .assert_failure_contains(&["the launcher's own message"]);
    assert_eq!(directory.read("hosts"), "gpu_n1\ngpu_n2\n");
    let environment = directory.read("environment");
    let settings = environment
        .lines()
        .filter(|line| line.contains("_EXPORT_ENV="));
    assert_eq!(settings.collect_vec(), ["SLURM_EXPORT_ENV=ALL"]);
    assert!(environment.contains("SLURM_CPU_BIND=cores"));
}

#[test]
fn open_mpi_allows_one_concurrent_remote_shell_per_host() {
    let directory = create_suite_directory(&format_suite("'200x1'"));
    write_script(&directory, "bin/pbs_tmrsh", "exit 0");
    let hosts = (0..200).map(|index| format!("n{index}")).join("\n");
    let path = format!("{}/bin:/usr/bin:/bin", directory.path().display());
    build_run_with_mock_launcher(&directory, "mpirun", "mpirun (Open MPI) 5.0.11")
        .env("PBS_NODEFILE", directory.write("nodes", hosts))
        .env("PATH", path)
        .env("OMPI_MCA_mca_base_env_list", "A=1")
        .assert_failure_contains(&["the launcher's own message"]);
    let environment = directory.read("environment");
    assert!(environment.contains("OMPI_MCA_plm_rsh_num_concurrent=200\n"));
    assert!(environment.contains("PRTE_MCA_plm_ssh_num_concurrent=200\n"));
    assert!(environment.contains("COLLTUNE_LAUNCHER;") && environment.contains(";A=1\n"));
    assert!(!directory.read("arguments").contains(" -x "));
}

/// Returns the CPU list of each rank of a local launch.
fn measure_binding(hydra_binding: Option<&str>) -> Vec<String> {
    let directory = create_suite_directory(&format_suite("'1x2'"));
    let mut command = directory.colltune(RUN);
    command.envs(hydra_binding.map(|value| ("HYDRA_BINDING", value)));
    command.assert_success();
    let mut jobs = directory.path().join("out/jobs").read_dir().unwrap();
    let path = jobs
        .next()
        .unwrap()
        .unwrap()
        .path()
        .join("001.provenance.json");
    let provenance: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    serde_json::from_value(provenance["hosts"][0]["cpus"].clone()).unwrap()
}

#[test]
#[ignore = "needs two cores"]
fn launcher_binds_ranks_to_distinct_cores_unless_disabled() {
    let cpus = measure_binding(None);
    assert_ne!(cpus[0], cpus[1]);
    if Library::get_linked().unwrap().family == LibraryFamily::Mpich {
        let cpus = measure_binding(Some("none"));
        assert_eq!(cpus[0], cpus[1]);
    }
}
