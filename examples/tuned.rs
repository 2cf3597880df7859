//! Makes each collective through the Rust API, and checks what it gives.
//!
//!     mpirun -np 2 target/release/examples/tuned tuned/table.json

use anyhow::{Context, Result};
use colltune::reduction::Op;
use colltune::runtime::{Policy, Tuned};
use mpi::topology::Communicator;

fn main() -> Result<()> {
    let table = std::env::args().nth(1).context("name a table")?;
    let universe = mpi::initialize().context("MPI is already running")?;
    let world = universe.world();
    let mut tuned = Tuned::new(&world, &Policy::read(table)?)?;

    let (rank, ranks) = (world.rank(), world.size());
    let everyone: Vec<i32> = (0..ranks).collect();
    let total: i32 = everyone.iter().sum();
    let last = everyone.len() - 1;
    let (mut one, mut all) = ([0], vec![0; everyone.len()]);

    tuned.allreduce(&[rank], &mut one, Op::Sum)?;
    assert_eq!(one, [total]);

    let mut gradients = vec![f64::from(rank); 100_000];
    tuned.allreduce_in_place(&mut gradients, Op::Max)?;
    assert!(gradients.iter().all(|&most| most == last as f64));

    one = [rank];
    tuned.bcast(&mut one, last)?;
    assert_eq!(one, [ranks - 1]);

    tuned.allgather(&[rank], &mut all)?;
    assert_eq!(all, everyone);

    tuned.alltoall(&everyone, &mut all)?;
    assert!(all.iter().all(|&value| value == rank));

    tuned.reduce_scatter_block(&everyone, &mut one, Op::Sum)?;
    assert_eq!(one, [rank * ranks]);

    // All of the vector goes to rank 0.
    let mut counts = vec![0; everyone.len()];
    counts[0] = 1;
    let share = &mut one[..counts[rank as usize]];
    tuned.reduce_scatter(&[rank], share, &counts, Op::Sum)?;
    assert!(share.iter().all(|&value| value == total));

    tuned.scatter(&everyone, &mut one, 0)?;
    assert_eq!(one, [rank]);

    tuned.reduce(&[rank], &mut one, Op::Sum, 0)?;
    tuned.gather(&[rank], &mut all, 0)?;
    tuned.barrier()?;
    if rank == 0 {
        assert_eq!((one, all), ([total], everyone));
        println!("all ten collectives are right on {ranks} ranks");
    }
    Ok(())
}
