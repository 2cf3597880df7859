//! The runtime, which dispatches a program's collectives according to a table.
//!
//! Rust programs use [`Tuned`]. Other programs reach [`interpose`] through the preload library. In
//! both cases all ranks select the same algorithm, from arguments that MPI requires to be equal.
//! Calls that the table does not cover go to the MPI library.

#[cfg(feature = "mpi")]
mod call_cache;
#[cfg(feature = "mpi")]
#[doc(hidden)]
pub mod channel;
#[cfg(feature = "mpi")]
#[doc(hidden)]
pub mod clock;
#[cfg(feature = "mpi")]
mod diagnostics;
#[cfg(feature = "mpi")]
#[doc(hidden)]
pub mod engine;
#[cfg(feature = "mpi")]
mod error;
#[cfg(feature = "mpi")]
#[doc(hidden)]
pub mod interpose;
#[doc(hidden)]
pub mod library;
#[cfg(feature = "mpi")]
mod policy;
#[cfg(feature = "mpi")]
#[doc(hidden)]
pub mod predict;
#[cfg(feature = "mpi")]
#[doc(hidden)]
pub mod preload;
#[cfg(feature = "mpi")]
mod selector;
#[cfg(feature = "mpi")]
mod settings;
#[doc(hidden)]
pub mod shared_objects;
#[doc(hidden)]
pub mod system;
#[cfg(feature = "mpi")]
mod tuned;

#[cfg(feature = "mpi")]
pub use error::Error;
#[cfg(feature = "mpi")]
pub use policy::Policy;
#[cfg(feature = "mpi")]
#[doc(hidden)]
pub use settings::RuntimeSettings;
#[cfg(feature = "mpi")]
pub use tuned::{Element, Tuned};

/// The prefix sums of reduce_scatter `counts`: each rank's block offset, followed by the total.
#[cfg(feature = "mpi")]
fn compute_block_offsets(counts: impl Iterator<Item = usize>) -> Vec<usize> {
    let ends = counts.scan(0, |sum: &mut usize, count| {
        *sum = sum.saturating_add(count);
        Some(*sum)
    });
    std::iter::once(0).chain(ends).collect()
}
