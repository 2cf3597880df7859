//! Benchmarks the time that one rank takes to plan a Clairvoyant reduce.

use std::hint::black_box;
use std::io::{Write, stdout};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use colltune::collectives::algorithms::arrival::ArrivalEstimates;
use colltune::collectives::algorithms::{Algorithm, PlanningContext};
use colltune::collectives::collective::Collective::Reduce;
use colltune::collectives::layout::Layout;
use colltune::collectives::schedule::Call;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const PROBLEM_SIZE: usize = 512;
const RUN_COUNT: usize = 9;
const MAX_PLANNING_TIME: Duration = Duration::from_millis(50);

fn main() -> Result<()> {
    let algorithm = Algorithm::parse(Reduce, &format!("clairvoyant:segments={PROBLEM_SIZE}"))?;
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut sample_delays = |rounds| {
        (0..PROBLEM_SIZE)
            .map(|_| rng.random_range(0..rounds))
            .collect()
    };
    let patterns: [(&str, Vec<u32>); 7] = [
        ("balanced", vec![0; PROBLEM_SIZE]),
        (
            "one late",
            (0..PROBLEM_SIZE)
                .map(|rank| if rank == 7 { 1000 } else { 0 })
                .collect(),
        ),
        ("random over 100 rounds", sample_delays(100)),
        ("random over 10000 rounds", sample_delays(10_000)),
        ("random over 50000 rounds", sample_delays(50_000)),
        (
            "ascending, far apart",
            (0..PROBLEM_SIZE as u32).map(|rank| rank * 1000).collect(),
        ),
        (
            "descending, far apart",
            (0..PROBLEM_SIZE as u32)
                .rev()
                .map(|rank| rank * 1000)
                .collect(),
        ),
    ];
    let mut out = stdout();
    writeln!(
        out,
        "{PROBLEM_SIZE} ranks x {PROBLEM_SIZE} segments; median of {RUN_COUNT} runs; limit {MAX_PLANNING_TIME:?}"
    )?;
    let mut max_time = Duration::ZERO;
    for (name, delays) in patterns {
        let mut times = [(); RUN_COUNT].map(|()| measure_planning_time(&algorithm, &delays));
        times.sort();
        max_time = max_time.max(times[RUN_COUNT / 2]);
        writeln!(out, "{name:26}{:>8.1?}", times[RUN_COUNT / 2])?;
    }
    anyhow::ensure!(
        max_time < MAX_PLANNING_TIME,
        "median planning time {max_time:?} exceeds {MAX_PLANNING_TIME:?}"
    );
    Ok(())
}

/// Plans in a new thread, so that the thread-local plan cache is empty.
fn measure_planning_time(algorithm: &Algorithm, delays: &[u32]) -> Duration {
    let layout = Layout::from_hosts(0..PROBLEM_SIZE);
    let plan = || {
        let start = Instant::now();
        let context = PlanningContext {
            arrivals: Some(ArrivalEstimates::from_unit_delays(delays)),
            ..PlanningContext::default()
        };
        black_box(
            algorithm
                .build_schedule(&Call::new(Reduce, &layout, 4 << 20), &context)
                .count(),
        );
        start.elapsed()
    };
    thread::scope(|scope| scope.spawn(plan).join().unwrap())
}
