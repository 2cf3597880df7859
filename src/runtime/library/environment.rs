//! Sets and clears the environment variables that control a library's algorithm selection.

use std::collections::BTreeMap;
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::{intel, mpich, openmpi};

/// The tuning variables of a launch. An empty set selects the library default.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TuningEnvironment(pub BTreeMap<String, String>);

impl TuningEnvironment {
    pub fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.0.insert(name.into(), value.into());
    }

    /// Sets these variables on `launcher` and removes inherited tuning variables, so that a
    /// previously sourced `env.sh` does not affect the measurement.
    pub fn apply(&self, launcher: &mut Command) {
        for (name, value) in std::env::vars_os() {
            if is_tuning_variable(&name.to_string_lossy(), &value.to_string_lossy()) {
                launcher.env_remove(name);
            }
        }
        if let Some(list) = openmpi::get_replaced_component_list() {
            match list.is_empty() {
                true => launcher.env_remove(openmpi::COMPONENTS_VARIABLE),
                false => launcher.env(openmpi::COMPONENTS_VARIABLE, list),
            };
        }
        launcher.envs(&self.0);
    }
}

fn is_tuning_variable(name: &str, value: &str) -> bool {
    openmpi::is_tuning_variable(name, value)
        || mpich::is_tuning_variable(name)
        || intel::is_tuning_variable(name)
}
