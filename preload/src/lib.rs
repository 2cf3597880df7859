//! The `LD_PRELOAD` library: MPI entry points that interpose on those of the MPI library.
//!
//! Each entry point passes its arguments to [`colltune::runtime::interpose`], with a closure that
//! calls the library's implementation. The `PMPI_*` collectives are not interposed, so other tools
//! can still use them. Each function has the contract of the MPI function of the same name.

#![allow(non_snake_case, clippy::too_many_arguments)]

mod bindings;
mod c;
mod fortran;
mod imports;
mod lifecycle;
mod passthrough;
mod progress_hints;

/// Every C argument is an integer, a handle or a pointer, so it occupies one register or stack
/// slot.
type Word = usize;

/// Looks up the next definition of the symbol `$name`, as an `Option<$function>`.
macro_rules! next_symbol {
    ($name:expr, $function:ty) => {{
        static NEXT: std::sync::LazyLock<Option<$function>> = std::sync::LazyLock::new(|| {
            let name = std::ffi::CStr::from_bytes_with_nul(concat!($name, "\0").as_bytes()).ok()?;
            let address = colltune::runtime::interpose::find_next_symbol(name)?;
            // SAFETY: the MPI standard specifies this signature.
            Some(unsafe { std::mem::transmute::<*mut std::ffi::c_void, $function>(address) })
        });
        *NEXT
    }};
}

use next_symbol;
