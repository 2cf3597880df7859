//! Synchronizes the ranks of a launch: a global clock, window-based start times and small
//! collectives.
//!
//! There is no coordinator: every rank makes the same decisions from values that these methods make
//! identical on all ranks.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use mpi::Rank;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

use crate::runtime::channel::Channel;
use crate::runtime::clock::{Clock, ClockResolution};

/// Spin for this long before a deadline. It exceeds the wake-up latency of deep idle states.
const SPIN_NS: i64 = 1_000_000;
const MIN_MARGIN_NS: i64 = 300;
const MAX_MARGIN_NS: i64 = 1_000_000_000;
/// Initial start agreements, which calibrate the margin and establish connections.
const WARM_UP_ROUNDS: usize = 24;

pub struct RankSynchronizer {
    comm: SimpleCommunicator,
    internal_comm: Channel,
    pub clock: Clock,
    /// The maximum over all ranks.
    pub resolution: ClockResolution,
    /// Whether ranks outnumber cores on any machine.
    pub is_oversubscribed: bool,
    /// Time from the last rank becoming ready to the agreed start.
    margin_ns: i64,
    /// In the previous agreement, the time from the last rank becoming ready to this rank receiving
    /// the result.
    notification_delay_ns: i64,
}

impl RankSynchronizer {
    pub fn new(world: &SimpleCommunicator, is_locally_oversubscribed: bool) -> Result<Self> {
        let internal_comm = Channel::new(world)?;
        let mut sync = Self {
            clock: Clock::synchronize(&internal_comm),
            comm: world.duplicate(),
            internal_comm,
            resolution: ClockResolution::measure(),
            is_oversubscribed: is_locally_oversubscribed,
            margin_ns: 4 * MIN_MARGIN_NS,
            notification_delay_ns: 0,
        };
        let ClockResolution { tick_ns, read_ns } = sync.resolution;
        let [tick_ns, read_ns, oversubscribed] =
            sync.allreduce_max([tick_ns, read_ns, is_locally_oversubscribed.into()]);
        sync.resolution = ClockResolution { tick_ns, read_ns };
        sync.is_oversubscribed = oversubscribed > 0;
        for _ in 0..WARM_UP_ROUNDS {
            sync.agree_on_start();
        }
        Ok(sync)
    }

    pub fn rank(&self) -> usize {
        self.comm.rank() as usize
    }

    pub fn margin_ns(&self) -> i64 {
        self.margin_ns
    }

    /// A barrier that returns the arrival time of the last rank. Resynchronizes the clock if it is
    /// stale.
    pub fn synchronize_ranks(&mut self) -> i64 {
        let [now] = self.allreduce_max([self.clock.now()]);
        if self.clock.is_stale_at(now) {
            self.clock.refresh(&self.internal_comm);
        }
        now
    }

    /// Returns a start time just far enough ahead that every rank receives it in time.
    pub fn agree_on_start(&mut self) -> i64 {
        let [ready_time, max_delay] =
            self.allreduce_max([self.clock.now(), self.notification_delay_ns]);
        let target_margin = max_delay + max_delay / 2 + MIN_MARGIN_NS;
        // One preempted rank must not slow all later repetitions, so the margin at most doubles.
        self.margin_ns = match target_margin - self.margin_ns {
            deficit @ 0.. => (self.margin_ns + deficit.min(self.margin_ns)).min(MAX_MARGIN_NS),
            negative_excess => self.margin_ns + negative_excess / 8,
        };
        self.notification_delay_ns = (self.clock.now() - ready_time).max(0);
        ready_time + self.margin_ns
    }

    /// Sleeps until `deadline` and returns the actual wake-up time. Spins for the last `SPIN_NS`
    /// unless the node is oversubscribed.
    #[inline]
    pub fn wait_until(&self, deadline: i64) -> i64 {
        let spin = if self.is_oversubscribed { 0 } else { SPIN_NS };
        loop {
            let now = self.clock.now();
            match deadline - now {
                ..=0 => return now,
                remaining if remaining > spin => {
                    thread::sleep(Duration::from_nanos((remaining - spin) as u64))
                }
                _ => {}
            }
        }
    }

    /// Drives MPI progress until `deadline`, because the library may still have buffered sends.
    pub fn poll_until(&self, deadline: i64) {
        while self.clock.now() < deadline {
            self.internal_comm.make_progress();
            if self.is_oversubscribed {
                thread::yield_now();
            }
        }
    }

    /// Element-wise maximum over point-to-point messages, so it neither warms up nor depends on the
    /// collectives under test.
    pub fn allreduce_max<const N: usize>(&self, values: [i64; N]) -> [i64; N] {
        self.internal_comm
            .allreduce_max(values, self.is_oversubscribed)
    }

    pub fn allreduce_and(&self, value: bool) -> bool {
        self.allreduce_max([i64::from(!value)]) == [0]
    }

    /// Uses the MPI library's allreduce, so no algorithm may be forced during the call.
    pub fn allreduce(&self, values: &[i64], operation: SystemOperation) -> Vec<i64> {
        let mut combined = vec![0; values.len()];
        (self.comm).all_reduce_into(values, &mut combined[..], operation);
        combined
    }

    /// Returns the `values` of all ranks, concatenated in rank order.
    pub fn allgather(&self, values: &[f64]) -> Vec<f64> {
        let mut gathered = vec![0.0; values.len() * self.comm.size() as usize];
        self.comm.all_gather_into(values, &mut gathered[..]);
        gathered
    }

    /// Broadcasts the message of the lowest rank that has one.
    pub fn broadcast_first_message(&self, text: Option<String>) -> Option<String> {
        let negated_rank = text.as_ref().map_or(i64::MIN, |_| -(self.rank() as i64));
        let [first] = self.allreduce_max([negated_rank]);
        let first = self.comm.process_at_rank(first.checked_neg()? as Rank);
        let mut bytes = text.unwrap_or_default().into_bytes();
        let mut length = bytes.len();
        first.broadcast_into(&mut length);
        bytes.resize(length, 0);
        first.broadcast_into(&mut bytes[..]);
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Fails on all ranks if `result` is an error on any rank.
    pub fn agree_on_result<T>(&self, result: Result<T>) -> Result<T> {
        let local_error = result.as_ref().err().map(|error| format!("{error:#}"));
        self.broadcast_first_message(local_error)
            .map_or(result, |first| Err(anyhow!(first)))
    }

    /// Returns every rank's `text` on rank 0, and an empty list on other ranks.
    pub fn gather_strings(&self, text: &str) -> Vec<String> {
        let root = self.comm.process_at_rank(0);
        // Pad by one byte: an empty slice has address 1, which is Open MPI's `MPI_IN_PLACE`.
        let [width] = self.allreduce_max([text.len() as i64 + 1]);
        let mut padded = text.as_bytes().to_vec();
        padded.resize(width as usize, b' ');
        if !root.is_self() {
            root.gather_into(&padded[..]);
            return Vec::new();
        }
        let mut gathered = vec![0u8; padded.len() * self.comm.size() as usize];
        root.gather_into_root(&padded[..], &mut gathered[..]);
        let decode = |padded| String::from_utf8_lossy(padded).trim_end().to_owned();
        gathered.chunks(padded.len()).map(decode).collect()
    }
}
