//! Renders a plan as Open MPI's dynamic rules file: the classic integer format, or JSON from
//! version 6.

use std::fmt::Write;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::RenderedExport;
use crate::collectives::collective::Collective::{self, *};
use crate::runtime::library::{Library, LibraryAlgorithm, LibraryParameter, openmpi};
use crate::tuning::export::Export;
use crate::tuning::export::plan::{ExportPlan, MessageSizeRange, NodeDistribution, RuleGroup};

pub fn get_radix(algorithm: &LibraryAlgorithm) -> u32 {
    (algorithm.get_parameter(LibraryParameter::Radix)).unwrap_or(openmpi::DEFAULT_RADIX)
}

/// Whether the release reads the `max_requests` column. Older releases silently ignore a file that
/// has it.
pub fn can_limit_requests(library: &Library) -> bool {
    let version = &library.version;
    version.is_at_least(&[5, 0, 7])
        || (version.is_at_least(&[4, 1, 8]) && !version.is_at_least(&[5]))
}

pub fn render(export: &Export, library: &Library, directory: &str) -> Result<RenderedExport> {
    let plan = &export.plan;
    let (path, text) = match library.version.is_at_least(&[6]) {
        true => (
            format!("{directory}/rules.json"),
            render_json_rules(plan, library)?,
        ),
        false => (
            format!("{directory}/rules.conf"),
            render_classic_rules(export, library)?,
        ),
    };
    let mut environment = openmpi::build_environment(&path);
    if let Some(radix) = plan
        .iter_algorithms(Bcast)
        .find_map(|algorithm| algorithm.get_parameter(LibraryParameter::Radix))
    {
        let variable = openmpi::format_parameter_cvar(Bcast, LibraryParameter::Radix);
        environment.set(format!("OMPI_MCA_{variable}"), radix.to_string());
    }
    // A forced algorithm overrides the rules. Set it to 0, because unsetting the variable would not
    // override an MCA parameter file.
    for &collective in plan.collectives.keys() {
        let variable = openmpi::format_algorithm_cvar(collective);
        environment.set(format!("OMPI_MCA_{variable}"), "0");
    }
    Ok(RenderedExport {
        file: Some((path.into(), text)),
        environment,
        unset_variables: Vec::new(),
    })
}

pub fn list_side_effects() -> Vec<String> {
    let components = openmpi::COMPETING_COMPONENTS.join(", ");
    vec![
        format!(
            "env.sh removes {components} from the site's components, since they would override \
             the file; that also affects non-blocking and vector collectives, which are not timed"
        ),
        "the file replaces a site's own rules file, if there is one".to_owned(),
    ]
}

/// A rule's columns after the size.
#[derive(Default)]
struct RuleColumns {
    algorithm_id: usize,
    fanout: u32,
    segment_bytes: u32,
    max_requests: u32,
}

impl RuleColumns {
    fn from_range(range: &MessageSizeRange, collective: Collective, library: &Library) -> Self {
        let Some(algorithm) = &range.algorithm else {
            return Self::default();
        };
        let info = library.find_algorithm_info(collective, &algorithm.name);
        // A fanout of 0 in a rule does not select the default, so the default is written
        // explicitly. From version 6, Bruck's allgather reads its radix from this column.
        let is_radix_k_bruck = (collective, algorithm.name.as_str()) == (Allgather, "bruck")
            && library.version.is_at_least(&[6]);
        let has_fanout = is_radix_k_bruck
            || info.is_some_and(|info| info.supports_parameter(LibraryParameter::Fanout));
        let default_fanout = if has_fanout {
            openmpi::DEFAULT_FANOUT
        } else {
            0
        };
        Self {
            algorithm_id: openmpi::get_algorithm_id(collective, &algorithm.name).unwrap_or(0),
            fanout: algorithm
                .get_parameter(LibraryParameter::Fanout)
                .unwrap_or(default_fanout),
            segment_bytes: algorithm
                .get_parameter(LibraryParameter::Segment)
                .unwrap_or(0),
            max_requests: algorithm
                .get_parameter(LibraryParameter::Requests)
                .unwrap_or(0),
        }
    }
}

fn get_collective_id(collective: Collective) -> u32 {
    match collective {
        Allgather => 0,
        Allreduce => 2,
        Alltoall => 3,
        Barrier => 6,
        Bcast => 7,
        Gather => 9,
        Reduce => 11,
        ReduceScatter => 12,
        ReduceScatterBlock => 13,
        Scatter => 15,
    }
}

fn render_classic_rules(export: &Export, library: &Library) -> Result<String> {
    let plan = &export.plan;
    let mut algorithms = plan
        .collectives
        .keys()
        .flat_map(|&collective| plan.iter_algorithms(collective));
    let limits_requests =
        algorithms.any(|algorithm| algorithm.get_parameter(LibraryParameter::Requests) > Some(0));
    let mut text = String::from(if limits_requests {
        "rule-file-version-2\n"
    } else {
        ""
    });
    writeln!(text, "# {}.", export.format_title())?;
    writeln!(
        text,
        "# Rule columns: minimum bytes, algorithm, fanout, segment size."
    )?;
    writeln!(text, "{} # collectives", plan.collectives.len())?;
    let mut collectives: Vec<_> = plan.collectives.iter().collect();
    collectives.sort_by_key(|&(&collective, _)| get_collective_id(collective));
    for (&collective, groups) in collectives {
        let rank_ranges = &groups[0].rank_ranges;
        writeln!(text, "\n{} # {collective}", get_collective_id(collective))?;
        writeln!(text, "{} # communicator sizes", rank_ranges.len())?;
        for rank_range in rank_ranges {
            writeln!(text, "{} # ranks or more", rank_range.min_rank_count)?;
            writeln!(text, "{} # rules", rank_range.size_ranges.len())?;
            for range in &rank_range.size_ranges {
                let RuleColumns {
                    algorithm_id,
                    fanout,
                    segment_bytes,
                    max_requests,
                } = RuleColumns::from_range(range, collective, library);
                write!(
                    text,
                    "{} {algorithm_id} {fanout} {segment_bytes}",
                    range.min_size
                )?;
                if limits_requests {
                    write!(text, " {max_requests}")?;
                }
                let name = range
                    .algorithm
                    .as_ref()
                    .map_or("default", |algorithm| &algorithm.name);
                writeln!(text, " # {name}")?;
            }
        }
    }
    Ok(text)
}

fn render_json_rules(plan: &ExportPlan, library: &Library) -> Result<String> {
    let collectives = plan.collectives.iter().map(|(&collective, groups)| {
        let blocks = groups
            .iter()
            .flat_map(|group| build_json_blocks(group, collective, library));
        (collective.to_string(), blocks.collect())
    });
    let collectives: Map<_, _> = collectives.collect();
    let rules = json!({ "rule_file_version": 3, "module": "tuned", "collectives": collectives });
    Ok(serde_json::to_string_pretty(&rules)? + "\n")
}

/// Untuned rank ranges are written too; otherwise their communicators would match a later group.
fn build_json_blocks(group: &RuleGroup, collective: Collective, library: &Library) -> Vec<Value> {
    let format_bound = |end: Option<u64>| end.map_or(json!("inf"), Value::from);
    let distribution = match group.distribution {
        NodeDistribution::OneNode => "single-node",
        NodeDistribution::PerNodeUpTo(_) => "one-per-node",
        NodeDistribution::Exactly(_) | NodeDistribution::Any => "any",
    };
    let build_rule = |(range, end): (&MessageSizeRange, _)| {
        let columns = RuleColumns::from_range(range, collective, library);
        json!({
            "msg_size_min": range.min_size,
            "msg_size_max": format_bound(end),
            "alg": columns.algorithm_id,
            "faninout": columns.fanout,
            "seg_size": columns.segment_bytes,
            "reqs": columns.max_requests,
        })
    };
    let blocks = group.iter_rank_ranges().map(|(rank_range, end)| {
        let mut block = json!({ "comm_size_min": rank_range.min_rank_count });
        // The library stores "inf" in an `int` here, where it becomes -1 and matches nothing.
        if let Some(max_rank_count) = end {
            block["comm_size_max"] = max_rank_count.into();
        }
        block["comm_rank_distribution"] = distribution.into();
        block["rules"] = rank_range.iter_size_ranges().map(build_rule).collect();
        block
    });
    blocks.collect()
}
