//! Maps an address to the executable or shared library that contains it.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The executable or shared library that contains an address.
pub struct MappedObject {
    pub path: PathBuf,
    pub base: usize,
    /// The exported symbol at exactly that address, if any.
    pub symbol: String,
}

pub fn find_loaded_object(address: usize) -> Option<MappedObject> {
    // SAFETY: `dladdr` accepts any address. Its strings are valid while the object is loaded, and
    // are copied immediately. `dli_sname` is read only if `dli_saddr` matched.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address as *const _, &mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        let is_exported = info.dli_saddr as usize == address;
        let symbol = is_exported.then(|| CStr::from_ptr(info.dli_sname).to_string_lossy());
        Some(MappedObject {
            path: OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into(),
            base: info.dli_fbase as usize,
            symbol: symbol.unwrap_or_default().into_owned(),
        })
    }
}
