//! Tests the `forest` algorithm in the simulator, in tables, in measurements and in the runtime.

use std::sync::Arc;

use colltune::collectives::collective::Collective;
use colltune::collectives::synthesis::Forest;
use colltune::collectives::topology::Topology;
use colltune::model::results::{self, Row};
use serde_json::json;

use super::make_topology;
use crate::support::{CommandAssert, TestDirectory};

const SIMULATED_SITE: &str = "kind = 'simulated'\n[network]\nshape = 'net.json'\nlatency = '1us'";

fn read_rows(directory: &TestDirectory, campaign: &str) -> Vec<Row> {
    results::read(&directory.path().join(campaign).join("results.csv")).unwrap()
}

fn get_max_bound_efficiency(rows: &[Row], collective: &str, family: &str) -> f64 {
    let matching_rows = rows.iter().filter(|row| {
        row.task.cell.subject.name() == collective && row.task.algorithm.starts_with(family)
    });
    let efficiencies = matching_rows.map(|row| row.bound_efficiency.expect(&row.note));
    efficiencies.reduce(f64::max).unwrap()
}

#[test]
fn forest_reaches_95_percent_of_the_bound_on_simulated_gpu_servers() {
    for topology_arguments in ["a100 2", "mi250 2"] {
        let directory = TestDirectory::default();
        make_topology(&directory, topology_arguments);
        directory.write("site.toml", SIMULATED_SITE);
        let suite = "collectives = ['allgather']\nbytes = ['128MiB']\n\
                     algorithms = ['default', 'forest:chunk=256KiB']";
        directory.write("suite.toml", suite);
        (directory.colltune("run suite.toml --site site.toml --out run")).assert_success();
        let rows = read_rows(&directory, "run");
        let efficiency = get_max_bound_efficiency(&rows, "allgather", "forest");
        assert!(
            (0.95..=1.0).contains(&efficiency),
            "{topology_arguments}: {efficiency}"
        );
        assert!(get_max_bound_efficiency(&rows, "allgather", "default") < 0.5);
    }
}

#[test]
fn fit_embeds_trees_for_every_collective_that_selects_forest() {
    let directory = TestDirectory::default();
    make_topology(&directory, "boxes 2 4");
    directory.write("site.toml", SIMULATED_SITE);
    let suite = "collectives = ['allgather', 'reduce_scatter', 'allreduce', 'bcast', 'reduce']\n\
                 algorithms = ['default', 'forest:chunk=32KiB']\nbytes = ['16MiB']";
    directory.write("suite.toml", suite);
    (directory.colltune("run suite.toml --site site.toml --out run")).assert_success();
    (directory.colltune("fit run/results.csv --out table.json")).assert_success();
    let table =
        colltune::collectives::table::Table::read(&directory.path().join("table.json")).unwrap();
    let mapped_forest = table.forests[0]
        .map_to_ranks(table.forests[0].hosts())
        .unwrap();
    let rows = read_rows(&directory, "run");
    for (name, layouts) in &table.collectives {
        let efficiency = get_max_bound_efficiency(&rows, name, "forest");
        assert!((0.8..=1.0).contains(&efficiency), "{name}: {efficiency}");
        let measured = layouts.iter().find(|layout| layout.is_measured).unwrap();
        assert!(measured.rules.last().unwrap().ranking[0].starts_with("forest"));
        assert!(mapped_forest.has_trees_for(
            colltune::collectives::synthesis::TreeStyle::Narrow,
            name.parse().unwrap(),
            5
        ));
    }
    assert_eq!(table.collectives.len(), 5);
}

fn synthesize_forest(topology_arguments: &str) -> Arc<Forest> {
    let directory = TestDirectory::default();
    make_topology(&directory, topology_arguments);
    let topology = Topology::read(&directory.path().join("net.json"), None).unwrap();
    Arc::new(Forest::synthesize(&topology, &[Collective::Allgather]).unwrap())
}

#[test]
fn map_to_ranks_requires_exactly_the_forest_hosts() {
    let forest = synthesize_forest("star 1 2 3");
    assert!(
        forest
            .map_to_ranks(&["n3", "N1.site", "n2", "n3"])
            .is_some()
    );
    assert!(forest.map_to_ranks(&["n1", "n2"]).is_none());
    assert!(forest.map_to_ranks(&["n1", "n2", "n4"]).is_none());
    assert!(forest.map_to_ranks(&["n1", "n2", "n3", "n4"]).is_none());
}

#[test]
fn forest_deserialization_rejects_corrupt_trees() {
    let forest = synthesize_forest("ring 3");
    let stored = serde_json::to_value(&forest).unwrap();
    assert_eq!(
        serde_json::from_value::<Forest>(stored.clone()).unwrap(),
        *forest
    );
    for (pointer, value, fragment) in [
        ("/version", json!(2), "version 2"),
        (
            "/trees/allgather/narrow/0/parents",
            json!("0 2 1"),
            "does not span",
        ),
        (
            "/trees/allgather/narrow/0/parents",
            json!("0 0 7"),
            "does not span",
        ),
        ("/trees/allgather/narrow/1/copies", json!(0), "copies"),
        ("/trees/allgather/narrow", json!([]), "a host has none"),
    ] {
        let mut corrupt = stored.clone();
        *corrupt.pointer_mut(pointer).unwrap() = value;
        let error = serde_json::from_value::<Forest>(corrupt).unwrap_err();
        assert!(error.to_string().contains(fragment), "{error}");
    }
}

/// One host has a slow incoming link, which also makes the switch unbalanced.
#[cfg(feature = "mpi")]
#[test]
#[ignore = "needs root"]
fn forest_measured_on_a_cluster_runs_only_on_those_hosts() {
    use crate::support::COLLTUNE;
    use crate::support::testbed::Testbed;

    let testbed = Testbed::start(3);
    let directory = TestDirectory::default();
    let mut topology = make_topology(&directory, "star 1gbit 1gbit 1gbit");
    topology["links"][5] = json!(["switch", "n3", "250mbit"]);
    directory.write("net.json", topology.to_string());
    let throttle_command = "tc qdisc change dev port3 root tbf rate 250mbit burst 20kb limit 16mb";
    testbed.shell(&directory, throttle_command).assert_success();
    directory.write("site.toml", "kind = 'slurm'\ntopology = 'net.json'");
    let suite = "collectives = ['allgather', 'reduce_scatter', 'allreduce', 'bcast', 'reduce']\n\
                 algorithms = ['forest:chunk=32KiB']\nbytes = ['256KiB']\nnodes = [3]\n\
                 ranks_per_node = [1]\nmax_time = '50ms'";
    directory.write("suite.toml", suite);
    (testbed.colltune(&directory, "run suite.toml --site site.toml --out run")).assert_success();
    let rows = read_rows(&directory, "run");
    for row in &rows {
        assert_eq!(row.status, results::Status::Ok, "{row:?}");
    }
    // Two blocks of 256 KiB must reach the slow host.
    let allgather_row = (rows.iter()).find(|row| row.task.cell.subject.name() == "allgather");
    let allgather_row = allgather_row.unwrap();
    let min_latency_us =
        allgather_row.bound_efficiency.unwrap() * allgather_row.latency_us.unwrap();
    assert!(
        (min_latency_us / 16777.0 - 1.0).abs() < 0.05,
        "{allgather_row:?}"
    );

    let mut table =
        colltune::collectives::table::Table::new(rows[0].library.clone(), rows[0].source);
    table.forests = Forest::load_from(&directory.path().join("run")).unwrap();
    table.write(&directory.path().join("table.json")).unwrap();
    let program = directory.compile("mpicc", "conformance.c", &["-O1", "-pthread"]);
    let supported = Collective::ALL
        .iter()
        .filter(|&&collective| Forest::supports(collective));
    let force_flags: Vec<_> = supported
        .map(|collective| format!("--force={collective}=forest"))
        .collect();
    // Use namespaces that only set host names, since MPICH often hangs in `MPI_Finalize` on the
    // cluster.
    for (rank_count, expected) in [(4, force_flags.len()), (2, 0)] {
        let output = (directory.mpirun_in_namespaces(rank_count, "hostname n$((rank % 3 + 1))"))
            .args([COLLTUNE, "exec", "--stats", "--table", "table.json"])
            .args(&force_flags)
            .args(["--", program.to_str().unwrap(), "results"])
            .assert_success();
        assert!(output.stdout.contains("results passed"));
        let algorithms = output
            .stderr
            .lines()
            .filter_map(|line| line.split_whitespace().nth(1));
        let forest_count = algorithms.filter(|&name| name == "forest").count();
        assert_eq!(forest_count, expected, "{}", output.stderr);
    }
}
