//! Entry points of the collectives that always go to the MPI library. They exist for `--stats`.
//!
//! A non-blocking call is timed until it returns, not until its request completes.

use std::ffi::c_int;

use colltune::runtime::interpose::{TypedBuffer, forward_to_pmpi};
use mpi::ffi::{MPI_Count, MPI_Datatype};

use crate::fortran::{self, Argument};
use crate::{Word, next_symbol};

/// Each entry gives a collective's name, its C symbol and its parameters. After `=>` come the count
/// and datatype of the message, if they are significant on all ranks.
macro_rules! define_counted_collectives {
    ($($name:literal $c_name:literal $parameters:tt $(=> $count:ident $datatype:ident)?;)*) => {$(
        define_counted_collectives!(@c_name $name, $c_name, c_int, $parameters $($count $datatype)?);
        define_counted_collectives!(@c_name $name, concat!($c_name, "_c"), MPI_Count, $parameters $($count $datatype)?);
        define_counted_collectives!(@fortran $name, concat!("mpi_", $name, "_"), $parameters $($count $datatype)?);
        define_counted_collectives!(@fortran $name, concat!("mpi_", $name, "_f08_"), $parameters $($count $datatype)?);
    )*};
    (@c_name $name:literal, $symbol:expr, $count_type:ty, ($($parameter:ident)*) $($count:ident $datatype:ident)?) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn entry($($parameter: Word),*) -> c_int {
                let library_function = next_symbol!(concat!("P", $symbol), unsafe extern "C" fn($($parameter: Word),*) -> c_int);
                let library_function = library_function.expect(concat!("the MPI library has no ", $symbol));
                let get_buffer = || None $(.or(Some(TypedBuffer::new(std::ptr::null(), $count as $count_type, MPI_Datatype($datatype as _)))))?;
                // SAFETY: the application's arguments are forwarded unchanged.
                unsafe { forward_to_pmpi($name, get_buffer, || library_function($($parameter),*)) }
            }
        };
    };
    (@fortran $name:literal, $symbol:expr, ($($parameter:ident)*) $($count:ident $datatype:ident)?) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C" fn entry($($parameter: Argument,)* error: *mut c_int) {
                let library_function = next_symbol!($symbol, unsafe extern "C" fn($($parameter: Argument,)* *mut c_int));
                let library_function = library_function.expect(concat!("the MPI library has no ", $symbol));
                // SAFETY: the application's arguments are forwarded unchanged.
                unsafe {
                    if !fortran::is_open_mpi() {
                        return library_function($($parameter,)* error);
                    }
                    let get_buffer = || None $(.or(Some(TypedBuffer::new(std::ptr::null(), fortran::read_integer($count), fortran::convert_datatype($datatype)))))?;
                    forward_to_pmpi($name, get_buffer, || {
                        library_function($($parameter,)* error);
                        error.as_ref().copied().unwrap_or(0)
                    });
                }
            }
        };
    };
}

define_counted_collectives! {
    "allgatherv" "MPI_Allgatherv" (send send_count send_type receive counts receive_offsets receive_type comm);
    "alltoallv" "MPI_Alltoallv" (send send_counts send_offsets send_type receive receive_counts receive_offsets receive_type comm);
    "alltoallw" "MPI_Alltoallw" (send send_counts send_offsets send_type receive receive_counts receive_offsets receive_type comm);
    "gatherv" "MPI_Gatherv" (send send_count send_type receive counts receive_offsets receive_type root comm);
    "scatterv" "MPI_Scatterv" (send counts send_offsets send_type receive count receive_type root comm);
    "scan" "MPI_Scan" (send receive count datatype op comm) => count datatype;
    "exscan" "MPI_Exscan" (send receive count datatype op comm) => count datatype;
    "iallreduce" "MPI_Iallreduce" (send receive count datatype op comm request) => count datatype;
    "ireduce" "MPI_Ireduce" (send receive count datatype op root comm request);
    "ireduce_scatter" "MPI_Ireduce_scatter" (send receive counts datatype op comm request);
    "ireduce_scatter_block" "MPI_Ireduce_scatter_block" (send receive count datatype op comm request) => count datatype;
    "ibcast" "MPI_Ibcast" (data count datatype root comm request);
    "iallgather" "MPI_Iallgather" (send send_count send_type receive count receive_type comm request) => count receive_type;
    "ialltoall" "MPI_Ialltoall" (send send_count send_type receive count receive_type comm request) => count receive_type;
    "igather" "MPI_Igather" (send send_count send_type receive count receive_type root comm request);
    "iscatter" "MPI_Iscatter" (send send_count send_type receive count receive_type root comm request);
    "ibarrier" "MPI_Ibarrier" (comm request);
    "iallgatherv" "MPI_Iallgatherv" (send send_count send_type receive counts receive_offsets receive_type comm request);
    "ialltoallv" "MPI_Ialltoallv" (send send_counts send_offsets send_type receive receive_counts receive_offsets receive_type comm request);
    "ialltoallw" "MPI_Ialltoallw" (send send_counts send_offsets send_type receive receive_counts receive_offsets receive_type comm request);
    "igatherv" "MPI_Igatherv" (send send_count send_type receive counts receive_offsets receive_type root comm request);
    "iscatterv" "MPI_Iscatterv" (send counts send_offsets send_type receive count receive_type root comm request);
    "iscan" "MPI_Iscan" (send receive count datatype op comm request) => count datatype;
    "iexscan" "MPI_Iexscan" (send receive count datatype op comm request) => count datatype;
}
