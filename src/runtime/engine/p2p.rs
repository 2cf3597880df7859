//! The inter-node transport, on non-blocking MPI point-to-point calls.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use mpi::ffi::{self, MPI_Request};

use super::handles::{BYTE, with_byte_datatype};
use crate::runtime::channel::{Channel, TransferKind};
use crate::runtime::diagnostics::print_diagnostic;

/// The transfers in flight, each identified by the index of its action.
pub struct P2pTransport {
    pub channel: Channel,
    /// A running hash of all call IDs, used as the message key. After one mismatch, two ranks match
    /// no further messages, so a stale message is never received by a later call.
    pub digest: u64,
    requests: Vec<MPI_Request>,
    /// Parallel to `requests`.
    transfers: Vec<PendingTransfer>,
    completed_indices: Vec<c_int>,
}

struct PendingTransfer {
    action_index: usize,
    /// `None` for a send.
    source: Option<usize>,
}

impl P2pTransport {
    pub fn new(channel: Channel) -> Self {
        Self {
            channel,
            digest: 0,
            requests: Vec::new(),
            transfers: Vec::new(),
            completed_indices: Vec::new(),
        }
    }

    pub fn has_pending_transfers(&self) -> bool {
        !self.requests.is_empty()
    }

    /// # Safety
    /// `data` holds `bytes` bytes, which are not accessed until [`Self::poll`] reports completion.
    pub unsafe fn start_transfer(
        &mut self,
        action_index: usize,
        kind: TransferKind,
        peer: usize,
        data: *mut u8,
        bytes: usize,
    ) {
        // SAFETY: guaranteed by the caller.
        let request = with_byte_datatype(bytes, BYTE, |count, datatype| unsafe {
            self.channel
                .start_keyed_transfer(kind, peer, self.digest, data, count, datatype)
        });
        self.requests.push(request);
        let source = matches!(kind, TransferKind::Receive).then_some(peer);
        self.transfers.push(PendingTransfer {
            action_index,
            source,
        });
    }

    /// Calls `on_complete` with the action index of each completed transfer. At least one transfer
    /// must be in flight.
    pub fn poll(&mut self, mut on_complete: impl FnMut(usize)) {
        let (request_count, mut count) = (self.requests.len(), 0);
        self.completed_indices.resize(request_count, 0);
        // SAFETY: both arrays have `request_count` entries.
        unsafe {
            ffi::PMPI_Testsome(
                request_count as c_int,
                self.requests.as_mut_ptr(),
                &mut count,
                self.completed_indices.as_mut_ptr(),
                ffi::RSMPI_STATUSES_IGNORE,
            )
        };
        let completed_indices = &mut self.completed_indices[..count as usize];
        completed_indices.sort_unstable();
        for &index in completed_indices.iter().rev() {
            self.requests.swap_remove(index as usize);
            on_complete(self.transfers.swap_remove(index as usize).action_index);
        }
    }

    /// Finds a rank that has sent a message of another call instead of the expected one.
    pub fn find_mismatched_sender(&mut self) -> Option<usize> {
        let mut pending = self.transfers.iter().zip(&mut self.requests);
        pending.find_map(|(transfer, request)| {
            // MPI messages are non-overtaking, so the expected one has matched or never will.
            transfer.source.filter(|&source| {
                self.channel.has_message_with_other_key(source, self.digest)
                    && cancel_if_unmatched(request)
            })
        })
    }

    /// Whether any rank has sent a message of another call. A rank that is ahead may do so legally.
    pub fn has_message_from_other_call(&self) -> bool {
        (0..self.channel.rank_count())
            .any(|peer| self.channel.has_message_with_other_key(peer, self.digest))
    }

    /// Aborts the process if MPI may still access the buffers of a call that is unwinding.
    pub fn abort_if_pending(&self) {
        if self.has_pending_transfers() {
            print_diagnostic("a collective panicked with transfers in flight; aborting");
            std::process::abort();
        }
    }
}

/// Returns whether the receive was canceled. One that has matched completes instead.
fn cancel_if_unmatched(request: &mut MPI_Request) -> bool {
    let (mut is_complete, mut is_canceled) = (0, 0);
    let mut status = MaybeUninit::<ffi::MPI_Status>::zeroed();
    // SAFETY: the request is valid, and none of these calls frees it.
    unsafe {
        ffi::PMPI_Cancel(request);
        while is_complete == 0 {
            ffi::PMPI_Request_get_status(*request, &mut is_complete, status.as_mut_ptr());
        }
        ffi::PMPI_Test_cancelled(status.as_ptr(), &mut is_canceled);
    }
    is_canceled != 0
}
