//! Computation on results: reading them, fitting, simulation and the genetic algorithm.

pub mod cost;
pub mod fit;
pub mod genetic;
pub mod results;
pub mod simulator;
pub mod workloads;
