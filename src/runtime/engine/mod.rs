//! Executes schedules on MPI ranks: over shared memory within a node, and MPI point-to-point calls
//! between nodes. `docs/engine.md` describes the protocols and invariants.
//!
//! A schedule is compiled once into a [`Plan`], so a repeated call allocates nothing. Memory safety
//! depends on the bounds checks of that compilation. Every message identifies its call, so ranks
//! with mismatched arguments get an error instead of each other's data.

mod backoff;
mod cache_locality;
mod call_id;
mod copy;
mod error;
mod executor;
pub mod handles;
mod handshake;
mod kernel;
mod local_op;
mod mismatch;
mod operation;
mod p2p;
mod plan;
mod setup;
mod shm_queue;
mod shm_transport;
mod window;

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use anyhow::{Result, ensure};
pub use call_id::CallDescriptor;
use call_id::Fingerprint;
use error::Mismatch;
pub use error::{CallError, CallResult, LibraryError};
use executor::Executor;
use handshake::HandshakeState;
use kernel::ReductionKernel;
use local_op::BufferPointers;
use memmap2::MmapMut;
use mpi::ffi::{self, MPI_Comm};
use mpi::topology::Communicator;
pub use operation::{BufferBytes, LibraryCall, Operation};
pub use plan::Plan;
use rustc_hash::FxHashMap;
pub(crate) use setup::gather_host_names;

use crate::collectives::algorithms::arrival::ArrivalEstimates;
use crate::collectives::algorithms::{Algorithm, PlanningContext, WaitMode};
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::schedule::Call;
use crate::runtime::diagnostics::print_diagnostic;

/// The plan cache is cleared when it holds more steps than this, which is about 8 MiB.
const MAX_CACHED_STEPS: usize = 1 << 16;
/// The fixed size of a cached plan, in steps.
const PLAN_OVERHEAD_STEPS: usize = 4;
/// A larger workspace is unmapped after the call.
const MAX_RETAINED_WORKSPACE_BYTES: usize = 64 << 20;
/// The library's progress engine is driven at this interval even if the rank never waits.
const CALLS_PER_PROGRESS: u64 = 64;
const FOREIGN_PLAN_MESSAGE: &str = "the plan was compiled by another engine";

#[derive(PartialEq, Eq, Hash)]
struct PlanKey {
    algorithm: Algorithm,
    operation: Operation,
    block_offsets: Option<Box<[usize]>>,
    arrivals: Option<ArrivalEstimates>,
}

/// One rank's state for executing collectives on one communicator. It calls MPI, so it is not
/// `Send`.
pub struct Engine {
    executor: Executor,
    /// Unique in this process.
    id: u64,
    /// Whether an error aborts the job, because some ranks could not be notified of it.
    aborts_on_error: bool,
    handshakes: HandshakeState,
    layout: Layout,
    rank: usize,
    plan_cache: FxHashMap<PlanKey, Arc<Plan>>,
    cached_step_count: usize,
    workspace: Option<MmapMut>,
}

impl Engine {
    /// Collective over an intra-communicator. Fails on all ranks or on none.
    pub fn new(comm: &(impl Communicator + ?Sized)) -> Result<Self> {
        ensure!(
            !comm.test_inter(),
            "the engine does not support inter-communicators"
        );
        // SAFETY: the borrow keeps the communicator valid.
        unsafe { Self::from_raw(comm.as_raw()) }
    }

    /// # Safety
    /// `comm` is a valid intra-communicator.
    pub unsafe fn from_raw(comm: MPI_Comm) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        // SAFETY: guaranteed by the caller.
        let (layout, rank, executor) = unsafe { setup::init_transports(comm) }?;
        Ok(Self {
            executor,
            id: NEXT_ID.fetch_add(1, Relaxed),
            aborts_on_error: layout.node_count() > 1,
            handshakes: HandshakeState::default(),
            layout,
            rank,
            plan_cache: FxHashMap::default(),
            cached_step_count: 0,
            workspace: None,
        })
    }

    /// Makes every later error print its message and abort the job.
    pub fn enable_abort_on_error(&mut self) {
        self.aborts_on_error = true;
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Whether ranks outnumber the cores in this rank's affinity mask.
    pub fn is_oversubscribed(&self) -> bool {
        self.executor.is_oversubscribed
    }

    /// Compiles this rank's part of a call, or returns the cached plan. `block_offsets` is as in
    /// [`Call`]. `context.forest` must be the same in every call on this engine.
    ///
    /// Returns `None` on all ranks if the algorithm is not applicable.
    pub fn compile_plan(
        &mut self,
        algorithm: &Algorithm,
        operation: &Operation,
        block_offsets: Option<&[usize]>,
        context: &PlanningContext,
    ) -> Result<Option<Arc<Plan>>> {
        static CACHE_BYTES: LazyLock<usize> = LazyLock::new(setup::read_last_level_cache_bytes);
        let key = PlanKey {
            algorithm: algorithm.clone(),
            operation: *operation,
            block_offsets: block_offsets.map(Box::from),
            arrivals: context
                .arrivals
                .clone()
                .filter(|_| algorithm.uses_arrivals()),
        };
        if let Some(plan) = self.plan_cache.get(&key) {
            return Ok(Some(plan.clone()));
        }
        let call = Call {
            block_offsets,
            ..operation.to_call(&self.layout, self.rank)
        };
        operation::validate_operation(operation, &call)?;
        if algorithm.family().collective != call.collective
            || !algorithm.is_applicable(&call, context)
        {
            return Ok(None);
        }
        let kernel = ReductionKernel::new(operation.datatype, operation.op);
        let node_rank_count = self.layout.ranks_on(self.layout.node_of(self.rank)).len();
        let schedule = algorithm.build_schedule(&call, context);
        let plan = Arc::new(Plan::compile(
            schedule,
            &call,
            CallDescriptor::from_algorithm(algorithm, operation, block_offsets),
            self.id,
            kernel,
            algorithm.wait_mode(),
            *CACHE_BYTES / node_rank_count,
        ));

        if self.cached_step_count > MAX_CACHED_STEPS {
            self.plan_cache.clear();
            self.cached_step_count = 0;
        }
        self.cached_step_count += PLAN_OVERHEAD_STEPS + plan.actions.len();
        self.plan_cache.insert(key, plan.clone());
        Ok(Some(plan))
    }

    /// Collective: runs a plan of this engine. For bcast and in-place calls, the data is in
    /// `output`, except at the root of an in-place scatter, where it stays in `input`.
    ///
    /// If the ranks run plans for different calls, those that miss data as a result get an error.
    /// On several nodes, that error aborts the job.
    #[inline]
    pub fn run(&mut self, plan: &Plan, input: &[u8], output: &mut [u8]) -> Result<()> {
        ensure!(plan.engine_id == self.id, "{FOREIGN_PLAN_MESSAGE}");
        plan.buffer_bytes().check_lengths(input, output)?;
        // SAFETY: this engine compiled the plan, and the borrowed buffers are long enough and
        // disjoint.
        Ok(unsafe { self.execute(plan, input.as_ptr(), output.as_mut_ptr()) }?)
    }

    /// [`Engine::run`] on raw buffers.
    ///
    /// # Safety
    /// This engine compiled `plan`. The buffers hold [`Plan::buffer_bytes`] and do not overlap.
    #[inline(always)]
    pub unsafe fn execute(&mut self, plan: &Plan, input: *const u8, output: *mut u8) -> CallResult {
        let (descriptor, actions) = (&plan.descriptor, 0..plan.actions.len());
        self.begin_call(descriptor.collective, descriptor.fingerprint);
        // SAFETY: guaranteed by the caller.
        unsafe { self.execute_range(plan, descriptor, actions, input, output, plan.wait_mode) }
    }

    /// Runs the steps before `Step::Arrive`, sleeping while it waits. The next call on this engine
    /// must be [`Engine::execute_post_arrival`] with the same plan.
    ///
    /// # Panics
    /// If another engine compiled `plan`.
    pub fn execute_pre_arrival(&mut self, plan: &Plan) -> CallResult {
        assert!(plan.engine_id == self.id, "{FOREIGN_PLAN_MESSAGE}");
        let (descriptor, actions) = (&plan.descriptor, 0..plan.pre_arrival_action_count);
        let (input, output) = (ptr::null(), ptr::null_mut());
        self.begin_call(descriptor.collective, descriptor.fingerprint);
        // SAFETY: `Plan::compile` asserts that these steps touch only scratch space.
        unsafe { self.execute_range(plan, descriptor, actions, input, output, WaitMode::Sleep) }
    }

    /// Completes a call that [`Engine::execute_pre_arrival`] started.
    ///
    /// # Safety
    /// As for [`Engine::execute`].
    pub unsafe fn execute_post_arrival(
        &mut self,
        plan: &Plan,
        input: *const u8,
        output: *mut u8,
    ) -> CallResult {
        let actions = plan.pre_arrival_action_count..plan.actions.len();
        // SAFETY: guaranteed by the caller.
        unsafe {
            self.execute_range(
                plan,
                &plan.descriptor,
                actions,
                input,
                output,
                plan.wait_mode,
            )
        }
    }

    /// Fails a call on this rank with `MPI_ERR_NO_MEM`, so that no other rank keeps waiting for it.
    #[cold]
    pub fn fail_out_of_memory(&mut self, plan: &Plan) -> Box<CallError> {
        self.begin_call(plan.descriptor.collective, plan.descriptor.fingerprint);
        self.fail_call(&plan.descriptor, handles::ERR_NO_MEM, "out of memory")
    }

    #[inline(always)]
    fn begin_call(&mut self, collective: Collective, fingerprint: Fingerprint) {
        self.executor.begin_call(fingerprint);
        self.handshakes.is_due[collective as usize] = true;
    }

    #[inline(always)]
    unsafe fn execute_range(
        &mut self,
        plan: &Plan,
        descriptor: &CallDescriptor,
        range: Range<usize>,
        input: *const u8,
        output: *mut u8,
        wait_mode: WaitMode,
    ) -> CallResult {
        let scratch_bytes = plan.scratch_bytes;
        let Some(scratch) = self.reserve_workspace(scratch_bytes) else {
            return Err(self.fail_call(descriptor, handles::ERR_NO_MEM, "out of memory"));
        };
        let buffers = BufferPointers([input.cast_mut(), output, scratch]);
        let is_final_range = range.end == plan.actions.len();
        // SAFETY: the caller guarantees `input` and `output`, and the workspace holds
        // `scratch_bytes`.
        if let Err(mismatch) = unsafe {
            self.executor
                .run(plan, descriptor, range, &buffers, wait_mode)
        } {
            return Err(self.fail_for_mismatch(descriptor, mismatch));
        }
        if (self.executor.shm.call_id().sequence_number()).is_multiple_of(CALLS_PER_PROGRESS) {
            self.executor.p2p.channel.make_progress();
        }
        if scratch_bytes > MAX_RETAINED_WORKSPACE_BYTES && is_final_range {
            self.workspace = None;
        }
        Ok(())
    }

    /// `None` if the memory cannot be mapped.
    #[inline(always)]
    fn reserve_workspace(&mut self, bytes: usize) -> Option<*mut u8> {
        match &mut self.workspace {
            _ if bytes == 0 => Some(ptr::dangling_mut()),
            Some(mapping) if mapping.len() >= bytes => Some(mapping.as_mut_ptr()),
            _ => self.grow_workspace(bytes),
        }
    }

    #[cold]
    fn grow_workspace(&mut self, bytes: usize) -> Option<*mut u8> {
        self.workspace = None;
        // A retained workspace grows geometrically, if enough memory is available.
        let rounded_bytes = bytes
            .min(MAX_RETAINED_WORKSPACE_BYTES)
            .next_power_of_two()
            .max(bytes);
        let mapping = MmapMut::map_anon(rounded_bytes)
            .or_else(|_| MmapMut::map_anon(bytes))
            .ok()?;
        // Huge pages avoid most page faults. This is only a hint, so errors are ignored.
        let _ = mapping.advise(memmap2::Advice::HugePage);
        Some(self.workspace.insert(mapping).as_mut_ptr())
    }

    #[cold]
    fn fail_for_mismatch(
        &mut self,
        descriptor: &CallDescriptor,
        mismatch: Mismatch,
    ) -> Box<CallError> {
        const ARGUMENTS: &str = "count, datatype, operator, root or collective";
        let node_ranks = self.layout.ranks_on(self.layout.node_of(self.rank));
        let peers = Vec::from_iter(node_ranks.iter().filter(|&&rank| rank != self.rank));
        let library_peer_index = match mismatch {
            Mismatch::Library(peer_index) => Some(peer_index),
            _ => self.executor.shm.find_recent_library_call(),
        };
        let cause = match (library_peer_index, mismatch) {
            (Some(peer_index), _) | (_, Mismatch::Library(peer_index)) => format!(
                "the ranks disagree on the {ARGUMENTS} of this call or an earlier one, \
                 which rank {} made in the MPI library",
                peers[peer_index]
            ),
            (_, Mismatch::Local(peer_index)) => format!(
                "the ranks disagree on the {ARGUMENTS}: rank {} made another call or failed",
                peers[peer_index]
            ),
            (_, Mismatch::Remote(rank)) => format!(
                "the ranks disagree on the {ARGUMENTS} of this call or an earlier one: \
                 rank {rank} sent another call's message"
            ),
        };
        // The library would match the peer's pending messages with a later call.
        self.aborts_on_error |= library_peer_index.is_some();
        self.fail_call(descriptor, handles::ERR_TRUNCATE, &cause)
    }

    /// Notifies the other ranks of the node that this rank has left the current call.
    #[cold]
    fn fail_call(
        &mut self,
        descriptor: &CallDescriptor,
        class: c_int,
        cause: &str,
    ) -> Box<CallError> {
        let message = format!("{descriptor} failed on rank {}: {cause}", self.rank);
        if self.aborts_on_error {
            print_diagnostic(format_args!("{message}; aborting"));
            // SAFETY: MPI is initialized.
            unsafe { ffi::PMPI_Abort(ffi::RSMPI_COMM_WORLD, class) };
            std::process::abort();
        }
        let shm = &mut self.executor.shm;
        shm.publish_call_id(shm.call_id().with_fingerprint(Fingerprint::FAILED));
        self.workspace
            .take_if(|mapping| mapping.len() > MAX_RETAINED_WORKSPACE_BYTES);
        Box::new(CallError { class, message })
    }

    /// Collective: measures the one-way core-to-core latency of a cache line. Returns it on the
    /// first two ranks of each node, unless they are oversubscribed.
    pub fn measure_core_to_core_latency_ns(&mut self) -> Option<f64> {
        const SAMPLE_COUNT: usize = 5;
        const ROUND_TRIP_COUNT: usize = 4;
        let &[first, second, ..] = self.layout.ranks_on(self.layout.node_of(self.rank)) else {
            return None;
        };
        if self.rank != first && self.rank != second {
            return None;
        }
        let mut times = [(); SAMPLE_COUNT].map(|()| {
            let start = Instant::now();
            (0..ROUND_TRIP_COUNT).for_each(|_| self.executor.run_ping_pong(self.rank == first));
            start.elapsed()
        });
        times.sort();
        (!self.is_oversubscribed())
            .then(|| times[SAMPLE_COUNT / 2].as_nanos() as f64 / (2 * ROUND_TRIP_COUNT) as f64)
    }
}
