//! Executes an action's local operation (shared-memory transfer, reduction or copy) chunk by chunk.

use std::ops::Range;

use super::copy::{self, StoreMode};
use super::plan::{Action, BufferOffset, LocalOp, Plan};
use super::shm_queue::{MAX_INLINE_BYTES, select_chunk_bytes};
use super::shm_transport::ShmTransport;

/// The base address of each [`BufferKind`](crate::collectives::schedule::BufferKind).
pub struct BufferPointers(pub [*mut u8; 3]);

impl BufferPointers {
    #[inline(always)]
    pub(super) fn get_address(&self, location: BufferOffset, done_bytes: usize) -> *mut u8 {
        self.0[location.buffer as usize].wrapping_add(location.offset + done_bytes)
    }
}

impl ShmTransport {
    /// Executes an inline-sized action completely, or returns false without side effects.
    #[inline(always)]
    unsafe fn try_execute_inline(
        &mut self,
        plan: &Plan,
        action: &Action,
        buffers: &BufferPointers,
    ) -> bool {
        let (bytes, call_id) = (action.bytes, self.call_id());
        // SAFETY: the plan's offsets are within `buffers`, and matching messages have equal
        // lengths.
        unsafe {
            match action.local_op {
                LocalOp::Send { peer_index, data } => self.queues[peer_index].try_send_inline(
                    call_id,
                    buffers.get_address(data, 0),
                    bytes,
                ),
                LocalOp::Receive { peer_index, .. } | LocalOp::ReceiveReduce { peer_index, .. } => {
                    self.queues[peer_index].try_receive_inline(call_id, bytes, |message| {
                        write_result(
                            plan,
                            action.local_op,
                            buffers,
                            message,
                            0..bytes,
                            StoreMode::Cached,
                        )
                    })
                }
                _ => {
                    write_result(
                        plan,
                        action.local_op,
                        buffers,
                        std::ptr::null(),
                        0..bytes,
                        StoreMode::Cached,
                    );
                    true
                }
            }
        }
    }

    /// Executes the next chunk of an action and returns its length, or `None` if the action is
    /// blocked.
    ///
    /// # Safety
    /// As for [`Executor::run`](super::Executor::run), and the action's first `done_bytes` are
    /// complete.
    #[inline(always)]
    pub(super) unsafe fn progress_action(
        &mut self,
        plan: &Plan,
        action: &Action,
        done_bytes: usize,
        buffers: &BufferPointers,
    ) -> Option<usize> {
        // SAFETY: guaranteed by the caller.
        unsafe {
            if action.bytes <= MAX_INLINE_BYTES {
                self.try_execute_inline(plan, action, buffers)
                    .then_some(action.bytes)
            } else {
                self.try_execute_chunk(plan, action, done_bytes, buffers)
            }
        }
    }

    #[inline(never)]
    unsafe fn try_execute_chunk(
        &mut self,
        plan: &Plan,
        action: &Action,
        done_bytes: usize,
        buffers: &BufferPointers,
    ) -> Option<usize> {
        let Action {
            local_op,
            bytes,
            store_mode,
            ..
        } = *action;
        let call_id = self.call_id();
        // SAFETY: as in `try_execute_inline`.
        unsafe {
            match local_op {
                LocalOp::Nop => Some(bytes),
                LocalOp::Send { peer_index, data } => self.queues[peer_index].try_send_chunk(
                    call_id,
                    buffers.get_address(data, 0),
                    done_bytes,
                    bytes,
                ),
                LocalOp::Receive { peer_index, .. } | LocalOp::ReceiveReduce { peer_index, .. } => {
                    self.queues[peer_index].try_receive_chunk(
                        call_id,
                        done_bytes,
                        bytes,
                        |message, len| {
                            write_result(
                                plan,
                                local_op,
                                buffers,
                                message,
                                done_bytes..done_bytes + len,
                                store_mode,
                            )
                        },
                    )
                }
                LocalOp::Reduce { .. } | LocalOp::Copy { .. } => {
                    let len = select_chunk_bytes(bytes).min(bytes - done_bytes);
                    write_result(
                        plan,
                        local_op,
                        buffers,
                        std::ptr::null(),
                        done_bytes..done_bytes + len,
                        store_mode,
                    );
                    Some(len)
                }
            }
        }
    }
}

/// Writes the bytes in `range` of the operation's result. For a receive, `message` points to the
/// incoming bytes of that range.
#[inline(always)]
unsafe fn write_result(
    plan: &Plan,
    local_op: LocalOp,
    buffers: &BufferPointers,
    message: *const u8,
    range: Range<usize>,
    store_mode: StoreMode,
) {
    let get_address = |location| buffers.get_address(location, range.start);
    let len = range.end - range.start;
    // SAFETY: the plan's ranges are within `buffers`, and are identical or disjoint.
    unsafe {
        let ((left, right), into) = match local_op {
            LocalOp::Nop | LocalOp::Send { .. } => return,
            LocalOp::Receive { into, .. } => {
                return copy::copy_bytes(message, get_address(into), len, store_mode);
            }
            LocalOp::Copy { from, into } => {
                return copy::copy_bytes(get_address(from), get_address(into), len, store_mode);
            }
            LocalOp::ReceiveReduce {
                incoming,
                operand,
                into,
                ..
            } => (incoming.order_operands(message, get_address(operand)), into),
            LocalOp::Reduce { left, right, into } => (
                (
                    get_address(left).cast_const(),
                    get_address(right).cast_const(),
                ),
                into,
            ),
        };
        let kernel = plan
            .kernel
            .expect("a plan with reduction steps has a kernel");
        kernel.apply(left, right, get_address(into), len);
    }
}
