//! Dispatches each call on a communicator to its engine or to the MPI library.

use std::fmt::Display;
use std::sync::{Arc, Once};

use mpi::ffi::MPI_Count;

use super::arguments::{CallSignature, CollectiveArguments, CommPosition, TypedBuffer};
use super::staging::{self, StagingBuffers};
use super::{gpu, process, validation};
use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;
use crate::runtime::call_cache::DirectMappedCache;
use crate::runtime::compute_block_offsets;
use crate::runtime::diagnostics::print_diagnostic;
use crate::runtime::engine::{CallDescriptor, CallResult, Operation, Plan, handles};
use crate::runtime::predict::ArrivalPredictor;
use crate::runtime::selector::{SelectedPlan, Selector};

/// From this size, staging a GPU buffer costs far more than an allreduce that checks for one.
const MIN_GPU_FALLBACK_BYTES: usize = 256 << 10;

pub enum DispatchOutcome {
    /// The caller must make the call in the library.
    Library,
    /// It has no data, so it is complete.
    Empty,
    Engine(Algorithm),
}

enum CallPath {
    /// The library, at every size.
    Library,
    /// The library, for a collective that the engine runs at other sizes.
    LibraryWithHandshake(CallDescriptor),
    Empty,
    Engine(Arc<Plan>),
}

/// A dispatch decision, reused for later calls with the same signature.
struct CachedDecision {
    path: CallPath,
    /// See [`CollectiveArguments::compute_alias_offset`].
    alias_offset: Option<usize>,
    is_aliased: bool,
    receive_counts: Box<[MPI_Count]>,
    /// If set, the decision applies only while arrival monitoring of this operation is paused.
    arrival_aware_operation: Option<Operation>,
}

pub struct CommDispatcher {
    pub selector: Selector,
    position: CommPosition,
    /// Whether any rank has a GPU driver loaded.
    has_gpu_driver: bool,
    decision_cache: DirectMappedCache<CallSignature, CachedDecision>,
    pub engine_call_count: u64,
}

impl CommDispatcher {
    pub fn new(selector: Selector, position: CommPosition, has_gpu_driver: bool) -> Self {
        Self {
            selector,
            position,
            has_gpu_driver,
            decision_cache: DirectMappedCache::default(),
            engine_call_count: 0,
        }
    }

    /// The fast path: applies a cached decision, or returns `None` if there is none. The result is
    /// true if the call is complete, and false if the caller must make it in the library.
    ///
    /// # Safety
    /// `arguments` are those of an MPI call on this communicator. Significant handles are valid or
    /// null, and the buffers are null or as long as the counts specify.
    #[inline(always)]
    pub unsafe fn dispatch_cached_call(
        &mut self,
        arguments: &CollectiveArguments,
    ) -> Option<CallResult<bool>> {
        let decision = self.decision_cache.get(&arguments.signature())?;
        // SAFETY: guaranteed by the caller.
        let get_receive_counts = || unsafe {
            arguments
                .receive_counts
                .iter_counts(self.position.rank_count)
        };
        if arguments.collective == Collective::ReduceScatter
            && !get_receive_counts().eq(decision.receive_counts.iter().copied())
            || arguments.is_aliased(decision.alias_offset) != decision.is_aliased
        {
            return None;
        }
        if let CallPath::Engine(plan) = &decision.path
            && gpu::may_be_in_use()
            && staging::has_device_buffer(arguments, plan)
        {
            return None;
        }
        // `skip_if_paused` counts the call, so no later check may fall back to `dispatch_call`.
        if (decision.arrival_aware_operation.as_ref())
            .is_some_and(|call| !self.selector.predictor.skip_if_paused(call))
        {
            return None;
        }
        let engine = &mut self.selector.engine;
        Some(match &decision.path {
            CallPath::Engine(plan) => {
                self.engine_call_count += 1;
                let (input, output) = (arguments.send.data.cast(), arguments.receive.data.cast());
                // SAFETY: a plan is cached only for predefined datatypes, which need no staging.
                unsafe { engine.execute(plan, input, output) }.map(|()| true)
            }
            CallPath::Library => Ok(false),
            CallPath::LibraryWithHandshake(descriptor) => {
                engine.announce_library_call(descriptor).map(|()| false)
            }
            CallPath::Empty => {
                engine.skip_empty_call(arguments.collective);
                Ok(true)
            }
        })
    }

    /// Validates the call, selects an algorithm, and runs it unless the library is selected.
    ///
    /// # Safety
    /// As for [`CommDispatcher::dispatch_cached_call`].
    #[inline(never)]
    pub unsafe fn dispatch_call(
        &mut self,
        arguments: &CollectiveArguments,
    ) -> CallResult<DispatchOutcome> {
        let (collective, position) = (arguments.collective, self.position);
        let uses_engine = self.selector.uses_engine_for(collective);
        // SAFETY: guaranteed by the caller. After validation, the call is legal on this rank.
        unsafe {
            let operation = arguments.to_operation(position).filter(|operation| {
                uses_engine
                    || !is_empty(operation)
                        && !self
                            .selector
                            .selects_library_default(collective, operation.bytes())
            });
            let Some(operation) = operation else {
                self.cache_decision(arguments, CallPath::Library, None);
                return Ok(DispatchOutcome::Library);
            };
            if validation::is_rejected(arguments, position) {
                return Ok(DispatchOutcome::Library);
            }
            // Libraries differ in how they treat unequal send and receive lengths on one rank.
            let has_equal_lengths = collective.is_reduction()
                || (arguments.list_significant_buffers(position))
                    .all(|buffer| buffer.bytes() == Some(operation.bytes()));
            if has_equal_lengths && is_empty(&operation) {
                self.cache_decision(arguments, CallPath::Empty, None);
                self.selector.engine.skip_empty_call(collective);
                return Ok(DispatchOutcome::Empty);
            }
            let arrival_aware = has_equal_lengths
                .then(|| self.select_arrival_aware_plan(&operation))
                .flatten();
            if let Some(selected) = &arrival_aware
                && self.try_run_arrival_aware(arguments, selected, &operation)?
            {
                self.engine_call_count += 1;
                return Ok(DispatchOutcome::Engine(selected.algorithm.clone()));
            }
            let arrival_aware_operation = arrival_aware.map(|_| operation);
            let descriptor = CallDescriptor::new(collective, operation.bytes(), operation.root);
            match (!is_empty(&operation)).then(|| self.select_plan(arguments, &operation)) {
                Some(Some(selected)) if has_equal_lengths => {
                    return self.run_in_engine(
                        arguments,
                        &operation,
                        selected,
                        arrival_aware_operation,
                    );
                }
                // Other ranks, whose lengths are equal, do not use the library at this size.
                Some(Some(_)) | None => self.selector.engine.confirm_library_call(&descriptor)?,
                Some(None) if uses_engine => {
                    self.cache_decision(
                        arguments,
                        CallPath::LibraryWithHandshake(descriptor),
                        arrival_aware_operation,
                    );
                    self.selector.engine.announce_library_call(&descriptor)?;
                }
                Some(None) => {
                    self.cache_decision(arguments, CallPath::Library, arrival_aware_operation)
                }
            }
            Ok(DispatchOutcome::Library)
        }
    }

    /// All ranks fall back to the library for a large call if any lacks memory or has a GPU buffer.
    unsafe fn run_in_engine(
        &mut self,
        arguments: &CollectiveArguments,
        operation: &Operation,
        SelectedPlan { algorithm, plan }: SelectedPlan,
        arrival_aware_operation: Option<Operation>,
    ) -> CallResult<DispatchOutcome> {
        // SAFETY: guaranteed by the caller.
        let staging_buffers =
            unsafe { StagingBuffers::allocate(self.position.rank, &plan, arguments) };
        let needs_gpu_check = self.has_gpu_driver && operation.bytes() >= MIN_GPU_FALLBACK_BYTES;
        if needs_gpu_check || operation.is_large(self.position.rank_count) {
            let is_on_gpu = needs_gpu_check && staging::has_device_buffer(arguments, &plan);
            if !self
                .selector
                .engine
                .check_all_ranks_can_run(&plan, staging_buffers.is_some() && !is_on_gpu)?
            {
                return Ok(DispatchOutcome::Library);
            }
        } else {
            // SAFETY: guaranteed by the caller.
            unsafe {
                self.cache_decision(
                    arguments,
                    CallPath::Engine(plan.clone()),
                    arrival_aware_operation,
                )
            };
        }
        let engine = &mut self.selector.engine;
        let staging_buffers = staging_buffers.ok_or_else(|| engine.fail_out_of_memory(&plan))?;
        self.engine_call_count += 1;
        staging_buffers.execute(|input, output| {
            // SAFETY: this engine compiled the plan, and the staged buffers have its sizes.
            unsafe { engine.execute(&plan, input, output) }.map(|()| true)
        })?;
        Ok(DispatchOutcome::Engine(algorithm))
    }

    /// Does nothing if the decision depends on a derived datatype, whose handle may be freed and
    /// reused.
    unsafe fn cache_decision(
        &mut self,
        arguments: &CollectiveArguments,
        path: CallPath,
        arrival_aware_operation: Option<Operation>,
    ) {
        let position = self.position;
        // SAFETY: guaranteed by the caller.
        unsafe {
            let is_predefined =
                |buffer: TypedBuffer| handles::classify_datatype(buffer.datatype).is_some();
            let alias_offset = match path {
                CallPath::Library
                    if arrival_aware_operation.is_none()
                        && arguments.has_predefined_datatype(position) =>
                {
                    None
                }
                _ if arguments
                    .list_significant_buffers(position)
                    .all(is_predefined) =>
                {
                    arguments.compute_alias_offset(position)
                }
                _ => return,
            };
            let decision = CachedDecision {
                path,
                alias_offset,
                is_aliased: arguments.is_aliased(alias_offset),
                receive_counts: arguments
                    .receive_counts
                    .iter_counts(position.rank_count)
                    .collect(),
                arrival_aware_operation,
            };
            self.decision_cache.insert(arguments.signature(), decision);
        }
    }

    unsafe fn select_plan(
        &mut self,
        arguments: &CollectiveArguments,
        operation: &Operation,
    ) -> Option<SelectedPlan> {
        let block_offsets = (operation.collective == Collective::ReduceScatter).then(|| {
            // SAFETY: guaranteed by the caller.
            let counts = unsafe {
                arguments
                    .receive_counts
                    .iter_counts(self.position.rank_count)
            };
            // A complex number is two of the engine's elements.
            let elements_per_item = operation.count / counts.clone().sum::<MPI_Count>() as usize;
            compute_block_offsets(counts.map(|count| count as usize * elements_per_item))
        });
        self.selector
            .select_plan(operation, block_offsets.as_deref())
            .ok()?
    }

    fn select_arrival_aware_plan(&mut self, operation: &Operation) -> Option<SelectedPlan> {
        let selected = self.selector.select_arrival_aware_plan(operation).ok()??;
        if !self.selector.allows_reordering(operation) {
            warn_float_reordering_disabled(&selected.algorithm);
            return None;
        }
        Some(selected)
    }

    /// Runs the call if skew is predicted, and returns whether it did.
    unsafe fn try_run_arrival_aware(
        &mut self,
        arguments: &CollectiveArguments,
        selected: &SelectedPlan,
        operation: &Operation,
    ) -> CallResult<bool> {
        // SAFETY: guaranteed by the caller. All plans for one call have the same buffer sizes.
        let Some(staging_buffers) =
            (unsafe { StagingBuffers::allocate(self.position.rank, &selected.plan, arguments) })
        else {
            // The other ranks are waiting in the predictor, which has no way to report an error.
            self.selector.engine.enable_abort_on_error();
            return Err(self.selector.engine.fail_out_of_memory(&selected.plan));
        };
        let run = |predictor: &mut ArrivalPredictor| {
            // SAFETY: the staged buffers have the call's sizes.
            Ok(staging_buffers.execute(|input, output| unsafe {
                Ok(predictor.execute(&selected.algorithm, operation, input, output))
            })?)
        };
        Ok(
            (self.selector.predictor.try_run(operation, run)).unwrap_or_else(|reason| {
                warn_prediction_failed(reason);
                false
            }),
        )
    }
}

fn is_empty(operation: &Operation) -> bool {
    operation.bytes() == 0 && operation.collective != Collective::Barrier
}

fn warn_float_reordering_disabled(algorithm: &Algorithm) {
    static LOGGED: Once = Once::new();
    log_once(
        &LOGGED,
        format_args!(
            "`{algorithm}` ignores arrival times in floating-point reductions, because reordering changes the rounding; pass --reorder-floats to allow it"
        ),
    );
}

fn warn_prediction_failed(reason: anyhow::Error) {
    static LOGGED: Once = Once::new();
    log_once(
        &LOGGED,
        format_args!("{reason:#}; assuming balanced arrivals"),
    );
}

fn log_once(logged: &Once, message: impl Display) {
    if !logged.is_completed() && process::get_world_rank() == Some(0) {
        logged.call_once(|| print_diagnostic(message));
    }
}
