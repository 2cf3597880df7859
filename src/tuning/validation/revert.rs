//! Reverts a table to the library default at the message sizes where confirmation found it slower.

use std::ops::Range;

use itertools::Itertools;

use super::confirmation_summary::CellComparison;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::{self, LayoutRules, Rule, Table};

use crate::model::results::Cell;

/// The algorithm that the runtime selects for `cell`, or `None` if it calls the library.
pub(super) fn find_runtime_algorithm<'a>(table: &'a Table, cell: &Cell) -> Option<&'a str> {
    let rule = table::find_rule(
        table.find_rules(cell.subject.name(), cell.layout)?,
        cell.bytes,
    )?;
    rule.ranking
        .iter()
        .find(|name| !name.runs_in_library())
        .map(|name| name.as_str())
}

/// A slowdown reverts the range between the geometric midpoints to the adjacent measured sizes. A
/// failure reverts the entire rule.
pub fn revert_slowdowns(
    table: &mut Table,
    comparisons: &mut [CellComparison],
    is_slowdown: fn(&[CellComparison]) -> bool,
) {
    let original_table = table.clone();
    comparisons.sort_by(|a, b| a.cell.cmp(&b.cell));
    let has_same_rules = |a: &CellComparison, b: &CellComparison| {
        (&a.cell.subject, a.cell.layout) == (&b.cell.subject, b.cell.layout)
    };
    for series in comparisons.chunk_by(has_same_rules) {
        let sizes = series
            .chunk_by(|a, b| a.cell.bytes == b.cell.bytes)
            .collect_vec();
        for (index, size_group) in sizes
            .iter()
            .enumerate()
            .filter(|(_, group)| is_slowdown(group))
        {
            let cell = &size_group[0].cell;
            let midpoint = |other: &&[CellComparison]| {
                (cell.bytes as f64 * other[0].cell.bytes as f64).sqrt() as u64 + 1
            };
            let mut range = sizes[..index].last().map_or(0, midpoint)
                ..sizes.get(index + 1).map_or(u64::MAX, midpoint);
            if size_group
                .iter()
                .any(|comparison| comparison.speedup == 0.0)
            {
                let rules = original_table
                    .find_rules(cell.subject.name(), cell.layout)
                    .unwrap_or_default();
                let (starts, ends): (Vec<_>, Vec<_>) = rules
                    .iter()
                    .map(|rule| rule.from_bytes)
                    .partition(|&from| from <= cell.bytes);
                range = *starts.last().unwrap_or(&0)..*ends.first().unwrap_or(&u64::MAX);
            }
            let selected_layout = original_table.find_layout(cell.subject.name(), cell.layout);
            if let (Some(selected_layout), Some(layouts)) = (
                selected_layout,
                table.collectives.get_mut(cell.subject.name()),
            ) {
                revert_nearest_layouts(layouts, selected_layout.layout_size, &range);
            }
        }
    }
    for comparison in comparisons {
        let has_choice = |table| find_runtime_algorithm(table, &comparison.cell).is_some();
        comparison.is_reverted = has_choice(&original_table) && !has_choice(table);
    }
}

/// Reverts `sizes` in the layout `layout_size`, and in each predicted layout whose nearest measured
/// layout it is.
fn revert_nearest_layouts(
    layouts: &mut [LayoutRules],
    layout_size: LayoutSize,
    sizes: &Range<u64>,
) {
    let measured = layouts
        .iter()
        .filter(|layout| layout.is_measured)
        .map(|layout| layout.layout_size)
        .collect_vec();
    for layout in layouts {
        let distance =
            |other: &LayoutSize| table::compute_layout_distance(*other, layout.layout_size);
        let is_nearest = measured
            .iter()
            .all(|other| distance(&layout_size) <= distance(other));
        if layout.layout_size == layout_size || !layout.is_measured && is_nearest {
            revert_size_range(&mut layout.rules, sizes);
        }
    }
}

/// Keeps the library's algorithms in the rankings: only exports use them, and exports are validated
/// separately.
fn revert_size_range(rules: &mut Vec<Rule>, sizes: &Range<u64>) {
    for from_bytes in [sizes.start, sizes.end]
        .into_iter()
        .filter(|&boundary| boundary < u64::MAX)
    {
        let insert_index = rules.partition_point(|rule| rule.from_bytes <= from_bytes);
        if let Some(rule) = rules[..insert_index]
            .last()
            .filter(|rule| rule.from_bytes < from_bytes)
        {
            rules.insert(
                insert_index,
                Rule {
                    from_bytes,
                    ..rule.clone()
                },
            );
        }
    }
    for rule in rules
        .iter_mut()
        .filter(|rule| sizes.contains(&rule.from_bytes))
    {
        let mut is_kept = rule.ranking.iter().map(|name| name.runs_in_library());
        rule.speedups.retain(|_| is_kept.next() == Some(true));
        rule.ranking.retain(|name| name.runs_in_library());
    }
    rules.dedup_by(|later, earlier| {
        (&later.ranking, &later.speedups) == (&earlier.ranking, &earlier.speedups)
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::table::Source;
    use crate::model::results::Cell;

    /// The rules of a measured and a predicted layout, given `speedups` at 100, 400 and 1600 bytes.
    fn revert_with_speedups(speedups: [f64; 3]) -> Vec<Vec<Rule>> {
        let mut table = Table::new("", Source::Measured);
        let layout = |node_count, is_measured| LayoutRules {
            layout_size: LayoutSize::uniform(node_count, 1),
            is_measured,
            rules: vec![
                Rule::new(0, &["ring", "openmpi/ring"]),
                Rule::new(1000, &["swing"]),
            ],
        };
        let layouts = vec![layout(4, true), layout(5, false), layout(16, true)];
        table.collectives.insert("allreduce".into(), layouts);
        let comparison = |(bytes, speedup)| CellComparison {
            cell: Cell::new("allreduce", LayoutSize::uniform(4, 1), bytes),
            speedup,
            interval: None,
            is_reverted: false,
        };
        let mut comparisons = [100, 400, 1600]
            .into_iter()
            .zip(speedups)
            .map(comparison)
            .collect_vec();
        revert_slowdowns(&mut table, &mut comparisons, |group| group[0].speedup < 1.0);
        assert!(
            comparisons
                .iter()
                .all(|comparison| comparison.is_reverted || comparison.speedup >= 1.0)
        );
        let layouts = table.collectives.remove("allreduce").unwrap();
        assert_eq!(layouts[2], layout(16, true));
        layouts
            .into_iter()
            .take(2)
            .map(|layout| layout.rules)
            .collect()
    }

    #[test]
    fn revert_slowdowns_reverts_only_the_surrounding_sizes() {
        let expected = vec![
            Rule::new(0, &["ring", "openmpi/ring"]),
            Rule::new(201, &["openmpi/ring"]),
            Rule::new(801, &["ring", "openmpi/ring"]),
            Rule::new(1000, &["swing"]),
        ];
        assert_eq!(
            revert_with_speedups([2.0, 0.8, 2.0]),
            [expected.clone(), expected]
        );
    }

    #[test]
    fn revert_slowdowns_reverts_the_entire_rule_after_a_failure() {
        let expected = vec![Rule::new(0, &["openmpi/ring"]), Rule::new(1000, &["swing"])];
        assert_eq!(
            revert_with_speedups([2.0, 0.0, 2.0]),
            [expected.clone(), expected]
        );
    }
}
