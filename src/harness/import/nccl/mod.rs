//! Parses the output of nccl-tests and rccl-tests. Latencies are taken from the out-of-place
//! columns.

mod devices;

use std::path::Path;

use anyhow::{Context, Result, bail};
use devices::DeviceList;
use itertools::Itertools;

use super::ImportDefaults;
use super::lines::OutputLine;
use super::series::{
    DEVICE_MEMORY, ImportedSeries, ImportedTiming, SizeConvention, VALIDATION_FAILURE,
    normalize_datatype, parse_nonnegative,
};
use crate::collectives::collective::normalize_collective_name;

/// Program names without underscores, and their collectives. Matching is by substring, so a name
/// precedes any name that it contains.
const PROGRAMS: &[(&str, &str)] = &[
    ("allreduce", "allreduce"),
    ("allgather", "allgather"),
    ("reducescatter", "reduce_scatter"),
    ("alltoallv", "alltoallv"),
    ("alltoall", "alltoall"),
    ("broadcast", "bcast"),
    ("bcast", "bcast"),
    ("reduce", "reduce"),
    ("gather", "gather"),
    ("scatter", "scatter"),
    ("sendrecv", "sendrecv"),
    ("hypercube", "hypercube"),
];

fn find_collective_name(text: &str) -> Option<&'static str> {
    let text = text.to_lowercase().replace(['_', '-'], "");
    let (_, collective) = PROGRAMS
        .iter()
        .find(|(program, _)| text.contains(program))?;
    Some(collective)
}

/// The collective of a program such as `all_reduce_perf`, if no other word follows it in the name.
fn parse_program(path: &str) -> Option<&'static str> {
    let (stem, _) = path.rsplit('/').next()?.split_once("_perf")?;
    let stem = stem.to_lowercase().replace(['_', '-'], "");
    let (_, collective) = PROGRAMS
        .iter()
        .find(|(program, _)| stem.ends_with(program))?;
    Some(collective)
}

fn get_element_bytes(datatype: &str) -> Option<u64> {
    match datatype {
        "double" | "int64" | "uint64" => Some(8),
        "float" | "int32" | "uint32" | "int" => Some(4),
        "half" | "bfloat16" => Some(2),
        "int8" | "uint8" | "char" | "f8e4m3" | "f8e5m2" => Some(1),
        _ => None,
    }
}

#[derive(Default)]
struct NcclRun<'a> {
    declared_collective: Option<&'static str>,
    /// Whether the output names a program that is not in [`PROGRAMS`].
    is_unknown_program: bool,
    devices: DeviceList<'a>,
    header_line_number: usize,
    header: Vec<&'a str>,
    rows: Vec<Vec<&'a str>>,
    /// The fields of a row that precede an interleaved NCCL log message.
    interrupted_row: Vec<&'a str>,
    has_failed: bool,
}

pub fn parse_output(
    lines: &[OutputLine],
    file: &Path,
    defaults: &ImportDefaults,
    warnings: &mut Vec<String>,
) -> Result<Vec<ImportedSeries>> {
    if is_json_report(lines) {
        let warning =
            "the JSON format of nccl-tests (`-J`) is not read; import its standard output";
        warnings.push(warning.to_owned());
        return Ok(Vec::new());
    }
    let (mut runs, mut run) = (Vec::new(), NcclRun::default());
    for line in lines {
        let is_comment = line.text.starts_with('#');
        let tokens: Vec<&str> = line
            .text
            .trim_start_matches('#')
            .split_whitespace()
            .collect();
        let program = tokens.iter().find(|token| token.ends_with("_perf"));
        let is_header = is_comment && tokens.contains(&"algbw");
        let is_end = line.text.starts_with("# Collective test concluded");
        let is_start = is_header
            || (is_comment
                && matches!(
                    tokens[..],
                    ["nThread" | "Rank", ..] | ["Collective", "test", "starting:", ..]
                ));
        // A program name in an NCCL log message does not start a run.
        let is_log_message = line.text.contains(" NCCL ");
        if (is_start || program.is_some()) && !is_log_message && !run.header.is_empty() {
            runs.push(std::mem::take(&mut run));
        }
        match tokens[..] {
            _ if is_end => {}
            _ if is_header => (run.header_line_number, run.header) = (line.number, tokens),
            ["Collective", "test", "starting:", name] => {
                run.declared_collective = parse_program(name);
                run.is_unknown_program =
                    run.declared_collective.is_none() && name.contains("_perf");
            }
            ["Out", "of", "bounds", .., verdict] if is_comment => {
                run.has_failed = verdict == "FAILED"
            }
            ["Rank", ..] if is_comment => run.devices.add_device(&tokens),
            ["..." | "[...]" | "…"] if run.header.is_empty() => run.devices.mark_truncated(),
            _ if run.header.is_empty() => {
                run.declared_collective = program
                    .and_then(|token| parse_program(token))
                    .or(run.declared_collective)
            }
            _ if !is_comment => {
                warnings.extend((!run.add_row(&tokens)).then(|| line.format_skip_warning()))
            }
            _ => {}
        }
    }
    runs.push(run);
    runs.retain(|run| !run.header.is_empty());
    let is_rccl = !runs.is_empty()
        && lines
            .iter()
            .any(|line| line.text.contains("rccl-tests") || line.text.contains("RCCL version"));
    let mut all_series = Vec::new();
    for run in &runs {
        match run.get_skip_reason(file) {
            Some(reason) => warnings.push(format!(
                "line {}: the table is skipped, since {reason}",
                run.header_line_number
            )),
            None => all_series.push(ImportedSeries {
                gpu_library: Some(if is_rccl { "RCCL" } else { "NCCL" }),
                system: run.devices.describe_system(),
                ..(run.build_series(file, defaults, warnings))
                    .with_context(|| format!("the table at line {}", run.header_line_number))?
            }),
        }
    }
    Ok(all_series)
}

fn is_json_report(lines: &[OutputLine]) -> bool {
    lines.first().is_some_and(|line| line.text.starts_with('{'))
        && lines
            .iter()
            .any(|line| line.text.contains("\"out_of_place\""))
}

impl<'a> NcclRun<'a> {
    /// Returns false if `tokens` start with a number but are not a complete row.
    fn add_row(&mut self, tokens: &[&'a str]) -> bool {
        // A message reads `host:pid:tid [device] NCCL INFO ...`.
        if let Some(message_index) = tokens.iter().position(|&token| token == "NCCL") {
            self.save_interrupted_row(&tokens[..message_index.saturating_sub(1)]);
            return true;
        }
        if tokens
            .first()
            .is_none_or(|first| parse_nonnegative(first).is_none())
        {
            return true;
        }
        let mut row = [&std::mem::take(&mut self.interrupted_row), tokens].concat();
        // Older all-to-all tests leave this column blank.
        if let Some(column) = self.find_column("redop").filter(|&index| {
            row.get(index)
                .is_some_and(|field| parse_nonnegative(field).is_some())
        }) {
            row.insert(column, "none");
        }
        let is_complete = self.parse_row(&row).is_some() && row.len() >= self.header.len();
        self.rows.extend(is_complete.then_some(row));
        is_complete
    }

    /// `tokens` end with the log message's `host:pid:tid`, which may be concatenated with the row's
    /// last field.
    fn save_interrupted_row(&mut self, tokens: &[&'a str]) {
        let [first, .., origin] = tokens else { return };
        if parse_nonnegative(first).is_none() {
            return;
        }
        let field_and_host = origin.split(':').next().unwrap_or_default();
        let last_field = self
            .devices
            .iter_hosts()
            .find_map(|host| field_and_host.strip_suffix(host));
        self.interrupted_row = tokens[..tokens.len() - 1].to_vec();
        self.interrupted_row
            .extend(last_field.filter(|field| !field.is_empty()));
    }

    fn get_skip_reason(&self, file: &Path) -> Option<&'static str> {
        let from_file_name = || find_collective_name(&file.file_name()?.to_string_lossy());
        if self.find_column("cputime").is_some() {
            Some("it reports `cputime` (`-C 1`), which is not a latency")
        } else if self.is_unknown_program {
            Some("its program measures no known collective")
        } else if self.declared_collective.or_else(from_file_name) == Some("alltoallv") {
            Some("the blocks of alltoallv have no single size")
        } else if self.rows.is_empty() {
            Some("it has no readable row")
        } else {
            None
        }
    }

    /// Whether the out-of-place or the in-place call had wrong elements.
    fn has_wrong_elements(&self, row: &[&str]) -> bool {
        (self.header.iter().zip(row))
            .any(|(&name, count)| name == "#wrong" && parse_nonnegative(count) > Some(0.0))
    }

    /// Divides `size` by the bytes of `count` elements. This is the rank count for collectives with
    /// one block per rank.
    fn count_blocks(&self) -> Option<u32> {
        let row = self.rows.last()?;
        let get_number = |name| self.get_field(row, name)?.parse::<u64>().ok();
        let block_bytes =
            get_number("count")?.checked_mul(get_element_bytes(self.get_field(row, "type")?)?)?;
        let block_count = get_number("size")?.checked_div(block_bytes)?;
        block_count.try_into().ok().filter(|&count| count > 1)
    }

    fn find_column(&self, name: &str) -> Option<usize> {
        self.header.iter().position(|column| *column == name)
    }

    fn get_field(&self, row: &[&'a str], name: &str) -> Option<&'a str> {
        row.get(self.find_column(name)?).copied()
    }

    /// The 2016 format reports milliseconds, and the size of one rank's block.
    fn is_2016_format(&self) -> bool {
        self.header.first() == Some(&"bytes")
    }

    fn get_op(&self, row: &[&'a str]) -> Option<&'a str> {
        (self.get_field(row, "redop").or(self.get_field(row, "op"))).filter(|&op| op != "none")
    }

    fn parse_row(&self, row: &[&'a str]) -> Option<ImportedTiming> {
        let time_field = self
            .get_field(row, "time")
            .or(self.get_field(row, "cputime"))?;
        let us_per_unit = if self.is_2016_format() { 1e3 } else { 1.0 };
        Some(ImportedTiming {
            size: row.first()?.parse().ok()?,
            mean_us: if time_field == "N/A" {
                None
            } else {
                Some(parse_nonnegative(time_field)? * us_per_unit)
            },
            datatype: normalize_datatype(self.get_field(row, "type")?),
            op: self.get_op(row).unwrap_or_default().to_owned(),
            failure: self.has_wrong_elements(row).then_some(VALIDATION_FAILURE),
            ..ImportedTiming::default()
        })
    }

    /// Lists the collectives that are consistent with the last row's operator, root and block
    /// count.
    fn list_candidate_collectives(&self) -> &'static [&'static str] {
        let row = self.rows.last().map_or(&[][..], Vec::as_slice);
        let get_number = |name| self.get_field(row, name).and_then(parse_nonnegative);
        let has_blocks = self.count_blocks().is_some();
        match (
            self.get_op(row).is_some(),
            get_number("root").is_some(),
            has_blocks,
        ) {
            (true, true, _) => &["reduce"],
            (true, false, _) if self.is_2016_format() => &["allreduce", "reduce_scatter"],
            (true, false, true) => &["reduce_scatter"],
            (true, false, false) => &["allreduce"],
            (false, true, true) => &["gather", "scatter"],
            (false, true, false) => &["bcast"],
            (false, false, false) if !self.is_2016_format() => {
                &["sendrecv", "allgather", "alltoall"]
            }
            (false, false, _) if self.find_column("redop").is_none() => &["allgather"],
            (false, false, _) => &["allgather", "alltoall"],
        }
    }

    fn resolve_collective(&self, file: &Path, defaults: &ImportDefaults) -> Result<String> {
        let candidates = self.list_candidate_collectives();
        let from_columns = candidates.iter().copied().exactly_one().ok();
        let from_flag = defaults
            .collective
            .as_deref()
            .map(normalize_collective_name);
        let from_file_name =
            find_collective_name(&file.file_name().unwrap_or_default().to_string_lossy());
        let from_file_name = from_file_name
            .filter(|name| candidates.contains(name))
            .map(str::to_owned);
        match self
            .declared_collective
            .or(from_columns)
            .map(str::to_owned)
            .or(from_flag)
            .or(from_file_name)
        {
            Some(collective) => Ok(collective),
            None => bail!(
                "it does not name its collective; specify --collective {}",
                candidates.join(" or ")
            ),
        }
    }

    fn build_series(
        &self,
        file: &Path,
        defaults: &ImportDefaults,
        warnings: &mut Vec<String>,
    ) -> Result<ImportedSeries> {
        let collective = self.resolve_collective(file, defaults)?;
        let size_convention = match (collective.as_str(), self.is_2016_format()) {
            ("reduce_scatter", true) => SizeConvention::OneBlock,
            ("allgather" | "alltoall" | "gather" | "scatter" | "hypercube", false) => {
                SizeConvention::AllBlocks
            }
            _ => SizeConvention::SameAsResults,
        };
        let implied_rank_count = self.count_blocks();
        let layout = self
            .devices
            .resolve_layout(implied_rank_count, defaults, warnings)?;
        let mut timings = (self.rows.iter().filter_map(|row| self.parse_row(row))).collect_vec();
        // If the footer reports a failure that no row shows, mark all rows as wrong.
        if self.has_failed && timings.iter().all(|timing| timing.failure.is_none()) {
            (timings.iter_mut()).for_each(|timing| timing.failure = Some(VALIDATION_FAILURE));
        }
        Ok(ImportedSeries {
            line_number: self.header_line_number,
            collective,
            memory: Some(DEVICE_MEMORY),
            has_concurrent_groups: self.devices.has_several_groups(),
            size_convention,
            rank_count: layout
                .map(|layout| layout.rank_count)
                .or(implied_rank_count),
            layout,
            timings,
            ..ImportedSeries::default()
        })
    }
}
