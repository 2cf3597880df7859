//! Tests that the linked MPI library applies exported rules.

use std::ffi::OsStr;

use colltune::collectives::collective::Collective;
use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::{Rule, Source, Table};
use colltune::harness::backend;
use colltune::model::results::Cell;
use colltune::runtime::library::{AUTO, Library, LibraryFamily};
use itertools::Itertools;

use super::{add_layout_rules, create_table_directory};
use crate::support::{CommandAssert, TestDirectory};

fn get_library() -> &'static Library {
    Library::get_linked().unwrap()
}

fn create_export(table: &Table, flags: &str) -> TestDirectory {
    let directory = create_table_directory(table);
    let format = colltune::tuning::export::ExportFormat::Mpi(get_library().clone());
    (directory.colltune(&format!(
        "export table.json --format {format} --out out {flags}"
    )))
    .assert_success();
    directory
}

/// Lists each library algorithm that can run on `layout`, with its last parameter combination.
/// Intel MPI needs a launch per preset, so only three are listed.
fn list_algorithms(collective: Collective, layout: LayoutSize) -> Vec<String> {
    let variants =
        backend::list_algorithm_variants(&Cell::new(collective, layout, 64 << 10)).unwrap();
    let names = variants
        .into_iter()
        .rev()
        .filter(|name| !name.ends_with(AUTO) && !name.contains("/osu_"));
    names
        .unique_by(|name| name.split(':').next().map(str::to_owned))
        .sorted()
        .take(if get_library().family == LibraryFamily::IntelMpi {
            3
        } else {
            usize::MAX
        })
        .collect()
}

/// Builds a table that assigns each algorithm its own size range, rotated differently for each
/// layout.
fn build_table_of_all_algorithms(layouts: &[LayoutSize]) -> Table {
    let mut table = Table::new(get_library().to_string(), Source::Measured);
    for (&collective, (rotation, &layout)) in Collective::ALL
        .iter()
        .cartesian_product(layouts.iter().enumerate())
    {
        let mut names = list_algorithms(collective, layout);
        // Intel MPI's thresholds are the same for all layouts.
        let is_shared = get_library().family == LibraryFamily::IntelMpi;
        let rotation = if is_shared { 0 } else { rotation % names.len() };
        names.rotate_left(rotation);
        let rules = match collective {
            Collective::Gather | Collective::Scatter | Collective::Barrier => {
                vec![Rule::new(0, &[&names[0]])]
            }
            _ => {
                let tuned = names
                    .iter()
                    .zip(0..)
                    .map(|(name, step)| Rule::new(40_000 + 1000 * step, &[name]));
                [Rule::new(0, &[])].into_iter().chain(tuned).collect()
            }
        };
        add_layout_rules(&mut table, collective.name(), layout, rules);
    }
    table
}

#[test]
fn verify_accepts_every_algorithm_on_both_sides_of_its_thresholds() {
    let table =
        build_table_of_all_algorithms(&[LayoutSize::uniform(1, 2), LayoutSize::uniform(1, 3)]);
    let directory = create_export(
        &table,
        "--assume-commutative --assume-same-datatypes --assume-not-in-place",
    );
    let stdout = directory
        .colltune("verify --export out")
        .assert_success()
        .stdout;
    assert!(stdout.contains("loaded and applied"), "{stdout}");
    for collective in Collective::ALL {
        assert!(stdout.contains(&format!(" {collective}: ")), "{stdout}");
    }
}

#[test]
fn verify_checks_multi_node_rules_on_one_machine() {
    let mut table =
        build_table_of_all_algorithms(&[LayoutSize::uniform(2, 1), LayoutSize::uniform(2, 2)]);
    table.collectives.retain(|name, _| name == "allgather");
    let stdout = create_export(&table, "--assume-not-in-place")
        .colltune("verify --export out")
        .assert_success()
        .stdout;
    assert!(stdout.contains("loaded and applied"), "{stdout}");
}

#[test]
fn verify_detects_off_by_one_threshold_and_unloaded_file() {
    let mut table = build_table_of_all_algorithms(&[LayoutSize::uniform(1, 2)]);
    table.collectives.retain(|name, _| name == "bcast");
    let directory = create_export(&table, "--assume-same-datatypes");
    let file = match get_library().family {
        LibraryFamily::OpenMpi => "out/rules.conf",
        LibraryFamily::IntelMpi => "out/env.sh",
        _ => "out/selection.json",
    };
    let (text, script) = (directory.read(file), directory.read("out/env.sh"));
    let shifted_text = (41..70).fold(text.clone(), |text, kilobytes| {
        text.replace(&format!("{kilobytes}000"), &format!("{kilobytes}001"))
            .replace(&format!("{}999", kilobytes - 1), &format!("{kilobytes}000"))
    });
    directory.write(file, shifted_text);
    let stdout = directory
        .colltune("verify --export out")
        .assert_failure_contains(&["did not apply the rules"])
        .stdout;
    assert!(
        stdout.contains("000B on 1x2 should run") && !stdout.contains("999B"),
        "{stdout}"
    );
    assert!(directory.read("out/env.sh").contains("does not obey"));

    if file != "out/env.sh" {
        directory.write(file, &text);
        directory.colltune("verify --export out").assert_success();
        assert_eq!(
            directory.read("out/env.sh"),
            script,
            "the rejection is cleared"
        );
    }
    let misspelled_script = script
        .replace("rules_filename", "rules_file")
        .replace("JSON_FILE", "FILE");
    directory.write("out/env.sh", misspelled_script.replace("ADJUST_", "ADJUST"));
    directory
        .colltune("verify --export out")
        .assert_failure_contains(&["did not apply the rules"]);
}

/// Builds the command that runs `legal_calls` under the export in `directory`.
fn build_legal_calls_command(directory: &TestDirectory, program: &OsStr) -> std::process::Command {
    let mut shell = directory.command("sh");
    let mpirun = directory.mpirun(LEGAL_CALLS_RANK_COUNT as usize);
    shell.args(["-c", r#". ./out/env.sh && exec "$0" "$@""#]);
    // PATH may hold the tools of another installed MPI library.
    shell.env("COLLTUNE_FORCE_EXPORT", "1");
    shell
        .arg(mpirun.get_program())
        .args(mpirun.get_args())
        .arg(program);
    shell.envs(
        mpirun
            .get_envs()
            .filter_map(|(name, value)| Some((name, value?))),
    );
    shell
}

const LEGAL_CALLS_RANK_COUNT: u32 = 4;

/// Builds a table that ranks each collective's algorithms starting at index `rotation`, with
/// thresholds between the sizes that `legal_calls` uses. All of them can run the measured cell.
fn build_legal_calls_table(rotation: usize) -> Table {
    let mut table = Table::new(get_library().to_string(), Source::Measured);
    for (&collective, rank_count) in Collective::ALL
        .iter()
        .cartesian_product(2..=LEGAL_CALLS_RANK_COUNT)
    {
        let layout = LayoutSize::uniform(1, rank_count);
        let names = list_algorithms(collective, layout);
        let ranking = |step: usize| {
            let names = names.iter().cycle().skip(rotation + step).take(names.len());
            names.map(String::as_str).collect_vec()
        };
        let rules = [0, 50, 5000]
            .into_iter()
            .zip(0..)
            .map(|(min_bytes, step)| Rule::new(min_bytes, &ranking(step)));
        add_layout_rules(&mut table, collective.name(), layout, rules.collect());
    }
    table
}

#[test]
fn export_preserves_results_of_legal_calls() {
    let build_directory = TestDirectory::default();
    let program = build_directory.compile("mpicc", "legal_calls.c", &[]);
    let algorithm_counts = Collective::ALL.iter().map(|&collective| {
        list_algorithms(collective, LayoutSize::uniform(1, LEGAL_CALLS_RANK_COUNT)).len()
    });
    for rotation in 0..algorithm_counts.max().unwrap() {
        build_legal_calls_command(
            &create_export(&build_legal_calls_table(rotation), ""),
            program.as_ref(),
        )
        .assert_success();
    }
    if get_library().family == LibraryFamily::OpenMpi {
        let unsafe_export = create_export(&build_legal_calls_table(0), "--assume-commutative");
        let stdout = build_legal_calls_command(&unsafe_export, program.as_ref())
            .assert_failure_contains(&[])
            .stdout;
        assert!(
            stdout.contains("WRONG"),
            "legal_calls did not detect the wrong result: {stdout}"
        );
    }
}

#[test]
#[cfg(mpich)]
fn export_with_fallback_rules_runs_on_mpich() {
    let mut table = build_table_of_all_algorithms(&[LayoutSize::uniform(1, 2)]);
    table.collectives.retain(|name, _| name == "allgather");
    let directory = create_table_directory(&table);
    // No installed library has this patch level.
    let mut uninstalled_library = get_library().clone();
    uninstalled_library.version.0.push(99);
    let format = colltune::tuning::export::ExportFormat::Mpi(uninstalled_library);
    let output = directory
        .colltune(&format!(
            "export table.json --format {format} --out out --allow-fallback-rules"
        ))
        .assert_success();
    assert!(output.stdout.contains("fallback rules replace"));
    directory.colltune("verify --export out").assert_success();
    let program = directory.compile("mpicc", "legal_calls.c", &[]);
    build_legal_calls_command(&directory, program.as_ref()).assert_success();
}

#[test]
fn probe_reports_forcing_support_of_every_collective() {
    let directory = TestDirectory::default();
    let stdout = directory
        .mpirun(2)
        .args([crate::support::COLLTUNE, "probe"])
        .assert_success()
        .stdout;
    let verdict = if get_library().family == LibraryFamily::IntelMpi {
        " has presets"
    } else {
        " applies a forced"
    };
    assert_eq!(
        stdout.matches(verdict).count(),
        Collective::ALL.len(),
        "{stdout}"
    );
}
