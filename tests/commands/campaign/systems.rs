//! Tests the `system` column, and that results from different systems stay separate.

use colltune::collectives::table::Table;
use itertools::Itertools;

use super::{assert_complete, assert_prints, create_suite_directory, read_rows};
use crate::support::{CommandAssert, TestDirectory};

const SUITE: &str = "collectives = 'allreduce'\nalgorithms = ['default', 'swing']\nnodes = 4\n";
const RUN: &str = "run suite.toml --site nurion --out a";

/// Runs one suite on two simulated sites as campaigns `a` and `b`, and concatenates their rows in
/// `both.csv`.
fn measure_two_systems() -> TestDirectory {
    let directory = create_suite_directory(&format!("{SUITE}bytes = [8, 64]"));
    directory.colltune(RUN).assert_success();
    (directory.colltune("run suite.toml --site two-sites --out b")).assert_success();
    let joined = directory.read("a/results.csv") + &directory.read("b/results.csv");
    directory.write("both.csv", joined);
    directory
}

/// Removes the columns and keys that release 0.1.0 did not write from campaign `a`.
fn downgrade_campaign(directory: &TestDirectory) {
    let text = directory.read("a/results.csv");
    let header = text.lines().next().unwrap().split(',').collect_vec();
    let downgrade_line = |line: &str| {
        let fields = line.split(',').zip_eq(&header);
        let kept = fields.filter(|(_, name)| !["memory", "system"].contains(name));
        kept.map(|(field, _)| field).join(",") + "\n"
    };
    directory.write("a/results.csv", text.lines().map(downgrade_line).join(""));
    let manifest = directory.read("a/campaign.json");
    let mut lines = manifest.lines().filter(|line| !line.contains("\"system\""));
    directory.write("a/campaign.json", lines.join("\n"));
}

#[test]
fn commands_combine_different_systems_only_with_across_system() {
    let directory = measure_two_systems();
    directory.write("more.toml", format!("{SUITE}bytes = [8, 64, 512]"));
    for command in [
        "fit a/results.csv b/results.csv --out table.json",
        "calibrate both.csv --check",
        "tune --site replay:both.csv --out replayed",
        "tune suite.toml --site switch --prior replay:both.csv --out primed",
        "run more.toml --site two-sites --out a --extend",
    ] {
        let differences = "machine: `simulated nurion` or `simulated two-sites`";
        (directory.colltune(command)).assert_failure_contains(&[differences, "--across system"]);
        (directory.colltune(&format!("{command} --across system"))).assert_success();
    }
    let systems = read_rows(&directory, "a").into_iter().map(|row| row.system);
    assert_eq!(
        systems.counts().into_values().sorted().collect_vec(),
        [2, 4]
    );
    (directory.colltune("tune more.toml --site two-sites --out a"))
        .assert_failure_contains(&["--across system"]);
}

#[test]
fn system_of_simulated_site_depends_on_its_parameters() {
    let directory = create_suite_directory(&format!("{SUITE}bytes = 8"));
    for (name, bandwidth) in [("a", 1), ("copy", 1), ("faster", 2)] {
        let site = format!(
            "kind = 'simulated'\n[network]\nshape = 'switch'\nbandwidth = '{bandwidth}GB/s'"
        );
        directory.write(&format!("{name}.toml"), site);
        (directory.colltune(&format!("run suite.toml --site {name}.toml --out {name}")))
            .assert_success();
    }
    let fit = |other| {
        directory.colltune(&format!(
            "fit a/results.csv {other}/results.csv --out t.json"
        ))
    };
    fit("faster").assert_failure_contains(&["(network.bandwidth: "]);
    fit("copy").assert_success();
    let table = Table::read(&directory.path().join("t.json")).unwrap();
    assert!(
        table
            .system
            .starts_with("machine=simulated; network.shape=switch")
    );
    assert_eq!(table.system, read_rows(&directory, "a")[0].system);
}

#[test]
fn import_records_the_gpu_model() {
    let directory = TestDirectory::default();
    directory.write(
        "all_reduce.log",
        "#  Rank  0 Pid 7 on a device  0 [0000:10:00] Example GPU\n\
         #  Rank  1 Pid 8 on b device  0 [0000:10:00] Example GPU\n\
         # size count type redop root time algbw busbw #wrong\n\
         1024 256 float sum -1 10.0 0.10 0.10 0\n",
    );
    (directory.colltune("import all_reduce.log --algorithm default --out a/results.csv"))
        .assert_success();
    assert_eq!(read_rows(&directory, "a")[0].system, "gpu=Example GPU");
}

#[test]
fn report_separates_systems_and_unlabeled_files() {
    let directory = measure_two_systems();
    directory.colltune("report both.csv").assert_success();
    let page = directory.read("report.html");
    assert!(
        page.contains("On machine=simulated nurion")
            && page.contains("On machine=simulated two-sites")
    );

    for (name, default_us) in [("first.csv", 2), ("second.csv", 8)] {
        let rows = format!("bcast,default,2,1,8,{default_us}\nbcast,ring,2,1,8,1\n");
        directory.write(name, format!("{}\n{rows}", crate::fit::RESULTS_HEADER));
    }
    let list_headlines = |options: &str| {
        (directory.colltune(&format!("report first.csv second.csv {options}"))).assert_success();
        let page = directory.read("report.html");
        let headlines = page.lines().filter(|line| line.contains("<h1>"));
        headlines
            .map(|line| line.split(['<', '>']).nth(4).unwrap())
            .join(" ")
    };
    assert_eq!(list_headlines(""), "2.00x 8.00x");
    assert_eq!(list_headlines("--across system"), "5.00x");
}

#[test]
fn tune_extends_campaign_without_system_column() {
    let directory = create_suite_directory(&format!("{SUITE}bytes = [8, 64]"));
    directory.colltune(RUN).assert_success();
    downgrade_campaign(&directory);
    directory.write("suite.toml", format!("{SUITE}bytes = [8, 64, 512]"));
    (directory.colltune("tune suite.toml --site nurion --out a --extend")).assert_success();
    let rows = assert_complete(&directory, "a", 6);
    assert_eq!(rows.iter().filter(|row| row.system.is_empty()).count(), 4);
    (directory.colltune("fit a/results.csv --out table.json")).assert_success();
    for path in ["table.json", "a/table.json"] {
        let table = Table::read(&directory.path().join(path)).unwrap();
        assert_eq!(table.system, rows[5].system);
    }
}

#[test]
fn tune_resumes_from_results_saved_by_a_spreadsheet() {
    let directory = create_suite_directory(&format!("{SUITE}bytes = [8, 64]"));
    directory.colltune(RUN).assert_success();
    let (text, expected_rows) = (directory.read("a/results.csv"), read_rows(&directory, "a"));
    let crlf = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let variants = [
        crlf.trim_end().as_bytes().to_vec(),
        crlf.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.replace('\n', ",checked\n").into_bytes(),
    ];
    for (number, saved) in (1..).zip(variants) {
        directory.write("a/results.csv", &saved);
        assert_prints(directory.colltune("status a"), &["4 simulated rows"]);
        (directory.colltune("tune suite.toml --site nurion --out a")).assert_success();
        assert_eq!(read_rows(&directory, "a"), expected_rows);
        let backup_path = directory.path().join(format!("a/results.csv.{number}.bak"));
        assert_eq!(std::fs::read(backup_path).unwrap(), saved);
    }
}

#[cfg(feature = "mpi")]
mod real_ranks {
    use colltune::runtime::library::{Library, LibraryFamily};

    use super::*;

    const SUITE: &str =
        "collectives = 'allreduce'\nranks_per_node = 2\nmax_repetitions = 5\nenergy = false\n";
    const RUN: &str = "run suite.toml --out a";

    fn is_open_mpi() -> bool {
        Library::get_linked().unwrap().family == LibraryFamily::OpenMpi
    }

    #[test]
    fn mpi_settings_are_recorded_and_a_change_is_rejected() {
        let (name, value, algorithm) = match is_open_mpi() {
            true => ("OMPI_MCA_btl", "tcp,self", "openmpi/ring"),
            false => ("MPIR_CVAR_NOLOCAL", "1", "mpich/recursive_doubling"),
        };
        let suite = format!("{SUITE}algorithms = ['default', '{algorithm}']\n");
        let directory = create_suite_directory(&format!("{suite}bytes = 64"));
        let mut command = directory.colltune(RUN);
        command
            .envs([(name, value), ("UCX_AUTH_TOKEN", "hidden")])
            .assert_success();
        let measured = assert_complete(&directory, "a", 2);
        let system = &measured[0].system;
        assert_eq!(*system, measured[1].system);
        assert!(
            system.starts_with("machine=") && system.contains("; cpu="),
            "{system}"
        );
        assert!(
            system.contains(&format!("{name}={value}")) && !system.contains("hidden"),
            "{system}"
        );

        directory.write("suite.toml", format!("{suite}bytes = [64, 128]"));
        (directory.colltune(RUN).arg("--extend")).assert_failure_contains(&[
            name,
            value,
            "--across system",
        ]);
        assert_eq!(read_rows(&directory, "a"), measured);
    }

    #[test]
    fn run_measures_nothing_on_another_machine() {
        let suite = format!("{SUITE}algorithms = 'default'\n");
        let directory = create_suite_directory(&format!("{suite}bytes = 64"));
        directory.colltune(RUN).assert_success();
        let results = directory
            .read("a/results.csv")
            .replace("machine=", "machine=other-");
        directory.write("a/results.csv", results);
        directory.write("suite.toml", format!("{suite}bytes = [64, 128]"));
        (directory.colltune(RUN).arg("--extend")).assert_failure_contains(&["(machine: `other-"]);
        directory.colltune("status a").assert_success();
        assert_complete(&directory, "a", 1);
        directory
            .colltune(RUN)
            .args(["--across", "system"])
            .assert_success();
        assert_complete(&directory, "a", 2);
    }

    #[test]
    fn system_records_open_mpi_parameter_files_with_environment_precedence() {
        if !is_open_mpi() {
            return;
        }
        let directory =
            create_suite_directory(&format!("{SUITE}algorithms = 'default'\nbytes = 64"));
        let parameters = "# mpi_leave_pinned = 1\nbtl = tcp,self\ncoll_basic_crossover = 5\n";
        directory.write(".openmpi/mca-params.conf", parameters);
        let mut command = directory.colltune(RUN);
        command.env("HOME", directory.path());
        command
            .env("OMPI_MCA_coll_basic_crossover", "6")
            .assert_success();
        let system = &read_rows(&directory, "a")[0].system;
        let expected = "OMPI_MCA_btl=tcp,self; OMPI_MCA_coll_basic_crossover=6";
        assert!(
            system.contains(expected) && !system.contains("pinned"),
            "{system}"
        );
    }

    #[test]
    fn default_is_timed_through_a_preloaded_library() {
        let directory =
            create_suite_directory(&format!("{SUITE}algorithms = 'default'\nbytes = 64"));
        let library = directory.compile("mpicc", "slow_allreduce.c", &["-shared", "-fPIC"]);
        directory
            .colltune(RUN)
            .env("LD_PRELOAD", library)
            .assert_success();
        let row = &assert_complete(&directory, "a", 1)[0];
        assert!(row.latency_us >= Some(195.0), "{row:?}");
        assert!(row.system.contains("preload=slow_allreduce#"), "{row:?}");
        directory
            .colltune(RUN)
            .assert_failure_contains(&["preload: `slow_allreduce#"]);
    }
}
