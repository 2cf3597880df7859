//! Finds adjacent sizes whose best algorithms differ, and lists the tasks that refine those
//! crossovers.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::table::Objective;
use crate::model::results::{Cell, Row, Task};

/// An interval is bisected only if the ratio of its sizes exceeds this.
const MIN_SIZE_RATIO: f64 = 1.5;

/// For each crossover, lists the default and both best algorithms at the geometric midpoint.
pub fn list_midpoint_tasks(rows: &[Row], objective: Objective) -> Vec<Task> {
    let make_midpoint_tasks = |(below, above): (&Task, &Task)| {
        let (low, high) = (below.cell.bytes, above.cell.bytes);
        let midpoint = (low as f64 * high as f64).sqrt() as u64;
        // Round up to three significant bits, and to a multiple of every datatype's size.
        let unit = (1 << midpoint.max(1).ilog2().saturating_sub(2)).max(8);
        let bytes = midpoint.next_multiple_of(unit);
        let cell = Cell {
            bytes,
            ..below.cell.clone()
        };
        let make_task = |algorithm: &str| Task {
            cell: cell.clone(),
            algorithm: algorithm.into(),
        };
        let can_bisect = high as f64 > MIN_SIZE_RATIO * low as f64 && low < bytes && bytes < high;
        can_bisect.then(|| [DEFAULT, &below.algorithm, &above.algorithm].map(make_task))
    };
    find_winner_changes(rows, objective)
        .into_iter()
        .filter_map(make_midpoint_tasks)
        .flatten()
        .collect()
}

/// For each crossover, lists each side's best algorithm at the other side's size. Interpolating the
/// threshold requires both.
pub fn list_adjacent_winner_tasks(rows: &[Row], objective: Objective) -> Vec<Task> {
    let swap_algorithms = |(a, b): (&Task, &Task)| {
        [(a, b), (b, a)].map(|(target, other)| Task {
            cell: target.cell.clone(),
            algorithm: other.algorithm.clone(),
        })
    };
    find_winner_changes(rows, objective)
        .into_iter()
        .flat_map(swap_algorithms)
        .unique()
        .collect()
}

/// Returns the best tasks of each pair of adjacent sizes whose best algorithms differ.
fn find_winner_changes(rows: &[Row], objective: Objective) -> Vec<(&Task, &Task)> {
    let mut best = BTreeMap::<(Cell, u64), (f64, &Task)>::new();
    for (row, cost) in rows
        .iter()
        .filter_map(|row| Some((row, row.get_objective_value(objective)?)))
    {
        let cell = &row.task.cell;
        let key = (
            Cell {
                bytes: 0,
                ..cell.clone()
            },
            cell.bytes,
        );
        let best = best.entry(key).or_insert((cost, &row.task));
        if cost < best.0 {
            *best = (cost, &row.task);
        }
    }
    let pairs = best
        .iter()
        .tuple_windows::<(_, _)>()
        .filter(|(a, b)| a.0.0 == b.0.0);
    pairs
        .map(|(a, b)| (a.1.1, b.1.1))
        .filter(|(a, b)| a.algorithm != b.algorithm)
        .collect()
}
