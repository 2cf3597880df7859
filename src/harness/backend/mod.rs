//! Lists the linked MPI library's algorithms, and forces one of them.

#[cfg(feature = "mpi")]
pub mod call;
#[cfg(feature = "mpi")]
mod forcing;
#[cfg(feature = "mpi")]
mod mpi_t;
#[cfg(feature = "mpi")]
mod sampler;
mod stack;

use anyhow::{Result, bail};
#[cfg(feature = "mpi")]
pub use forcing::ForcedAlgorithm;
#[cfg(feature = "mpi")]
pub use forcing::ForcedAlgorithmGuard;
#[cfg(feature = "mpi")]
pub use forcing::applies_forced_algorithm;
use itertools::Itertools;
pub use stack::{StackFrame, StackProfile};

use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::reduction::Datatype;
use crate::model::results::{Cell, Task};
use crate::runtime::library::{
    CallProperties, Library, LibraryAlgorithm, LibraryFamily, TuningEnvironment, intel, openmpi,
};
use crate::util::suggest;

/// Lists the linked library's algorithms whose preconditions `cell` meets, once per parameter
/// combination. Excludes `default`.
pub fn list_algorithm_variants(cell: &Cell) -> Result<Vec<String>> {
    let (Some(library), Ok(call)) = (Library::get_linked(), CallProperties::from_cell(cell)) else {
        return Ok(Vec::new());
    };
    let variants = list_available_algorithms(library, call.collective)?
        .into_iter()
        .flat_map(|name| library.list_variants(name, &call));
    Ok(variants.map(|algorithm| algorithm.to_string()).collect())
}

/// Expands a suite's algorithm name, such as `openmpi/chain`, for `cell`. A name without parameters
/// expands to all parameter combinations. Returns an empty list if only other collectives have the
/// algorithm, and an error if none has.
pub fn expand_algorithm_name(full_name: &str, cell: &Cell) -> Result<Vec<String>> {
    let algorithm: LibraryAlgorithm = full_name.parse()?;
    let Some(library) = Library::get_linked() else {
        bail!("`{full_name}` is an MPI library algorithm, but this colltune was built without MPI");
    };
    library.check_provider(&algorithm)?;
    let call = CallProperties::from_cell(cell)?;
    if !list_available_algorithms(library, call.collective)?.contains(&algorithm.name) {
        let all_names: Vec<_> = (Collective::ALL.iter())
            .map(|&collective| list_available_algorithms(library, collective))
            .flatten_ok()
            .try_collect()?;
        if all_names.contains(&algorithm.name) {
            return Ok(Vec::new());
        }
        let names = all_names
            .iter()
            .map(|name| format!("{}/{name}", algorithm.provider));
        return Err(suggest::make_unknown_name_error(
            "algorithm",
            full_name,
            names,
        ));
    }
    library.check_parameters(call.collective, &algorithm)?;
    let variants = library.list_variants(algorithm.name.clone(), &call);
    // Keep an algorithm that cannot run this cell, so that its `unsupported` row records the
    // reason.
    if variants.is_empty() || !algorithm.parameters.is_empty() {
        return Ok(vec![algorithm.to_string()]);
    }
    Ok(variants.iter().map(LibraryAlgorithm::to_string).collect())
}

/// The variables that a launch needs to measure `task`. Tasks with equal variables can share a
/// launch.
pub fn build_task_environment(task: &Task) -> TuningEnvironment {
    match (task.algorithm.parse(), task.cell.subject.to_collective()) {
        (Ok(algorithm), Ok(collective)) => build_forcing_environment(&algorithm, collective),
        _ => TuningEnvironment::default(),
    }
}

/// The variables that a launch needs to force `algorithm`.
pub fn build_forcing_environment(
    algorithm: &LibraryAlgorithm,
    collective: Collective,
) -> TuningEnvironment {
    match algorithm.provider.as_str() {
        openmpi::PROVIDER => openmpi::build_environment(""),
        intel::PROVIDER => intel::build_forcing_environment(collective, &algorithm.name),
        _ => TuningEnvironment::default(),
    }
}

/// Lists the algorithm names that the library reports, except those that cannot be measured.
pub fn list_available_algorithms(library: &Library, collective: Collective) -> Result<Vec<String>> {
    match library.family {
        _ if library.check_selection_supported().is_err() => Ok(Vec::new()),
        LibraryFamily::IntelMpi => Ok(intel::list_presets(collective)),
        #[cfg(feature = "mpi")]
        LibraryFamily::OpenMpi
        | LibraryFamily::Mpich
        | LibraryFamily::Mvapich
        | LibraryFamily::CrayMpich => {
            let algorithm_ids = forcing::get_algorithm_ids(library, collective)?;
            Ok(algorithm_ids.iter().map(|(name, _)| name.clone()).collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// The size of a call's largest buffer. `bytes` follows the convention of [`Cell::bytes`].
pub fn compute_buffer_bytes(collective: Collective, rank_count: u32, bytes: u64) -> u64 {
    match collective.is_sized_per_rank() {
        false => bytes.max(1),
        true => bytes.max(1).saturating_mul(rank_count.into()),
    }
}

/// Whether Open MPI's default may bypass the built-in rules of `tuned` on `layout`, through a
/// component of higher priority or a site's rules file.
pub fn has_competing_selector(library: &Library, layout: LayoutSize) -> bool {
    #[cfg(feature = "mpi")]
    {
        let read_parameter = |name: &str| {
            let variable = mpi_t::ControlVariable::find(&format!("coll_{name}"));
            variable.and_then(|variable| variable.read()).ok()
        };
        let tuned_priority = read_parameter("tuned_priority");
        let outranks_tuned = |&component: &&str| {
            let priority = read_parameter(&format!("{component}_priority"));
            (component != "han" || layout.node_count > 1)
                && priority.is_some()
                && priority >= tuned_priority
                && read_parameter(&format!("{component}_enable")) != Some(0)
        };
        if openmpi::COMPETING_COMPONENTS.iter().any(outranks_tuned)
            || read_parameter("tuned_use_dynamic_rules").is_some_and(|value| value != 0)
        {
            return true;
        }
    }
    openmpi::uses_han(library, layout)
}

impl CallProperties {
    pub fn from_cell(cell: &Cell) -> Result<Self> {
        Ok(Self {
            collective: cell.subject.to_collective()?,
            layout: cell.layout,
            bytes: cell.bytes,
            element_bytes: cell
                .datatype
                .parse::<Datatype>()
                .unwrap_or_default()
                .size_bytes() as u64,
        })
    }
}
