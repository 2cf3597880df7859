//! The catalog entries and parameters of the arrival-aware algorithms.

use super::plan::MAX_TRANSFERS;
use super::{ArrivalEstimates, bdr, clairvoyant, early_ring, gather, prr, scatter, slt, stragglar};
use crate::collectives::algorithms::parameter::{
    BLOCK_SEGMENT, MAX_SEGMENT_COUNT, ParameterKind, SweepContext, filter_segment_sizes,
};
use crate::collectives::algorithms::{
    Algorithm, AlgorithmFamily, AlgorithmParameter, PlanningContext, RequiredContext,
};
use crate::collectives::collective::Collective::{
    self, Allgather, Allreduce, Gather, Reduce, Scatter,
};
use crate::collectives::schedule::{Call, Schedule};

/// A late rank's data must pass through all other ranks, so the sweep uses smaller segments than
/// for other algorithms.
static SEGMENT: AlgorithmParameter = AlgorithmParameter {
    name: "segment",
    description: "pipeline segment size; 0 keeps the algorithm's standard message sizes",
    kind: ParameterKind::Bytes,
    default: 0,
    sweep_values: |context| filter_segment_sizes(context.bytes, [8 << 10, 64 << 10, 512 << 10]),
    search_values: |context| filter_segment_sizes(context.bytes, (10..=23).map(|power| 1 << power)),
};

/// `segment` for a family that requires small segments by default.
static SHORT_SEGMENT: AlgorithmParameter = AlgorithmParameter {
    default: 8 << 10,
    kind: ParameterKind::Bytes,
    ..SEGMENT
};

static SEGMENTS: AlgorithmParameter = AlgorithmParameter {
    name: "segments",
    description: "number of segments per vector",
    kind: ParameterKind::Integer {
        min: 1,
        max: clairvoyant::MAX_SEGMENTS,
    },
    default: 16,
    sweep_values: |context| filter_segment_counts(context, [1, 16, 128]),
    search_values: |context| {
        filter_segment_counts(
            context,
            (0..=clairvoyant::MAX_SEGMENTS.ilog2()).map(|power| 1 << power),
        )
    },
};

fn filter_segment_counts(
    context: &SweepContext,
    counts: impl IntoIterator<Item = usize>,
) -> Vec<usize> {
    let has_min_size = |count: &usize| *count == 1 || context.bytes / count >= 1024;
    counts.into_iter().filter(has_min_size).collect()
}

fn count_pipeline_segments(algorithm: &Algorithm, call: &Call) -> Option<usize> {
    let segment_bytes =
        Some(algorithm.get_value(&SEGMENT)).filter(|&segment_bytes| segment_bytes > 0)?;
    Some(
        call.bytes()
            .div_ceil(segment_bytes)
            .min(call.count)
            .clamp(1, MAX_SEGMENT_COUNT),
    )
}

fn count_clairvoyant_segments(algorithm: &Algorithm, call: &Call) -> usize {
    algorithm.get_value(&SEGMENTS).min(call.count).max(1)
}

pub fn make_families() -> Vec<AlgorithmFamily> {
    let all = [
        make_reduction_families(),
        make_allgather_families(),
        make_gather_families(),
        make_scatter_families(),
    ];
    all.into_iter().flatten().collect()
}

fn make_family(
    collective: Collective,
    name: &str,
    summary: &'static str,
    build: fn(&Algorithm, &Call, &ArrivalEstimates) -> Schedule,
) -> AlgorithmFamily {
    let build = move |algorithm: &Algorithm, call: &Call, context: &PlanningContext| match &context
        .arrivals
    {
        Some(estimates) => build(algorithm, call, estimates),
        None => build(
            algorithm,
            call,
            &ArrivalEstimates::balanced(call.rank_count()),
        ),
    };
    AlgorithmFamily::new(collective, name, summary, build)
        .with_required_context(RequiredContext::Arrivals)
}

fn fits_all_pairs_plan(_: &Algorithm, call: &Call, _: &PlanningContext) -> bool {
    call.rank_count() <= MAX_TRANSFERS.isqrt()
}

#[rustfmt::skip]
fn make_reduction_families() -> Vec<AlgorithmFamily> {
    vec![
        make_family(Allreduce, "slt", "sorted linear tree: pipelined reduce in arrival order, then ring broadcast",
            |algorithm, call, estimates| {
                slt::allreduce(call, estimates, count_pipeline_segments(algorithm, call).unwrap_or(call.rank_count()))
            })
            .with_parameters(&[&SEGMENT]),
        make_family(Allreduce, "prr", "pre-reduced ring: sorted by arrival, with extra rounds for early ranks",
            |_, call, estimates| prr::allreduce(call, estimates)),
        make_family(Allreduce, "stragglar", "early ranks reduce-scatter, then exchange chunks with the straggler",
            |algorithm, call, estimates| {
                let chunk = Call { count: call.count.div_ceil(call.rank_count().max(2) - 1), ..*call };
                stragglar::allreduce(call, estimates, count_pipeline_segments(algorithm, &chunk).unwrap_or(1))
            })
            .with_parameters(&[&BLOCK_SEGMENT])
            .with_precondition(fits_all_pairs_plan),
        make_family(Reduce, "clairvoyant", "segments are reduced greedily among the ranks that have arrived",
            |algorithm, call, estimates| {
                clairvoyant::reduce(call, estimates, count_clairvoyant_segments(algorithm, call))
            })
            .with_parameters(&[&SEGMENTS])
            .with_precondition(|algorithm, call, _| call.rank_count() * count_clairvoyant_segments(algorithm, call) <= MAX_TRANSFERS),
    ]
}

#[rustfmt::skip]
fn make_allgather_families() -> Vec<AlgorithmFamily> {
    vec![
        make_family(Allgather, "bdr", "background disseminated ring: early ranks send directly, then a ring",
            |algorithm, call, estimates| {
                bdr::allgather(call, estimates, count_pipeline_segments(algorithm, call).unwrap_or(1))
            })
            .with_parameters(&[&SEGMENT])
            .with_precondition(fits_all_pairs_plan)
            .with_pre_arrival_steps(),
        make_family(Allgather, "early-ring", "early ranks all-gather first; late blocks are pipelined through all ranks",
            |algorithm, call, estimates| {
                early_ring::allgather(call, estimates, count_pipeline_segments(algorithm, call).unwrap_or(1))
            })
            .with_parameters(&[&SHORT_SEGMENT])
            .with_pre_arrival_steps(),
        make_family(Allgather, "bslb", "the last rank gathers in the background, then broadcasts",
            |_, call, estimates| gather::build_gather_bcast(call, estimates))
            .with_pre_arrival_steps(),
    ]
}

#[rustfmt::skip]
fn make_gather_families() -> Vec<AlgorithmFamily> {
    vec![
        make_family(Gather, "sls", "sorted linear synchronized: the root requests blocks in arrival order",
            |_, call, estimates| gather::build_linear_sync(call, estimates, call.root, false)),
        make_family(Gather, "sbn", "sorted binomial tree with early ranks as leaves",
            |_, call, estimates| gather::build_binomial(call, estimates, false)),
        make_family(Gather, "bsls", "sls, with the root receiving in the background",
            |_, call, estimates| {
                gather::build_linear_sync(call, estimates, call.root, estimates.has_background_progress())
            })
            .with_pre_arrival_steps(),
        make_family(Gather, "bsbn", "sbn, with ranks receiving in the background",
            |_, call, estimates| gather::build_binomial(call, estimates, estimates.has_background_progress()))
            .with_pre_arrival_steps(),
    ]
}

#[rustfmt::skip]
fn make_scatter_families() -> Vec<AlgorithmFamily> {
    vec![
        make_family(Scatter, "slin", "sorted linear: the root sends to each rank in arrival order",
            |_, call, estimates| scatter::build_linear(call, estimates, false)),
        make_family(Scatter, "sbn", "sorted binomial tree with early ranks nearest the root",
            |_, call, estimates| scatter::build_binomial(call, estimates, false)),
        make_family(Scatter, "bsln", "slin, with ranks receiving in the background",
            |_, call, estimates| scatter::build_linear(call, estimates, estimates.has_background_progress()))
            .with_pre_arrival_steps(),
        make_family(Scatter, "bsbn", "sbn, with ranks receiving and forwarding in the background",
            |_, call, estimates| scatter::build_binomial(call, estimates, estimates.has_background_progress()))
            .with_pre_arrival_steps(),
    ]
}
