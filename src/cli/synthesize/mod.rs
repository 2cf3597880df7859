//! `colltune synthesize` computes a topology's throughput bound and the trees that reach it.

mod drawing;
mod summary;
mod trees_file;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::collectives::collective::Collective;
use crate::collectives::synthesis::{
    Bottleneck, Forest, Fraction, MAX_TREES_PER_ROOT, TreePacking, TreePhase, TreeStyle,
};
use crate::collectives::topology::{self, GIGABYTE, NoLinkSpeed, Topology};
use crate::model::simulator::{BUILTIN_MACHINES, MachineModel};
use crate::util::hostlist::expand_hosts;
use crate::util::outputs::{OutputKind, check_outputs};
use crate::util::{files, suggest};

#[derive(clap::Args)]
pub struct SynthesizeArgs {
    /// A JSON topology, a Slurm topology.conf, or a simulated site (a built-in name or a TOML file)
    topology: PathBuf,
    /// allgather, reduce_scatter, reduce_scatter_block, allreduce, bcast or reduce
    #[arg(long, default_value = "allgather")]
    collective: Collective,
    /// Write the trees to this JSON file
    #[arg(long, value_name = "FILE.json")]
    out: Option<PathBuf>,
    /// Draw the network and each link's utilization in this SVG file
    #[arg(long, value_name = "FILE.svg")]
    draw: Option<PathBuf>,
    /// Divide each root's data into K equal parts [default: as many as the optimum requires]
    #[arg(long, value_name = "K", visible_alias = "trees-per-root", short = 'k')]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_TREES_PER_ROOT)))]
    trees: Option<u32>,
    /// Minimize the peers per host instead of the tree depth
    #[arg(long)]
    narrow: bool,
    /// The root of a bcast or reduce [default: the first host]
    #[arg(long, value_name = "HOST")]
    root: Option<String>,
    /// Use only these hosts, in Slurm hostlist syntax: n[01-08],n12
    #[arg(long, value_name = "LIST")]
    hosts: Option<String>,
    /// Use only the first N hosts; on a simulated site, the job's node count
    #[arg(long, value_name = "N", conflicts_with = "hosts")]
    nodes: Option<usize>,
    /// The bandwidth of links that have no LinkSpeed in a topology.conf
    #[arg(long, value_name = "RATE", value_parser = topology::parse_bandwidth)]
    bandwidth: Option<u128>,
    /// Print the bound and its bottleneck cut without packing trees
    #[arg(long, conflicts_with_all = ["out", "draw", "trees"])]
    bound_only: bool,
}

/// The bound and the trees for one phase of the collective.
struct PhaseSolution {
    phase: TreePhase,
    bottleneck: Bottleneck,
    packing: TreePacking,
}

pub fn run(args: SynthesizeArgs) -> Result<()> {
    let collective = args.collective;
    let supported = Collective::ALL
        .iter()
        .filter(|&&candidate| Forest::supports(candidate));
    ensure!(
        Forest::supports(collective),
        "there are no trees for {collective}, only for {}",
        supported.format(", ")
    );
    let outputs = [
        (OutputKind::TREES, args.out.as_deref()),
        (OutputKind::DRAWING, args.draw.as_deref()),
    ];
    check_outputs(&outputs, &[&args.topology])?;
    let topology = args.select_hosts(args.read_topology()?)?;
    let root = args.resolve_root(&topology)?;
    let error_context = || format!("in the topology {}", args.topology.display());
    let phases = TreePhase::for_collective(collective);
    let bottlenecks = phases
        .iter()
        .map(|&phase| Bottleneck::find(&topology, phase, root));
    let bottlenecks: Vec<_> = bottlenecks
        .collect::<Result<_>>()
        .with_context(error_context)?;
    let mut text = summary::format_bound(&topology, collective, &bottlenecks)?;
    if !args.bound_only {
        let style = if args.narrow {
            TreeStyle::Narrow
        } else {
            TreeStyle::Shallow
        };
        let solutions = phases.iter().zip(bottlenecks).map(|(&phase, bottleneck)| {
            Ok(PhaseSolution {
                phase,
                bottleneck,
                packing: TreePacking::new(&topology, phase, root, style, args.trees)?,
            })
        });
        let solutions: Vec<_> = solutions
            .collect::<Result<_>>()
            .with_context(error_context)?;
        if let Some(path) = &args.out {
            files::write_atomically(
                path,
                trees_file::serialize_trees(&topology, collective, &solutions)?,
            )?;
        }
        if let Some(path) = &args.draw {
            files::write_atomically(
                path,
                drawing::render_svg(&topology, collective, &solutions)?,
            )?;
        }
        text += &summary::format_trees(&solutions)?;
    }
    Ok(io::stdout().write_all(text.as_bytes())?)
}

impl SynthesizeArgs {
    fn read_topology(&self) -> Result<Topology> {
        let path = &self.topology;
        let is_builtin = || {
            BUILTIN_MACHINES
                .iter()
                .any(|(name, _)| path == Path::new(name))
        };
        if path
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("toml"))
            || (!path.is_file() && is_builtin())
        {
            let model = MachineModel::load(path)?;
            let machine_node_count = model
                .is_from_topology_file()
                .then(|| model.max_node_count());
            let node_count = self.nodes.or(machine_node_count);
            return model
                .build_topology(node_count.context("specify the job's node count with --nodes")?);
        }
        let read =
            |rate: Option<u128>| Topology::read(&self.topology, rate.map(|rate| rate as f64));
        match read(self.bandwidth) {
            Err(error) if error.is::<NoLinkSpeed>() => {
                let note = "links without a LinkSpeed default to 1 GB/s; override with --bandwidth";
                writeln!(io::stderr(), "colltune: {note}")?;
                read(Some(GIGABYTE))
            }
            topology => topology,
        }
    }

    fn select_hosts(&self, topology: Topology) -> Result<Topology> {
        let all_hosts = topology.hosts();
        match (&self.hosts, self.nodes) {
            (Some(list), _) => topology.restrict_to_hosts(&expand_hosts(list)?),
            (None, Some(node_count)) if node_count != all_hosts.len() => {
                let first_hosts = all_hosts.get(..node_count).with_context(|| {
                    format!(
                        "--nodes is {node_count}, but the topology has {} hosts",
                        all_hosts.len()
                    )
                })?;
                topology.restrict_to_hosts(first_hosts)
            }
            (None, _) => Ok(topology),
        }
    }

    fn resolve_root(&self, topology: &Topology) -> Result<usize> {
        let Some(name) = &self.root else {
            return Ok(0);
        };
        let collective = self.collective;
        ensure!(collective.has_root(), "{collective} has no --root");
        (topology::HostIndex::new(topology.hosts()).find(name))
            .ok_or_else(|| suggest::make_unknown_name_error("host", name, topology.hosts()))
    }
}

/// The combined throughput of phases that run sequentially.
fn combine_sequential_algbw(algbws: impl Iterator<Item = Fraction>) -> Fraction {
    algbws.map(|algbw| algbw.recip()).sum::<Fraction>().recip()
}
