//! The Rust API of the runtime.

use anyhow::Result;
use bytemuck::Pod;
use mpi::topology::Communicator;

use super::Error;
use super::call_cache::DirectMappedCache;
use super::policy::Policy;
use super::predict::ArrivalPredictor;
use super::selector::{SelectedPlan, Selector, check_policy_consistency};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;
use crate::collectives::reduction::{Datatype, Op};
use crate::runtime::engine::{CallDescriptor, LibraryCall, Operation};

/// An element type that collectives can transfer and reduce.
pub trait Element: Pod {
    const DATATYPE: Datatype;
}

macro_rules! impl_element {
    ($($element:ty => $datatype:ident),*) => {
        $(impl Element for $element {
            const DATATYPE: Datatype = Datatype::$datatype;
        })*
    };
}

impl_element!(i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64, f32 => Float, f64 => Double);
impl_element!(u8 => Uint8, u16 => Uint16, u32 => Uint32, u64 => Uint64);

enum Dispatch<'a> {
    Engine(SelectedPlan),
    /// An arrival-aware algorithm, and the fallback for calls in which no skew is predicted.
    ArrivalAware(Algorithm, Operation, Box<Self>),
    Library(LibraryCall<'a>),
    /// The library, for a collective that the engine runs at other sizes.
    LibraryWithHandshake(CallDescriptor, LibraryCall<'a>),
    /// The engine, or the library if a rank has no memory for the workspace.
    EngineWithFallback(SelectedPlan, LibraryCall<'a>),
}

/// A communicator whose collective algorithms are selected by a [`Policy`].
///
/// As in MPI, all ranks must make the same calls in the same order, with the same sizes, operator
/// and root. A call whose slices are too short returns an error on that rank before it sends
/// anything. Ranks with mismatched calls get an error; on several nodes, it is printed and the job
/// is aborted.
///
/// ```no_run
/// use colltune::reduction::Op;
/// use colltune::runtime::{Policy, Tuned};
///
/// let universe = mpi::initialize().unwrap();
/// let world = universe.world();
/// let mut tuned = Tuned::new(&world, &Policy::read("tuned/table.json")?)?;
/// let mut gradients = vec![1.0f32; 1 << 20];
/// tuned.allreduce_in_place(&mut gradients, Op::Sum)?;
/// # anyhow::Ok(())
/// ```
pub struct Tuned<'a> {
    comm: &'a dyn Communicator,
    rank_count: usize,
    selector: Selector,
    dispatch_cache: DirectMappedCache<Operation, Dispatch<'a>>,
}

impl<'a> Tuned<'a> {
    /// Collective: wraps the intra-communicator `comm`.
    ///
    /// It may create communicators, so call it only where `MPI_Comm_dup` would be safe. No other
    /// method creates any.
    ///
    /// # Errors
    /// [`Error::Setup`] on all ranks if their policies differ or they cannot share memory, and
    /// [`Error::InvalidArgument`] for an inter-communicator.
    pub fn new(comm: &'a dyn Communicator, policy: &Policy) -> Result<Self, Error> {
        if comm.test_inter() {
            return Err(Error::InvalidArgument(
                "Tuned does not support inter-communicators".into(),
            ));
        }
        // SAFETY: the borrow keeps the communicator valid.
        let mut selector = unsafe {
            check_policy_consistency(comm.as_raw(), policy.fingerprint(), [])
                .map_err(Error::from_setup)?;
            Selector::new(comm.as_raw(), policy).map_err(Error::from_setup)?
        };
        if selector.has_arrival_aware_algorithms() {
            selector.predictor.start().map_err(Error::from_setup)?;
        }
        let rank_count = comm.size() as usize;
        Ok(Self {
            comm,
            rank_count,
            selector,
            dispatch_cache: DirectMappedCache::default(),
        })
    }

    /// As `MPI_Allreduce`.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn allreduce<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<(), Error> {
        self.run_typed(
            Operation {
                op,
                ..make_operation::<T>(Collective::Allreduce, input.len())
            },
            input,
            output,
        )
    }

    /// As `MPI_Allreduce` with `MPI_IN_PLACE`.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn allreduce_in_place<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<(), Error> {
        self.run_typed(
            Operation {
                op,
                in_place: true,
                ..make_operation::<T>(Collective::Allreduce, data.len())
            },
            &[],
            data,
        )
    }

    /// `output` may be empty on non-root ranks.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn reduce<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
        root: usize,
    ) -> Result<(), Error> {
        self.run_typed(
            Operation {
                op,
                root,
                ..make_operation::<T>(Collective::Reduce, input.len())
            },
            input,
            output,
        )
    }

    /// As `MPI_Bcast`.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn bcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<(), Error> {
        self.run_typed(
            Operation {
                root,
                ..make_operation::<T>(Collective::Bcast, data.len())
            },
            &[],
            data,
        )
    }

    /// As `MPI_Allgather`.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn allgather<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        self.run_typed(
            make_operation::<T>(Collective::Allgather, input.len()),
            input,
            output,
        )
    }

    /// Rank `i` gets the next `counts[i]` elements of the reduced vector.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn reduce_scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: &[usize],
        op: Op,
    ) -> Result<(), Error> {
        let operation = Operation {
            op,
            ..make_operation::<T>(Collective::ReduceScatter, input.len())
        };
        let dispatch = self
            .select_dispatch(
                &operation,
                Some(&super::compute_block_offsets(counts.iter().copied())),
            )
            .map_err(Error::from_call)?;
        dispatch_call(
            &mut self.selector,
            &dispatch,
            bytemuck::cast_slice(input),
            bytemuck::cast_slice_mut(output),
        )
        .map_err(Error::from_call)
    }

    /// As `MPI_Reduce_scatter_block`.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn reduce_scatter_block<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        op: Op,
    ) -> Result<(), Error> {
        self.run_typed(
            Operation {
                op,
                ..make_operation::<T>(Collective::ReduceScatterBlock, output.len())
            },
            input,
            output,
        )
    }

    /// As `MPI_Alltoall`.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn alltoall<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        if !input.len().is_multiple_of(self.rank_count) {
            return Err(Error::InvalidArgument(format!(
                "alltoall: input.len() = {} is not a multiple of the communicator size {}",
                input.len(),
                self.rank_count
            )));
        }
        self.run_typed(
            make_operation::<T>(Collective::Alltoall, input.len() / self.rank_count),
            input,
            output,
        )
    }

    /// `output` may be empty on non-root ranks.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn gather<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<(), Error> {
        self.run_typed(
            Operation {
                root,
                ..make_operation::<T>(Collective::Gather, input.len())
            },
            input,
            output,
        )
    }

    /// `input` may be empty on non-root ranks.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        root: usize,
    ) -> Result<(), Error> {
        self.run_typed(
            Operation {
                root,
                ..make_operation::<T>(Collective::Scatter, output.len())
            },
            input,
            output,
        )
    }

    /// As `MPI_Barrier`.
    ///
    /// # Errors
    /// As for [`Tuned::run`].
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.run_typed::<u8>(make_operation::<u8>(Collective::Barrier, 0), &[], &mut [])
    }

    /// Runs any collective on byte buffers, which are as for
    /// [`Engine::run`](crate::runtime::engine::Engine::run).
    ///
    /// # Errors
    /// - [`Error::InvalidArgument`] if a buffer is too short, or the count, root or operator is
    ///   invalid.
    /// - [`Error::CallMismatch`] if another rank made a different call.
    /// - [`Error::OutOfMemory`] if the workspace cannot be allocated.
    /// - [`Error::Library`] if the MPI library returns an error.
    #[inline]
    pub fn run(
        &mut self,
        operation: &Operation,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        if let Some(dispatch) = self.dispatch_cache.get(operation) {
            return dispatch_call(&mut self.selector, dispatch, input, output)
                .map_err(Error::from_call);
        }
        let dispatch = self
            .select_dispatch(operation, None)
            .map_err(Error::from_call)?;
        dispatch_call(
            &mut self.selector,
            self.dispatch_cache.insert(*operation, dispatch),
            input,
            output,
        )
        .map_err(Error::from_call)
    }

    /// Marks the start of the compute phase before the next arrival-aware call. Progress hints are
    /// no-ops if the policy has no arrival-aware algorithm.
    pub fn begin(&mut self) {
        self.selector.predictor.mark_phase_start();
    }

    /// Announces the next arrival-aware call, before [`Tuned::progress`], so that part of it can
    /// overlap with this rank's computation. All ranks must announce it, under
    /// `MPI_THREAD_MULTIPLE`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the root or operator of `operation` is invalid.
    pub fn prepare(&mut self, operation: &Operation) -> Result<(), Error> {
        self.selector
            .announce_call(operation)
            .map_err(Error::from_call)
    }

    /// Reports that `fraction` of the phase since [`Tuned::begin`] is complete. Does not block.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] unless `0 < fraction <= 1`.
    pub fn progress(&mut self, fraction: f64) -> Result<(), Error> {
        self.selector
            .predictor
            .report_progress(fraction)
            .map_err(Error::from_call)
    }

    /// The number of calls that were planned from predicted arrival times.
    pub fn predicted_call_count(&self) -> u64 {
        self.selector.predictor.predicted_call_count
    }

    /// The name of the algorithm that would run `operation` if no skew is predicted.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if the root or operator of `operation` is invalid.
    pub fn select_algorithm(&mut self, operation: &Operation) -> Result<String, Error> {
        let selected = self
            .selector
            .select_plan(operation, None)
            .map_err(Error::from_call)?;
        Ok(selected.map_or(DEFAULT.to_owned(), |selected| {
            selected.algorithm.to_string()
        }))
    }

    fn run_typed<T: Element>(
        &mut self,
        operation: Operation,
        input: &[T],
        output: &mut [T],
    ) -> Result<(), Error> {
        self.run(
            &operation,
            bytemuck::cast_slice(input),
            bytemuck::cast_slice_mut(output),
        )
    }

    fn select_dispatch(
        &mut self,
        operation: &Operation,
        block_offsets: Option<&[usize]>,
    ) -> Result<Dispatch<'a>> {
        let comm = self.comm;
        let make_library_call = || LibraryCall::new(comm, operation, block_offsets);
        let balanced = match self.selector.select_plan(operation, block_offsets)? {
            Some(selected) if operation.is_large(self.rank_count) => match make_library_call() {
                Ok(call) => Dispatch::EngineWithFallback(selected, call),
                // The count exceeds the library's limit.
                Err(_) => Dispatch::Engine(selected),
            },
            Some(selected) => Dispatch::Engine(selected),
            None if self.selector.uses_engine_for(operation.collective) => {
                let descriptor =
                    CallDescriptor::new(operation.collective, operation.bytes(), operation.root);
                Dispatch::LibraryWithHandshake(descriptor, make_library_call()?)
            }
            None => Dispatch::Library(make_library_call()?),
        };
        Ok(match self.selector.select_arrival_aware_plan(operation)? {
            Some(selected) if self.selector.allows_reordering(operation) => {
                Dispatch::ArrivalAware(selected.algorithm, *operation, Box::new(balanced))
            }
            _ => balanced,
        })
    }
}

/// Collective, if the policy has an arrival-aware algorithm.
impl Drop for Tuned<'_> {
    fn drop(&mut self) {
        if let Some(predictor) = self
            .selector
            .predictor
            .take_predictor()
            .filter(|_| !std::thread::panicking())
        {
            predictor.close();
        }
    }
}

fn make_operation<T: Element>(collective: Collective, count: usize) -> Operation {
    Operation {
        collective,
        count,
        datatype: T::DATATYPE,
        op: Op::Sum,
        root: 0,
        in_place: false,
    }
}

#[inline]
fn dispatch_call(
    selector: &mut Selector,
    dispatch: &Dispatch,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    match dispatch {
        Dispatch::Engine(selected) => selector.engine.run(&selected.plan, input, output),
        Dispatch::Library(call) => call.run(input, output),
        Dispatch::LibraryWithHandshake(descriptor, call) => {
            call.buffer_bytes().check_lengths(input, output)?;
            selector.engine.announce_library_call(descriptor)?;
            call.run(input, output)
        }
        Dispatch::EngineWithFallback(selected, call) => {
            call.buffer_bytes().check_lengths(input, output)?;
            match selector
                .engine
                .check_all_ranks_can_run(&selected.plan, true)?
            {
                true => selector.engine.run(&selected.plan, input, output),
                false => call.run(input, output),
            }
        }
        Dispatch::ArrivalAware(algorithm, operation, balanced) => {
            let run = |predictor: &mut ArrivalPredictor| {
                predictor.run(algorithm, operation, input, output)
            };
            match selector.predictor.try_run(operation, run)? {
                true => Ok(()),
                false => dispatch_call(selector, balanced, input, output),
            }
        }
    }
}
