//! Blocking messages and small collectives on a [`Channel`], built on point-to-point calls.

use std::ffi::c_int;
use std::thread;

use bytemuck::Pod;
use mpi::ffi::{self, MPI_Request};

use super::{Channel, TransferKind};

/// MPI requests that are completed together.
#[derive(Default)]
pub struct RequestSet(Vec<MPI_Request>);

// SAFETY: MPI requests are not bound to a thread.
unsafe impl Send for RequestSet {}

impl RequestSet {
    /// # Safety
    /// `data` is not accessed until the requests complete, and is writable for a receive.
    pub unsafe fn start_transfer<T: Pod>(
        &mut self,
        channel: &Channel,
        kind: TransferKind,
        peer: usize,
        data: *const [T],
    ) {
        let bytes = c_int::try_from(data.len() * size_of::<T>())
            .expect("a control message is shorter than 2 GiB");
        let data = data.cast::<u8>().cast_mut();
        // SAFETY: guaranteed by the caller.
        let request =
            unsafe { channel.start_transfer(kind, peer, data, bytes, ffi::RSMPI_UINT8_T) };
        self.0.push(request);
    }

    /// Makes progress, and returns whether all requests have completed.
    pub fn test_all(&mut self) -> bool {
        while let Some(request) = self.0.last_mut() {
            let mut is_complete = 0;
            // SAFETY: the request is valid.
            unsafe { ffi::PMPI_Test(request, &mut is_complete, ffi::RSMPI_STATUS_IGNORE) };
            if is_complete == 0 {
                return false;
            }
            self.0.pop();
        }
        true
    }

    pub fn is_complete(&self) -> bool {
        self.0.is_empty()
    }
}

impl Channel {
    pub fn send<T: Pod>(&self, destination: usize, data: &[T]) {
        self.transfer_blocking(&[(TransferKind::Send, destination, data)], false);
    }

    pub fn receive<T: Pod>(&self, source: usize, data: &mut [T]) {
        self.transfer_blocking(&[(TransferKind::Receive, source, &raw mut *data)], false);
    }

    /// Collective: sends to `rank + distance` and receives from `rank - distance`, modulo the size.
    /// With `should_yield`, the thread yields the CPU while it waits.
    pub fn sendrecv_shift<T: Pod>(
        &self,
        distance: usize,
        send_data: &[T],
        receive_data: &mut [T],
        should_yield: bool,
    ) {
        let get_peer = |offset| (self.rank() + offset) % self.rank_count();
        let source = get_peer(self.rank_count() - distance);
        let messages = [
            (
                TransferKind::Receive,
                source,
                (&raw mut *receive_data).cast_const(),
            ),
            (TransferKind::Send, get_peer(distance), send_data),
        ];
        self.transfer_blocking(&messages, should_yield);
    }

    /// Collective: the element-wise maximum of `values` over all ranks.
    pub fn allreduce_max<const N: usize>(
        &self,
        mut values: [i64; N],
        should_yield: bool,
    ) -> [i64; N] {
        for distance in self.list_doubling_distances() {
            let mut peer_values = [0; N];
            self.sendrecv_shift(distance, &values, &mut peer_values, should_yield);
            values = std::array::from_fn(|index| values[index].max(peer_values[index]));
        }
        values
    }

    /// Collective: every rank's `local_value`, in rank order (Bruck's algorithm).
    pub fn allgather<T: Pod>(&self, local_value: T) -> Vec<T> {
        // Until the final reordering, element `i` holds the value of rank `rank - i`.
        let mut values = vec![local_value; self.rank_count()];
        for distance in self.list_doubling_distances() {
            let (gathered, remaining) = values.split_at_mut(distance);
            let count = distance.min(remaining.len());
            self.sendrecv_shift(distance, &gathered[..count], &mut remaining[..count], true);
        }
        values.reverse();
        values.rotate_right((self.rank() + 1) % self.rank_count());
        values
    }

    fn list_doubling_distances(&self) -> impl Iterator<Item = usize> {
        (0..)
            .map(|round| 1 << round)
            .take_while(|&distance| distance < self.rank_count())
    }

    /// The caller holds a borrow of each message's data, which is mutable for a receive.
    fn transfer_blocking<T: Pod>(
        &self,
        messages: &[(TransferKind, usize, *const [T])],
        should_yield: bool,
    ) {
        let mut requests = RequestSet::default();
        for &(kind, peer, data) in messages {
            // SAFETY: the requests complete before those borrows end.
            unsafe { requests.start_transfer(self, kind, peer, data) };
        }
        while !requests.test_all() {
            if should_yield {
                thread::yield_now();
            }
        }
    }
}
