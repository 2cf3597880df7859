//! Benchmarks the OpenCL devices without MPI: the genetic algorithm's throughput at each
//! granularity, its error relative to the host implementation, and its power draw.
//!
//!     cargo run --release --no-default-features --features cli --example granularity

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use colltune::harness::measure::MAX_RELATIVE_ERROR;
use colltune::harness::measure::energy::PowerMeter;
use colltune::harness::measure::ga::{FitnessEvaluator, Island, OpenClDevice};
use colltune::model::workloads::{FitnessFunction, Granularity};
use itertools::iproduct;

const POPULATION_SIZE: usize = 4096;
const GENERATION_COUNT: usize = 100;

fn create_validated_island(
    devices: &mut [OpenClDevice],
    name: &str,
    gene_count: usize,
    granularity: Granularity,
) -> Result<(Island, f64)> {
    let function = FitnessFunction::load_builtin(name)?;
    let evaluator = FitnessEvaluator::new(devices, 0, &function, gene_count, granularity)?;
    let mut island = Island::new(evaluator, &function, gene_count, POPULATION_SIZE, [0, 0]);
    let error = island.measure_error(&function, devices, 0)?;
    ensure!(
        error <= MAX_RELATIVE_ERROR,
        "{name} at {granularity} has relative error {error:e}"
    );
    Ok((island, error))
}

fn main() -> Result<()> {
    let (mut stdout, mut devices) = (io::stdout(), OpenClDevice::find_all()?);
    for device in &devices {
        writeln!(stdout, "{}", device.name)?;
    }
    let problems = [("rastrigin", 10), ("rastrigin", 500), ("rosenbrock", 10)];
    for ((name, gene_count), device_count, work_item_count, batch_size) in
        iproduct!(problems, 1..=devices.len(), [1, 32], [256, POPULATION_SIZE])
    {
        let granularity = Granularity {
            work_item_count,
            batch_size,
            device_count,
        };
        let (mut island, error) =
            create_validated_island(&mut devices, name, gene_count, granularity)?;
        let seconds = (0..GENERATION_COUNT).map(|_| island.run_generation());
        let rate = (GENERATION_COUNT * POPULATION_SIZE) as f64 / seconds.sum::<Result<f64>>()?;
        writeln!(
            stdout,
            "{name}:{gene_count} {granularity}: {rate:.0} evaluations/s, error {error:.1e}, best {:.3e}",
            island.best_fitness()
        )?;
    }

    let mut meter = match PowerMeter::detect() {
        Ok(meter) => meter,
        Err(cause) => return Ok(writeln!(stdout, "no energy: {cause:#}")?),
    };
    let window = Duration::from_secs(2);
    let idle_watts = meter.measure_power(window, |is_done| {
        while !is_done() {
            std::thread::sleep(window / 100);
        }
    })?;
    let (mut island, _) = create_validated_island(
        &mut devices,
        "rastrigin",
        500,
        Granularity::single_batch(POPULATION_SIZE),
    )?;
    let mut result = Ok(0.0);
    let busy_watts = meter.measure_power(window, |is_done| {
        while result.is_ok() && !is_done() {
            result = island.run_generation();
        }
    })?;
    result?;
    let counters = meter.counter_names().join(" + ");
    Ok(writeln!(
        stdout,
        "{counters}: {idle_watts:.1} W idle, {busy_watts:.1} W under load"
    )?)
}
