//! Staging of derived datatypes and GPU buffers, which the engine cannot access directly.
//!
//! The MPI library packs them into contiguous host memory and unpacks them, with `MPI_Sendrecv` on
//! a duplicate of `MPI_COMM_SELF`.

use std::collections::TryReserveError;
use std::ffi::c_int;
use std::sync::{Mutex, PoisonError};

use mpi::ffi::{self, MPI_Comm};

use super::arguments::{CollectiveArguments, TypedBuffer, get_datatype_bytes};
use super::gpu;
use crate::collectives::collective::Collective;
use crate::runtime::channel::PrivateComm;
use crate::runtime::engine::handles::{self, PACKED, with_byte_datatype};
use crate::runtime::engine::{CallResult, Plan};

/// The maximum element count of one message.
const MAX_COUNT: usize = 1 << 30;

static LOOPBACK_COMM: Mutex<Option<PrivateComm>> = Mutex::new(None);

/// Returns whether staging is available, which must be known before the ranks create an engine.
pub fn init_loopback_comm() -> bool {
    let mut loopback = LOOPBACK_COMM.lock().unwrap_or_else(PoisonError::into_inner);
    if loopback.is_none() {
        // SAFETY: MPI is initialized.
        *loopback = unsafe { PrivateComm::new(ffi::RSMPI_COMM_SELF) };
    }
    loopback.is_some()
}

/// Whether `call` succeeds on the loopback communicator. True if that communicator is unavailable.
pub fn library_accepts(call: impl FnOnce(MPI_Comm) -> c_int) -> bool {
    init_loopback_comm();
    let loopback = LOOPBACK_COMM.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: the communicator is valid, and the lock prevents concurrent use.
    loopback.as_ref().is_none_or(|loopback| unsafe {
        ffi::PMPI_Comm_set_errhandler(loopback.as_raw(), ffi::RSMPI_ERRORS_RETURN);
        let error = call(loopback.as_raw());
        ffi::PMPI_Comm_set_errhandler(loopback.as_raw(), ffi::RSMPI_ERRORS_ARE_FATAL);
        error == 0
    })
}

/// The buffers that this rank's plan accesses. The others are not significant.
#[inline]
fn list_used_buffers(
    arguments: &CollectiveArguments,
    plan: &Plan,
) -> impl Iterator<Item = TypedBuffer> {
    let bytes = plan.buffer_bytes();
    let buffers = [
        (arguments.send, bytes.input),
        (arguments.receive, bytes.output),
    ];
    buffers
        .into_iter()
        .filter_map(|(user_buffer, bytes)| (bytes > 0).then_some(user_buffer))
}

#[inline(never)]
pub fn has_device_buffer(arguments: &CollectiveArguments, plan: &Plan) -> bool {
    list_used_buffers(arguments, plan).any(|user_buffer| gpu::is_device_pointer(user_buffer.data))
}

/// Contiguous host copies of those buffers of a call that need staging.
pub struct StagingBuffers<'a> {
    arguments: &'a CollectiveArguments,
    input: Option<StagingBuffer>,
    output: Option<StagingBuffer>,
    is_bcast_root: bool,
    output_holds_input: bool,
}

impl<'a> StagingBuffers<'a> {
    /// `None` if there is not enough memory.
    ///
    /// # Safety
    /// `arguments` form a legal call on `rank`, and `plan` was compiled for that call.
    pub unsafe fn allocate(
        rank: usize,
        plan: &Plan,
        arguments: &'a CollectiveArguments,
    ) -> Option<Self> {
        let bytes = plan.buffer_bytes();
        let is_bcast_root =
            arguments.collective == Collective::Bcast && arguments.root as usize == rank;
        let output_holds_input = bytes.input == 0
            && match arguments.collective {
                Collective::Bcast => is_bcast_root,
                collective => collective != Collective::Scatter,
            };
        // SAFETY: guaranteed by the caller.
        unsafe {
            Some(Self {
                arguments,
                input: StagingBuffer::allocate_if_needed(arguments.send, bytes.input).ok()?,
                output: StagingBuffer::allocate_if_needed(arguments.receive, bytes.output).ok()?,
                is_bcast_root,
                output_holds_input,
            })
        }
    }

    /// Calls `run` with contiguous host buffers. `run` returns whether it made the call, and so
    /// does this function.
    pub fn execute(
        mut self,
        run: impl FnOnce(*const u8, *mut u8) -> CallResult<bool>,
    ) -> CallResult<bool> {
        let filled_output = self.output.iter_mut().filter(|_| self.output_holds_input);
        for staging_buffer in self.input.iter_mut().chain(filled_output) {
            // SAFETY: guaranteed by the caller of `allocate`; each staging buffer has its user
            // buffer's size.
            unsafe { staging_buffer.copy_data(CopyDirection::Pack) };
        }
        let get_pointer = |staging_buffer: &mut Option<StagingBuffer>, user_buffer: TypedBuffer| {
            staging_buffer
                .as_mut()
                .map_or(user_buffer.data.cast(), |staging_buffer| {
                    staging_buffer.memory.as_mut_ptr()
                })
        };
        let has_run = run(
            get_pointer(&mut self.input, self.arguments.send),
            get_pointer(&mut self.output, self.arguments.receive),
        )?;
        if let Some(staging_buffer) = self
            .output
            .as_mut()
            .filter(|_| has_run && !self.is_bcast_root)
        {
            // SAFETY: as above.
            unsafe { staging_buffer.copy_data(CopyDirection::Unpack) };
        }
        Ok(has_run)
    }
}

#[derive(Clone, Copy)]
enum CopyDirection {
    Pack,
    Unpack,
}

struct StagingBuffer {
    user_buffer: TypedBuffer,
    bytes: usize,
    /// Only the capacity is used, which avoids zeroing it.
    memory: Vec<u8>,
}

impl StagingBuffer {
    unsafe fn allocate_if_needed(
        user_buffer: TypedBuffer,
        bytes: usize,
    ) -> Result<Option<Self>, TryReserveError> {
        let is_contiguous = || {
            // SAFETY: a buffer that the plan accesses has a valid datatype.
            handles::classify_datatype(user_buffer.datatype).is_some()
                || unsafe { handles::colltune_is_contiguous(user_buffer.datatype) } != 0
        };
        if bytes == 0 || is_contiguous() && !gpu::is_device_pointer(user_buffer.data) {
            return Ok(None);
        }
        let mut memory = Vec::new();
        memory.try_reserve_exact(bytes)?;
        Ok(Some(Self {
            user_buffer,
            bytes,
            memory,
        }))
    }

    unsafe fn copy_data(&mut self, direction: CopyDirection) {
        let loopback = LOOPBACK_COMM.lock().unwrap_or_else(PoisonError::into_inner);
        let comm = loopback
            .as_ref()
            .expect("the loopback communicator exists")
            .as_raw();
        let datatype = self.user_buffer.datatype;
        // SAFETY: the user buffer holds `bytes` bytes of elements with a stride of `extent`.
        unsafe {
            let (mut lower_bound, mut extent) = (0, 0);
            ffi::PMPI_Type_get_extent(datatype, &mut lower_bound, &mut extent);
            let element_bytes = get_datatype_bytes(datatype).expect("the datatype is valid");
            let element_count = self.bytes / element_bytes;
            for first_index in (0..element_count).step_by(MAX_COUNT) {
                let count = MAX_COUNT.min(element_count - first_index);
                let typed = (
                    self.user_buffer
                        .data
                        .wrapping_byte_offset((first_index as ffi::MPI_Aint * extent) as _),
                    count as c_int,
                    datatype,
                );
                with_byte_datatype(count * element_bytes, PACKED, |count, datatype| {
                    let packed = (
                        self.memory
                            .as_mut_ptr()
                            .add(first_index * element_bytes)
                            .cast(),
                        count,
                        datatype,
                    );
                    let (source, destination) = match direction {
                        CopyDirection::Pack => (typed, packed),
                        CopyDirection::Unpack => (packed, typed),
                    };
                    ffi::PMPI_Sendrecv(
                        source.0,
                        source.1,
                        source.2,
                        0,
                        0,
                        destination.0,
                        destination.1,
                        destination.2,
                        0,
                        0,
                        comm,
                        ffi::RSMPI_STATUS_IGNORE,
                    )
                });
            }
        }
    }
}
