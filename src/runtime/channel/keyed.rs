//! Keyed messages, which match only if sender and receiver use the same key. The key selects the
//! tag.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;
use std::sync::LazyLock;

use mpi::ffi::{self, MPI_Request};

use super::{Channel, TransferKind};
use crate::runtime::engine::handles::{ANY_TAG, TAG_UB};

/// Lower tags, the only ones that MPI guarantees, are for unkeyed messages.
const FIRST_KEYED_TAG: c_int = 1 << 15;
/// The number of channels per process that get a tag range. Further channels ignore keys.
const MAX_KEYED_CHANNELS: c_int = 128;

/// At least 2^15 with the transports of Open MPI and MPICH.
static TAGS_PER_CHANNEL: LazyLock<c_int> = LazyLock::new(|| {
    let (mut value, mut found) = (ptr::null_mut::<c_int>(), 0);
    // SAFETY: MPI is initialized while a channel is in use, and `MPI_TAG_UB` is a pointer to an
    // `int`.
    let upper_bound = unsafe {
        let address = (&raw mut value).cast();
        ffi::PMPI_Comm_get_attr(ffi::RSMPI_COMM_WORLD, TAG_UB, address, &mut found);
        if found == 0 { 0 } else { *value }
    };
    (upper_bound - FIRST_KEYED_TAG).max(0) / MAX_KEYED_CHANNELS
});

impl Channel {
    /// [`Channel::start_transfer`] with a tag derived from the high bits of `key`.
    ///
    /// # Safety
    /// As for [`Channel::start_transfer`].
    pub unsafe fn start_keyed_transfer(
        &self,
        kind: TransferKind,
        peer: usize,
        key: u64,
        data: *mut u8,
        count: c_int,
        datatype: ffi::MPI_Datatype,
    ) -> MPI_Request {
        let tag = select_tag(
            self.get_keyed_tag_range(self.get_receiver_rank(kind, peer)),
            key,
        );
        // SAFETY: guaranteed by the caller.
        unsafe { self.start_tagged_transfer(kind, peer, tag, data, count, datatype) }
    }

    /// Whether the first unmatched message from `peer` belongs to this channel but has another key.
    pub fn has_message_with_other_key(&self, peer: usize, key: u64) -> bool {
        let (mut found, mut status) = (0, MaybeUninit::<ffi::MPI_Status>::zeroed());
        let source = self.endpoints[peer].rank;
        // SAFETY: the communicator is valid, and all-zero bytes are a valid `MPI_Status`.
        let tag = unsafe {
            ffi::PMPI_Iprobe(source, ANY_TAG, self.comm, &mut found, status.as_mut_ptr());
            status.assume_init().MPI_TAG
        };
        let tags = self.get_keyed_tag_range(self.rank);
        found != 0 && tags.contains(&tag) && tag != select_tag(tags, key)
    }

    fn get_keyed_tag_range(&self, receiver: usize) -> Range<c_int> {
        let (base_tag, tag_count) = (self.endpoints[receiver].tag, *TAGS_PER_CHANNEL);
        if base_tag >= MAX_KEYED_CHANNELS || tag_count == 0 {
            return base_tag..base_tag + 1;
        }
        let first_tag = FIRST_KEYED_TAG + base_tag * tag_count;
        first_tag..first_tag + tag_count
    }
}

fn select_tag(tags: Range<c_int>, key: u64) -> c_int {
    tags.start + (((key >> 32) * tags.len() as u64) >> 32) as c_int
}
