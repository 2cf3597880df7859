//! Tests `export_and_validate` with mock timings.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use colltune::collectives::collective::Collective;
use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::{Rule, Source, Table};
use colltune::harness::backend::{self, StackProfile};
use colltune::harness::launch::RankLauncher;
use colltune::model::results::{Cell, Row, Status, Task};
use colltune::runtime::library::{Library, TuningEnvironment};
use colltune::tuning::export::{ExportReport, export_and_validate};

use super::add_layout_rules;
use crate::support::{COLLTUNE, CommandAssert, TestDirectory};

/// Runs probes on real ranks, but returns mock timings: under the export, the latency is multiplied
/// by `slowdown(collective, launch_count)`.
struct MockLauncher<'a, F> {
    directory: &'a TestDirectory,
    slowdown: F,
    launch_count: usize,
    /// The number of initial probe launches under the export whose traces are truncated before the
    /// algorithm's frame.
    truncated_probe_count: usize,
}

impl<F: Fn(&str, usize) -> f64> RankLauncher for MockLauncher<'_, F> {
    fn run(
        &mut self,
        layout: LayoutSize,
        environment: &TuningEnvironment,
        arguments: &[&OsStr],
    ) -> Result<()> {
        let mut mpirun: Command = self.directory.mpirun(layout.rank_count as usize);
        environment.apply(&mut mpirun);
        ensure!(
            mpirun
                .arg(COLLTUNE)
                .args(arguments)
                .output()?
                .status
                .success()
        );
        let export_path = self.directory.path().join("export");
        let is_exported =
            (environment.0.values()).any(|value| Path::new(value).starts_with(&export_path));
        if is_exported && self.truncated_probe_count > 0 {
            self.truncated_probe_count -= 1;
            let response_path = Path::new(arguments[1]).with_file_name("answer.json");
            let mut traces: Vec<StackProfile> = serde_json::from_slice(&fs::read(&response_path)?)?;
            for trace in &mut traces {
                trace.common_frames.truncate(1);
            }
            fs::write(response_path, serde_json::to_vec(&traces)?)?;
        }
        Ok(())
    }

    fn measure(&mut self, tasks: &[Task], environment: &TuningEnvironment) -> Result<Vec<Row>> {
        let is_exported = environment.0.keys().any(|name| !name.starts_with("MALLOC"));
        self.launch_count += usize::from(is_exported);
        let plan = self.directory.read("export/export.json");
        let build_row = |task: &Task| {
            let collective = task.cell.subject.name();
            // A tuned collective is unaffected once its rules are removed. An untuned one is always
            // affected, which models a side effect.
            let is_removed = TUNED_COLLECTIVES
                .iter()
                .any(|tuned| tuned.name() == collective)
                && !plan.contains(collective);
            let factor = if is_exported && !is_removed {
                (self.slowdown)(collective, self.launch_count)
            } else {
                1.0
            };
            Row {
                latency_us: Some(100.0 * factor),
                ..Row::new(task.clone(), Status::Ok, Source::Measured)
            }
        };
        Ok(tasks.iter().map(build_row).collect())
    }
}

const TUNED_COLLECTIVES: [Collective; 2] = [Collective::Bcast, Collective::Alltoall];

fn run_validation(
    directory: &TestDirectory,
    slowdown: impl Fn(&str, usize) -> f64,
) -> ExportReport {
    run_validation_with_truncated_probes(directory, slowdown, 0)
}

fn run_validation_with_truncated_probes(
    directory: &TestDirectory,
    slowdown: impl Fn(&str, usize) -> f64,
    truncated_probe_count: usize,
) -> ExportReport {
    let mut table = Table::new(Library::get_linked().unwrap().to_string(), Source::Measured);
    let cells =
        TUNED_COLLECTIVES.map(|collective| Cell::new(collective, LayoutSize::uniform(1, 2), 1024));
    for cell in &cells {
        let names = backend::list_algorithm_variants(cell).unwrap();
        add_layout_rules(
            &mut table,
            cell.subject.name(),
            cell.layout,
            vec![Rule::new(0, &[&names[1]])],
        );
    }
    let mut launcher = MockLauncher {
        directory,
        slowdown,
        launch_count: 0,
        truncated_probe_count,
    };
    export_and_validate(
        &table,
        &directory.path().join("export"),
        &cells,
        &mut launcher,
    )
    .unwrap()
}

#[test]
fn validation_removes_regressing_rule_and_tolerates_noisy_launches() {
    let directory = TestDirectory::default();
    let report = run_validation(&directory, |collective, launch| {
        match (collective, launch) {
            ("alltoall", _) | ("bcast", 1 | 2) => 1.2,
            _ => 0.5,
        }
    });
    let summary = report.to_string();
    assert!(
        summary.contains("it tunes bcast.") && summary.contains("for alltoall"),
        "{summary}"
    );
    assert!(summary.contains("To use it"), "{summary}");
    assert!(directory.read("export/env.sh").contains("rejection=''\n"));
}

#[test]
fn validation_rejects_export_that_slows_untuned_collective() {
    let directory = TestDirectory::default();
    let report = run_validation(
        &directory,
        |collective, _| if collective == "scatter" { 1.2 } else { 0.5 },
    );
    let summary = report.to_string();
    assert!(
        summary.contains("REGRESSION: scatter") && !summary.contains("To use it"),
        "{summary}"
    );
    let script = r#"set -eu; before=$(env); . export/env.sh; [ "$(env)" = "$before" ]"#;
    let stderr = directory
        .command("sh")
        .args(["-c", script])
        .assert_success()
        .stderr;
    assert!(stderr.contains("not recommended: it regresses"), "{stderr}");
}

#[test]
fn validation_recommends_only_significant_speedup() {
    let cases: [(&[f64], bool); 3] = [
        (&[1.0], false),
        // The mean is over 1.05x, but launches differ by more.
        (&[0.7, 1.04], false),
        (&[0.9, 0.91], true),
    ];
    for (slowdowns, is_recommended) in cases {
        let directory = TestDirectory::default();
        let report = run_validation(&directory, |_, launch| slowdowns[launch % slowdowns.len()]);
        let summary = report.to_string();
        assert_eq!(summary.contains("To use it"), is_recommended, "{summary}");
        let script = directory.read("export/env.sh");
        assert_eq!(
            script.contains("no statistically significant"),
            !is_recommended
        );
    }
}

#[test]
fn validation_retries_inconclusive_samples_without_reporting_mismatch() {
    let summary =
        run_validation_with_truncated_probes(&TestDirectory::default(), |_, _| 0.5, 4).to_string();
    assert!(summary.contains("To use it"), "{summary}");

    let report =
        run_validation_with_truncated_probes(&TestDirectory::default(), |_, _| 0.5, usize::MAX);
    let summary = report.to_string();
    assert!(
        summary.contains("inconclusive")
            && !summary.contains("obey")
            && !summary.contains("NOT apply"),
        "{summary}"
    );
}
