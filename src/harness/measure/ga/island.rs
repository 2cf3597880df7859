//! One island of an island-model genetic algorithm with real-valued genomes. The population logic
//! is shared with the tuner's genetic search.

use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;
use rand::RngExt;

use super::{FitnessEvaluator, OpenClDevice};
use crate::harness::measure::compute_relative_error;
use crate::model::genetic::{GeneticOperators, Population, SeededRng};
use crate::model::workloads::{FitnessFunction, Granularity};

/// The mutation step is the gene range times 2^-k, with k uniform from 1 to this value.
const MAX_MUTATION_HALVINGS: i32 = 16;

#[derive(Clone, Copy)]
struct RealValuedOperators {
    gene_count: usize,
    range: [f64; 2],
}

impl GeneticOperators for RealValuedOperators {
    type Genome = Vec<f64>;

    fn sample_genome(&self, rng: &mut SeededRng) -> Vec<f64> {
        let [low, high] = self.range;
        (0..self.gene_count)
            .map(|_| rng.random_range(low..high))
            .collect()
    }

    fn crossover(&self, a: &Vec<f64>, b: &Vec<f64>, rng: &mut SeededRng) -> Vec<f64> {
        let mut child = a.clone();
        for (child, b) in child.chunks_mut(64).zip(b.chunks(64)) {
            let mask: u64 = rng.random();
            for (bit, (gene, &other)) in child.iter_mut().zip(b).enumerate() {
                *gene = [*gene, other][(mask >> bit) as usize & 1];
            }
        }
        child
    }

    /// Large steps escape local minima, and small steps converge within one.
    fn mutate(&self, genome: &mut Vec<f64>, rng: &mut SeededRng) {
        let [low, high] = self.range;
        let max_step = (high - low) * 0.5f64.powi(rng.random_range(1..=MAX_MUTATION_HALVINGS));
        let gene = &mut genome[rng.random_range(0..self.gene_count)];
        *gene = (*gene + max_step * rng.random_range(-1.0..1.0)).clamp(low, high);
    }
}

pub struct Island {
    population: Population<RealValuedOperators>,
    population_size: usize,
    gene_count: usize,
    pub evaluator: FitnessEvaluator,
}

impl Island {
    /// All islands of a run use the same `seed`, each with its own `island_index`.
    pub fn new(
        evaluator: FitnessEvaluator,
        function: &FitnessFunction,
        gene_count: usize,
        population_size: usize,
        [seed, island_index]: [u64; 2],
    ) -> Self {
        let range = function.range;
        Self {
            population: Population::new(
                RealValuedOperators { gene_count, range },
                population_size,
                seed,
                island_index,
            ),
            population_size,
            gene_count,
            evaluator,
        }
    }

    /// Returns the maximum relative error of the device fitness on random genomes. The reference is
    /// the host implementation or, if there is none, [`Granularity::single_batch`] on `devices`.
    pub fn measure_error(
        &mut self,
        function: &FitnessFunction,
        devices: &mut [OpenClDevice],
        local_rank: usize,
    ) -> Result<f64> {
        let genomes =
            (0..self.population_size).flat_map(|_| self.population.sample_random_genome());
        let genomes = genomes.collect_vec();
        let expected = match function.find_host_implementation() {
            Some(host_function) => genomes.chunks(self.gene_count).map(host_function).collect(),
            None => {
                let granularity = Granularity::single_batch(self.population_size);
                FitnessEvaluator::new(devices, local_rank, function, self.gene_count, granularity)?
                    .evaluate(&genomes)?
            }
        };
        let actual = self.evaluator.evaluate(&genomes)?;
        // A function may reject a genome with infinity or NaN.
        let pairs = actual.into_iter().zip(expected);
        let pairs = pairs.filter(|(actual, expected)| actual.is_finite() || expected.is_finite());
        let errors = pairs.map(|(actual, expected)| compute_relative_error(&[actual], &[expected]));
        Ok(errors.fold(0.0, f64::max))
    }

    /// Runs one generation and returns its evaluation time in seconds, including transfers.
    pub fn run_generation(&mut self) -> Result<f64> {
        let children = (0..self.population_size)
            .map(|_| self.population.ask())
            .collect_vec();
        let genomes = children.concat();
        let start = Instant::now();
        let fitness = self.evaluator.evaluate(&genomes)?;
        let seconds = start.elapsed().as_secs_f64();
        self.population.tell(children.into_iter().zip(fitness));
        Ok(seconds)
    }

    /// Returns the lowest fitness so far, or infinity if the population is empty.
    pub fn best_fitness(&self) -> f64 {
        (self.population.members().first()).map_or(f64::INFINITY, |best| best.1)
    }

    /// Returns the best individual as `[fitness, genes...]`, the format that
    /// [`insert_migrants`](Self::insert_migrants) takes.
    pub fn select_migrant(&self) -> Vec<f64> {
        let mut migrant = vec![self.best_fitness()];
        migrant.extend(
            self.population
                .members()
                .iter()
                .take(1)
                .flat_map(|member| &member.0),
        );
        migrant.resize(1 + self.gene_count, 0.0);
        migrant
    }

    pub fn insert_migrants<'a>(&mut self, migrants: impl Iterator<Item = &'a [f64]>) {
        (self.population).tell(migrants.map(|migrant| (migrant[1..].to_vec(), migrant[0])));
    }
}
