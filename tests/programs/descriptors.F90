! Rank 0 broadcasts through the bindings of descriptor_bindings.c, and the other ranks through mpif.h.
program descriptors
  implicit none
  include 'mpif.h'
  abstract interface
    subroutine bcast(array, count, datatype, root, comm, error) bind(c)
      type(*), dimension(..) :: array
      integer :: count, datatype, root, comm, error
    end subroutine
  end interface
  procedure(bcast), bind(c, name='mpi_bcast_f08ts_') :: bcast_descriptor
  procedure(bcast), bind(c, name='pmpi_bcast_f08ts_') :: pmpi_bcast_descriptor
  integer :: rank, error, root, i, values(6)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  do root = 0, 1
    values = [(10 * rank + i, i = 1, 6)]
    if (rank == 0) then
      call bcast_descriptor(values(1:6:2), 3, MPI_INTEGER, root, MPI_COMM_WORLD, error)
    else
      call MPI_Bcast(values, 3, MPI_INTEGER, root, MPI_COMM_WORLD, error)
    end if
    if (root == 0 .and. rank == 1 .and. any(values /= [1, 3, 5, 14, 15, 16])) error stop 'sent'
    if (root == 1 .and. rank == 0 .and. any(values /= [11, 2, 12, 4, 13, 6])) error stop 'received'
  end do
  ! This call must reach the library on rank 0 too, the only rank whose bindings were redirected.
  values = rank
  call pmpi_bcast_descriptor(values, 6, MPI_INTEGER, 1, MPI_COMM_WORLD, error)
  if (any(values /= 1)) error stop 'pmpi'
  call MPI_Finalize(error)
end program
