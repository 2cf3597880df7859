//! Compares the simulator with SimGrid, which runs the same schedules on equivalent platforms.
//!
//!     cargo bench --bench simgrid -- agreement    the two simulators' times, case by case
//!     cargo bench --bench simgrid -- speed        a 512-node ring: both commands' wall times

mod replay;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use colltune::collectives::arrivals::ArrivalPattern;
use colltune::collectives::layout::LayoutSize;
use colltune::model::results::{self, Cell};
use colltune::model::simulator::{MachineModel, SimulatedCall};
use colltune::util::toml_document::TomlDocument;
use colltune::util::units::parse_bytes;
use replay::SimGridInput;

/// One network, described for both simulators. All links have 12.5 GB/s and 1 us.
struct NetworkPair {
    name: &'static str,
    site_keys: &'static str,
    cluster_attributes: &'static str,
}

const SWITCH: NetworkPair = NetworkPair {
    name: "switch",
    site_keys: "shape = 'switch'",
    cluster_attributes: "",
};
const FAT_TREE: NetworkPair = NetworkPair {
    name: "4:1 tree",
    site_keys: "shape = 'fat-tree'\nnodes_per_switch = 8\nblocking = 4\nuplinks = 2",
    cluster_attributes: "topology='FAT_TREE' topo_parameters='2;8,8;1,2;1,1'",
};
const TORUS: NetworkPair = NetworkPair {
    name: "torus",
    site_keys: "shape = 'torus'\ndimensions = [7, 3, 3]",
    cluster_attributes: "topology='TORUS' topo_parameters='7,3,3'",
};

/// A network, and "COLLECTIVE ALGORITHM NODES RANKS_PER_NODE SIZE ARRIVALS".
type ComparisonCase = (&'static NetworkPair, &'static str);

/// No two senders ever share a link.
const UNCONTENDED: &[ComparisonCase] = &[
    (&SWITCH, "allreduce ring 64 1 16MiB balanced"),
    (&SWITCH, "allreduce ring 64 1 1KiB balanced"),
    (&SWITCH, "allreduce ring 64 1 1MiB one-late:1ms"),
    (&SWITCH, "allreduce torus2d:columns=32 512 1 16MiB balanced"),
    (&SWITCH, "allreduce recursive-doubling 256 1 8B balanced"),
    (&SWITCH, "allreduce rabenseifner 256 1 4MiB balanced"),
    (&SWITCH, "allreduce ring 16 4 4MiB balanced"),
    (&SWITCH, "allgather bruck 100 1 4KiB balanced"),
    (&SWITCH, "bcast binomial 100 1 1MiB balanced"),
    (&SWITCH, "bcast chain:segment=1MiB 16 1 32MiB balanced"),
    (&SWITCH, "alltoall pairwise 64 1 64KiB balanced"),
    (&FAT_TREE, "allreduce ring 64 1 16MiB balanced"),
    (&TORUS, "allreduce ring 63 1 16MiB balanced"),
];

const CONTENDED: &[ComparisonCase] = &[
    (&SWITCH, "gather direct 64 1 256KiB balanced"),
    (&SWITCH, "scatter direct 64 1 256KiB random:200us"),
    (&SWITCH, "alltoall direct 48 1 64KiB balanced"),
    (&SWITCH, "alltoall direct 48 1 64KiB random:200us"),
    (&SWITCH, "reduce binomial 100 1 1MiB balanced"),
    (&SWITCH, "bcast binary:segment=1MiB 63 1 32MiB balanced"),
    (&SWITCH, "allreduce recursive-doubling 16 8 1MiB balanced"),
    (&SWITCH, "allreduce rabenseifner 12 5 4MiB random:300us"),
    (&FAT_TREE, "allreduce recursive-doubling 64 1 1MiB balanced"),
    (&FAT_TREE, "allreduce rabenseifner 64 1 16MiB balanced"),
    (&FAT_TREE, "allreduce torus2d:columns=8 64 1 16MiB balanced"),
    (&FAT_TREE, "allreduce swing 64 1 16MiB one-late:1ms"),
    (&FAT_TREE, "allgather bruck 64 1 64KiB balanced"),
    (&FAT_TREE, "alltoall pairwise 64 1 64KiB balanced"),
    (&FAT_TREE, "alltoall direct 64 1 64KiB balanced"),
    (&FAT_TREE, "bcast scatter-allgather 64 1 16MiB balanced"),
    (&TORUS, "allreduce recursive-doubling 63 1 1MiB balanced"),
    (&TORUS, "allreduce rabenseifner 63 1 16MiB balanced"),
    (&TORUS, "allreduce circulant 63 1 16MiB random:500us"),
    (&TORUS, "allgather bruck 63 1 64KiB balanced"),
    (&TORUS, "alltoall pairwise 63 1 64KiB balanced"),
    (&TORUS, "alltoall direct 63 1 64KiB balanced"),
];

impl NetworkPair {
    fn format_site(&self) -> String {
        format!(
            "kind = 'simulated'\n[network]\n{}\nbandwidth = '12.5GB/s'\nlatency = '1us'\n\
             [node]\nbandwidth = '10GB/s'\nlatency = '200ns'\n",
            self.site_keys
        )
    }

    fn format_cluster(&self) -> String {
        let links = "bw='12.5GBps' lat='1us' loopback_bw='10GBps' loopback_lat='200ns'";
        format!("{links} {}", self.cluster_attributes)
    }
}

/// Returns colltune's simulated run time, and the SimGrid input for the same call.
fn simulate_and_prepare(
    directory: &Path,
    (network, description): ComparisonCase,
) -> Result<(f64, SimGridInput<'_>)> {
    let fields: Vec<_> = description.split(' ').collect();
    let [
        collective,
        algorithm,
        node_count,
        ranks_per_node,
        size,
        arrivals,
    ] = fields[..]
    else {
        anyhow::bail!("`{description}` does not have six fields");
    };
    let model = MachineModel::parse(&TomlDocument::new(network.name, &network.format_site()))?;
    let layout = LayoutSize::uniform(node_count.parse()?, ranks_per_node.parse()?);
    let simulated_call =
        SimulatedCall::new(&Cell::new(collective, layout, parse_bytes(size)?), &model)?;
    let (call, algorithm) = (
        simulated_call.as_call(),
        simulated_call.resolve_algorithm(&algorithm.into())?,
    );
    let delays = arrivals
        .parse::<ArrivalPattern>()?
        .compute_delays(call.layout, 0, 0, 0.0);
    Ok((
        model.simulate_call(&algorithm, &call, &delays)?.run_time,
        SimGridInput::new(
            directory,
            &network.format_cluster(),
            &algorithm,
            &call,
            &delays,
        )?,
    ))
}

/// Prints each case's run time, and its errors against SimGrid's player and trace replay.
fn compare_run_times(directory: &Path, title: &str, cases: &[ComparisonCase]) -> Result<()> {
    println!("{title:<64}{:>10}{:>10}{:>10}", "us", "played", "replayed");
    for &(network, description) in cases {
        let (colltune_time, simgrid) = simulate_and_prepare(directory, (network, description))?;
        let simgrid_times = [simgrid.run_player()?, simgrid.run_replay()?.0];
        let [played, replayed] =
            simgrid_times.map(|simgrid_time| 100.0 * (colltune_time / simgrid_time - 1.0));
        let (name, colltune_time) = (network.name, colltune_time * 1e6);
        println!(
            "{name:<10}{description:<54}{colltune_time:>10.2}{played:>+9.2}%{replayed:>+9.2}%"
        );
    }
    Ok(())
}

/// The wall time of `colltune run` on the 512-node ring, and the latency that it writes.
fn time_command(directory: &Path) -> Result<(f64, Option<f64>)> {
    let suite = "collectives = ['allreduce']\nalgorithms = ['ring:segment=0']\n\
                 nodes = [512]\nbytes = ['16MiB']\n";
    fs::write(directory.join("suite.toml"), suite)?;
    fs::write(directory.join("site.toml"), SWITCH.format_site())?;
    let output_directory = tempfile::tempdir()?;
    let program = std::env::var_os("COLLTUNE").unwrap_or(env!("CARGO_BIN_EXE_colltune").into());
    let mut command = Command::new(program);
    command.args("run suite.toml --site site.toml --out".split(' '));
    let start = Instant::now();
    let output = command
        .arg(output_directory.path())
        .current_dir(directory)
        .output()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(output.status.success(), "colltune failed: {output:?}");
    let rows = results::read(&output_directory.path().join("results.csv"))?;
    Ok((seconds, rows.first().and_then(|row| row.latency_us)))
}

fn compare_wall_times(directory: &Path) -> Result<()> {
    let run_five_times = || {
        (0..5)
            .map(|_| time_command(directory))
            .collect::<Result<Vec<_>>>()
    };
    let mut runs = run_five_times()?;
    let (_, simgrid) =
        simulate_and_prepare(directory, (&SWITCH, "allreduce ring 512 1 16MiB balanced"))?;
    let (run_time, wall_time) = simgrid.run_replay()?;
    runs.extend(run_five_times()?);
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (colltune_seconds, latency_us) = runs[runs.len() / 2];
    let (simgrid_seconds, simgrid_us) = (wall_time.as_secs_f64(), run_time * 1e6);
    println!(
        "colltune run: {:.1} us in {colltune_seconds:.3} s",
        latency_us.unwrap_or(f64::NAN)
    );
    println!("smpirun:      {simgrid_us:.1} us in {simgrid_seconds:.3} s");
    println!("{:.0} times as fast", simgrid_seconds / colltune_seconds);
    Ok(())
}

fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let is_requested = |part: &str| std::env::args().any(|argument| argument == part);
    if is_requested("agreement") || !is_requested("speed") {
        compare_run_times(directory.path(), "Without contention", UNCONTENDED)?;
        compare_run_times(directory.path(), "With contention", CONTENDED)?;
    }
    if is_requested("speed") || !is_requested("agreement") {
        compare_wall_times(directory.path())?;
    }
    Ok(())
}
