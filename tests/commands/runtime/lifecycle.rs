//! Tests of how the runtime is located, starts and stops, and what it prints when calls bypass it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use colltune::collectives::table::Rule;

use super::{add_exec_arguments, count_calls, make_table};
use crate::support::{COLLTUNE, CapturedOutput, CommandAssert, TestDirectory};

const FORCE_RING: &[&str] = &["--force=allreduce=ring"];

fn get_runtime_path() -> PathBuf {
    Path::new(COLLTUNE).with_file_name("libcolltune_preload.so")
}

fn list_messages(output: &CapturedOutput) -> Vec<&str> {
    let lines = output.stderr.lines();
    lines.filter(|line| line.starts_with("colltune:")).collect()
}

#[track_caller]
fn assert_single_message(output: &CapturedOutput, expected_text: &str) {
    assert!(
        matches!(list_messages(output)[..], [message] if message.contains(expected_text)),
        "{}",
        output.stderr
    );
}

/// Compiles a program that makes one allreduce, to an executable called `name`.
fn compile_allreduce(directory: &TestDirectory, name: &str, flags: &[&str]) -> PathBuf {
    let path = directory.path().join(name);
    fs::rename(
        directory.compile("mpicc", "linked_profiler.c", flags),
        &path,
    )
    .unwrap();
    path
}

#[test]
#[cfg(mpi_sessions)]
fn session_communicator_is_intercepted_only_between_init_and_finalize() {
    let directory = TestDirectory::default();
    let program = directory.compile("mpicc", "sessions.c", &[]);
    let output = add_exec_arguments(&mut directory.mpirun(2), FORCE_RING, &program)
        .arg("only")
        .assert_success();
    assert_single_message(&output, "MPI Sessions");

    let output = add_exec_arguments(&mut directory.mpirun(2), FORCE_RING, &program)
        .arg("mixed")
        .assert_success();
    assert_eq!(count_calls(&output, "allreduce", "ring"), 1);
    let mut launcher = directory.mpirun(2);
    launcher
        .args([COLLTUNE, "exec"])
        .args(FORCE_RING)
        .arg(&program)
        .arg("mixed");
    assert_eq!(list_messages(&launcher.assert_success()), [""; 0]);
}

#[test]
fn linked_profiler_causes_one_message() {
    let directory = TestDirectory::default();
    let profiled = compile_allreduce(&directory, "profiled", &["-DPROFILER"]);
    let output =
        add_exec_arguments(&mut directory.mpirun(2), FORCE_RING, &profiled).assert_success();
    assert_single_message(&output, "intercepted no call");
    assert_single_message(&output, "profiled defines MPI_Allreduce");

    let plain = compile_allreduce(&directory, "plain", &["-fno-pie", "-no-pie"]);
    let output = add_exec_arguments(&mut directory.mpirun(2), FORCE_RING, &plain).assert_success();
    assert_eq!(count_calls(&output, "allreduce", "ring"), 1);
    assert!(!output.stderr.contains("defines"), "{}", output.stderr);

    let mut launcher = directory.mpirun(1);
    add_exec_arguments(&mut launcher, FORCE_RING, &plain).args([":", "-np", "1"]);
    let output = add_exec_arguments(&mut launcher, FORCE_RING, &profiled).assert_success();
    assert_single_message(&output, "on some ranks only");
    assert_eq!(output.stdout.matches("sum=2").count(), 2);
}

#[test]
fn linked_runtime_starts_behind_a_profiler_that_calls_pmpi_init() {
    let directory = TestDirectory::default();
    let profiler = directory.compile("mpicc", "profiler.c", &["-shared", "-fPIC"]);
    let runtime = get_runtime_path();
    let program = directory.compile("mpicc", "edge_cases.c", &[runtime.to_str().unwrap()]);
    let output = (directory.mpirun(2))
        .args(["env", "COLLTUNE_FORCE=allreduce=prr", "COLLTUNE_STATS=1"])
        .arg(format!("LD_PRELOAD={}", profiler.display()))
        .arg(program)
        .args(["duplication", "finalize"])
        .assert_success();
    assert_eq!(output.stdout.matches("profiler ended").count(), 2);
    assert!(
        count_calls(&output, "allreduce", "prr") > 0,
        "{}",
        output.stderr
    );
}

#[test]
fn runtime_loaded_after_the_mpi_library_causes_one_message() {
    let directory = TestDirectory::default();
    let runtime = get_runtime_path();
    let is_mpich = colltune::runtime::library::Library::get_linked()
        .unwrap()
        .is_mpich();
    let mpi_library = if is_mpich { "-lmpich" } else { "-lmpi" };
    let flags = ["-Wl,--no-as-needed", mpi_library, runtime.to_str().unwrap()];
    let program = compile_allreduce(&directory, "late", &flags);
    let output = directory.mpirun(2).arg(program).assert_success();
    assert_single_message(&output, "link it ahead of the MPI library");
}

#[test]
fn job_with_an_executable_outside_exec_aborts_after_the_timeout() {
    let directory = TestDirectory::default();
    let program = compile_allreduce(&directory, "plain", &[]);
    let mut launcher = directory.mpirun(1);
    launcher.env("COLLTUNE_START_TIMEOUT", "1");
    launcher.arg(&program).args([":", "-np", "1"]);
    let output =
        add_exec_arguments(&mut launcher, FORCE_RING, &program).assert_failure_contains(&[
            "rank 1 has waited 500ms in MPI_Init",
            "through `colltune exec`",
        ]);
    assert!(!output.stdout.contains("sum="), "{}", output.stdout);
}

#[test]
fn exec_intercepts_fortran_descriptor_bindings_that_call_pmpi() {
    let directory = TestDirectory::default();
    // The GOT entry is writable and lazily bound in the first case, and read-only in the second.
    for link_flags in [
        ["-Wl,-z,lazy", "-fplt"],
        ["-Wl,-z,now,-z,relro", "-fno-plt"],
    ] {
        let flags = [&["-shared", "-fPIC"], &link_flags[..]].concat();
        let bindings = directory.compile("mpicc", "descriptor_bindings.c", &flags);
        let flags = [bindings.to_str().unwrap(), "-w"];
        let program = directory.compile("mpif90", "descriptors.F90", &flags);
        let output = add_exec_arguments(
            &mut directory.mpirun(2),
            &["--force=bcast=direct"],
            &program,
        )
        .assert_success();
        assert_eq!(
            count_calls(&output, "bcast", "direct"),
            2,
            "{}",
            output.stderr
        );
    }
}

#[test]
fn exec_rejects_a_program_on_the_standard_abi_with_usable_advice() {
    let directory = TestDirectory::default();
    directory.write("abi.c", "int PMPI_Comm_rank(void) { return 0; }");
    (directory.command("cc"))
        .args(["-shared", "-fPIC", "abi.c", "-o", "libmpi_abi.so.1"])
        .assert_success();
    let output = (directory.colltune("exec -- true"))
        .env("LD_PRELOAD", directory.path().join("libmpi_abi.so.1"))
        .assert_failure_contains(&["standard ABI is not supported", "native mpicc"]);
    assert!(!output.stderr.contains("MPICC"), "{}", output.stderr);
}

#[test]
fn copy_of_the_program_finds_the_installed_runtime() {
    let directory = TestDirectory::default();
    (directory.command(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/install")))
        .arg(Path::new(COLLTUNE).parent().unwrap())
        .args(["prefix", "1.0"])
        .assert_success();
    let copy_program = |source: &Path| -> Command {
        // A file that this process wrote could still be open in a child of another test's thread.
        (directory.command("install"))
            .arg("-D")
            .arg(source)
            .arg("node/tmp/colltune")
            .assert_success();
        let mut command = directory.command(directory.path().join("node/tmp/colltune"));
        command
            .args(["exec", "/bin/sh", "-c", "echo $LD_PRELOAD"])
            .env("PATH", "");
        command
    };
    let installed_directory = directory.path().join("prefix/bin");
    let expected_path = "prefix/lib/libcolltune_preload.so";
    let output = copy_program(&installed_directory.join("colltune")).assert_success();
    assert!(output.stdout.contains(expected_path), "{}", output.stdout);

    let mut uninstalled_copy = copy_program(Path::new(COLLTUNE));
    uninstalled_copy.assert_failure_contains(&["COLLTUNE_RUNTIME", "make install"]);
    let output = uninstalled_copy
        .env("PATH", installed_directory)
        .assert_success();
    assert!(output.stdout.contains(expected_path), "{}", output.stdout);
}

/// Writes `table.json`, with one allreduce rule for each ranking, 1 KiB apart.
fn write_table(directory: &TestDirectory, rankings: &[&[&str]]) {
    let mut table = make_table(2);
    let mut layouts = table.collectives.remove("allreduce").unwrap();
    let sizes = (0..).step_by(1024);
    layouts[0].rules = sizes
        .zip(rankings)
        .map(|(size, names)| Rule::new(size, names))
        .collect();
    table.collectives = [("allreduce".into(), layouts)].into();
    table.write(&directory.path().join("table.json")).unwrap();
}

#[test]
fn unknown_algorithm_in_a_table_causes_one_message() {
    let directory = TestDirectory::default();
    write_table(
        &directory,
        &[&["openmpi/ring", "drect", "ring"], &["drect"]],
    );
    let program = compile_allreduce(&directory, "plain", &[]);
    let output = add_exec_arguments(&mut directory.mpirun(2), &["--table=table.json"], &program)
        .assert_success();
    assert_eq!(
        output.stderr.matches("`drect`").count(),
        1,
        "{}",
        output.stderr
    );
    assert!(output.stderr.contains("`direct`") && !output.stderr.contains("openmpi/"));
    assert_eq!(count_calls(&output, "allreduce", "ring"), 1);
}

#[test]
fn select_explains_what_the_runtime_runs() {
    let directory = TestDirectory::default();
    let cases: [(&[&str], &str); 5] = [
        (&["openmpi/ring"], "runs `default`, since only an export"),
        (
            &["openmpi/ring", "direct"],
            "runs `direct`, since only an export",
        ),
        (
            &["drect", "direct"],
            "runs `direct`, since the first choice is invalid",
        ),
        (&["prr", "direct"], "skewed arrivals, or else `direct`\n"),
        (&["direct", "prr"], "runs `direct`\n"),
    ];
    write_table(&directory, &cases.map(|(ranking, _)| ranking));
    for (index, (ranking, expected_text)) in cases.into_iter().enumerate() {
        let arguments = format!(
            "select table.json --collective allreduce --nodes 1 --ranks 2 --bytes {} --explain",
            index * 1024 + 8
        );
        let stdout = directory.colltune(&arguments).assert_success().stdout;
        assert!(
            stdout.starts_with(ranking[0]) && stdout.contains(expected_text),
            "{stdout}"
        );
    }
}
