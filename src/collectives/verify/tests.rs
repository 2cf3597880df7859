//! Tests that the verifier rejects each kind of incorrect schedule with the expected error.

use anyhow::Result;

use super::*;
use crate::collectives::collective::Collective::{self, *};
use crate::collectives::layout::Layout;
use crate::collectives::schedule::{BufferKind, Call, InFlightLimits, OperandSide, Schedule, Span};

const ALL_PROPERTIES: DeclaredProperties = DeclaredProperties {
    preserves_rank_order: true,
    has_pre_arrival_steps: true,
};

type TestBuilder = fn(&mut Schedule, &Call);

fn verify_schedule(
    collective: Collective,
    rank_count: usize,
    properties: DeclaredProperties,
    build: TestBuilder,
) -> Result<()> {
    let case = VerificationCase {
        collective,
        layout: Layout::from_hosts(0..rank_count),
        count: if collective == Barrier { 0 } else { 4 },
        root: 0,
        in_place: InPlaceRanks::None,
        block_offsets: None,
    };
    case.verify(properties, |call| {
        let mut schedule = Schedule::default();
        build(&mut schedule, call);
        schedule
    })
}

#[track_caller]
fn assert_rejected(collective: Collective, rank_count: usize, reason: &str, build: TestBuilder) {
    let error = format!(
        "{:#}",
        verify_schedule(collective, rank_count, ALL_PROPERTIES, build).unwrap_err()
    );
    assert!(error.contains(reason), "{error}");
}

fn get_peer_side(call: &Call) -> OperandSide {
    [OperandSide::Right, OperandSide::Left][call.rank]
}

/// A two-rank all-reduce, which is correct if `from` is the input and `into` is the output.
fn exchange_and_reduce(schedule: &mut Schedule, call: &Call, from: Span, into: Span) {
    schedule.send(1 - call.rank, from);
    schedule.receive_reduce(1 - call.rank, get_peer_side(call), from, into);
}

fn build_correct_allreduce(schedule: &mut Schedule, call: &Call) {
    exchange_and_reduce(schedule, call, call.input(), call.output());
}

#[test]
fn verify_accepts_correct_schedule() {
    verify_schedule(Allreduce, 2, ALL_PROPERTIES, build_correct_allreduce).unwrap();
}

#[test]
fn verify_rejects_dependence_on_buffered_sends() {
    assert_rejected(Allreduce, 2, "deadlock", |schedule, call| {
        schedule.copy(call.input(), call.output());
        exchange_and_reduce(schedule, call, call.output(), call.output());
    });
}

#[test]
fn verify_rejects_too_small_window() {
    assert_rejected(Allreduce, 2, "deadlock", |schedule, call| {
        schedule.set_limits(InFlightLimits {
            window: 1,
            max_sends: 1,
        });
        build_correct_allreduce(schedule, call);
    });
}

#[test]
fn verify_limits_lookahead_to_window() {
    fn exchange_signals(schedule: &mut Schedule, call: &Call, count: usize) {
        (0..count).for_each(|_| schedule.send_signal(1 - call.rank));
        (0..count).for_each(|_| schedule.receive_signal(1 - call.rank));
    }
    verify_schedule(Barrier, 2, ALL_PROPERTIES, |schedule, call| {
        exchange_signals(schedule, call, 127)
    })
    .unwrap();
    assert_rejected(Barrier, 2, "deadlock", |schedule, call| {
        exchange_signals(schedule, call, 128)
    });
}

#[test]
fn verify_rejects_too_small_max_sends() {
    fn build_dependent_receives(schedule: &mut Schedule, call: &Call, max_sends: usize) {
        schedule.set_limits(InFlightLimits {
            window: 8,
            max_sends,
        });
        if call.is_root() {
            return [1, 2]
                .into_iter()
                .for_each(|to| schedule.send(to, call.input()));
        }
        if call.rank == 1 {
            schedule.receive_signal(2);
            schedule.fence();
        }
        schedule.receive(0, call.output());
        if call.rank == 2 {
            schedule.fence();
            schedule.send_signal(1);
        }
    }
    verify_schedule(Bcast, 3, ALL_PROPERTIES, |schedule, call| {
        build_dependent_receives(schedule, call, 2)
    })
    .unwrap();
    assert_rejected(Bcast, 3, "deadlock", |schedule, call| {
        build_dependent_receives(schedule, call, 1)
    });
}

#[test]
fn verify_rejects_unmatched_messages() {
    assert_rejected(Allreduce, 2, "deadlock", |schedule, call| {
        build_correct_allreduce(schedule, call);
        schedule.send_signal(1 - call.rank);
    });
    assert_rejected(Allreduce, 2, "message length differs", |schedule, call| {
        schedule.send(1 - call.rank, call.input().block(0, 2));
        schedule.receive(1 - call.rank, call.output());
    });
    assert_rejected(Barrier, 2, "rank 2 is out of range", |schedule, _| {
        schedule.send_signal(2)
    });
    assert_rejected(Barrier, 2, "its own peer", |schedule, call| {
        schedule.send_signal(call.rank)
    });
}

#[test]
fn verify_rejects_invalid_spans() {
    assert_rejected(Allreduce, 2, "out of bounds", |schedule, call| {
        exchange_and_reduce(
            schedule,
            call,
            call.input(),
            Span::from_start(BufferKind::Scratch, 4),
        );
    });
    assert_rejected(Allreduce, 2, "spans differ in length", |schedule, call| {
        schedule.copy(call.input().block(0, 2), call.output());
    });
    assert_rejected(Allreduce, 2, "partially overlap", |schedule, call| {
        schedule.copy(call.output().slice(0..3), call.output().slice(1..4));
    });
    assert_rejected(Allreduce, 2, "outside the result", |schedule, call| {
        schedule.copy(call.output(), call.input());
    });
    assert_rejected(Allreduce, 2, "undefined", |schedule, call| {
        let uninitialized = schedule.allocate_scratch(4);
        exchange_and_reduce(schedule, call, uninitialized, call.output());
    });
    assert_rejected(
        Allreduce,
        2,
        "exceeds the verifier's limit",
        |schedule, call| {
            schedule.allocate_scratch(1 << 40);
            build_correct_allreduce(schedule, call);
        },
    );
}

#[test]
fn verify_rejects_incorrect_reductions() {
    assert_rejected(Allreduce, 2, "never written", |_, _| {});
    assert_rejected(Allreduce, 2, "rank 1 is missing", |schedule, call| {
        schedule.copy(call.input(), call.output());
    });
    assert_rejected(Allreduce, 2, "counted twice", |schedule, call| {
        build_correct_allreduce(schedule, call);
        schedule.reduce(call.output(), call.input(), call.output());
    });
    assert_rejected(
        Allreduce,
        2,
        "the step reduces element",
        |schedule, call| {
            let halves = [0, 1].map(|half| call.input().block(half, 2));
            schedule.reduce(halves[0], halves[1], call.output().block(0, 2));
        },
    );
    assert_rejected(
        ReduceScatter,
        2,
        "from offset 0, expected 2",
        |schedule, call| {
            exchange_and_reduce(schedule, call, call.input().block(0, 2), call.output());
        },
    );
}

#[test]
fn verify_rejects_falsely_declared_rank_order() {
    let reversed: TestBuilder = |schedule, call| {
        schedule.send(1 - call.rank, call.input());
        let side = [OperandSide::Left, OperandSide::Right][call.rank];
        schedule.receive_reduce(1 - call.rank, side, call.input(), call.output());
    };
    verify_schedule(Allreduce, 2, DeclaredProperties::default(), reversed).unwrap();
    assert_rejected(Allreduce, 2, "rank order", reversed);
}

#[test]
fn verify_rejects_reduction_trees_that_differ_between_ranks() {
    let error = verify_schedule(
        Allreduce,
        2,
        DeclaredProperties::default(),
        |schedule, call| {
            schedule.send(1 - call.rank, call.input());
            schedule.receive_reduce(
                1 - call.rank,
                OperandSide::Left,
                call.input(),
                call.output(),
            );
        },
    );
    assert!(error.unwrap_err().to_string().contains("floating-point"));
}

#[test]
fn verify_rejects_misplaced_blocks() {
    assert_rejected(Allgather, 2, "not rank 0's data", |schedule, call| {
        schedule.send(1 - call.rank, call.input());
        schedule.copy(call.input(), call.output().block(0, 2));
        schedule.receive(1 - call.rank, call.output().block(1, 2));
    });
}

#[test]
fn verify_rejects_caller_buffer_access_before_arrival() {
    assert_rejected(Allreduce, 2, "have entered the call", |schedule, call| {
        build_correct_allreduce(schedule, call);
        schedule.wait_for_arrival();
    });
    let early: TestBuilder = |schedule, call| {
        schedule.wait_for_arrival();
        build_correct_allreduce(schedule, call);
    };
    verify_schedule(Allreduce, 2, ALL_PROPERTIES, early).unwrap();
    assert!(verify_schedule(Allreduce, 2, DeclaredProperties::default(), early).is_err());
}

#[test]
fn verify_rejects_barrier_with_early_exit() {
    fn relay_signals(schedule: &mut Schedule, call: &Call, has_fences: bool) {
        for _ in 0..2 {
            schedule.send_signal((call.rank + 1) % 3);
            schedule.receive_signal((call.rank + 2) % 3);
            if has_fences {
                schedule.fence();
            }
        }
    }
    verify_schedule(Barrier, 3, ALL_PROPERTIES, |schedule, call| {
        relay_signals(schedule, call, true)
    })
    .unwrap();
    assert_rejected(Barrier, 3, "may leave the barrier", |schedule, call| {
        relay_signals(schedule, call, false)
    });
}

#[test]
fn generate_cases_covers_every_root_and_empty_blocks() {
    let roots = VerificationCase::generate_cases(Reduce, 13)
        .into_iter()
        .filter(|case| case.count > 0);
    let roots: std::collections::BTreeSet<_> = roots.map(|case| case.root).collect();
    assert_eq!(roots.len(), 13);

    let cases = VerificationCase::generate_cases(ReduceScatter, 13);
    let offsets = cases[0].block_offsets.as_ref().unwrap();
    assert!(offsets.is_sorted() && offsets[10] == offsets[11] && offsets[11] < offsets[12]);
}
