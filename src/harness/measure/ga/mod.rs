//! The genetic algorithm workload on one rank: an island with fitness evaluation on OpenCL devices.

mod device;
mod evaluator;
mod island;

pub use device::OpenClDevice;
pub use evaluator::FitnessEvaluator;
pub use island::Island;
