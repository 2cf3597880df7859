//! Runs a collective on scratch buffers, for trial calls and stack sampling.

use std::ffi::c_int;

use anyhow::{Context, Result};
use mpi::ffi;
use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::traits::AsRaw;

use crate::collectives::collective::Collective;

/// A collective call on `MPI_UINT8_T` data. The root is chosen so that rank 0 always blocks on
/// another rank.
pub struct ScratchCall {
    collective: Collective,
    count: c_int,
    /// The `recvcounts` argument of `MPI_Reduce_scatter`.
    receive_counts: Vec<c_int>,
    send_buffer: Vec<u8>,
    receive_buffer: Vec<u8>,
}

impl ScratchCall {
    /// `bytes` follows the convention of [`Cell::bytes`](crate::model::results::Cell::bytes).
    pub fn new(collective: Collective, rank_count: usize, bytes: usize) -> Result<Self> {
        let buffer_bytes =
            super::compute_buffer_bytes(collective, rank_count as u32, bytes as u64) as usize;
        let get_receive_count =
            |rank| (bytes / rank_count + usize::from(rank < bytes % rank_count)) as c_int;
        Ok(Self {
            collective,
            count: bytes
                .try_into()
                .context("the message size exceeds the range of a C int")?,
            receive_counts: (0..rank_count).map(get_receive_count).collect(),
            send_buffer: vec![0; buffer_bytes],
            receive_buffer: vec![0; buffer_bytes],
        })
    }

    /// Makes the call, and returns MPI's error code.
    pub fn run(&mut self, communicator: &SimpleCommunicator) -> c_int {
        assert_eq!(communicator.size() as usize, self.receive_counts.len());
        let (send, receive) = (
            self.send_buffer.as_ptr().cast(),
            self.receive_buffer.as_mut_ptr().cast(),
        );
        let (count, last_rank, comm) = (self.count, communicator.size() - 1, communicator.as_raw());
        // SAFETY: `new` sized both buffers for this collective and rank count, and the assertion
        // above checks the rank count.
        unsafe {
            let (datatype, op) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_BOR);
            match self.collective {
                Collective::Allreduce => {
                    ffi::MPI_Allreduce(send, receive, count, datatype, op, comm)
                }
                Collective::Reduce => ffi::MPI_Reduce(send, receive, count, datatype, op, 0, comm),
                Collective::Bcast => ffi::MPI_Bcast(receive, count, datatype, last_rank, comm),
                Collective::Allgather => {
                    ffi::MPI_Allgather(send, count, datatype, receive, count, datatype, comm)
                }
                Collective::ReduceScatter => ffi::MPI_Reduce_scatter(
                    send,
                    receive,
                    self.receive_counts.as_ptr(),
                    datatype,
                    op,
                    comm,
                ),
                Collective::ReduceScatterBlock => {
                    ffi::MPI_Reduce_scatter_block(send, receive, count, datatype, op, comm)
                }
                Collective::Alltoall => {
                    ffi::MPI_Alltoall(send, count, datatype, receive, count, datatype, comm)
                }
                Collective::Gather => {
                    ffi::MPI_Gather(send, count, datatype, receive, count, datatype, 0, comm)
                }
                Collective::Scatter => ffi::MPI_Scatter(
                    send, count, datatype, receive, count, datatype, last_rank, comm,
                ),
                Collective::Barrier => ffi::MPI_Barrier(comm),
            }
        }
    }
}

/// Sets `MPI_ERRORS_RETURN`, so that a failed call returns its error code instead of aborting.
pub fn set_errors_return(communicator: &SimpleCommunicator) {
    // SAFETY: the communicator handle is valid, and the error handler is predefined.
    unsafe { ffi::MPI_Comm_set_errhandler(communicator.as_raw(), ffi::RSMPI_ERRORS_RETURN) };
}
