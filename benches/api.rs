//! Benchmarks back-to-back allreduce calls through `Tuned` and the `mpi` crate, and times
//! `Tuned::new`.
//!
//!     mpirun -np 2 api TABLE

use std::time::Instant;

use anyhow::{Context, Result};
use colltune::collectives::reduction::Op;
use colltune::runtime::{Policy, Tuned};
use mpi::collective::SystemOperation;
use mpi::traits::*;

const ROUND_COUNT: usize = 15;
/// A round reduces about this many elements, in at most [`MAX_CALLS_PER_ROUND`] calls.
const ELEMENTS_PER_ROUND: usize = 4 << 20;
const MAX_CALLS_PER_ROUND: usize = 5000;

fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let table_path = std::env::args().nth(1).context("missing argument: TABLE")?;
    let universe = mpi::initialize().context("MPI is already initialized")?;
    let world = universe.world();
    let print_line = |line: String| (world.rank() == 0).then(|| println!("{line}"));

    world.barrier();
    let start = Instant::now();
    let mut tuned = Tuned::new(&world, &Policy::read(table_path)?)?;
    print_line(format!(
        "Policy::read and Tuned::new: {:.1?}",
        start.elapsed()
    ));

    for count in (0..8).map(|power| 10usize.pow(power)) {
        let (mut input, mut output) = (vec![0f32; count], vec![0f32; count]);
        // Zeros stay zeros when summed in place. Writing them replaces the shared zero page.
        std::hint::black_box(&mut input).fill(0.0);
        let call_count = (ELEMENTS_PER_ROUND / count).clamp(1, MAX_CALLS_PER_ROUND);
        let mut times = [const { Vec::new() }; 3];
        for variant in (0..ROUND_COUNT).flat_map(|_| 0..3) {
            world.barrier();
            let start = Instant::now();
            for _ in 0..call_count {
                match variant {
                    0 => world.all_reduce_into(&input[..], &mut output[..], SystemOperation::sum()),
                    1 => tuned.allreduce(&input, &mut output, Op::Sum)?,
                    _ => tuned.allreduce_in_place(&mut input, Op::Sum)?,
                }
            }
            times[variant].push(1e6 * start.elapsed().as_secs_f64() / call_count as f64);
        }
        let [library_us, tuned_us, in_place_us] = times.map(compute_median);
        print_line(format!(
            "{:>9} B  mpi {library_us:9.2} us  Tuned {tuned_us:9.2} us, {:.2}x  in place {in_place_us:9.2} us",
            size_of_val(&input[..]),
            library_us / tuned_us
        ));
    }
    Ok(())
}
