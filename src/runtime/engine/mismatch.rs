//! Mismatch detection: checks during a long wait whether a peer is late or has made a different
//! call.
//!
//! No check uses a timeout. Elapsed time only determines how often the checks run, so a rank may be
//! arbitrarily late.

use std::sync::Once;
use std::time::Duration;

use super::call_id::CallDescriptor;
use super::error::Mismatch;
use super::executor::Executor;
use super::plan::LocalOp;
use super::shm_queue::QueueHead;
use crate::runtime::diagnostics::print_diagnostic;

/// Probing every remote rank is slow, and a mismatch between nodes aborts the job anyway.
const NETWORK_CHECK_DELAY: Duration = Duration::from_millis(250);
/// The inter-node wait after which a warning is printed if a message of another call has arrived.
const SUSPECTED_MISMATCH_WARNING_DELAY: Duration = Duration::from_secs(10);
/// The inter-node wait after which a warning is always printed.
const LONG_WAIT_WARNING_DELAY: Duration = Duration::from_secs(600);

impl Executor {
    /// Checks the peers of `blocked_ops` and of the transfers in flight. Discards stale messages of
    /// failed calls that precede an expected message.
    #[cold]
    pub(super) fn check_peers(
        &mut self,
        blocked_ops: impl Iterator<Item = LocalOp>,
        descriptor: &CallDescriptor,
        wait_time: Duration,
    ) -> Result<(), Mismatch> {
        let call_id = self.shm.call_id();
        if let Some(peer_index) = self.shm.find_unmatched_library_call() {
            return Err(Mismatch::Library(peer_index));
        }
        for local_op in blocked_ops {
            let (LocalOp::Send { peer_index, .. }
            | LocalOp::Receive { peer_index, .. }
            | LocalOp::ReceiveReduce { peer_index, .. }) = local_op
            else {
                continue;
            };
            // Load the status before the queue, so that everything the peer sent earlier is
            // visible.
            let peer_call_id = self.shm.read_peer_call_id(peer_index);
            let has_left_call = peer_call_id != call_id && !peer_call_id.precedes(call_id, 0);
            let is_deadlocked = match local_op {
                LocalOp::Send { .. } => has_left_call,
                _ => match self.shm.queues[peer_index].skip_stale_messages(call_id) {
                    QueueHead::CurrentCall => false,
                    QueueHead::Empty => has_left_call,
                    QueueHead::OtherCall => true,
                },
            };
            if is_deadlocked {
                return Err(Mismatch::Local(peer_index));
            }
        }
        if wait_time >= NETWORK_CHECK_DELAY && self.p2p.has_pending_transfers() {
            if let Some(rank) = self.p2p.find_mismatched_sender() {
                return Err(Mismatch::Remote(rank));
            }
            self.report_long_wait(descriptor, wait_time);
        }
        Ok(())
    }

    /// A remote rank that sends nothing is indistinguishable from a late one, so this only warns.
    fn report_long_wait(&self, descriptor: &CallDescriptor, wait_time: Duration) {
        static REPORTED: Once = Once::new();
        let is_suspicious = || {
            wait_time >= SUSPECTED_MISMATCH_WARNING_DELAY && self.p2p.has_message_from_other_call()
        };
        if !REPORTED.is_completed() && (wait_time >= LONG_WAIT_WARNING_DELAY || is_suspicious()) {
            REPORTED.call_once(|| {
                print_diagnostic(format_args!(
                    "note: rank {} is still waiting in {descriptor} after {} s; a rank of another \
                     node is late, or made this call with other arguments",
                    self.p2p.channel.rank(),
                    wait_time.as_secs()
                ))
            });
        }
    }
}
