//! Formats the standard output of `synthesize`.

use std::fmt::Write;

use anyhow::Result;
use itertools::Itertools;

use super::{PhaseSolution, combine_sequential_algbw};
use crate::collectives::collective::Collective;
use crate::collectives::synthesis::{
    Bottleneck, Fraction, SpanningTree, ThroughputBound, TreePhase, fraction_to_f64,
};
use crate::collectives::topology::{GIGABYTE, Topology};

const MAX_LISTED_ITEMS: usize = 32;

/// Formats the bound, and the bottleneck cut of each phase.
pub fn format_bound(
    topology: &Topology,
    collective: Collective,
    bottlenecks: &[Bottleneck],
) -> Result<String> {
    let (host_count, node_count) = (topology.hosts().len(), topology.names().len());
    let (switch_count, link_count) = (node_count - host_count, topology.links().len());
    let mut text =
        format!("{collective}: hosts {host_count}, switches {switch_count}, links {link_count}\n");
    let algbw = combine_sequential_algbw(bottlenecks.iter().map(|cut| cut.algbw));
    write!(text, "bound: algbw {}", format_rate(algbw))?;
    if bottlenecks.len() > 1 {
        write!(text, " for a reduce-scatter and then an all-gather")?;
        if let Some(general_bound) = ThroughputBound::compute(topology, collective)?
            .filter(|general_bound| general_bound.algbw != algbw)
        {
            write!(
                text,
                "; no all-reduce exceeds {}",
                format_rate(general_bound.algbw)
            )?;
        }
    }
    writeln!(text)?;
    for (&phase, bottleneck) in TreePhase::for_collective(collective)
        .iter()
        .zip(bottlenecks)
    {
        text += &format_cut(topology, phase, bottleneck);
    }
    Ok(text)
}

fn format_cut(topology: &Topology, phase: TreePhase, bottleneck: &Bottleneck) -> String {
    let names = topology.names();
    let links = bottleneck.links.iter().map(|&link| topology.links()[link]);
    let bandwidth: u128 = links.clone().map(|link| link.bandwidth).sum();
    let (preposition, verb) = match phase.is_inward() {
        true => ("for", "leaves"),
        false => ("of", "enters"),
    };
    let owners = match bottleneck.outside_root_count {
        _ if phase.has_one_root() => format!("{preposition} the root"),
        1 => format!("{preposition} 1 host"),
        host_count => format!("{preposition} {host_count} hosts"),
    };
    format!(
        "bottleneck cut ({phase}): the data {owners} {verb} these nodes at {}\n  \
         nodes: {}\n  links: {}\n",
        format_rate(Fraction::new(bandwidth as i128, GIGABYTE as i128)),
        format_list(
            bottleneck
                .nodes
                .iter()
                .map(|&node| names[node as usize].clone())
        ),
        format_list(links.map(|link| format!("{} -> {}", names[link.from], names[link.to])))
    )
}

/// Formats one line per phase.
pub fn format_trees(solutions: &[PhaseSolution]) -> Result<String> {
    let mut text = String::new();
    for solution in solutions {
        let (phase, packing) = (solution.phase, &solution.packing);
        let depth = packing
            .trees
            .iter()
            .map(SpanningTree::depth)
            .max()
            .unwrap_or(0);
        let efficiency = match packing.algbw / solution.bottleneck.algbw {
            fraction if fraction.is_integer() => "the bound".to_owned(),
            fraction => {
                let percent = (1000.0 * fraction_to_f64(fraction)).floor() / 10.0;
                format!("{percent:.1}% of the bound")
            }
        };
        writeln!(
            text,
            "trees ({phase}): {} distinct, k = {} per root, depth {depth}; algbw {}, {efficiency}",
            packing.trees.len(),
            packing.copies_per_root,
            format_rate(packing.algbw)
        )?;
    }
    Ok(text)
}

/// Formats an exact fraction, followed by five significant digits unless it is an integer.
pub fn format_rate(gigabytes_per_second: Fraction) -> String {
    if gigabytes_per_second.is_integer() {
        return format!("{gigabytes_per_second} GB/s");
    }
    let number = fraction_to_f64(gigabytes_per_second);
    let decimals = (4.0 - number.log10().floor()).max(0.0) as usize;
    format!("{gigabytes_per_second} GB/s ({number:.decimals$})")
}

fn format_list(items: impl ExactSizeIterator<Item = String>) -> String {
    let omitted_count = items.len().saturating_sub(MAX_LISTED_ITEMS);
    let suffix = (omitted_count > 0).then(|| format!("and {omitted_count} more"));
    items.take(MAX_LISTED_ITEMS).chain(suffix).join(", ")
}
