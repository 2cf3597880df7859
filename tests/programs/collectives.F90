! Calls each collective through one of the three Fortran bindings: -DHEADER, -DMODULE or -DF08.
program collectives
#if defined(F08)
  use mpi_f08
#elif defined(MODULE)
  use mpi
#endif
  implicit none
#if defined(HEADER)
  include 'mpif.h'
#endif
  integer :: rank, rank_count, error, i, scalar(1), local_value(1)
  integer, allocatable :: gathered(:), all_ranks(:), ones(:)
  double precision :: sums(1000)
#if defined(F08)
  type(MPI_Comm) :: copy
#else
  integer :: copy
#endif

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, rank_count, error)
  all_ranks = [(i, i = 0, rank_count - 1)]
  gathered = all_ranks
  ones = 1 + 0 * all_ranks
  local_value = rank

  sums = rank
  error = -1
  call MPI_Allreduce(MPI_IN_PLACE, sums, 1000, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  if (error /= MPI_SUCCESS .or. any(sums /= sum(all_ranks))) error stop 'allreduce'
  call MPI_Reduce(local_value, scalar, 1, MPI_INTEGER, MPI_MAX, 0, MPI_COMM_WORLD, error)
  if (rank == 0 .and. scalar(1) /= rank_count - 1) error stop 'reduce'
  scalar = rank
  call MPI_Bcast(scalar, 1, MPI_INTEGER, 1, MPI_COMM_WORLD, error)
  if (scalar(1) /= 1) error stop 'bcast'
  call MPI_Alltoall(all_ranks, 1, MPI_INTEGER, gathered, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  if (any(gathered /= rank)) error stop 'alltoall'
  call MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, gathered, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  if (any(gathered /= all_ranks)) error stop 'allgather'
  call MPI_Reduce_scatter(all_ranks, scalar, ones, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (scalar(1) /= rank * rank_count) error stop 'reduce_scatter'
  call MPI_Reduce_scatter_block(ones, scalar, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (scalar(1) /= rank_count) error stop 'reduce_scatter_block'
  call MPI_Scatter(all_ranks, 1, MPI_INTEGER, scalar, 1, MPI_INTEGER, 0, MPI_COMM_WORLD, error)
  if (scalar(1) /= rank) error stop 'scatter'
  gathered = -1
  call MPI_Gather(local_value, 1, MPI_INTEGER, gathered, 1, MPI_INTEGER, 0, MPI_COMM_WORLD, error)
  if (rank == 0 .and. any(gathered /= all_ranks)) error stop 'gather'
  call MPI_Scan(ones, scalar, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (scalar(1) /= rank + 1) error stop 'scan'
#if defined(F08)
  call MPI_Barrier(MPI_COMM_WORLD)
#else
  call MPI_Barrier(MPI_COMM_WORLD, error)
#endif
  call MPI_Comm_dup(MPI_COMM_WORLD, copy, error)
  call MPI_Barrier(copy, error)
  call MPI_Comm_free(copy, error)
  if (error /= MPI_SUCCESS .or. copy /= MPI_COMM_NULL) error stop 'comm_free'
  call MPI_Finalize(error)
end program
