//! The raw arguments of an intercepted collective call, and their translation to an [`Operation`].

use std::ffi::{c_int, c_void};
use std::hash::{Hash, Hasher};
use std::{ptr, slice};

use mpi::ffi::{self, MPI_Count, MPI_Datatype, MPI_Op};

use crate::collectives::collective::Collective;
use crate::collectives::reduction::{Datatype, Op};
use crate::runtime::engine::Operation;
use crate::runtime::engine::handles::{self, DatatypeClass, IN_PLACE};

/// A buffer with its count and datatype. If it is not significant on this rank, all may be garbage.
#[derive(Clone, Copy)]
pub struct TypedBuffer {
    pub data: *mut c_void,
    pub count: MPI_Count,
    pub datatype: MPI_Datatype,
}

impl TypedBuffer {
    #[inline(always)]
    pub fn new(data: *const c_void, count: impl Into<MPI_Count>, datatype: MPI_Datatype) -> Self {
        Self {
            data: data.cast_mut(),
            count: count.into(),
            datatype,
        }
    }

    #[inline(always)]
    pub fn none() -> Self {
        // SAFETY: reads a predefined MPI handle.
        Self::new(ptr::null(), 0, unsafe { ffi::RSMPI_DATATYPE_NULL })
    }

    #[inline(always)]
    fn classify_address(self) -> u8 {
        u8::from(self.data.is_null()) | u8::from(self.data == IN_PLACE) << 1
    }

    /// The size in bytes, or `None` for invalid arguments, which the library should report.
    ///
    /// # Safety
    /// The datatype is valid or null.
    pub unsafe fn bytes(self) -> Option<usize> {
        // SAFETY: guaranteed by the caller.
        usize::try_from(self.count)
            .ok()?
            .checked_mul(unsafe { get_datatype_bytes(self.datatype) }?)
    }
}

/// # Safety
/// `datatype` is valid or null.
pub unsafe fn get_datatype_bytes(datatype: MPI_Datatype) -> Option<usize> {
    let mut bytes: MPI_Count = -1;
    // SAFETY: guaranteed by the caller.
    unsafe {
        if datatype != ffi::RSMPI_DATATYPE_NULL {
            ffi::PMPI_Type_size_x(datatype, &mut bytes);
        }
    }
    bytes.try_into().ok()
}

/// The `recvcounts` array of a reduce_scatter.
#[derive(Clone, Copy)]
pub enum ReceiveCounts {
    None,
    Int(*const c_int),
    Large(*const MPI_Count),
}

impl From<*const c_int> for ReceiveCounts {
    fn from(counts: *const c_int) -> Self {
        Self::Int(counts)
    }
}

impl From<*const MPI_Count> for ReceiveCounts {
    fn from(counts: *const MPI_Count) -> Self {
        Self::Large(counts)
    }
}

impl ReceiveCounts {
    /// # Safety
    /// The array is null, or has `rank_count` entries.
    #[inline(always)]
    pub unsafe fn iter_counts(self, rank_count: usize) -> impl Iterator<Item = MPI_Count> + Clone {
        // SAFETY: guaranteed by the caller.
        let (int_counts, large_counts): (&[c_int], &[MPI_Count]) = unsafe {
            match self {
                Self::Int(counts) if !counts.is_null() => {
                    (slice::from_raw_parts(counts, rank_count), &[])
                }
                Self::Large(counts) if !counts.is_null() => {
                    (&[], slice::from_raw_parts(counts, rank_count))
                }
                _ => (&[], &[]),
            }
        };
        int_counts
            .iter()
            .map(|&count| count.into())
            .chain(large_counts.iter().copied())
    }
}

/// A process's rank in an intra-communicator, and the communicator's size.
#[derive(Clone, Copy)]
pub struct CommPosition {
    pub rank: usize,
    pub rank_count: usize,
}

pub struct CollectiveArguments {
    pub collective: Collective,
    pub send: TypedBuffer,
    /// For bcast, the only buffer.
    pub receive: TypedBuffer,
    pub op: MPI_Op,
    pub root: c_int,
    pub receive_counts: ReceiveCounts,
}

/// The cache key of a call: all arguments except the receive counts and ordinary buffer addresses.
#[derive(PartialEq)]
pub struct CallSignature {
    collective: Collective,
    /// Which buffers are null or `MPI_IN_PLACE`.
    special_buffers: u8,
    root: c_int,
    counts: [MPI_Count; 2],
    datatypes: [MPI_Datatype; 2],
    op: MPI_Op,
}

impl Eq for CallSignature {}

impl Hash for CallSignature {
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Pack every argument that commonly varies into one word, so that only one word is hashed.
        let handles = (self.datatypes[1].0 as usize).wrapping_add((self.op.0 as usize) << 7);
        let packed_fields = self.collective as usize
            | usize::from(self.special_buffers) << 4
            | (self.root as usize) << 8;
        let counts = (self.counts[0] as usize).wrapping_add((self.counts[1] as usize) << 1);
        state.write_usize(counts ^ packed_fields << 24 ^ handles << 8);
    }
}

impl CollectiveArguments {
    /// A call without an operator, root or receive counts.
    #[inline(always)]
    pub fn new(collective: Collective, send: TypedBuffer, receive: TypedBuffer) -> Self {
        Self {
            collective,
            send,
            receive,
            op: handles::get_op_handle(Op::Sum),
            root: 0,
            receive_counts: ReceiveCounts::None,
        }
    }

    #[inline(always)]
    pub(super) fn signature(&self) -> CallSignature {
        CallSignature {
            collective: self.collective,
            special_buffers: self.send.classify_address() | self.receive.classify_address() << 2,
            root: self.root,
            counts: [self.send.count, self.receive.count],
            datatypes: [self.send.datatype, self.receive.datatype],
            op: self.op,
        }
    }

    /// The send and receive buffers, if significant at `position`. For reduce_scatter, their counts
    /// are computed from the receive counts, and are negative if those are invalid.
    unsafe fn select_buffers(&self, position: CommPosition) -> [Option<TypedBuffer>; 2] {
        use Collective::*;
        let is_root = self.root as usize == position.rank;
        let (mut send, mut receive) = (self.send, self.receive);
        let has_input = send.data != IN_PLACE;
        if self.collective == ReduceScatter {
            // SAFETY: guaranteed by the caller.
            let (total, local_count) = unsafe {
                (
                    self.sum_receive_counts(position),
                    self.receive_counts
                        .iter_counts(position.rank_count)
                        .nth(position.rank),
                )
            };
            send.count = total.unwrap_or(-1);
            receive.count = total
                .and(local_count)
                .filter(|_| has_input)
                .unwrap_or(send.count);
        }
        let (uses_send, uses_receive) = match self.collective {
            Barrier => (false, false),
            Bcast => (false, true),
            Reduce | Gather if !is_root => (true, false),
            Scatter => (is_root, !is_root || receive.data != IN_PLACE),
            _ => (has_input, true),
        };
        [uses_send.then_some(send), uses_receive.then_some(receive)]
    }

    /// The buffers that are significant at `position`.
    ///
    /// # Safety
    /// The receive counts are null, or have an entry for each rank.
    pub(super) unsafe fn list_significant_buffers(
        &self,
        position: CommPosition,
    ) -> impl Iterator<Item = TypedBuffer> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.select_buffers(position) }
            .into_iter()
            .flatten()
    }

    /// `None` if the array is null, or has a negative count.
    unsafe fn sum_receive_counts(&self, position: CommPosition) -> Option<MPI_Count> {
        // SAFETY: guaranteed by the caller.
        let mut counts = unsafe { self.receive_counts.iter_counts(position.rank_count) }.peekable();
        counts.peek()?;
        counts.try_fold(0, |sum: MPI_Count, count| {
            sum.checked_add(count).filter(|_| count >= 0)
        })
    }

    /// The send address minus the receive address at which this rank's input aliases its output, as
    /// in an in-place call. `None` if there is no such offset.
    ///
    /// # Safety
    /// As for [`CollectiveArguments::compute_message_bytes`].
    pub(super) unsafe fn compute_alias_offset(&self, position: CommPosition) -> Option<usize> {
        // SAFETY: guaranteed by the caller.
        let [send, receive] = unsafe { self.select_buffers(position) };
        let (send, receive) = (send?, receive?);
        // SAFETY: guaranteed by the caller.
        let bytes = unsafe { receive.bytes() }.filter(|&bytes| bytes > 0)?;
        let have_same_type_and_count =
            (send.count, send.datatype) == (receive.count, receive.datatype);
        let local_block_offset =
            handles::classify_datatype(send.datatype).map(|_| position.rank.wrapping_mul(bytes));
        match self.collective {
            collective if collective.is_reduction() => Some(0),
            _ if !have_same_type_and_count => None,
            Collective::Alltoall => Some(0),
            Collective::Scatter => local_block_offset.map(usize::wrapping_neg),
            _ => local_block_offset,
        }
    }

    #[inline(always)]
    pub(super) fn is_aliased(&self, alias_offset: Option<usize>) -> bool {
        alias_offset == Some(self.send.data.addr().wrapping_sub(self.receive.data.addr()))
    }

    /// Aliased buffers are erroneous, but count as in place if the library tolerates them.
    unsafe fn is_in_place(&self, position: CommPosition) -> bool {
        let buffer = match self.collective {
            Collective::Scatter => self.receive,
            _ => self.send,
        };
        // SAFETY: guaranteed by the caller.
        buffer.data == IN_PLACE || self.is_aliased(unsafe { self.compute_alias_offset(position) })
    }

    /// The buffer whose count and datatype determine the message size on this rank.
    fn get_sizing_buffer(&self, position: CommPosition) -> TypedBuffer {
        let is_root = self.root as usize == position.rank;
        match self.collective {
            Collective::Gather if !is_root => self.send,
            Collective::Scatter if is_root => self.send,
            _ => self.receive,
        }
    }

    /// The message size by which tables are indexed.
    ///
    /// # Safety
    /// The datatypes that are significant at `position` and the receive counts are valid or null.
    pub(super) unsafe fn compute_message_bytes(&self, position: CommPosition) -> Option<usize> {
        let buffer = self.get_sizing_buffer(position);
        // SAFETY: guaranteed by the caller.
        unsafe {
            match self.collective {
                Collective::Barrier => Some(0),
                Collective::ReduceScatter => {
                    let count = self.sum_receive_counts(position)?;
                    TypedBuffer { count, ..buffer }.bytes()
                }
                _ => buffer.bytes(),
            }
        }
    }

    /// Whether the sizing datatype is predefined, so that its handle cannot be freed and reused.
    pub(super) fn has_predefined_datatype(&self, position: CommPosition) -> bool {
        self.collective == Collective::Barrier
            || handles::classify_datatype(self.get_sizing_buffer(position).datatype).is_some()
    }

    /// `None` if the engine does not support the call.
    ///
    /// # Safety
    /// As for [`CollectiveArguments::compute_message_bytes`].
    pub(super) unsafe fn to_operation(&self, position: CommPosition) -> Option<Operation> {
        let (datatype, op) = match self.collective.is_reduction() {
            // SAFETY: guaranteed by the caller.
            true => unsafe { translate_reduction(self.receive.datatype, self.op) }?,
            false => (Datatype::Uint8, Op::Sum),
        };
        // SAFETY: guaranteed by the caller.
        let (bytes, in_place) = unsafe {
            (
                self.compute_message_bytes(position)?,
                self.is_in_place(position),
            )
        };
        Some(Operation {
            collective: self.collective,
            count: bytes / datatype.size_bytes(),
            datatype,
            op,
            root: self.root.try_into().ok()?,
            in_place,
        })
    }
}

/// Complex sums are treated as sums of pairs of reals. Returns `None` for unsupported combinations,
/// which the library reduces or rejects.
unsafe fn translate_reduction(datatype: MPI_Datatype, op: MPI_Op) -> Option<(Datatype, Op)> {
    use Datatype::*;
    let op = handles::find_op(op)?;
    // SAFETY: `classify_datatype` has confirmed that the datatype is predefined.
    let datatype = match (
        handles::classify_datatype(datatype)?,
        unsafe { get_datatype_bytes(datatype) }?,
        op,
    ) {
        (DatatypeClass::Signed, 1, _) => Int8,
        (DatatypeClass::Signed, 2, _) => Int16,
        (DatatypeClass::Signed, 4, _) => Int32,
        (DatatypeClass::Signed, 8, _) => Int64,
        (DatatypeClass::Unsigned, 1, _) => Uint8,
        (DatatypeClass::Unsigned, 2, _) => Uint16,
        (DatatypeClass::Unsigned, 4, _) => Uint32,
        (DatatypeClass::Unsigned, 8, _) => Uint64,
        (DatatypeClass::Byte, 1, Op::Band | Op::Bor | Op::Bxor) => Uint8,
        (DatatypeClass::FortranInteger, _, Op::Land | Op::Lor | Op::Lxor) => return None,
        (DatatypeClass::FortranInteger, 4, _) => Int32,
        (DatatypeClass::FortranInteger, 8, _) => Int64,
        (DatatypeClass::Floating, 4, _) | (DatatypeClass::Complex, 8, Op::Sum) => Float,
        (DatatypeClass::Floating, 8, _) | (DatatypeClass::Complex, 16, Op::Sum) => Double,
        _ => return None,
    };
    op.supports_datatype(datatype).then_some((datatype, op))
}
