//! Writes `compute.csv` and prints a summary of a campaign's workload results.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use anyhow::Result;
use itertools::Itertools;

use crate::model::results::{Row, escape_formula};
use crate::model::workloads::{DataLayout, Granularity, Workload, WorkloadMetrics};
use crate::util::files;
use crate::util::text_table::{Left, Right, TextTable};

pub const COMPUTE_FILE: &str = "compute.csv";
const VERSION: u32 = 1;

/// A node is reported if it was slow in at least one of this many measurements. A low threshold
/// catches intermittent faults, such as bad memory.
const SLOW_NODE_MAX_PERIOD: usize = 4;

/// The rows of a campaign that measure workloads.
pub struct WorkloadSummary<'a>(Vec<WorkloadRow<'a>>);

struct WorkloadRow<'a> {
    row: &'a Row,
    workload: Workload,
    metrics: WorkloadMetrics,
    /// Whether this data layout or granularity has the highest throughput in its cell.
    is_best: bool,
}

type ComputeColumn = (&'static str, fn(&WorkloadRow) -> String);

const COLUMNS: &[ComputeColumn] = &[
    ("workload", |entry| entry.workload.name_parts().0.into()),
    ("routine", |entry| entry.workload.name_parts().1.into()),
    ("size", |entry| entry.workload.name_parts().2.to_string()),
    ("variant", |entry| entry.row.task.algorithm.to_string()),
    ("leading_dimension", |entry| {
        format_optional(entry.get_leading_dimension())
    }),
    ("work_items", |entry| {
        format_optional(
            entry
                .parse_granularity()
                .map(|granularity| granularity.work_item_count),
        )
    }),
    ("batch", |entry| {
        format_optional(
            entry
                .parse_granularity()
                .map(|granularity| granularity.batch_size),
        )
    }),
    ("devices", |entry| {
        format_optional(
            entry
                .parse_granularity()
                .map(|granularity| granularity.device_count),
        )
    }),
    ("nodes", |entry| {
        entry.row.task.cell.layout.node_count.to_string()
    }),
    ("ranks_per_node", |entry| {
        entry.row.task.cell.layout.ranks_per_node.to_string()
    }),
    ("ranks", |entry| {
        entry.row.task.cell.layout.rank_count.to_string()
    }),
    ("bytes", |entry| entry.row.task.cell.bytes.to_string()),
    ("gflops", |entry| format_float(entry.metrics.gflops)),
    ("efficiency", |entry| {
        format_float(entry.metrics.efficiency())
    }),
    ("bound_gflops", |entry| {
        format_float(entry.metrics.bound_gflops)
    }),
    ("limit", |entry| entry.metrics.bottleneck.clone()),
    ("peak_gflops", |entry| {
        format_float(entry.metrics.peak_gflops)
    }),
    ("gbytes_per_s", |entry| {
        format_float(entry.metrics.gbytes_per_s)
    }),
    ("evaluations_per_s", |entry| {
        format_float(entry.metrics.evaluations_per_s)
    }),
    ("best_fitness", |entry| {
        format_float(entry.metrics.best_fitness)
    }),
    ("error", |entry| format_float(entry.metrics.error)),
    ("is_best", |entry| entry.is_best.to_string()),
    ("time_us", |entry| format_float(entry.row.latency_us)),
    ("skew_us", |entry| format_float(entry.row.skew_us)),
    ("repetitions", |entry| {
        format_optional(entry.row.repetition_count)
    }),
    ("energy_j", |entry| format_float(entry.row.energy_j)),
    ("power_w", |entry| format_float(entry.row.power_w)),
    ("slow_nodes", |entry| {
        entry.metrics.slow_nodes.keys().join(" ")
    }),
    ("ran_on", |entry| entry.metrics.implementation.clone()),
    ("status", |entry| entry.row.status.to_string()),
    ("job", |entry| entry.row.job.clone()),
    ("note", |entry| entry.row.note.clone()),
    ("format_version", |_| VERSION.to_string()),
];

fn format_optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Rounds to seven significant digits. `None` gives an empty string.
fn format_float(value: Option<f64>) -> String {
    let rounded = value.and_then(|value| format!("{value:.6e}").parse::<f64>().ok());
    format_optional(rounded.map(|value| format!("{value:?}")))
}

impl WorkloadRow<'_> {
    fn parse_granularity(&self) -> Option<Granularity> {
        Granularity::parse(&self.row.task.algorithm).ok()
    }

    fn get_leading_dimension(&self) -> Option<usize> {
        let Workload::Blas(routine, size) = self.workload else {
            return None;
        };
        let layout = DataLayout::parse(routine, &self.row.task.algorithm).ok()?;
        (routine.level() > 1).then_some(size + layout.padding)
    }

    fn get_throughput(&self) -> f64 {
        self.metrics.throughput().unwrap_or(0.0)
    }
}

impl<'a> WorkloadSummary<'a> {
    pub fn from_rows(rows: &'a [Row]) -> Self {
        let mut entries = Vec::new();
        for row in rows {
            let Some(workload) = row.task.cell.subject.as_workload() else {
                continue;
            };
            entries.push(WorkloadRow {
                row,
                workload: workload.clone(),
                metrics: row.workload_metrics.as_deref().cloned().unwrap_or_default(),
                is_best: false,
            });
        }
        let measured = entries
            .iter_mut()
            .filter(|entry| entry.get_throughput() > 0.0);
        let best_entries = (measured.into_grouping_map_by(|entry| entry.row.task.cell.clone()))
            .max_by(|_, a, b| a.get_throughput().total_cmp(&b.get_throughput()));
        best_entries
            .into_values()
            .for_each(|best| best.is_best = true);
        Self(entries)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let mut csv = csv::Writer::from_writer(Vec::new());
        csv.write_record(COLUMNS.iter().map(|column| column.0))?;
        for entry in &self.0 {
            csv.write_record(
                COLUMNS
                    .iter()
                    .map(|column| escape_formula(&column.1(entry)).into_owned()),
            )?;
        }
        files::write_atomically(path, csv.into_inner()?)
    }

    /// The best variant for each cell and device count, with its speedup over the worst variant.
    fn list_best_variants(&self) -> Vec<(&WorkloadRow<'a>, f64)> {
        let key = |entry: &WorkloadRow<'a>| {
            let device_count = entry
                .parse_granularity()
                .map(|granularity| granularity.device_count);
            (entry.row.task.cell.clone(), device_count)
        };
        let measured = || self.0.iter().filter(|entry| entry.get_throughput() > 0.0);
        let groups = measured().into_group_map_by(|entry| key(entry));
        let find_best = |key| {
            let extremes = groups[&key]
                .iter()
                .minmax_by(|a, b| a.get_throughput().total_cmp(&b.get_throughput()));
            let (worst, best) = extremes.into_option()?;
            Some((*best, best.get_throughput() / worst.get_throughput()))
        };
        measured().map(key).unique().filter_map(find_best).collect()
    }

    fn write_slow_nodes(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is_multi_node = |entry: &&WorkloadRow| {
            entry.get_throughput() > 0.0 && entry.row.task.cell.layout.node_count > 1
        };
        let mut measurement_counts = HashMap::new();
        let mut slowdowns = Vec::new();
        for entry in self.0.iter().filter(is_multi_node) {
            // All measurements of one job and layout use the same nodes.
            let launch = (&entry.row.job, entry.row.task.cell.layout);
            *measurement_counts.entry(launch).or_insert(0) += 1;
            let nodes = entry.metrics.slow_nodes.iter();
            slowdowns.extend(nodes.map(|(node, &ratio)| ((node, launch), ratio)));
        }
        if measurement_counts.is_empty() {
            return writeln!(f, "Slow nodes: detection needs at least two nodes.");
        }
        let mut slowdowns = slowdowns.into_iter().into_group_map();
        slowdowns.retain(|(_, launch), ratios| {
            SLOW_NODE_MAX_PERIOD * ratios.len() >= measurement_counts[launch]
        });
        writeln!(
            f,
            "Slow nodes:{}",
            if slowdowns.is_empty() { " none." } else { "" }
        )?;
        for ((node, launch), ratios) in slowdowns.into_iter().sorted_by_key(|group| group.0) {
            writeln!(
                f,
                "  {node} took {:.2} times the median node's time, in {} of {} measurements on {}",
                ratios.iter().sum::<f64>() / ratios.len() as f64,
                ratios.len(),
                measurement_counts[&launch],
                launch.1
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for WorkloadSummary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut table = TextTable::new(&[
            ("workload", Left),
            ("ranks", Left),
            ("best layout or granularity", Left),
            ("vs. worst", Right),
            ("throughput per node", Left),
        ]);
        for (entry, speedup) in self.list_best_variants() {
            let (task, metrics) = (&entry.row.task, &entry.metrics);
            let rate = entry.get_throughput();
            let throughput = match metrics.efficiency() {
                Some(efficiency) => format!(
                    "{rate:.2} Gflop/s, {efficiency:.2} of its bound ({})",
                    metrics.bottleneck
                ),
                None => format!(
                    "{rate:.0} evaluations/s, best fitness {}",
                    format_float(metrics.best_fitness)
                ),
            };
            let (cell, speedup) = (&task.cell, format!("{speedup:.2}x"));
            table.add_row(&[
                &cell.subject,
                &cell.layout,
                &task.algorithm,
                &speedup,
                &throughput,
            ]);
        }
        write!(f, "{table}")?;
        self.write_slow_nodes(f)
    }
}
