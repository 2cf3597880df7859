//! Collects the settings that affect an MPI library's performance.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::parameter_files::{Variables, add_open_mpi_parameters, add_ucx_parameters};
use crate::runtime::library::{Library, LibraryFamily, TuningEnvironment};

const OPEN_MPI_PREFIXES: &[&str] = &["OMPI_MCA_", "PRTE_MCA_"];
const MPICH_PREFIXES: &[&str] = &[
    "MPIR_CVAR_",
    "MPIR_PARAM_",
    "MPICH_",
    "MV2_",
    "MVP_",
    "I_MPI_",
    "HYDRA_BINDING",
    "HYDRA_MAPPING",
];
/// The transport layers, which any MPI library may use.
const TRANSPORT_PREFIXES: &[&str] = &["UCX_", "UCC_", "HCOLL_", "SHARP_", "FI_", "PSM2_", "PSM3_"];

/// A name whose first word after the prefix is one of these only controls process startup or
/// compilation.
const STARTUP_WORDS: &[&str] = &[
    "ORTE", "PRTE", "PMIX", "PMI", "ESS", "PLM", "RAS", "OOB", "RML", "ROUTED", "GRPCOMM", "ODLS",
    "IOF", "SCHIZO", "HYDRA", "INFO", "CC", "CXX", "FC", "F77", "F90",
];
/// A name with one of these words identifies a job or a host, or controls diagnostics.
const IGNORED_WORDS: &[&str] = &[
    "JOB",
    "JOBID",
    "UUID",
    "VNI",
    "HOSTNAME",
    "PORT",
    "TMPDIR",
    "WDIR",
    "OVERSUBSCRIBE",
    "VERBOSE",
    "DEBUG",
    "LOG",
    "WARN",
    "SHOW",
    "DISPLAY",
];
/// A name that ends in one of these words locates an installation or a scratch directory.
const LOCATION_WORDS: &[&str] = &[
    "DIR",
    "BASEDIR",
    "DIRECTORY",
    "PATH",
    "ROOT",
    "HOME",
    "VERSION",
    "LIB",
    "INC",
    "BIN",
];
/// `mca_base_env_list` forwards arbitrary variables with their values.
const SECRET_SUBSTRINGS: &[&str] = &[
    "KEY",
    "TOKEN",
    "SECRET",
    "PASSW",
    "PASSPHRASE",
    "CREDENTIAL",
    "AUTH",
    "COOKIE",
    "LICENSE",
    "ENV_LIST",
];

/// A longer value is truncated, and identified by its checksum.
const MAX_VALUE_CHARS: usize = 120;
/// A larger file is identified by its name alone.
const MAX_CHECKSUM_BYTES: u64 = 64 << 20;

/// The settings that apply to a launch with the library default, by variable name.
pub(super) fn collect_settings(launcher_arguments: &[String]) -> Variables {
    let (mut variables, mut settings) = (read_launch_environment(), Variables::new());
    parse_launcher_arguments(launcher_arguments, &mut variables, &mut settings);
    let library_prefixes = match Library::get_linked().map(|library| library.family) {
        Some(LibraryFamily::OpenMpi) => {
            add_open_mpi_parameters(&mut variables);
            OPEN_MPI_PREFIXES.to_vec()
        }
        Some(LibraryFamily::Other) | None => [OPEN_MPI_PREFIXES, MPICH_PREFIXES].concat(),
        Some(_) => MPICH_PREFIXES.to_vec(),
    };
    add_ucx_parameters(&mut variables);
    let prefixes = [&library_prefixes, TRANSPORT_PREFIXES].concat();
    for (name, value) in variables {
        if is_recorded(&name, &value, &prefixes) {
            let value = describe_value(&name, &value);
            settings.insert(name, value);
        }
    }
    settings
}

/// This process's environment, without the variables that colltune removes from its launches.
fn read_launch_environment() -> Variables {
    let mut variables: Variables = env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .collect();
    let mut command = Command::new("");
    TuningEnvironment::default().apply(&mut command);
    for (name, value) in command.get_envs() {
        let name = name.to_string_lossy().into_owned();
        match value {
            Some(value) => variables.insert(name, value.to_string_lossy().into_owned()),
            None => variables.remove(&name),
        };
    }
    variables
}

/// Adds the variables that a launcher's `arguments` set to `variables`, and its binding options
/// to `options`.
fn parse_launcher_arguments(
    arguments: &[String],
    variables: &mut Variables,
    options: &mut Variables,
) {
    const BINDING_OPTIONS: [&str; 4] = ["bind-to", "map-by", "rank-by", "cpu-bind"];
    let mut arguments = arguments.iter().cloned();
    while let Some(argument) = arguments.next() {
        let mut take_next = || arguments.next().unwrap_or_default();
        match argument.trim_start_matches('-') {
            "mca" | "gmca" | "omca" => {
                variables.insert(format!("OMPI_MCA_{}", take_next()), take_next())
            }
            "genv" | "env" if argument.starts_with('-') => {
                let name = take_next();
                match name.split_once('=') {
                    Some((name, value)) => variables.insert(name.into(), value.into()),
                    None => variables.insert(name, take_next()),
                }
            }
            "tune" => variables.insert("OMPI_MCA_mca_base_envar_file_prefix".into(), take_next()),
            option if BINDING_OPTIONS.contains(&option) => {
                options.insert(option.into(), take_next())
            }
            other => other.split_once('=').and_then(|(name, value)| {
                match BINDING_OPTIONS.contains(&name) {
                    true => options.insert(name.into(), value.into()),
                    false => variables.insert(name.into(), value.into()),
                }
            }),
        };
    }
}

fn is_recorded(name: &str, value: &str, prefixes: &[&str]) -> bool {
    let Some(suffix) = prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)) else {
        return false;
    };
    let suffix = suffix.to_ascii_uppercase();
    let words: Vec<_> = suffix.split('_').collect();
    let has_url_credentials = value.contains("://") && value.contains('@');
    !(STARTUP_WORDS.contains(&words[0])
        || LOCATION_WORDS.contains(&words[words.len() - 1])
        || words.iter().any(|word| IGNORED_WORDS.contains(word))
        || SECRET_SUBSTRINGS.iter().any(|part| suffix.contains(part))
        || has_url_credentials)
}

fn describe_value(name: &str, value: &str) -> String {
    let is_path = value.contains('/') || name.to_ascii_uppercase().contains("FILE");
    if is_path && Path::new(value).is_file() {
        return describe_file(Path::new(value));
    }
    match value.char_indices().nth(MAX_VALUE_CHARS) {
        Some((end, _)) => format!(
            "{}#{:08x}",
            &value[..end],
            compute_checksum(value.as_bytes())
        ),
        None => value.to_owned(),
    }
}

/// The file name and content checksum, such as `rules.conf#1a2b3c4d`. Moving the file does not
/// change this, and editing it does.
pub fn describe_file(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_small = fs::metadata(path).is_ok_and(|file| file.len() <= MAX_CHECKSUM_BYTES);
    match is_small.then(|| fs::read(path)) {
        Some(Ok(contents)) => format!("{name}#{:08x}", compute_checksum(&contents)),
        _ => name.into_owned(),
    }
}

/// 32-bit FNV-1a. Checksums are stored, so the function must be the same in every build.
fn compute_checksum(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0x811c_9dc5, |hash, &byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_recorded_excludes_per_job_variables_and_secrets() {
        let prefixes = [OPEN_MPI_PREFIXES, MPICH_PREFIXES, TRANSPORT_PREFIXES].concat();
        for name in [
            "OMPI_MCA_btl",
            "OMPI_MCA_hwloc_base_binding_policy",
            "MPIR_CVAR_NOLOCAL",
            "I_MPI_FABRICS",
            "UCX_TLS",
            "FI_PROVIDER",
            "HYDRA_BINDING",
        ] {
            assert!(is_recorded(name, "1", &prefixes), "{name}");
        }
        for name in [
            "PATH",
            "OMPI_MCA_orte_tmpdir_base",
            "OMPI_MCA_plm_slurm_args",
            "OMPI_MCA_btl_vader_backing_directory",
            "OMPI_MCA_mca_base_env_list",
            "MPIR_CVAR_CH3_INTERFACE_HOSTNAME",
            "I_MPI_HYDRA_BOOTSTRAP",
            "I_MPI_ROOT",
            "FI_CXI_COLL_JOB_ID",
            "FI_PSM2_UUID",
            "UCX_AUTH_KEY",
            "MPICH_DB_PASSWORD",
        ] {
            assert!(!is_recorded(name, "1", &prefixes), "{name}");
        }
        assert!(!is_recorded("UCX_PROXY", "tcp://user:pw@host", &prefixes));
    }

    #[test]
    fn parse_launcher_arguments_reads_each_launcher_syntax() {
        let line =
            "mpirun --mca btl tcp -x A=1 -genv B 2 --bind-to core --cpu-bind=none -n {ranks}";
        let arguments: Vec<_> = line.split(' ').map(String::from).collect();
        let (mut variables, mut options) = (Variables::new(), Variables::new());
        parse_launcher_arguments(&arguments, &mut variables, &mut options);
        assert_eq!(
            format!("{variables:?} {options:?}"),
            r#"{"A": "1", "B": "2", "OMPI_MCA_btl": "tcp"} {"bind-to": "core", "cpu-bind": "none"}"#
        );
    }
}
