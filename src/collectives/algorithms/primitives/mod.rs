//! The building blocks of the algorithms: groups, partitions, exchange patterns and trees.
//!
//! All of them avoid deadlock in the same way: every rank lists its steps in one global order of
//! rounds, and each round fits in the window and never writes a span that it sends.

pub mod butterfly;
pub mod exchange_pattern;
pub mod folding;
pub mod group;
pub mod group_call;
mod partial_results;
pub mod partition;
pub mod patterns;
pub mod segmentation;
pub mod tree;
pub mod tree_shapes;
