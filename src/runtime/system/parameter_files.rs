//! Reads the files from which Open MPI and UCX take settings besides the environment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::interposition::find_mpi_library;

pub(super) type Variables = BTreeMap<String, String>;

const SITE_FILE: &str = "openmpi-mca-params.conf";
const OVERRIDE_FILE: &str = "openmpi-mca-params-override.conf";

/// Either variable overrides the default file list: the user's file, then the site's.
const FILE_LIST_VARIABLES: [&str; 2] =
    ["OMPI_MCA_mca_base_param_files", "OMPI_MCA_mca_param_files"];

/// Merges Open MPI's parameter files into `variables`, under their `OMPI_MCA_` names.
pub(super) fn add_open_mpi_parameters(variables: &mut Variables) {
    let directory = find_configuration_directory(variables);
    let site_file = |name| directory.as_ref().map(|directory| directory.join(name));
    let [list, older_list] = FILE_LIST_VARIABLES.map(|name| variables.remove(name));
    let paths: Vec<PathBuf> = match list.or(older_list) {
        Some(list) => list.split([',', ':']).map(PathBuf::from).collect(),
        None => [
            join_variable(variables, "HOME", ".openmpi/mca-params.conf"),
            site_file(SITE_FILE),
        ]
        .into_iter()
        .flatten()
        .collect(),
    };
    add_defaults(variables, &paths, "OMPI_MCA_");
    if let Some(path) = site_file(OVERRIDE_FILE) {
        variables.extend(read_assignments(&path, "OMPI_MCA_"));
    }
}

pub(super) fn add_ucx_parameters(variables: &mut Variables) {
    let paths = [
        join_variable(variables, "UCX_CONFIG_DIR", "ucx.conf"),
        join_variable(variables, "HOME", "ucx.conf"),
        Some("/etc/ucx/ucx.conf".into()),
    ];
    let paths: Vec<_> = paths.into_iter().flatten().collect();
    add_defaults(variables, &paths, "");
}

/// The environment takes precedence over the files, and an earlier file over a later one.
fn add_defaults(variables: &mut Variables, paths: &[PathBuf], prefix: &str) {
    for (name, value) in paths.iter().flat_map(|path| read_assignments(path, prefix)) {
        variables.entry(name).or_insert(value);
    }
}

fn join_variable(variables: &Variables, name: &str, relative_path: &str) -> Option<PathBuf> {
    Some(Path::new(variables.get(name)?).join(relative_path))
}

/// Open MPI's `sysconfdir`: `etc` under its prefix, or a distribution's directory under `/etc`.
fn find_configuration_directory(variables: &Variables) -> Option<PathBuf> {
    let relocated = join_variable(variables, "OPAL_SYSCONFDIR", "")
        .or_else(|| join_variable(variables, "OPAL_PREFIX", "etc"));
    relocated.or_else(|| {
        let library = fs::canonicalize(find_mpi_library()?).ok()?;
        let fedora_directory = format!("etc/openmpi-{}", env::consts::ARCH);
        let names = ["etc", "etc/openmpi", &fedora_directory];
        (library.ancestors().skip(2))
            .flat_map(|prefix| names.map(|name| prefix.join(name)))
            .find(|directory| directory.join(SITE_FILE).is_file())
    })
}

/// The `name = value` lines of a file. Like the library, this ignores an unreadable file.
fn read_assignments(path: &Path, prefix: &str) -> Variables {
    let text = path
        .is_file()
        .then(|| crate::util::files::read_text(path).ok());
    let text = text.flatten().unwrap_or_default();
    // UCX applies the lines under a `[section]` only on the hardware that the section names.
    let lines = text.lines().take_while(|line| !line.starts_with('['));
    let assignments = lines.filter_map(|line| line.split('#').next()?.split_once('='));
    assignments
        .map(|(name, value)| (name.trim(), value.trim().trim_matches('"')))
        .filter(|(name, _)| !name.contains(char::is_whitespace))
        .map(|(name, value)| (format!("{prefix}{name}"), value.to_owned()))
        .collect()
}
