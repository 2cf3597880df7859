//! Identifies what a cell measures.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize, Serializer};

use crate::collectives::collective::Collective;
use crate::model::workloads::Workload;

/// What a cell measures. Subjects are compared, ordered and serialized by name.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub enum Subject {
    Collective(Collective),
    Workload {
        name: Arc<str>,
        workload: Arc<Workload>,
    },
    /// Any other name in imported results, such as `alltoallv`.
    Foreign(Arc<str>),
}

impl Subject {
    pub fn name(&self) -> &str {
        match self {
            Self::Collective(collective) => collective.name(),
            Self::Workload { name, .. } | Self::Foreign(name) => name,
        }
    }

    /// Returns the collective, or an error that explains why the name is not a supported one.
    pub fn to_collective(&self) -> Result<Collective> {
        match self {
            Self::Collective(collective) => Ok(*collective),
            Self::Workload { name, .. } | Self::Foreign(name) => name.parse(),
        }
    }

    pub fn as_workload(&self) -> Option<&Workload> {
        match self {
            Self::Workload { workload, .. } => Some(workload),
            _ => None,
        }
    }
}

impl From<Collective> for Subject {
    fn from(collective: Collective) -> Self {
        Self::Collective(collective)
    }
}

impl From<Workload> for Subject {
    fn from(workload: Workload) -> Self {
        Self::Workload {
            name: workload.to_string().into(),
            workload: workload.into(),
        }
    }
}

impl From<&str> for Subject {
    fn from(name: &str) -> Self {
        if let Some(&collective) = Collective::ALL.iter().find(|known| known.name() == name) {
            return collective.into();
        }
        match Workload::from_name(name) {
            Some(workload) => Self::Workload {
                name: name.into(),
                workload: workload.into(),
            },
            None => Self::Foreign(name.into()),
        }
    }
}

impl From<String> for Subject {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl PartialEq for Subject {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name()
    }
}

impl Eq for Subject {}

impl PartialOrd for Subject {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Subject {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name().cmp(other.name())
    }
}

impl Hash for Subject {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subjects_of_all_kinds_sort_and_serialize_by_name() {
        let json = r#"["allgather","allreduce","alltoallv","blas:dgemm:64","reduce"]"#;
        let subjects: Vec<Subject> = serde_json::from_str(json).unwrap();
        assert!(subjects.is_sorted());
        assert!(matches!(
            subjects[1],
            Subject::Collective(Collective::Allreduce)
        ));
        assert!(matches!(subjects[2], Subject::Foreign(_)));
        assert!(subjects[3].as_workload().is_some());
        assert_eq!(serde_json::to_string(&subjects).unwrap(), json);
    }
}
