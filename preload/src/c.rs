//! C entry points of the ten tunable collectives. C++ and mpi4py call them too.

use std::ffi::{c_int, c_void};

use colltune::collectives::collective::Collective::{self, *};
use colltune::runtime::interpose::{CollectiveArguments, TypedBuffer, intercept_collective};
use mpi::ffi::{self, MPI_Comm, MPI_Count, MPI_Datatype, MPI_Op};

use crate::next_symbol;

/// Defines each function with `int` counts and its MPI 4 large-count variant; ranks may mix them.
macro_rules! define_collectives {
    ($($name:ident $pmpi_name:ident $large_name:ident ($($parameter:ident: $type:ty),*) => $arguments:expr;)*) => {
        mod int {
            use super::*;
            type Count = c_int;
            $(
                #[unsafe(no_mangle)]
                pub unsafe extern "C" fn $name($($parameter: $type,)* comm: MPI_Comm) -> c_int {
                    // SAFETY: the application's arguments are forwarded unchanged.
                    unsafe { intercept_collective(&$arguments, comm, || ffi::$pmpi_name($($parameter,)* comm)) }
                }
            )*
        }
        mod large {
            use super::*;
            type Count = MPI_Count;
            $(
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $large_name($($parameter: $type,)* comm: MPI_Comm) -> c_int {
                    let library_function = next_symbol!(concat!("P", stringify!($large_name)), unsafe extern "C" fn($($type,)* MPI_Comm) -> c_int);
                    let library_function = library_function.expect("the MPI library has no large-count (`_c`) functions");
                    // SAFETY: the application's arguments are forwarded unchanged.
                    unsafe { intercept_collective(&$arguments, comm, || library_function($($parameter,)* comm)) }
                }
            )*
        }
        pub use int::*;
    };
}

type SendBuffer = *const c_void;
type ReceiveBuffer = *mut c_void;

#[inline(always)]
fn make_reduction_arguments(
    collective: Collective,
    send: SendBuffer,
    receive: ReceiveBuffer,
    count: impl Into<MPI_Count> + Copy,
    datatype: MPI_Datatype,
    op: MPI_Op,
) -> CollectiveArguments {
    CollectiveArguments {
        op,
        ..CollectiveArguments::new(
            collective,
            TypedBuffer::new(send, count, datatype),
            TypedBuffer::new(receive, count, datatype),
        )
    }
}

define_collectives! {
    MPI_Allreduce PMPI_Allreduce MPI_Allreduce_c (send: SendBuffer, receive: ReceiveBuffer, count: Count, datatype: MPI_Datatype, op: MPI_Op)
        => make_reduction_arguments(Allreduce, send, receive, count, datatype, op);
    MPI_Reduce PMPI_Reduce MPI_Reduce_c (send: SendBuffer, receive: ReceiveBuffer, count: Count, datatype: MPI_Datatype, op: MPI_Op, root: c_int)
        => CollectiveArguments { root, ..make_reduction_arguments(Reduce, send, receive, count, datatype, op) };
    MPI_Reduce_scatter PMPI_Reduce_scatter MPI_Reduce_scatter_c
        (send: SendBuffer, receive: ReceiveBuffer, counts: *const Count, datatype: MPI_Datatype, op: MPI_Op)
        => CollectiveArguments { receive_counts: counts.into(), ..make_reduction_arguments(ReduceScatter, send, receive, 0, datatype, op) };
    MPI_Reduce_scatter_block PMPI_Reduce_scatter_block MPI_Reduce_scatter_block_c
        (send: SendBuffer, receive: ReceiveBuffer, count: Count, datatype: MPI_Datatype, op: MPI_Op)
        => make_reduction_arguments(ReduceScatterBlock, send, receive, count, datatype, op);
    MPI_Bcast PMPI_Bcast MPI_Bcast_c (data: ReceiveBuffer, count: Count, datatype: MPI_Datatype, root: c_int)
        => CollectiveArguments { root, ..CollectiveArguments::new(Bcast, TypedBuffer::none(), TypedBuffer::new(data, count, datatype)) };
    MPI_Allgather PMPI_Allgather MPI_Allgather_c (send: SendBuffer, send_count: Count, send_type: MPI_Datatype, receive: ReceiveBuffer, receive_count: Count, receive_type: MPI_Datatype)
        => CollectiveArguments::new(Allgather, TypedBuffer::new(send, send_count, send_type), TypedBuffer::new(receive, receive_count, receive_type));
    MPI_Alltoall PMPI_Alltoall MPI_Alltoall_c (send: SendBuffer, send_count: Count, send_type: MPI_Datatype, receive: ReceiveBuffer, receive_count: Count, receive_type: MPI_Datatype)
        => CollectiveArguments::new(Alltoall, TypedBuffer::new(send, send_count, send_type), TypedBuffer::new(receive, receive_count, receive_type));
    MPI_Gather PMPI_Gather MPI_Gather_c (send: SendBuffer, send_count: Count, send_type: MPI_Datatype, receive: ReceiveBuffer, receive_count: Count, receive_type: MPI_Datatype, root: c_int)
        => CollectiveArguments { root, ..CollectiveArguments::new(Gather, TypedBuffer::new(send, send_count, send_type), TypedBuffer::new(receive, receive_count, receive_type)) };
    MPI_Scatter PMPI_Scatter MPI_Scatter_c (send: SendBuffer, send_count: Count, send_type: MPI_Datatype, receive: ReceiveBuffer, receive_count: Count, receive_type: MPI_Datatype, root: c_int)
        => CollectiveArguments { root, ..CollectiveArguments::new(Scatter, TypedBuffer::new(send, send_count, send_type), TypedBuffer::new(receive, receive_count, receive_type)) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPI_Barrier(comm: MPI_Comm) -> c_int {
    let arguments = CollectiveArguments::new(Barrier, TypedBuffer::none(), TypedBuffer::none());
    // SAFETY: the application's arguments are forwarded unchanged.
    unsafe { intercept_collective(&arguments, comm, || ffi::PMPI_Barrier(comm)) }
}
