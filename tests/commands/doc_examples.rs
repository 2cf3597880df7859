//! Runs the `colltune` commands that the README and the manual show.

#![cfg(feature = "mpi")]

use std::fs;
use std::path::Path;

use itertools::Itertools;

use crate::support::testbed::Testbed;
use crate::support::{CommandAssert, TestDirectory};

const SUITE: &str = "collectives = ['allreduce']\nalgorithms = ['default', 'direct', 'ring']\nbytes = ['64B', '64KiB']\nmax_time = '5ms'\n";

/// The arguments of each command in a page's code blocks, in order.
fn extract_commands(page: &Path) -> Vec<String> {
    let mut is_fenced = false;
    let mut parse_command = |line: &str| {
        is_fenced ^= line.starts_with("```");
        let code = line
            .split(" #")
            .next()
            .filter(|_| is_fenced || line.starts_with("    "))?;
        let (before, arguments) = code.split_once("colltune ")?;
        let is_command = ["", "$"].contains(&before.trim()) || before.starts_with("mpirun");
        // Square brackets mark a synopsis.
        (is_command && !arguments.contains('[')).then(|| arguments.trim().to_owned())
    };
    fs::read_to_string(page)
        .unwrap()
        .lines()
        .filter_map(&mut parse_command)
        .collect()
}

/// Creates small versions of the input files that the manual's commands use.
fn create_doc_fixtures() -> TestDirectory {
    let directory = TestDirectory::default();
    directory.write(
        "suite.toml",
        format!("{SUITE}nodes = [2]\nranks_per_node = [1]"),
    );
    directory.write("local-suite.toml", SUITE);
    directory
        .colltune("tune local-suite.toml --out tuned")
        .assert_success();
    for copy in [
        "measured/results.csv",
        "before/results.csv",
        "after/results.csv",
    ] {
        directory.write(copy, directory.read("tuned/results.csv"));
    }
    directory.write(
        "wide.toml",
        "collectives = ['allreduce']\nnodes = [4, 16]\nbytes = [8, '4k', '64k', '1M']",
    );
    directory
        .colltune("run wide.toml --site switch --out wide")
        .assert_success();
    directory.write("results.csv", directory.read("wide/results.csv"));
    directory.write("table.json", directory.read("tuned/table.json"));
    let osu = "# OSU MPI Allreduce Latency Test v7.5\n# Size       Avg Latency(us)\n4  1.5\n";
    directory.write("osu-*.out", osu);
    directory.write(
        "ompi-collectives-tuning/output/allreduce/0_2ranks_run0.out",
        osu,
    );
    directory.write(
        "ompi-collectives-tuning/config",
        "number_of_cores_per_node : 2\n",
    );
    let limits = "peak_gflops = 1000\nbandwidth = '1TB/s'";
    let blas = format!("workloads = 'blas:dgemm:16'\nmax_time = '5ms'\n[blas]\n{limits}");
    directory.write("suites/blas.toml", blas);
    let ga = "workloads = 'ga:rastrigin'\n[ga]\npopulation = 32\nwork_items = 1";
    directory.write("suites/ga.toml", ga);
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let network = directory
        .command(root.join("tests/make-topology"))
        .args(["fat-tree", "3", "2", "2"])
        .assert_success();
    directory.write("net.json", network.stdout);
    directory
}

/// Substitutes local inputs for placeholders, and reduces the work of slow commands.
fn reduce_command_cost(command: &str) -> String {
    match command {
        "verify" => "verify --ranks 1-4".into(),
        _ => command
            .replace("tune --out", "tune local-suite.toml --out")
            // Only an export for the linked library can be verified.
            .replace("--export rules", "--export tuned/export")
            .replace("./your-program", "true")
            .replace("./program", "true"),
    }
}

#[test]
#[ignore = "needs root"]
fn documented_commands_succeed() {
    let testbed = Testbed::start(2);
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let pages = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = pages.filter(|page| page.extension().is_some_and(|extension| extension == "md"));
    let pages = pages.chain([root.join("README.md")]).sorted();
    let commands = pages
        .flat_map(|page| extract_commands(&page))
        .unique()
        .collect_vec();
    assert!(commands.len() > 15, "{commands:?}");

    let directory = create_doc_fixtures();
    for (index, command) in commands.iter().enumerate() {
        // Pages reuse a directory name for different campaigns.
        let command =
            reduce_command_cost(command).replace("--out run", &format!("--out run{index}"));
        match command.contains("slurm") {
            true => testbed.colltune(&directory, &command).assert_success(),
            false => directory.colltune(&command).assert_success(),
        };
    }
}
