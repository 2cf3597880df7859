//! The overwrite rule for every output file: an output replaces only an empty file or an earlier
//! output of the same kind, and never an input or another output of the same command.

use std::collections::HashMap;
use std::io::{BufReader, Read};
use std::path::{Path, absolute};

use anyhow::{Result, bail, ensure};
use serde::de::IgnoredAny;

use crate::util::files::{is_same_file, is_stdout, open_text};

/// Starts the title of each generated file whose format has comments.
pub const SIGNATURE: &str = "Written by colltune";
pub const STATS_SUITE_HEADER: &str =
    "# The collectives, layouts and sizes that a program spent its time in.";
pub const FITTED_SITE_HEADER: &str = "Fitted by `colltune calibrate`.";
pub const CALIBRATION_ERROR_COLUMNS: &str =
    "collective,algorithm,nodes,ranks_per_node,bytes,measured_us,simulated_us,error";

/// Extensions that imply a format. Any other, such as one from `mktemp`, is valid for every output.
const FORMAT_EXTENSIONS: [&str; 8] = ["csv", "html", "jpg", "json", "pdf", "png", "svg", "toml"];
/// Text signatures are searched for in this prefix of a file.
const HEADER_BYTES: u64 = 512;

/// A kind of output file, and how to recognize an earlier one.
#[derive(Clone, Copy)]
pub struct OutputKind {
    /// A noun phrase for error messages, such as "a table".
    pub description: &'static str,
    pub extension: Option<&'static str>,
    pub is_earlier_output: fn(&Path) -> bool,
}

impl OutputKind {
    pub const TABLE: Self = Self::new("a table", "json", |path| {
        has_json_keys(path, &["version", "objective", "collectives"])
    });
    pub const TRACE: Self = Self::new("an arrival trace", "json", |path| {
        has_json_keys(path, &["version", "calls"])
    });
    pub const TREES: Self = Self::new("a trees file", "json", |path| {
        has_json_keys(path, &["version", "algbw", "trees"])
    });
    pub const EXPORT_MANIFEST: Self = Self::new("an export manifest", "json", |path| {
        has_json_keys(path, &["version", "format", "plan"])
    });
    pub const REPORT: Self = Self::new("a report", "html", |path| {
        header_contains(path, "<title>colltune: ")
    });
    pub const DRAWING: Self = Self::new("a drawing of trees", "svg", |path| {
        header_contains(path, SIGNATURE)
    });
    pub const STATS_SUITE: Self = Self::new("a suite from --stats-suite", "toml", |path| {
        header_contains(path, STATS_SUITE_HEADER)
    });
    pub const FITTED_SITE: Self = Self::new("a site from `calibrate`", "toml", |path| {
        header_contains(path, FITTED_SITE_HEADER)
    });
    pub const CALIBRATION_ERRORS: Self = Self::new("a file from --errors", "csv", |path| {
        header_contains(path, CALIBRATION_ERROR_COLUMNS)
    });
    /// `env.sh` and the libraries' tuning files.
    pub const EXPORT_FILE: Self = Self {
        description: "from an earlier export",
        extension: None,
        is_earlier_output: is_export_file,
    };
    /// A file that is created once, and then holds measurements or the user's edits.
    pub const NEW_FILE: Self = Self {
        description: "empty",
        extension: None,
        is_earlier_output: |_| false,
    };

    pub const fn new(
        description: &'static str,
        extension: &'static str,
        is_earlier_output: fn(&Path) -> bool,
    ) -> Self {
        Self {
            description,
            extension: Some(extension),
            is_earlier_output,
        }
    }

    /// Applies the overwrite rule to a command's only output, if no input can be of this kind.
    pub fn check(self, path: &Path) -> Result<()> {
        check_outputs(&[(self, Some(path))], &[])
    }

    fn check_extension(self, path: &Path) -> Result<()> {
        let actual = path.extension().unwrap_or_default().to_ascii_lowercase();
        if let Some(expected) = self.extension
            && actual != expected
            && FORMAT_EXTENSIONS.iter().any(|known| actual == *known)
        {
            bail!(
                "cannot write {}: {} is a .{expected} file, not .{}",
                path.display(),
                self.description,
                actual.display()
            );
        }
        Ok(())
    }
}

/// Applies the overwrite rule to a command's `outputs`, before it writes any. `None` is an output
/// that was not requested.
pub fn check_outputs(outputs: &[(OutputKind, Option<&Path>)], inputs: &[&Path]) -> Result<()> {
    let mut checked_paths: Vec<&Path> = Vec::new();
    for &(kind, path) in outputs {
        let Some(path) = path else { continue };
        let name = path.display();
        let is_duplicate = |other: &&Path| {
            is_same_file(other, path) || absolute(other).ok() == absolute(path).ok()
        };
        ensure!(
            !checked_paths.iter().any(is_duplicate),
            "{name} is named for two outputs"
        );
        checked_paths.push(path);
        ensure!(!path.is_dir(), "cannot write {name}: it is a directory");
        if (path.metadata()).is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0) {
            ensure!(
                !inputs.iter().any(|input| is_same_file(input, path)),
                "{name} is an input, and would be overwritten"
            );
            // A standard stream that is redirected to a file is appended to.
            let is_stream = is_stdout(path) || is_same_file(path, Path::new("/dev/fd/2"));
            ensure!(
                is_stream || (kind.is_earlier_output)(path),
                "{name} is not {}, and would be overwritten; move it, or choose another output path",
                kind.description
            );
        }
        kind.check_extension(path)?;
    }
    Ok(())
}

fn header_contains(path: &Path, text: &str) -> bool {
    let mut header = Vec::new();
    open_text(path).is_ok_and(|file| file.take(HEADER_BYTES).read_to_end(&mut header).is_ok())
        && String::from_utf8_lossy(&header).contains(text)
}

fn has_json_keys(path: &Path, keys: &[&str]) -> bool {
    let object: Option<HashMap<String, IgnoredAny>> =
        (open_text(path).ok()).and_then(|file| serde_json::from_reader(BufReader::new(file)).ok());
    object.is_some_and(|object| keys.iter().all(|&key| object.contains_key(key)))
}

/// JSON cannot hold the signature in a comment, so a JSON file is recognized if the adjacent
/// `env.sh` has the signature and names it.
fn is_export_file(path: &Path) -> bool {
    let script_path = path.with_file_name("env.sh");
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    header_contains(path, SIGNATURE)
        || file_name.ends_with(".json")
            && header_contains(&script_path, SIGNATURE)
            && crate::util::files::read_text(&script_path)
                .is_ok_and(|text| text.contains(&*file_name))
}
