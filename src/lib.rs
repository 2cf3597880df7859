//! Finds the fastest MPI collective algorithm for each layout, message size and arrival pattern,
//! and makes programs use it.
//!
//! The API for programs is `runtime::Tuned`, with the types of its arguments. The hidden modules are
//! public only for the preload library, tests and benchmarks, and may change in any release.

// The layers, from the bottom up. Each uses only the ones before it.
#[doc(hidden)]
pub mod util;

#[doc(hidden)]
pub mod collectives;

pub mod runtime;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod model;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod harness;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod tuning;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

#[cfg(all(test, feature = "cli"))]
mod format_tests;

#[doc(inline)]
pub use collectives::{collective, reduction};

/// The description of a call, for [`runtime::Tuned::prepare`].
#[cfg(feature = "mpi")]
pub mod engine {
    #[doc(inline)]
    pub use crate::runtime::engine::Operation;
}
