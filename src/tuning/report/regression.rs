//! Detects regressions: algorithms that are slower than in a baseline, or that now fail.

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::aggregate::{AggregatedResults, AlgorithmMetrics, CellResults, describe_cell};
use super::headline::format_ratio;
use super::significance::{self, MeasurementPair, RegressionEvidence};
use super::{MAX_LISTED, resolve_results_path};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::table::{Source, Table, find_rule};
use crate::harness::campaign::TABLE_FILE;
use crate::runtime::system::describe_differences;
use crate::util::statistics::compute_geometric_mean;

/// Measurements whose core-to-core latencies differ by more than this factor are not comparable.
const MAX_CORE_LATENCY_RATIO: f64 = 1.5;

#[derive(Serialize)]
pub struct Regressions {
    baseline: String,
    /// One sentence per element.
    summary: Vec<String>,
    pub count: usize,
    /// Whether an algorithm now fails, or several launches agree on a slowdown.
    pub is_replicated: bool,
    /// Worst first.
    worst: Vec<RegressionRow>,
    /// The largest slowdowns that are not significant.
    insignificant: Vec<RegressionRow>,
}

#[derive(Serialize)]
struct RegressionRow {
    cell: String,
    algorithm: String,
    before_us: f64,
    /// The new latency, or the failure status.
    after: String,
}

impl Regressions {
    /// Compares `after` with the campaign directory or results file at `baseline_path`.
    pub(super) fn detect(
        baseline_path: &Path,
        after: &AggregatedResults,
        tolerance: f64,
    ) -> Result<Self> {
        let before = AggregatedResults::read(
            &[resolve_results_path(baseline_path)],
            after.is_across_systems,
        )?;
        let table = Some(baseline_path.join(TABLE_FILE)).filter(|path| path.exists());
        let table = table.as_deref().map(Table::read).transpose()?;
        let baseline = baseline_path.display().to_string();

        let matched_cells = match_cells(&before, after);
        let failures = matched_cells
            .iter()
            .flat_map(|&cell_pair| list_new_failures(cell_pair));
        let failures = failures.collect_vec();
        let mut pairs = list_pairs(&matched_cells, table.as_ref());
        let pair_count = pairs.len();
        pairs.retain(has_same_core_locality);
        ensure!(
            !pairs.is_empty() || !failures.is_empty(),
            "no measurement can be compared with one in {baseline}: {}",
            match pair_count {
                0 => "their cells, conditions or algorithms differ, or only one is simulated",
                _ => "their core-to-core latencies differ (`handover_ns`)",
            }
        );

        let test_result = significance::test_regressions(&mut pairs, tolerance);
        let list_slowdowns = |has_regressed: bool| {
            let tested = pairs.iter().zip(&test_result.evidence);
            let selected = tested
                .filter(|&(_, &evidence)| (evidence != RegressionEvidence::None) == has_regressed);
            let slower = selected.map(|(pair, _)| pair);
            slower
                .filter(|pair| pair.is_slower(tolerance))
                .sorted_by(|a, b| b.ratio().total_cmp(&a.ratio()))
        };
        let (regressed, insignificant) = (list_slowdowns(true), list_slowdowns(false));
        let count = failures.len() + regressed.len();
        let mut summary = vec![format!(
            "{count} significant regressions in {} comparisons, at a noise threshold of {}.",
            pairs.len(),
            format_ratio(test_result.noise_threshold)
        )];
        summary.extend(list_notes(
            &pairs,
            insignificant.len(),
            pair_count - pairs.len(),
        ));
        let systems = matched_cells
            .iter()
            .map(|pair| pair.map(|cell_results| cell_results.key.system.as_str()));
        let mut recorded = systems.filter(|pair| !pair.contains(&""));
        if let Some(pair) = recorded.find(|[before, after]| before != after) {
            summary.push(format!(
                "The systems differ ({}).",
                describe_differences(&pair)
            ));
        }
        let is_replicated = !failures.is_empty()
            || test_result
                .evidence
                .contains(&RegressionEvidence::SeveralLaunches);
        let worst = failures
            .into_iter()
            .chain(regressed.map(RegressionRow::from_pair));
        Ok(Self {
            baseline,
            summary,
            count,
            is_replicated,
            worst: worst.take(MAX_LISTED).collect(),
            insignificant: insignificant
                .map(RegressionRow::from_pair)
                .take(MAX_LISTED)
                .collect(),
        })
    }
}

fn list_notes(
    pairs: &[MeasurementPair],
    insignificant_count: usize,
    excluded_count: usize,
) -> impl Iterator<Item = String> {
    let ratios = pairs.iter().map(MeasurementPair::ratio).collect_vec();
    let mean_note = (!ratios.is_empty()).then(|| {
        let mean_ratio = format_ratio(compute_geometric_mean(ratios));
        format!("Latencies are {mean_ratio} those of the baseline (geometric mean).")
    });
    let insignificant = (insignificant_count > 0).then(|| {
        format!("{insignificant_count} other slowdowns are within the launch-to-launch noise.")
    });
    let excluded = (excluded_count > 0).then(|| {
        format!(
            "Another {excluded_count} were excluded because their core-to-core latencies differ."
        )
    });
    [mean_note, insignificant, excluded].into_iter().flatten()
}

/// Pairs each cell with its baseline, regardless of library and system, which an upgrade changes.
/// The same library is preferred, and a system that is in both results is compared only with
/// itself.
fn match_cells<'a>(
    before: &'a AggregatedResults,
    after: &'a AggregatedResults,
) -> Vec<[&'a CellResults; 2]> {
    let key = |cell_results: &'a CellResults| {
        let setting = &cell_results.key;
        (&setting.cell, setting.source == Source::Simulated)
    };
    let timed = before
        .cells
        .iter()
        .filter(|cell_results| !cell_results.points.is_empty());
    let baseline = timed.into_group_map_by(|&cell_results| key(cell_results));
    let baseline_systems: FxHashSet<_> = before.list_systems().collect();
    let pair_with_baseline = |current: &'a CellResults| {
        let candidates = baseline.get(&key(current))?.iter().copied();
        let system = current.key.system.as_str();
        let candidates = candidates.filter(|candidate| {
            candidate.key.system == system || !baseline_systems.contains(system)
        });
        let baseline_cell = candidates.max_by_key(|candidate| {
            (
                candidate.key.library == current.key.library,
                candidate.key == current.key,
            )
        })?;
        Some([baseline_cell, current])
    };
    after.cells.iter().filter_map(pair_with_baseline).collect()
}

fn list_pairs<'a>(
    matched_cells: &[[&'a CellResults; 2]],
    table: Option<&Table>,
) -> Vec<MeasurementPair<'a>> {
    let mut condition_indices = FxHashMap::default();
    let mut pairs = Vec::new();
    for &[before, after] in matched_cells {
        let (cell, next_index) = (&after.key.cell, condition_indices.len());
        let key = (&cell.subject, &cell.arrival, after.describe_conditions());
        let conditions = *condition_indices.entry(key).or_insert(next_index);
        let tuned = list_tuned_algorithms(before, table);
        let baseline = (before.points.iter()).map(|point| (&point.algorithm, point));
        let baseline: FxHashMap<_, &AlgorithmMetrics> = baseline.collect();
        pairs.extend(after.points.iter().filter_map(|point| {
            let algorithm = point.algorithm.as_str();
            Some(MeasurementPair {
                conditions_index: conditions,
                cell,
                before: baseline.get(&point.algorithm)?,
                after: point,
                is_in_use: algorithm == DEFAULT || tuned.contains(&algorithm),
            })
        }));
    }
    pairs
}

/// The table's first-ranked algorithm and the runtime's selection; without a table, the fastest
/// algorithm in `baseline`.
fn list_tuned_algorithms<'a>(baseline: &'a CellResults, table: Option<&'a Table>) -> Vec<&'a str> {
    let Some(table) = table else {
        return vec![&baseline.points[0].algorithm];
    };
    let cell = &baseline.key.cell;
    let rules = table.find_rules(cell.subject.name(), cell.layout);
    let rule = rules.and_then(|rules| find_rule(rules, cell.bytes));
    let ranking = || rule.iter().flat_map(|rule| &rule.ranking);
    let runtime_algorithm = ranking().find(|name| !name.runs_in_library());
    ranking()
        .take(1)
        .chain(runtime_algorithm)
        .map(|name| name.as_str())
        .collect()
}

fn has_same_core_locality(pair: &MeasurementPair) -> bool {
    let latencies = pair
        .before
        .core_to_core_latency_ns
        .zip(pair.after.core_to_core_latency_ns);
    latencies.is_none_or(|(a, b)| a.max(b) <= MAX_CORE_LATENCY_RATIO * a.min(b))
}

fn list_new_failures([before, after]: [&CellResults; 2]) -> impl Iterator<Item = RegressionRow> {
    let failures = after
        .failed_algorithms
        .iter()
        .unique_by(|(algorithm, _)| algorithm);
    let failures = failures.filter(|(algorithm, _)| after.find_point(algorithm).is_none());
    failures.filter_map(|(algorithm, status)| {
        Some(RegressionRow {
            cell: describe_cell(&after.key.cell),
            algorithm: algorithm.clone(),
            before_us: before.find_point(algorithm)?.latency_us,
            after: status.to_string(),
        })
    })
}

impl RegressionRow {
    fn from_pair(pair: &MeasurementPair) -> Self {
        Self {
            cell: describe_cell(pair.cell),
            algorithm: pair.after.algorithm.clone(),
            before_us: pair.before.latency_us,
            after: format!(
                "{} us ({})",
                pair.after.latency_us,
                format_ratio(pair.ratio())
            ),
        }
    }
}

impl fmt::Display for Regressions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MAX_PRINTED_COUNT: usize = 10;
        writeln!(f, "Against {}: {}", self.baseline, self.summary.join("\n"))?;
        for row in self.worst.iter().take(MAX_PRINTED_COUNT) {
            writeln!(
                f,
                "  {}, {}: from {} us to {}",
                row.cell, row.algorithm, row.before_us, row.after
            )?;
        }
        Ok(())
    }
}
