//! Checks that each stored type reads every key of its format 1 fixture, and writes it back under
//! the same name. A Rust field that is renamed without `#[serde(rename)]` fails here.

use std::fs;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::collectives::{arrivals, synthesis, table};
use crate::harness::{campaign, measure, site};
use crate::model::results;
use crate::tuning::{export, validation};

fn get_fixture_path(name: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    root.join("tests/fixtures/format-1").join(name)
}

fn read_fixture(name: &str) -> String {
    fs::read_to_string(get_fixture_path(name)).unwrap()
}

/// `actual` may have keys that later releases added.
fn assert_contains(actual: &Value, expected: &Value, json_path: &str) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            for (key, value) in fields {
                assert_contains(&actual[key], value, &format!("{json_path}.{key}"));
            }
        }
        (Value::Array(actual), Value::Array(expected)) => {
            for (actual, expected) in actual.iter().zip_eq(expected) {
                assert_contains(actual, expected, &format!("{json_path}[]"));
            }
        }
        _ if expected.is_number() => assert_eq!(actual.as_f64(), expected.as_f64(), "{json_path}"),
        _ => assert_eq!(actual, expected, "{json_path}"),
    }
}

fn assert_json_round_trip<T: Serialize + DeserializeOwned>(json: &str, name: &str) {
    let parsed: T = serde_json::from_str(json).unwrap_or_else(|error| panic!("{name}: {error}"));
    let expected = serde_json::from_str(json).unwrap();
    assert_contains(&serde_json::to_value(parsed).unwrap(), &expected, name);
}

fn assert_round_trip<T: Serialize + DeserializeOwned>(name: &str) {
    assert_json_round_trip::<T>(&read_fixture(name), name);
}

#[test]
fn json_files_keep_every_key() {
    assert_round_trip::<campaign::CampaignManifest>("optional-keys/campaign.json");
    assert_round_trip::<validation::TuningOutcome>("tuned/outcome.json");
    assert_round_trip::<site::JobSpec>("optional-keys/job.json");
    assert_round_trip::<site::JobUsage>("optional-keys/usage.json");
    assert_round_trip::<site::LatencyBounds>("tuned/jobs/ct001-b2f40d1c/001.bounds.json");
    assert_round_trip::<measure::Launch>("optional-keys/launch.json");
    assert_round_trip::<measure::Provenance>("optional-keys/provenance.json");
    assert_round_trip::<export::ExportManifest>("optional-keys/export.json");
    assert_round_trip::<Result<export::ExportReport, String>>("optional-keys/delivery.json");
    assert_round_trip::<Result<export::ExportReport, String>>("optional-keys/delivery-error.json");
    assert_round_trip::<synthesis::Forest>("tuned/forests/3-hosts-5c0628d3f941e8cf.json");
}

/// A campaign identifies a table's validation by the hash of this text.
#[test]
fn table_is_written_back_unchanged() {
    let table = table::Table::read(&get_fixture_path("tuned/table.json")).unwrap();
    assert_eq!(table.to_json().unwrap(), read_fixture("tuned/table.json"));
}

#[test]
fn submission_record_migrates_its_final_state() {
    let record: site::SubmissionRecord =
        serde_json::from_str(&read_fixture("optional-keys/ticket.json")).unwrap();
    let expected = serde_json::json!({"id": "41", "closed": "out_of_time", "energy_j": 1250.5});
    assert_contains(&serde_json::to_value(record).unwrap(), &expected, "ticket");
}

#[test]
fn trace_keeps_every_key() {
    let trace = arrivals::ArrivalTrace::read(&get_fixture_path("trace.json")).unwrap();
    let expected: Value = serde_json::from_str(&read_fixture("trace.json")).unwrap();
    let actual = serde_json::to_value(trace.calls()).unwrap();
    assert_contains(&actual, &expected["calls"], "calls");
}

#[test]
fn results_keep_every_column() {
    let parse_records = |csv_text: &[u8]| -> Value {
        let mut reader = csv::Reader::from_reader(csv_text);
        let header = reader.headers().unwrap().clone();
        let to_object = |record: csv::StringRecord| Value::from_iter(header.iter().zip(&record));
        reader.records().flatten().map(to_object).collect()
    };
    let name = "optional-keys/results.csv";
    let rows = results::read(&get_fixture_path(name)).unwrap();
    let output_file = tempfile::NamedTempFile::new().unwrap();
    results::write(output_file.path(), &rows).unwrap();
    let actual = parse_records(&fs::read(&output_file).unwrap());
    assert_contains(&actual, &parse_records(read_fixture(name).as_bytes()), name);
    assert!(rows[1].workload_metrics.is_some());
}
