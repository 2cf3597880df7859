//! Symbol lookup in the shared objects that the process has loaded.

use std::ffi::{CStr, CString, c_int, c_void};

use itertools::Itertools;

use crate::runtime::shared_objects::find_loaded_object;

/// Calls `visit` for each loaded object, until it returns false.
fn for_each_object<F: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn forward<F: FnMut(&libc::dl_phdr_info) -> bool>(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record and the pointer to `visit` below.
        c_int::from(!unsafe { (*visit.cast::<F>())(&*info) })
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(forward::<F>), (&raw mut visit).cast()) };
}

/// The number of objects loaded since the process started.
pub fn get_load_count() -> u64 {
    let mut count = 0;
    for_each_object(|info| {
        count = info.dlpi_adds;
        false
    });
    count
}

/// The paths of the loaded objects. The executable's path is empty.
pub fn list_loaded_objects() -> Vec<CString> {
    let mut paths = Vec::new();
    for_each_object(|info| {
        // SAFETY: the loader's names are C strings.
        paths.push(unsafe { CStr::from_ptr(info.dlpi_name) }.to_owned());
        true
    });
    paths
}

/// Finds a symbol in a loaded object or its dependencies. If found, the object stays loaded.
pub fn find_symbol_in_object(object: &CStr, symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: with RTLD_NOLOAD no code is loaded or run.
    unsafe {
        let handle = libc::dlopen(object.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        let address = libc::dlsym(handle, symbol.as_ptr());
        if address.is_null() {
            libc::dlclose(handle);
        }
        (!address.is_null()).then_some(address)
    }
}

/// The distinct files that define `symbol`.
pub fn find_defining_libraries(symbol: &CStr) -> Vec<String> {
    list_definitions(symbol)
        .filter_map(find_containing_file)
        .unique()
        .collect()
}

/// The definition of `symbol` that the runtime interposes on. It may be outside the global scope,
/// like the Fortran bindings that a Python extension loads.
pub fn find_next_symbol(symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: `symbol` is a C string, and the lookup has no side effects.
    let global = unsafe { libc::dlsym(libc::RTLD_NEXT, symbol.as_ptr()) };
    (!global.is_null()).then_some(global).or_else(|| {
        let runtime_file = get_runtime_file();
        list_definitions(symbol).find(|&address| find_containing_file(address) != runtime_file)
    })
}

/// The file whose definition of `symbol` takes precedence over the runtime's, if any.
pub fn find_override(symbol: &str) -> Option<String> {
    const RTLD_DL_SYMENT: c_int = 1;
    const SHN_UNDEF: u16 = 0;
    let symbol = CString::new(symbol).ok()?;
    // SAFETY: both calls are lookups, all-zero bytes are a valid `Dl_info`, and the loader owns
    // `entry`.
    let (address, entry) = unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr());
        let (mut info, mut entry) = (std::mem::zeroed(), std::ptr::null_mut());
        libc::dladdr1(address, &mut info, &mut entry, RTLD_DL_SYMENT);
        (address, entry.cast::<libc::Elf64_Sym>().as_ref()?)
    };
    // A position-dependent executable that takes a function's address has only a PLT stub for it.
    find_containing_file(address)
        .filter(|file| entry.st_shndx != SHN_UNDEF && Some(file) != get_runtime_file().as_ref())
}

fn get_runtime_file() -> Option<String> {
    find_containing_file(find_containing_file as *mut c_void)
}

fn list_definitions(symbol: &CStr) -> impl Iterator<Item = *mut c_void> {
    let objects = list_loaded_objects().into_iter();
    objects.filter_map(|object| find_symbol_in_object(&object, symbol))
}

fn find_containing_file(address: *mut c_void) -> Option<String> {
    find_loaded_object(address as usize).map(|object| object.path.display().to_string())
}
