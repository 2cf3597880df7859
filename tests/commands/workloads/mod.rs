//! Tests of the compute workloads.

#[cfg(feature = "mpi")]
mod blas;
#[cfg(feature = "mpi")]
mod ga;

use crate::campaign::create_suite_directory;
use crate::support::CommandAssert;

const RUN_COMMAND: &str = "run suite.toml --out out";

/// A row of `compute.csv`.
#[cfg(feature = "mpi")]
#[derive(Debug)]
struct ComputeRow(std::collections::HashMap<String, String>);

#[cfg(feature = "mpi")]
impl ComputeRow {
    fn read_all(directory: &crate::support::TestDirectory) -> Vec<Self> {
        let mut file = csv::Reader::from_path(directory.path().join("out/compute.csv")).unwrap();
        file.deserialize().map(|row| Self(row.unwrap())).collect()
    }

    fn get_text(&self, column: &str) -> &str {
        &self.0[column]
    }

    #[track_caller]
    fn get_number(&self, column: &str) -> f64 {
        self.get_text(column).parse().unwrap()
    }
}

#[test]
fn run_reports_line_and_cause_of_invalid_workload_keys() {
    for (suite, fragments) in [
        ("\nworkloads = 'blas:dgenm'", ["line 2", "`dgemm`"]),
        ("workloads = 'blaz'", ["line 1", "`blas`"]),
        ("workloads = 'blas:gemm:0'", ["line 1", "from 1 to"]),
        ("workloads = 'blas:gemm:big'", ["line 1", "not a size"]),
        ("arrivals = 'ga:rastrigen'", ["line 1", "`rastrigin`"]),
        ("workloads = 'ga:absent.cl'", ["line 1", "absent.cl"]),
        ("[blas]\nlevel4 = 3", ["line 2", "`level"]),
        ("[blas]\npeak_gflops = 3", ["suite.toml", "`bandwidth`"]),
        ("[ga]\nrange = [1, 1]", ["suite.toml", "`range`"]),
        ("[ga]\npopulation = 0", ["line 2", "from 1 to"]),
        ("workloads = 'blas'", ["suite.toml", "real ranks"]),
        ("arrivals = 'blas:dgemm'", ["suite.toml", "real ranks"]),
    ] {
        let run = format!("{RUN_COMMAND} --site switch");
        create_suite_directory(suite)
            .colltune(&run)
            .assert_failure_contains(&fragments);
    }
}
