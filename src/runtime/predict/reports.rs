//! A non-blocking allgather of the ranks' arrival times.

use std::time::Duration;
use std::{mem, ptr, thread};

use bytemuck::{Pod, Zeroable};

use crate::collectives::algorithms::WaitMode;
use crate::runtime::channel::{Channel, RequestSet, TransferKind};

const SLEEP_INTERVAL: Duration = Duration::from_micros(100);

/// One rank's arrival time at one call.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ArrivalReport {
    /// In global time. It is an estimate if it comes from a progress hint.
    pub arrival_ns: i64,
    /// The number of the call that the hint refers to; 0 if the rank is already in the call.
    pub hinted_call_number: u64,
    /// The fingerprint of the call that the rank announced; 0 for none.
    pub announced_fingerprint: u64,
}

/// An allgather of [`ArrivalReport`]s. Every rank starts the same number of them.
///
/// Each report is sent directly to every rank, since a rank that is computing cannot forward it.
pub struct ArrivalAllgather {
    requests: RequestSet,
    reports: Vec<ArrivalReport>,
}

impl ArrivalAllgather {
    pub fn start(channel: &Channel, local_report: ArrivalReport) -> Self {
        let (rank, rank_count) = (channel.rank(), channel.rank_count());
        let mut reports = vec![local_report; rank_count];
        let base = reports.as_mut_ptr();
        let get_report = |rank| ptr::slice_from_raw_parts(base.wrapping_add(rank), 1);
        let mut requests = RequestSet::default();
        for peer in (1..rank_count).map(|distance| (rank + distance) % rank_count) {
            // SAFETY: the reports are neither read nor freed until the requests complete.
            unsafe {
                requests.start_transfer(channel, TransferKind::Receive, peer, get_report(peer));
                requests.start_transfer(channel, TransferKind::Send, peer, get_report(rank));
            }
        }
        Self { requests, reports }
    }

    /// Makes progress, and returns whether the allgather is complete.
    pub fn poll(&mut self) -> bool {
        self.requests.test_all()
    }

    /// Blocks until the allgather is complete, and returns every rank's report.
    pub fn wait(&mut self, wait_mode: WaitMode) -> &[ArrivalReport] {
        while !self.poll() {
            match wait_mode {
                WaitMode::Spin => thread::yield_now(),
                WaitMode::Sleep => thread::sleep(SLEEP_INTERVAL),
            }
        }
        &self.reports
    }
}

impl Drop for ArrivalAllgather {
    fn drop(&mut self) {
        // Leak the buffer, since the library may still write to it.
        if !self.requests.is_complete() {
            mem::forget(mem::take(&mut self.reports));
        }
    }
}
