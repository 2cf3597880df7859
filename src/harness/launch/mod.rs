//! Launches and monitors MPI ranks, on this machine or in the current allocation.

mod allocation;
pub(super) mod failure;
mod launcher;
mod launcher_kind;
mod node_resources;
pub(crate) mod process;
mod rank_launcher;
mod remote_shell;

pub use allocation::{Allocation, SchedulerKind};
pub use launcher::Launcher;
pub use node_resources::NodeResources;
pub use rank_launcher::RankLauncher;
