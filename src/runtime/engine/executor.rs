//! The progress loop, which executes a plan's actions as their dependencies complete.

use std::hint::spin_loop;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use super::backoff::Backoff;
use super::call_id::{CallDescriptor, Fingerprint};
use super::error::Mismatch;
use super::local_op::BufferPointers;
use super::p2p::P2pTransport;
use super::plan::{Action, Plan};
use super::shm_queue::MAX_CHUNK_BYTES;
use super::shm_transport::ShmTransport;
use super::window::ActionWindow;
use crate::collectives::algorithms::WaitMode;

pub struct Executor {
    pub shm: ShmTransport,
    pub p2p: P2pTransport,
    /// Whether ranks outnumber the cores that they run on.
    pub is_oversubscribed: bool,
}

/// Failed attempts, a few microseconds' worth, after which the in-order fast path is abandoned.
const MAX_IN_ORDER_ATTEMPTS: usize = 256;
/// `pause` costs a third of the core-to-core latency, so the first attempts omit it.
const ATTEMPTS_WITHOUT_PAUSE: usize = 128;

impl Executor {
    #[inline(always)]
    pub fn begin_call(&mut self, fingerprint: Fingerprint) {
        let call_id = self.shm.call_id().next(fingerprint);
        self.shm.publish_call_id(call_id);
        self.p2p.digest = call_id.extend_digest(self.p2p.digest);
    }

    /// Runs the actions in `range` for the current call. After an error, transfers may be in
    /// flight.
    ///
    /// # Safety
    /// `buffers` have the sizes that `plan` requires and do not overlap, and `plan` was compiled
    /// for this executor's rank and layout.
    #[inline(always)]
    pub unsafe fn run(
        &mut self,
        plan: &Plan,
        descriptor: &CallDescriptor,
        range: Range<usize>,
        buffers: &BufferPointers,
        wait_mode: WaitMode,
    ) -> Result<(), Mismatch> {
        // Fast path: program order satisfies every dependency, so no dependency tracking is needed
        // until an action blocks.
        let mut actions = &plan.actions[range];
        let (mut done_bytes, mut attempt_count) = (0, 0);
        while let [action, remaining @ ..] = actions {
            if action.bytes > MAX_CHUNK_BYTES
                || action.transfer.is_some()
                || attempt_count == MAX_IN_ORDER_ATTEMPTS
            {
                // SAFETY: guaranteed by the caller.
                return unsafe {
                    self.run_concurrently(plan, descriptor, actions, done_bytes, buffers, wait_mode)
                };
            }
            // SAFETY: guaranteed by the caller.
            match unsafe { self.shm.progress_action(plan, action, done_bytes, buffers) } {
                Some(chunk_bytes) if done_bytes + chunk_bytes == action.bytes => {
                    (actions, done_bytes, attempt_count) = (remaining, 0, 0)
                }
                Some(chunk_bytes) => (done_bytes, attempt_count) = (done_bytes + chunk_bytes, 0),
                None if self.is_oversubscribed => attempt_count = MAX_IN_ORDER_ATTEMPTS,
                None => {
                    attempt_count += 1;
                    if attempt_count > ATTEMPTS_WITHOUT_PAUSE {
                        spin_loop();
                    }
                }
            }
        }
        Ok(())
    }

    /// Exchanges an empty message in each direction between the first two ranks of the node.
    pub fn run_ping_pong(&mut self, sends_first: bool) {
        let mut backoff = Backoff::new(WaitMode::Spin, self.is_oversubscribed);
        let call_id = self.shm.call_id().with_fingerprint(Fingerprint::PING);
        for is_sender in [sends_first, !sends_first] {
            // SAFETY: the messages are empty, so no data is accessed.
            while !unsafe {
                match is_sender {
                    true => self.shm.queues[0].try_send_inline(call_id, std::ptr::dangling(), 0),
                    false => self.shm.queues[0].try_receive_inline(call_id, 0, |_| ()),
                }
            } {
                backoff.wait(&self.p2p);
            }
        }
    }

    #[inline(never)]
    unsafe fn run_concurrently(
        &mut self,
        plan: &Plan,
        descriptor: &CallDescriptor,
        actions: &[Action],
        first_action_done_bytes: usize,
        buffers: &BufferPointers,
        wait_mode: WaitMode,
    ) -> Result<(), Mismatch> {
        let run = AssertUnwindSafe(|| {
            let mut window = ActionWindow::new(plan, actions, first_action_done_bytes, buffers);
            // SAFETY: guaranteed by the caller.
            unsafe { self.drive_window(&mut window, descriptor, buffers, wait_mode) }
        });
        panic::catch_unwind(run).unwrap_or_else(|payload| {
            // Unwinding would free buffers that MPI may still write to.
            self.p2p.abort_if_pending();
            panic::resume_unwind(payload)
        })
    }

    #[inline(always)]
    unsafe fn drive_window(
        &mut self,
        window: &mut ActionWindow,
        descriptor: &CallDescriptor,
        buffers: &BufferPointers,
        wait_mode: WaitMode,
    ) -> Result<(), Mismatch> {
        let mut backoff = Backoff::new(wait_mode, self.is_oversubscribed);
        while !window.is_complete() {
            // SAFETY: no action that accesses this data starts until this one has completed.
            window.start_ready_actions(|action_index, transfer, bytes| unsafe {
                let data = buffers.get_address(transfer.data, 0);
                (self.p2p).start_transfer(action_index, transfer.kind, transfer.peer, data, bytes)
            });
            loop {
                // SAFETY: guaranteed by the caller.
                let progress = unsafe { window.progress_actions(&mut self.shm) };
                let mut made_progress = progress.made_progress;
                if self.p2p.has_pending_transfers() && backoff.should_poll(made_progress) {
                    self.p2p.poll(|action_index| {
                        window.complete_transfer(action_index);
                        made_progress = true;
                    });
                }
                if made_progress {
                    backoff.reset();
                } else {
                    backoff.wait(&self.p2p);
                    if let Some(wait_time) = backoff.poll_check_timer() {
                        self.check_peers(window.list_pending_ops(), descriptor, wait_time)?;
                    }
                }
                if progress.completed_any {
                    break;
                }
            }
        }
        Ok(())
    }
}
