//! The intra-node transport: a shared-memory segment with queues between every pair of ranks.
//!
//! The segment is an unnamed file in `/dev/shm`, which the other ranks open through the first
//! rank's `/proc/PID/fd`. Only its owner can access it, and it is removed however the ranks exit.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use bytemuck::{Pod, Zeroable};
use memmap2::{Advice, MmapOptions, MmapRaw};

use super::call_id::CallId;
use super::shm_queue::{PeerQueues, QueueLayout};

/// Identifies a [`SegmentFile`] to other processes of the node. All zeros if there is none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct SegmentHandle {
    pid: u32,
    descriptor: i32,
    inode: u64,
}

/// An empty file. Every rank creates one, before it knows which rank is the first of its node.
pub struct SegmentFile(File);

impl SegmentFile {
    pub fn create() -> io::Result<(Self, SegmentHandle)> {
        let file = tempfile::tempfile_in("/dev/shm")?;
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        let handle = SegmentHandle {
            pid: std::process::id(),
            descriptor: file.as_raw_fd(),
            inode: file.metadata()?.ino(),
        };
        Ok((Self(file), handle))
    }

    /// Opens a peer's file, which must be on the same file system as this one.
    fn open_peer_file(&self, handle: SegmentHandle) -> io::Result<File> {
        let path = format!("/proc/{}/fd/{}", handle.pid, handle.descriptor);
        // In another PID namespace, the same PID is a different process.
        let metadata = fs::metadata(&path)?;
        if (metadata.dev(), metadata.ino()) != (self.0.metadata()?.dev(), handle.inode) {
            return Err(io::Error::other(
                "the ranks of a node are in separate containers",
            ));
        }
        File::options().read(true).write(true).open(path)
    }
}

/// A rank's current call. Peers read it only during a long wait, so it stays in the writer's cache.
#[repr(C, align(128))]
struct RankStatus {
    call_id: AtomicU64,
    /// The ID of the rank's latest library call without a handshake.
    library_call_id: AtomicU64,
}

/// This rank's queues to the other ranks of the node, indexed by [`get_peer_index`].
#[derive(Default)]
pub struct ShmTransport {
    pub queues: Vec<PeerQueues>,
    call_id: CallId,
    /// `None` for a rank that is alone on its node.
    status: Option<NonNull<RankStatus>>,
    /// Parallel to `queues`.
    peer_statuses: Vec<NonNull<RankStatus>>,
    _mapping: Option<MmapRaw>,
}

impl ShmTransport {
    /// Maps the segment `handle` as rank `local_rank` of the node's `rank_count`. Each rank
    /// allocates only its own ring buffers, so the queues must not be used until all ranks have
    /// attached.
    pub fn attach(
        local_file: &SegmentFile,
        handle: SegmentHandle,
        local_rank: usize,
        rank_count: usize,
    ) -> io::Result<Self> {
        let file = local_file.open_peer_file(handle)?;
        let layout = QueueLayout::from_rank_count(rank_count);
        let ring_buffers_bytes = (rank_count - 1) * layout.ring_buffer_bytes();
        let bytes_per_rank = ring_buffers_bytes + size_of::<RankStatus>();
        // Allocating now turns a full /dev/shm into an error here instead of a SIGBUS later.
        // SAFETY: the descriptor is open.
        match unsafe {
            libc::posix_fallocate(
                file.as_raw_fd(),
                (local_rank * bytes_per_rank) as _,
                bytes_per_rank as _,
            )
        } {
            0 => {}
            error => return Err(io::Error::from_raw_os_error(error)),
        }
        let mapping = MmapOptions::new()
            .len(rank_count * bytes_per_rank)
            .map_raw(&file)?;
        // Avoids page faults in the first calls. Old kernels do not support it, so errors are
        // ignored.
        let _ = mapping.advise_range(
            Advice::PopulateWrite,
            local_rank * bytes_per_rank,
            bytes_per_rank,
        );

        let get_ring_buffer = |producer: usize, consumer: usize| {
            let offset = producer * bytes_per_rank
                + get_peer_index(producer, consumer) * layout.ring_buffer_bytes();
            mapping.as_mut_ptr().wrapping_add(offset)
        };
        let make_queues = |peer_rank: usize| {
            let (low, high) = (local_rank.min(peer_rank), local_rank.max(peer_rank));
            // SAFETY: each pair of ranks has its own aligned ranges of a zeroed file, which stays
            // mapped as long as `Self` holds the queues.
            unsafe {
                PeerQueues::new(
                    [get_ring_buffer(low, high), get_ring_buffer(high, low)],
                    usize::from(local_rank == high),
                    layout,
                )
            }
        };
        let get_status = |rank: usize| {
            let address = mapping
                .as_mut_ptr()
                .wrapping_add(rank * bytes_per_rank + ring_buffers_bytes);
            NonNull::new(address.cast()).expect("a mapping is not at address 0")
        };
        let peers = (0..rank_count).filter(|&peer_rank| peer_rank != local_rank);
        Ok(Self {
            queues: peers.clone().map(make_queues).collect(),
            call_id: CallId::default(),
            status: Some(get_status(local_rank)),
            peer_statuses: peers.map(get_status).collect(),
            _mapping: Some(mapping),
        })
    }

    /// The ID of this rank's current or latest call.
    #[inline(always)]
    pub fn call_id(&self) -> CallId {
        self.call_id
    }

    #[inline(always)]
    pub fn publish_call_id(&mut self, call_id: CallId) {
        self.call_id = call_id;
        if let Some(status) = self.status {
            self.borrow_status(status).call_id.store(call_id.0, Release);
        }
    }

    /// Records that the current call goes to the library without a handshake.
    #[inline]
    pub fn publish_library_call(&self) {
        if let Some(status) = self.status {
            (self.borrow_status(status).library_call_id).store(self.call_id.0, Release);
        }
    }

    pub fn read_peer_call_id(&self, peer_index: usize) -> CallId {
        CallId(
            self.borrow_status(self.peer_statuses[peer_index])
                .call_id
                .load(Acquire),
        )
    }

    /// Finds a peer that made one of the calls so far in the library, when this rank did not.
    pub fn find_unmatched_library_call(&self) -> Option<usize> {
        let local_call_id = self.read_library_call_id(self.status?);
        self.peer_statuses.iter().position(|&status| {
            let peer_call_id = self.read_library_call_id(status);
            local_call_id.precedes(peer_call_id, 0) && !self.call_id.precedes(peer_call_id, 0)
        })
    }

    /// Finds a peer that made the current call or a later one in the library.
    pub fn find_recent_library_call(&self) -> Option<usize> {
        self.peer_statuses.iter().position(|&status| {
            let peer_call_id = self.read_library_call_id(status);
            peer_call_id != CallId::default() && !peer_call_id.precedes(self.call_id, 0)
        })
    }

    fn read_library_call_id(&self, status: NonNull<RankStatus>) -> CallId {
        CallId(self.borrow_status(status).library_call_id.load(Acquire))
    }

    #[inline(always)]
    fn borrow_status(&self, status: NonNull<RankStatus>) -> &RankStatus {
        // SAFETY: `status` points into this segment, is aligned, and contains only atomics.
        unsafe { status.as_ref() }
    }
}

/// The index of `peer_rank` among the peers of `local_rank`. Both are node-local ranks.
pub fn get_peer_index(local_rank: usize, peer_rank: usize) -> usize {
    peer_rank - usize::from(peer_rank > local_rank)
}
