//! Identifies an MPI library's implementation and version from its version string.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use itertools::Itertools;
use strum::{Display, VariantArray};

use super::{intel, mpich, openmpi};

/// An MPI implementation. [`Library::from_banner`] tries the variants in order, so MPICH's
/// derivatives, whose banners also contain "MPICH", precede it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, VariantArray)]
pub enum LibraryFamily {
    #[strum(to_string = "Open MPI")]
    OpenMpi,
    #[strum(to_string = "Intel MPI")]
    IntelMpi,
    #[strum(to_string = "MVAPICH")]
    Mvapich,
    #[strum(to_string = "Cray MPICH")]
    CrayMpich,
    #[strum(to_string = "MPICH")]
    Mpich,
    #[strum(to_string = "Other MPI")]
    Other,
}

impl LibraryFamily {
    /// The prefix of this implementation's algorithm names, such as `openmpi`.
    pub fn get_provider(self) -> Option<&'static str> {
        match self {
            Self::OpenMpi => Some(openmpi::PROVIDER),
            Self::IntelMpi => Some(intel::PROVIDER),
            Self::Mpich | Self::Mvapich | Self::CrayMpich => Some(mpich::PROVIDER),
            Self::Other => None,
        }
    }
}

/// A full or partial version number: `4`, `4.1` or `4.1.4`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LibraryVersion(pub Vec<u32>);

impl LibraryVersion {
    /// Missing components count as zero.
    pub fn is_at_least(&self, other: &[u32]) -> bool {
        let padded = self.0.iter().chain(std::iter::repeat(&0));
        padded.take(other.len()).ge(other)
    }

    /// Whether `prefix` is a prefix of this version, as 4.1 is of 4.1.4.
    pub fn starts_with(&self, prefix: &Self) -> bool {
        self.0.starts_with(&prefix.0)
    }

    fn parse_first(text: &str) -> Self {
        let number = text
            .split(|c: char| !c.is_ascii_digit() && c != '.')
            .find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        let parts = number.unwrap_or_default().split('.');
        Self(parts.map_while(|part| part.parse().ok()).collect())
    }
}

impl fmt::Display for LibraryVersion {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.0.iter().join("."))
    }
}

/// An MPI library and its release, displayed as `Open MPI 4.1.4`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Library {
    pub family: LibraryFamily,
    pub version: LibraryVersion,
}

impl Library {
    /// Returns the library that this process is linked with, if any. Valid before `MPI_Init`.
    pub fn get_linked() -> Option<&'static Self> {
        #[cfg(feature = "mpi")]
        return Some(get_linked_library());
        #[cfg(not(feature = "mpi"))]
        None
    }

    /// Whether this is MPICH or a derivative with the same control variables and selection file.
    pub fn is_mpich(&self) -> bool {
        self.family.get_provider() == Some(mpich::PROVIDER)
    }

    /// Parses the string that `MPI_Get_library_version` returns.
    pub fn from_banner(banner: &str) -> Self {
        let line = banner.trim_start().lines().next().unwrap_or_default();
        let line = (line.to_lowercase().replace("(r)", "")).replace("mvapich2", "mvapich");
        let matched = LibraryFamily::VARIANTS.iter().find_map(|&family| {
            let (_, rest) = line.split_once(&family.to_string().to_lowercase())?;
            Some((family, rest))
        });
        let (family, rest) = matched.unwrap_or((LibraryFamily::Other, &line));
        Self {
            family,
            version: LibraryVersion::parse_first(rest),
        }
    }
}

/// [`Library::get_linked`] for code that is compiled only with MPI.
#[cfg(feature = "mpi")]
pub fn get_linked_library() -> &'static Library {
    use std::sync::LazyLock;

    static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
        Library::from_banner(&mpi::environment::library_version().unwrap_or_default())
    });
    &LIBRARY
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.family)?;
        if !self.version.0.is_empty() {
            write!(f, " {}", self.version)?;
        }
        Ok(())
    }
}

impl FromStr for Library {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_explicitly_other = text.starts_with(&LibraryFamily::Other.to_string());
        Some(Self::from_banner(text))
            .filter(|library| library.family != LibraryFamily::Other || is_explicitly_other)
            .with_context(|| format!("`{text}` is not an MPI library, such as `Open MPI 4.1.4`"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_banner_round_trips_through_display() {
        for (banner, expected) in [
            ("Open MPI v4.1.4, package: Debian OpenMPI", "Open MPI 4.1.4"),
            ("Open MPI v5.0.0rc3, package", "Open MPI 5.0.0"),
            ("MPICH Version:\t4.0.2\nMPICH ABI:\t14:2:2", "MPICH 4.0.2"),
            ("MVAPICH Version:        4.1\n", "MVAPICH 4.1"),
            ("MVAPICH2 Version      :\t2.3.7\n", "MVAPICH 2.3.7"),
            (
                "Intel(R) MPI Library 2021.18 for Linux",
                "Intel MPI 2021.18",
            ),
            (
                "MPI VERSION    : CRAY MPICH version 8.1.23.5 (ANL base 3.4a2)",
                "Cray MPICH 8.1.23.5",
            ),
            ("HPE MPT 2.25", "Other MPI 2.25"),
        ] {
            let library = Library::from_banner(banner);
            assert_eq!(library.to_string(), expected);
            assert_eq!(expected.parse::<Library>().unwrap(), library);
        }
        assert!("simulated".parse::<Library>().is_err());
    }

    #[test]
    fn is_at_least_pads_partial_version_with_zeros() {
        assert!(LibraryVersion(vec![5]).is_at_least(&[4, 1]));
        assert!(LibraryVersion(vec![5]).is_at_least(&[5, 0]));
        assert!(!LibraryVersion(vec![5]).is_at_least(&[5, 0, 7]));
    }
}
