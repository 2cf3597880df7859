//! Defines the columns of a results file, for both the reader and the writer.

use super::Row;

/// The current format version, which is written in every row.
pub const VERSION: u32 = 1;
pub const VERSION_COLUMN: &str = "format_version";

/// Holds [`Row::workload_metrics`] as JSON.
pub const WORKLOAD_METRICS_COLUMN: &str = "workload_figures";

/// The leading columns of the header, which identify the task.
pub const KEY_COLUMNS: &str = "collective,algorithm,nodes,ranks_per_node,ranks,bytes";

/// A column's name, and accessors for the corresponding field of [`Row`].
pub struct ResultsColumn<T> {
    pub name: &'static str,
    pub get: fn(&Row) -> &T,
    pub set: fn(&mut Row, T),
}

/// Column names are explicit literals, so that renaming a field cannot change the file format.
macro_rules! columns {
    ($($name:literal => $($field:ident).+),* $(,)?) => {
        &[$(ResultsColumn {
            name: $name,
            get: |row| &row.$($field).+,
            set: |row, value| row.$($field).+ = value,
        }),*]
    };
}

pub const METRIC_COLUMNS: &[ResultsColumn<Option<f64>>] = columns![
    "latency_us" => latency_us,
    "latency_low_us" => latency_low_us,
    "latency_high_us" => latency_high_us,
    "run_time_us" => run_time_us,
    "elapsed_us" => elapsed_us,
    "skew_us" => skew_us,
    "energy_j" => energy_j,
    "power_w" => power_w,
    "idle_power_w" => idle_power_w,
    "handover_ns" => core_to_core_latency_ns,
    "share_of_bound" => bound_efficiency,
];

pub const COUNT_COLUMNS: &[ResultsColumn<Option<u32>>] = columns![
    "repetitions" => repetition_count,
    "missed_starts" => missed_start_count,
];

pub const CONDITION_COLUMNS: &[ResultsColumn<String>] = columns![
    "arrival" => task.cell.arrival,
    "datatype" => task.cell.datatype,
    "op" => task.cell.op,
    "placement" => task.cell.placement,
    "buffers" => task.cell.buffers,
    "memory" => task.cell.memory,
];

pub const TEXT_COLUMNS: &[ResultsColumn<String>] = columns![
    "library" => library,
    "system" => system,
    "job" => job,
    "note" => note,

];
