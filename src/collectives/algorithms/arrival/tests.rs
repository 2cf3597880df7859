//! Checks completion times against known values in a single-port, full-duplex model: a block takes
//! one time unit, and a transfer starts when its data is ready and both ranks have arrived or
//! progress in the background.

use std::collections::{HashMap, VecDeque};

use super::*;
use crate::collectives::algorithms::{Algorithm, PlanningContext};
use crate::collectives::collective::Collective::{self, Allgather, Allreduce, Gather, Scatter};
use crate::collectives::layout::Layout;
use crate::collectives::schedule::{Call, Step};

struct ModelRank {
    steps: Vec<Step>,
    end_times: Vec<Option<u32>>,
    arrival: u32,
    send_port_free_time: u32,
    receive_port_free_time: u32,
}

impl ModelRank {
    /// Returns the earliest start of step `index`, or `None` while a dependency is incomplete.
    /// Sends are serialized.
    fn get_ready_time(&self, index: usize) -> Option<u32> {
        let step = &self.steps[index];
        let is_early = self.steps[index + 1..].contains(&Step::Arrive);
        let both_send = |other: &Step| step.destination().and(other.destination()).is_some();
        let earlier = self.steps[..index].iter().zip(&self.end_times);
        let mut dependencies =
            earlier.filter(|(other, _)| step.depends_on(other) || both_send(other));
        let start = if is_early { 0 } else { self.arrival };
        dependencies.try_fold(start, |time, (_, end)| Some(time.max((*end)?)))
    }

    fn run_local_steps(&mut self) {
        for index in 0..self.steps.len() {
            let step = self.steps[index];
            if self.end_times[index].is_none() && step.destination().or(step.source()).is_none() {
                self.end_times[index] = self.get_ready_time(index);
            }
        }
    }
}

/// Returns the makespan and the mean elapsed time per rank. `not_before(rank, index)` is the
/// earliest start of that rank's send number `index`.
fn simulate_with_send_delays(
    collective: Collective,
    name: &str,
    arrivals: &[u32],
    not_before: impl Fn(usize, usize) -> u32,
) -> (u32, f64) {
    let layout = Layout::from_hosts(0..arrivals.len());
    let count = if collective.is_reduction() {
        arrivals.len()
    } else {
        1
    };
    let algorithm = Algorithm::parse(collective, name).unwrap();
    let context = PlanningContext {
        arrivals: Some(ArrivalEstimates::from_unit_delays(arrivals)),
        ..PlanningContext::default()
    };
    let mut ranks = Vec::new();
    let mut receives: HashMap<_, VecDeque<_>> = HashMap::new();
    for (rank, &arrival) in arrivals.iter().enumerate() {
        let call = Call {
            rank,
            ..Call::new(collective, &layout, count)
        };
        let steps: Vec<_> = algorithm.build_schedule(&call, &context).collect();
        for (index, step) in steps.iter().enumerate() {
            if let Some(from) = step.source() {
                receives.entry((from, rank)).or_default().push_back(index);
            }
        }
        let end_times = vec![None; steps.len()];
        ranks.push(ModelRank {
            steps,
            end_times,
            arrival,
            send_port_free_time: 0,
            receive_port_free_time: 0,
        });
    }
    let mut send_counts = vec![0; ranks.len()];
    loop {
        ranks.iter_mut().for_each(ModelRank::run_local_steps);
        let next_transfer = |from: usize| {
            let sender = &ranks[from];
            let (send, to) = (sender.steps.iter().enumerate()).find_map(|(index, step)| {
                Some((
                    index,
                    step.destination()
                        .filter(|_| sender.end_times[index].is_none())?,
                ))
            })?;
            let receive = receives[&(from, to)][0];
            let ready = sender
                .get_ready_time(send)?
                .max(ranks[to].get_ready_time(receive)?);
            let units = sender.steps[send].read_spans()[0].len as u32;
            let port_free_time = sender
                .send_port_free_time
                .max(ranks[to].receive_port_free_time);
            let start = ready
                .max(not_before(from, send_counts[from]))
                .max(if units > 0 { port_free_time } else { 0 });
            Some((start, receive, from, to, send, units))
        };
        let Some((start, receive, from, to, send, units)) =
            (0..ranks.len()).filter_map(next_transfer).min()
        else {
            break;
        };
        let end = start + units;
        (ranks[from].end_times[send], ranks[to].end_times[receive]) = (Some(end), Some(end));
        if units > 0 {
            (
                ranks[from].send_port_free_time,
                ranks[to].receive_port_free_time,
            ) = (end, end);
        }
        receives.get_mut(&(from, to)).unwrap().pop_front();
        send_counts[from] += 1;
    }
    let get_finish_time =
        |rank: &ModelRank| rank.end_times.iter().map(|end| end.unwrap()).max().unwrap();
    let elapsed: u32 = ranks
        .iter()
        .map(|rank| get_finish_time(rank) - rank.arrival)
        .sum();
    let makespan = ranks.iter().map(get_finish_time).max().unwrap();
    (makespan, f64::from(elapsed) / ranks.len() as f64)
}

fn simulate_times(collective: Collective, name: &str, arrivals: &[u32]) -> (u32, f64) {
    simulate_with_send_delays(collective, name, arrivals, |_, _| 0)
}

fn make_one_late(rank_count: usize, late_rank: usize, delay: u32) -> Vec<u32> {
    (0..rank_count)
        .map(|rank| if rank == late_rank { delay } else { 0 })
        .collect()
}

fn list_arrival_patterns() -> [Vec<u32>; 6] {
    [
        vec![0; 4],
        make_one_late(4, 3, 2),
        vec![0, 1, 2, 3],
        make_one_late(8, 7, 8),
        (0..8).map(|rank| 2 * rank).collect(),
        make_one_late(48, 47, 48),
    ]
}

#[test]
fn slt_and_prr_match_reference_times() {
    let simulate =
        |name| list_arrival_patterns().map(|arrivals| simulate_times(Allreduce, name, &arrivals));
    let slt = [
        (9, 8.25),
        (9, 7.75),
        (10, 7.75),
        (23, 19.375),
        (29, 19.375),
        (143, 5735.0 / 48.0),
    ];
    let prr = [
        (6, 6.0),
        (8, 7.25),
        (9, 7.25),
        (22, 19.125),
        (28, 19.125),
        (142, 119.4375),
    ];
    assert_eq!(simulate("slt"), slt);
    assert_eq!(simulate("prr"), prr);
}

#[test]
fn bdr_matches_reference_times() {
    let times = list_arrival_patterns().map(|arrivals| {
        let plan = bdr::plan_early_sends(
            &arrivals
                .iter()
                .map(|&arrival| arrival.into())
                .collect::<Vec<_>>(),
        );
        // In the model, the ring starts at the last arrival.
        let last = arrivals[arrivals.len() - 1];
        let not_before = |rank, index| {
            if index < plan.send_count(rank) {
                0
            } else {
                last
            }
        };
        simulate_with_send_delays(Allgather, "bdr", &arrivals, not_before)
    });
    let expected = [
        (3, 3.0),
        (5, 3.75),
        (6, 4.0),
        (15, 11.375),
        (21, 12.0),
        (95, 3431.0 / 48.0),
    ];
    assert_eq!(times, expected);
}

#[test]
fn scatters_and_gathers_match_reference_times() {
    let scatter = |name| simulate_times(Scatter, name, &make_one_late(8, 4, 9));
    let gathers = |late| {
        ["sls", "bsls", "sbn", "bsbn"]
            .map(|name| simulate_times(Gather, name, &make_one_late(8, late, 9)))
    };
    let scatters = ["slin", "bsln", "sbn", "bsbn"].map(scatter);
    assert_eq!(scatters, [(10, 4.0), (9, 3.5), (10, 6.625), (9, 6.125)]);
    assert_eq!(gathers(1), [(10, 4.0), (10, 4.0), (16, 6.375), (13, 3.375)]);
    assert_eq!(gathers(0), [(16, 12.25), (9, 3.5), (16, 6.375), (9, 2.125)]);
}

#[test]
fn estimates_round_delays_to_nearest_step() {
    let message_cost = MessageCost::new(0.0, 1e-6);
    let estimates =
        |late| ArrivalEstimates::new(Allreduce, 4000, &[7.0, 7.0, 7.0 + late, 7.0], message_cost);
    assert_eq!(estimates(0.4e-3).skew_in_steps(), 0);
    assert_eq!(estimates(2.9e-3), estimates(3.1e-3));
    assert_eq!(estimates(3e-3).delays_in_messages(500), [0, 0, 6, 0]);
    assert_eq!(**estimates(3e-3).order(), [0, 1, 3, 2]);
}
