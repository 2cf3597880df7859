//! Finds the scale factor that converts bandwidths to integer tree capacities.
//!
//! With `k` trees per root and capacities `floor(scale * bandwidth)`, each root sends at rate `k /
//! scale`. For the optimal `k`, the minimum scale is an integer and nothing is rounded.

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::Fraction;
use super::flow::{UNLIMITED, find_violated_cuts};
use super::graph::PhaseGraph;

/// The minimum scale at which `copies` trees per root fit. `rate` is the optimal rate per root.
pub fn find_min_scale(graph: &PhaseGraph, rate: Fraction, copies: i64) -> Result<Fraction> {
    let mut scale = rate.recip() * i128::from(copies);
    ensure!(
        scale <= compute_max_scale(graph),
        "the bandwidths differ too widely for {copies} trees per root; request fewer"
    );
    while !scale.is_integer() {
        let violated_cuts = find_violated_cuts(
            &graph.scale_edges(scale),
            graph.build_supply(copies),
            0..graph.host_count,
        );
        let required_scales = violated_cuts.map(|cut| {
            increase_scale(
                graph,
                graph.list_entering_edges(&cut.nodes),
                scale,
                cut.deficit,
            )
        });
        match required_scales.max() {
            Some(larger) => scale = larger,
            None => break,
        }
    }
    Ok(scale)
}

/// The maximum scale at which sums of capacities cannot overflow.
pub fn compute_max_scale(graph: &PhaseGraph) -> Fraction {
    let max_degree = graph
        .compute_degrees(&graph.edges)
        .into_iter()
        .flatten()
        .fold(1, i64::max);
    i128::from(UNLIMITED / max_degree).into()
}

/// The minimum scale at which the total capacity of `edges` is `increment` more than at `scale`.
pub fn increase_scale(
    graph: &PhaseGraph,
    edges: impl IntoIterator<Item = usize>,
    mut scale: Fraction,
    mut increment: i64,
) -> Fraction {
    let capacity_counts = edges
        .into_iter()
        .counts_by(|edge| i128::from(graph.edges[edge].capacity));
    while increment > 0 {
        let breakpoints = capacity_counts.iter().map(|(&capacity, &link_count)| {
            let scaled_capacity = (scale * capacity).to_integer();
            (
                Fraction::new(scaled_capacity + 1, capacity),
                link_count as i64,
            )
        });
        let next_breakpoints = breakpoints.min_set_by_key(|&(scale, _)| scale);
        scale = next_breakpoints[0].0;
        increment -= next_breakpoints
            .iter()
            .map(|(_, link_count)| link_count)
            .sum::<i64>();
    }
    scale
}
