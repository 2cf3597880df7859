//! Parses the output of the OSU Micro-Benchmarks.

use super::lines::OutputLine;
use super::series::{
    DEVICE_MEMORY, ImportedSeries, ImportedTiming, MANAGED_MEMORY, SizeConvention,
    VALIDATION_FAILURE, normalize_datatype, parse_nonnegative,
};
use crate::collectives::collective::is_blocking_mpi_collective;

/// Whether `token` ends a column name. Column names contain spaces.
fn ends_column(token: &str) -> bool {
    token.ends_with(')') || matches!(token, "size" | "iterations" | "validation")
}

/// The column count, and the index of each column.
struct OsuColumns {
    count: usize,
    size: Option<usize>,
    /// With a derived datatype, the payload; `size` is then its extent.
    transmit_size: Option<usize>,
    mean: usize,
    max: Option<usize>,
    iterations: Option<usize>,
    validation: Option<usize>,
}

impl OsuColumns {
    fn from_header(header: &str) -> Option<Self> {
        let tokens: Vec<&str> = header.split_whitespace().collect();
        let names: Vec<&[&str]> = tokens.split_inclusive(|token| ends_column(token)).collect();
        let find_column = |first_token: &str| names.iter().position(|name| name[0] == first_token);
        Some(Self {
            count: names.len(),
            size: find_column("size"),
            transmit_size: find_column("transmit"),
            mean: find_column("avg").filter(|&index| names[index].concat().ends_with("(us)"))?,
            max: find_column("max"),
            iterations: find_column("iterations"),
            validation: find_column("validation"),
        })
    }

    fn parse_fields(&self, fields: &[&str]) -> Option<ImportedTiming> {
        let has_failed = |column: usize| !fields[column].eq_ignore_ascii_case("pass");
        (fields.len() == self.count).then_some(())?;
        Some(ImportedTiming {
            size: (self.transmit_size.or(self.size))
                .map_or(Some(0), |column| fields[column].parse().ok())?,
            mean_us: Some(parse_nonnegative(fields[self.mean])?),
            max_us: self
                .max
                .and_then(|column| parse_nonnegative(fields[column])),
            repetition_count: self
                .iterations
                .and_then(|column| fields[column].parse().ok()),
            failure: self
                .validation
                .is_some_and(has_failed)
                .then_some(VALIDATION_FAILURE),
            ..ImportedTiming::default()
        })
    }
}

/// Reads a title such as `osu mpi-cuda all-to-all personalized exchange latency test`. The error is
/// the reason to skip its table.
fn parse_title(title: &str) -> Result<ImportedSeries, &'static str> {
    const NOT_BLOCKING: &str = "it does not measure a blocking collective";
    let (name, _) = title.split_once(" latency test").ok_or(NOT_BLOCKING)?;
    let tokens: Vec<&str> = name.split_whitespace().collect();
    let ([_, interface, name] | [_, interface, name, "personalized", "exchange"]) = tokens[..]
    else {
        return Err(NOT_BLOCKING);
    };
    let collective = name
        .replace("all-to-all", "alltoall")
        .replace("broadcast", "bcast");
    if !is_blocking_mpi_collective(&collective) {
        return Err(NOT_BLOCKING);
    }
    let (interface, accelerator) = interface.split_once('-').unwrap_or((interface, ""));
    let gpu_library = match interface {
        "mpi" => None,
        "nccl" => Some("NCCL"),
        "rccl" => Some("RCCL"),
        _ => return Err("it measures neither MPI nor NCCL"),
    };
    let memory = match accelerator {
        "" => gpu_library.map(|_| DEVICE_MEMORY),
        "cuda" | "rocm" | "openacc" | "sycl" => Some(DEVICE_MEMORY),
        "managed" => Some(MANAGED_MEMORY),
        _ => return Err("the memory type of its buffers is unknown"),
    };
    Ok(ImportedSeries {
        size_convention: match collective.as_str() {
            "reduce_scatter_block" => SizeConvention::AllBlocks,
            _ => SizeConvention::SameAsResults,
        },
        collective,
        gpu_library,
        memory,
        ..ImportedSeries::default()
    })
}

/// Another process's unterminated output may precede a title on its line.
fn find_title(line: &OutputLine) -> Option<String> {
    let (_, comment) = line.text.rsplit_once('#')?;
    Some(comment.trim().to_lowercase()).filter(|text| text.starts_with("osu "))
}

pub fn parse_output(lines: &[OutputLine], warnings: &mut Vec<String>) -> Vec<ImportedSeries> {
    let parse_comment =
        |line: &OutputLine| Some(line.text.strip_prefix('#')?.trim().to_lowercase());
    let mut all_series = Vec::new();
    for run in lines.chunk_by(|_, next| find_title(next).is_none()) {
        let mut series = match find_title(&run[0]).as_deref().map(parse_title) {
            Some(Ok(series)) => series,
            Some(Err(reason)) => {
                warnings.push(run[0].describe_skipped_table(reason));
                continue;
            }
            None => continue,
        };
        series.line_number = run[0].number;
        let (mut columns, mut datatype) = (None, String::new());
        for line in &run[1..] {
            if let Some(text) = parse_comment(line) {
                match text.strip_prefix("datatype:") {
                    Some(name) => datatype = normalize_datatype(name),
                    None if is_foreign_table(&text) => columns = None,
                    None => columns = OsuColumns::from_header(&text).or(columns),
                }
            } else if let Some(current_columns) = &columns {
                let Some(timing) = parse_row(current_columns, line, warnings) else {
                    continue;
                };
                series.has_derived_datatype |= current_columns.transmit_size.is_some();
                series.timings.push(ImportedTiming {
                    datatype: datatype.clone(),
                    ..timing
                });
                // A barrier table has one row, so later numbers are unrelated output.
                columns = columns.filter(|columns| columns.size.is_some());
            }
        }
        all_series.push(series);
    }
    all_series
}

/// Whether a comment starts another benchmark's table.
fn is_foreign_table(comment: &str) -> bool {
    comment.starts_with("benchmarking ") || comment.contains("algbw")
}

fn parse_row(
    columns: &OsuColumns,
    line: &OutputLine,
    warnings: &mut Vec<String>,
) -> Option<ImportedTiming> {
    let fields: Vec<&str> = line.text.split_whitespace().collect();
    parse_nonnegative(fields[0])?;
    // Times have two decimals, so an unterminated line with fewer is truncated.
    let count_decimals = |column: usize| {
        fields[column]
            .split_once('.')
            .map_or(0, |(_, rest)| rest.len())
    };
    let is_complete = |_: &ImportedTiming| {
        line.is_terminated
            || (columns.transmit_size.is_none()
                && count_decimals(columns.max.unwrap_or(columns.mean)) >= 2)
    };
    let timing = columns.parse_fields(&fields).filter(is_complete);
    warnings.extend(timing.is_none().then(|| line.format_skip_warning()));
    timing
}
