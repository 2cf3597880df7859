//! Extracts MPICH's built-in selection tree, a JSON string, from the installed shared library.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::runtime::library::Library;
use crate::runtime::shared_objects::find_loaded_object;
use crate::tuning::export::ExportFormat;

/// The names under which MPICH and its derivatives are installed.
const LIBRARY_FILE_NAMES: &[&str] = &[
    "libmpich.so.12",
    "libmpi.so.12",
    "libmpi_cray.so.12",
    "libmpi.so",
];

/// An upper bound on `MPI_MAX_LIBRARY_VERSION_STRING`.
const MAX_BANNER_BYTES: usize = 8192;

pub struct BuiltinRules {
    pub tree: Map<String, Value>,
}

impl BuiltinRules {
    /// Loads a library that matches `format`, from `file` or else from the dynamic loader's search
    /// path, and narrows `format` to its release. Returns an error only if `file` is given and
    /// unusable.
    pub fn find(format: &mut ExportFormat, file: Option<&Path>) -> Result<Option<Self>> {
        let found = match file {
            Some(file) => Some(
                Self::load(std::path::absolute(file)?.as_os_str(), format).with_context(|| {
                    format!("cannot read built-in rules from {}", file.display())
                })?,
            ),
            None => {
                (LIBRARY_FILE_NAMES.iter()).find_map(|name| Self::load(name.as_ref(), format).ok())
            }
        };
        Ok(found.map(|(library, builtin_rules)| {
            *format = ExportFormat::Mpi(library);
            builtin_rules
        }))
    }

    fn load(name: &OsStr, format: &ExportFormat) -> Result<(Library, Self)> {
        ensure!(
            format.is_mpich(),
            "the format {format} does not use built-in rules"
        );
        let (library, path) = identify_library(name)?;
        ensure!(
            format.includes(&library),
            "the library is {library}, not {format}"
        );
        let tree = extract_selection_tree(&std::fs::read(path)?)
            .context("the library contains no selection tree")?;
        Ok((library, Self { tree }))
    }
}

fn identify_library(name: &OsStr) -> Result<(Library, PathBuf)> {
    type GetVersion = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
    let mut banner = vec![0u8; MAX_BANNER_BYTES + 1];
    // SAFETY: the MPI standard defines this signature and allows the call before `MPI_Init`.
    // `banner` is longer than `MPI_MAX_LIBRARY_VERSION_STRING`. The library is never unloaded,
    // because its dependencies may start threads.
    let address = unsafe {
        let loaded = std::mem::ManuallyDrop::new(libloading::Library::new(name)?);
        let get_version = *loaded.get::<GetVersion>("PMPI_Get_library_version")?;
        get_version(banner.as_mut_ptr().cast(), &mut 0);
        get_version as usize
    };
    let library = Library::from_banner(&CStr::from_bytes_until_nul(&banner)?.to_string_lossy());
    Ok((
        library,
        find_loaded_object(address)
            .context("dladdr found no path for the library")?
            .path,
    ))
}

/// The binary also contains the device layers' trees; only the generic tree names `MPIR_*`
/// algorithms.
fn extract_selection_tree(binary: &[u8]) -> Option<Map<String, Value>> {
    let strings = binary
        .split(|&byte| byte == 0)
        .filter(|text| text.starts_with(b"{"));
    (strings.filter_map(|text| str::from_utf8(text).ok()))
        .filter(|text| text.contains("algorithm=MPIR_Allreduce_intra"))
        .find_map(|text| serde_json::from_str(text).ok())
}
