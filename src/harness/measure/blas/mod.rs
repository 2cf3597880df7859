//! The BLAS workload on one rank: library loading, validated calls and the roofline model.

mod call;
mod library;
mod matrix;
mod microbenchmarks;
mod roofline;

pub use call::BlasCall;
pub use library::BlasLibrary;
pub use roofline::{Roofline, RooflineBound};
