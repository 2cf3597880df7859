//! Tests where commands write their outputs, and which files they must not overwrite.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::{CommandAssert, TestDirectory};

const RESULTS: &str = "collective,algorithm,nodes,ranks_per_node,bytes,latency_us
allreduce,default,8,1,4096,19.3
allreduce,ring,8,1,4096,7.5
";
const SITE: &str = "kind = 'simulated'\n[network]\nshape = 'switch'\nbandwidth = '1GB/s'";
const SCRIPT: &str = "module load gcc\n";

fn create_table_fixture() -> TestDirectory {
    let directory = TestDirectory::default();
    directory.write("results.csv", RESULTS);
    (directory.colltune("fit results.csv --out table.json")).assert_success();
    directory
}

#[test]
fn outputs_never_overwrite_inputs_or_user_files() {
    let directory = create_table_fixture();
    directory.write("campaign/results.csv", RESULTS);
    directory.write("site.toml", SITE);
    directory.write("env.sh", SCRIPT);
    for command in [
        "fit --out results.csv campaign/results.csv",
        "report results.csv --out ./results.csv",
        "report campaign --out campaign/results.csv",
        "report campaign --against results.csv --out results.csv",
        "calibrate results.csv --site site.toml --check --errors site.toml",
        "synthesize switch --nodes 4 --draw results.csv",
        "export table.json --format c-header --out .",
    ] {
        directory
            .colltune(command)
            .assert_failure_contains(&["overwritten"]);
    }
    (directory.colltune("synthesize switch --nodes 4 --out both --draw ./both"))
        .assert_failure_contains(&["two outputs"]);
    let preserved_files = ["results.csv", "campaign/results.csv", "site.toml", "env.sh"];
    assert_eq!(
        preserved_files.map(|name| directory.read(name)),
        [RESULTS, RESULTS, SITE, SCRIPT]
    );
    for _ in 0..2 {
        (directory.colltune("export table.json --format c-header --out export")).assert_success();
    }
}

#[test]
fn outputs_replace_no_file_of_another_kind() {
    let directory = create_table_fixture();
    directory.write("suite.toml", "collectives = ['barrier']\nnodes = [2]");
    (directory.colltune("tune suite.toml --site switch --out tuned")).assert_success();
    directory.write("notes", SCRIPT);
    let mut commands = vec![
        ("report tuned --out", "tuned/report.html"),
        ("fit results.csv --out", "tuned/table.json"),
        ("synthesize switch --nodes 4 --out", ""),
        ("synthesize switch --nodes 4 --draw", ""),
        ("calibrate tuned/results.csv --out", ""),
        ("calibrate tuned/results.csv --check --errors", ""),
        ("import osu.txt --out", ""),
    ];
    if cfg!(feature = "mpi") {
        commands.extend([("exec --stats-suite", ""), ("exec --record-arrivals", "")]);
    }
    let paths = ["campaign.json", "table.json", "results.csv", "report.html"];
    let paths = paths.map(|name| format!("tuned/{name}"));
    for path in paths.iter().map(String::as_str).chain(["notes"]) {
        let contents = directory.read(path);
        for (command, _) in commands.iter().filter(|(_, same_kind)| *same_kind != path) {
            let program = if command.starts_with("exec") {
                "true"
            } else {
                ""
            };
            (directory.colltune(&format!("{command} {path} {program}")))
                .assert_failure_contains(&[path, "would be overwritten"]);
        }
        assert_eq!(directory.read(path), contents);
    }
}

#[test]
fn outputs_replace_earlier_outputs_of_their_kind() {
    let directory = create_table_fixture();
    directory.write("suite.toml", "collectives = ['barrier']\nnodes = [2]");
    for _ in 0..2 {
        for command in [
            "tune suite.toml --site switch --out tuned",
            "fit results.csv --out table.json",
            "report results.csv --out report.html",
            "synthesize switch --nodes 4 --out trees.json --draw trees.svg",
            "calibrate results.csv --out site.toml --errors errors.csv",
            "export table.json --format openmpi-6 --namesakes --out export",
        ] {
            directory.colltune(command).assert_success();
        }
    }
}

#[test]
fn export_and_tune_keep_user_files_in_their_output_directory() {
    let directory = create_table_fixture();
    let export = "export table.json --namesakes --format";
    let tune = "tune quick --site switch";
    for (command, file_name) in [
        (&*format!("{export} ucc"), "ucc.conf"),
        (&format!("{export} nccl"), "nccl_tuner.conf"),
        (&format!("{export} openmpi-4.1"), "rules.conf"),
        (&format!("{export} c-header"), "export.json"),
        (tune, "table.json"),
        (tune, "report.html"),
        (tune, "confirmation.csv"),
        (tune, "outcome.json"),
        (tune, "export/env.sh"),
    ] {
        let output_directory = file_name.replace(['.', '/'], "-");
        let path = format!("{output_directory}/{file_name}");
        directory.write(&path, SCRIPT);
        (directory.colltune(&format!("{command} --out {output_directory}")))
            .assert_failure_contains(&[file_name, "would be overwritten"]);
        assert_eq!(directory.read(&path), SCRIPT);
    }
}

#[test]
fn output_extension_of_another_format_is_rejected() {
    let directory = create_table_fixture();
    (directory.colltune("report results.csv --out x.svg"))
        .assert_failure_contains(&["x.svg", ".html"]);
    (directory.colltune("synthesize switch --nodes 4 --draw x.PNG"))
        .assert_failure_contains(&["x.PNG", ".svg"]);
    assert!(!directory.path().join("x.svg").exists());
}

#[test]
fn output_preserves_symlink_and_target_permissions() {
    let directory = create_table_fixture();
    let (file, link) = (
        directory.write("private.json", ""),
        directory.path().join("link"),
    );
    fs::set_permissions(&file, Permissions::from_mode(0o600)).unwrap();
    symlink(&file, &link).unwrap();
    directory
        .colltune("fit results.csv --out link")
        .assert_success();
    assert!(link.is_symlink());
    assert_eq!(directory.read("private.json"), directory.read("table.json"));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn output_to_redirected_stdout_appends() {
    let directory = create_table_fixture();
    // A private equivalent of /dev/stdout, because a bug could replace the real link when run as
    // root.
    symlink("/proc/self/fd/1", directory.path().join("stdout")).unwrap();
    let log = File::options()
        .append(true)
        .open(directory.write("log", SCRIPT));
    (directory.colltune("fit results.csv --out stdout"))
        .stdout(log.unwrap())
        .assert_success();
    assert_eq!(
        directory.read("log"),
        SCRIPT.to_owned() + &directory.read("table.json")
    );
}
