//! Tests of name parsing, sweeps and schedule structure. `colltune verify` checks the results.

use std::collections::HashSet;

use itertools::Itertools;

use super::*;
use crate::collectives::collective::Collective::{self, *};
use crate::collectives::layout::{Layout, LayoutSize};
use crate::collectives::schedule::{Call, Step};

fn make_layout(node_count: u32, ranks_per_node: u32) -> Layout {
    Layout::from_block_mapping(LayoutSize::uniform(node_count, ranks_per_node))
}

fn list_sweep_names(name: Option<&str>, layout: &Layout, bytes: usize) -> Vec<String> {
    let candidates = list_sweep_candidates(Allreduce, name, layout, bytes)
        .unwrap()
        .into_iter();
    let context_free =
        candidates.filter(|algorithm| algorithm.family().required_context == RequiredContext::None);
    context_free
        .map(|algorithm| algorithm.to_string())
        .collect()
}

fn build_steps(name: &str, call: &Call) -> Vec<Step> {
    let algorithm = Algorithm::parse(call.collective, name).unwrap();
    algorithm
        .build_schedule(call, &PlanningContext::default())
        .collect()
}

/// Returns the number of messages and the total number of elements that `call.rank` sends.
fn count_sends(name: &str, call: &Call) -> (usize, usize) {
    let sends = build_steps(name, call)
        .into_iter()
        .filter(|step| step.destination().is_some());
    sends.fold((0, 0), |(message_count, len), step| {
        (message_count + 1, len + step.read_spans()[0].len)
    })
}

#[test]
fn parse_normalizes_case_separators_and_defaults() {
    let name = |text| Algorithm::parse(Allreduce, text).unwrap().to_string();
    assert_eq!(name(" Recursive_Doubling "), "recursive-doubling");
    assert_eq!(name("ring:segment=0:wait=spin"), "ring");
    assert_eq!(
        name("TORUS2D: Wait=Sleep, segment = 65536 :columns=32"),
        "torus2d:columns=32:segment=64KiB:wait=sleep"
    );
}

#[test]
fn parse_reports_cause_of_invalid_name() {
    for (text, expected) in [
        ("rign", "did you mean `ring`"),
        ("torus2d:colums=4", "did you mean `columns`"),
        ("ring:wait=slep", "did you mean `sleep`"),
        ("ring:segment=4KiBs", "did you mean `KiB`"),
        ("knomial:radix=1", "from 2 to 32"),
        ("torus2d:32", "`parameter=value`"),
        ("ring:segment=1k:segment=2k", "specified twice"),
    ] {
        let error = Algorithm::parse(Allreduce, text).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn sweep_names_are_unique_and_round_trip() {
    for &collective in Collective::ALL {
        let algorithms =
            list_sweep_candidates(collective, None, &make_layout(12, 6), 8 << 20).unwrap();
        assert!(algorithms.iter().map(Algorithm::to_string).all_unique());
        for algorithm in algorithms {
            assert_eq!(
                Algorithm::parse(collective, &algorithm.to_string()).unwrap(),
                algorithm
            );
        }
    }
}

#[test]
fn sweep_omits_duplicate_schedules() {
    assert_eq!(
        list_sweep_names(Some("ring"), &make_layout(16, 1), 256 << 10),
        ["ring"]
    );
    assert_eq!(
        list_sweep_names(Some("ring"), &make_layout(16, 1), 1 << 20),
        ["ring", "ring:segment=16KiB"]
    );
    assert_eq!(
        list_sweep_names(Some("ring:segment=1GiB"), &make_layout(16, 1), 8),
        ["ring:segment=1GiB"]
    );
    assert_eq!(
        list_sweep_names(Some("torus2d"), &make_layout(13, 1), 64),
        ["torus2d"]
    );
    assert_eq!(
        list_sweep_names(Some("swing"), &make_layout(1, 2), 64),
        ["swing"]
    );

    let on_two_ranks = list_sweep_names(None, &make_layout(1, 2), 64);
    assert!(
        on_two_ranks.len() <= 6 && on_two_ranks[0] == "direct",
        "{on_two_ranks:?}"
    );
    let has_hierarchical =
        |layout| list_sweep_names(None, &layout, 64).contains(&"hierarchical-ring".into());
    assert_eq!(
        [make_layout(1, 16), make_layout(16, 1), make_layout(4, 4)].map(has_hierarchical),
        [false, false, true]
    );
}

#[test]
fn search_space_counts_distinct_algorithms() {
    let space = SearchSpace::new(Allgather, &make_layout(3, 3), 4096);
    let points = space
        .axes()
        .iter()
        .map(|axis| 0..axis.len)
        .multi_cartesian_product();
    let algorithms: HashSet<_> = points.map(|point| space.get_algorithm(&point)).collect();
    assert_eq!(algorithms.len(), space.count_algorithms());

    for ranks_per_node in [1, 8] {
        assert!(
            SearchSpace::new(Allreduce, &make_layout(512, ranks_per_node), 16 << 20)
                .count_algorithms()
                > 10_000
        );
    }
}

#[test]
fn direct_reduction_on_two_ranks_has_no_copy() {
    let layout = make_layout(1, 2);
    for collective in [Allreduce, Reduce, ReduceScatter, ReduceScatterBlock] {
        for rank in 0..2 {
            let call = Call {
                rank,
                ..Call::new(collective, &layout, 64)
            };
            let steps = build_steps("direct:segment=8", &call);
            let is_message = |step: &Step| step.destination().or(step.source()).is_some();
            assert!(
                steps.len() >= 8 && steps.iter().all(is_message),
                "{steps:?}"
            );
        }
    }
}

#[test]
fn direct_exchange_interleaves_segments() {
    let layout = make_layout(1, 2);
    for collective in [Allgather, Alltoall] {
        let steps = build_steps("direct:segment=8", &Call::new(collective, &layout, 24));
        assert_eq!(steps.len(), 9);
        for segment_steps in steps.chunks(3) {
            assert!(matches!(
                segment_steps,
                [Step::Send { .. }, Step::Copy { .. }, Step::Receive { .. }]
            ));
        }
    }
}

#[test]
fn allreduce_message_counts_match_published_costs() {
    let layout = make_layout(64, 1);
    let call = Call::new(Allreduce, &layout, 640);
    let min_elements = 2 * 630;
    for (name, cost) in [
        ("ring", (126, min_elements)),
        ("ring:segment=5", (252, min_elements)),
        ("torus2d", (28, min_elements)),
        ("torus2d:columns=4", (36, min_elements)),
        ("rabenseifner", (12, min_elements)),
        ("rabenseifner:radix=4", (18, min_elements)),
        ("swing", (12, min_elements)),
        ("circulant", (12, min_elements)),
        ("recursive-doubling", (6, 6 * 640)),
        ("recursive-multiplying:radix=8", (14, 14 * 640)),
    ] {
        assert_eq!(count_sends(name, &call), cost, "{name}");
    }
}

#[test]
fn hierarchical_algorithms_communicate_between_nodes_only_through_leaders() {
    let layout = Layout::from_hosts((0..20).map(|rank| rank * rank % 7));
    for &collective in Collective::ALL {
        for leaders in 1..=2 {
            let name = format!("hierarchical-direct:leaders={leaders}");
            let has_remote_peer = |&rank: &usize| {
                let steps = build_steps(
                    &name,
                    &Call {
                        rank,
                        ..Call::new(collective, &layout, 64)
                    },
                );
                let mut peers = steps
                    .iter()
                    .filter_map(|step| step.destination().or(step.source()));
                peers.any(|peer| layout.node_of(peer) != layout.node_of(rank))
            };
            let inter_node_rank_count = (0..20).filter(has_remote_peer).count();
            assert!(
                (layout.node_count()..=leaders * layout.node_count())
                    .contains(&inter_node_rank_count),
                "{collective}"
            );
            assert!(
                inter_node_rank_count > (leaders - 1) * layout.node_count(),
                "{collective}"
            );
        }
    }
}

#[test]
fn binomial_gather_addresses_buffers_above_4_gib() {
    let layout = make_layout(2048, 1);
    let call = Call::new(Gather, &layout, 4 << 20);
    let steps = build_steps("binomial", &call);
    assert_eq!(
        steps
            .iter()
            .map(|step| step.write_span().len)
            .sum::<usize>(),
        8 << 30
    );
    assert_eq!(
        count_sends("binomial", &Call { rank: 1024, ..call }),
        (1, 4 << 30)
    );
}
