//! Benchmarks the island-model genetic algorithm, with one island per rank.

use std::time::Instant;

use anyhow::Result;

use super::WorkloadResult;
use crate::harness::measure::ga::Island;
use crate::harness::measure::worker::Worker;
use crate::model::workloads::{Granularity, WorkloadMetrics};
use crate::util::statistics::compute_median;

const GENERATIONS_PER_MIGRATION: usize = 10;
/// Limiting the number of source islands preserves genetic diversity.
const MAX_MIGRATION_NEIGHBORS: usize = 2;

/// Seconds for the entire generation, and for its fitness evaluation.
type GenerationTimes = [f64; 2];

impl Worker<'_> {
    pub(super) fn measure_ga(
        &mut self,
        index: usize,
        function: &str,
        gene_count: usize,
    ) -> Result<()> {
        let (launch, compute) = (self.launch, &mut self.compute);
        let config = &launch.settings.workloads;
        let island = Granularity::parse(&launch.tasks[index].algorithm).and_then(|granularity| {
            compute.create_island(function, gene_count, granularity, &launch.settings)
        });
        let mut island = match self.timing_loop.sync.agree_on_result(island) {
            Ok(island) => island,
            Err(cause) => return self.record_unsupported(index, &cause),
        };
        let function = config.get_function(function)?;
        let error = island.measure_error(function, &mut compute.devices, compute.local_rank)?;
        let Some(error) = self.validate_workload_error(index, error)? else {
            return Ok(());
        };
        let generations = self.run_generations(index, &mut island)?;

        let [seconds, evaluation_s] = [0, 1].map(|field| {
            compute_median(generations.iter().map(|times| times[field]))
                .expect("at least one generation ran")
        });
        let [evaluations_per_s] =
            self.average_per_node([config.population_size as f64 / evaluation_s]);
        let island_fitnesses = self.timing_loop.sync.allgather(&[island.best_fitness()]);
        let best_fitness = island_fitnesses
            .into_iter()
            .filter(|fitness| fitness.is_finite())
            .reduce(f64::min);
        let result = WorkloadResult {
            seconds,
            repetition_count: generations.len(),
            metrics: WorkloadMetrics {
                evaluations_per_s: Some(evaluations_per_s),
                best_fitness,
                error: Some(error),
                implementation: island.evaluator.describe_devices(),
                ..WorkloadMetrics::default()
            },
            note: match best_fitness {
                None => "no genome had a finite fitness",
                _ if generations.len() < config.generation_count => "stopped by the time cap",
                _ => "",
            },
        };
        self.record_workload(index, result, 1, |mut iterations| {
            iterations.try_for_each(|_| island.run_generation().map(drop))
        })
    }

    fn run_generations(
        &mut self,
        index: usize,
        island: &mut Island,
    ) -> Result<Vec<GenerationTimes>> {
        let settings = &self.launch.settings;
        let mut generations = Vec::new();
        let start = self.timing_loop.sync.synchronize_ranks();
        while generations.len() < settings.workloads.generation_count {
            let generation_start = Instant::now();
            let evaluation_s = island.run_generation()?;
            let seconds = generation_start.elapsed().as_secs_f64();
            generations.push([seconds, evaluation_s]);
            (self.output).report_task_start(index, seconds * GENERATIONS_PER_MIGRATION as f64)?;
            if generations.len().is_multiple_of(GENERATIONS_PER_MIGRATION) {
                self.exchange_migrants(island);
                if (self.timing_loop.sync.synchronize_ranks() - start) as f64 / 1e9
                    > settings.time_cap_s
                {
                    break;
                }
            }
        }
        Ok(generations)
    }

    /// Ring migration: each island receives the best individuals of the islands that follow it.
    fn exchange_migrants(&self, island: &mut Island) {
        let (sync, migrant) = (&self.timing_loop.sync, island.select_migrant());
        let migrants = sync.allgather(&migrant);
        let migrants = migrants.chunks(migrant.len());
        let neighbor_count = MAX_MIGRATION_NEIGHBORS.min(migrants.len() - 1);
        island.insert_migrants(migrants.cycle().skip(sync.rank() + 1).take(neighbor_count));
    }
}
