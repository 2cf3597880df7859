//! Writes and sources `env.sh`, which activates an export.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use minijinja::{Error, ErrorKind, UndefinedBehavior, Value, context};

use super::Export;
use super::formats::RenderedExport;
use crate::runtime::library::{LibraryFamily, TuningEnvironment, openmpi};
use crate::util::files;
use crate::util::outputs::OutputKind;

pub const FILE_NAME: &str = "env.sh";
/// Holds `mpirun -x` options, in the syntax of Open MPI's `--tune` files.
const FORWARDING_FILE: &str = "forward.conf";
/// If 1, `env.sh` applies an export that is rejected or is for another release.
const FORCE_VARIABLE: &str = "COLLTUNE_FORCE_EXPORT";
/// Starts the line of `env.sh` that holds the reason for a rejection, or the empty string.
const REJECTION_PREFIX: &str = "colltune_rejection=";

fn quote_word(word: &str) -> Result<String, Error> {
    let quoted = shlex::try_quote(word).map(String::from);
    quoted.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

/// The command that sources the script in `directory`, quoted for a shell.
pub fn format_source_command(directory: &Path) -> Result<String> {
    let path = directory.join(FILE_NAME);
    let path = path.to_string_lossy();
    // The dot command would parse a leading hyphen as an option.
    let prefix = if path.starts_with('-') { "./" } else { "" };
    Ok(format!(". {prefix}{}", quote_word(&path)?))
}

/// Replaces each run of whitespace, including line breaks, with one space.
pub fn join_lines(text: &str) -> String {
    text.split_whitespace().join(" ")
}

/// `directory` is absolute. With a `rejection`, the script sets no variable by default.
pub fn write(
    export: &Export,
    directory: &Path,
    rendered: &RenderedExport,
    rejection: Option<&str>,
) -> Result<()> {
    let title = export.format_title();
    let mut variables = rendered.environment.0.clone();
    let is_open_mpi = export.format.family() == Some(LibraryFamily::OpenMpi);
    // The script computes this one from the site's value.
    variables.remove(openmpi::COMPONENTS_VARIABLE);
    // An MPI library's own launcher forwards that library's variables.
    let forwarded = (variables.keys())
        .filter(|name| export.format.library().is_none() && !name.starts_with("OMPI_"))
        .collect_vec();
    let forwarding_path = directory.join(FORWARDING_FILE);
    if !forwarded.is_empty() {
        OutputKind::EXPORT_FILE.check(&forwarding_path)?;
        let options = forwarded.iter().map(|name| format!("-x {name}\n")).join("");
        files::write_atomically(&forwarding_path, format!("# {title}.\n{options}"))?;
    }
    let file = (rendered.file.as_ref()).and_then(|(path, _)| path.to_str());
    let values = context! {
        title => title.as_str(),
        file => file,
        // The overwrite check identifies a JSON tuning file by this name.
        file_name => file.and_then(|path| path.rsplit('/').next()),
        ranks_read_file => variables.values().any(|value| Some(value.as_str()) == file),
        rejection => join_lines(rejection.unwrap_or_default()),
        release => export.format.get_required_release().map(|release| release.to_string()),
        component_filter => is_open_mpi.then(|| Value::from_iter(openmpi::COMPETING_COMPONENTS)),
        forwarded => Value::from_iter(forwarded.iter().map(|name| name.as_str())),
        forwarding_file => forwarding_path.to_str(),
        unset => Value::from_iter(rendered.unset_variables.iter().map(String::as_str)),
        variables => Value::from(variables.clone()),
    };
    let mut jinja = minijinja::Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    jinja.add_filter("quote", quote_word);
    let syntax = minijinja::syntax::SyntaxConfig::builder()
        .trim_blocks(true)
        .build()?;
    jinja.set_syntax(syntax);
    let text = jinja.render_named_str("script", include_str!("env.sh.j2"), values)?;
    files::write_atomically(&directory.join(FILE_NAME), text)
}

/// The reason for which the script in `directory` is inactive, if it was rejected.
pub fn read_rejection(directory: &Path) -> Result<Option<String>> {
    let text = files::read_text(&directory.join(FILE_NAME))?;
    let quoted = (text.lines()).find_map(|line| line.strip_prefix(REJECTION_PREFIX));
    let reason = quoted.and_then(shlex::split).map(|words| words.concat());
    Ok(reason.filter(|reason| !reason.is_empty()))
}

/// Sets or clears the rejection of the script in `directory`, if it has a line for that.
pub fn write_rejection(directory: &Path, rejection: Option<&str>) -> Result<()> {
    let path = directory.join(FILE_NAME);
    let text = files::read_text(&path)?;
    let Some(old_line) = text.lines().find(|line| line.starts_with(REJECTION_PREFIX)) else {
        return Ok(());
    };
    let reason = quote_word(&join_lines(rejection.unwrap_or_default()))?;
    let new_line = format!("{REJECTION_PREFIX}{reason}");
    if new_line == old_line {
        return Ok(());
    }
    files::write_atomically(&path, text.replacen(old_line, &new_line, 1))
}

/// Sources the script with its checks skipped and returns the variables that it sets, so that
/// verification tests the file that users source.
pub fn source_environment(directory: &Path) -> Result<TuningEnvironment> {
    let (environment, stderr) = run_script(directory, "1")?;
    ensure!(!environment.0.is_empty() || stderr.is_empty(), "{stderr}");
    Ok(environment)
}

/// Sources the script as a user would, and returns its message if it sets no variable.
pub fn get_inactive_message(directory: &Path) -> Result<Option<String>> {
    let (environment, stderr) = run_script(directory, "")?;
    Ok((environment.0.is_empty() && !stderr.is_empty()).then_some(stderr))
}

/// Returns the variables that sourcing changed, and the script's messages.
fn run_script(directory: &Path, force_value: &str) -> Result<(TuningEnvironment, String)> {
    let script_path = std::path::absolute(directory)?.join(FILE_NAME);
    let mut shell = Command::new("sh");
    // The script reads the site's settings, but must not see those of an earlier export.
    TuningEnvironment::default().apply(&mut shell);
    let output = shell
        .args([
            "-c",
            r#"env -0 && printf '\0' && . "$1" >&2 && env -0"#,
            "sh",
        ])
        .arg(&script_path)
        .env(FORCE_VARIABLE, force_value)
        .output()
        .context("cannot run sh")?;
    let stderr = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    ensure!(
        output.status.success(),
        "{} failed: {stderr}",
        script_path.display()
    );
    let stdout = String::from_utf8_lossy(&output.stdout);
    let (before, after) = stdout.split_once("\0\0").unwrap_or_default();
    let inherited: BTreeMap<_, _> = parse_variables(before).collect();
    let mut environment = TuningEnvironment::default();
    for (name, value) in parse_variables(after) {
        if inherited.get(name) != Some(&value) && !name.starts_with("COLLTUNE_") {
            environment.set(name, value);
        }
    }
    Ok((environment, stderr))
}

/// Parses the output of `env -0`.
fn parse_variables(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split('\0').filter_map(|entry| entry.split_once('='))
}
