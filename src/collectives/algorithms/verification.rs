//! Verifies an algorithm on every [`VerificationCase`], with randomized parameter values.

use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result};
use itertools::Itertools;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::arrival::ArrivalEstimates;
use super::parameter::ParameterKind;
use super::{Algorithm, PlanningContext, RequiredContext};
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::synthesis::{Forest, MappedForest};
use crate::collectives::topology::{GIGABYTE, Topology, TopologyLink};
use crate::collectives::verify::{DeclaredProperties, VerificationCase};

/// Up to this rank count, each case runs with both the given and the randomized parameters. Above
/// it, cases alternate between the two.
const MAX_RANKS_BOTH_VARIANTS: usize = 12;

/// Above this rank count, messages are split into at most two segments.
const MAX_RANKS_FINE_SEGMENTS: usize = 64;

/// The maximum node count on which `forest` is verified.
const MAX_FOREST_HOSTS: usize = 64;

#[derive(Clone, Debug)]
pub struct AlgorithmVerifier {
    pub algorithm: Algorithm,
    /// Whether to randomize all parameters. Byte sizes are always randomized, because the cases'
    /// messages are only a few elements long.
    pub varies_parameters: bool,
}

impl AlgorithmVerifier {
    /// Verifies the cases for `rank_count` ranks with a fixed seed, and returns how many ran.
    pub fn run(&self, rank_count: usize) -> Result<usize> {
        let mut rng = ChaCha8Rng::seed_from_u64(rank_count as u64);
        let mut case_count = 0;
        for (index, case) in
            VerificationCase::generate_cases(self.algorithm.collective(), rank_count)
                .into_iter()
                .enumerate()
        {
            let context = self.make_context(&case, &mut rng);
            let mut algorithms = vec![
                self.algorithm.clone(),
                self.randomize_parameters(&case, &mut rng),
            ];
            algorithms.dedup();
            if rank_count > MAX_RANKS_BOTH_VARIANTS {
                algorithms = vec![algorithms.swap_remove((rank_count + index) % algorithms.len())];
            }
            for algorithm in algorithms {
                case_count += usize::from(verify_case(&algorithm, &case, &context)?);
            }
        }
        Ok(case_count)
    }

    fn randomize_parameters(&self, case: &VerificationCase, rng: &mut ChaCha8Rng) -> Algorithm {
        let (rank_count, mut algorithm) = (case.layout.rank_count(), self.algorithm.clone());
        for parameter in &algorithm.family().parameters {
            let value = match parameter.kind {
                ParameterKind::Bytes => {
                    let half = case.count / 2 + 1;
                    let elements = if rank_count > MAX_RANKS_FINE_SEGMENTS {
                        &[half][..]
                    } else {
                        &[1, 2, half]
                    };
                    elements.choose(rng).unwrap_or(&1) * case.make_call(0).element_bytes
                }
                _ if !self.varies_parameters => continue,
                ParameterKind::Integer { min, max } => {
                    // Bias toward small values, which give the most varied schedules.
                    let range_width = [2, 5, rank_count.min(33)][rng.random_range(0..3)];
                    rng.random_range(min..=max.min(min + range_width))
                }
                ParameterKind::Keyword(keywords) => rng.random_range(0..keywords.len()),
            };
            algorithm = algorithm.with_value(parameter, value);
        }
        algorithm
    }

    fn make_context(&self, case: &VerificationCase, rng: &mut ChaCha8Rng) -> PlanningContext {
        let mut context = PlanningContext::default();
        match self.algorithm.family().required_context {
            RequiredContext::None => {}
            RequiredContext::Arrivals => {
                context.arrivals = Some(sample_arrivals(case.layout.rank_count(), rng))
            }
            RequiredContext::Forest => context.forest = make_example_forest(&case.layout),
        }
        context
    }
}

/// Samples arrivals that are balanced, have one late rank, are uniform, or form up to 3 clusters.
fn sample_arrivals(rank_count: usize, rng: &mut ChaCha8Rng) -> ArrivalEstimates {
    let (pattern, late_rank) = (rng.random_range(0..6), rng.random_range(0..rank_count));
    let mut delay = |rank| match pattern {
        0 => 0,
        1 | 2 if rank != late_rank => 0,
        1..=4 => rng.random_range(1..=3 * rank_count),
        _ => rank_count * rng.random_range(0..3),
    };
    let delays: Vec<_> = (0..rank_count).map(|rank| delay(rank) as _).collect();
    ArrivalEstimates::from_unit_delays(&delays)
}

/// Synthesizes trees for every collective on [`make_example_topology`], cached by node count.
fn make_example_forest(layout: &Layout) -> Option<MappedForest> {
    static CACHE: [OnceLock<Option<Arc<Forest>>>; MAX_FOREST_HOSTS + 1] =
        [const { OnceLock::new() }; _];
    let forest = CACHE.get(layout.node_count())?.get_or_init(|| {
        let topology = make_example_topology(layout.node_count()).ok()?;
        (Forest::synthesize(&topology, Collective::ALL).ok()).map(Arc::new)
    });
    let hosts = (0..layout.rank_count()).map(|rank| layout.node_of(rank).to_string());
    forest.as_ref()?.map_to_ranks(&hosts.collect_vec())
}

/// Builds a switch with unequal link bandwidths plus a unidirectional ring. Requires two hosts.
fn make_example_topology(host_count: usize) -> Result<Topology> {
    let link = |from, to, gigabytes: usize| TopologyLink {
        from,
        to,
        bandwidth: gigabytes as u128 * GIGABYTE,
        latency: None,
    };
    let links = (0..host_count).flat_map(|host| {
        let (bandwidth, next) = (1 + host % 3, (host + 1) % host_count);
        [
            link(host, host_count, bandwidth),
            link(host_count, host, bandwidth),
            link(host, next, 2),
        ]
    });
    let names = (0..host_count).map(|host| host.to_string()).collect();
    Topology::new(names, vec!["switch".into()], links.collect())
}

/// Verifies one case. Returns `false` if the algorithm is not applicable, and an error if the ranks
/// disagree on that.
fn verify_case(
    algorithm: &Algorithm,
    case: &VerificationCase,
    context: &PlanningContext,
) -> Result<bool> {
    let is_applicable = |rank| algorithm.is_applicable(&case.make_call(rank), context);
    let describe_case = || format!("{algorithm:?}, {case}");
    let common_result = (0..case.layout.rank_count())
        .map(is_applicable)
        .all_equal_value()
        .ok();
    if !common_result.with_context(|| {
        format!(
            "{}: ranks disagree on whether the algorithm is applicable",
            describe_case()
        )
    })? {
        return Ok(false);
    }
    let properties = DeclaredProperties {
        preserves_rank_order: algorithm.preserves_rank_order(),
        has_pre_arrival_steps: algorithm.family().has_pre_arrival_steps,
    };
    // Ranks may differ in whether they have background progress, so disable it on some.
    let foreground_context = PlanningContext {
        arrivals: context
            .arrivals
            .clone()
            .map(ArrivalEstimates::without_background_progress),
        ..context.clone()
    };
    let get_context = |rank| {
        if (rank + case.count + case.root) % 4 == 3 {
            &foreground_context
        } else {
            context
        }
    };
    (case.verify(properties, |call| {
        algorithm.build_schedule(call, get_context(call.rank))
    }))
    .with_context(describe_case)?;
    Ok(true)
}
