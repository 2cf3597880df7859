//! Tests valid and invalid suite and site files.

use colltune::collectives::layout::LayoutSize;
use colltune::harness::suite::BUILTIN_SUITES;
use itertools::Itertools;

use super::{assert_complete, assert_prints, read_rows};
use crate::support::{CommandAssert, TestDirectory};

#[test]
fn suite_expands_to_the_cartesian_product_of_its_lists() {
    let directory = TestDirectory::default();
    directory.write(
        "suite.toml",
        r#"collectives = ["AllReduce", "barrier"]
           algorithms = ["default", "torus2d:columns=2"]
           nodes = { from = 4, to = 8 }
           layouts = [{ nodes = 3, ranks_per_node = 2, ranks = 4 }, "4x1"]
           bytes = ["4k", 4096, "1 MiB"]
           datatype = "double"
           arrivals = ["balanced", "One_Late:1 ms"]"#,
    );
    directory
        .colltune("run suite.toml --site switch --out out")
        .assert_success();
    let rows = assert_complete(&directory, "out", 3 * 2 * (2 * 2 + 1));
    let cells = rows.iter().map(|row| &row.task.cell);
    let uneven = LayoutSize {
        node_count: 3,
        ranks_per_node: 2,
        rank_count: 4,
    };
    let layouts = cells.clone().map(|cell| cell.layout).unique().collect_vec();
    assert_eq!(
        layouts,
        [uneven, LayoutSize::uniform(4, 1), LayoutSize::uniform(8, 1)]
    );
    let payloads = cells
        .clone()
        .map(|cell| (cell.bytes, cell.datatype.as_str()))
        .unique();
    assert_eq!(
        payloads.collect_vec(),
        [(4096, "double"), (1 << 20, "double"), (0, "")]
    );
    let arrivals = cells.map(|cell| cell.arrival.as_str()).unique();
    assert_eq!(arrivals.collect_vec(), ["balanced", "one-late:1ms"]);
}

#[test]
fn suite_sweeps_the_parameters_of_a_bare_algorithm_name() {
    let directory = TestDirectory::default();
    directory.write(
        "suite.toml",
        "collectives = 'allreduce'\nalgorithms = 'ring'\nnodes = 4\nbytes = '4MiB'",
    );
    directory
        .colltune("run suite.toml --site switch --out out")
        .assert_success();
    let names = read_rows(&directory, "out")
        .into_iter()
        .map(|row| row.task.algorithm)
        .collect_vec();
    assert_eq!(names[0], "ring");
    assert!(
        names.len() > 1
            && names[1..]
                .iter()
                .all(|name| name.starts_with("ring:segment=")),
        "{names:?}"
    );
}

#[test]
fn suite_error_names_the_line_and_the_closest_name() {
    let directory = TestDirectory::default();
    for (invalid_text, expected_fragments) in [
        (
            "colectives = 'bcast'",
            ["line 2", "did you mean `collectives`"],
        ),
        (
            "collectives = [\n\"bcast\",\n\"alreduce\"]",
            ["line 4", "did you mean `allreduce`"],
        ),
        (
            "algorithms = [\"default\",\n\"rnig\"]",
            ["line 3", "did you mean `ring`"],
        ),
        (
            "algorithms = 'defualt'",
            ["line 2", "did you mean `default`"],
        ),
        (
            "algorithms = 'ring:segmnet=8k'",
            ["line 2", "did you mean `segment`"],
        ),
        ("bytes = [8,\n'4KiBs']", ["line 3", "did you mean `KiB`"]),
        (
            "bytes = { from = 8, too = 64 }",
            ["line 2", "did you mean `to`"],
        ),
        (
            "bytes = { from = 8, to = 64, factor = 1 }",
            ["line 2", "more than 1"],
        ),
        (
            "arrivals = 'one-lat:5ms'",
            ["line 2", "did you mean `one-late`"],
        ),
        ("op = 'band'", ["line 2", "`band` on `float`"]),
        ("nodes = [0]", ["line 2", "from 1 to"]),
        ("nodes = []", ["line 2", "empty"]),
        ("nodes = 9000", ["line 2", "9000"]),
        (
            "layouts = { nodes = 2, ranks_per_node = 4, ranks = 3 }",
            ["line 2", "5 to 8 ranks"],
        ),
        ("precision = 5", ["line 2", "between 0 and 1"]),
        (
            "min_repetitions = 9\nmax_repetitions = 3",
            ["line 2", "`max_repetitions`"],
        ),
        ("max_time = '2d'", ["line 2", "`max_time` must be"]),
        ("algorithms = ['ring',\n'rnig']", ["line 3", "`ring`"]),
        ("nodes = [4", ["line 2", "suite.toml"]),
    ] {
        directory.write("suite.toml", format!("# A title\n{invalid_text}"));
        directory
            .colltune("run suite.toml --site nurion --out out")
            .assert_failure_contains(&expected_fragments);
        assert!(!directory.path().join("out").exists(), "{invalid_text}");
    }
}

#[test]
fn site_error_names_the_line_and_the_closest_name() {
    let directory = TestDirectory::default();
    for (site, expected_fragments) in [
        ("[network]\nshape = 'switch'", ["site.toml", "`kind`"]),
        ("kind = 'slrum'", ["line 1", "did you mean `slurm`"]),
        (
            "kind = 'slurm'\nacount = 'a'",
            ["line 2", "did you mean `account`"],
        ),
        ("kind = 'pbs'\naccount = \"a\\nid\"", ["line 2", "one word"]),
        (
            "kind = 'pbs'\noptions = [\"-m n\\nid\"]",
            ["line 2", "single line"],
        ),
        (
            "kind = 'local'\ntopology = 'none.json'",
            ["line 2", "none.json"],
        ),
    ] {
        directory.write("site.toml", site);
        directory
            .colltune("run quick --site site.toml --out out")
            .assert_failure_contains(&expected_fragments);
    }
    directory
        .colltune("run quick --site nurino --out out")
        .assert_failure_contains(&["did you mean `nurion`"]);
    directory
        .colltune("run quik --site nurion --out out")
        .assert_failure_contains(&["did you mean `quick`"]);
}

#[test]
fn dry_run_plans_every_builtin_suite() {
    let directory = TestDirectory::default();
    for (name, text) in BUILTIN_SUITES {
        let site = match text.contains("workloads") {
            true if cfg!(feature = "mpi") => "local",
            true => continue,
            false => "switch",
        };
        let dry_run = format!("run {name} --site {site} --out out --dry-run");
        assert_prints(directory.colltune(&dry_run), &["Expected to use"]);
    }
    assert_prints(
        directory.colltune("tune --site switch --out out --dry-run"),
        &["Remaining:"],
    );
    assert!(!directory.path().join("out").exists());
}

#[test]
fn suite_accepts_mpi_function_names_and_non_utf8_comments() {
    let directory = TestDirectory::default();
    let suite =
        b"# 5 \xb5s\ncollectives = 'MPI_Bcast'\nalgorithms = 'default'\nnodes = 2\nbytes = 8";
    directory.write("suite.toml", suite);
    (directory.colltune("run suite.toml --site switch --out out")).assert_success();
    assert!(
        directory
            .read("out/results.csv")
            .contains("\nbcast,default,2,")
    );
}

#[cfg(feature = "mpi")]
#[test]
fn job_script_has_no_crlf_from_site_or_template() {
    let directory = TestDirectory::default();
    let site = "kind = 'slurm'\r\ntemplate = 'mine.j2'\r\nsetup = \'\'\'\r\nA=1\r\nB=2\'\'\'\r\n";
    directory.write("site.toml", site);
    directory.write("mine.j2", "#!/bin/sh\r\n{{ setup }}\r\n{{ command }}\r\n");
    let mut dry_run = directory.colltune("run quick --site site.toml --out out --dry-run");
    // Without a configuration, Slurm's commands would look for a controller on the network.
    dry_run.env("SLURM_CONF", directory.write("slurm.conf", ""));
    let stdout = assert_prints(dry_run, &["#!/bin/sh\nA=1\nB=2\n"]);
    assert!(!stdout.contains('\r'), "{stdout:?}");
}

#[cfg(feature = "mpi")]
#[test]
fn run_rejects_excessive_ranks_per_node() {
    let directory = TestDirectory::default();
    directory.write("suite.toml", "ranks_per_node = 100000\nbytes = 8");
    (directory.colltune("run suite.toml --out out --dry-run"))
        .assert_failure_contains(&["suite.toml", "`ranks_per_node` may be at most"]);
}
