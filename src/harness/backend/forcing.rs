//! Lists the linked library's algorithms and forces one of them, through MPI_T control variables
//! (cvars).

use std::collections::hash_map::Entry;
use std::sync::{LazyLock, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::traits::Root;
use rustc_hash::FxHashMap;

use super::call::{ScratchCall, set_errors_return};
use super::mpi_t::ControlVariable;
use super::{StackProfile, sampler};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::collective::Collective;
use crate::model::results::Task;
use crate::runtime::library::{
    AUTO, CallProperties, Library, LibraryAlgorithm, LibraryFamily, get_linked_library, intel,
    mpich, normalize_name, openmpi,
};

/// MPICH's device layer handles a communicator's collectives only after the first few calls.
const WARM_UP_CALL_COUNT: usize = 6;

/// On a loaded node, stack samples can miss both algorithms, which makes their traces equal.
const MAX_FORCING_ATTEMPTS: usize = 4;

/// Algorithm names, each with the cvar value that forces it.
type AlgorithmIds = Vec<(String, i32)>;

/// Returns an empty list if the library has no cvar that selects this collective's algorithm.
pub(super) fn get_algorithm_ids(library: &Library, collective: Collective) -> Result<AlgorithmIds> {
    static CACHE: LazyLock<Mutex<FxHashMap<Collective, AlgorithmIds>>> =
        LazyLock::new(Mutex::default);
    let mut cache = CACHE.lock().unwrap_or_else(PoisonError::into_inner);
    match cache.entry(collective) {
        Entry::Occupied(entry) => Ok(entry.get().clone()),
        Entry::Vacant(entry) => Ok(entry
            .insert(query_algorithm_ids(library, collective)?)
            .clone()),
    }
}

fn query_algorithm_ids(library: &Library, collective: Collective) -> Result<AlgorithmIds> {
    let Ok(variable) = find_algorithm_cvar(library, collective) else {
        return Ok(Vec::new());
    };
    let (help, values) = variable.query_info()?;
    if library.family != LibraryFamily::OpenMpi {
        return Ok(mpich::parse_algorithm_help(&help));
    }
    let algorithm_ids = values.into_iter().map(|(name, id)| match name.as_str() {
        "ignore" => (AUTO.to_owned(), id),
        "bruck-k-fanout" => ("bruck".to_owned(), id),
        name => (normalize_name(name), id),
    });
    Ok(algorithm_ids.collect())
}

fn find_algorithm_cvar(library: &Library, collective: Collective) -> Result<ControlVariable> {
    ControlVariable::find(&match library.family {
        LibraryFamily::OpenMpi => openmpi::format_algorithm_cvar(collective),
        _ => mpich::format_cvar_name(collective, "INTRA_ALGORITHM"),
    })
}

/// A duplicate communicator and the cvar values that force one algorithm on it.
pub struct ForcedAlgorithm {
    communicator: SimpleCommunicator,
    cvar_values: Vec<(ControlVariable, i32)>,
}

/// Keeps the algorithm forced until dropped.
pub struct ForcedAlgorithmGuard<'a> {
    pub communicator: &'a SimpleCommunicator,
    _cvar_guard: CvarGuard,
}

impl ForcedAlgorithm {
    /// Prepares `task.algorithm`. The launch must have the variables of
    /// [`build_task_environment`](super::build_task_environment). Collective over `world`: all
    /// ranks return the same error if the library would not run that algorithm.
    pub fn new(world: &SimpleCommunicator, task: &Task) -> Result<Self> {
        Self::from_call(
            world,
            &task.algorithm,
            &CallProperties::from_cell(&task.cell)?,
        )
    }

    pub fn from_call(
        world: &SimpleCommunicator,
        name: &str,
        call: &CallProperties,
    ) -> Result<Self> {
        if name == DEFAULT {
            return Self::from_cvar_values(world, Vec::new());
        }
        let algorithm: LibraryAlgorithm = name.parse()?;
        get_linked_library().check_preconditions(&algorithm, call)?;
        check_forcing_environment(&algorithm, call.collective)?;
        let forced_algorithm =
            Self::from_cvar_values(world, list_cvar_values(&algorithm, call.collective)?)?;
        forced_algorithm.run_trial_call(&algorithm, call)?;
        // Cray's optimized collectives may handle the call regardless of the cvars.
        ensure!(
            get_linked_library().family != LibraryFamily::CrayMpich
                || applies_forced_algorithm(world, call.collective)?,
            "{} ignores the forced algorithm for {}",
            get_linked_library(),
            call.collective
        );
        Ok(forced_algorithm)
    }

    fn from_cvar_values(
        world: &SimpleCommunicator,
        cvar_values: Vec<(ControlVariable, i32)>,
    ) -> Result<Self> {
        // Open MPI copies the cvars into a communicator when it is created. MPICH reads them at
        // each call, including the collectives inside `MPI_Comm_dup`.
        let is_read_at_creation = get_linked_library().family == LibraryFamily::OpenMpi;
        let _cvar_guard = CvarGuard::new(if is_read_at_creation {
            &cvar_values
        } else {
            &[]
        })?;
        Ok(Self {
            communicator: world.duplicate(),
            cvar_values,
        })
    }

    /// Writes the cvars, which takes about a microsecond. MPICH applies them to every communicator,
    /// so make no unrelated call of this collective while the guard exists.
    pub fn activate(&self) -> Result<ForcedAlgorithmGuard<'_>> {
        Ok(ForcedAlgorithmGuard {
            communicator: &self.communicator,
            _cvar_guard: CvarGuard::new(&self.cvar_values)?,
        })
    }

    /// Samples the stack during a call of size `bytes`. Collective; only rank 0's result has
    /// frames.
    pub fn collect_trace(&self, collective: Collective, bytes: usize) -> Result<StackProfile> {
        let ForcedAlgorithmGuard { communicator, .. } = &self.activate()?;
        let rank_count = communicator.size() as usize;
        let mut warm_up_call = ScratchCall::new(collective, rank_count, bytes.min(rank_count))?;
        for _ in 0..WARM_UP_CALL_COUNT {
            warm_up_call.run(communicator);
        }
        sampler::collect_trace(
            &mut ScratchCall::new(collective, rank_count, bytes)?,
            communicator,
        )
    }

    /// Runs one call with fallback disabled, so that MPICH checks its own preconditions. This also
    /// covers algorithms that [`mpich::ALGORITHMS`] lacks.
    fn run_trial_call(&self, algorithm: &LibraryAlgorithm, call: &CallProperties) -> Result<()> {
        // `smp` calls its collective again within the node, where it must fall back.
        if algorithm.provider != mpich::PROVIDER || algorithm.name == "smp" {
            return Ok(());
        }
        let rank_count = self.communicator.size() as usize;
        let element_count = ((call.bytes / call.element_bytes) as usize).min(rank_count);
        let mut trial_call = ScratchCall::new(call.collective, rank_count, element_count)?;
        let trial_communicator = self.communicator.duplicate();
        set_errors_return(&trial_communicator);
        let _forcing_guard = self.activate()?;
        let _no_fallback_guard =
            CvarGuard::new(&[(ControlVariable::find("MPIR_CVAR_COLLECTIVE_FALLBACK")?, 0)])?;
        ensure!(
            trial_call.run(&trial_communicator) == 0,
            "{} would fall back to another algorithm instead of `{algorithm}`",
            get_linked_library()
        );
        Ok(())
    }
}

/// Tests whether forcing has an effect: two algorithms without preconditions must produce different
/// stack traces. Collective over `world`; all ranks return the same value.
pub fn applies_forced_algorithm(
    world: &SimpleCommunicator,
    collective: Collective,
) -> Result<bool> {
    let library = get_linked_library();
    let algorithm_names = match library.family {
        LibraryFamily::OpenMpi => openmpi::iter_unconditional_algorithms(collective)
            .take(2)
            .collect(),
        _ => vec![AUTO, mpich::NONBLOCKING],
    };
    for _ in 0..MAX_FORCING_ATTEMPTS {
        let mut traces = Vec::new();
        for name in &algorithm_names {
            let algorithm =
                LibraryAlgorithm::new(library.family.get_provider().unwrap_or_default(), name);
            let forced_algorithm = ForcedAlgorithm::from_cvar_values(
                world,
                list_cvar_values(&algorithm, collective)?,
            )?;
            traces.push(forced_algorithm.collect_trace(collective, world.size() as usize)?);
        }
        let mut is_applied = traces[0].differs_from(&traces[1]);
        world.process_at_rank(0).broadcast_into(&mut is_applied);
        if is_applied {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Checks that the launcher forwarded the variables without which the library silently ignores a
/// forced algorithm.
fn check_forcing_environment(algorithm: &LibraryAlgorithm, collective: Collective) -> Result<()> {
    for (name, value) in super::build_forcing_environment(algorithm, collective).0 {
        ensure!(
            std::env::var(&name).unwrap_or_default() == value,
            "`{algorithm}` needs {name}={value}, which the launcher did not forward"
        );
    }
    Ok(())
}

fn list_cvar_values(
    algorithm: &LibraryAlgorithm,
    collective: Collective,
) -> Result<Vec<(ControlVariable, i32)>> {
    let library = get_linked_library();
    let format_missing_error =
        || format!("{library} has no algorithm `{algorithm}` for {collective}");
    if library.family == LibraryFamily::IntelMpi {
        ensure!(
            intel::list_presets(collective).contains(&algorithm.name),
            format_missing_error()
        );
        return Ok(Vec::new());
    }
    let (_, id) = (get_algorithm_ids(library, collective)?.into_iter())
        .find(|(name, _)| *name == algorithm.name)
        .with_context(format_missing_error)?;
    let mut cvar_values = vec![(find_algorithm_cvar(library, collective)?, id)];
    for (&parameter, &value) in &algorithm.parameters {
        let name = match library.family {
            LibraryFamily::OpenMpi => openmpi::format_parameter_cvar(collective, parameter),
            _ => mpich::format_parameter_cvar(collective, &algorithm.name, parameter),
        };
        cvar_values.push((ControlVariable::find(&name)?, value as i32));
    }
    if library.family != LibraryFamily::OpenMpi {
        cvar_values.push((
            ControlVariable::find(&mpich::format_device_cvar(collective))?,
            0,
        ));
    }
    Ok(cvar_values)
}

/// Restores the previous values of cvars when dropped.
struct CvarGuard(Vec<(ControlVariable, i32)>);

impl CvarGuard {
    fn new(cvar_values: &[(ControlVariable, i32)]) -> Result<Self> {
        let mut guard = Self(Vec::new());
        for (variable, value) in cvar_values {
            let previous_value = variable.replace(*value)?;
            guard.0.push((variable.clone(), previous_value));
        }
        Ok(guard)
    }
}

impl Drop for CvarGuard {
    fn drop(&mut self) {
        for (variable, previous_value) in &self.0 {
            // The cvar was just written and previously held this value, so no error is expected.
            let _ = variable.replace(*previous_value);
        }
    }
}
