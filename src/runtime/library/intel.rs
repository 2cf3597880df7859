//! Lists and forces Intel MPI's presets: the algorithm numbers in `I_MPI_ADJUST_*`, which cannot
//! change during a launch.

use std::process::Command;
use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;

use super::TuningEnvironment;
use crate::collectives::collective::Collective::{self, *};

pub const PROVIDER: &str = "intelmpi";

/// The preset for untuned ranges. It selects the generic rules, which differ from Intel's tuned
/// default.
pub const GENERIC_PRESET: &str = "0";

/// The only release whose presets have been run on the calls of `tests/programs/legal_calls.c`.
pub const TESTED_RELEASE: &[u32] = &[2021, 18];

pub fn format_variable_name(collective: Collective) -> String {
    format!("I_MPI_ADJUST_{collective}").to_uppercase()
}

/// Lists the presets that `impi_info` reports, or those of release 2021.18 if it is not on `PATH`.
pub fn list_presets(collective: Collective) -> Vec<String> {
    static MAX_PRESET_CACHE: Mutex<Option<FxHashMap<Collective, u32>>> = Mutex::new(None);
    let mut cache = MAX_PRESET_CACHE
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let max_preset = *(cache.get_or_insert_default().entry(collective)).or_insert_with(|| {
        query_max_preset(collective).unwrap_or(get_default_max_preset(collective))
    });
    (1..=max_preset).map(|id| id.to_string()).collect()
}

fn query_max_preset(collective: Collective) -> Option<u32> {
    let mut command = Command::new("impi_info");
    let output = command
        .args(["-v", &format_variable_name(collective)])
        .output()
        .ok()?;
    let help = String::from_utf8_lossy(&output.stdout);
    let (_, range) = help.split_once("range: 0-")?;
    range.split_whitespace().next()?.parse().ok()
}

fn get_default_max_preset(collective: Collective) -> u32 {
    match collective {
        Allreduce => 32,
        Reduce => 19,
        Bcast => 22,
        Allgather | ReduceScatter => 6,
        ReduceScatterBlock => 4,
        Alltoall => 18,
        Gather | Scatter => 5,
        Barrier => 11,
    }
}

/// Whether `preset` gave wrong results for valid calls in release 2021.18.
pub fn is_faulty(collective: Collective, preset: &str) -> bool {
    (collective, preset) == (ReduceScatterBlock, "2")
}

/// Forces `preset`, and makes a fallback to another algorithm an error.
pub fn build_forcing_environment(collective: Collective, preset: &str) -> TuningEnvironment {
    let mut environment = TuningEnvironment::default();
    environment.set(format_variable_name(collective), preset);
    environment.set("I_MPI_ADJUST_FAILURE_ON_COLL_FALLBACK", "1");
    environment
}

pub(super) fn is_tuning_variable(name: &str) -> bool {
    name.starts_with("I_MPI_ADJUST_")
}
