//! Renders a plan as the configuration file of NCCL's example tuner plugin.

use std::fmt::Write;

use anyhow::Result;

use super::RenderedExport;
use crate::collectives::collective::Collective::{self, *};
use crate::tuning::export::Export;
use crate::tuning::export::plan::NodeDistribution;

pub const PROVIDER: &str = "nccl";

const ALGORITHMS: &[&str] = &[
    "tree",
    "ring",
    "collnet_direct",
    "collnet_chain",
    "nvls",
    "nvls_tree",
    "pat",
];
const PROTOCOLS: &[&str] = &["ll", "ll128", "simple"];
const COLLECTIVES: &[&str] = &[
    "allreduce",
    "reduce",
    "broadcast",
    "allgather",
    "reducescatter",
];

const UNBOUNDED_BYTES: u64 = i64::MAX as u64;
/// The catch-all rows use the low-latency protocol (`ll`) up to this size.
const MAX_LOW_LATENCY_BYTES: u64 = 256 << 10;

fn get_collective_name(collective: Collective) -> Option<&'static str> {
    match collective {
        Allreduce | Reduce | Allgather => Some(collective.name()),
        Bcast => Some("broadcast"),
        ReduceScatter | ReduceScatterBlock => Some("reducescatter"),
        _ => None,
    }
}

/// Splits a name such as `ring_ll128` into algorithm and protocol. The default protocol is
/// `simple`.
fn split_protocol(name: &str) -> (&str, &str) {
    let with_protocol = name
        .rsplit_once('_')
        .filter(|(_, last)| PROTOCOLS.contains(last));
    with_protocol.unwrap_or((name, "simple"))
}

/// The plugin silently substitutes a default for an unknown name, so only known names are exported.
pub fn has_algorithm(collective: Collective, name: &str) -> bool {
    get_collective_name(collective).is_some() && ALGORITHMS.contains(&split_protocol(name).0)
}

pub fn render(export: &Export, directory: &str) -> Result<RenderedExport> {
    let mut text = format!("# {}.\n", export.format_title());
    writeln!(
        text,
        "# collective,min_bytes,max_bytes,algorithm,protocol,channels,nodes,ranks"
    )?;
    for (&collective, groups) in &export.plan.collectives {
        for group in groups {
            let (Some(name), NodeDistribution::Exactly(layout)) =
                (get_collective_name(collective), group.distribution)
            else {
                continue;
            };
            for (range, end) in group
                .rank_ranges
                .iter()
                .flat_map(|rank_range| rank_range.iter_size_ranges())
            {
                let Some(library_algorithm) = &range.algorithm else {
                    continue;
                };
                let (algorithm, protocol) = split_protocol(&library_algorithm.name);
                let (min_bytes, max_bytes) = (range.min_size, end.unwrap_or(UNBOUNDED_BYTES));
                let (node_count, rank_count) = (layout.node_count, layout.rank_count);
                writeln!(
                    text,
                    "{name},{min_bytes},{max_bytes},{algorithm},{protocol},0,{node_count},{rank_count}"
                )?;
            }
        }
    }
    writeln!(
        text,
        "# The example plugin gives unmatched calls one channel; these rows prevent that."
    )?;
    writeln!(
        text,
        "# Delete them if your plugin presets *nChannels to 0, and NCCL chooses again."
    )?;
    for name in COLLECTIVES {
        writeln!(text, "{name},0,{MAX_LOW_LATENCY_BYTES},ring,ll,0,-1,-1")?;
        writeln!(text, "{name},0,{UNBOUNDED_BYTES},ring,simple,0,-1,-1")?;
    }
    let path = format!("{directory}/nccl_tuner.conf");
    let mut rendered = RenderedExport::default();
    rendered.environment.set("NCCL_TUNER_CONFIG_FILE", &path);
    rendered.file = Some((path.into(), text));
    rendered.unset_variables = vec!["NCCL_ALGO".to_owned(), "NCCL_PROTO".to_owned()];
    Ok(rendered)
}

pub fn list_side_effects() -> Vec<String> {
    vec![
        "set NCCL_TUNER_PLUGIN on every rank to your build of NCCL's example tuner, which reads the file"
            .to_owned(),
        "rows match nodes and ranks exactly; the file's last rows select a ring for all other \
             calls, because the plugin would limit them to one channel"
            .to_owned(),
    ]
}
