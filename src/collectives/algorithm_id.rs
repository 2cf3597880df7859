//! Identifies an algorithm in tasks, results and tables.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The algorithm name for the MPI library's own selection, which is the baseline.
pub const DEFAULT: &str = "default";

/// The pseudo-algorithm that dispatches through the runtime with a selection table.
pub const TABLE_ALGORITHM: &str = "table";

/// An algorithm name of the form `[PROVIDER/]NAME[:PARAMETERS]`. It is not checked against the
/// catalog, because imported results may name any algorithm.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AlgorithmId(Arc<str>);

impl AlgorithmId {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_default(&self) -> bool {
        self == DEFAULT
    }

    pub fn is_table(&self) -> bool {
        self == TABLE_ALGORITHM
    }

    /// Returns the name without its parameters.
    pub fn family_name(&self) -> &str {
        self.split_once(':').map_or(self, |(family, _)| family)
    }

    /// Returns `openmpi` for `openmpi/ring`, and `None` for colltune's algorithms and `default`.
    pub fn provider(&self) -> Option<&str> {
        Some(self.family_name().split_once('/')?.0)
    }

    /// Whether the algorithm runs in a library rather than in the engine. True for `default`.
    pub fn runs_in_library(&self) -> bool {
        self.is_default() || self.provider().is_some()
    }
}

impl From<&str> for AlgorithmId {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl From<String> for AlgorithmId {
    fn from(name: String) -> Self {
        Self(name.into())
    }
}

impl Deref for AlgorithmId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl PartialEq<str> for AlgorithmId {
    fn eq(&self, name: &str) -> bool {
        self.as_str() == name
    }
}

impl PartialEq<&str> for AlgorithmId {
    fn eq(&self, name: &&str) -> bool {
        self.as_str() == *name
    }
}

impl fmt::Display for AlgorithmId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self)
    }
}

impl fmt::Debug for AlgorithmId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}
