//! Communicators that only colltune uses.

use anyhow::{Context, Result};
use mpi::ffi::{self, MPI_Comm};

use super::allgather_with_pmpi;

/// An owned duplicate of a communicator, invisible to the application.
pub struct PrivateComm(MPI_Comm);

// SAFETY: MPI handles are not bound to a thread.
unsafe impl Send for PrivateComm {}
// SAFETY: a shared reference exposes only the handle.
unsafe impl Sync for PrivateComm {}

impl PrivateComm {
    /// Collective. Returns `None` if the library is out of context IDs.
    ///
    /// # Safety
    /// `comm` is a valid intra-communicator.
    pub unsafe fn new(comm: MPI_Comm) -> Option<Self> {
        // SAFETY: the handles are valid, and the application's error handler is restored.
        unsafe {
            let (mut handler, mut duplicate) = (ffi::RSMPI_ERRORS_RETURN, ffi::RSMPI_COMM_NULL);
            ffi::PMPI_Comm_get_errhandler(comm, &mut handler);
            ffi::PMPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN);
            // Unlike `MPI_Comm_dup`, a split runs none of the application's attribute callbacks.
            let error = ffi::PMPI_Comm_split(comm, 0, 0, &mut duplicate);
            ffi::PMPI_Comm_set_errhandler(comm, handler);
            ffi::PMPI_Errhandler_free(&mut handler);
            (error == 0).then(|| {
                ffi::PMPI_Comm_set_errhandler(duplicate, ffi::RSMPI_ERRORS_ARE_FATAL);
                Self(duplicate)
            })
        }
    }

    /// As [`PrivateComm::new`], but fails on all ranks or on none.
    pub(super) unsafe fn create_on_all_ranks(comm: MPI_Comm) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        let (duplicate, success_flags) = unsafe {
            let duplicate = Self::new(comm);
            let (_, success_flags) = allgather_with_pmpi(comm, u8::from(duplicate.is_some()));
            (duplicate, success_flags)
        };
        (duplicate.filter(|_| !success_flags.contains(&0)))
            .context("MPI_Comm_split failed for the internal communicator; the MPI library may be out of context IDs")
    }

    pub fn as_raw(&self) -> MPI_Comm {
        self.0
    }
}

impl Drop for PrivateComm {
    fn drop(&mut self) {
        let mut is_finalized = 0;
        // SAFETY: `self` owns the communicator, which is not used after `MPI_Finalize`.
        unsafe {
            ffi::PMPI_Finalized(&mut is_finalized);
            if is_finalized == 0 {
                ffi::PMPI_Comm_free(&mut self.0);
            }
        }
    }
}
