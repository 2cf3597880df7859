//! Loads a BLAS shared library at run time.

use std::ffi::{CStr, c_char};

use anyhow::{Context, Result};
use libloading::Library;

/// Tried in order if no library is configured.
const DEFAULT_LIBRARY_NAMES: [&str; 3] = ["libblas.so.3", "libopenblas.so.0", "libmkl_rt.so"];

const SET_THREAD_COUNT_SYMBOLS: [&str; 5] = [
    "openblas_set_num_threads",
    "MKL_Set_Num_Threads",
    "bli_thread_set_num_threads",
    "flexiblas_set_num_threads",
    "omp_set_num_threads",
];

pub struct BlasLibrary {
    /// Never unloaded, because its worker threads may still be running.
    library: &'static Library,
    /// The library name, followed by OpenBLAS's configuration string if there is one.
    pub description: String,
}

impl BlasLibrary {
    pub fn load(name: Option<&str>, thread_count: usize) -> Result<Self> {
        let open_library = |name: &str| {
            // SAFETY: the initializers of a BLAS library have no preconditions.
            unsafe { Library::new(name) }.map(|library| (name.to_owned(), library))
        };
        let (description, library) = match name {
            Some(name) => open_library(name)
                .with_context(|| format!("cannot load the BLAS library {name}"))?,
            None => (DEFAULT_LIBRARY_NAMES
                .iter()
                .find_map(|name| open_library(name).ok()))
            .context(
                "no BLAS library was found; install one (Debian: libopenblas0), or set it with the \
                 site's `blas` key or COLLTUNE_BLAS",
            )?,
        };
        let mut blas = Self {
            library: Box::leak(Box::new(library)),
            description,
        };
        // SAFETY: each setter takes one integer in a register; those that take 32 bits read its low
        // half. `openblas_get_config` returns a static C string.
        unsafe {
            for symbol_name in SET_THREAD_COUNT_SYMBOLS {
                if let Some(set_thread_count) =
                    blas.find_symbol::<unsafe extern "C" fn(i64)>(symbol_name)
                {
                    set_thread_count(thread_count as i64);
                }
            }
            type GetConfig = unsafe extern "C" fn() -> *const c_char;
            if let Some(get_config) = blas.find_symbol::<GetConfig>("openblas_get_config") {
                blas.description +=
                    &format!(" ({})", CStr::from_ptr(get_config()).to_string_lossy());
            }
        }
        Ok(blas)
    }

    /// # Safety
    /// `F` must be the type of the function.
    pub(super) unsafe fn find_symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller guarantees the type `F`, and the library is never unloaded.
        unsafe { self.library.get::<F>(name).ok().map(|symbol| *symbol) }
    }
}
