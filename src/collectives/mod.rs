//! Collectives, layouts, algorithms and their schedules, topologies and the selection table.
//! This layer uses neither MPI nor the command line.

pub mod algorithm_id;
pub mod algorithms;
pub mod arrivals;
pub mod collective;
pub mod layout;
pub mod reduction;
pub mod schedule;
pub mod synthesis;
pub mod table;
pub mod topology;
pub mod verify;
