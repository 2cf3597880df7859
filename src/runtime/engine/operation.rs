//! The arguments of a collective call other than its buffers, and their execution by the MPI
//! library.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;

use anyhow::{Context as _, Result, ensure};
use mpi::ffi;
use mpi::topology::Communicator;

use super::error::LibraryError;
use super::handles::{self, IN_PLACE};
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::reduction::{Datatype, Op};
use crate::collectives::schedule::{BufferKind, Call, Span};

const MIN_LARGE_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    pub collective: Collective,
    /// The element count of the vector for allreduce, reduce, bcast and reduce_scatter, and of one
    /// rank's block for the other collectives.
    pub count: usize,
    pub datatype: Datatype,
    /// Ignored unless the collective reduces.
    pub op: Op,
    pub root: usize,
    pub in_place: bool,
}

impl Operation {
    /// The message size by which results and tables are indexed.
    pub fn bytes(&self) -> usize {
        self.count * self.datatype.size_bytes()
    }

    /// Whether the call is so large that its workspace allocation may fail, and that the cost of
    /// [`Engine::check_all_ranks_can_run`](super::Engine::check_all_ranks_can_run) is negligible.
    pub fn is_large(&self, rank_count: usize) -> bool {
        let block_count = match self.collective.is_sized_per_rank() {
            true => rank_count,
            false => 1,
        };
        self.bytes().saturating_mul(block_count) >= MIN_LARGE_BYTES
    }

    /// The [`Call`] that algorithms take. Its elements are bytes unless the collective is a
    /// reduction.
    pub fn to_call<'a>(&self, layout: &'a Layout, rank: usize) -> Call<'a> {
        let element_bytes = if self.collective.is_reduction() {
            self.datatype.size_bytes()
        } else {
            1
        };
        Call {
            rank,
            element_bytes,
            root: self.root,
            in_place: self.in_place,
            ..Call::new(self.collective, layout, self.bytes() / element_bytes)
        }
    }
}

/// The bytes that a call's input and output buffers must hold.
#[derive(Clone, Copy, Debug)]
pub struct BufferBytes {
    pub input: usize,
    pub output: usize,
}

impl BufferBytes {
    pub fn from_call(call: &Call) -> Self {
        let [input, output] = [BufferKind::Input, BufferKind::Output]
            .map(|buffer| call.buffer_len(buffer) * call.element_bytes);
        Self { input, output }
    }

    #[inline]
    pub fn check_lengths(self, input: &[u8], output: &[u8]) -> Result<()> {
        ensure!(
            input.len() >= self.input && output.len() >= self.output,
            "buffers too small: the call needs {} input bytes and {} output bytes, but got {} and {}",
            self.input,
            self.output,
            input.len(),
            output.len()
        );
        Ok(())
    }
}

/// An operation with its MPI arguments precomputed, so that running it in the MPI library costs no
/// more than a direct call.
pub struct LibraryCall<'a> {
    comm: ffi::MPI_Comm,
    comm_lifetime: PhantomData<&'a ()>,
    operation: Operation,
    buffer_bytes: BufferBytes,
    count: c_int,
    /// For reduce_scatter.
    receive_counts: Vec<c_int>,
    in_place: bool,
    datatype: ffi::MPI_Datatype,
    op: ffi::MPI_Op,
}

impl<'a> LibraryCall<'a> {
    /// `block_offsets` is as in [`Call`].
    pub fn new(
        comm: &'a (impl Communicator + ?Sized),
        operation: &Operation,
        block_offsets: Option<&[usize]>,
    ) -> Result<Self> {
        let (rank_count, rank) = (comm.size(), comm.rank());
        let layout = Layout::from_hosts((0..rank_count).map(|_| ()));
        let call = Call {
            block_offsets,
            ..operation.to_call(&layout, rank as usize)
        };
        validate_operation(operation, &call)?;
        let count = c_int::try_from(operation.count)
            .context("count exceeds MPI's limit of 2^31 - 1 elements")?;
        let vector = Span::from_start(BufferKind::Input, operation.count);
        let block_count = if operation.collective == Collective::ReduceScatter {
            call.rank_count()
        } else {
            0
        };
        Ok(Self {
            comm: comm.as_raw(),
            comm_lifetime: PhantomData,
            operation: *operation,
            buffer_bytes: BufferBytes::from_call(&call),
            count,
            receive_counts: (0..block_count)
                .map(|rank| call.get_rank_block(vector, rank).len as c_int)
                .collect(),
            in_place: call.is_in_place_on_rank(),
            datatype: handles::get_datatype_handle(operation.datatype),
            op: handles::get_op_handle(operation.op),
        })
    }

    /// The required buffer sizes.
    pub fn buffer_bytes(&self) -> BufferBytes {
        self.buffer_bytes
    }

    /// Calls `PMPI_X`. The buffers are as for [`Engine::run`](super::Engine::run).
    pub fn run(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.call_entry_point::<false>(input, output)
    }

    /// As [`run`](Self::run), but through `MPI_X`, which a preloaded library may replace.
    pub fn run_interposable(&self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.call_entry_point::<true>(input, output)
    }

    fn call_entry_point<const IS_INTERPOSABLE: bool>(
        &self,
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        self.buffer_bytes.check_lengths(input, output)?;
        // An empty slice may have address 1, which is Open MPI's `MPI_IN_PLACE`.
        let mut placeholder = [0u8; 2];
        let (input_placeholder, output_placeholder) = placeholder.split_at_mut(1);
        let input = if input.is_empty() {
            input_placeholder
        } else {
            input
        };
        let output = if output.is_empty() {
            output_placeholder
        } else {
            output
        };
        let mut send = input.as_ptr().cast::<c_void>();
        let mut receive = output.as_mut_ptr().cast::<c_void>();
        match (self.in_place, self.operation.collective) {
            (true, Collective::Scatter) => receive = IN_PLACE,
            (true, _) => send = IN_PLACE,
            (false, _) => {}
        }
        // SAFETY: the buffer lengths were checked above.
        let error = unsafe { self.execute::<IS_INTERPOSABLE>(send, receive) };
        ensure!(error == 0, LibraryError(error));
        Ok(())
    }

    /// Makes the call with these buffer arguments, and returns the library's error code.
    ///
    /// # Safety
    /// `send` and `receive` hold [`Self::buffer_bytes`], or are `MPI_IN_PLACE`.
    #[inline]
    pub(crate) unsafe fn execute<const IS_INTERPOSABLE: bool>(
        &self,
        send: *const c_void,
        receive: *mut c_void,
    ) -> c_int {
        use Collective::*;
        macro_rules! select {
            ($public:ident, $profiling:ident) => {
                if IS_INTERPOSABLE {
                    ffi::$public
                } else {
                    ffi::$profiling
                }
            };
        }
        let Self {
            comm,
            count,
            datatype,
            op,
            ..
        } = *self;
        let root = self.operation.root as c_int;
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self.operation.collective {
                Allreduce => {
                    select!(MPI_Allreduce, PMPI_Allreduce)(send, receive, count, datatype, op, comm)
                }
                Reduce => {
                    select!(MPI_Reduce, PMPI_Reduce)(send, receive, count, datatype, op, root, comm)
                }
                Bcast => select!(MPI_Bcast, PMPI_Bcast)(receive, count, datatype, root, comm),
                Allgather => select!(MPI_Allgather, PMPI_Allgather)(
                    send, count, datatype, receive, count, datatype, comm,
                ),
                ReduceScatter => select!(MPI_Reduce_scatter, PMPI_Reduce_scatter)(
                    send,
                    receive,
                    self.receive_counts.as_ptr(),
                    datatype,
                    op,
                    comm,
                ),
                ReduceScatterBlock => select!(MPI_Reduce_scatter_block, PMPI_Reduce_scatter_block)(
                    send, receive, count, datatype, op, comm,
                ),
                Alltoall => select!(MPI_Alltoall, PMPI_Alltoall)(
                    send, count, datatype, receive, count, datatype, comm,
                ),
                Gather => select!(MPI_Gather, PMPI_Gather)(
                    send, count, datatype, receive, count, datatype, root, comm,
                ),
                Scatter => select!(MPI_Scatter, PMPI_Scatter)(
                    send, count, datatype, receive, count, datatype, root, comm,
                ),
                Barrier => select!(MPI_Barrier, PMPI_Barrier)(comm),
            }
        }
    }
}

/// Rejects a root, operator or block offsets that are invalid in MPI.
pub(super) fn validate_operation(operation: &Operation, call: &Call) -> Result<()> {
    let Operation {
        collective,
        datatype,
        op,
        root,
        ..
    } = *operation;
    ensure!(
        root < call.rank_count(),
        "root {root} is out of range for a communicator of {} ranks",
        call.rank_count()
    );
    ensure!(
        !collective.is_reduction() || op.supports_datatype(datatype),
        "MPI does not define `{op}` on `{datatype}`"
    );
    if let Some(offsets) = call.block_offsets {
        let is_partition = offsets.len() == call.rank_count() + 1 && offsets.is_sorted();
        ensure!(
            is_partition && offsets[0] == 0 && offsets[call.rank_count()] == call.count,
            "reduce_scatter counts must have one entry for each of {} ranks and sum to {} elements",
            call.rank_count(),
            call.count
        );
    }
    Ok(())
}
