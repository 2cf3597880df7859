//! Describes MPI libraries: their identity, their algorithms with preconditions, and the variables
//! that select those algorithms.

mod algorithm_name;
mod constraints;
mod environment;
mod identity;
pub mod intel;
pub mod mpich;
pub mod openmpi;

pub use algorithm_name::{LibraryAlgorithm, LibraryParameter, normalize_name};
pub use constraints::{CallProperties, LibraryAlgorithmInfo, Precondition};
pub use environment::TuningEnvironment;
#[cfg(feature = "mpi")]
pub use identity::get_linked_library;
pub use identity::{Library, LibraryFamily, LibraryVersion};

/// The pseudo-algorithm that runs the library's built-in rules, with HAN or the device layer
/// disabled.
pub const AUTO: &str = "auto";
