//! Private communication channels, whose messages never match those of the application.
//!
//! Open MPI constructs one communicator at a time, so creating one in the middle of a program can
//! deadlock with the application's pending `MPI_Comm_idup`. When colltune sees MPI initialization,
//! all channels therefore share one duplicate of `MPI_COMM_WORLD` and use distinct tags.
//!
//! All calls use `PMPI_*`, so profilers and the preload library do not intercept them.

mod keyed;
mod messages;
mod private;

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
pub use messages::RequestSet;
use mpi::ffi::{self, MPI_Comm, MPI_Request};
use mpi::topology::Communicator;
pub use private::PrivateComm;

/// Never sent. Probing for it drives the library's progress engine.
const UNUSED_TAG: c_int = 32749;

static WORLD_DUPLICATE: OnceLock<Option<PrivateComm>> = OnceLock::new();

/// Collective over `MPI_COMM_WORLD`: creates the communicator that later channels share.
///
/// # Safety
/// MPI is initialized, and no later channel has ranks outside `MPI_COMM_WORLD`.
pub unsafe fn duplicate_world() {
    // SAFETY: guaranteed by the caller.
    WORLD_DUPLICATE.get_or_init(|| unsafe { PrivateComm::new(ffi::RSMPI_COMM_WORLD) });
}

fn get_world_duplicate() -> Option<MPI_Comm> {
    WORLD_DUPLICATE.get()?.as_ref().map(PrivateComm::as_raw)
}

/// The MPI rank and tag at which one process receives a channel's messages.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Endpoint {
    rank: c_int,
    tag: c_int,
}

/// Reserves a receive tag that is unique among the channels of this process.
struct TagGuard(c_int);

impl TagGuard {
    fn allocate() -> Self {
        let mut allocated_tags = Self::lock_allocated_tags();
        let mut tag = 0;
        while !allocated_tags.insert(tag) {
            tag += 1;
        }
        Self(tag)
    }

    /// The endpoint's rank is that in the world duplicate, or negative if there is no duplicate.
    fn make_endpoint(&self) -> Endpoint {
        let mut rank = -1;
        if let Some(duplicate) = get_world_duplicate() {
            // SAFETY: the duplicate is never freed.
            unsafe { ffi::PMPI_Comm_rank(duplicate, &mut rank) };
        }
        Endpoint { rank, tag: self.0 }
    }

    fn lock_allocated_tags() -> MutexGuard<'static, BTreeSet<c_int>> {
        static ALLOCATED_TAGS: Mutex<BTreeSet<c_int>> = Mutex::new(BTreeSet::new());
        ALLOCATED_TAGS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for TagGuard {
    fn drop(&mut self) {
        Self::lock_allocated_tags().remove(&self.0);
    }
}

#[derive(Clone, Copy, Debug)]
pub enum TransferKind {
    Receive,
    Send,
}

/// Point-to-point messaging among the ranks of a communicator, which the channel may outlive.
/// Messages between two ranks match in the order in which they were started.
pub struct Channel {
    comm: MPI_Comm,
    rank: usize,
    endpoints: Vec<Endpoint>,
    _tag: TagGuard,
    _private_comm: Option<PrivateComm>,
}

// SAFETY: MPI handles are not bound to a thread.
unsafe impl Send for Channel {}

impl Channel {
    /// Collective over an intra-communicator. Fails on all ranks or on none.
    pub fn new(comm: &impl Communicator) -> Result<Self> {
        ensure!(
            !comm.test_inter(),
            "cannot create a channel on an inter-communicator"
        );
        // SAFETY: the borrow keeps the communicator valid.
        unsafe { Self::from_raw(comm.as_raw(), true) }
    }

    /// Without `needs_communicator`, the channel may only be used for [`Channel::make_progress`].
    ///
    /// # Safety
    /// `comm` is a valid intra-communicator.
    pub unsafe fn from_raw(comm: MPI_Comm, needs_communicator: bool) -> Result<Self> {
        let tag = TagGuard::allocate();
        // SAFETY: guaranteed by the caller.
        let (rank, mut endpoints) = unsafe { allgather_with_pmpi(comm, tag.make_endpoint()) };
        let mut private_comm = None;
        let comm = match get_world_duplicate() {
            Some(duplicate) if endpoints.iter().all(|endpoint| endpoint.rank >= 0) => duplicate,
            _ if needs_communicator => {
                (endpoints.iter_mut().zip(0..)).for_each(|(endpoint, rank)| endpoint.rank = rank);
                // SAFETY: guaranteed by the caller.
                private_comm
                    .insert(unsafe { PrivateComm::create_on_all_ranks(comm) }?)
                    .as_raw()
            }
            _ => {
                endpoints[rank].rank = 0;
                // SAFETY: reads a predefined MPI handle.
                unsafe { ffi::RSMPI_COMM_WORLD }
            }
        };
        Ok(Self {
            comm,
            rank,
            endpoints,
            _tag: tag,
            _private_comm: private_comm,
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn rank_count(&self) -> usize {
        self.endpoints.len()
    }

    /// Starts a non-blocking send or receive. Errors are fatal.
    ///
    /// # Safety
    /// `data` holds `count` elements of `datatype`, which are not accessed until the request
    /// completes.
    pub unsafe fn start_transfer(
        &self,
        kind: TransferKind,
        peer: usize,
        data: *mut u8,
        count: c_int,
        datatype: ffi::MPI_Datatype,
    ) -> MPI_Request {
        let tag = self.endpoints[self.get_receiver_rank(kind, peer)].tag;
        // SAFETY: guaranteed by the caller.
        unsafe { self.start_tagged_transfer(kind, peer, tag, data, count, datatype) }
    }

    fn get_receiver_rank(&self, kind: TransferKind, peer: usize) -> usize {
        match kind {
            TransferKind::Receive => self.rank,
            TransferKind::Send => peer,
        }
    }

    unsafe fn start_tagged_transfer(
        &self,
        kind: TransferKind,
        peer: usize,
        tag: c_int,
        data: *mut u8,
        count: c_int,
        datatype: ffi::MPI_Datatype,
    ) -> MPI_Request {
        let (peer, comm) = (self.endpoints[peer], self.comm);
        // SAFETY: guaranteed by the caller.
        unsafe {
            let (data, mut request) = (data.cast(), ffi::RSMPI_REQUEST_NULL);
            let (rank, handle) = (peer.rank, &raw mut request);
            match kind {
                TransferKind::Send => {
                    ffi::PMPI_Isend(data, count, datatype, rank, tag, comm, handle)
                }
                TransferKind::Receive => {
                    ffi::PMPI_Irecv(data, count, datatype, rank, tag, comm, handle)
                }
            };
            request
        }
    }

    /// Drives the library's progress engine. Another rank may be waiting for one of the
    /// application's pending messages before it enters a collective.
    #[cold]
    pub fn make_progress(&self) {
        let local_rank = self.endpoints[self.rank].rank;
        // SAFETY: the communicator is valid, and the probe has no effect that the application can
        // see.
        unsafe {
            ffi::PMPI_Iprobe(
                local_rank,
                UNUSED_TAG,
                self.comm,
                &mut 0,
                ffi::RSMPI_STATUS_IGNORE,
            )
        };
    }
}

/// Returns this process's rank and every rank's `local_value`, using `PMPI_Allgather`.
///
/// # Safety
/// `comm` is a valid intra-communicator.
pub unsafe fn allgather_with_pmpi<T: Pod>(comm: MPI_Comm, local_value: T) -> (usize, Vec<T>) {
    let (mut rank, mut rank_count, bytes) = (0, 0, size_of::<T>() as i32);
    // SAFETY: the caller guarantees `comm`, and `values` has one element per rank.
    unsafe {
        ffi::PMPI_Comm_rank(comm, &mut rank);
        ffi::PMPI_Comm_size(comm, &mut rank_count);
        let mut values = vec![T::zeroed(); rank_count as usize];
        ffi::PMPI_Allgather(
            (&raw const local_value).cast(),
            bytes,
            ffi::RSMPI_UINT8_T,
            values.as_mut_ptr().cast(),
            bytes,
            ffi::RSMPI_UINT8_T,
            comm,
        );
        (rank as usize, values)
    }
}
