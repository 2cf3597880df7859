//! Tests of `import`.

use colltune::collectives::table::Source;
use colltune::model::results::{self, Row};

use crate::support::{CommandAssert, TestDirectory};

const OSU: &str = "\
srun: job 7 has been allocated resources
2 nodes

# OSU MPI Allreduce Latency Test v7.5
# Datatype: MPI_INT.
# Size       Avg Latency(us)   Min Latency(us)   Max Latency(us)  Iterations          Validation
4                       2.50              2.00              3.00        1000                Pass
[n1:77] a warning in the middle of the table
8                       2.75              2.25              3.25        1000                Fail

# OSU MPI Non-blocking Allreduce Latency Test v7.5
# Size           Overall(us)       Compute(us)    Pure Comm.(us)        Overlap(%)
4                      10.00              5.00              5.00              0.00

# OSU MPI Barrier Latency Test v5.6.2
# Avg Latency(us)
             1.25
42

# OSU MPI Reduce_scatter_block Latency Test v7.5
# Size       Avg Latency(us)
4                       0.10
64                      7.00
128                     1";

const IMB: &str = "\
#    Intel(R) MPI Benchmarks 2021.11, MPI-1 part
# MPI_Datatype for reductions    :   MPI_FLOAT
# MPI_Op                         :   MPI_SUM
# Benchmarking PingPong
# #processes = 2
       #bytes #repetitions      t[usec]   Mbytes/sec
            8         1000         0.50        16.00
# Benchmarking Reduce_scatter
# #processes = 2
# ( 4 additional processes waiting in MPI_Barrier)
#----------------------------------------------------------------
       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
            0         1000         0.03         0.04         0.03
           16         1000         1.00         3.00         2.00
# Benchmarking Alltoall
# #processes = 6
       #bytes #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
           16         1000         4.00         6.00         5.00
      4194304 time-out.; Time limit (secs_per_sample * msg_sizes_list_len) is over
# Benchmarking Barrier
# #processes = 6
 #repetitions  t_min[usec]  t_max[usec]  t_avg[usec]
         1000         7.00         9.00         8.00
# All processes entering MPI_Finalize
12 34 56 78
";

const NCCL: &str = "\
# nThread 1 nGpus 1 minBytes 8 maxBytes 4096 step: 2(factor)
#  Rank  0 Group  0 Pid 10 on gpu-a device  0 [0x01] Card
#  Rank  1 Group  0 Pid 11 on gpu-a device  1 [0x02] Card
#  Rank  2 Group  0 Pid 12 on gpu-b device  0 [0x01] Card
#  Rank  3 Group  0 Pid 13 on gpu-b device  1 [0x02] Card
#       size  count   type  redop  root     time  algbw  busbw #wrong     time  algbw  busbw #wrong
#        (B)  (elements)                    (us) (GB/s) (GB/s)            (us) (GB/s) (GB/s)
           0      0  float   none    -1    10.00   0.00   0.00      0    10.00   0.00   0.00      0
        2048    128  float   none    -1gpu-a:10:10 [0] NCCL INFO Launch mode Parallel
gpu-b:12:12 [0] NCCL INFO Connected all rings
   1.2e+02   0.02   0.01      0    11.00   0.19   0.14      0
        4096    256  float   none    -1    30.00   0.14   0.10      3    31.00   0.13   0.10      0
# Out of bounds values : 3 FAILED
";

fn run_import(directory: &TestDirectory, arguments: &str) -> Vec<Row> {
    directory
        .colltune(&format!("import {arguments} --out results.csv"))
        .assert_success();
    let rows = results::read(&directory.path().join("results.csv")).unwrap();
    assert!(rows.iter().all(|row| row.source == Source::Imported));
    rows
}

fn summarize_rows(rows: &[Row]) -> Vec<String> {
    let summarize_row = |Row {
                             task,
                             status,
                             latency_us,
                             ..
                         }: &Row| {
        let (cell, latency) = (
            &task.cell,
            latency_us
                .map(|time| format!(" {time}"))
                .unwrap_or_default(),
        );
        format!(
            "{} {} {} {} {status}{latency}",
            cell.subject, task.algorithm, cell.layout, cell.bytes
        )
    };
    rows.iter().map(summarize_row).collect()
}

#[test]
fn import_parses_osu_with_unrelated_output_and_terminal_artifacts() {
    let labeled: String = OSU
        .split_inclusive('\n')
        .map(|line| format!(" 0: {line}"))
        .collect();
    let colored = OSU.replace('\n', "\x1b[0m\n\x1b[1;32m");
    let (crlf, nonbreaking_spaces) = (OSU.replace('\n', "\r\n"), OSU.replace(' ', "\u{a0}"));
    for text in [OSU.to_owned(), crlf, labeled, colored, nonbreaking_spaces] {
        let directory = TestDirectory::default();
        directory.write("osu.out", [b"\xff noise\n", text.as_bytes()].concat());
        let rows = run_import(
            &directory,
            "osu.out --algorithm default --nodes 2 --ranks-per-node 4",
        );
        let expected = [
            "allreduce default 2x4 4 ok 3",
            "allreduce default 2x4 8 wrong",
            "barrier default 2x4 0 ok 1.25",
            "reduce_scatter_block default 2x4 8 ok 7",
        ];
        assert_eq!(summarize_rows(&rows), expected);
        assert_eq!(
            (rows[0].elapsed_us, rows[0].task.cell.datatype.as_str()),
            (Some(2.5), "int32")
        );
    }
}

#[test]
fn import_reads_imb_rank_counts_and_failures() {
    let directory = TestDirectory::default();
    directory.write("imb.out", IMB);
    let expected = [
        "reduce_scatter intelmpi/2 1x2 32 ok 3",
        "alltoall intelmpi/2 2x3 16 ok 6",
        "alltoall intelmpi/2 2x3 4194304 timeout",
        "barrier intelmpi/2 2x3 0 ok 9",
    ];
    for flag in ["--nodes 2", "--ranks-per-node 3"] {
        assert_eq!(
            summarize_rows(&run_import(
                &directory,
                &format!("imb.out --algorithm intelmpi/2 {flag}")
            )),
            expected
        );
    }
    (directory
        .colltune("import imb.out --algorithm a --nodes 2 --ranks-per-node 2 --out results.csv"))
    .assert_failure_contains(&["imb.out", "6 ranks"]);
}

#[test]
fn import_infers_nccl_layout_and_collective() {
    let directory = TestDirectory::default();
    directory.write("run.log", NCCL);
    (directory.colltune("import run.log --algorithm default --out results.csv"))
        .assert_failure_contains(&["--collective allgather or alltoall"]);
    let expected = [
        "alltoall default 2x2 512 ok 120",
        "alltoall default 2x2 1024 wrong",
    ];
    assert_eq!(
        summarize_rows(&run_import(
            &directory,
            "run.log --algorithm default --collective alltoall"
        )),
        expected
    );

    let with_sum_op = NCCL.replace("none", " sum");
    directory.write(
        "run.log",
        format!("# Collective test starting: all_gather_perf\n{NCCL}{with_sum_op}"),
    );
    let rows = summarize_rows(&run_import(&directory, "run.log --algorithm default"));
    assert_eq!(
        [&rows[0], &rows[2]],
        [
            "allgather default 2x2 512 ok 120",
            "reduce_scatter default 2x2 2048 ok 120"
        ]
    );
}

#[test]
fn import_reads_ompi_tuning_directory_and_marks_fallbacks() {
    let directory = TestDirectory::default();
    let run = "# OSU MPI Allreduce Latency Test v5.6.2\n# Size Avg Latency(us)\n16 1.00\n32 2.00\n";
    directory.write(
        "tuning/config",
        "number_of_cores_per_node : 4\nmpirun_options :\n",
    );
    directory.write("tuning/output/allreduce/0_2ranks_run0.out", run);
    directory.write("tuning/output/allreduce/4_8ranks_run0.out", run);
    directory.write(
        "tuning/output/allreduce/4_8ranks_run1.out",
        "mpirun noticed that a rank died\n",
    );
    directory.write(
        "tuning/output/allreduce/allreduce_coltune.sh",
        "#!/bin/sh\n",
    );
    let expected = [
        "allreduce default 1x2 16 ok 1",
        "allreduce default 1x2 32 ok 2",
        "allreduce openmpi/ring 2x4 16 unsupported 1",
        "allreduce openmpi/ring 2x4 32 ok 2",
    ];
    assert_eq!(
        summarize_rows(&run_import(
            &directory,
            "tuning/output tuning/output/allreduce"
        )),
        expected
    );
}

#[test]
fn import_names_missing_flags_and_does_not_overwrite_input() {
    let directory = TestDirectory::default();
    directory.write("osu.out", OSU);
    directory.write("notes.txt", "1 2\n");
    let flags = "--algorithm default --nodes 2 --ranks-per-node 4";
    (directory.colltune("import osu.out --out r.csv")).assert_failure_contains(&[
        "osu.out",
        "--nodes and --ranks-per-node",
        "--algorithm",
    ]);
    (directory.colltune(&format!("import notes.txt {flags} --out r.csv")))
        .assert_failure_contains(&["notes.txt contains no importable timings"]);
    (directory.colltune(&format!("import osu.out {flags} --out osu.out")))
        .assert_failure_contains(&["osu.out is an input"]);
    assert_eq!(directory.read("osu.out"), OSU);
    assert!(!directory.path().join("r.csv").exists());
}

const LAYOUT_FLAGS: &str = "--nodes 2 --ranks-per-node 2";

fn read_fixture(name: &str) -> String {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/inputs/import");
    std::fs::read_to_string(format!("{directory}/{name}")).unwrap()
}

fn import_text(text: &str, flags: &str) -> Vec<Row> {
    let directory = TestDirectory::default();
    directory.write("run.log", text);
    run_import(&directory, &format!("run.log --algorithm default {flags}"))
}

/// Each row's layout, bytes, status and latency.
fn summarize_import(text: &str, flags: &str) -> String {
    let rows = summarize_rows(&import_text(text, flags));
    let summaries = rows
        .iter()
        .map(|row| row.split_once(" default ").unwrap().1);
    summaries.collect::<Vec<_>>().join(", ")
}

fn assert_rejected(text: &str, flags: &str, expected: &str) {
    let directory = TestDirectory::default();
    directory.write("run.log", text);
    (directory.colltune(&format!(
        "import run.log --algorithm default {flags} --out r.csv"
    )))
    .assert_failure_contains(&["run.log", expected]);
    assert!(!directory.path().join("r.csv").exists());
}

#[test]
fn import_strips_launcher_labels_at_any_position() {
    let expected = "2x2 4 ok 3.1, 2x2 8 ok 3.2";
    for name in [
        "osu-label-in-row.txt",
        "osu-timestamp-label.txt",
        "osu-detailed-label.txt",
    ] {
        assert_eq!(
            summarize_import(&read_fixture(name), LAYOUT_FLAGS),
            expected
        );
    }
    let labeled = read_fixture("osu-label-in-row.txt");
    for label in [
        "[1,0]<stdout>:",
        "[Tue Mar  4 05:06:07 2031][prterun-n1-7@1,0]<stdout>: ",
    ] {
        assert_eq!(
            summarize_import(&labeled.replace("[0] ", label), LAYOUT_FLAGS),
            expected
        );
    }
    for label in [
        "x1000c0s0b0n0.site 0: ",
        "P0  0: ",
        "2031-03-04T05:06:07.123Z ",
    ] {
        let text = labeled.replace("  [0] ", "").replace("[0] ", label);
        assert_eq!(summarize_import(&text, LAYOUT_FLAGS), expected);
    }
    assert_eq!(
        summarize_import(&read_fixture("imb-label-in-header.txt"), LAYOUT_FLAGS),
        "1x2 8 ok 0.61, 1x2 16 ok 0.64"
    );
    let nccl: String = NCCL.lines().map(|line| format!("[0] {line}\n")).collect();
    assert_eq!(
        summarize_import(&nccl, "--collective alltoall"),
        "2x2 512 ok 120, 2x2 1024 wrong"
    );
}

#[test]
fn import_derives_layout_from_imb_rank_lists() {
    let mapped = read_fixture("imb-rank-order.txt");
    let expected = "2x1 8 ok 2.1, 2x1 16 ok 2.2, 2x2 8 ok 4.3, 2x2 16 ok 4.4";
    for flags in [LAYOUT_FLAGS, "--nodes 2", "--ranks-per-node 2"] {
        assert_eq!(summarize_import(&mapped, flags), expected);
    }
    let groups = "# Benchmarking Multi-Bcast\n# ( 2 groups of 2 processes each running simultaneous )\n\
                  # Group 0:  0  1\n#\n# Group 1:  2  3\n\
                  #bytes #repetitions t_min[usec] t_max[usec] t_avg[usec]\n8 10 1.00 3.00 2.00\n";
    assert_eq!(summarize_import(groups, "--nodes 2"), "1x2 8 ok 3");
    assert_rejected(&groups.replace("0  1", "0 ..."), "--nodes 2", "incomplete");
    assert_rejected(
        &groups.replace("Bcast", "Bcast_persist_pure"),
        "--nodes 2",
        "does not measure a blocking",
    );
    assert_rejected(
        &groups.replace("#bytes", "#byt"),
        "--nodes 2",
        "line 1: the bcast table",
    );
}

#[test]
fn import_converts_imb_reduce_scatter_sizes_by_version() {
    for (version, expected_bytes) in [
        ("4.1 Update 1", 16),
        ("2018", 16),
        ("2019", 16),
        ("2019 Update 1", 32),
    ] {
        let rows = import_text(&IMB.replace("2021.11", version), "--nodes 2");
        assert_eq!(rows[0].task.cell.bytes, expected_bytes, "{version}");
    }
    let rows = import_text(IMB.split_once('\n').unwrap().1, "--nodes 2");
    assert_eq!(rows[0].task.cell.subject.name(), "alltoall");
}

#[test]
fn import_records_memory_type_and_gpu_library() {
    let osu = read_fixture("osu-host-and-cuda.txt");
    let imb_gpu = IMB.replace("MPI-1 part", "MPI-1 part (GPU)\n# IMB-MPI1-GPU ARGUMENTS");
    for (text, expected) in [
        (osu.clone(), ["device", ""]),
        (osu.replace("MPI-CUDA", "MPI-ROCM"), ["device", ""]),
        (osu.replace("MPI-CUDA", "MPI-MANAGED"), ["managed", ""]),
        (osu.replace("MPI-CUDA", "NCCL-CUDA"), ["device", "NCCL"]),
        (read_fixture("nccl-in-place-wrong.txt"), ["device", "NCCL"]),
        (
            imb_gpu.replace("ARGUMENTS", "-mem_alloc_type shared"),
            ["managed", ""],
        ),
        (
            imb_gpu.replace("ARGUMENTS", "-mem_alloc_type cpu"),
            ["", ""],
        ),
        (imb_gpu, ["device", ""]),
    ] {
        let row = import_text(&text, "--nodes 2 --ranks-per-node 3")
            .pop()
            .unwrap();
        assert_eq!([row.task.cell.memory, row.library], expected, "{text}");
    }
    assert_eq!(import_text(&osu, LAYOUT_FLAGS)[0].task.cell.memory, "");
    let flags = format!("{LAYOUT_FLAGS} --memory managed");
    assert_eq!(import_text(&osu, &flags)[0].task.cell.memory, "managed");
}

#[test]
fn import_accepts_only_blocking_osu_collectives_and_uses_payload_size() {
    let text = read_fixture("osu-transmit-size.txt");
    assert_eq!(
        summarize_import(&text, LAYOUT_FLAGS),
        "2x2 512 ok 2.4, 2x2 1024 ok 2.9"
    );
    assert!(
        import_text(&text, LAYOUT_FLAGS)[0]
            .note
            .contains("derived datatype")
    );
    for title in [
        "OpenSHMEM Broadcast",
        "UPC Broadcast",
        "UPC++ Broadcast",
        "MPI Broadcast Persistent",
        "MPI All-to-All Personalized Exchange Persistent",
        "MPI Neighborhood Allgather",
    ] {
        assert_rejected(&text.replace("MPI Broadcast", title), LAYOUT_FLAGS, title);
    }
}

#[test]
fn import_requires_layout_flags_for_unreliable_nccl_device_list() {
    let partial = read_fixture("nccl-partial-device-list.txt");
    let without_last = partial.replace("#  Rank  7", "#").replace("# ...", "#");
    for text in [&partial, &without_last] {
        assert_eq!(
            summarize_import(text, "--nodes 2 --ranks-per-node 4"),
            "2x4 128 ok 21.5, 2x4 256 ok 23.25"
        );
        assert_rejected(text, "", "lacks ranks 2");
        assert_rejected(text, LAYOUT_FLAGS, "8 ranks");
    }
    let shared_name = read_fixture("nccl-same-hostname.txt");
    assert_eq!(
        summarize_import(&shared_name, LAYOUT_FLAGS),
        "2x2 1024 ok 21.5, 2x2 2048 ok 23.25"
    );
    assert_rejected(&shared_name, "", "`container` twice");
    assert_rejected(
        &read_fixture("nccl-in-place-wrong.txt"),
        "--nodes 4 --ranks-per-node 1",
        "contradict",
    );
}

#[test]
fn import_marks_nccl_failures_and_rejects_other_measurements() {
    let text = read_fixture("nccl-in-place-wrong.txt");
    assert_eq!(
        summarize_import(&text, ""),
        "2x2 1024 ok 21.5, 2x2 2048 wrong"
    );
    assert_eq!(
        summarize_import(&text.replace(" 96\n", " 0\n"), ""),
        "2x2 1024 wrong, 2x2 2048 wrong"
    );
    assert_rejected(&text.replace("all_reduce", "alltoallv"), "", "alltoallv");
    assert_rejected(
        &text.replace("all_reduce", "all_gatherv"),
        "",
        "no known collective",
    );
    assert_rejected(&read_fixture("nccl-cputime.txt"), "", "`cputime`");
    assert_rejected(&read_fixture("nccl-results.json"), "", "JSON format");
}
