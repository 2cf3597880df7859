//! Finds the shared objects that define MPI's functions in this process.

use std::ffi::{CStr, CString};
use std::path::PathBuf;

use crate::collectives::collective::Collective;
use crate::runtime::shared_objects::find_loaded_object;

/// The library that intercepts `collective` through the MPI profiling interface, if any. colltune's
/// own runtime is excluded, because `default` means the time without it.
pub fn find_interposer(collective: Collective) -> Option<PathBuf> {
    let mut name = collective.to_string();
    name[..1].make_ascii_uppercase();
    let path = find_defining_file(&CString::new(format!("MPI_{name}")).ok()?)?;
    let excluded = [
        find_mpi_library(),
        find_defining_file(c"colltune_runtime_begin"),
    ];
    (!excluded.iter().flatten().any(|other| *other == path)).then_some(path)
}

pub(super) fn find_mpi_library() -> Option<PathBuf> {
    find_defining_file(c"PMPI_Get_library_version")
}

fn find_defining_file(symbol: &CStr) -> Option<PathBuf> {
    // SAFETY: `symbol` is a C string, and the lookup has no side effects.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()) };
    Some(find_loaded_object(address as usize)?.path)
}
