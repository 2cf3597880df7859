//! The channel of a predictor or recorder, with a gather and a latency and bandwidth measurement.

use std::hash::{BuildHasher, RandomState};
use std::time::Instant;

use anyhow::Result;
use mpi::ffi::MPI_Comm;

use crate::collectives::algorithms::arrival::MessageCost;
use crate::runtime::channel::Channel;

/// Large enough that neither latency nor a traffic shaper's burst size affects the bandwidth.
const PROBE_BYTES: usize = 512 << 10;
const PROBE_REPETITIONS: usize = 8;
/// A bandwidth probe that takes longer than this is not repeated.
const SINGLE_SAMPLE_SECONDS: f64 = 5e-3;

pub struct ArrivalGroup {
    pub channel: Channel,
    /// Identical on all ranks, so that they close several groups in the same order.
    pub id: i64,
}

impl ArrivalGroup {
    /// Collective.
    ///
    /// # Safety
    /// `comm` is a valid intra-communicator.
    pub unsafe fn new(comm: MPI_Comm) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        let channel = unsafe { Channel::from_raw(comm, true) }?;
        let [id] = channel.allreduce_max([RandomState::new().hash_one(()) as i64], true);
        Ok(Self { channel, id })
    }

    /// Collective: returns the ranks' equally long `values`, concatenated, on rank 0.
    pub fn gather(&self, values: &[i64]) -> Option<Vec<i64>> {
        if self.channel.rank() > 0 {
            self.channel.send(0, values);
            return None;
        }
        let mut gathered = values.repeat(self.channel.rank_count());
        for rank in 1..self.channel.rank_count() {
            (self.channel).receive(rank, &mut gathered[rank * values.len()..][..values.len()]);
        }
        Some(gathered)
    }

    /// Collective: measures latency and bandwidth between adjacent ranks. All get the same result.
    pub fn measure_message_cost(&self) -> MessageCost {
        let latency = self.measure_min_shift_seconds(1);
        let transfer_seconds = (self.measure_min_shift_seconds(PROBE_BYTES) - latency).max(0.0);
        MessageCost::new(latency, transfer_seconds / PROBE_BYTES as f64)
    }

    fn measure_min_shift_seconds(&self, bytes: usize) -> f64 {
        let (send_data, mut receive_data) = (vec![1; bytes], vec![1; bytes]);
        let mut min_seconds = f64::INFINITY;
        for _ in 0..PROBE_REPETITIONS {
            min_seconds =
                min_seconds.min(self.measure_shift_seconds(&send_data, &mut receive_data));
            if bytes == PROBE_BYTES && min_seconds > SINGLE_SAMPLE_SECONDS {
                break;
            }
        }
        min_seconds
    }

    /// The maximum time over all ranks for a ring shift by one.
    fn measure_shift_seconds(&self, send_data: &[u8], receive_data: &mut [u8]) -> f64 {
        // Acts as a barrier.
        self.channel.allreduce_max([0], true);
        let start = Instant::now();
        self.channel
            .sendrecv_shift(1, send_data, receive_data, true);
        let [slowest_ns] = (self.channel).allreduce_max([start.elapsed().as_nanos() as i64], true);
        slowest_ns as f64 / 1e9
    }
}
