//! Renders a plan as Intel MPI's `I_MPI_ADJUST_*` variables.

use itertools::Itertools;

use super::RenderedExport;
use crate::runtime::library::intel;
use crate::tuning::export::Export;

/// Intel MPI reads only the upper bound of each range, so the ranges must be ascending and
/// contiguous.
pub fn render(export: &Export) -> RenderedExport {
    let mut rendered = RenderedExport::default();
    for (&collective, groups) in &export.plan.collectives {
        let has_rank_thresholds = export.format.allows_rank_thresholds(collective);
        let rank_ranges = groups[0]
            .iter_rank_ranges()
            .filter(|(rank_range, _)| has_rank_thresholds || rank_range.is_tuned());
        let mut entries = rank_ranges.flat_map(|(rank_range, max_rank_count)| {
            let rank_suffix = match has_rank_thresholds {
                true => format!(
                    "@{}-{}",
                    rank_range.min_rank_count,
                    max_rank_count.unwrap_or(i32::MAX as u32)
                ),
                false => String::new(),
            };
            rank_range.iter_size_ranges().map(move |(range, max_size)| {
                let preset = range
                    .algorithm
                    .as_ref()
                    .map_or(intel::GENERIC_PRESET, |algorithm| &algorithm.name);
                let max_size = max_size.unwrap_or(i32::MAX as u64);
                format!("{preset}:{}-{max_size}{rank_suffix}", range.min_size)
            })
        });
        (rendered.environment).set(intel::format_variable_name(collective), entries.join(";"));
    }
    rendered
}

pub fn list_side_effects() -> Vec<String> {
    vec![
        "size thresholds apply to all rank counts, because the library ignores them if rank ranges are given".to_owned(),
        "untuned ranges of a tuned collective use the library's generic rules".to_owned(),
    ]
}
