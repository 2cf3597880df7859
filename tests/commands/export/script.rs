//! Tests `env.sh` in POSIX shells.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::{build_table, create_table_directory};
use crate::support::{CommandAssert, TestDirectory};

const RULES_VARIABLE: &str = "OMPI_MCA_coll_tuned_dynamic_rules_filename";

/// Exports a broadcast rule into a directory whose name has a space.
fn create_export(format_and_flags: &str) -> TestDirectory {
    let ranking: &[&str] = &[
        "openmpi/binomial",
        "mpich/binomial",
        "intelmpi/1",
        "ucc/knomial",
        "nccl/ring",
    ];
    let directory = create_table_directory(&build_table(&[("bcast", (1, 2), &[(0, ranking)])]));
    let command = format!("export table.json --out 'an export' --format {format_and_flags}");
    let stdout = directory.colltune(&command).assert_success().stdout;
    assert!(
        stdout.ends_with("To use it: . 'an export/env.sh'\n"),
        "{stdout}"
    );
    directory
}

/// Adds a program that precedes the installed ones on the PATH of [`build_shell`].
fn write_mock(directory: &TestDirectory, name: &str, body: &str) {
    let path = directory.path().join("bin").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// A strict shell that sources the export twice and then runs `command`.
fn build_shell(directory: &TestDirectory, shell: &str, command: &str) -> Command {
    let options = if shell == "bash" {
        "-euo pipefail"
    } else {
        "-eu"
    };
    let source = ". 'an export/env.sh'";
    let script = format!("set {options}; PATH=$PWD/bin:$PATH; {source}; {source}; {command}");
    let mut shell = directory.command(shell);
    shell.args(["-c", &script]);
    shell
}

#[test]
fn env_sh_applies_only_on_the_exported_release() {
    let open_mpi = |version| format!("mpirun (Open MPI) {version}");
    let intel = |version| format!("Intel(R) MPI Library for Linux* OS, Version {version} Build 1");
    let mpich = |version| format!("MPICH Version:    \t{version}");
    let mvapich = "MVAPICH Version:        4.1";
    for (format, banner, is_applied) in [
        ("openmpi-4.1.4", open_mpi("4.1.4"), true),
        ("openmpi-4.1.4", open_mpi("4.1.40"), false),
        ("openmpi-4", open_mpi("4.0.7"), false),
        ("openmpi-5", open_mpi("5.0.0rc3"), true),
        ("openmpi-5", String::new(), false),
        ("mpich-5", mpich("5.0.2"), true),
        ("mpich-5", mpich("5.1.0"), false),
        ("mpich-4.1", mvapich.into(), false),
        ("mvapich", mvapich.into(), true),
        ("intel-mpi", intel("2021.18.1"), true),
        ("intel-mpi", intel("2021.10"), false),
    ] {
        let directory = create_export(&format!("{format} --allow-fallback-rules"));
        for name in ["ompi_info", "mpirun", "mpichversion"] {
            write_mock(&directory, name, &format!("echo '{banner}'"));
        }
        for shell in ["sh", "bash"] {
            let output =
                build_shell(&directory, shell, "env; set | grep ^colltune_ || :").assert_success();
            let has_variables = ["_rules_filename=", "_JSON_FILE=", "I_MPI_ADJUST_BCAST="]
                .iter()
                .any(|name| output.stdout.contains(name));
            assert_eq!(has_variables, is_applied, "{format} on {banner}");
            assert_eq!(output.stderr.contains("not applied"), !is_applied);
            assert!(!output.stdout.contains("\ncolltune_"), "{}", output.stdout);
        }
    }
}

#[test]
fn env_sh_is_inactive_if_an_allocated_host_cannot_read_the_file() {
    let directory = create_export("openmpi-5");
    for name in ["ompi_info", "mpirun"] {
        write_mock(&directory, name, "echo 'Open MPI v5.0.11'");
    }
    write_mock(&directory, "stat", "echo xfs");
    directory.write("nodefile", "node1\nnode1\nnode2\nnode3\n");
    for (name, value) in [("SLURM_JOB_NUM_NODES", "3"), ("PBS_NODEFILE", "nodefile")] {
        for is_shared in [true, false] {
            // Simulate a file that `node3` cannot read by appending a suffix to its path.
            let suffix = if is_shared { "" } else { ".missing" };
            let run_remotely = format!(r#"exec "$1" "$2" "$3" "$4{suffix}""#);
            write_mock(&directory, "uname", "echo node3");
            write_mock(&directory, "srun", &format!("shift 3; {run_remotely}"));
            let remote_shell = format!(r#"[ "$1" = node3 ] || exit 0; shift; {run_remotely}"#);
            write_mock(&directory, "pbs_tmrsh", &remote_shell);
            let output = build_shell(&directory, "sh", "env")
                .env(name, value)
                .assert_success();
            assert_eq!(output.stdout.contains(RULES_VARIABLE), is_shared, "{name}");
            assert_eq!(output.stderr.contains("node3 cannot read"), !is_shared);
        }
    }
}

#[cfg(open_mpi)]
mod open_mpi {
    use colltune::runtime::library::Library;

    use super::*;
    use crate::support::COLLTUNE;

    fn get_linked_format() -> String {
        format!("openmpi-{}", Library::get_linked().unwrap().version)
    }

    #[test]
    fn env_sh_keeps_the_site_component_list() {
        let format = get_linked_format();
        let directory = create_export(&format);
        for (site_list, expected) in [
            ("^sync,han", Some("^sync,han,hcoll,ucc,adapt,sm,xhc,acoll")),
            (
                "han,tuned,libnbc,basic,self",
                Some("tuned,libnbc,basic,self"),
            ),
            ("^sync,tuned", None),
            ("libnbc,basic,self", None),
        ] {
            directory.write("site.conf", format!("coll = {site_list}\n"));
            for (name, value) in [
                ("OMPI_MCA_coll", site_list),
                ("OMPI_MCA_mca_base_param_files", "site.conf"),
            ] {
                let command = format!(r#"printf %s "${{{RULES_VARIABLE}+$OMPI_MCA_coll}}""#);
                let output = build_shell(&directory, "bash", &command)
                    .env(name, value)
                    .assert_success();
                assert_eq!(output.stdout, expected.unwrap_or_default(), "{name}");
                assert_eq!(output.stderr.contains("excludes tuned"), expected.is_none());
            }
        }
    }

    #[test]
    fn launches_from_a_sourced_shell_restore_the_site_component_list() {
        let format = get_linked_format();
        let directory = create_export(&format);
        let launcher = r#"echo "${OMPI_MCA_coll-unset}" >>lists; exit 1"#;
        write_mock(&directory, "launcher", launcher);
        directory.write(
            "suite.toml",
            "collectives = ['bcast']\nalgorithms = ['default']\nbytes = [8]",
        );
        let command = format!("'{COLLTUNE}' run suite.toml --out run || :");
        (build_shell(&directory, "sh", &command))
            .env("COLLTUNE_LAUNCHER", "launcher {ranks}")
            .env("OMPI_MCA_coll", "^sync")
            .assert_success();
        let lists = directory.read("lists");
        assert!(lists.lines().all(|list| list == "^sync"), "{lists}");
    }

    #[test]
    fn env_sh_forwards_ucc_and_nccl_variables_through_a_remote_shell() {
        for (format, variable, site_list) in [
            ("ucc", "UCC_TL_UCP_TUNE", None),
            ("nccl", "NCCL_TUNER_CONFIG_FILE", Some("USER_VALUE")),
        ] {
            let directory = create_export(format);
            // Like ssh, the mock forwards no variables. It runs the command locally for any host.
            let remote_shell = r#"while [ "${1#-}" != "$1" ]; do shift; done; shift
                exec env -i PATH="$PATH" HOME="$HOME" sh -c "$*""#;
            write_mock(&directory, "remote-shell", remote_shell);
            let user_option = if site_list.is_some() {
                ""
            } else {
                "-x USER_VALUE"
            };
            let command = format!(
                r#"printenv {variable} USER_VALUE >expected
                timeout 120 {} {user_option} --host mock.invalid -np 1 printenv {variable} USER_VALUE"#,
                crate::support::mpi::get_mpi_tool_path("mpirun")
            );
            let agent = directory.path().join("bin/remote-shell");
            let output = build_shell(&directory, "sh", &command)
                .envs([
                    ("OMPI_MCA_plm_rsh_agent", &agent),
                    ("PRTE_MCA_plm_ssh_agent", &agent),
                ])
                .envs(site_list.map(|list| ("OMPI_MCA_mca_base_env_list", list)))
                .envs([
                    ("USER_VALUE", "1"),
                    ("OMPI_MCA_if_base_do_not_resolve", "1"),
                    ("PRTE_MCA_prte_do_not_resolve", "1"),
                    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
                    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
                ])
                .assert_success();
            assert_eq!(output.stdout, directory.read("expected"));
        }
    }
}
