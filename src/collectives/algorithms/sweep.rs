//! Enumerates the algorithms that a sweep measures in a cell, skipping duplicate schedules.

use anyhow::Result;
use itertools::Itertools;

use super::parameter::SweepContext;
use super::{
    Algorithm, AlgorithmFamily, AlgorithmParameter, PlanningContext, RequiredContext, list_families,
};
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::schedule::{Call, Step};

/// Above this rank count different algorithms have different schedules, so none are compared.
const MAX_RANKS_COMPARED: usize = 8;

/// Schedules with an equal prefix of this length are treated as equal, since they are periodic.
const MAX_STEPS_COMPARED: usize = 256;

/// Returns the algorithms to measure. A `name` with parameters selects exactly that algorithm, a
/// bare family name selects its sweep variants, and `None` selects those of all families.
///
/// The result includes families with a [`RequiredContext`]; filter it with
/// [`Algorithm::is_applicable`].
pub fn list_sweep_candidates(
    collective: Collective,
    name: Option<&str>,
    layout: &Layout,
    bytes: usize,
) -> Result<Vec<Algorithm>> {
    let families: Vec<_> = match name {
        Some(name) if name.contains('=') => return Ok(vec![Algorithm::parse(collective, name)?]),
        Some(name) => vec![Algorithm::parse(collective, name)?.family()],
        None => list_families(collective)
            .filter(|family| is_swept_by_default(family, layout))
            .collect(),
    };
    let variants = (families.into_iter()).flat_map(|family| list_variants(family, layout, bytes));
    let call = Call::new(collective, layout, bytes);
    let mut seen = Vec::new();
    let is_new = |algorithm: &Algorithm| match compute_schedule_key(algorithm, &call) {
        Some(key) if seen.contains(&key) => false,
        key => {
            seen.extend(key);
            true
        }
    };
    Ok(variants.filter(is_new).collect())
}

/// Excludes families above their `max_sweep_ranks`, and hierarchical families on one-level layouts,
/// where they equal the flat algorithm (one rank per node) or a tree (one node).
pub(super) fn is_swept_by_default(family: &AlgorithmFamily, layout: &Layout) -> bool {
    let has_two_levels = 1 < layout.node_count() && layout.node_count() < layout.rank_count();
    (family.inter_node_family.is_none() || has_two_levels)
        && make_sweep_context(family, layout, 0).rank_count <= family.max_sweep_ranks
}

pub(super) fn make_sweep_context(
    family: &AlgorithmFamily,
    layout: &Layout,
    bytes: usize,
) -> SweepContext {
    SweepContext {
        collective: family.collective,
        layout: layout.size(),
        rank_count: match family.inter_node_family {
            Some(_) => layout.node_count(),
            None => layout.rank_count(),
        },
        bytes,
    }
}

pub(super) fn get_values_or_default(
    parameter: &AlgorithmParameter,
    mut values: Vec<usize>,
) -> Vec<usize> {
    if values.is_empty() {
        values.push(parameter.default);
    }
    values
}

fn list_variants(
    family: &'static AlgorithmFamily,
    layout: &Layout,
    bytes: usize,
) -> Vec<Algorithm> {
    let context = make_sweep_context(family, layout, bytes);
    let mut variants = vec![Algorithm::new(family)];
    for parameter in &family.parameters {
        let values = get_values_or_default(parameter, (parameter.sweep_values)(&context));
        variants = (variants.into_iter().cartesian_product(values))
            .map(|(algorithm, value)| algorithm.with_value(parameter, value))
            .collect();
    }
    variants
}

/// Returns the deduplication key: each rank's first steps and effective send limit. Returns `None`
/// if there are too many ranks to compare or the family requires a context.
fn compute_schedule_key(algorithm: &Algorithm, call: &Call) -> Option<Vec<(Vec<Step>, usize)>> {
    let compute_rank_key = |rank| {
        let schedule =
            algorithm.build_schedule(&Call { rank, ..*call }, &PlanningContext::default());
        let limit = schedule.limits().max_sends;
        let steps: Vec<_> = schedule.take(MAX_STEPS_COMPARED).collect();
        let send_count = steps.iter().filter_map(Step::destination).count();
        (steps, limit.min(send_count))
    };
    (call.rank_count() <= MAX_RANKS_COMPARED
        && algorithm.family().required_context == RequiredContext::None)
        .then(|| (0..call.rank_count()).map(compute_rank_key).collect())
}
