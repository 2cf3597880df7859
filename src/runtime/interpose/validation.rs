//! Detects calls that the MPI library rejects without communicating.
//!
//! They are forwarded to the library, which reports its own error class and message. They do not
//! advance the call sequence number, so, as without the runtime, the other ranks need not make such
//! a call, and a corrected call matches theirs.

use std::mem::ManuallyDrop;

use mpi::ffi::{self, MPI_Comm};
use mpi::raw::FromRaw;
use mpi::topology::SimpleCommunicator;

use super::arguments::{CollectiveArguments, CommPosition, TypedBuffer};
use super::{process, staging};
use crate::collectives::collective::Collective;
use crate::collectives::reduction::{Datatype, Op};
use crate::runtime::engine::{LibraryCall, Operation, handles};

/// [`is_rejected`] for a communicator that may have no runtime state yet.
///
/// # Safety
/// As for [`is_rejected`]; `comm` is valid or null.
pub unsafe fn is_rejected_on_comm(arguments: &CollectiveArguments, comm: MPI_Comm) -> bool {
    let (mut is_inter, mut rank, mut rank_count) = (0, 0, 0);
    // SAFETY: the caller guarantees `comm`, and MPI is initialized.
    unsafe {
        if comm == ffi::RSMPI_COMM_NULL || process::get_world_rank().is_none() {
            return false;
        }
        ffi::PMPI_Comm_test_inter(comm, &mut is_inter);
        ffi::PMPI_Comm_rank(comm, &mut rank);
        ffi::PMPI_Comm_size(comm, &mut rank_count);
        let position = CommPosition {
            rank: rank as usize,
            rank_count: rank_count as usize,
        };
        is_inter == 0 && rank_count > 1 && is_rejected(arguments, position)
    }
}

/// # Safety
/// The datatypes that are significant at `position` and the receive counts are valid or null.
pub unsafe fn is_rejected(arguments: &CollectiveArguments, position: CommPosition) -> bool {
    if !(0..position.rank_count).contains(&(arguments.root as usize)) {
        return true;
    }
    // SAFETY: guaranteed by the caller.
    unsafe {
        (arguments.list_significant_buffers(position)).any(|buffer| !is_valid_buffer(buffer))
            || arguments.is_aliased(arguments.compute_alias_offset(position))
                && rejects_aliasing(arguments.collective, arguments.receive.count > 1)
    }
}

unsafe fn is_valid_buffer(buffer: TypedBuffer) -> bool {
    let TypedBuffer {
        data,
        count,
        datatype,
    } = buffer;
    // SAFETY: reads a predefined MPI handle.
    let is_null_type = datatype == unsafe { ffi::RSMPI_DATATYPE_NULL };
    if count < 0 || is_null_type || count > 0 && data == handles::IN_PLACE {
        return false;
    }
    if handles::classify_datatype(datatype).is_some() {
        return count == 0 || !data.is_null();
    }
    // Only the library knows whether a datatype is committed, and whether it is valid with
    // `MPI_BOTTOM`.
    // SAFETY: a send to `MPI_PROC_NULL` reads no data.
    staging::library_accepts(|comm| unsafe {
        ffi::PMPI_Send(
            data,
            count.min(1) as _,
            datatype,
            ffi::RSMPI_PROC_NULL,
            0,
            comm,
        )
    })
}

/// Libraries differ in which calls with aliased buffers they tolerate, so this makes a trial call.
fn rejects_aliasing(collective: Collective, has_several_elements: bool) -> bool {
    let operation = Operation {
        collective,
        count: 1 + usize::from(has_several_elements),
        datatype: Datatype::Int32,
        op: Op::Sum,
        root: 0,
        in_place: false,
    };
    let mut buffer = [0i32; 2];
    let data = buffer.as_mut_ptr().cast();
    // SAFETY: the communicator is valid and is not freed here. It has one rank, for which the buffer
    // is long enough.
    !staging::library_accepts(|comm| unsafe {
        let comm = ManuallyDrop::new(SimpleCommunicator::from_raw(comm));
        let call = LibraryCall::new(&*comm, &operation, None).expect("the operation is valid");
        call.execute::<false>(data, data)
    })
}
