//! `colltune init` writes a commented suite file and site file for this cluster.

use std::io::{self, Write};
use std::iter;
use std::path::PathBuf;

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::harness::launch::{NodeResources, SchedulerKind};
use crate::harness::site::{self, SchedulerLimits};
use crate::util::files::write_atomically;
use crate::util::outputs::OutputKind;

/// Keeps a first campaign cheap on a large cluster.
const MAX_NODE_COUNT: u32 = 16;

#[derive(clap::Args)]
pub struct InitArgs {
    /// Directory in which to write suite.toml and site.toml
    #[arg(default_value = ".")]
    directory: PathBuf,
}

pub fn run(args: InitArgs) -> Result<()> {
    let [suite_path, site_path] = ["suite.toml", "site.toml"].map(|name| args.directory.join(name));
    for path in [&suite_path, &site_path] {
        OutputKind::NEW_FILE.check(path)?;
    }
    let (kind, nodes, cores) = match SchedulerKind::detect() {
        Ok(scheduler_kind) => {
            let limits = scheduler_kind.query_default_limits()?;
            let cores = limits.get_default_ranks_per_node();
            (scheduler_kind.to_string(), list_node_counts(&limits), cores)
        }
        Err(_) => (
            "local".into(),
            vec![1],
            NodeResources::detect_local().core_count.or(Some(1)),
        ),
    };
    let ranks_per_node_line = match cores {
        Some(cores) if nodes == [1] => format!("ranks_per_node = [{}]", cores.max(2)),
        Some(1) => "ranks_per_node = [1]".into(),
        Some(cores) => format!("ranks_per_node = [1, {cores}]"),
        None => format!(
            "# ranks_per_node = [1, 64]   # set this: {kind} does not report the cores per node"
        ),
    };
    let suite = format!(
        include_str!("../../suites/init.toml.in"),
        nodes = nodes,
        ranks_per_node = ranks_per_node_line
    );
    write_atomically(&suite_path, suite)?;
    write_atomically(
        &site_path,
        site::get_builtin_profile(&kind).context("no profile is built in")?,
    )?;

    let [suite, site] = [&suite_path, &site_path].map(|path| path.to_string_lossy());
    let command = shlex::try_join([
        "colltune", "tune", &suite, "--site", &site, "--out", "tuned",
    ])?;
    writeln!(
        io::stdout(),
        "Wrote {suite} and {site} for the {kind} site. Edit them, check the cost with --dry-run, then run:\n  {command}"
    )?;
    Ok(())
}

/// Returns node counts that double from the smallest multi-node job that the queue accepts.
fn list_node_counts(limits: &SchedulerLimits) -> Vec<u32> {
    let min_node_count = limits.clamp_nodes(2);
    let max_node_count = limits
        .get_max_nodes()
        .unwrap_or(MAX_NODE_COUNT)
        .min(MAX_NODE_COUNT);
    let counts = iter::successors(Some(min_node_count), |nodes| nodes.checked_mul(2));
    let counts = counts.take_while(|&nodes| nodes <= max_node_count.max(min_node_count));
    counts
        .map(|nodes| limits.clamp_nodes(nodes))
        .dedup()
        .collect()
}
