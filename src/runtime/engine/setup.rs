//! Collective engine initialization: discovers the layout and creates both transports.

use std::hash::BuildHasher;
use std::{fs, mem};

use anyhow::{Result, anyhow, bail};
use bytemuck::{Pod, Zeroable};
use mpi::ffi::MPI_Comm;
use rustc_hash::FxBuildHasher;

use super::executor::Executor;
use super::p2p::P2pTransport;
use super::shm_transport::{SegmentFile, SegmentHandle, ShmTransport};
use crate::collectives::layout::Layout;
use crate::runtime::channel::{Channel, allgather_with_pmpi};

/// The record that each rank contributes to the initial allgather.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RankInfo {
    /// Identifies the running kernel, whose cores containers with different host names share.
    boot_id_hash: u64,
    host_name_hash: u64,
    first_cpu: u32,
    cpu_count: u32,
    segment_handle: SegmentHandle,
}

/// Collective: returns the layout, this rank and its executor. Fails on all ranks or on none.
///
/// # Safety
/// `comm` is a valid intra-communicator.
pub unsafe fn init_transports(comm: MPI_Comm) -> Result<(Layout, usize, Executor)> {
    let segment_file = SegmentFile::create();
    let (first_cpu, cpu_count) = get_cpu_affinity();
    let local_info = RankInfo {
        boot_id_hash: FxBuildHasher.hash_one(fs::read("/proc/sys/kernel/random/boot_id").ok()),
        host_name_hash: FxBuildHasher.hash_one(get_host_name()),
        first_cpu,
        cpu_count,
        segment_handle: segment_file
            .as_ref()
            .map_or(SegmentHandle::default(), |(_, handle)| *handle),
    };
    // SAFETY: guaranteed by the caller.
    let (rank, rank_infos) = unsafe { allgather_with_pmpi(comm, local_info) };
    let layout = Layout::from_hosts(
        rank_infos
            .iter()
            .map(|info| (info.boot_id_hash, info.host_name_hash)),
    );

    let node_ranks = layout.ranks_on(layout.node_of(rank));
    let local_rank = node_ranks.partition_point(|&other| other < rank);
    let shm = match &segment_file {
        _ if node_ranks.len() == 1 => Ok(ShmTransport::default()),
        Ok((segment_file, _)) => ShmTransport::attach(
            segment_file,
            rank_infos[node_ranks[0]].segment_handle,
            local_rank,
            node_ranks.len(),
        )
        .map_err(|error| anyhow!(error)),
        Err(error) => Err(anyhow!("{error}")),
    };
    // SAFETY: the caller guarantees `comm`. The first rank keeps its file open until this
    // completes.
    let (_, failures) = unsafe { allgather_with_pmpi(comm, u8::from(shm.is_err())) };
    let shm = shm.map_err(|error| error.context("cannot share memory through /dev/shm"))?;
    if let Some(failed_rank) = failures.iter().position(|&failure| failure != 0) {
        bail!("rank {failed_rank} cannot share memory through /dev/shm");
    }
    // SAFETY: guaranteed by the caller.
    let channel = unsafe { Channel::from_raw(comm, layout.node_count() > 1) }?;

    let ranks_on_same_cpus = rank_infos.iter().filter(|other| {
        (other.boot_id_hash, other.first_cpu) == (local_info.boot_id_hash, local_info.first_cpu)
    });
    let executor = Executor {
        shm,
        p2p: P2pTransport::new(channel),
        is_oversubscribed: ranks_on_same_cpus.count() > cpu_count as usize,
    };
    Ok((layout, rank, executor))
}

/// Collective: every rank's host name.
pub fn gather_host_names(channel: &Channel) -> Vec<String> {
    let names = channel.allgather(get_host_name());
    let decode_name = |name: &[u8; 64]| {
        String::from_utf8_lossy(name)
            .trim_end_matches('\0')
            .to_owned()
    };
    names.iter().map(decode_name).collect()
}

/// Zero-padded. Linux allows 64 bytes.
fn get_host_name() -> [u8; 64] {
    let mut name = [0; 65];
    // SAFETY: the length is that of the buffer.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    std::array::from_fn(|index| name[index])
}

/// The lowest CPU in this thread's affinity mask, and the number of CPUs in it.
fn get_cpu_affinity() -> (u32, u32) {
    // SAFETY: all-zero bytes are an empty `cpu_set_t`, and the size passed is that of `set`.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        if libc::sched_getaffinity(0, size_of_val(&set), &mut set) != 0 {
            // The machine has more CPUs than the set has bits.
            return (0, libc::CPU_SETSIZE as u32);
        }
        let first_cpu = (0..libc::CPU_SETSIZE as usize).find(|&cpu| libc::CPU_ISSET(cpu, &set));
        (first_cpu.unwrap_or(0) as u32, libc::CPU_COUNT(&set) as u32)
    }
}

/// The size of the L3 cache from sysfs, or 32 MiB if it is not reported.
pub fn read_last_level_cache_bytes() -> usize {
    let size_text = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok();
    size_text
        .and_then(|size| crate::util::units::parse_bytes(&size).ok())
        .map_or(32 << 20, |bytes| bytes as usize)
}
