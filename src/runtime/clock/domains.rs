//! Groups ranks by the clock that they read.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use crate::collectives::layout::Layout;
use crate::runtime::channel::Channel;

pub struct ClockDomains {
    /// Ranks with the same host name and kernel, which certainly read the same clock.
    pub hosts: Layout,
    /// Ranks with the same boot ID and time namespace offsets, such as containers on one machine.
    pub clocks: Layout,
}

impl ClockDomains {
    /// Collective.
    pub fn gather(channel: &Channel) -> Self {
        let host = mpi::environment::processor_name().unwrap_or_default();
        let boot_id = fs::read("/proc/sys/kernel/random/boot_id");
        let boot_id = boot_id.unwrap_or_else(|_| host.clone().into_bytes());
        let clock_key = (&boot_id, fs::read("/proc/self/timens_offsets").ok());
        Self {
            hosts: group_ranks_by_key(channel, (&host, &clock_key)),
            clocks: group_ranks_by_key(channel, &clock_key),
        }
    }

    /// The rank with which `rank` synchronizes: its host's leader, or that leader's parent in a
    /// binomial tree of hosts.
    pub fn get_parent_rank(&self, rank: usize) -> Option<usize> {
        let get_leader = |host| self.hosts.ranks_on(host)[0];
        match self.hosts.node_of(rank) {
            host if rank != get_leader(host) => Some(get_leader(host)),
            host => Some(get_leader(host - (1 << host.checked_ilog2()?))),
        }
    }
}

fn group_ranks_by_key(channel: &Channel, key: impl Hash) -> Layout {
    let key = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
    Layout::from_hosts(channel.allgather(key))
}
