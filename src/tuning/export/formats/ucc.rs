//! Renders a plan as UCC's `UCC_TL_UCP_TUNE` variable and an equivalent configuration file.

use super::RenderedExport;
use crate::collectives::collective::Collective::{self, *};
use crate::runtime::library::TuningEnvironment;
use crate::tuning::export::Export;

pub const PROVIDER: &str = "ucc";

pub fn has_algorithm(collective: Collective, name: &str) -> bool {
    let names: &[&str] = match collective {
        Allreduce => &["knomial", "sra_knomial", "dbt", "sliding_window", "ring"],
        Reduce => &["knomial", "dbt", "srg"],
        Bcast => &["knomial", "sag_knomial", "dbt"],
        Allgather => &[
            "knomial", "ring", "neighbor", "bruck", "sparbit", "linear", "batched",
        ],
        ReduceScatterBlock => &["ring", "knomial"],
        ReduceScatter => &["ring"],
        Alltoall => &["pairwise", "bruck", "onesided"],
        Gather | Barrier => &["knomial"],
        Scatter => &[],
    };
    names.contains(&name)
}

fn get_collective_name(collective: Collective) -> &'static str {
    match collective {
        ReduceScatterBlock => "reduce_scatter",
        ReduceScatter => "reduce_scatterv",
        _ => collective.name(),
    }
}

pub fn list_side_effects() -> Vec<String> {
    vec![
        "the rules apply to host memory only, where TL/UCP then outranks every other transport"
            .to_owned(),
        "Open MPI's ucc component is enabled for all collectives, with priority 100".to_owned(),
    ]
}

pub fn render(export: &Export, directory: &str) -> RenderedExport {
    let format_bound = |end: Option<u64>| end.map_or("inf".to_owned(), |end| end.to_string());
    let mut entries = Vec::new();
    for (&collective, groups) in &export.plan.collectives {
        let name = get_collective_name(collective);
        for (rank_range, max_rank_count) in groups[0].iter_rank_ranges() {
            let rank_bounds = format!(
                "{}-{}",
                rank_range.min_rank_count,
                format_bound(max_rank_count.map(u64::from))
            );
            entries.extend(rank_range.iter_size_ranges().filter_map(|(range, end)| {
                // As in UCC's own defaults, a range ends where the next starts.
                let size_bounds = format!(
                    "{}-{}",
                    range.min_size,
                    format_bound(end.map(|end| end + 1))
                );
                let algorithm = range.algorithm.as_ref()?;
                // These collectives have one algorithm, and naming it makes UCC discard the entire
                // variable.
                let algorithm_suffix = match collective {
                    Gather | Barrier => String::new(),
                    _ => format!(":@{}", algorithm.name),
                };
                // Without a memory type, the score `inf` would also outrank GPU transports.
                Some(format!(
                    "{name}:{size_bounds}:host:[{rank_bounds}]:inf{algorithm_suffix}"
                ))
            }));
        }
    }
    let tune = entries.join("#");
    let text = format!("# {}.\nUCC_TL_UCP_TUNE = {tune}\n", export.format_title());
    let mut environment = TuningEnvironment::default();
    environment.set("UCC_TL_UCP_TUNE", tune);
    environment.set("OMPI_MCA_coll_ucc_enable", "1");
    environment.set("OMPI_MCA_coll_ucc_priority", "100");
    RenderedExport {
        file: Some((format!("{directory}/ucc.conf").into(), text)),
        environment,
        unset_variables: Vec::new(),
    }
}
