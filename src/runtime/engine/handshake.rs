//! Handshakes that detect ranks splitting one erroneous call between the engine and the MPI
//! library.
//!
//! A rank inside a library collective cannot be notified of a mismatch, or stopped from matching a
//! later call. So when the choice depends on the message size, the ranks confirm a library call
//! with a one-byte allreduce in the engine. The handshakes stop once a collective keeps using the
//! library.

use std::sync::Arc;

use strum::EnumCount;

use super::call_id::{CallDescriptor, Fingerprint};
use super::error::CallResult;
use super::{Engine, Operation, Plan};
use crate::collectives::algorithms::{Algorithm, PlanningContext};
use crate::collectives::collective::Collective;
use crate::collectives::reduction::{Datatype, Op};

/// The number of initial library calls of each collective that have a handshake.
const INITIAL_HANDSHAKE_COUNT: u8 = 100;

/// Determines which library calls have a handshake. Identical on all ranks, even after a failed
/// call.
#[derive(Default)]
pub struct HandshakeState {
    /// Whether the collective's previous call did not go to the library.
    pub is_due: [bool; Collective::COUNT],
    counts: [u8; Collective::COUNT],
    plan: Option<Arc<Plan>>,
}

impl Engine {
    /// Counts a zero-byte call, which needs no communication.
    #[inline]
    pub fn skip_empty_call(&mut self, collective: Collective) {
        self.begin_call(collective, Fingerprint::EMPTY);
    }

    /// Collective: precedes a library call of a collective that the engine runs at other sizes.
    #[inline]
    pub fn announce_library_call(&mut self, descriptor: &CallDescriptor) -> CallResult {
        let index = descriptor.collective as usize;
        if self.handshakes.is_due[index] || self.handshakes.counts[index] < INITIAL_HANDSHAKE_COUNT
        {
            return self.confirm_library_call(descriptor);
        }
        self.executor.begin_call(Fingerprint::LIBRARY);
        self.executor.shm.publish_library_call();
        Ok(())
    }

    /// [`Engine::announce_library_call`], always with a handshake.
    pub fn confirm_library_call(&mut self, descriptor: &CallDescriptor) -> CallResult {
        self.allreduce_or(descriptor, false)?;
        let index = descriptor.collective as usize;
        self.handshakes.is_due[index] = false;
        self.handshakes.counts[index] = self.handshakes.counts[index].saturating_add(1);
        Ok(())
    }

    /// Collective: allocates the plan's workspace, and returns whether all ranks succeeded and
    /// passed `can_run`. If not, all ranks must make the call in the library.
    pub fn check_all_ranks_can_run(&mut self, plan: &Plan, can_run: bool) -> CallResult<bool> {
        let can_run = can_run && self.reserve_workspace(plan.scratch_bytes).is_some();
        let any_rank_failed = self.allreduce_or(&plan.descriptor.for_handshake(), !can_run)?;
        if any_rank_failed {
            // Release the memory for the library to use.
            self.workspace = None;
        }
        Ok(!any_rank_failed)
    }

    /// Collective: whether any rank sets `flag`.
    #[inline(never)]
    fn allreduce_or(&mut self, descriptor: &CallDescriptor, flag: bool) -> CallResult<bool> {
        let plan = (self.handshakes.plan.take()).unwrap_or_else(|| self.plan_handshake());
        let (input, mut output) = (u8::from(flag), 0);
        self.begin_call(descriptor.collective, descriptor.fingerprint);
        let actions = 0..plan.actions.len();
        // SAFETY: this engine compiled the plan, for one byte of input and one byte of output.
        let result = unsafe {
            self.execute_range(
                &plan,
                descriptor,
                actions,
                &input,
                &mut output,
                plan.wait_mode,
            )
        };
        self.handshakes.plan = Some(plan);
        result.map(|()| output != 0)
    }

    fn plan_handshake(&mut self) -> Arc<Plan> {
        let operation = Operation {
            collective: Collective::Allreduce,
            count: 1,
            datatype: Datatype::Uint8,
            op: Op::Bor,
            root: 0,
            in_place: false,
        };
        Algorithm::parse(operation.collective, "recursive-doubling")
            .and_then(|algorithm| {
                self.compile_plan(&algorithm, &operation, None, &PlanningContext::default())
            })
            .ok()
            .flatten()
            .expect("recursive doubling applies to every layout")
    }
}
