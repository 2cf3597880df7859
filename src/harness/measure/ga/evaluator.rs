//! Evaluates a generation on several devices, balancing the load by their measured throughput.

use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;

use super::device::{DeviceQueue, OpenClDevice};
use crate::model::workloads::{FitnessFunction, Granularity};

/// Weight of the latest generation in the exponential moving average of the work fractions.
const SMOOTHING_FACTOR: f64 = 0.25;

pub struct FitnessEvaluator {
    queues: Vec<DeviceQueue>,
    device_names: Vec<String>,
    gene_count: usize,
    /// The fraction of each generation assigned to each device. They sum to 1.
    work_fractions: Vec<f64>,
}

impl FitnessEvaluator {
    /// Assigns devices to a node's ranks round-robin, so ranks share a device only if there are too
    /// few.
    pub fn new(
        devices: &mut [OpenClDevice],
        local_rank: usize,
        function: &FitnessFunction,
        gene_count: usize,
        granularity: Granularity,
    ) -> Result<Self> {
        let (requested_count, available_count) = (granularity.device_count, devices.len());
        ensure!(
            requested_count <= available_count,
            "devices = {requested_count}, but the node has {available_count} OpenCL devices"
        );
        let (mut queues, mut device_names) = (Vec::new(), Vec::new());
        for index in 0..requested_count {
            let device = &mut devices[(local_rank * requested_count + index) % available_count];
            queues.push(device.create_queue(function, gene_count, granularity)?);
            device_names.push(device.name.clone());
        }
        Ok(Self {
            queues,
            device_names,
            gene_count,
            work_fractions: vec![1.0 / requested_count as f64; requested_count],
        })
    }

    /// Returns the fitness of each of the concatenated `genomes`.
    pub fn evaluate(&mut self, genomes: &[f64]) -> Result<Vec<f64>> {
        let mut fitness = vec![0.0; genomes.len() / self.gene_count];
        let counts = partition_work(fitness.len(), &self.work_fractions);
        let (mut genomes, mut remaining_fitness, gene_count) =
            (genomes, &mut fitness[..], self.gene_count);
        let mut jobs = Vec::new();
        for (queue, count) in self.queues.iter_mut().zip(counts) {
            let (device_genomes, device_fitness);
            (device_genomes, genomes) = genomes.split_at(count * gene_count);
            (device_fitness, remaining_fitness) = remaining_fitness.split_at_mut(count);
            jobs.push(move || {
                let start = Instant::now();
                queue.evaluate(device_genomes, device_fitness)?;
                anyhow::Ok(count as f64 / start.elapsed().as_secs_f64().max(1e-9))
            });
        }
        let mut first = jobs.remove(0);
        let throughputs: Result<Vec<f64>> = thread::scope(|scope| {
            let others = jobs.into_iter().map(|job| scope.spawn(job)).collect_vec();
            let first = first();
            let others = others.into_iter().map(|thread| {
                (thread.join()).unwrap_or_else(|_| Err(anyhow!("an OpenCL device thread panicked")))
            });
            [first].into_iter().chain(others).collect()
        });
        update_work_fractions(&mut self.work_fractions, &throughputs?);
        Ok(fitness)
    }

    /// Lists the device names with their work fractions.
    pub fn describe_devices(&self) -> String {
        let devices = self.device_names.iter().zip(&self.work_fractions);
        (devices.map(|(name, fraction)| format!("{name} ({:.0}%)", 100.0 * fraction))).join(" + ")
    }
}

/// Splits `count` individuals by `fractions`. Each device gets at least one if possible, so that
/// its throughput is measured again after a slow start.
fn partition_work(count: usize, fractions: &[f64]) -> Vec<usize> {
    let min_count = usize::from(count >= fractions.len());
    let remaining_count = (count - min_count * fractions.len()) as f64;
    let ends = fractions.iter().scan(0.0, |sum, fraction| {
        *sum += fraction;
        Some((*sum * remaining_count).round() as usize)
    });
    let spans = [0].into_iter().chain(ends).tuple_windows();
    spans.map(|(start, end)| min_count + end - start).collect()
}

fn update_work_fractions(fractions: &mut [f64], throughputs: &[f64]) {
    let total: f64 = throughputs.iter().sum();
    for (fraction, throughput) in fractions.iter_mut().zip(throughputs) {
        *fraction += SMOOTHING_FACTOR * (throughput / total - *fraction);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partition_work_follows_throughput_and_assigns_every_individual() {
        let mut fractions = [1.0 / 3.0; 3];
        for _ in 0..50 {
            update_work_fractions(&mut fractions, &[600.0, 200.0, 0.0]);
            for count in [1, 2, 3, 100] {
                assert_eq!(
                    partition_work(count, &fractions).iter().sum::<usize>(),
                    count
                );
            }
        }
        assert_eq!(partition_work(103, &fractions), [76, 26, 1]);
    }
}
