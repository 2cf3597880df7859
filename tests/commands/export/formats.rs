//! Tests the contents of exported files, without an MPI library.

use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::{ExtrapolationLimit, Source};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{build_table, create_table_directory};
use crate::support::{CommandAssert, TestDirectory};

fn run_export(directory: &TestDirectory, format_and_flags: &str) -> String {
    let arguments = format!("export table.json --out out --format {format_and_flags}");
    directory.colltune(&arguments).assert_success().stdout
}

/// Parses `rules.conf` and returns the rows that Open MPI would use for `collective_id` and
/// `rank_count`.
fn read_classic_rows(
    directory: &TestDirectory,
    collective_id: u64,
    rank_count: u64,
) -> Vec<[u64; 4]> {
    let text = directory.read("out/rules.conf");
    let tokens = text
        .lines()
        .flat_map(|line| line.split('#').next().unwrap().split_whitespace());
    let mut numbers = tokens.map(|token| token.parse::<u64>().unwrap());
    let mut read_number = || numbers.next().unwrap();
    let mut matching_rows = Vec::new();
    for _ in 0..read_number() {
        let id = read_number();
        for block in 0..read_number() {
            let (min_rank_count, row_count) = (read_number(), read_number());
            let rows = (0..row_count)
                .map(|_| [(); 4].map(|()| read_number()))
                .collect_vec();
            assert!(block > 0 || (min_rank_count, &rows[..]) == (1, &[[0; 4]]));
            assert!(rows[0][0] == 0 && rows.is_sorted());
            if id == collective_id && min_rank_count <= rank_count {
                matching_rows = rows;
            }
        }
    }
    assert_eq!(numbers.next(), None);
    matching_rows
}

fn get_sourced_variable(directory: &TestDirectory, name: &str) -> String {
    let script = format!(". ./out/env.sh && printf %s \"${name}\"");
    let mut shell = directory.command("sh");
    shell
        .env("COLLTUNE_FORCE_EXPORT", "1")
        .args(["-c", &script]);
    shell.assert_success().stdout
}

#[test]
fn export_converts_sizes_to_open_mpi_convention() {
    let rules: &[(u64, &[&str])] = &[
        (0, &[]),
        (1024, &["ring", "openmpi/ring", "openmpi/rabenseifner"]),
    ];
    let directory = create_table_directory(&build_table(&[
        ("allgather", (4, 1), rules),
        ("allgather", (8, 1), rules),
        ("allreduce", (8, 1), rules),
    ]));
    run_export(&directory, "openmpi-4.1 --assume-not-in-place");
    assert_eq!(
        read_classic_rows(&directory, 0, 4),
        [[0; 4], [4096, 4, 0, 0]]
    );
    assert_eq!(
        read_classic_rows(&directory, 0, 8),
        [[0; 4], [8192, 4, 0, 0]]
    );
    assert_eq!(
        read_classic_rows(&directory, 2, 8),
        [[0; 4], [1024, 6, 0, 0]]
    );
    assert_eq!(
        read_classic_rows(
            &directory,
            2,
            8 * u64::from(ExtrapolationLimit::default().node_factor) + 1
        ),
        [[0; 4]],
        "beyond the extrapolation limit"
    );
    assert_eq!(
        get_sourced_variable(&directory, "OMPI_MCA_coll_tuned_use_dynamic_rules"),
        "1"
    );
    assert!(get_sourced_variable(&directory, "OMPI_MCA_coll").starts_with("^han"));
}

#[test]
fn export_omits_unsafe_algorithms_without_assume_flags() {
    let directory = create_table_directory(&build_table(&[
        (
            "allreduce",
            (8, 1),
            &[(0, &["openmpi/segmented_ring:segment=8KiB"])],
        ),
        (
            "bcast",
            (8, 1),
            &[(0, &["openmpi/pipeline:segment=1KiB", "openmpi/chain"])],
        ),
    ]));
    let stdout = run_export(&directory, "openmpi-5");
    assert!(stdout.contains("--assume-commutative") && stdout.contains("--assume-same-datatypes"));
    assert!(read_classic_rows(&directory, 2, 8).is_empty());
    assert_eq!(read_classic_rows(&directory, 7, 8), [[0, 2, 4, 0]]);

    run_export(
        &directory,
        "openmpi-5 --assume-commutative --assume-same-datatypes",
    );
    assert_eq!(read_classic_rows(&directory, 2, 8), [[0, 5, 0, 8192]]);
    assert_eq!(read_classic_rows(&directory, 7, 8), [[0, 3, 0, 1024]]);
}

#[test]
fn export_avoids_deadlock_in_two_proc_and_scatter_rules() {
    let (linear, binomial) = ("openmpi/basic_linear", "openmpi/binomial");
    let directory = create_table_directory(&build_table(&[
        ("barrier", (1, 2), &[(0, &["openmpi/two_proc"])]),
        (
            "scatter",
            (1, 2),
            &[(0, &[linear, binomial]), (4096, &[binomial])],
        ),
    ]));
    assert!(
        run_export(&directory, "openmpi-4.1")
            .contains("scatter: one algorithm for all sizes, because size thresholds can deadlock")
    );
    assert_eq!(read_classic_rows(&directory, 6, 2), [[0, 5, 0, 0]]);
    assert_eq!(read_classic_rows(&directory, 6, 3), [[0; 4]]);
    assert_eq!(read_classic_rows(&directory, 15, 2), [[0, 2, 0, 0]]);
}

#[test]
fn export_omits_open_mpi_allgather_size_thresholds_by_default() {
    let (linear, ring) = ("openmpi/linear", "openmpi/ring");
    let rules: &[(u64, &[&str])] = &[(0, &[linear, ring]), (1024, &[ring])];
    let directory = create_table_directory(&build_table(&[("allgather", (1, 2), rules)]));
    assert!(run_export(&directory, "openmpi-4.1").contains("--assume-not-in-place"));
    assert_eq!(read_classic_rows(&directory, 0, 2), [[0, 4, 0, 0]]);
}

#[test]
fn export_minimizes_and_reports_slowdown_for_equal_rank_counts() {
    let names = [
        "openmpi/linear",
        "openmpi/pairwise",
        "openmpi/modified_bruck",
    ];
    let mut table = build_table(&[
        ("alltoall", (8, 16), &[(0, &names)]),
        ("alltoall", (16, 8), &[(0, &[names[2], names[1]])]),
    ]);
    let layouts = table.collectives.get_mut("alltoall").unwrap();
    layouts[0].rules[0].speedups = vec![3.0, 2.5, 1.1];
    layouts[1].rules[0].speedups = vec![2.2, 2.0];
    let directory = create_table_directory(&table);
    let stdout = run_export(&directory, "openmpi-4.1");
    assert!(
        stdout.contains("cannot distinguish 8x16 from 16x8; maximum slowdown 1.20x"),
        "{stdout}"
    );
    assert_eq!(read_classic_rows(&directory, 3, 128), [[0, 2, 0, 0]]);
}

#[test]
fn export_writes_requests_column_only_for_supporting_releases() {
    let directory = create_table_directory(&build_table(&[(
        "alltoall",
        (8, 1),
        &[(0, &["openmpi/linear_sync:requests=4"])],
    )]));
    assert!(run_export(&directory, "openmpi-5.0.6").contains("limit requests"));
    assert!(read_classic_rows(&directory, 3, 8).is_empty());
    assert_eq!(
        get_sourced_variable(&directory, "OMPI_MCA_coll"),
        "",
        "an export without rules disables no component"
    );
    run_export(&directory, "openmpi-5.0.7");
    let text = directory.read("out/rules.conf");
    assert!(text.starts_with("rule-file-version-2\n") && text.contains("\n0 4 0 0 4 #"));
}

#[test]
fn export_distinguishes_node_distributions_for_open_mpi_6() {
    let directory = create_table_directory(&build_table(&[
        ("allgather", (1, 4), &[(0, &["openmpi/bruck"])]),
        ("allgather", (4, 1), &[(0, &[]), (100, &["openmpi/ring"])]),
    ]));
    run_export(&directory, "openmpi-6 --assume-not-in-place");
    let file: Value = serde_json::from_str(&directory.read("out/rules.json")).unwrap();
    assert_eq!(file["rule_file_version"], 3);
    let rules = |distribution: &str| {
        let blocks = file["collectives"]["allgather"].as_array().unwrap().iter();
        let mut matching_blocks =
            blocks.filter(|block| block["comm_rank_distribution"] == distribution);
        let block = matching_blocks
            .rfind(|block| block["comm_size_min"].as_u64() <= Some(4))
            .unwrap();
        let rules = block["rules"].as_array().unwrap().iter();
        Value::from_iter(
            rules.map(|rule| json!([rule["msg_size_min"], rule["msg_size_max"], rule["alg"]])),
        )
    };
    assert_eq!(rules("single-node"), json!([[0, "inf", 2]]));
    assert_eq!(rules("one-per-node"), json!([[0, 399, 0], [400, "inf", 4]]));

    let blocks = file["collectives"]["allgather"].as_array().unwrap();
    let max_sizes = blocks.iter().filter_map(|block| block.get("comm_size_max"));
    assert!(max_sizes.clone().all(Value::is_u64));
    assert_eq!(
        max_sizes.count(),
        blocks.len() - 3,
        "one open block per group"
    );
    let mut all_rules = (blocks.iter()).flat_map(|block| block["rules"].as_array().unwrap());
    let bruck_rule = all_rules.find(|rule| rule["alg"] == 2).unwrap();
    assert_eq!(bruck_rule["faninout"], 4, "the radix that was measured");
}

#[test]
fn export_guards_mpich_leaves_and_covers_all_collectives() {
    let ranking: &[&str] = &[
        "mpich/k_reduce_scatter_allgather:radix=4",
        "mpich/recursive_doubling",
    ];
    let directory = create_table_directory(&build_table(&[("allreduce", (1, 4), &[(0, ranking)])]));
    (directory.colltune("export table.json --out out --format mpich-5.0.99"))
        .assert_failure_contains(&["--library-file", "--allow-fallback-rules"]);
    run_export(&directory, "mpich-5.0.99 --allow-fallback-rules");
    let file: Value = serde_json::from_str(&directory.read("out/selection.json")).unwrap();
    assert_eq!(file.as_object().unwrap().len(), 44);
    let tuned = &file["collective=allreduce"]["comm_type=intra"]["comm_size=node_comm_size"]["comm_size<=8"];
    let parameters = json!({"k=4": {}, "single_phase_recv=0": {}});
    let guarded = json!({
        "is_commutative=yes": {"algorithm=MPIR_Allreduce_intra_k_reduce_scatter_allgather": parameters},
        "is_commutative=no": {"algorithm=MPIR_Allreduce_intra_recursive_doubling": {}},
    });
    assert_eq!(tuned, &guarded);
    assert_eq!(
        get_sourced_variable(&directory, "MPIR_CVAR_ALLREDUCE_DEVICE_COLLECTIVE"),
        "0"
    );

    assert!(
        run_export(&directory, "mpich-4.0.99 --allow-fallback-rules")
            .contains("not known to be safe in mpich-4.0.99")
    );
    assert!(
        !directory
            .read("out/selection.json")
            .contains("k_reduce_scatter")
    );
}

#[test]
fn export_converts_sizes_for_intel_ucc_and_nccl() {
    let ranking: &[&str] = &["intelmpi/3", "ucc/ring", "nccl/rnig", "nccl/ring-ll128"];
    let directory = create_table_directory(&build_table(&[(
        "allgather",
        (2, 4),
        &[(0, &[]), (100, ranking)],
    )]));
    run_export(&directory, "intel-mpi");
    assert!(
        get_sourced_variable(&directory, "I_MPI_ADJUST_ALLGATHER")
            .contains("0:0-99;3:100-2147483647")
    );
    run_export(&directory, "ucc");
    assert!(
        get_sourced_variable(&directory, "UCC_TL_UCP_TUNE")
            .contains("allgather:800-inf:host:[8-8]:inf:@ring#")
    );
    assert!(run_export(&directory, "nccl").contains("nccl/rnig: not known"));
    let rows = directory.read("out/nccl_tuner.conf");
    assert!(rows.contains(&format!("\nallgather,800,{},ring,ll128,0,2,8\n", i64::MAX)));
}

#[test]
fn export_omits_ucc_algorithm_name_for_barrier_and_gather() {
    let rules: &[(u64, &[&str])] = &[(0, &["ucc/knomial"])];
    let collectives = ["barrier", "bcast", "gather"];
    let directory =
        create_table_directory(&build_table(&collectives.map(|name| (name, (2, 4), rules))));
    run_export(&directory, "ucc");
    let tune = get_sourced_variable(&directory, "UCC_TL_UCP_TUNE");
    for collective in collectives {
        let entry = tune.split('#').find(|entry| entry.starts_with(collective));
        let expected_suffix = if collective == "bcast" {
            ":inf:@knomial"
        } else {
            "]:inf"
        };
        assert!(entry.unwrap().ends_with(expected_suffix), "{tune}");
    }
}

#[test]
fn export_rejects_unsupported_release_of_the_table() {
    for (library, format, expected_error) in [
        ("MPICH 5.1.0", "mpich-5", "MPICH 5.1 and later"),
        ("Intel MPI 2021.10", "intel-mpi", "--allow-untested-release"),
    ] {
        let mut table = build_table(&[]);
        table.library = library.into();
        let directory = create_table_directory(&table);
        let command = format!("export table.json --out out --format {format}");
        directory
            .colltune(&command)
            .assert_failure_contains(&[expected_error]);
        if format == "intel-mpi" {
            assert!(
                run_export(&directory, "intel-mpi --allow-untested-release").contains("2021.10")
            );
        }
    }
}

#[test]
fn export_c_header_matches_table_select() {
    let name_with_special_characters = "we\"ird??/ */\\";
    let table = build_table(&[
        ("allreduce", (1, 4), &[(0, &["direct"])]),
        (
            "allreduce",
            (4, 2),
            &[
                (0, &[]),
                (100, &["ring"]),
                (5000, &[name_with_special_characters]),
            ],
        ),
        ("allreduce", (6, 1), &[(0, &["swing"])]),
        ("allreduce", (32, 8), &[(0, &["bine"]), (100, &[])]),
    ]);
    let directory = create_table_directory(&table);
    run_export(&directory, "c-header");
    let calls = itertools::iproduct!(
        [1, 2, 3, 5, 8, 12, 64, 256, 257],
        [1, 2, 3, 8, 17, 33],
        [99, 100, 5000]
    );
    let format_call = |(node_count, ranks_per_node, bytes)| {
        format!("puts(colltune_select(\"allreduce\", {node_count}, {ranks_per_node}, {bytes}));\n")
    };
    let body: String = calls.clone().map(format_call).collect();
    directory.write(
        "main.c",
        format!(
            "#include \"out/colltune_table.h\"\n#include <stdio.h>\nint main(void) {{\n{body}}}\n"
        ),
    );
    (directory.command("cc").args([
        "-std=c99",
        "-pedantic",
        "-Wall",
        "-Wextra",
        "-Werror",
        "main.c",
    ]))
    .assert_success();
    let stdout = directory
        .command(directory.path().join("a.out"))
        .assert_success()
        .stdout;
    let expected = calls.map(|(node_count, ranks_per_node, bytes)| {
        table.select(
            "allreduce",
            LayoutSize::uniform(node_count, ranks_per_node),
            bytes,
        )
    });
    assert_eq!(stdout.lines().collect_vec(), expected.collect_vec());
}

#[test]
fn export_maps_unprefixed_names_only_with_namesakes_flag() {
    let mut table = build_table(&[(
        "allreduce",
        (8, 1),
        &[(0, &["torus2d", "recursive-doubling"])],
    )]);
    table.source = Source::Simulated;
    let directory = create_table_directory(&table);
    (directory.colltune("export table.json --format openmpi-5 --out out"))
        .assert_failure_contains(&["--allow-simulated"]);
    assert!(run_export(&directory, "openmpi-5 --allow-simulated").contains("--namesakes"));
    run_export(&directory, "openmpi-5 --allow-simulated --namesakes");
    assert_eq!(read_classic_rows(&directory, 2, 8), [[0, 3, 0, 0]]);
    assert!(directory.read("out/rules.conf").contains("SIMULATED"));
}

#[test]
fn export_rejects_unknown_formats_and_versions() {
    let directory = create_table_directory(&build_table(&[]));
    for (format, expected_error) in [
        ("opnmpi-4.1", "did you mean `openmpi-4.1`"),
        ("openmpi-4.0", "not known"),
        ("mpich-5.1", "not known"),
        ("mpich-6", "not known"),
        ("openmpi", "needs a version"),
        (
            "mpich-4 --library-file table.json",
            "cannot read built-in rules from table.json",
        ),
    ] {
        (directory.colltune(&format!("export table.json --out out --format {format}")))
            .assert_failure_contains(&[expected_error]);
    }
    assert!(!directory.path().join("out").exists());
}

#[test]
fn env_sh_quotes_directory_name_and_detects_missing_file() {
    let directory = create_table_directory(&build_table(&[(
        "bcast",
        (8, 1),
        &[(0, &["openmpi/binomial"])],
    )]));
    let name = "it's $(a) `b`";
    directory
        .colltune("export table.json --format openmpi-5 --out")
        .arg(name)
        .assert_success();
    let mut shell = directory.command("sh");
    shell.env("COLLTUNE_FORCE_EXPORT", "1").args([
        "-c",
        r#". "./$0/env.sh" && cat "$OMPI_MCA_coll_tuned_dynamic_rules_filename""#,
        name,
    ]);
    assert!(shell.assert_success().stdout.contains("binomial"));
    std::fs::remove_file(directory.path().join(name).join("rules.conf")).unwrap();
    shell.assert_failure_contains(&["export the table again"]);
}
