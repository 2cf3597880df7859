//! Infers a run's layout from the rank count in the file and the `--nodes` and `--ranks-per-node`
//! flags.

use anyhow::{Context, Result, ensure};

use super::ImportDefaults;
use crate::collectives::layout::{Layout, LayoutSize};

/// Returns `None` if the file and flags do not determine the layout. Ranks are block-mapped: a run
/// on fewer than `max_rank_count` ranks uses the first nodes, unless `world_ranks` lists its ranks.
pub fn infer_layout(
    rank_count: Option<u32>,
    world_ranks: &[u32],
    max_rank_count: Option<u32>,
    defaults: &ImportDefaults,
) -> Result<Option<LayoutSize>> {
    let Some(rank_count) = rank_count else {
        let Some((node_count, ranks_per_node)) = defaults.nodes.zip(defaults.ranks_per_node) else {
            return Ok(None);
        };
        node_count
            .checked_mul(ranks_per_node)
            .context("--nodes times --ranks-per-node exceeds the maximum rank count")?;
        return Ok(Some(LayoutSize::uniform(node_count, ranks_per_node)));
    };
    let implied_ranks_per_node = defaults.nodes.map(|node_count| {
        max_rank_count
            .unwrap_or(rank_count)
            .max(rank_count)
            .div_ceil(node_count)
    });
    let Some(ranks_per_node) = defaults.ranks_per_node.or(implied_ranks_per_node) else {
        return Ok(None);
    };
    let spanned_count = world_ranks
        .iter()
        .max()
        .map_or(rank_count, |rank| rank.saturating_add(1));
    let node_count = spanned_count.div_ceil(ranks_per_node);
    ensure!(
        defaults
            .nodes
            .is_none_or(|max_node_count| node_count <= max_node_count),
        "it has a run on {spanned_count} ranks, which exceeds --nodes times --ranks-per-node"
    );
    if !world_ranks.is_empty() {
        return Ok(Some(
            Layout::from_hosts(world_ranks.iter().map(|rank| rank / ranks_per_node)).size(),
        ));
    }
    Ok(Some(LayoutSize {
        node_count,
        ranks_per_node: ranks_per_node.min(rank_count),
        rank_count,
    }))
}

pub fn name_missing_flags(rank_count: Option<u32>, defaults: &ImportDefaults) -> &'static str {
    match (rank_count, defaults.nodes, defaults.ranks_per_node) {
        (Some(_), ..) => "--ranks-per-node or --nodes",
        (_, Some(_), _) => "--ranks-per-node",
        (_, _, Some(_)) => "--nodes",
        _ => "--nodes and --ranks-per-node",
    }
}
