//! Clock synchronization: a global time in nanoseconds for all ranks of a communicator.
//!
//! The global time is rank 0's monotonic clock. The lowest rank of every other host measures its
//! offset from a parent in a binomial tree of hosts, and estimates its drift from consecutive
//! measurements. Ranks that read the same hardware clock share one model, so they agree exactly.

mod domains;
mod local;
mod model;

use std::thread;
use std::time::Duration;

use itertools::Itertools;
pub use local::ClockResolution;
use model::{ClockModel, OffsetSample};

use crate::runtime::channel::Channel;

/// Round trips per offset measurement. The shortest one is used.
const ROUND_TRIP_COUNT: usize = 32;
const INITIAL_DRIFT_INTERVAL: Duration = Duration::from_millis(20);
const MAX_VALIDITY_NS: i64 = 1_000_000_000;

#[derive(Clone, Debug)]
pub struct Clock {
    parent: Option<SyncPeer>,
    children: Vec<SyncPeer>,
    model: ClockModel,
    error_ns: i64,
    last_refresh_ns: Option<i64>,
    expiry_ns: i64,
}

#[derive(Clone, Copy, Debug)]
struct SyncPeer {
    rank: usize,
    is_same_host: bool,
    is_same_kernel_clock: bool,
}

impl Clock {
    /// Collective.
    pub fn synchronize(channel: &Channel) -> Self {
        let domains = domains::ClockDomains::gather(channel);
        let rank = channel.rank();
        let make_peer = |peer: usize| SyncPeer {
            rank: peer,
            is_same_host: domains.hosts.node_of(peer) == domains.hosts.node_of(rank),
            is_same_kernel_clock: domains.clocks.node_of(peer) == domains.clocks.node_of(rank),
        };
        let children = (0..domains.hosts.rank_count())
            .filter(|&peer| domains.get_parent_rank(peer) == Some(rank))
            .map(make_peer);
        let mut clock = Self {
            parent: domains.get_parent_rank(rank).map(make_peer),
            children: children.sorted_by_key(|child| child.is_same_host).collect(),
            model: ClockModel::default(),
            error_ns: 0,
            last_refresh_ns: None,
            expiry_ns: 0,
        };
        clock.refresh(channel);
        if clock.error_ns > 0 {
            thread::sleep(INITIAL_DRIFT_INTERVAL);
            clock.refresh(channel);
        }
        clock
    }

    /// Collective: measures offset and drift again.
    pub fn refresh(&mut self, channel: &Channel) {
        let mut jump_ns = 0;
        if let Some(parent) = self.parent {
            let model = self.sync_with_parent(channel, parent);
            if self.last_refresh_ns.is_some() {
                let now = local::now();
                jump_ns = (model.to_global_ns(now) - self.model.to_global_ns(now)).abs();
            }
            self.model = model;
        }
        for &child in &self.children {
            self.serve_sync_requests(channel, child);
        }

        // Ignore the first jump: it includes the drift since the first refresh, and nothing was
        // timed in that interval.
        let jump_ns = if self.expiry_ns == i64::MIN {
            0
        } else {
            jump_ns
        };
        let [error_ns, now] =
            channel.allreduce_max([self.model.error_ns + jump_ns, self.now()], true);
        self.error_ns = self.error_ns.max(error_ns);
        // The drift estimate is valid for twice the interval over which it was measured.
        self.expiry_ns = match self.last_refresh_ns.replace(now) {
            _ if error_ns == 0 => i64::MAX,
            Some(previous_ns) => now + (2 * (now - previous_ns)).min(MAX_VALIDITY_NS),
            None => i64::MIN,
        };
    }

    fn sync_with_parent(&self, channel: &Channel, parent: SyncPeer) -> ClockModel {
        let samples = (0..parent.round_trip_count()).map(|_| {
            let send_ns = local::now();
            let mut reply = [0];
            channel.send(parent.rank, &reply);
            channel.receive(parent.rank, &mut reply);
            OffsetSample::new(send_ns, reply[0], local::now())
        });
        let best = samples.min_by_key(|sample| sample.error_ns);
        let mut words = [0i64; 4];
        channel.receive(parent.rank, &mut words);
        let parent_model = ClockModel::from_words(words);
        match best {
            // Cloned virtual machines share a boot ID, so the sample must confirm a shared clock.
            Some(best)
                if !(parent.is_same_kernel_clock && best.is_consistent_with_zero_offset()) =>
            {
                let previous = self.last_refresh_ns.map(|_| self.model);
                ClockModel::from_parent_sample(parent_model, best, previous)
            }
            _ => parent_model,
        }
    }

    fn serve_sync_requests(&self, channel: &Channel, child: SyncPeer) {
        for _ in 0..child.round_trip_count() {
            channel.receive(child.rank, &mut [0i64]);
            channel.send(child.rank, &[local::now()]);
        }
        channel.send(child.rank, &self.model.to_words());
    }

    #[inline]
    pub fn now(&self) -> i64 {
        self.model.to_global_ns(local::now())
    }

    /// Whether a [refresh](Self::refresh) is due. All ranks get the same result for the same
    /// `time_ns`.
    pub fn is_stale_at(&self, time_ns: i64) -> bool {
        time_ns > self.expiry_ns
    }

    /// The maximum error bound of any rank so far; 0 if all ranks read the same clock.
    pub fn error_ns(&self) -> i64 {
        self.error_ns
    }
}

impl SyncPeer {
    fn round_trip_count(self) -> usize {
        if self.is_same_host {
            0
        } else {
            ROUND_TRIP_COUNT
        }
    }
}
