//! Parses and formats the names of an MPI library's algorithms, with their parameters.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use crate::util::suggest;
use crate::util::units::{format_bytes, parse_bytes};

/// A tunable parameter of a library algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum LibraryParameter {
    /// The number of chains.
    Fanout,
    Radix,
    /// The maximum number of outstanding requests.
    Requests,
    /// The pipeline segment size in bytes.
    Segment,
}

impl LibraryParameter {
    /// The inclusive bounds. Other values make a library divide by zero, hang or overflow an array.
    fn get_bounds(self) -> (u64, u64) {
        match self {
            Self::Fanout => (1, 32),
            Self::Radix => (2, 1024),
            Self::Requests | Self::Segment => (0, i32::MAX as u64),
        }
    }
}

/// An algorithm of an MPI library, such as `openmpi/chain:fanout=2,segment=8KiB`. An omitted
/// parameter has the library's default value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LibraryAlgorithm {
    /// The prefix of the name, such as `openmpi`.
    pub provider: String,
    pub name: String,
    pub parameters: BTreeMap<LibraryParameter, u32>,
}

impl LibraryAlgorithm {
    pub fn new(provider: &str, name: &str) -> Self {
        Self {
            provider: provider.to_owned(),
            name: name.to_owned(),
            parameters: BTreeMap::new(),
        }
    }

    pub fn get_parameter(&self, parameter: LibraryParameter) -> Option<u32> {
        self.parameters.get(&parameter).copied()
    }
}

impl fmt::Display for LibraryAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.name)?;
        for (index, (&parameter, &value)) in self.parameters.iter().enumerate() {
            write!(f, "{}{parameter}=", if index == 0 { ':' } else { ',' })?;
            match parameter {
                LibraryParameter::Segment => write!(f, "{}", format_bytes(value.into()))?,
                _ => write!(f, "{value}")?,
            }
        }
        Ok(())
    }
}

impl FromStr for LibraryAlgorithm {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split([':', ',']).map(str::trim);
        let full_name = parts.next().unwrap_or_default().to_lowercase();
        let (provider, name) = full_name.split_once('/').with_context(|| {
            format!("`{text}` is not a library algorithm name, such as `openmpi/ring`")
        })?;
        let mut algorithm = Self::new(provider, &normalize_name(name));
        for assignment in parts {
            let (parameter, value) =
                parse_parameter(assignment).with_context(|| format!("in `{text}`"))?;
            algorithm.parameters.insert(parameter, value);
        }
        Ok(algorithm)
    }
}

impl From<LibraryAlgorithm> for String {
    fn from(algorithm: LibraryAlgorithm) -> Self {
        algorithm.to_string()
    }
}

impl TryFrom<String> for LibraryAlgorithm {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// Libraries mix hyphens and underscores, as in `in-order_binary`.
pub fn normalize_name(name: &str) -> String {
    name.replace('-', "_")
}

fn parse_parameter(assignment: &str) -> Result<(LibraryParameter, u32)> {
    let (name, value) = (assignment.split_once('='))
        .with_context(|| format!("`{assignment}` needs a value, as in `segment=8KiB`"))?;
    let parameter: LibraryParameter = suggest::parse_enum_variant("parameter", name)?;
    let value = parse_bytes(value)?;
    let (min, max) = parameter.get_bounds();
    ensure!(
        (min..=max).contains(&value),
        "{parameter} must be from {min} to {max}"
    );
    Ok((parameter, value as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn library_algorithm_formats_canonical_name() {
        let algorithm: LibraryAlgorithm = "OpenMPI/in-order_binary:segment=8192, Requests=4"
            .parse()
            .unwrap();
        assert_eq!(
            algorithm.to_string(),
            "openmpi/in_order_binary:requests=4,segment=8KiB"
        );
    }

    #[test]
    fn library_algorithm_rejects_out_of_range_parameter() {
        let error = "mpich/tree:radix=1"
            .parse::<LibraryAlgorithm>()
            .unwrap_err();
        assert!(format!("{error:#}").contains("radix must be from 2"));
    }
}
