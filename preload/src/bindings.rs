//! Intercepts a Fortran call by calling the MPI library's own binding.
//!
//! Only the binding can decode its compiler's array descriptors (`_f08ts`) and its sentinels. It
//! then calls either `MPI_*`, which the runtime defines, or `PMPI_*`, as Open MPI 6 does. The
//! binding's `PMPI_*` import is therefore redirected to `MPI_*`, but only for calls that came
//! through the runtime's entry point. The application's own Fortran `PMPI_*` calls still reach the
//! library.

use std::cell::Cell;
use std::ffi::c_void;

use crate::imports::LoadedObject;

thread_local! {
    /// Set from the runtime's Fortran entry point until the binding makes its C call.
    pub static IS_IN_BINDING: Cell<bool> = const { Cell::new(false) };
}

/// Installs replacements for the imports of the shared object that defines `binding`.
///
/// # Safety
/// That object stays loaded, and each replacement has the signature of its symbol.
pub unsafe fn redirect_imports(binding: *const c_void, replacements: [(&str, usize); 2]) {
    for (symbol, replacement) in replacements {
        // SAFETY: guaranteed by the caller.
        let result = unsafe {
            LoadedObject::from_address(binding)
                .and_then(|object| object.redirect_import(symbol, replacement))
        };
        if let Err(error) = result {
            // Other ranks may intercept this call, and would wait for this rank forever.
            eprintln!("colltune: cannot intercept {symbol} in the Fortran bindings: {error}");
            std::process::exit(1);
        }
    }
}

/// Expands to the `PMPI_` name of a C function and the address of its replacement.
macro_rules! define_replacement {
    ($c_name:expr, ($($parameter:ident)*)) => {{
        type MpiFunction = unsafe extern "C" fn($($parameter: $crate::Word),*) -> std::ffi::c_int;
        unsafe extern "C" fn dispatch($($parameter: $crate::Word),*) -> std::ffi::c_int {
            static TARGETS: std::sync::LazyLock<[Option<MpiFunction>; 2]> = std::sync::LazyLock::new(|| {
                // SAFETY: the names end in NUL, and MPI gives both functions this type.
                [concat!("P", $c_name, "\0"), concat!($c_name, "\0")].map(|name| unsafe {
                    let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast());
                    std::mem::transmute::<*mut std::ffi::c_void, Option<MpiFunction>>(address)
                })
            });
            let target = TARGETS[usize::from($crate::bindings::IS_IN_BINDING.replace(false))];
            // SAFETY: the binding's arguments are forwarded unchanged.
            unsafe { target.expect(concat!("the MPI library has no ", $c_name))($($parameter),*) }
        }
        (concat!("P", $c_name), dispatch as MpiFunction as usize)
    }};
}

/// Calls `$binding`, the library's Fortran routine for the C function `$c_name`. The expansion is
/// `unsafe`: the arguments must form a valid call.
macro_rules! call_binding {
    ($binding:ident, $c_name:expr, ($($parameter:ident)*), $error:ident) => {{
        static REDIRECTION: std::sync::Once = std::sync::Once::new();
        REDIRECTION.call_once(|| {
            // A binding of either count width may call the C function of the other.
            let replacements = [
                $crate::bindings::define_replacement!($c_name, ($($parameter)*)),
                $crate::bindings::define_replacement!(concat!($c_name, "_c"), ($($parameter)*)),
            ];
            $crate::bindings::redirect_imports($binding as *const std::ffi::c_void, replacements);
        });
        $crate::bindings::IS_IN_BINDING.set(true);
        $binding($($parameter,)* $error);
        $crate::bindings::IS_IN_BINDING.set(false);
    }};
}

pub(crate) use call_binding;
pub(crate) use define_replacement;
