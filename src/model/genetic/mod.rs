//! A seeded, elitist genetic algorithm that minimizes a cost, with binary tournament selection and
//! niching. The caller gets genomes from [`Population::ask`], evaluates them, and reports their
//! costs to [`Population::tell`].

mod grid;

pub use grid::{GridGene, GridOperators};
use rand::{RngExt, SeedableRng};

/// A random number generator whose sequence is the same on every platform.
pub type SeededRng = rand_chacha::ChaCha8Rng;

/// Initialization, crossover and mutation for one genome type.
pub trait GeneticOperators {
    type Genome: Clone;

    fn sample_genome(&self, rng: &mut SeededRng) -> Self::Genome;

    fn crossover(&self, a: &Self::Genome, b: &Self::Genome, rng: &mut SeededRng) -> Self::Genome;

    fn mutate(&self, genome: &mut Self::Genome, rng: &mut SeededRng);

    /// Returns whether two genomes count against the same niche's capacity.
    fn is_same_niche(&self, _: &Self::Genome, _: &Self::Genome) -> bool {
        false
    }
}

const CROSSOVER_PROBABILITY: f64 = 0.5;

/// One niche may fill at most `1 / MIN_NICHE_COUNT` of the population, rounded up.
const MIN_NICHE_COUNT: usize = 4;

/// The best genomes so far, under (μ + λ) selection: offspring compete with their parents.
pub struct Population<G: GeneticOperators> {
    operators: G,
    rng: SeededRng,
    capacity: usize,
    members: Vec<(G::Genome, f64)>,
}

impl<G: GeneticOperators> Population<G> {
    /// In an island model, populations have the same `seed` and different values of `stream`.
    pub fn new(operators: G, capacity: usize, seed: u64, stream: u64) -> Self {
        let mut rng = SeededRng::seed_from_u64(seed);
        rng.set_stream(stream);
        Self {
            operators,
            rng,
            capacity,
            members: Vec::new(),
        }
    }

    /// Returns an offspring to evaluate, or a random genome if the population is empty.
    pub fn ask(&mut self) -> G::Genome {
        if self.members.is_empty() {
            return self.sample_random_genome();
        }
        let (first_parent, second_parent) =
            (self.select_by_tournament(), self.select_by_tournament());
        let (first_parent, second_parent) = (
            &self.members[first_parent].0,
            &self.members[second_parent].0,
        );
        let mut child = match self.rng.random_bool(CROSSOVER_PROBABILITY) {
            true => self
                .operators
                .crossover(first_parent, second_parent, &mut self.rng),
            false => first_parent.clone(),
        };
        self.operators.mutate(&mut child, &mut self.rng);
        child
    }

    pub fn sample_random_genome(&mut self) -> G::Genome {
        self.operators.sample_genome(&mut self.rng)
    }

    /// Returns the index of the better of two random members. `members` is sorted by cost.
    fn select_by_tournament(&mut self) -> usize {
        let count = self.members.len();
        (self.rng.random_range(0..count)).min(self.rng.random_range(0..count))
    }

    /// Merges evaluated offspring or migrants into the population. A non-finite cost marks a
    /// failure.
    pub fn tell(&mut self, evaluated: impl IntoIterator<Item = (G::Genome, f64)>) {
        let mut candidates = std::mem::take(&mut self.members);
        candidates.extend(evaluated.into_iter().filter(|(_, cost)| cost.is_finite()));
        candidates.sort_by(|a, b| a.1.total_cmp(&b.1));
        for (genome, cost) in candidates {
            let niche_members = self
                .members
                .iter()
                .filter(|member| self.operators.is_same_niche(&member.0, &genome));
            if self.members.len() < self.capacity
                && niche_members.count() < self.capacity.div_ceil(MIN_NICHE_COUNT)
            {
                self.members.push((genome, cost));
            }
        }
    }

    /// Returns the genomes and their costs, lowest cost first.
    pub fn members(&self) -> &[(G::Genome, f64)] {
        &self.members
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::TAU;

    use super::*;

    struct RealVectorOperators;

    impl GeneticOperators for RealVectorOperators {
        type Genome = [f64; 10];

        fn sample_genome(&self, rng: &mut SeededRng) -> [f64; 10] {
            std::array::from_fn(|_| rng.random_range(-5.12..5.12))
        }

        fn crossover(&self, a: &[f64; 10], b: &[f64; 10], rng: &mut SeededRng) -> [f64; 10] {
            std::array::from_fn(|gene| if rng.random() { a[gene] } else { b[gene] })
        }

        fn mutate(&self, genome: &mut [f64; 10], rng: &mut SeededRng) {
            let scale = 0.5f64.powi(rng.random_range(-1..8));
            genome[rng.random_range(0..10)] += scale * rng.random_range(-1.0..1.0);
        }
    }

    fn evaluate_rastrigin(genome: &[f64; 10]) -> f64 {
        genome
            .iter()
            .map(|x| 10.0 + x * x - 10.0 * (TAU * x).cos())
            .sum()
    }

    fn run_two_islands(seed: u64) -> f64 {
        let mut islands =
            [0, 1].map(|island| Population::new(RealVectorOperators, 32, seed, island));
        for generation in 0..200 {
            for island in &mut islands {
                let children: Vec<_> = (0..32).map(|_| island.ask()).collect();
                island.tell(
                    children
                        .into_iter()
                        .map(|child| (child, evaluate_rastrigin(&child))),
                );
            }
            if generation % 10 == 0 {
                let migrants = [1, 0].map(|other| islands[other].members()[0]);
                (islands.iter_mut().zip(migrants))
                    .for_each(|(island, migrant)| island.tell([migrant]));
            }
        }
        islands[0].members()[0].1
    }

    #[test]
    fn island_model_minimizes_rastrigin_deterministically() {
        let best = [1, 2, 3].map(run_two_islands);
        assert!(best.iter().all(|&cost| cost < 1.0), "{best:?}");
        assert_eq!(run_two_islands(1), best[0]);
        assert_ne!(best[0], best[1]);
    }

    #[test]
    fn tell_drops_failures_and_limits_niche_size() {
        let grid = GridOperators(vec![
            GridGene {
                value_count: 3,
                is_ordered: false,
            },
            GridGene {
                value_count: 9,
                is_ordered: true,
            },
        ]);
        let mut population = Population::new(grid, 8, 0, 0);
        population.tell((0..9).map(|index| (vec![0, index], index as f64)));
        population.tell([(vec![1, 0], 50.0), (vec![2, 0], f64::NAN)]);
        let costs: Vec<_> = population.members().iter().map(|member| member.1).collect();
        assert_eq!(costs, [0.0, 1.0, 50.0]);
    }
}
