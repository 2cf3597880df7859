//! Represents one table of benchmark output independently of the benchmark, and converts it to
//! result rows.

use itertools::Itertools;

use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Source;
use crate::model::results::{Cell, HOST_MEMORY, Row, Status, Subject, Task};

pub const DEVICE_MEMORY: &str = "device";
pub const MANAGED_MEMORY: &str = "managed";

/// How a benchmark's size column relates to the `bytes` column of results.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum SizeConvention {
    #[default]
    SameAsResults,
    /// The benchmark reports the sum of all ranks' blocks, and `bytes` is one block.
    AllBlocks,
    /// The benchmark reports one block, and `bytes` is the full vector.
    OneBlock,
}

#[derive(Default)]
pub struct ImportedSeries {
    /// The line number of the table's title or header.
    pub line_number: usize,
    pub collective: String,
    /// `NCCL` or `RCCL`; `None` for an MPI library.
    pub gpu_library: Option<&'static str>,
    /// `None` where the file does not state it.
    pub memory: Option<&'static str>,
    /// The `system` column; empty if the file does not describe the system.
    pub system: String,
    pub has_derived_datatype: bool,
    pub has_concurrent_groups: bool,
    pub size_convention: SizeConvention,
    pub rank_count: Option<u32>,
    /// The size of `MPI_COMM_WORLD`, including idle ranks.
    pub world_size: Option<u32>,
    /// The world ranks of the participants; empty if they are `0..rank_count`.
    pub world_ranks: Vec<u32>,
    pub layout: Option<LayoutSize>,
    pub timings: Vec<ImportedTiming>,
}

#[derive(Default)]
pub struct ImportedTiming {
    pub size: u64,
    pub mean_us: Option<f64>,
    pub max_us: Option<f64>,
    pub repetition_count: Option<u32>,
    /// Empty where unknown.
    pub datatype: String,
    pub op: String,
    /// The status and note of a failed measurement.
    pub failure: Option<(Status, &'static str)>,
}

pub const VALIDATION_FAILURE: (Status, &str) =
    (Status::Wrong, "the benchmark's check of the result failed");

pub fn parse_nonnegative(field: &str) -> Option<f64> {
    field
        .parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value >= 0.0)
}

/// Converts a name such as `MPI_INT` to the value of the `datatype` column.
pub fn normalize_datatype(name: &str) -> String {
    let name = name.trim_matches([' ', '.']).to_lowercase();
    match name.trim_start_matches("mpi_") {
        "char" => "int8",
        "int" => "int32",
        other => other,
    }
    .to_owned()
}

impl ImportedSeries {
    /// Omits zero-byte calls other than barriers, because libraries return from them immediately.
    pub fn to_rows(
        &self,
        algorithm: &str,
        layout: LayoutSize,
        default_memory: Option<&str>,
    ) -> Vec<Row> {
        let memory = (self.memory.or(default_memory)).filter(|&memory| memory != HOST_MEMORY);
        let caveats = [
            (self.has_derived_datatype)
                .then_some("a derived datatype was sent, and `bytes` is its payload"),
            (self.has_concurrent_groups).then_some("several groups of ranks ran concurrently"),
        ];
        let subject = Subject::from(self.collective.as_str());
        let is_reduction = subject.to_collective().is_ok_and(Collective::is_reduction);
        let rows = self.timings.iter().filter_map(|timing| {
            let bytes = match self.size_convention {
                SizeConvention::SameAsResults => timing.size,
                SizeConvention::AllBlocks => timing.size / u64::from(layout.rank_count),
                SizeConvention::OneBlock => timing.size.saturating_mul(layout.rank_count.into()),
            };
            let mut cell = Cell::new(subject.clone(), layout, bytes);
            cell.memory = memory.unwrap_or_default().to_owned();
            if is_reduction {
                (cell.datatype, cell.op) = (timing.datatype.clone(), timing.op.clone());
            }
            let algorithm = algorithm.into();
            let mut row = timing.to_row(Task { cell, algorithm });
            let notes = [row.note.as_str()]
                .into_iter()
                .chain(caveats.into_iter().flatten());
            let note = notes.filter(|note| !note.is_empty()).join("; ");
            row.note = note;
            row.system.clone_from(&self.system);
            (bytes > 0 || self.collective == "barrier").then_some(row)
        });
        rows.collect()
    }
}

impl ImportedTiming {
    fn to_row(&self, task: Task) -> Row {
        let mut row = Row::new(task, Status::Ok, Source::Imported);
        let latency = self.max_us.or(self.mean_us).filter(|&time| time > 0.0);
        let missing_time_failure = latency
            .is_none()
            .then_some((Status::Failed, "the benchmark reported no time"));
        if let Some((status, reason)) = self.failure.or(missing_time_failure) {
            (row.status, row.note) = (status, reason.to_owned());
            return row;
        }
        (row.latency_us, row.elapsed_us) = (latency, self.mean_us.filter(|&time| time > 0.0));
        row.repetition_count = self.repetition_count;
        if self.max_us.is_none() {
            row.note =
                "the latency is the mean over ranks, because the benchmark reported no maximum"
                    .to_owned();
        }
        row
    }
}
