//! Tests of unmodified programs under `colltune exec`, and of the Rust API.

#![cfg(feature = "mpi")]

mod lifecycle;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use colltune::collectives::algorithms::{RequiredContext, list_families};
use colltune::collectives::collective::Collective;
use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::{LayoutRules, Rule, Source, Table};
use colltune::model::results::{Row, Status};
use colltune::runtime::library::{Library, LibraryFamily};

use crate::support::testbed::Testbed;
use crate::support::{COLLTUNE, CapturedOutput, CommandAssert, TestDirectory};

fn compile_conformance(directory: &TestDirectory) -> PathBuf {
    directory.compile("mpicc", "conformance.c", &["-O1", "-pthread"])
}

/// `--force` options for the algorithm at `index` of each collective, modulo its algorithm count.
/// Index 0 is `direct`.
fn make_force_options(index: usize) -> Vec<String> {
    let make_option = |&collective: &Collective| {
        let families = list_families(collective)
            .filter(|family| family.required_context == RequiredContext::None);
        let name = &families
            .collect::<Vec<_>>()
            .into_iter()
            .cycle()
            .nth(index)
            .unwrap()
            .name;
        format!("--force={collective}={name}")
    };
    Collective::ALL.iter().map(make_option).collect()
}

/// A table that selects `direct` below 1 KiB on one node, and the library otherwise.
fn make_table(rank_count: u32) -> Table {
    let mut table = Table::new(Library::get_linked().unwrap().to_string(), Source::Measured);
    for collective in Collective::ALL {
        let rules = vec![
            Rule::new(0, &["openmpi/ring", "unknown-algorithm", "direct"]),
            Rule::new(1024, &[]),
        ];
        let layout = LayoutRules {
            layout_size: LayoutSize::uniform(1, rank_count),
            is_measured: true,
            rules,
        };
        table
            .collectives
            .insert(collective.to_string(), vec![layout]);
    }
    table
}

/// Adds `colltune exec --stats OPTIONS -- PROGRAM`.
fn add_exec_arguments<'a>(
    launcher: &'a mut Command,
    options: &[impl AsRef<str>],
    program: &Path,
) -> &'a mut Command {
    let options = options.iter().map(AsRef::as_ref);
    launcher
        .args([COLLTUNE, "exec", "--stats"])
        .args(options)
        .arg("--")
        .arg(program)
}

/// The number of calls that `--stats` reports for `collective` and `algorithm`.
pub fn count_calls(output: &CapturedOutput, collective: &str, algorithm: &str) -> u32 {
    let mut rows = output
        .stderr
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|row| row.len() == 3 && row[..2] == [collective, algorithm]);
    row.map_or(0, |row| row[2].parse().unwrap())
}

#[track_caller]
fn assert_all_direct(output: &CapturedOutput) {
    for collective in Collective::ALL {
        assert!(
            count_calls(output, collective.name(), "direct") > 0,
            "{collective}: {}",
            output.stderr
        );
    }
}

#[track_caller]
fn assert_falls_back_once(output: &CapturedOutput, cause: &str) {
    let messages: Vec<_> = output
        .stderr
        .lines()
        .filter(|line| line.contains("using the MPI library"))
        .collect();
    assert!(
        matches!(messages[..], [message] if message.contains(cause)),
        "{}",
        output.stderr
    );
    assert!(output.stdout.contains("passed") && !output.stderr.contains(" direct "));
}

#[test]
fn exec_matches_the_library_on_legal_calls() {
    let directory = TestDirectory::default();
    let program = compile_conformance(&directory);
    for (rank_count, cases) in [
        (3, ["results", "types", "operators"]),
        (2, ["threads", "communicators", "point-to-point"]),
    ] {
        let output = add_exec_arguments(
            directory.mpirun(rank_count).env("GARBAGE", "1"),
            &make_force_options(0),
            &program,
        )
        .args(cases)
        .assert_success();
        assert_eq!(output.stdout.matches("passed").count(), 3);
        assert_all_direct(&output);
    }
}

#[test]
#[ignore = "needs root"]
fn exec_is_correct_on_unevenly_filled_hosts() {
    let directory = TestDirectory::default();
    let program = compile_conformance(&directory);
    let families = |&collective| {
        list_families(collective)
            .filter(|family| family.required_context == RequiredContext::None)
            .count()
    };
    // Each launch takes a second, so this samples the algorithms; the next test covers all of them.
    for index in (0..Collective::ALL.iter().map(families).max().unwrap()).step_by(7) {
        let mut launcher = directory.mpirun_in_namespaces(4, "hostname host$((rank % 3))");
        let output = add_exec_arguments(&mut launcher, &make_force_options(index), &program)
            .args(["results", "point-to-point"])
            .assert_success();
        assert!(output.stderr.contains("3x2 (4 ranks)"), "{}", output.stderr);
        assert!(
            !output.stderr.contains("using the MPI library"),
            "{}",
            output.stderr
        );
    }
}

#[test]
#[ignore = "needs root"]
fn engine_runs_every_algorithm_correctly_on_an_uneven_cluster() {
    let testbed = Testbed::start_with(3, "10gbit", 0);
    let directory = TestDirectory::default();
    let families = || {
        let families = Collective::ALL
            .iter()
            .flat_map(|&collective| list_families(collective));
        families.filter(|family| family.required_context == RequiredContext::None)
    };
    let names: BTreeSet<_> = families().map(|family| &family.name).collect();
    let suite = format!(
        "algorithms = {:?}
        layouts = [{{ nodes = 3, ranks_per_node = 2, ranks = 5 }}]
        bytes = [12, 70004]
        min_repetitions = 1
        max_repetitions = 1
        energy = false",
        Vec::from_iter(names)
    );
    directory.write("all.toml", suite);
    let script = "salloc --quiet --exclusive --nodes=3 $COLLTUNE run all.toml --out all";
    testbed.shell(&directory, script).assert_success();
    let rows = colltune::model::results::read(&directory.path().join("all/results.csv")).unwrap();
    for row in &rows {
        assert_eq!(row.status, Status::Ok, "{:?}", row.task);
    }
    for family in families() {
        let is_family_row = |row: &Row| {
            row.task.cell.subject.name() == family.collective.name()
                && row.task.algorithm.family_name() == family.name
        };
        assert!(
            rows.iter().any(is_family_row),
            "{} {}",
            family.collective,
            family.name
        );
    }
}

fn assert_edge_cases_pass(directory: &TestDirectory, mut launcher: Command, cases: &[&str]) {
    let program = directory.compile("mpicc", "edge_cases.c", &[]);
    let output = add_exec_arguments(&mut launcher, &make_force_options(0), &program)
        .args(cases)
        .assert_success();
    assert_eq!(output.stdout.matches("passed").count(), cases.len());
    assert!(count_calls(&output, "allreduce", "direct") > 0);
}

#[test]
#[ignore = "needs root"]
fn exec_supports_collectives_in_callbacks_and_with_pending_requests() {
    let directory = TestDirectory::default();
    let cases = ["duplication", "callbacks", "polling", "finalize"];
    assert_edge_cases_pass(&directory, directory.mpirun(2), &cases);
    let launcher = directory.mpirun_in_namespaces(2, "hostname host$rank");
    assert_edge_cases_pass(&directory, launcher, &cases);
}

#[test]
fn predictor_and_recorder_start_during_a_pending_comm_idup() {
    let directory = TestDirectory::default();
    let program = directory.compile("mpicc", "edge_cases.c", &[]);
    let options = ["--force=allreduce=prr", "--record-arrivals=trace.json"];
    let output = add_exec_arguments(&mut directory.mpirun(2), &options, &program)
        .args(["duplication", "callbacks", "finalize"])
        .assert_success();
    assert_eq!(output.stdout.matches("passed").count(), 3);
    assert!(count_calls(&output, "allreduce", "prr") > 0);
    assert!(directory.read("trace.json").contains("allreduce"));
}

#[test]
fn stats_include_calls_made_during_finalize() {
    let directory = TestDirectory::default();
    let program = directory.compile("mpicc", "edge_cases.c", &[]);
    let output = add_exec_arguments(&mut directory.mpirun(2), &make_force_options(0), &program)
        .arg("finalize")
        .assert_success();
    assert_eq!(count_calls(&output, "allreduce", "direct"), 2);
}

#[test]
fn exec_forwards_init_and_finalize_to_a_preloaded_profiler() {
    let directory = TestDirectory::default();
    let profiler = directory.compile("mpicc", "profiler.c", &["-shared", "-fPIC"]);
    let program = directory.compile("mpicc", "edge_cases.c", &[]);
    let mut launcher = directory.mpirun(2);
    launcher.args(["env", &format!("LD_PRELOAD={}", profiler.display())]);
    let output = add_exec_arguments(&mut launcher, &make_force_options(0), &program)
        .arg("finalize")
        .assert_success();
    assert_eq!(output.stdout.matches("profiler started").count(), 2);
    assert_eq!(output.stdout.matches("profiler ended").count(), 2);
    assert_eq!(count_calls(&output, "allreduce", "direct"), 2);
}

#[test]
fn exec_supports_thousands_of_communicators_and_comm_spawn() {
    let directory = TestDirectory::default();
    // Debian's MPICH cannot spawn.
    let cases = match Library::get_linked().unwrap().family {
        LibraryFamily::OpenMpi => &["spawn", "many-communicators"][..],
        _ => &["many-communicators"],
    };
    assert_edge_cases_pass(&directory, directory.mpirun(2), cases);
}

#[test]
#[ignore = "needs root"]
fn exec_isolates_inter_node_messages_of_concurrent_threads() {
    let directory = TestDirectory::default();
    let mut launcher = directory.mpirun_in_namespaces(2, "hostname host$rank");
    let output = add_exec_arguments(
        &mut launcher,
        &make_force_options(0),
        &compile_conformance(&directory),
    )
    .args(["threads", "communicators"])
    .assert_success();
    assert_eq!(output.stdout.matches("passed").count(), 2);
    assert_all_direct(&output);
}

#[test]
#[ignore = "needs root"]
fn exec_transfers_buffers_over_2_gib_between_hosts() {
    let directory = TestDirectory::default();
    let mut launcher = directory.mpirun_in_namespaces(2, "hostname host$rank");
    let options = [
        "--force=bcast=direct",
        "--force=allreduce=ring:segment=1MiB",
    ];
    let output = add_exec_arguments(&mut launcher, &options, &compile_conformance(&directory))
        .arg("large")
        .assert_success();
    assert_eq!(count_calls(&output, "bcast", "direct"), 1);
    assert!(output.stdout.contains("large passed"));
}

#[test]
fn exec_selects_by_size_and_writes_a_stats_suite() {
    let directory = TestDirectory::default();
    make_table(2)
        .write(&directory.path().join("table.json"))
        .unwrap();
    let options = ["--table=table.json", "--stats-suite=hot.toml"];
    let output = add_exec_arguments(
        &mut directory.mpirun(2),
        &options,
        &compile_conformance(&directory),
    )
    .arg("results")
    .assert_success();
    // Each of seven counts is used three times, and four of them are between 1 B and 1 KiB.
    assert_eq!(count_calls(&output, "bcast", "direct"), 12);
    assert_eq!(count_calls(&output, "bcast", "default"), 9);
    let suite = colltune::harness::suite::Suite::load(&directory.path().join("hot.toml")).unwrap();
    assert!(suite.collectives.contains(&"alltoall".into()));
    assert!(directory.read("hot.toml").contains("280004"));
}

#[test]
fn exec_uses_the_library_beyond_the_extrapolation_limit() {
    let directory = TestDirectory::default();
    make_table(128)
        .write(&directory.path().join("table.json"))
        .unwrap();
    let output = add_exec_arguments(
        &mut directory.mpirun(2),
        &["--table=table.json"],
        &compile_conformance(&directory),
    )
    .arg("results")
    .assert_success();
    assert_eq!(count_calls(&output, "bcast", "default"), 21);
}

#[test]
fn exec_falls_back_with_one_message_on_an_unusable_table() {
    let directory = TestDirectory::default();
    let program = compile_conformance(&directory);
    let make_json = |change: fn(&mut Table)| {
        let mut table = make_table(2);
        change(&mut table);
        table.to_json().unwrap()
    };
    directory.write("good.json", make_json(|_| ()));
    directory.write("truncated.json", &make_json(|_| ())[..200]);
    directory.write(
        "foreign.json",
        make_json(|table| table.library = "Intel MPI 2021.1".into()),
    );
    directory.write(
        "simulated.json",
        make_json(|table| table.source = Source::Simulated),
    );
    directory.write(
        "other.json",
        make_json(|table| drop(table.collectives.pop_first())),
    );
    for (first, second, cause) in [
        ("missing", "missing", "missing.json"),
        (
            "truncated",
            "truncated",
            "truncated.json is not a valid table",
        ),
        ("foreign", "foreign", "made on Intel MPI"),
        ("simulated", "simulated", "--allow-simulated"),
        ("good", "other", "same table"),
        ("good", "missing", "same table"),
    ] {
        let mut launcher = directory.mpirun(1);
        add_exec_arguments(&mut launcher, &[format!("--table={first}.json")], &program)
            .args(["types", ":", "-np", "1"]);
        add_exec_arguments(&mut launcher, &[format!("--table={second}.json")], &program)
            .arg("types");
        assert_falls_back_once(&launcher.assert_success(), cause);
    }
}

#[test]
#[ignore = "needs root"]
fn exec_falls_back_with_one_message_on_a_full_dev_shm() {
    let directory = TestDirectory::default();
    let mut launcher = directory.mpirun(2);
    add_exec_arguments(
        &mut launcher,
        &make_force_options(0),
        &compile_conformance(&directory),
    )
    .arg("types");
    let mut unshare_command = directory.command("unshare");
    let script = "mount -t tmpfs -o size=300k tmpfs /dev/shm && exec \"$@\"";
    unshare_command
        .args(["--mount", "sh", "-c", script, "sh"])
        .arg(launcher.get_program())
        .args(launcher.get_args());
    unshare_command.envs(
        launcher
            .get_envs()
            .map(|(name, value)| (name, value.unwrap())),
    );
    // Keep the MPI libraries themselves from using /dev/shm.
    unshare_command.envs([
        ("OMPI_MCA_btl_vader_backing_directory", "/tmp"),
        ("UCX_TLS", "sysv,self"),
        ("MPIR_CVAR_NOLOCAL", "1"),
    ]);
    assert_falls_back_once(&unshare_command.assert_success(), "/dev/shm");
}

#[test]
fn exec_intercepts_all_three_fortran_bindings() {
    let directory = TestDirectory::default();
    for binding in ["-DHEADER", "-DMODULE", "-DF08"] {
        let program = directory.compile(
            "mpif90",
            "collectives.F90",
            &[binding, "-fallow-argument-mismatch", "-w"],
        );
        let output = add_exec_arguments(&mut directory.mpirun(2), &make_force_options(0), &program)
            .assert_success();
        assert_all_direct(&output);
        assert_eq!(count_calls(&output, "scan", "default"), 1, "{binding}");
    }
}

#[test]
fn exec_intercepts_fortran_loaded_with_rtld_local() {
    let directory = TestDirectory::default();
    let flags = [
        "-DHEADER",
        "-fallow-argument-mismatch",
        "-w",
        "-shared",
        "-fPIC",
    ];
    let library = directory.compile("mpif90", "collectives.F90", &flags);
    let loader = directory.compile("mpicc", "dlopen_main.c", &["-ldl"]);
    assert_all_direct(
        &add_exec_arguments(&mut directory.mpirun(2), &make_force_options(0), &loader)
            .arg(library)
            .assert_success(),
    );
}

#[test]
fn engine_never_dereferences_a_device_buffer() {
    let directory = TestDirectory::default();
    for driver in ["-DCUDA", "-DHIP"] {
        let program =
            directory.compile("mpicc", "device_buffers.c", &[driver, "-rdynamic", "-ldl"]);
        let output = add_exec_arguments(&mut directory.mpirun(2), &make_force_options(0), &program)
            .assert_success();
        assert_eq!(count_calls(&output, "allreduce", "direct"), 2, "{driver}");
        assert_eq!(count_calls(&output, "bcast", "direct"), 4, "{driver}");
        assert_eq!(count_calls(&output, "bcast", "default"), 1, "{driver}");
    }
}

#[test]
#[ignore = "needs both Open MPI and MPICH"]
fn exec_rejects_a_program_built_on_another_mpi() {
    let is_open_mpi = Library::get_linked().unwrap().family == LibraryFamily::OpenMpi;
    let other_compiler = if is_open_mpi {
        "mpicc.mpich"
    } else {
        "mpicc.openmpi"
    };
    let directory = TestDirectory::default();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/conformance.c");
    directory
        .command(other_compiler)
        .args([source, "-pthread", "-o", "foreign"])
        .assert_success();
    directory
        .colltune("exec -- ./foreign")
        .assert_failure_contains(&["different MPI libraries", "MPICC"]);
}

#[test]
fn exec_rejects_invalid_force_options_and_missing_programs() {
    let directory = TestDirectory::default();
    directory
        .colltune("exec --force allreduce=rnig -- true")
        .assert_failure_contains(&["allreduce=rnig", "`ring`"]);
    directory
        .colltune("exec --force ring -- true")
        .assert_failure_contains(&["COLLECTIVE=ALGORITHM"]);
    directory
        .colltune("exec -- ./absent")
        .assert_failure_contains(&["cannot run ./absent"]);
}

#[test]
fn tuned_example_is_correct_with_the_engine_and_the_library() {
    let directory = TestDirectory::default();
    let example = Path::new(COLLTUNE).with_file_name("examples/tuned");
    for measured_rank_count in [3, 128] {
        make_table(measured_rank_count)
            .write(&directory.path().join("table.json"))
            .unwrap();
        let output = directory
            .mpirun(3)
            .arg(&example)
            .arg("table.json")
            .assert_success();
        assert!(output.stdout.contains("right on 3 ranks"));
    }
}
