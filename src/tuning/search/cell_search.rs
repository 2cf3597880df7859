//! Genetic search over the algorithm families and parameters of one cell, with an ask/tell
//! interface.

use itertools::Itertools;
use rustc_hash::FxHashSet;

use crate::collectives::algorithms::{Algorithm, SearchSpace};
use crate::model::genetic::{GridGene, GridOperators, Population};

const POPULATION_SIZE: usize = 24;

/// The fraction of the evaluations spent on the random initial generation.
const EXPLORATION_FRACTION: f64 = 0.2;

/// After this many consecutive duplicate offspring, genomes are sampled at random. After as many
/// more duplicates, the search space is enumerated.
const MAX_DUPLICATE_ATTEMPTS: usize = 200;

/// Proposes one generation at a time, and never the same algorithm twice.
pub struct GeneticSearch {
    space: SearchSpace,
    /// The allowed indices on the search space's first axis, which selects the family.
    family_indices: Vec<usize>,
    population: Population<GridOperators>,
    max_evaluations: usize,
    tried: FxHashSet<Algorithm>,
    pending_genomes: Vec<Vec<usize>>,
    enumerated_genomes: Option<Vec<Vec<usize>>>,
}

impl GeneticSearch {
    /// Creates a search of at most `max_evaluations` algorithms, from the families for which
    /// `is_allowed` is true. Searches with the same `seed` should use different values of `stream`.
    pub fn new(
        space: SearchSpace,
        is_allowed: impl Fn(&str) -> bool,
        max_evaluations: usize,
        seed: u64,
        stream: u64,
    ) -> Self {
        let family_indices = (0..space.axes()[0].len)
            .filter(|&family| is_allowed(get_family_name_at(&space, family)));
        let family_indices: Vec<_> = family_indices.collect();
        let mut genes: Vec<_> = (space.axes().iter())
            .map(|axis| GridGene {
                value_count: axis.len,
                is_ordered: axis.is_ordinal,
            })
            .collect();
        genes[0].value_count = family_indices.len();
        Self {
            max_evaluations: if family_indices.is_empty() {
                0
            } else {
                max_evaluations
            },
            population: Population::new(GridOperators(genes), POPULATION_SIZE, seed, stream),
            space,
            family_indices,
            tried: FxHashSet::default(),
            pending_genomes: Vec::new(),
            enumerated_genomes: None,
        }
    }

    pub fn includes_family(&self, family: &str) -> bool {
        self.family_indices
            .iter()
            .any(|&family_index| get_family_name_at(&self.space, family_index) == family)
    }

    /// Returns the next of about `generation_count` generations; empty when the search is complete.
    pub fn ask(&mut self, generation_count: usize) -> Vec<Algorithm> {
        let fraction = if self.tried.is_empty() {
            EXPLORATION_FRACTION
        } else {
            (1.0 - EXPLORATION_FRACTION) / (generation_count - 1) as f64
        };
        let count = ((fraction * self.max_evaluations as f64).ceil() as usize)
            .min(self.max_evaluations - self.tried.len());
        let (genomes, algorithms) = (0..count).map_while(|_| self.propose_untried()).unzip();
        self.pending_genomes = genomes;
        algorithms
    }

    /// Returns `None` if the search space is exhausted.
    fn propose_untried(&mut self) -> Option<(Vec<usize>, Algorithm)> {
        let mut attempts = 0..;
        loop {
            let genome = match (&mut self.enumerated_genomes, attempts.next()?) {
                (Some(remaining), _) => remaining.pop()?,
                (None, attempt) if attempt < MAX_DUPLICATE_ATTEMPTS => self.population.ask(),
                (None, attempt) if attempt < 2 * MAX_DUPLICATE_ATTEMPTS => {
                    self.population.sample_random_genome()
                }
                (None, _) => {
                    self.enumerated_genomes = Some(self.enumerate_genomes());
                    continue;
                }
            };
            let algorithm = self.decode_genome(&genome);
            if self.tried.insert(algorithm.clone()) {
                return Some((genome, algorithm));
            }
        }
    }

    fn decode_genome(&self, genome: &[usize]) -> Algorithm {
        self.space
            .get_algorithm(&[&[self.family_indices[genome[0]]], &genome[1..]].concat())
    }

    /// Returns one genome per distinct algorithm. Deduplicating after each axis prunes the
    /// parameters that a family ignores.
    fn enumerate_genomes(&self) -> Vec<Vec<usize>> {
        let axes = self.space.axes();
        let mut genomes = vec![vec![0; axes.len()]];
        for (axis_index, axis) in axes.iter().enumerate() {
            let value_indices = 0..if axis_index == 0 {
                self.family_indices.len()
            } else {
                axis.len
            };
            let expanded =
                genomes
                    .iter()
                    .cartesian_product(value_indices)
                    .map(|(genome, value_index)| {
                        let mut genome = genome.clone();
                        genome[axis_index] = value_index;
                        genome
                    });
            genomes = expanded
                .unique_by(|genome| self.decode_genome(genome))
                .collect();
        }
        genomes
    }

    /// Reports the cost of each algorithm from the last [`ask`](Self::ask), in order; `None` if it
    /// failed.
    pub fn tell(&mut self, costs: impl IntoIterator<Item = Option<f64>>) {
        let costs = costs.into_iter().map(|cost| cost.unwrap_or(f64::INFINITY));
        self.population
            .tell(self.pending_genomes.drain(..).zip(costs));
    }
}

fn get_family_name_at(space: &SearchSpace, family_index: usize) -> &'static str {
    let mut point = vec![0; space.axes().len()];
    point[0] = family_index;
    &space.get_algorithm(&point).family().name
}
