//! Benchmarks collectives and workloads on MPI ranks.
//!
//! The job runner writes a [`Launch`], starts `colltune worker` under the MPI launcher, and polls
//! the [`WorkerProgress`]. Only the worker needs the `mpi` feature.

pub mod blas;
pub mod energy;
mod estimate;
pub mod ga;
mod launch;
mod progress;
mod provenance;
mod tolerance;
#[cfg(feature = "mpi")]
mod worker;

pub use estimate::{ENERGY_WINDOW, estimate_memory_per_rank, estimate_seconds};
pub use launch::{Launch, needs_thread_multiple};
pub use progress::{WorkerProgress, WorkerStage};
pub use provenance::{HostProvenance, Provenance};
pub use tolerance::{MAX_RELATIVE_ERROR, compute_relative_error};
#[cfg(feature = "mpi")]
pub use worker::run_worker;
