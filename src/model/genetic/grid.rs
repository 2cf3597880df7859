//! Genetic operators for genomes that are vectors of indices into a discrete grid.

use rand::RngExt;

use super::{GeneticOperators, SeededRng};

/// One dimension of the grid.
#[derive(Clone, Copy, Debug)]
pub struct GridGene {
    /// At least 1.
    pub value_count: usize,
    /// Whether the values are ordinal, so that adjacent indices are similar.
    pub is_ordered: bool,
}

/// Uniform crossover and per-gene mutation. Genomes with an equal first gene share a niche.
pub struct GridOperators(pub Vec<GridGene>);

/// The probability that an ordered gene mutates by a step of 1 or 2 instead of being resampled.
const LOCAL_STEP_PROBABILITY: f64 = 0.7;

/// The probability of mutating another gene after each mutation.
const EXTRA_MUTATION_PROBABILITY: f64 = 0.3;

impl GeneticOperators for GridOperators {
    type Genome = Vec<usize>;

    fn sample_genome(&self, rng: &mut SeededRng) -> Vec<usize> {
        self.0
            .iter()
            .map(|gene| rng.random_range(0..gene.value_count))
            .collect()
    }

    fn crossover(&self, a: &Vec<usize>, b: &Vec<usize>, rng: &mut SeededRng) -> Vec<usize> {
        (a.iter().zip(b))
            .map(|(&a, &b)| if rng.random() { a } else { b })
            .collect()
    }

    fn mutate(&self, genome: &mut Vec<usize>, rng: &mut SeededRng) {
        loop {
            let index = rng.random_range(0..genome.len());
            let GridGene {
                value_count,
                is_ordered,
            } = self.0[index];
            genome[index] = if is_ordered && rng.random_bool(LOCAL_STEP_PROBABILITY) {
                let step = [-2, -1, -1, 1, 1, 2][rng.random_range(0..6)];
                genome[index]
                    .saturating_add_signed(step)
                    .min(value_count - 1)
            } else {
                rng.random_range(0..value_count)
            };
            if !rng.random_bool(EXTRA_MUTATION_PROBABILITY) {
                return;
            }
        }
    }

    fn is_same_niche(&self, a: &Vec<usize>, b: &Vec<usize>) -> bool {
        self.0[0].value_count > 1 && a[0] == b[0]
    }
}
