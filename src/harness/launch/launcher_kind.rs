//! Finds the launcher of the linked MPI library, and detects its command-line syntax.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;

use super::process::CommandOutput;
use super::{Allocation, SchedulerKind};
use crate::runtime::library::{Library, LibraryFamily};

/// A launcher's command-line syntax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LauncherKind {
    OpenMpi,
    /// MPICH's launcher, also used by MVAPICH and Intel MPI.
    Hydra,
    Srun,
    /// HPE Cray's Parallel Application Launch Service.
    Pals,
    /// Only `-n`, as defined by the MPI standard.
    Standard,
    /// A user-defined command line with placeholders such as `{ranks}`.
    Template,
}

pub fn parse_launcher_command(line: &str) -> Result<(PathBuf, Vec<String>, LauncherKind)> {
    let tokens = shlex::split(line).unwrap_or_default();
    let (name, options) = (tokens.split_first())
        .with_context(|| format!("the launcher `{line}` is not a valid command line"))?;
    let program =
        which::which(name).with_context(|| format!("cannot find the launcher `{name}`"))?;
    let has_placeholders = ["{ranks}", "{nodes}", "{hostfile}"]
        .iter()
        .any(|placeholder| line.contains(placeholder));
    let kind = if has_placeholders {
        LauncherKind::Template
    } else {
        detect_launcher_kind(&program)?
    };
    Ok((program, options.to_vec(), kind))
}

/// Checks each candidate's `--version`, because another library's launcher would start every rank
/// as a singleton.
pub fn find_matching_launcher(
    library: &Library,
    allocation: &Allocation,
) -> Result<(PathBuf, LauncherKind)> {
    let (expected_kind, suffix) = match library.family {
        LibraryFamily::OpenMpi => (LauncherKind::OpenMpi, ".openmpi"),
        LibraryFamily::Mpich | LibraryFamily::Mvapich | LibraryFamily::IntelMpi => {
            (LauncherKind::Hydra, ".mpich")
        }
        LibraryFamily::CrayMpich | LibraryFamily::Other => (LauncherKind::Standard, ""),
    };
    let names = [format!("mpirun{suffix}"), "mpirun".into(), "mpiexec".into()];
    let library_programs = list_mpi_bin_directories()
        .into_iter()
        .cartesian_product(&names);
    let library_programs =
        library_programs.map(|(directory, name)| directory.join(name).into_os_string());
    let programs = library_programs.chain(names.iter().map(OsString::from));
    let srun = which::which("srun").ok();
    let srun = srun.filter(|_| allocation.scheduler_kind == Some(SchedulerKind::Slurm));
    for program in programs.filter_map(|name| which::which(name).ok()).unique() {
        let prefers_srun = expected_kind == LauncherKind::Standard && srun.is_some();
        if prefers_srun {
            break;
        }
        let kind = detect_launcher_kind(&program)?;
        // PALS starts the ranks of Cray MPICH, and of other builds of MPICH on Cray systems.
        if kind == expected_kind
            || (kind == LauncherKind::Pals && expected_kind != LauncherKind::OpenMpi)
        {
            return Ok((program, kind));
        }
    }
    srun.map(|srun| (srun, LauncherKind::Srun)).with_context(|| {
        format!("found no mpirun or mpiexec for {library}; put it on PATH, or set `launcher` in a site file")
    })
}

/// Lists the possible `bin` directories of the loaded MPI library and of the build's `MPICC`.
fn list_mpi_bin_directories() -> Vec<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mapped = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]));
    let library = mapped.map(Path::new).find(|path| {
        (path.file_name()).is_some_and(|name| name.as_encoded_bytes().starts_with(b"libmpi"))
    });
    let prefixes = library
        .into_iter()
        .flat_map(|path| path.ancestors().skip(2).take(2));
    let wrapper = option_env!("MPICC").and_then(|mpicc| Path::new(mpicc).parent());
    let directories = prefixes
        .map(|prefix| prefix.join("bin"))
        .chain(wrapper.map(PathBuf::from));
    directories
        .filter(|directory| directory.is_absolute())
        .collect()
}

fn detect_launcher_kind(program: &Path) -> Result<LauncherKind> {
    if program.file_name() == Some("srun".as_ref()) {
        return Ok(LauncherKind::Srun);
    }
    let output = CommandOutput::capture(
        Command::new(program).arg("--version"),
        Duration::from_secs(30),
    )?;
    let contains_any = |tokens: &[&str]| tokens.iter().any(|token| output.stdout.contains(token));
    Ok(if contains_any(&["Open MPI", "OpenRTE", "Spectrum MPI"]) {
        LauncherKind::OpenMpi
    } else if contains_any(&["HYDRA", "Intel(R) MPI"]) {
        LauncherKind::Hydra
    } else if contains_any(&["mpiexec version ", "mpirun version "]) {
        LauncherKind::Pals
    } else {
        LauncherKind::Standard
    })
}
