//! Records the ranks' arrival times at a program's collectives, for replay as a trace.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use mpi::ffi::MPI_Comm;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::group::ArrivalGroup;
use super::monitor::CallClass;
use crate::collectives::arrivals::TracedCall;
use crate::collectives::collective::Collective;
use crate::runtime::clock::Clock;

/// The number of calls per class that reservoir sampling keeps.
const RESERVOIR_SIZE: usize = 64;

/// One rank's recorder for one communicator. It communicates only when it is created and closed, so
/// it does not perturb the arrival pattern.
pub struct ArrivalRecorder {
    reservoirs: BTreeMap<CallClass, ArrivalReservoir>,
    call_count: u64,
    /// Has the same seed on all ranks, so they sample the same calls.
    rng: ChaCha8Rng,
    clock: Clock,
    /// The global time at `start_time`.
    start_ns: i64,
    start_time: Instant,
    group: ArrivalGroup,
}

#[derive(Default)]
struct ArrivalReservoir {
    seen_count: usize,
    arrivals: Vec<RecordedArrival>,
}

struct RecordedArrival {
    call_number: u64,
    collective: Collective,
    bytes: usize,
    time: Instant,
}

impl ArrivalRecorder {
    /// Collective.
    ///
    /// # Safety
    /// `comm` is a valid intra-communicator.
    pub unsafe fn from_raw(comm: MPI_Comm) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        let group = unsafe { ArrivalGroup::new(comm) }?;
        let clock = Clock::synchronize(&group.channel);
        Ok(Self {
            reservoirs: BTreeMap::new(),
            call_count: 0,
            rng: ChaCha8Rng::seed_from_u64(0),
            start_ns: clock.now(),
            start_time: Instant::now(),
            clock,
            group,
        })
    }

    /// Identical on all ranks, and unique among recorders and predictors.
    pub fn id(&self) -> i64 {
        self.group.id
    }

    pub fn start_time(&self) -> Instant {
        self.start_time
    }

    /// Records that this rank entered a call at `time`. All ranks must record the same calls.
    pub fn record_arrival(&mut self, collective: Collective, bytes: usize, time: Instant) {
        self.call_count += 1;
        let arrival = RecordedArrival {
            call_number: self.call_count,
            collective,
            bytes,
            time,
        };
        let reservoir = self
            .reservoirs
            .entry(CallClass::new(collective, bytes))
            .or_default();
        reservoir.seen_count += 1;
        if reservoir.seen_count <= RESERVOIR_SIZE {
            reservoir.arrivals.push(arrival);
        } else if let Some(sampled) = reservoir
            .arrivals
            .get_mut(self.rng.random_range(0..reservoir.seen_count))
        {
            *sampled = arrival;
        }
    }

    /// Collective: returns the sampled calls in order on rank 0, and an empty list on other ranks.
    pub fn close(mut self) -> Vec<TracedCall> {
        // Synchronizing at both ends gives the clock drift over the recording.
        self.clock.refresh(&self.group.channel);
        let duration_ns = (self.clock.now() - self.start_ns) as f64;
        let ns_per_second = duration_ns / self.start_time.elapsed().as_secs_f64();
        let seconds_since_start = |time: Instant| {
            (time - self.start_time).as_secs_f64() - (self.start_time - time).as_secs_f64()
        };
        let to_global_ns = |call: &&RecordedArrival| {
            self.start_ns + (seconds_since_start(call.time) * ns_per_second) as i64
        };

        let sampled = self
            .reservoirs
            .values()
            .flat_map(|reservoir| &reservoir.arrivals);
        let sampled = sampled
            .sorted_by_key(|arrival| arrival.call_number)
            .collect_vec();
        let Some(gathered) = self
            .group
            .gather(&sampled.iter().map(to_global_ns).collect_vec())
        else {
            return Vec::new();
        };
        let make_traced_call = |(index, call): (usize, &&RecordedArrival)| {
            let arrivals = gathered[index..]
                .iter()
                .copied()
                .step_by(sampled.len())
                .collect_vec();
            TracedCall::from_arrivals(call.collective.name(), call.bytes as u64, &arrivals)
        };
        sampled.iter().enumerate().map(make_traced_call).collect()
    }
}
