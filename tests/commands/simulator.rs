//! Tests simulated sites and `colltune calibrate`.

use std::process::Command;

use colltune::collectives::table::Source;
use colltune::model::results::{self, Row, Status};
use colltune::model::simulator::BUILTIN_MACHINES;

use crate::support::{CommandAssert, TestDirectory};

/// A message takes 2 us plus 80 ps per byte.
const SWITCH: &str = r#"kind = "simulated"
[network]
shape = "switch"
bandwidth = "12.5GB/s"
latency = "1us"
"#;

fn run_suite(directory: &TestDirectory, site: &str, suite: &str) -> Vec<Row> {
    directory.write("site.toml", site);
    directory.write("suite.toml", suite);
    (directory.colltune("run suite.toml --site site.toml --out out")).assert_success();
    results::read(&directory.path().join("out/results.csv")).unwrap()
}

fn simulate_suite(site: &str, suite: &str) -> Vec<Row> {
    run_suite(&TestDirectory::default(), site, suite)
}

fn format_allreduce_suite(algorithms: &str, node_count: u32, bytes: &str) -> String {
    format!(
        "collectives = ['allreduce']\nalgorithms = [{algorithms}]\nnodes = [{node_count}]\n\
         bytes = ['{bytes}']\n"
    )
}

#[track_caller]
fn find_row<'a>(rows: &'a [Row], algorithm: &str, arrival: &str) -> &'a Row {
    let is_match = |row: &&Row| row.task.algorithm == algorithm && row.task.cell.arrival == arrival;
    (rows.iter().find(is_match)).unwrap_or_else(|| panic!("no {algorithm} {arrival} in {rows:#?}"))
}

#[track_caller]
fn assert_near(value: Option<f64>, expected: f64) {
    let error = value.unwrap() / expected - 1.0;
    assert!(error.abs() < 1e-3, "{value:?}, not {expected}");
}

#[test]
fn simulated_ring_and_torus_on_512_nodes_match_simgrid() {
    let suite = format_allreduce_suite("'ring:segment=0', 'torus2d:columns=32'", 512, "16MiB");
    let rows = simulate_suite(SWITCH, &suite);
    let ring = find_row(&rows, "ring", "balanced");
    assert_near(ring.latency_us, 4724.0);
    assert_near(
        find_row(&rows, "torus2d:columns=32", "balanced").latency_us,
        2863.0,
    );
    assert_near(ring.bound_efficiency, 2.62144 / 4.62144);
    assert_eq!((ring.source, ring.energy_j), (Source::Simulated, None));
    assert!(ring.note.contains("no [power] table"));
}

#[test]
fn simulated_ring_with_more_sends_hides_link_latency() {
    let (_, site) = BUILTIN_MACHINES
        .iter()
        .find(|profile| profile.0 == "two-sites")
        .unwrap();
    let suite = format_allreduce_suite("'ring:sends=4', 'ring:sends=32'", 48, "4MiB");
    let rows = simulate_suite(site, &suite);
    let latency = |name| find_row(&rows, name, "balanced").latency_us.unwrap();
    assert!(latency("ring:sends=32") < 0.4 * latency("ring"));
}

#[test]
fn simulated_late_rank_gives_expected_latency_run_time_and_elapsed() {
    let suite = format_allreduce_suite("'default', 'prr'", 4, "1000B")
        + "arrivals = ['balanced', 'last-late:1ms', 'last-late:10x', 'random:1ms']";
    let rows = simulate_suite(SWITCH, &suite);
    let (message, default) = (2.08, |arrival| find_row(&rows, "default", arrival));
    assert!(
        default("balanced")
            .note
            .contains("`recursive-doubling` models the library default")
    );
    assert_near(default("balanced").latency_us, 2.0 * message);

    let late = default("last-late:1ms");
    assert_near(late.skew_us, 1000.0);
    assert_near(late.latency_us, 2.0 * message);
    assert_near(late.run_time_us, 1000.0 + 2.0 * message);
    assert_near(late.elapsed_us, 750.0 + 2.0 * message);
    assert_near(default("last-late:10x").skew_us, 20.0 * message);
    assert!(default("random:1ms").repetition_count > Some(1));

    assert!(
        find_row(&rows, "prr", "last-late:1ms")
            .note
            .contains("perfect foresight")
    );
    assert_eq!(rows, simulate_suite(SWITCH, &suite));
}

#[test]
fn simulated_sleep_lowers_energy_and_increases_latency() {
    let site = format!(
        "{SWITCH}[node]\nwake_up = '1us'\n\
         [power]\nidle = '100W'\nspinning = '50W'\nsleeping = '1W'"
    );
    let suite = format_allreduce_suite("'ring:segment=0', 'ring:wait=sleep'", 4, "1MB");
    let rows = simulate_suite(&site, &suite);
    for (algorithm, latency_us, watts) in
        [("ring", 132.0, 600.0), ("ring:wait=sleep", 138.0, 404.0)]
    {
        let row = find_row(&rows, algorithm, "balanced");
        assert_near(row.latency_us, latency_us);
        assert_near(row.power_w, watts);
        assert_near(row.energy_j, watts * latency_us / 1e6);
        assert_near(row.idle_power_w, 400.0);
        assert!(row.note.contains("energy is modeled"));
    }
}

#[test]
fn builtin_profiles_run_every_algorithm_within_the_bound() {
    let suite = "collectives = ['allreduce', 'reduce', 'bcast', 'allgather', 'reduce_scatter', \
                 'reduce_scatter_block', 'alltoall', 'gather', 'scatter', 'barrier']\n\
                 nodes = [5]\nranks_per_node = [2]\nbytes = ['20kB']\n\
                 arrivals = ['balanced', 'one-late:50us']";
    for (name, site) in BUILTIN_MACHINES {
        let rows = simulate_suite(site, suite);
        assert!(rows.len() > 100);
        for row in rows {
            assert_eq!(row.status, Status::Ok, "{name}: {row:?}");
            assert!(row.bound_efficiency <= Some(1.0), "{name}: {row:?}");
            assert!(row.latency_us <= row.run_time_us, "{name}: {row:?}");
        }
    }
}

#[test]
fn simulated_default_covers_every_collective_size_and_layout() {
    let suite = "collectives = ['allreduce', 'reduce', 'bcast', 'allgather', 'reduce_scatter', \
                 'reduce_scatter_block', 'alltoall', 'gather', 'scatter', 'barrier']\n\
                 algorithms = ['default']\nnodes = [1, 8, 9]\nranks_per_node = [1, 2]\n\
                 bytes = ['8B', '16KiB', '1MiB']";
    let rows = simulate_suite(SWITCH, suite);
    assert!(rows.len() > 100);
    for row in rows {
        assert_eq!(row.status, Status::Ok, "{row:?}");
    }
}

#[test]
fn topology_file_routes_by_shortest_then_widest_path() {
    let directory = TestDirectory::default();
    let links = [("slow", 1), ("fast", 10)].map(|(switch, rate)| {
        format!(r#"["a", "{switch}", {rate}], ["{switch}", "b", {rate}, "3us"]"#)
    });
    let topology = format!(
        r#"{{"compute": ["a", "b"], "switches": ["slow", "fast", "x", "y"], "links": [{}, {},
            ["a", "x", 99], ["x", "y", 99], ["y", "b", 99], ["b", "a", 110]]}}"#,
        links[0], links[1]
    );
    directory.write("net.json", topology);
    let site = "kind = 'simulated'\n[network]\nshape = 'net.json'\nlatency = '1us'";
    let suite = "collectives = ['bcast']\nalgorithms = ['default']\nbytes = ['1MB']";
    assert_near(
        run_suite(&directory, site, suite)[0].latency_us,
        100.0 + 1.0 + 3.0,
    );
}

#[test]
fn simulated_forest_uses_static_routes_and_approaches_the_bound() {
    let directory = TestDirectory::default();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/make-topology");
    let topology = Command::new(script).args(["a100", "2"]).assert_success();
    directory.write("net.json", topology.stdout);
    let site = "kind = 'simulated'\n[network]\nshape = 'net.json'";
    let suite = "collectives = ['allgather']\nalgorithms = ['forest:chunk=32KiB']\n\
                 bytes = ['32MiB']";
    let efficiency = run_suite(&directory, site, suite)[0]
        .bound_efficiency
        .unwrap();
    assert!((0.9..=1.0).contains(&efficiency), "{efficiency}");
}

#[test]
fn run_rejects_invalid_sites_and_oversized_jobs() {
    let directory = TestDirectory::default();
    directory.write("suite.toml", format_allreduce_suite("'ring'", 100, "1KiB"));
    let with_keys = |keys: &str| format!("{SWITCH}{keys}");
    let shape = |shape: &str, keys: &str| SWITCH.replace("switch", shape) + keys;
    let cases: [(String, &[&str]); _] = [
        (
            with_keys("latancy = '1us'"),
            &["site.toml, line 6", "`latency`"],
        ),
        (
            SWITCH.replace("12.5GB/s", "0GB/s"),
            &["line 4", "under 1B/s"],
        ),
        (SWITCH.replace("\"1us\"", "1"), &["line 5", "needs a unit"]),
        (
            SWITCH.replace("bandwidth", "#"),
            &["`network.bandwidth` is missing"],
        ),
        (shape("fattree", ""), &["site.toml", "`fat-tree`"]),
        (shape("gone.json", ""), &["gone.json"]),
        (
            with_keys("blocking = 2"),
            &["`network.blocking` does not apply"],
        ),
        (shape("fat-tree", "blocking = 0.5"), &["line 6", "`2:1`"]),
        (
            shape("fat-tree", "nodes_per_switch = 0"),
            &["nodes_per_switch"],
        ),
        (shape("dragonfly", "uplinks = 9"), &["8 switches"]),
        (
            shape("torus", "dimensions = [4, 4]"),
            &["1 to 16 nodes, not 100"],
        ),
        (with_keys("allocation = 'scattered'"), &["`network.nodes`"]),
        (
            with_keys("[power]\nidle = 'lots'"),
            &["line 7", "not a power"],
        ),
    ];
    for (site, fragments) in cases {
        directory.write("site.toml", site);
        (directory.colltune("run suite.toml --site site.toml --out out"))
            .assert_failure_contains(fragments);
    }
}

/// A site with CPU costs, whose parameters are far from calibration's initial values.
const SLOW_SITE: &str = r#"kind = "simulated"
[network]
shape = "switch"
bandwidth = "100MB/s"
latency = "20us"
[node]
overhead = "5us"
reduce_bandwidth = "500MB/s"
"#;

fn measure_slow_site(directory: &TestDirectory) {
    let suite = "collectives = ['allreduce', 'gather', 'bcast']\nnodes = [4, 8]\n\
                 algorithms = ['ring:segment=0', 'direct', 'binomial:segment=0']\n\
                 bytes = ['64B', '4KiB', '1MiB']";
    run_suite(directory, SLOW_SITE, suite);
}

fn parse_fitted_value(
    site: &str,
    table: &str,
    key: &str,
    parse: fn(&str) -> anyhow::Result<f64>,
) -> f64 {
    let site: toml::Table = site.parse().unwrap();
    parse(site[table][key].as_str().unwrap()).unwrap()
}

#[test]
fn calibrate_recovers_parameters_from_noisy_results() {
    use colltune::util::units::{parse_bandwidth, parse_seconds};
    let directory = TestDirectory::default();
    measure_slow_site(&directory);
    let mut rows = results::read(&directory.path().join("out/results.csv")).unwrap();
    for (row, noise) in rows
        .iter_mut()
        .zip([1.01, 0.99, 1.0, 1.02, 0.98].iter().cycle())
    {
        row.latency_us = row.latency_us.map(|latency| latency * noise);
    }
    rows[7].latency_us = Some(1e6);
    rows[8].latency_us = None;
    results::write(&directory.path().join("noisy.csv"), &rows).unwrap();

    let output = (directory.colltune("calibrate noisy.csv --out fit.toml")).assert_success();
    let site = directory.read("fit.toml");
    for (value, expected) in [
        (
            parse_fitted_value(&site, "network", "bandwidth", parse_bandwidth),
            1e8,
        ),
        (
            parse_fitted_value(&site, "network", "latency", parse_seconds),
            20e-6,
        ),
        (
            parse_fitted_value(&site, "node", "overhead", parse_seconds),
            5e-6,
        ),
        (
            parse_fitted_value(&site, "node", "reduce_bandwidth", parse_bandwidth),
            5e8,
        ),
        (
            parse_fitted_value(&site, "node", "bandwidth", parse_bandwidth),
            10e9,
        ),
    ] {
        assert!((value / expected - 1.0).abs() < 0.15, "{}", output.stdout);
    }
    for fragment in [
        "1 with no latency",
        "held out",
        "no effect on these results",
        "simulated, not measured",
    ] {
        assert!(output.stdout.contains(fragment), "{}", output.stdout);
    }

    let check = "calibrate out/results.csv --site fit.toml --check --errors errors.csv";
    directory.colltune(check).assert_success();
    let errors = directory.read("errors.csv");
    assert!(errors.lines().count() > 30);
    for line in errors.lines().skip(1) {
        let error: f64 = line.rsplit(',').next().unwrap().parse().unwrap();
        assert!(error.abs() < 0.05, "{line}");
    }
}

#[test]
fn calibrate_keeps_fixed_parameters_and_reports_poor_fit() {
    let directory = TestDirectory::default();
    measure_slow_site(&directory);
    let keep = "calibrate out/results.csv --keep network.bandwidth --out fit.toml";
    directory.colltune(keep).assert_success();
    assert!(
        directory
            .read("fit.toml")
            .contains("bandwidth = \"12.5GB/s\"")
    );
    let output = (directory.colltune("calibrate out/results.csv --check")).assert_success();
    assert!(output.stdout.contains("poorly"), "{}", output.stdout);
}

#[test]
fn calibrate_falls_back_to_default_rows_and_fits_power() {
    let directory = TestDirectory::default();
    let header = "collective,algorithm,nodes,ranks_per_node,bytes,latency_us,power_w,idle_power_w";
    let rows = "allreduce,default,2,1,8,10,300,200\nallreduce,default,2,1,1000000,1020,300,200";
    directory.write("osu.csv", format!("{header}\n{rows}\n"));
    let output = (directory.colltune("calibrate osu.csv --out fit.toml")).assert_success();
    assert!(output.stdout.contains("guessed"), "{}", output.stdout);
    let site = directory.read("fit.toml");
    assert!(site.contains("idle = \"100W\"") && site.contains("spinning = \"50W\""));

    (directory.colltune("calibrate osu.csv --out osu.csv"))
        .assert_failure_contains(&["overwritten"]);
    directory.write(
        "other.csv",
        format!("{header}\nbcast,mpich/smp,2,1,8,1,,\n"),
    );
    (directory.colltune("calibrate other.csv --check"))
        .assert_failure_contains(&["schedule is not known"]);
}

#[test]
fn site_keywords_are_case_insensitive() {
    let directory = TestDirectory::default();
    let network = "shape = 'Switch'\nbandwidth = '1GB/s'\nnodes = 8\nallocation = 'Scattered'";
    directory.write(
        "site.toml",
        format!("kind = 'SIMULATED'\n[network]\n{network}"),
    );
    let output = directory
        .colltune("synthesize site.toml --nodes 4")
        .assert_success();
    assert!(output.stdout.contains("hosts 4"), "{}", output.stdout);
}

#[test]
fn simulator_rejects_only_calls_that_exceed_the_memory_limit() {
    let directory = TestDirectory::default();
    directory.write(
        "suite.toml",
        "collectives = 'allreduce'\nalgorithms = 'recursive-doubling'\nnodes = [2, 65536]\n\
         ranks_per_node = 4\nbytes = 8\n",
    );
    let script = r#"ulimit -v 4000000 && exec "$0" run suite.toml --site switch --out out"#;
    (directory.command("sh"))
        .args(["-c", script, env!("CARGO_BIN_EXE_colltune")])
        .env("RAYON_NUM_THREADS", "2")
        .assert_success();
    let mut rows = results::read(&directory.path().join("out/results.csv")).unwrap();
    rows.retain(|row| row.task.algorithm == "recursive-doubling");
    rows.sort_by_key(|row| row.task.cell.layout.node_count);
    assert_eq!(
        [rows[0].status, rows[1].status],
        [Status::Ok, Status::Unsupported]
    );
    assert!(rows[1].note.contains("needs about"), "{}", rows[1].note);
}
