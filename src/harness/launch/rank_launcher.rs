//! Defines the interface through which higher layers launch ranks, in a job or directly.

use std::ffi::OsStr;

use anyhow::Result;

use crate::collectives::layout::LayoutSize;
use crate::model::results::{Row, Task};
use crate::runtime::library::TuningEnvironment;

/// Launches MPI ranks for verification and timing.
pub trait RankLauncher {
    /// Runs `colltune` with `arguments` on the ranks of `layout`.
    fn run(
        &mut self,
        layout: LayoutSize,
        environment: &TuningEnvironment,
        arguments: &[&OsStr],
    ) -> Result<()>;

    /// Measures `tasks` under exactly `environment`, without reusing earlier results.
    fn measure(&mut self, tasks: &[Task], environment: &TuningEnvironment) -> Result<Vec<Row>>;
}
