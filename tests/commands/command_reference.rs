//! Generates docs/commands.md from clap's help, and checks that the file is current.

#![cfg(feature = "mpi")]

use std::{env, fs};

use crate::support::{CommandAssert, TestDirectory};

#[test]
fn command_reference_matches_help() {
    let directory = TestDirectory::default();
    let get_help = |command: &str| {
        let mut colltune = directory.colltune(&format!("{command} -h"));
        colltune.assert_success().stdout
    };
    let overview = get_help("");
    let mut expected =
        format!("# Command reference\n\nGenerated from `colltune -h`.\n\n```text\n{overview}```\n");
    let commands = (overview.lines().skip_while(|line| *line != "Commands:"))
        .skip(1)
        .map_while(|line| line.split_whitespace().next())
        .filter(|&command| command != "help");
    for command in commands {
        expected += &format!("\n## {command}\n\n```text\n{}```\n", get_help(command));
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, &expected).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == expected,
        "run `UPDATE_DOCS=1 make test TESTS=command_reference`"
    );
}
