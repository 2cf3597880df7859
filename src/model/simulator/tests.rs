//! Tests schedules with analytically known times, and the step window against the dependency rules.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::window::StepWindow;
use super::*;
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::schedule::{BufferKind, InFlightLimits, OperandSide, Span};
use crate::util::toml_document::TomlDocument;

/// 1 MB takes 1 ms on a link, and a message through the switch has a latency of 0.2 ms.
const SWITCH: &str = "shape = 'switch'\nbandwidth = '1GB/s'\nlatency = '100us'\n";

fn parse_model(network: &str) -> MachineModel {
    let text = format!("kind = 'simulated'\n[network]\n{network}");
    MachineModel::parse(&TomlDocument::new("test", &text)).unwrap()
}

fn get_megabyte_span(index: usize) -> Span {
    Span::from_start(BufferKind::Scratch, 100_000_000).block(index, 100)
}

fn simulate_schedules(
    network: &str,
    layout_size: LayoutSize,
    delays: &[f64],
    build: impl Fn(usize, &mut Schedule),
) -> Result<SimulatedTiming> {
    let (model, layout) = (
        parse_model(network),
        Layout::from_block_mapping(layout_size),
    );
    let schedule = |rank| {
        let mut schedule = Schedule::default();
        build(rank, &mut schedule);
        schedule
    };
    let program = RankProgram {
        build_schedule: schedule,
        starts_early: true,
        sleeps: false,
    };
    let call = Call::new(Collective::Allreduce, &layout, 0);
    let network = JobNetwork::new(&model, layout.node_count())?;
    model.simulate_program(&network, &call, delays, &program)
}

/// The latency when all `pairs` transfer 1 MB concurrently.
fn simulate_exchange(network: &str, layout_size: LayoutSize, pairs: &[(usize, usize)]) -> f64 {
    let build = |rank, schedule: &mut Schedule| {
        for (index, &(from, to)) in pairs.iter().enumerate() {
            if rank == from {
                schedule.send(to, get_megabyte_span(index));
            } else if rank == to {
                schedule.receive(from, get_megabyte_span(index));
            }
        }
    };
    simulate_schedules(network, layout_size, &[], build)
        .unwrap()
        .latency
}

#[track_caller]
fn assert_ms(seconds: f64, expected: f64) {
    assert!((seconds * 1e3 - expected).abs() < 1e-6, "{seconds} s");
}

#[test]
fn simulator_shares_links_and_serializes_each_channel() {
    let layout = LayoutSize::uniform(4, 1);
    assert_ms(
        simulate_exchange(SWITCH, layout, &[(0, 1), (1, 0), (2, 3)]),
        1.2,
    );
    assert_ms(
        simulate_exchange(SWITCH, layout, &[(1, 0), (2, 0), (3, 0)]),
        3.2,
    );
    assert_ms(
        simulate_exchange(SWITCH, layout, &[(0, 1), (0, 1), (0, 1)]),
        3.2,
    );
}

#[test]
fn second_message_on_link_halves_rate_of_first() {
    let timing = simulate_schedules(
        SWITCH,
        LayoutSize::uniform(3, 1),
        &[0.0, 0.0, 5e-4],
        |rank, schedule| {
            match rank {
                0 => (1..3).for_each(|from| schedule.receive(from, get_megabyte_span(from))),
                _ => schedule.send(0, get_megabyte_span(0)),
            };
        },
    );
    // Rank 1 finishes transmitting at 1.5 ms, and rank 2 at 2 ms.
    assert_ms(timing.unwrap().elapsed, (2.2 + 1.7 + (2.2 - 0.5)) / 3.0);
}

#[test]
fn node_link_and_memory_bandwidth_are_shared_by_ranks() {
    let site = format!("{SWITCH}[node]\nbandwidth = '4GB/s'\nlatency = 0\n");
    let layout = LayoutSize::uniform(2, 4);
    assert_ms(simulate_exchange(&site, layout, &[(0, 4), (1, 5)]), 2.2);
    assert_ms(simulate_exchange(&site, layout, &[(0, 1), (2, 3)]), 0.25);
    let site = site + "memory_bandwidth = '5GB/s'";
    assert_ms(simulate_exchange(&site, layout, &[(0, 1), (2, 3)]), 0.4);
}

#[test]
fn network_shapes_have_expected_hop_counts_and_bottlenecks() {
    let simulate = |shape: &str, keys: &str, pairs: &[(usize, usize)]| {
        let site = SWITCH.replace("switch", shape) + keys;
        simulate_exchange(&site, LayoutSize::uniform(16, 1), pairs)
    };
    let remote_pairs = [(0, 4), (1, 5), (2, 6), (3, 7)];
    let tree = "nodes_per_switch = 4\nblocking = '50%'\n";
    assert_ms(simulate("fat-tree", tree, &[(0, 3)]), 1.2);
    assert_ms(simulate("fat-tree", tree, &remote_pairs[..2]), 1.4);
    assert_ms(simulate("fat-tree", tree, &remote_pairs), 2.4);
    let routed = format!("{tree}uplinks = 2");
    assert_ms(simulate("fat-tree", &routed, &[(0, 4), (1, 5)]), 1.4);
    assert_ms(simulate("fat-tree", &routed, &[(0, 4), (1, 6)]), 2.4);

    let torus = "dimensions = [4, 4]";
    assert_ms(simulate("torus", torus, &[(0, 3), (0, 1), (0, 4)]), 1.1);
    assert_ms(simulate("torus", torus, &[(0, 10)]), 1.4);
    assert_ms(simulate("torus", torus, &[(0, 2), (1, 6)]), 2.2);

    let dragonfly = "nodes_per_switch = 2\nswitches_per_group = 2\n";
    assert_ms(simulate("dragonfly", dragonfly, &remote_pairs), 2.3);
    let single_uplink = format!("{dragonfly}uplinks = 1");
    assert_ms(simulate("dragonfly", &single_uplink, &[(0, 6)]), 1.5);

    let sites = "uplink_latency = '13ms'\nuplink_bandwidth = '0.5GB/s'";
    assert_ms(simulate("sites", sites, &[(0, 7)]), 1.2);
    assert_ms(simulate("sites", sites, &[(0, 8), (1, 15)]), 17.2);
}

#[test]
fn cpu_serializes_message_overheads_and_reductions() {
    let site = format!("{SWITCH}[node]\noverhead = '10us'\nreduce_bandwidth = '2GB/s'");
    let timing =
        simulate_schedules(
            &site,
            LayoutSize::uniform(3, 1),
            &[],
            |rank, schedule| match rank {
                0 => (1..3).for_each(|from| {
                    schedule.receive_reduce(
                        from,
                        OperandSide::Left,
                        get_megabyte_span(from),
                        get_megabyte_span(from),
                    )
                }),
                _ => schedule.send(0, get_megabyte_span(0)),
            },
        );
    assert_ms(timing.unwrap().latency, 0.01 + 2.2 + 2.0 * 0.51);
}

#[test]
fn late_receiver_delays_send_unless_eager_or_preposted() {
    let simulate = |site: &str, is_early: bool| {
        let build = |rank, schedule: &mut Schedule| match rank {
            0 => (0..2).for_each(|index| schedule.send(1, get_megabyte_span(index))),
            _ => {
                (0..2).for_each(|index| schedule.receive(0, get_megabyte_span(index)));
                is_early.then(|| schedule.wait_for_arrival());
            }
        };
        simulate_schedules(site, LayoutSize::uniform(2, 1), &[0.0, 5e-3], build).unwrap()
    };
    let rendezvous = simulate(SWITCH, false);
    assert_ms(rendezvous.latency, 2.2);
    assert_ms(rendezvous.run_time, 7.2);
    assert_ms(rendezvous.elapsed, (7.2 + 2.2) / 2.0);
    let eager = simulate(&format!("{SWITCH}eager_limit = '1MB'"), false);
    assert_ms(eager.latency, 0.0);
    assert_ms(eager.elapsed, 2.0 / 2.0);
    assert_ms(simulate(SWITCH, true).elapsed, 2.2 / 2.0);
}

#[test]
fn energy_is_sum_over_nodes_ranks_and_links() {
    let power = "[power]\nidle = '100W'\nworking = '30W'\nspinning = '10W'\nlink = '2W'";
    let site = format!("{SWITCH}[node]\ncopy_bandwidth = '1GB/s'\n{power}");
    let timing =
        simulate_schedules(
            &site,
            LayoutSize::uniform(2, 1),
            &[],
            |rank, schedule| match rank {
                0 => schedule.send(1, get_megabyte_span(0)),
                _ => {
                    schedule.receive(0, get_megabyte_span(0));
                    schedule.copy(get_megabyte_span(0), get_megabyte_span(1));
                }
            },
        );
    let millijoules = 2.0 * 100.0 * 2.2 + 30.0 * 1.0 + 10.0 * 2.0 * 1.2 + 2.0 * 2.0;
    assert_ms(timing.unwrap().energy.unwrap(), millijoules);
}

#[test]
fn simulator_rejects_deadlocks_and_infinite_schedules() {
    let get_error = |layout, build: fn(usize, &mut Schedule)| {
        (simulate_schedules(SWITCH, layout, &[], build).unwrap_err()).to_string()
    };
    let both_send_first = get_error(LayoutSize::uniform(2, 1), |rank, schedule| {
        schedule.send(1 - rank, get_megabyte_span(0));
        schedule.receive(1 - rank, get_megabyte_span(0));
    });
    assert!(both_send_first.contains("deadlock"));
    let infinite = get_error(LayoutSize::uniform(8192, 1), |_, schedule| {
        schedule.repeat(usize::MAX, |_, schedule| schedule.fence());
    });
    assert!(infinite.contains("limit"));
}

fn any_step() -> impl Strategy<Value = Step> {
    let any_offset = || (0..3usize, 0..60usize);
    (0..5, 1..6usize, [any_offset(), any_offset(), any_offset()]).prop_map(
        |(kind, len, offsets)| {
            let [left, right, mut into] = offsets.map(|(buffer, start)| Span {
                buffer: [BufferKind::Input, BufferKind::Output, BufferKind::Scratch][buffer],
                start,
                len,
            });
            if into.buffer == BufferKind::Input {
                into.buffer = BufferKind::Output;
            }
            match kind {
                0 | 1 => Step::Send { to: 0, data: left },
                2 => Step::Receive { from: 0, into },
                3 => Step::Copy { from: left, into },
                _ => Step::Reduce { left, right, into },
            }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn window_starts_exactly_the_steps_without_pending_dependencies(
        steps in prop::collection::vec(any_step(), 1..300),
        choices in prop::collection::vec(any::<usize>(), 300),
        window_size in prop::sample::select(vec![1, 5, 128]),
        batch_len in prop::sample::select(vec![1usize, 3, 128]),
        sends in prop::sample::select(vec![1, 3, 128]),
    ) {
        let (mut schedule, mut slots) = (Schedule::default(), Vec::new());
        schedule.set_limits(InFlightLimits { window: window_size, max_sends: sends });
        steps.iter().for_each(|&step| schedule.push(step));
        StepReader::new(schedule).read_batch(steps.len(), &mut slots);
        let mut window = StepWindow::new(window_size);
        let (mut is_done, mut started, mut admitted) = (vec![false; steps.len()], Vec::new(), 0);
        for choice in &choices[..steps.len()] {
            while admitted < steps.len() && (window.has_capacity() || admitted % batch_len != 0) {
                let index = window.admit(&slots[admitted]);
                started.extend(window.may_start(index).then_some(admitted));
                admitted += 1;
            }
            let is_send = |step: &usize| steps[*step].destination().is_some();
            let may_start = |&index: &usize| {
                let throttling_send = (0..index).rev().filter(is_send).nth(sends - 1);
                let waits_for = |earlier: usize| {
                    earlier + window_size <= index
                        || (is_send(&index) && throttling_send == Some(earlier))
                        || steps[index].depends_on(&steps[earlier])
                };
                !is_done[index] && !(0..index).any(|step| !is_done[step] && waits_for(step))
            };
            started.sort_unstable();
            prop_assert_eq!(&started, &(0..steps.len()).filter(may_start).collect::<Vec<_>>());

            let completed = started.remove(choice % started.len());
            is_done[completed] = true;
            let (dependents, newly_in_window) = window.complete_step(completed as u32);
            let deferred: Vec<_> = newly_in_window.filter(|&step| window.was_deferred(step)).collect();
            for dependent in dependents.map(|distance| completed as u32 + distance).chain(deferred) {
                started.extend(window.may_start(dependent).then_some(dependent as usize));
            }
        }
    }
}
