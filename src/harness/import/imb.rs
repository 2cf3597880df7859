//! Parses the output of the Intel MPI Benchmarks (IMB).

use super::lines::OutputLine;
use super::series::{
    DEVICE_MEMORY, ImportedSeries, ImportedTiming, MANAGED_MEMORY, SizeConvention,
    VALIDATION_FAILURE, normalize_datatype, parse_nonnegative,
};
use crate::collectives::collective::is_blocking_mpi_collective;
use crate::model::results::{HOST_MEMORY, Status};

/// A default run includes these benchmarks, so they are skipped without a warning.
const POINT_TO_POINT: &[&str] = &["PingPong", "PingPing", "Sendrecv", "Exchange"];

/// The markers that IMB prints instead of times, with the resulting status and note.
const FAILURE_MARKERS: &[(&str, (Status, &str))] = &[
    (
        "time-out",
        (Status::Timeout, "the benchmark's time limit was reached"),
    ),
    (
        "out-of-mem",
        (Status::Failed, "the benchmark's memory limit was reached"),
    ),
    (
        "int-overflow",
        (Status::Failed, "the count overflows an int"),
    ),
];

/// The settings that a run prints before its first table.
#[derive(Default)]
struct Preamble {
    /// `None` without the title line, which has the version.
    reduce_scatter_size: Option<SizeConvention>,
    memory: Option<&'static str>,
    has_derived_datatype: bool,
    reduction_datatype: String,
    op: String,
}

impl Preamble {
    fn read_comment(&mut self, tokens: &[&str]) {
        match tokens {
            ["MPI_Datatype", "for", "reductions", ":", name] => {
                self.reduction_datatype = normalize_datatype(name)
            }
            ["MPI_Op", ":", name] => self.op = name.trim_start_matches("MPI_").to_lowercase(),
            [vendor, ..]
                if vendor.starts_with("Intel")
                    && tokens.iter().any(|token| token.starts_with("Benchmark")) =>
            {
                *self = Self {
                    reduce_scatter_size: get_reduce_scatter_size(tokens),
                    memory: Some(if tokens.contains(&"(GPU)") {
                        DEVICE_MEMORY
                    } else {
                        HOST_MEMORY
                    }),
                    ..Self::default()
                };
            }
            _ => self.read_arguments(tokens),
        }
    }

    /// Parses a line of the "Calling sequence" section, which echoes the command line.
    fn read_arguments(&mut self, tokens: &[&str]) {
        let mut arguments = tokens.iter().flat_map(|token| token.split('=')).peekable();
        while let Some(argument) = arguments.next() {
            match (argument, arguments.peek().copied()) {
                ("-mem_alloc_type", Some("cpu" | "host")) => self.memory = Some(HOST_MEMORY),
                ("-mem_alloc_type", Some("shared")) => self.memory = Some(MANAGED_MEMORY),
                ("-mem_alloc_type", Some("device")) => self.memory = Some(DEVICE_MEMORY),
                ("-contig_type", Some(name)) => self.has_derived_datatype = name != "base",
                _ if argument.ends_with("IMB-MPI1-GPU") => self.memory = Some(DEVICE_MEMORY),
                _ => {}
            }
        }
    }
}

/// For Reduce_scatter, `#bytes` is the full vector before version 2019 Update 1, and one rank's
/// block since.
fn get_reduce_scatter_size(title: &[&str]) -> Option<SizeConvention> {
    let major: u32 = (title.iter()).find_map(|token| {
        token
            .trim_start_matches('V')
            .split(['.', ','])
            .next()?
            .parse()
            .ok()
    })?;
    let is_block = major > 2019 || (major == 2019 && title.contains(&"Update"));
    Some(if is_block {
        SizeConvention::OneBlock
    } else {
        SizeConvention::SameAsResults
    })
}

pub fn parse_output(lines: &[OutputLine], warnings: &mut Vec<String>) -> Vec<ImportedSeries> {
    let starts_section = |line: &OutputLine| match line.split_comment()[..] {
        ["Benchmarking" | "OSU" | "nThread", ..] | ["All", "processes", "entering", ..] => true,
        [first, ..] => first.starts_with("Intel"),
        [] => false,
    };
    let (mut all_series, mut preamble) = (Vec::new(), Preamble::default());
    for section in lines.chunk_by(|_, next| !starts_section(next)) {
        if let ["Benchmarking", name, ..] = section[0].split_comment()[..] {
            match read_table(name, &section[1..], &preamble, warnings) {
                Ok(series) => all_series.push(ImportedSeries {
                    line_number: section[0].number,
                    ..series
                }),
                Err(_) if POINT_TO_POINT.contains(&name) => {}
                Err(reason) => warnings.push(section[0].describe_skipped_table(reason)),
            }
        } else {
            for line in section {
                preamble.read_comment(&line.split_comment());
            }
        }
    }
    all_series
}

/// The error is the reason to skip the table.
fn read_table(
    benchmark: &str,
    lines: &[OutputLine],
    preamble: &Preamble,
    warnings: &mut Vec<String>,
) -> Result<ImportedSeries, &'static str> {
    let collective = benchmark.trim_start_matches("Multi-").to_lowercase();
    if !is_blocking_mpi_collective(&collective) {
        return Err("it does not measure a blocking collective");
    }
    let size_convention = match collective.as_str() {
        "reduce_scatter" => preamble.reduce_scatter_size.ok_or(
            "the size of Reduce_scatter depends on the version, and the title line is missing",
        )?,
        _ => SizeConvention::SameAsResults,
    };
    let mut series = ImportedSeries {
        collective,
        size_convention,
        memory: preamble.memory,
        has_derived_datatype: preamble.has_derived_datatype,
        ..ImportedSeries::default()
    };
    let Some(header_index) = lines
        .iter()
        .position(|line| line.text.contains("#repetitions"))
    else {
        return Ok(series);
    };
    read_processes(&lines[..header_index], &mut series)?;
    let header: Vec<&str> = lines[header_index].text.split_whitespace().collect();
    for line in &lines[header_index + 1..] {
        let fields: Vec<&str> = line.text.split_whitespace().collect();
        if parse_nonnegative(fields[0]).is_none() {
            continue;
        }
        match parse_row(&header, &fields).filter(|_| is_complete_row(line)) {
            Some(timing) => series.timings.push(ImportedTiming {
                datatype: preamble.reduction_datatype.clone(),
                op: preamble.op.clone(),
                ..timing
            }),
            None => warnings.push(line.format_skip_warning()),
        }
    }
    Ok(series)
}

/// Reads the process count, and the world ranks that `-map` and `-multi` list.
fn read_processes(lines: &[OutputLine], series: &mut ImportedSeries) -> Result<(), &'static str> {
    let parse_count = |token: &str| {
        token
            .trim_end_matches(';')
            .parse()
            .ok()
            .filter(|&count: &u32| count > 0)
    };
    let (mut group_count, mut idle_count) = (1, 0);
    let (mut world_ranks, mut is_listing, mut has_list) = (Vec::new(), false, false);
    for line in lines {
        let tokens = line.split_comment();
        let mut rank_tokens = &tokens[..0];
        match &tokens[..] {
            ["#processes", "=", count, rest @ ..] => {
                (series.rank_count, is_listing) = (parse_count(count), rest.contains(&"order"));
            }
            ["(", groups, "groups", "of", count, ..] => {
                (series.rank_count, group_count) =
                    (parse_count(count), parse_count(groups).unwrap_or(1));
            }
            ["(", count, "additional", ..] => idle_count = parse_count(count).unwrap_or(0),
            ["Group", group, rest @ ..] => (is_listing, rank_tokens) = (*group == "0:", rest),
            tokens => rank_tokens = tokens,
        }
        if is_listing {
            has_list = true;
            world_ranks.extend(
                rank_tokens
                    .iter()
                    .filter_map(|token| token.parse::<u32>().ok()),
            );
        }
    }
    series.has_concurrent_groups = group_count > 1;
    series.world_size = (series.rank_count)
        .map(|count| count.saturating_mul(group_count).saturating_add(idle_count));
    if has_list && series.rank_count != series.world_size {
        if series.rank_count != Some(world_ranks.len() as u32) {
            return Err("its list of ranks is incomplete, so their nodes are unknown");
        }
        series.world_ranks = world_ranks;
    }
    Ok(())
}

/// Times have two decimals, so an unterminated line with fewer is truncated.
fn is_complete_row(line: &OutputLine) -> bool {
    line.is_terminated
        || line
            .text
            .rsplit_once('.')
            .is_some_and(|(_, rest)| rest.len() == 2)
}

fn parse_row(header: &[&str], fields: &[&str]) -> Option<ImportedTiming> {
    let get_field = |name| {
        fields
            .get(header.iter().position(|column| *column == name)?)
            .copied()
    };
    let size = match header.contains(&"#bytes") {
        true => get_field("#bytes")?.parse().ok()?,
        false => 0,
    };
    let matched_marker = FAILURE_MARKERS
        .iter()
        .find(|(marker, _)| fields.iter().any(|field| field.starts_with(marker)));
    if let Some(&(_, failure)) = matched_marker {
        return Some(ImportedTiming {
            size,
            failure: Some(failure),
            ..ImportedTiming::default()
        });
    }
    (fields.len() == header.len()).then_some(())?;
    Some(ImportedTiming {
        size,
        mean_us: Some(parse_nonnegative(
            get_field("t_avg[usec]").or(get_field("t[usec]"))?,
        )?),
        max_us: get_field("t_max[usec]").and_then(parse_nonnegative),
        repetition_count: get_field("#repetitions")?.parse().ok(),
        failure: (get_field("defects").and_then(parse_nonnegative) > Some(0.0))
            .then_some(VALIDATION_FAILURE),
        ..ImportedTiming::default()
    })
}
