//! Generates the probe calls on both sides of an export's size and rank count thresholds.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::{ExportDirectory, ProbeCall};
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::harness::backend::compute_buffer_bytes;
use crate::tuning::export::formats::mpich::fallback_rules;
use crate::tuning::export::plan::{MessageSizeRange, RuleGroup, RuleIndex};

/// The size limit for each of a rank's two buffers.
const MAX_BUFFER_BYTES: u64 = 128 << 20;

/// The sizes to try if a range has no boundary at which its algorithm can run.
const INTERIOR_SIZES: [u64; 3] = [1 << 10, 256 << 10, 16 << 20];

/// Returns the calls that fit in `launch_layout`, each with its expected algorithm, and the number
/// of rules that no call covers.
pub(super) fn list_threshold_calls(
    export: &ExportDirectory,
    launch_layout: LayoutSize,
) -> (Vec<ProbeCall>, usize) {
    let plan = &export.manifest.plan;
    let (mut calls, mut unchecked_rule_count) = (Vec::new(), 0);
    for (&collective, groups) in &plan.collectives {
        let mut covered_rules = BTreeSet::new();
        for (layout, (group_index, rank_index, _)) in
            list_boundary_layouts(export, collective, groups, launch_layout)
        {
            for (size_index, (range, max_size)) in groups[group_index].rank_ranges[rank_index]
                .iter_size_ranges()
                .enumerate()
            {
                let range_calls = list_boundary_calls(export, collective, layout, range, max_size);
                if !range_calls.is_empty() && range.algorithm.is_some() {
                    covered_rules.insert((group_index, rank_index, size_index));
                }
                calls.extend(range_calls);
            }
        }
        unchecked_rule_count += plan.iter_algorithms(collective).count() - covered_rules.len();
    }
    (calls, unchecked_rule_count)
}

/// Lists the sub-layouts of `launch_layout` with the minimum and maximum rank count of each rank
/// range.
fn list_boundary_layouts(
    export: &ExportDirectory,
    collective: Collective,
    groups: &[RuleGroup],
    launch_layout: LayoutSize,
) -> Vec<(LayoutSize, RuleIndex)> {
    let rank_ranges = groups.iter().flat_map(|group| &group.rank_ranges);
    let limits = rank_ranges.flat_map(|rank_range| {
        [
            rank_range.min_rank_count.saturating_sub(1),
            rank_range.min_rank_count,
        ]
    });
    let rank_counts = (limits.chain([launch_layout.rank_count]).sorted().dedup())
        .filter(|rank_count| (2..=launch_layout.rank_count).contains(rank_count));
    let layouts = rank_counts.flat_map(|rank_count| {
        (1..=launch_layout.ranks_per_node.min(rank_count))
            .rev()
            .map(move |ranks_per_node| LayoutSize {
                node_count: rank_count.div_ceil(ranks_per_node),
                ranks_per_node,
                rank_count,
            })
    });
    (layouts.filter(|layout| layout.node_count <= launch_layout.node_count))
        .filter_map(|layout| {
            Some((
                layout,
                export.manifest.plan.locate_rule(collective, layout, 0)?,
            ))
        })
        .unique_by(|&(layout, (group, ..))| (group, layout.rank_count))
        .collect()
}

/// Lists the calls at the minimum and maximum size of `range` that can run, or else one interior
/// call.
fn list_boundary_calls(
    export: &ExportDirectory,
    collective: Collective,
    layout: LayoutSize,
    range: &MessageSizeRange,
    max_size: Option<u64>,
) -> Vec<ProbeCall> {
    let factor = export.format.get_size_factor(collective, layout.rank_count);
    let (min_bytes, max_bytes) = (
        range.min_size.div_ceil(factor),
        max_size.map(|max_size| max_size / factor),
    );
    let build_call = |bytes: u64| {
        let select_fallback =
            || fallback_rules::select_algorithm(collective, bytes.saturating_mul(factor));
        let algorithm = (range.algorithm.clone())
            .or_else(|| export.manifest.has_fallback_rules.then(select_fallback))
            .or_else(|| export.get_builtin_algorithm());
        let call = ProbeCall {
            collective,
            layout,
            bytes,
            algorithm,
        };
        let meets_preconditions = (call.algorithm.as_ref()).is_none_or(|algorithm| {
            export
                .library
                .check_preconditions(algorithm, &call.to_library_call())
                .is_ok()
        });
        // Libraries return immediately if rank 0 has nothing to send or receive.
        let min_valid_bytes = if collective == Collective::ReduceScatter {
            layout.rank_count.into()
        } else {
            1
        };
        let is_inside =
            (min_bytes.max(min_valid_bytes)..=max_bytes.unwrap_or(u64::MAX)).contains(&bytes);
        let fits = compute_buffer_bytes(collective, layout.rank_count, bytes) <= MAX_BUFFER_BYTES;
        (meets_preconditions && is_inside && fits).then_some(call)
    };
    let at_thresholds = [Some(min_bytes), max_bytes].into_iter().flatten().dedup();
    let mut calls: Vec<ProbeCall> = at_thresholds.filter_map(build_call).collect();
    if calls.is_empty() {
        calls.extend(INTERIOR_SIZES.into_iter().find_map(build_call));
    }
    calls
}
