//! Tests that synthesized trees reach the exact optimum on known and random networks.

use itertools::Itertools;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::reference_checker::{ReferenceChecker, parse_rational};
use super::{make_topology, synthesize_trees};
use crate::support::{CommandAssert, TestDirectory};

const COLLECTIVES: [&str; 4] = ["allgather", "reduce_scatter", "bcast", "reduce"];

#[test]
fn synthesize_reaches_known_optima_with_shallow_trees() {
    let directory = TestDirectory::default();
    for (topology_arguments, optimum, k, max_depth) in [
        ("ring 5", "15/4", 1, 4),
        ("boxes 2 4", "8", 1, 2),
        ("torus 4 4", "64/15", 4, 4),
        ("torus 6 6", "144/35", 4, 6),
        ("fat-tree 4 6 2", "200/3", 1, 5),
        ("mi250 1", "2400/7", 3, 10),
        ("mi250 2", "5312/15", 83, 11),
        ("a100 2", "1040/3", 13, 4),
        ("a100 4", "800/3", 1, 2),
        ("a100 16", "640/3", 1, 3),
    ] {
        let checker =
            ReferenceChecker::new(&make_topology(&directory, topology_arguments), "allgather");
        let file = synthesize_trees(&directory, "net.json --collective allgather");
        assert_eq!(
            (&file["algbw"], &file["k"]),
            (&json!(optimum), &json!(k)),
            "{topology_arguments}"
        );
        let depth = checker.assert_valid_trees(&file["trees"], parse_rational(&file["algbw"]));
        assert!(depth <= max_depth, "{topology_arguments} has depth {depth}");
    }
}

#[test]
fn synthesize_reaches_known_optima_with_fixed_tree_counts() {
    let directory = TestDirectory::default();
    for (topology_arguments, optima) in [
        ("torus 4 4", ["4", "4"]),
        ("mi250 1", ["800/3", "320"]),
        ("mi250 2", ["320", "1024/3"]),
        ("a100 2", ["2400/7", "2400/7"]),
    ] {
        let checker =
            ReferenceChecker::new(&make_topology(&directory, topology_arguments), "allgather");
        for (trees_per_root, optimum) in (1..).zip(optima) {
            let file = synthesize_trees(&directory, &format!("net.json --trees {trees_per_root}"));
            assert_eq!(file["algbw"], optimum, "{topology_arguments}");
            checker.assert_valid_trees(&file["trees"], parse_rational(&file["algbw"]));
            assert!(file["trees"].as_array().unwrap().len() <= trees_per_root * 32);
        }
    }
}

#[test]
fn synthesize_reaches_optimum_on_fat_tree_with_saturated_host_links() {
    let directory = TestDirectory::default();
    let mut topology = make_topology(&directory, "fat-tree 8 32 16");
    let links = topology["links"].as_array_mut().unwrap();
    for spine in (0..16).map(|number| format!("spine{number}")) {
        links.extend([
            json!(["leaf7", spine, "100"]),
            json!([spine, "leaf7", "100"]),
        ]);
    }
    directory.write("net.json", topology.to_string());
    let file = synthesize_trees(&directory, "net.json");
    assert_eq!(file["algbw"], "5120/51");
    ReferenceChecker::new(&topology, "allgather")
        .assert_valid_trees(&file["trees"], parse_rational(&file["algbw"]));
}

/// A union of cycles, the first of which visits all nodes, so the graph is connected and balanced.
fn make_random_topology(seed: u64, max_host_count: usize, is_symmetric: bool) -> Value {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let (host_count, switch_count) = (
        rng.random_range(2..=max_host_count),
        rng.random_range(0..=max_host_count / 2),
    );
    let names = (0..host_count + switch_count)
        .map(|index| format!("n{index}"))
        .collect_vec();
    let max_bandwidth: u64 = [2, 10, 1000, 1_000_000_000][rng.random_range(0..4)];
    let mut links = Vec::new();
    for cycle in 0..rng.random_range(1..=2 * names.len()) {
        let mut nodes = names.clone();
        nodes.shuffle(&mut rng);
        if cycle > 0 {
            nodes.truncate(rng.random_range(2..=4));
        }
        let rate = rng.random_range(1..=max_bandwidth).to_string();
        for (from, to) in nodes.iter().circular_tuple_windows() {
            links.push(json!([from, to, rate]));
            links.extend(is_symmetric.then(|| json!([to, from, rate])));
        }
    }
    json!({"compute": names[..host_count], "switches": names[host_count..], "links": links})
}

#[test]
fn synthesize_matches_brute_force_optimum_on_random_networks() {
    let directory = TestDirectory::default();
    for seed in 0..240 {
        let topology = make_random_topology(seed, 7, seed % 3 == 0);
        directory.write("net.json", topology.to_string());
        let collective = COLLECTIVES[seed as usize % 4];
        let style = if seed % 5 == 0 { "--narrow" } else { "" };
        let file = synthesize_trees(
            &directory,
            &format!("net.json --collective {collective} {style}"),
        );
        let (checker, algbw) = (
            ReferenceChecker::new(&topology, collective),
            parse_rational(&file["algbw"]),
        );
        assert_eq!(algbw, checker.compute_optimum(), "seed {seed}");
        assert_eq!(file["algbw"], file["bound"], "seed {seed}");
        checker.assert_valid_trees(&file["trees"], algbw);
    }
}

#[test]
fn synthesize_reaches_bound_on_large_random_networks() {
    let directory = TestDirectory::default();
    for seed in 0..12 {
        let topology = make_random_topology(seed, 40, seed % 3 == 0);
        directory.write("net.json", topology.to_string());
        let collective = COLLECTIVES[seed as usize % 4];
        let file = synthesize_trees(&directory, &format!("net.json --collective {collective}"));
        assert_eq!(file["algbw"], file["bound"], "seed {seed}");
        ReferenceChecker::new(&topology, collective)
            .assert_valid_trees(&file["trees"], parse_rational(&file["algbw"]));
    }
}

#[test]
fn synthesize_matches_integral_optimum_on_random_networks() {
    let directory = TestDirectory::default();
    for seed in 0..120 {
        let (is_symmetric, trees_per_root) = (seed % 2 == 0, 1 + i128::from(seed % 3));
        let topology = make_random_topology(seed, 6, is_symmetric);
        directory.write("net.json", topology.to_string());
        let file = synthesize_trees(&directory, &format!("net.json --trees {trees_per_root}"));
        let (checker, algbw) = (
            ReferenceChecker::new(&topology, "allgather"),
            parse_rational(&file["algbw"]),
        );
        checker.assert_valid_trees(&file["trees"], algbw);
        // Otherwise rounding can make a switch unbalanced.
        if is_symmetric || topology["switches"] == json!([]) {
            assert_eq!(
                algbw,
                checker.compute_integral_optimum(trees_per_root),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn synthesize_builds_allreduce_from_reduce_scatter_and_allgather() {
    let directory = TestDirectory::default();
    let topology = make_random_topology(7, 7, false);
    directory.write("net.json", topology.to_string());
    let file = synthesize_trees(&directory, "net.json --collective allreduce");
    let phases = [
        ("reduce_scatter", "reduce_scatter_trees"),
        ("allgather", "trees"),
    ];
    let times = phases.map(|(phase, key)| {
        let checker = ReferenceChecker::new(&topology, phase);
        let optimum = checker.compute_optimum();
        checker.assert_valid_trees(&file[key], optimum);
        optimum.recip()
    });
    assert_eq!(
        parse_rational(&file["algbw"]),
        (times[0] + times[1]).recip()
    );
}

#[test]
fn synthesize_prints_bottleneck_cut_and_draws_link_loads() {
    let directory = TestDirectory::default();
    make_topology(&directory, "fat-tree 3 2 2");
    let output = (directory.colltune("synthesize net.json --draw loads.svg")).assert_success();
    for fragment in ["algbw 75 GB/s", "l2h0, l2h1, leaf2", "spine0 -> leaf2"] {
        assert!(output.stdout.contains(fragment), "{}", output.stdout);
    }
    let drawing = directory.read("loads.svg");
    assert_eq!(drawing.matches("<polyline").count(), 22);
    assert!(drawing.contains("spine1") && drawing.contains("stroke=\"#C81E2D\""));
}
