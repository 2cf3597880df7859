//! Tests of reading and writing results, queries and tables.

use std::fs;

use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::Source;
use colltune::model::results::{self, Cell, ResultsWriter, Row, Status, Task};

use super::{RESULTS_HEADER, fit_results};
use crate::support::{CommandAssert, TestDirectory};

const ROWS: &str = "allreduce,default,8,1,4096,19.305\nallreduce,ring,8,1,4096,7.5\n";

fn make_row(algorithm: &str) -> Row {
    let cell = Cell::new(
        "bcast",
        LayoutSize {
            node_count: 2,
            ranks_per_node: 3,
            rank_count: 5,
        },
        64,
    );
    Row {
        latency_us: Some(1.25),
        energy_j: Some(3e-9),
        repetition_count: Some(7),
        note: "=cmd, \"quoted\"".to_owned(),
        ..Row::new(
            Task {
                cell,
                algorithm: algorithm.into(),
            },
            Status::Ok,
            Source::Imported,
        )
    }
}

#[test]
fn results_round_trip_with_escaped_formulas() {
    let directory = TestDirectory::default();
    let (path, rows) = (
        directory.path().join("results.csv"),
        [make_row("ring"), make_row("@sum")],
    );
    results::write(&path, &rows).unwrap();
    assert_eq!(results::read(&path).unwrap(), rows);
    let text = directory.read("results.csv");
    assert!(
        text.contains(",'@sum,") && text.contains("\"'=cmd"),
        "{text}"
    );
}

#[test]
fn results_truncated_at_any_offset_can_be_read_and_appended() {
    let directory = TestDirectory::default();
    let (path, rows) = (
        directory.path().join("job.csv"),
        [make_row("a"), make_row("b")],
    );
    results::write(&path, &rows).unwrap();
    let text = directory.read("job.csv");
    for length in 0..=text.len() {
        fs::write(&path, &text[..length]).unwrap();
        let complete_rows = &rows[..text[..length].matches('\n').count().saturating_sub(1)];
        assert_eq!(results::read_complete_rows(&path).unwrap(), complete_rows);
        ResultsWriter::append(&path)
            .unwrap()
            .write(&make_row("c"))
            .unwrap();
        assert_eq!(
            results::read(&path).unwrap(),
            [complete_rows, &[make_row("c")]].concat()
        );
    }
}

#[test]
fn results_reader_accepts_spreadsheet_dialects() {
    let directory = TestDirectory::default();
    let read = |text: &[u8]| results::read(&directory.write("results.csv", text)).unwrap();
    let clean = read(format!("{RESULTS_HEADER}\n{ROWS}").as_bytes());
    let spreadsheet = "\u{feff}Sweep of March;;\r\n\r\nLatency (µs);Bytes;Collective;Algorithm;Nodes;Ranks per node;\r\n\
                 19,305;4.096;MPI_Allreduce;Default;8;1;\r\n;;;;;;\r\n\"7,5\";4 KiB; ALLREDUCE ;ring;8,0;1;";
    assert_eq!(read(spreadsheet.as_bytes()), clean);
    assert_eq!(read(spreadsheet.replace("\r\n", "\r").as_bytes()), clean);
    assert_eq!(
        read(
            &spreadsheet
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect::<Vec<_>>()
        ),
        clean
    );
    assert_eq!(
        read(
            format!("{RESULTS_HEADER}\n{ROWS}{RESULTS_HEADER}\n")
                .replace(',', "\t")
                .as_bytes()
        ),
        clean
    );
}

#[test]
fn fit_reports_location_of_invalid_results_and_preserves_table() {
    let directory = fit_results(&format!("{RESULTS_HEADER}\n{ROWS}"));
    let table = directory.read("table.json");
    let append_row = |row: &str| format!("{RESULTS_HEADER}\n{ROWS}\n{row}\n").replace('\n', "\r\n");
    for (text, expected_fragments) in [
        (
            append_row("allreduce,ring,8,1,8,fast"),
            &["line 5", "`latency_us`", "`fast`"][..],
        ),
        (
            append_row("allreduce,ring,8,1,8,-1"),
            &["line 5", "negative"],
        ),
        (append_row("allreduce,ring,0,1,8,1"), &["line 5", "`nodes`"]),
        (
            append_row("allreduce,,8,1,8,1"),
            &["line 5", "`algorithm`", "empty"],
        ),
        (
            append_row("allreduce,ring,8,1,8,1,5"),
            &["line 5", "7 fields"],
        ),
        (
            format!("{RESULTS_HEADER},ranks\nbcast,ring,2,2,8,1,5\n"),
            &["line 2", "do not fit"],
        ),
        (
            format!("{RESULTS_HEADER},status\nbcast,ring,2,2,8,1,rong\n"),
            &["did you mean `wrong`"],
        ),
        (
            format!("{RESULTS_HEADER},format_version\nbcast,ring,2,2,8,1,2\n"),
            &["newer colltune"],
        ),
        (
            RESULTS_HEADER.replace("latency_us", "latency"),
            &["no column `latency_us`"],
        ),
        (
            format!("{RESULTS_HEADER},note\nbcast,a,2,2,8,1,\"so\n{ROWS}"),
            &["line 2", "never closed"],
        ),
        (RESULTS_HEADER.to_owned(), &["no results"]),
        (String::new(), &["no header"]),
    ] {
        directory.write("bad.csv", text);
        directory
            .colltune("fit bad.csv --out table.json")
            .assert_failure_contains(&[expected_fragments, &["bad.csv"]].concat());
    }
    directory
        .colltune("fit results.csv --out ./results.csv")
        .assert_failure_contains(&["overwritten"]);
    assert_eq!(directory.read("table.json"), table);
}

#[test]
fn select_appends_algorithm_column_to_queries() {
    let directory = fit_results(&format!("{RESULTS_HEADER}\n{ROWS}"));
    let header = "id,collective,nodes,ranks_per_node,bytes";
    directory.write(
        "queries.csv",
        format!("{header}\n=1,Allreduce,8,1,4k\n2,scan,8,1,8\n"),
    );
    let select = |options| directory.colltune(&format!("select table.json {options}"));
    assert_eq!(
        select("--queries queries.csv").assert_success().stdout,
        format!("{header},algorithm\n'=1,Allreduce,8,1,4k,ring\n2,scan,8,1,8,default\n")
    );
    let explained = select("--queries queries.csv --explain")
        .assert_success()
        .stdout;
    assert!(
        explained.contains("ring (2.57x)") && explained.contains("no rules for `scan`"),
        "{explained}"
    );

    directory.write(
        "queries.csv",
        format!("{header}\n1,bcast,8,1,8\n2,bcast,8,1,big\n"),
    );
    assert_eq!(
        select("--queries queries.csv")
            .assert_failure_contains(&["line 3", "`bytes`"])
            .stdout,
        ""
    );
    select("--collective bcast --nodes 2").assert_failure_contains(&["--bytes"]);
    select("--collective bcast --bytes 8").assert_failure_contains(&["--nodes"]);
    select("").assert_failure_contains(&["--queries"]);
}

#[test]
fn select_rejects_invalid_table() {
    let directory = fit_results(&format!("{RESULTS_HEADER}\n{ROWS}"));
    let table = directory.read("table.json");
    for (text, cause) in [
        (
            table.replace("\"version\": 1", "\"version\": 7"),
            "version 7",
        ),
        (
            table.replace(",\"default\"]", "]"),
            "must end with `default`",
        ),
        (
            table.replace("\"from_bytes\":0", "\"from_bytes\":9"),
            "must start from 0",
        ),
        (table.replace("\"ranks\":8", "\"ranks\":80"), "do not fit"),
        (
            table.replace(
                "\"nodes\":16,\"ranks_per_node\":2",
                "\"nodes\":0,\"ranks_per_node\":2",
            ),
            "`reach`",
        ),
        (
            table.replace(
                "\"collectives\": {",
                "\"collectives\": {\"MPI_Allreduce\": [],",
            ),
            "twice",
        ),
        (table.replace("\"rules\"", "\"rulez\""), "rulez"),
        (table[..table.len() / 2].to_owned(), "line"),
    ] {
        directory.write("table.json", text);
        let mut select = directory.colltune("select table.json --collective barrier --nodes 2");
        select.assert_failure_contains(&["table.json", cause]);
    }
}

#[test]
fn results_reader_distinguishes_missing_value_from_comment() {
    let directory = TestDirectory::default();
    let text =
        format!("energy_j,{RESULTS_HEADER}\n#N/A,bcast,kept,2,1,8,1\n#2,bcast,dropped,2,1,8,1\n");
    let rows = results::read(&directory.write("results.csv", text)).unwrap();
    assert!(matches!(&rows[..], [row] if row.task.algorithm == "kept"));
}

#[test]
fn results_reader_ignores_case_of_algorithm_names() {
    let directory = TestDirectory::default();
    let rows = ["Ring", "ring", "DEFAULT", "RING"].map(|name| format!("bcast,{name},2,1,8,1\n"));
    let path = directory.write(
        "results.csv",
        format!("{RESULTS_HEADER}\n{}", rows.concat()),
    );
    let rows = colltune::model::results::read(&path).unwrap();
    let names: Vec<_> = rows.iter().map(|row| &row.task.algorithm).collect();
    assert_eq!(names, ["Ring", "Ring", "default", "Ring"]);
}
