//! Renders an export plan in each library's file syntax.

mod header;
mod intel;
pub mod mpich;
pub mod nccl;
pub mod openmpi;
pub mod ucc;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Export, ExportFormat};
use crate::runtime::library::{LibraryFamily, TuningEnvironment};

/// A tuning file's path and contents, and the variables that activate it.
#[derive(Default)]
pub struct RenderedExport {
    pub file: Option<(PathBuf, String)>,
    pub environment: TuningEnvironment,
    /// Variables that would override the file.
    pub unset_variables: Vec<String>,
}

/// `directory` must be absolute.
pub fn render(export: &Export, directory: &Path) -> Result<RenderedExport> {
    let directory =
        (directory.to_str()).with_context(|| format!("{} is not UTF-8", directory.display()))?;
    let mut rendered = match &export.format {
        ExportFormat::Mpi(library) => match library.family {
            LibraryFamily::OpenMpi => openmpi::render(export, library, directory)?,
            LibraryFamily::IntelMpi => intel::render(export),
            _ => mpich::render(export, directory)?,
        },
        ExportFormat::Ucc => ucc::render(export, directory),
        ExportFormat::Nccl => nccl::render(export, directory)?,
        ExportFormat::CHeader => return header::render(export, directory),
    };
    // An export without rules must not disable any component.
    if export.plan.collectives.is_empty() {
        rendered.environment = TuningEnvironment::default();
    }
    Ok(rendered)
}

/// Describes the export's effects on calls that it does not tune.
pub fn list_side_effects(export: &Export) -> Vec<String> {
    if export.plan.collectives.is_empty() {
        return Vec::new();
    }
    match &export.format {
        ExportFormat::Mpi(library) if library.family == LibraryFamily::OpenMpi => {
            openmpi::list_side_effects()
        }
        ExportFormat::Mpi(library) if library.is_mpich() => mpich::list_side_effects(export),
        ExportFormat::Mpi(library) if library.family == LibraryFamily::IntelMpi => {
            intel::list_side_effects()
        }
        ExportFormat::Ucc => ucc::list_side_effects(),
        ExportFormat::Nccl => nccl::list_side_effects(),
        _ => Vec::new(),
    }
}
