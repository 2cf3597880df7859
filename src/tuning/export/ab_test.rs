//! Measures an export's speedup over the library default (the baseline) in a paired A/B test.
//!
//! The two configurations need separate launches, and launch-to-launch noise exceeds the 5%
//! tolerance. Each round is therefore a pair of launches in alternating order, and a cell that
//! appears slower gets more rounds. The cells of a launch have correlated noise, so the confidence
//! interval treats rounds, not cells, as samples.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use statrs::statistics::Statistics;

use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::harness::launch::RankLauncher;
use crate::model::results::{Cell, Row, Status, Task};
use crate::runtime::library::TuningEnvironment;
use crate::util::statistics::{
    TimeEstimate, compute_geometric_mean, compute_margin_of_error, compute_median,
};
use crate::util::units::format_bytes;

/// A round counts as slower only if it exceeds the baseline by this factor and by this absolute
/// margin, which covers timer noise.
const SLOWDOWN_TOLERANCE: f64 = 1.05;
const SLOWDOWN_TOLERANCE_US: f64 = 0.1;
/// Every cell gets `MIN_ROUNDS`; a suspected regression gets up to `MAX_ROUNDS`.
const MIN_ROUNDS: usize = 2;
const MAX_ROUNDS: usize = 5;
/// The minimum for a confidence interval, because two rounds can agree by chance.
const MIN_SIGNIFICANT_ROUNDS: usize = 3;
/// A smaller speedup does not justify an export's side effects.
const MIN_SPEEDUP: f64 = 1.01;
/// A round is discarded if the core-to-core latencies of its two launches differ by more than this
/// factor.
const MAX_CORE_LATENCY_RATIO: f64 = 2.0;

/// The values that glibc's dynamic malloc thresholds reach in a long run. Without them, a library's
/// scratch buffers may page-fault on every call of a short launch, which can triple the latency.
const STEADY_STATE_MALLOC_VARIABLES: [(&str, &str); 2] = [
    ("MALLOC_MMAP_THRESHOLD_", "33554432"),
    ("MALLOC_TRIM_THRESHOLD_", "67108864"),
];

/// One cell's (baseline, exported) latency pairs, one per round.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct CellTimings {
    cell: Cell,
    #[serde(rename = "pairs_us")]
    latency_pairs_us: Vec<(f64, f64)>,
    /// The number of rounds in which the export exceeded the tolerance, with disjoint confidence
    /// intervals.
    #[serde(rename = "lost")]
    slower_round_count: usize,
    /// The status of a call that succeeds in the baseline but not under the export.
    #[serde(rename = "breakage")]
    failure_status: Option<String>,
}

impl CellTimings {
    fn add_round(&mut self, baseline: &Row, exported: &Row) {
        let get_latency = |row: &Row| {
            let value = row.latency_us.filter(|_| row.status == Status::Ok)?;
            let interval = (
                row.latency_low_us.unwrap_or(value),
                row.latency_high_us.unwrap_or(value),
            );
            Some(TimeEstimate { value, interval })
        };
        let core_latencies = baseline
            .core_to_core_latency_ns
            .zip(exported.core_to_core_latency_ns);
        let has_locality_mismatch =
            core_latencies.is_some_and(|(a, b)| a.max(b) > MAX_CORE_LATENCY_RATIO * a.min(b));
        match (get_latency(baseline), get_latency(exported)) {
            (Some(baseline_us), Some(exported_us)) if !has_locality_mismatch => {
                let is_slower = exported_us.is_slower_than(
                    baseline_us,
                    SLOWDOWN_TOLERANCE,
                    SLOWDOWN_TOLERANCE_US,
                );
                self.slower_round_count += usize::from(is_slower);
                self.latency_pairs_us
                    .push((baseline_us.value, exported_us.value));
            }
            (Some(_), None) if exported.status != Status::Failed => {
                self.failure_status = Some(exported.status.to_string());
            }
            _ => {}
        }
    }

    /// The logarithm of the speedup in each of the first `round_count` pairs.
    fn list_log_speedups(&self, round_count: usize) -> Vec<f64> {
        let pairs = self.latency_pairs_us.iter().take(round_count);
        pairs
            .map(|(baseline_us, exported_us)| (baseline_us / exported_us).ln())
            .collect()
    }

    /// The median speedup over all rounds, computed on logarithms.
    fn compute_median_speedup(&self) -> Option<f64> {
        compute_median(self.list_log_speedups(MAX_ROUNDS)).map(f64::exp)
    }

    fn is_undecided(&self) -> bool {
        let (slower_count, round_count) = (self.slower_round_count, self.latency_pairs_us.len());
        !self.is_regression()
            && (slower_count == round_count
                || (round_count > MIN_ROUNDS && slower_count + 1 == round_count))
    }

    /// Whether the call failed under the export, or was slower in at least `MAX_ROUNDS - 1` rounds,
    /// which noise is unlikely to cause.
    fn is_regression(&self) -> bool {
        self.failure_status.is_some() || self.slower_round_count + 1 >= MAX_ROUNDS
    }
}

/// The result of the A/B test.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SpeedupReport {
    #[serde(rename = "comparisons")]
    cell_timings: Vec<CellTimings>,
    /// The number of rounds beyond [`MIN_ROUNDS`] that measured every cell.
    #[serde(default)]
    extra_round_count: usize,
}

/// Lists a small and a large message size, to detect side effects on an untuned collective.
pub(super) fn list_spot_check_cells(collective: Collective, layout: LayoutSize) -> Vec<Cell> {
    let sizes: &[u64] = if collective == Collective::Barrier {
        &[0]
    } else {
        &[64, 64 << 10]
    };
    (sizes
        .iter()
        .map(|&bytes| Cell::new(collective, layout, bytes)))
    .collect()
}

/// Measures the algorithm `default` in each cell, with and without `export_environment`.
pub fn measure_speedup(
    cells: &[Cell],
    export_environment: &TuningEnvironment,
    launcher: &mut dyn RankLauncher,
) -> Result<SpeedupReport> {
    let create_timings = |cell: &Cell| CellTimings {
        cell: cell.clone(),
        latency_pairs_us: Vec::new(),
        slower_round_count: 0,
        failure_status: None,
    };
    let mut cell_timings: Vec<CellTimings> = cells.iter().map(create_timings).collect();
    for round in 0..MAX_ROUNDS {
        let pending = cell_timings
            .iter_mut()
            .filter(|timings| round < MIN_ROUNDS || timings.is_undecided())
            .collect_vec();
        measure_round(pending, round, export_environment, launcher)?;
    }
    Ok(SpeedupReport {
        cell_timings,
        extra_round_count: 0,
    })
}

/// Runs one pair of launches and adds the latencies to each of `cell_timings`.
fn measure_round(
    cell_timings: Vec<&mut CellTimings>,
    round: usize,
    export_environment: &TuningEnvironment,
    launcher: &mut dyn RankLauncher,
) -> Result<()> {
    let create_task = |timings: &&mut CellTimings| Task {
        cell: timings.cell.clone(),
        algorithm: DEFAULT.into(),
    };
    let tasks = cell_timings.iter().map(create_task).collect_vec();
    if tasks.is_empty() {
        return Ok(());
    }
    let mut measure = |mut environment: TuningEnvironment| -> Result<BTreeMap<Cell, Row>> {
        for (name, value) in STEADY_STATE_MALLOC_VARIABLES {
            environment.set(name, value);
        }
        let rows = launcher.measure(&tasks, &environment)?.into_iter();
        Ok(rows.map(|row| (row.task.cell.clone(), row)).collect())
    };
    // Alternate the order, so that warm-up drift favors neither configuration.
    let early_exported_rows = (round % 2 == 1)
        .then(|| measure(export_environment.clone()))
        .transpose()?;
    let baseline_rows = measure(TuningEnvironment::default())?;
    let exported_rows =
        early_exported_rows.map_or_else(|| measure(export_environment.clone()), Ok)?;
    for timings in cell_timings {
        if let (Some(baseline_row), Some(exported_row)) = (
            baseline_rows.get(&timings.cell),
            exported_rows.get(&timings.cell),
        ) {
            timings.add_round(baseline_row, exported_row);
        }
    }
    Ok(())
}

impl SpeedupReport {
    /// The cells in which the export is slower or fails.
    pub fn list_regressions(&self) -> impl Iterator<Item = &Cell> {
        (self
            .cell_timings
            .iter()
            .filter(|timings| timings.is_regression()))
        .map(|timings| &timings.cell)
    }

    /// Lists each compared cell's log speedups by round. Rounds that measured only suspected
    /// regressions are excluded, because they would bias the mean.
    fn list_log_speedups(&self) -> Vec<Vec<f64>> {
        let round_count = MIN_ROUNDS + self.extra_round_count;
        (self.cell_timings.iter())
            .map(|timings| timings.list_log_speedups(round_count))
            .filter(|log_speedups| !log_speedups.is_empty())
            .collect()
    }

    /// The geometric mean over the cells that could be compared.
    pub fn compute_mean_speedup(&self) -> Option<f64> {
        let cells = self.list_log_speedups();
        (!cells.is_empty()).then(|| {
            cells
                .iter()
                .map(|log_speedups| log_speedups.mean())
                .mean()
                .exp()
        })
    }

    /// The Student's t interval of [`Self::compute_mean_speedup`]; `None` with fewer than
    /// [`MIN_SIGNIFICANT_ROUNDS`] rounds.
    pub fn compute_confidence_interval(&self) -> Option<(f64, f64)> {
        let cells = self.list_log_speedups();
        let round_count = cells.iter().map(Vec::len).max()?;
        if round_count < MIN_SIGNIFICANT_ROUNDS {
            return None;
        }
        // Use deviations from each cell's mean, so that a cell with a missing round does not bias
        // that round.
        let round_deviations = (0..round_count).map(|round| {
            (cells.iter())
                .filter_map(|log_speedups| Some(log_speedups.get(round)? - log_speedups.mean()))
                .mean()
        });
        let factor = compute_margin_of_error(round_deviations)?.exp();
        let speedup = self.compute_mean_speedup()?;
        Some((speedup / factor, speedup * factor))
    }

    /// Whether there is no regression and the mean speedup is at least [`MIN_SPEEDUP`].
    fn is_candidate(&self) -> bool {
        self.list_regressions().next().is_none() && self.compute_mean_speedup() >= Some(MIN_SPEEDUP)
    }

    /// Whether the speedup justifies recommending the export.
    pub fn is_significant(&self) -> bool {
        let interval = self.compute_confidence_interval();
        self.is_candidate() && interval.is_some_and(|(low, _)| low > 1.0)
    }

    /// Measures all cells again while further rounds could make the speedup significant.
    pub fn measure_until_decided(
        &mut self,
        export_environment: &TuningEnvironment,
        launcher: &mut dyn RankLauncher,
    ) -> Result<()> {
        for round in MIN_ROUNDS + self.extra_round_count..MAX_ROUNDS {
            if !self.is_candidate() || self.is_significant() {
                break;
            }
            let incomplete = (self.cell_timings.iter_mut())
                .filter(|timings| timings.latency_pairs_us.len() <= round);
            measure_round(incomplete.collect(), round, export_environment, launcher)?;
            self.extra_round_count += 1;
        }
        Ok(())
    }

    /// The speedup with its interval, such as `1.20x (95% interval 1.15x to 1.25x)`.
    pub fn format_speedup(&self) -> Option<String> {
        let interval = (self.compute_confidence_interval())
            .map(|(low, high)| format!(" (95% interval {low:.2}x to {high:.2}x)"));
        let speedup = self.compute_mean_speedup()?;
        Some(format!("{speedup:.2}x{}", interval.unwrap_or_default()))
    }

    /// The reason to reject the export, or `None` if its speedup is significant.
    pub fn get_rejection_reason(&self) -> Option<&'static str> {
        if self.list_regressions().next().is_some() {
            Some("it regresses against the library default")
        } else if self.compute_mean_speedup().is_none() {
            Some("its speedup could not be measured")
        } else {
            (!self.is_significant()).then_some("it gives no statistically significant speedup")
        }
    }

    /// Replaces the cells that `later` has measured again.
    pub(super) fn replace_cells(&mut self, later: SpeedupReport) {
        for remeasured in later.cell_timings {
            self.cell_timings
                .retain(|timings| timings.cell != remeasured.cell);
            self.cell_timings.push(remeasured);
        }
    }
}

fn format_size_and_layout(cell: &Cell) -> String {
    format!("{} on {}", format_bytes(cell.bytes), cell.layout)
}

impl fmt::Display for SpeedupReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(overall) = self.format_speedup() else {
            return writeln!(f, "The export's speedup could not be measured.");
        };
        let compared = self
            .cell_timings
            .iter()
            .filter_map(|timings| Some((timings, timings.compute_median_speedup()?)));
        let cell_count = compared.clone().count();
        writeln!(
            f,
            "Exported rules: {overall} speedup over the library default in {cell_count} cell(s)."
        )?;
        let by_collective = compared.into_group_map_by(|(timings, _)| &timings.cell.subject);
        for (collective, speedups) in by_collective.into_iter().sorted_by_key(|(name, _)| *name) {
            let mean = compute_geometric_mean(speedups.iter().map(|(_, speedup)| *speedup));
            let extremes = speedups
                .iter()
                .minmax_by(|a, b| a.1.total_cmp(&b.1))
                .into_option();
            if let Some(((worst, min_speedup), (best, max_speedup))) = extremes {
                let (worst_cell, best_cell) = (
                    format_size_and_layout(&worst.cell),
                    format_size_and_layout(&best.cell),
                );
                writeln!(
                    f,
                    "  {collective}: {mean:.2}x, from {min_speedup:.2}x ({worst_cell}) to {max_speedup:.2}x ({best_cell})"
                )?;
            }
        }
        for timings in self
            .cell_timings
            .iter()
            .filter(|timings| timings.is_regression())
        {
            let reason = timings.failure_status.as_deref().unwrap_or("slower");
            writeln!(
                f,
                "  REGRESSION: {} of {} ({reason})",
                timings.cell.subject,
                format_size_and_layout(&timings.cell)
            )?;
        }
        Ok(())
    }
}
