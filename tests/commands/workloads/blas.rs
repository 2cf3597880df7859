//! Tests of the BLAS workload on MPI ranks.

use std::fs;

use colltune::model::results::{self, Status};
use itertools::Itertools;

use super::{ComputeRow, RUN_COMMAND, create_suite_directory};
use crate::campaign::hang_injection::count_rows_per_job;
use crate::support::testbed::Testbed;
use crate::support::{CommandAssert, TestDirectory};

const BASE_SUITE: &str = "ranks_per_node = 2\nmax_repetitions = 3\nenergy = false\n";
const PEAK_RATES_SECTION: &str = "[blas]\npeak_gflops = 1000\nbandwidth = '1000GB/s'\n";

fn find_reference_blas() -> String {
    let directories = fs::read_dir("/usr/lib").unwrap().flatten();
    let mut paths = directories.map(|directory| directory.path().join("blas/libblas.so.3"));
    let path = paths.find(|path| path.exists()).expect("libblas3");
    path.display().to_string()
}

fn create_faulty_blas_suite(suite: &str) -> TestDirectory {
    let directory = create_suite_directory(&format!(
        "{suite}\n{PEAK_RATES_SECTION}library = './faulty_blas'"
    ));
    directory.compile("mpicc", "faulty_blas.c", &["-shared", "-fPIC"]);
    directory
}

#[test]
fn blas_validates_every_routine_and_layout_in_two_libraries() {
    for library in ["libopenblas.so.0".to_owned(), find_reference_blas()] {
        let sizes = "level1 = 1001\nlevel2 = 37\nlevel3 = 21\npadding = [0, 3]";
        let directory = create_suite_directory(&format!(
            "{BASE_SUITE}workloads = 'blas'\n{PEAK_RATES_SECTION}{sizes}"
        ));
        directory.write("site.toml", format!("kind = 'local'\nblas = '{library}'"));
        let run = format!("{RUN_COMMAND} --site site.toml");
        let stdout = directory.colltune(&run).assert_success().stdout;

        let rows = ComputeRow::read_all(&directory);
        assert_eq!(rows.len(), 34);
        for row in &rows {
            assert!(row.get_text("ran_on").starts_with(&library), "{row:?}");
            assert!(row.get_number("error") < 1e-12, "{row:?}");
            assert!(
                (1e-9..1.0).contains(&row.get_number("efficiency")),
                "{row:?}"
            );
        }
        let routines = rows.iter().into_group_map_by(|row| row.get_text("routine"));
        assert_eq!(routines.len(), 11);
        for (routine, layouts) in routines {
            let best = layouts
                .iter()
                .filter(|row| row.get_text("is_best") == "true");
            let best = best.exactly_one().ok().unwrap();
            assert!(
                (layouts.iter()).all(|row| row.get_number("gflops") <= best.get_number("gflops"))
            );
            let line = stdout.lines().find(|line| line.contains(routine)).unwrap();
            assert!(
                line.contains(&format!(" {} ", best.get_text("variant"))),
                "{line}"
            );
        }

        fs::remove_file(directory.path().join("out/compute.csv")).unwrap();
        assert_eq!(directory.colltune(&run).assert_success().stdout, stdout);
        assert_eq!(ComputeRow::read_all(&directory).len(), 34);
        assert_eq!(count_rows_per_job(&directory, "out"), [34]);
    }
}

#[test]
fn blas_roofline_identifies_the_bottleneck() {
    let workloads = "workloads = ['blas:ddot:512', 'blas:dsyrk:200']";
    let directory =
        create_suite_directory(&format!("{BASE_SUITE}{workloads}\n[blas]\npadding = 0"));
    (directory
        .colltune(RUN_COMMAND)
        .env("COLLTUNE_BLAS", find_reference_blas()))
    .assert_success();
    let rows = ComputeRow::read_all(&directory);
    assert_eq!(rows.len(), 3);
    for row in &rows {
        let bound = row.get_number("bound_gflops");
        assert!(
            bound > 0.0 && bound <= row.get_number("peak_gflops"),
            "{row:?}"
        );
    }
    // In a debug build the microbenchmarks do not reach the hardware limits.
    if !cfg!(debug_assertions) {
        let limits = rows.iter().map(|row| row.get_text("limit")).collect_vec();
        assert_eq!(limits, ["L1", "arithmetic", "arithmetic"]);
        assert!(rows.iter().all(|row| row.get_number("efficiency") < 1.0));
    }
}

#[test]
fn blas_fails_on_incorrect_element_but_not_on_missing_routine() {
    let workloads = "workloads = ['blas:daxpy:999', 'blas:ddot:999', 'blas:dscal:999']";
    let directory = create_faulty_blas_suite(&format!("{BASE_SUITE}{workloads}"));
    (directory.colltune(RUN_COMMAND)).assert_failure_contains(&[
        "1 of 3",
        "dscal",
        "differs from the reference",
    ]);
    let rows = ComputeRow::read_all(&directory);
    let statuses = rows
        .iter()
        .map(|row| (row.get_text("status"), row.get_text("gflops").is_empty()));
    assert_eq!(
        statuses.collect_vec(),
        [("ok", false), ("unsupported", true), ("wrong", true)]
    );
}

#[test]
fn blas_run_can_be_retried_after_missing_library() {
    let directory = create_suite_directory(&format!(
        "{BASE_SUITE}workloads = 'blas:ddot:9'\n{PEAK_RATES_SECTION}"
    ));
    (directory
        .colltune(RUN_COMMAND)
        .env("COLLTUNE_BLAS", "libabsent.so"))
    .assert_failure_contains(&["cannot load the BLAS library libabsent.so"]);
    directory.colltune(RUN_COMMAND).assert_success();
    assert_eq!(ComputeRow::read_all(&directory)[0].get_text("status"), "ok");
}

#[test]
#[ignore = "needs root"]
fn blas_reports_slow_node_and_replays_its_delay_as_skew() {
    let testbed = Testbed::start(3);
    let directory = create_faulty_blas_suite(
        "nodes = 3\nranks_per_node = 1\nmax_repetitions = 5\nenergy = false\ntime_cap = '2s'\n\
         workloads = 'blas:daxpy:8'\narrivals = 'blas:daxpy:8'\n\
         collectives = 'allreduce'\nalgorithms = ['default', 'ring']\nbytes = 1024",
    );
    let mut run = testbed.colltune(&directory, &format!("{RUN_COMMAND} --site slurm"));
    let stdout = run.env("SLOW_HOST", "n2").assert_success().stdout;
    assert!(stdout.contains("  n2 took"), "{stdout}");
    assert!(
        ComputeRow::read_all(&directory)[0]
            .get_text("slow_nodes")
            .contains("n2")
    );

    let rows = results::read(&directory.path().join("out/results.csv")).unwrap();
    let skewed = rows
        .iter()
        .filter(|row| row.task.cell.arrival == "blas:daxpy:8");
    assert_eq!(skewed.clone().count(), 2);
    for row in skewed {
        assert_eq!(row.status, Status::Ok);
        assert!(row.skew_us > Some(25e3), "{row:?}");
    }
    (directory.colltune("fit out/results.csv --out table.json")).assert_success();
    let table = directory.read("table.json");
    assert!(
        table.contains("allreduce") && !table.contains("plain"),
        "{table}"
    );
}
