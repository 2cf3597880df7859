//! The sliding window of a plan's concurrently active actions.

use super::copy::{self, StoreMode};
use super::local_op::BufferPointers;
use super::plan::{Action, LocalOp, P2pTransfer, Plan};
use super::shm_transport::ShmTransport;
use crate::collectives::schedule::MAX_WINDOW;

/// The `u128` fields are bit sets of actions. Bit 0 is the oldest incomplete action.
pub struct ActionWindow<'a> {
    plan: &'a Plan,
    actions: &'a [Action],
    buffers: &'a BufferPointers,
    oldest_index: usize,
    started: u128,
    completed: u128,
    /// Started actions with no transfer in flight and an incomplete local operation.
    runnable: u128,
    /// Sends whose unsent data has been copied to their [`Action::spill_buffer`].
    spilled: u128,
    done_bytes: [usize; MAX_WINDOW],
}

#[derive(Default)]
pub struct ProgressResult {
    pub made_progress: bool,
    pub completed_any: bool,
}

impl<'a> ActionWindow<'a> {
    #[inline]
    pub fn new(
        plan: &'a Plan,
        actions: &'a [Action],
        first_action_done_bytes: usize,
        buffers: &'a BufferPointers,
    ) -> Self {
        let mut window = Self {
            plan,
            actions,
            buffers,
            oldest_index: 0,
            started: 0,
            completed: 0,
            runnable: 0,
            spilled: 0,
            done_bytes: [0; MAX_WINDOW],
        };
        window.done_bytes[0] = first_action_done_bytes;
        window
    }

    pub fn is_complete(&self) -> bool {
        self.oldest_index == self.actions.len()
    }

    /// Starts the actions whose dependencies are satisfied. `start_transfer` receives the action
    /// index, the transfer and its length in bytes.
    pub fn start_ready_actions(
        &mut self,
        mut start_transfer: impl FnMut(usize, P2pTransfer, usize),
    ) {
        let actions = &self.actions[self.oldest_index..];
        let visible = u128::MAX >> (MAX_WINDOW - self.plan.window_size.min(actions.len()));
        for position in list_set_bits(visible & !self.started) {
            let action = &actions[position];
            if action.completion_dependencies.shift_to_window(position) & !self.completed != 0
                || action.start_dependencies.shift_to_window(position) & !self.started != 0
            {
                continue;
            }
            self.started |= 1 << position;
            match action.transfer {
                Some(transfer) => {
                    start_transfer(self.oldest_index + position, transfer, action.bytes)
                }
                None => self.runnable |= 1 << position,
            }
        }
    }

    /// The local operations of the runnable actions.
    pub fn list_pending_ops(&self) -> impl Iterator<Item = LocalOp> {
        list_set_bits(self.runnable)
            .map(|position| self.actions[self.oldest_index + position].local_op)
    }

    pub fn complete_transfer(&mut self, action_index: usize) {
        self.runnable |= 1 << (action_index - self.oldest_index);
    }

    /// Advances each runnable action by one chunk, so that a chunk that is both sent and reduced is
    /// read from memory once.
    ///
    /// # Safety
    /// As for [`Executor::run`](super::Executor::run).
    #[inline]
    pub unsafe fn progress_actions(&mut self, shm: &mut ShmTransport) -> ProgressResult {
        let mut progress = ProgressResult::default();
        for position in list_set_bits(self.runnable) {
            // SAFETY: guaranteed by the caller.
            let Some(chunk_bytes) = (unsafe { self.progress_action(position, shm) }) else {
                continue;
            };
            progress.made_progress = true;
            let index = self.oldest_index + position;
            let done_bytes = &mut self.done_bytes[index % MAX_WINDOW];
            *done_bytes += chunk_bytes;
            if *done_bytes == self.actions[index].bytes {
                *done_bytes = 0;
                self.runnable ^= 1 << position;
                self.completed |= 1 << position;
                progress.completed_any = true;
            }
        }
        if progress.completed_any {
            self.slide();
        }
        progress
    }

    fn slide(&mut self) {
        let completed_count = self.completed.trailing_ones();
        self.oldest_index += completed_count as usize;
        for set in [
            &mut self.started,
            &mut self.completed,
            &mut self.runnable,
            &mut self.spilled,
        ] {
            *set = set.unbounded_shr(completed_count);
        }
    }

    fn get_done_bytes(&self, position: usize) -> usize {
        self.done_bytes[(self.oldest_index + position) % MAX_WINDOW]
    }

    #[inline(always)]
    unsafe fn progress_action(&mut self, position: usize, shm: &mut ShmTransport) -> Option<usize> {
        let mut action = &self.actions[self.oldest_index + position];
        let spilled_action;
        match (action.local_op, action.spill_buffer) {
            (LocalOp::Send { peer_index, .. }, Some(data)) if self.spilled >> position & 1 == 1 => {
                let local_op = LocalOp::Send { peer_index, data };
                spilled_action = Action {
                    local_op,
                    ..*action
                };
                action = &spilled_action;
            }
            (LocalOp::ReceiveReduce { peer_index, .. }, _)
                if self.would_overwrite_unsent_data(position) =>
            {
                if !shm.queues[peer_index].has_message(shm.call_id()) {
                    return None;
                }
                // SAFETY: guaranteed by the caller.
                unsafe { self.spill_unsent_data(position - 1) };
            }
            _ => {}
        }
        // SAFETY: guaranteed by the caller.
        unsafe {
            shm.progress_action(
                self.plan,
                action,
                self.get_done_bytes(position),
                self.buffers,
            )
        }
    }

    /// Whether the action's next chunk would overwrite data that the preceding send has not yet
    /// sent. Both actions use the same chunk boundaries.
    #[inline(always)]
    fn would_overwrite_unsent_data(&self, position: usize) -> bool {
        position.checked_sub(1).is_some_and(|send_position| {
            self.actions[self.oldest_index + send_position]
                .spill_buffer
                .is_some()
                && (self.completed | self.spilled) >> send_position & 1 == 0
                && self.get_done_bytes(send_position) == self.get_done_bytes(position)
        })
    }

    /// Waiting for the send instead would deadlock if its receiver first waits for its own send.
    #[cold]
    unsafe fn spill_unsent_data(&mut self, position: usize) {
        let (send, done_bytes) = (
            &self.actions[self.oldest_index + position],
            self.get_done_bytes(position),
        );
        if let (LocalOp::Send { data, .. }, Some(spill_buffer)) = (send.local_op, send.spill_buffer)
        {
            let [source, destination] =
                [data, spill_buffer].map(|location| self.buffers.get_address(location, done_bytes));
            // SAFETY: both ranges are as long as the send, and no other action uses the spill
            // buffer.
            unsafe {
                copy::copy_bytes(
                    source,
                    destination,
                    send.bytes - done_bytes,
                    StoreMode::Cached,
                )
            };
            self.spilled |= 1 << position;
        }
    }
}

/// The positions of the set bits, ascending.
fn list_set_bits(mut set: u128) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        lowest
    })
}

#[cfg(test)]
mod tests {
    use super::super::call_id::CallDescriptor;
    use super::super::kernel::ReductionKernel;
    use super::super::shm_transport::SegmentFile;
    use super::*;
    use crate::collectives::algorithms::WaitMode;
    use crate::collectives::collective::Collective;
    use crate::collectives::layout::{Layout, LayoutSize};
    use crate::collectives::reduction::{Datatype, Op};
    use crate::collectives::schedule::{Call, OperandSide, Schedule, Span};

    /// Many times the capacity of a ring buffer.
    const BYTES: usize = (1 << 20) + 3;

    type BuildSchedule = fn(&mut Schedule, usize, Span);

    fn exchange_through_scratch(schedule: &mut Schedule, peer: usize, data: Span) {
        let sum = schedule.allocate_scratch(data.len);
        schedule.send(peer, data);
        schedule.receive_reduce(peer, OperandSide::Left, data, sum);
        schedule.copy(sum, data);
    }

    fn exchange_in_place(schedule: &mut Schedule, peer: usize, data: Span) {
        schedule.send(peer, data);
        schedule.receive_reduce(peer, OperandSide::Left, data, data);
    }

    /// Sums in place on two interleaved ranks, and returns whether any scratch space was written.
    fn sum_in_place(algorithms: [BuildSchedule; 2]) -> bool {
        let layout = Layout::from_block_mapping(LayoutSize::uniform(1, 2));
        let (file, handle) = SegmentFile::create().unwrap();
        let mut transports =
            [0, 1].map(|rank| ShmTransport::attach(&file, handle, rank, 2).unwrap());
        let plans = [0, 1].map(|rank| {
            let call = Call {
                rank,
                in_place: true,
                ..Call::new(Collective::Allreduce, &layout, BYTES)
            };
            let mut schedule = Schedule::default();
            algorithms[rank](&mut schedule, 1 - rank, call.output());
            let kernel = ReductionKernel::new(Datatype::Uint8, Op::Sum);
            let descriptor = CallDescriptor::new(call.collective, BYTES, 0);
            Plan::compile(
                schedule,
                &call,
                descriptor,
                0,
                kernel,
                WaitMode::Spin,
                usize::MAX / 2,
            )
        });
        let make_value = |rank: usize, index: usize| (index % (101 + 6 * rank)) as u8;
        let mut data =
            [0, 1].map(|rank| Vec::from_iter((0..BYTES).map(|index| make_value(rank, index))));
        let mut scratch = [vec![0; BYTES], vec![0; BYTES]];
        let buffers = [0, 1].map(|rank| {
            let data = data[rank].as_mut_ptr();
            BufferPointers([data, data, scratch[rank].as_mut_ptr()])
        });
        let mut windows = [0, 1]
            .map(|rank| ActionWindow::new(&plans[rank], &plans[rank].actions, 0, &buffers[rank]));
        while !windows.iter().all(ActionWindow::is_complete) {
            let mut made_progress = false;
            for (window, shm) in windows.iter_mut().zip(&mut transports) {
                // Run each rank until it blocks.
                while !window.is_complete() && {
                    window
                        .start_ready_actions(|_, _, _| unreachable!("both ranks are on one node"));
                    // SAFETY: the buffers are as long as the plans need.
                    unsafe { window.progress_actions(shm) }.made_progress
                } {
                    made_progress = true;
                }
            }
            assert!(made_progress, "the ranks are deadlocked");
        }
        let expected =
            Vec::from_iter((0..BYTES).map(|index| make_value(0, index) + make_value(1, index)));
        assert!(data.iter().all(|data| *data == expected));
        scratch.iter().flatten().any(|&byte| byte != 0)
    }

    #[test]
    fn window_reduces_a_symmetric_exchange_without_scratch() {
        assert!(!sum_in_place([
            exchange_through_scratch,
            exchange_through_scratch
        ]));
    }

    #[test]
    fn window_spills_the_data_of_a_blocked_send() {
        assert!(sum_in_place([exchange_through_scratch, exchange_in_place]));
    }
}
