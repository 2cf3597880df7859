//! Renders a plan as MPICH's JSON selection file: a decision tree whose conditions are evaluated in
//! order. The file replaces the entire built-in tree.

mod builtin_rules;
pub mod fallback_rules;
mod leaf;

use anyhow::Result;
pub use builtin_rules::BuiltinRules;
use itertools::Itertools;
use serde_json::{Map, Value};

use super::RenderedExport;
use crate::collectives::collective::Collective;
use crate::runtime::library::{AUTO, Library, mpich};
use crate::tuning::export::Export;
use crate::tuning::export::plan::{NodeDistribution, RankCountRange, RuleGroup};

/// Every page size is a multiple of this.
const PAGE_BYTES: usize = 4096;

/// Builds a node from (condition, subtree) pairs. MPICH follows the first condition that is true.
fn build_node<K: Into<String>>(branches: impl IntoIterator<Item = (K, Value)>) -> Value {
    let branches = branches
        .into_iter()
        .map(|(condition, subtree)| (condition.into(), subtree));
    Value::Object(branches.collect())
}

/// Builds a node that branches on inclusive upper bounds of `key`. The last branch is unbounded.
fn build_threshold_node(key: &str, branches: Vec<(Option<u64>, Value)>) -> Value {
    if let [(_, only_subtree)] = &branches[..] {
        return only_subtree.clone();
    }
    build_node(branches.into_iter().map(|(bound, subtree)| match bound {
        Some(bound) => (format!("{key}<={bound}"), subtree),
        None => (format!("{key}=any"), subtree),
    }))
}

/// The name of MPICH's message size condition for `collective`.
fn get_size_key(collective: Collective) -> &'static str {
    use Collective::*;
    match collective {
        Allreduce | Reduce | Bcast | Alltoall => "avg_msg_size",
        _ => "total_msg_size",
    }
}

pub fn render(export: &Export, directory: &str) -> Result<RenderedExport> {
    let Some(library) = export.format.library() else {
        return Ok(RenderedExport::default());
    };
    let mut tree: Map<String, Value> = match &export.builtin_rules {
        Some(builtin_rules) => builtin_rules.tree.clone(),
        None => fallback_rules::build_tree(library),
    };
    let mut rendered = RenderedExport::default();
    for (&collective, groups) in &export.plan.collectives {
        let key = format!("collective={collective}");
        let default_subtree = tree.get(&key).cloned().unwrap_or_default();
        let intra = default_subtree
            .get("comm_type=intra")
            .unwrap_or(&default_subtree);
        let inter = default_subtree
            .get("comm_type=inter")
            .unwrap_or(&default_subtree);
        let builder = SubtreeBuilder {
            library,
            collective,
            default_subtree: &normalize_comm_size_conditions(intra),
        };
        let branches = [
            ("comm_type=intra", builder.build_collective_subtree(groups)),
            ("comm_type=inter", inter.clone()),
        ];
        tree.insert(key, build_node(branches));
        rendered
            .environment
            .set(mpich::format_device_cvar(collective), "0");
        rendered
            .unset_variables
            .push(mpich::format_cvar_name(collective, "INTRA_ALGORITHM"));
    }
    let path = format!("{directory}/selection.json");
    rendered
        .environment
        .set("MPIR_CVAR_DEVICE_COLLECTIVES", "percoll");
    rendered
        .environment
        .set("MPIR_CVAR_COLL_SELECTION_TUNING_JSON_FILE", &path);
    let mut text = serde_json::to_string_pretty(&tree)? + "\n";
    // MPICH maps the file and parses up to a NUL byte, which is absent if the file fills its last
    // page.
    if text.len().is_multiple_of(PAGE_BYTES) {
        text.push('\n');
    }
    rendered.file = Some((path.into(), text));
    Ok(rendered)
}

/// Rewrites leading `comm_size<N` conditions as `comm_size<=N-1`, so that `rules` can be nested
/// under a size condition. MPICH evaluates leading conditions at communicator creation; in nested
/// ones, some releases treat `<N` as `<=N`.
fn normalize_comm_size_conditions(rules: &Value) -> Value {
    let is_leading = |condition: &String| condition.starts_with("comm_");
    let Some(conditions) = rules
        .as_object()
        .filter(|conditions| conditions.keys().all(is_leading))
    else {
        return rules.clone();
    };
    build_node(conditions.iter().map(|(condition, subtree)| {
        let limit = condition
            .strip_prefix("comm_size<")
            .and_then(|limit| limit.parse::<i64>().ok());
        let condition = limit.map_or(condition.clone(), |limit| {
            format!("comm_size<={}", limit - 1)
        });
        (condition, normalize_comm_size_conditions(subtree))
    }))
}

pub fn list_side_effects(export: &Export) -> Vec<String> {
    let tuned = export.plan.collectives.keys().join(", ");
    let device_warning =
        format!("the device layer is disabled for {tuned}, including ranges that keep the default");
    let rules_warning = match export.builtin_rules {
        Some(_) => format!(
            "the file embeds the built-in rules of {}, and is valid only for that release",
            export.format
        ),
        None => "the library was not found, so fallback rules replace its built-in rules in all \
                 untuned calls; use --library-file to keep them"
            .to_owned(),
    };
    vec![device_warning, rules_warning]
}

/// Builds one collective's subtree for intracommunicators.
struct SubtreeBuilder<'a> {
    library: &'a Library,
    collective: Collective,
    default_subtree: &'a Value,
}

impl SubtreeBuilder<'_> {
    fn build_collective_subtree(&self, groups: &[RuleGroup]) -> Value {
        let subtree = build_node(groups.iter().map(|group| {
            let condition = match group.distribution {
                NodeDistribution::OneNode => "comm_size=node_comm_size".to_owned(),
                NodeDistribution::PerNodeUpTo(max_ranks_per_node) => {
                    format!("comm_avg_ppn<={max_ranks_per_node}")
                }
                // MPICH 4 has no `any` for ranks per node.
                NodeDistribution::Exactly(_) | NodeDistribution::Any => "comm_size=any".to_owned(),
            };
            let rank_ranges = group
                .iter_rank_ranges()
                .map(|(rank_range, end)| (end.map(u64::from), self.build_size_subtree(rank_range)));
            (
                condition,
                build_threshold_node("comm_size", rank_ranges.collect()),
            )
        }));
        leaf::guard_in_place(self.collective, subtree)
    }

    fn build_size_subtree(&self, rank_range: &RankCountRange) -> Value {
        let ranges = rank_range
            .iter_size_ranges()
            .map(|(range, end)| match &range.algorithm {
                Some(algorithm) if algorithm.name != AUTO => (
                    end,
                    leaf::build_guarded_leaf(self.library, self.collective, algorithm),
                ),
                _ => (end, self.default_subtree.clone()),
            });
        build_threshold_node(get_size_key(self.collective), ranges.collect())
    }
}
