//! Parses export format names, and describes each format's supported releases, size convention and
//! rule conditions.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use strum::VariantArray;

use crate::collectives::collective::Collective::{self, *};
use crate::collectives::table::Table;
use crate::runtime::library::{Library, LibraryFamily, LibraryVersion, intel};
use crate::util::suggest;

/// The target of an export, named by library and version, such as `openmpi-4.1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ExportFormat {
    Mpi(Library),
    Ucc,
    Nccl,
    CHeader,
}

const EXAMPLE_FORMATS: &[&str] = &[
    "openmpi-4.1",
    "openmpi-5",
    "openmpi-6",
    "mpich-4",
    "mpich-5",
    "mvapich",
    "cray-mpich",
    "intel-mpi",
    "ucc",
    "nccl",
    "c-header",
];

fn get_family_name(family: LibraryFamily) -> &'static str {
    match family {
        LibraryFamily::OpenMpi => "openmpi",
        LibraryFamily::IntelMpi => "intel-mpi",
        LibraryFamily::Mvapich => "mvapich",
        LibraryFamily::CrayMpich => "cray-mpich",
        LibraryFamily::Mpich => "mpich",
        LibraryFamily::Other => "other-mpi",
    }
}

impl ExportFormat {
    pub fn library(&self) -> Option<&Library> {
        match self {
            Self::Mpi(library) => Some(library),
            _ => None,
        }
    }

    pub(super) fn family(&self) -> Option<LibraryFamily> {
        Some(self.library()?.family)
    }

    pub(super) fn is_mpich(&self) -> bool {
        self.library().is_some_and(Library::is_mpich)
    }

    /// Whether `other` has this format's family, and a version that starts with this format's
    /// version.
    pub(super) fn includes(&self, other: &Library) -> bool {
        (self.library()).is_some_and(|library| {
            library.family == other.family && other.version.starts_with(&library.version)
        })
    }

    /// Returns the format of the exact release that `table` was measured on, if this format
    /// includes that release.
    pub(super) fn narrow_to_measured_release(&self, table: &Table) -> Self {
        match table.library.parse() {
            Ok(measured) if self.includes(&measured) => Self::Mpi(measured),
            _ => self.clone(),
        }
    }

    /// Rejects unknown releases, because releases can interpret the same file differently.
    pub(super) fn check_supported(&self) -> Result<()> {
        let Some(library @ Library { family, version }) = self.library() else {
            return Ok(());
        };
        library.check_selection_supported()?;
        let (min_components, max_major): (&[u32], u32) = match family {
            LibraryFamily::OpenMpi if version.0 == [4] => return Ok(()),
            LibraryFamily::OpenMpi => (&[4, 1], 6),
            LibraryFamily::Mpich => (&[4], 5),
            LibraryFamily::Mvapich | LibraryFamily::IntelMpi | LibraryFamily::CrayMpich
                if version.0.is_empty() =>
            {
                return Ok(());
            }
            LibraryFamily::Mvapich => (&[4], 4),
            LibraryFamily::IntelMpi => (&[2019], 2021),
            LibraryFamily::CrayMpich => (&[8], 9),
            LibraryFamily::Other => anyhow::bail!("no tuning file is known for this MPI library"),
        };
        let (name, min_version) = (
            get_family_name(*family),
            LibraryVersion(min_components.to_vec()),
        );
        ensure!(
            !version.0.is_empty(),
            "the format `{name}` needs a version, as in `{name}-{min_version}`"
        );
        ensure!(
            version.is_at_least(min_components) && !version.is_at_least(&[max_major + 1]),
            "the tuning files of {family} {version} are not known; supported versions are {min_version} to {max_major}.x"
        );
        Ok(())
    }

    /// Narrows an Intel MPI format to the release whose faulty presets are known.
    pub(super) fn restrict_to_tested_release(&mut self) -> Result<()> {
        let Self::Mpi(Library {
            family: LibraryFamily::IntelMpi,
            version,
        }) = self
        else {
            return Ok(());
        };
        let tested = LibraryVersion(intel::TESTED_RELEASE.to_vec());
        if tested.starts_with(version) {
            *version = tested.clone();
        }
        ensure!(
            version.starts_with(&tested),
            "the presets of Intel MPI {version} have not been tested for wrong results, only those \
             of {tested}; `colltune export --allow-untested-release` exports them anyway"
        );
        Ok(())
    }

    /// The releases on which `env.sh` applies the export: those that start with this version.
    pub(super) fn get_required_release(&self) -> Option<Library> {
        let mut library = self.library()?.clone();
        match (library.family, &library.version.0[..]) {
            // Open MPI 4.0 and MPICH 5.1 are not supported.
            (LibraryFamily::OpenMpi, [4]) => library.version.0.push(1),
            (LibraryFamily::Mpich, [5]) => library.version.0.push(0),
            // CRAY_MPICH_VERSION lacks the build number of the library's banner.
            (LibraryFamily::CrayMpich, _) => library.version.0.truncate(3),
            _ => {}
        }
        Some(library)
    }

    pub(super) fn describe_library_mismatch(&self, table: &Table) -> Option<String> {
        let measured: Library = table.library.parse().ok()?;
        (self.library().is_some() && !self.includes(&measured))
            .then(|| format!("the table was measured on another library, {measured}"))
    }

    /// The factor that converts a table's `bytes` to the library's message size: `rank_count` if
    /// the library sums all ranks' blocks, otherwise 1.
    pub(super) fn get_size_factor(&self, collective: Collective, rank_count: u32) -> u64 {
        let counts_all_blocks = match (self, collective) {
            _ if !collective.is_sized_per_rank() => false,
            (Self::Ucc, _) => collective != ReduceScatterBlock,
            (_, Alltoall) if self.is_mpich() => false,
            _ => self.family() != Some(LibraryFamily::IntelMpi),
        };
        if counts_all_blocks {
            rank_count.into()
        } else {
            1
        }
    }

    /// Whether rules may depend on the message size. For gather and scatter, MPI libraries compute
    /// it from arguments that are not significant on every rank, so ranks could select different
    /// algorithms and deadlock.
    pub(super) fn allows_size_thresholds(&self, collective: Collective) -> bool {
        collective != Barrier
            && (self.library().is_none() || !matches!(collective, Gather | Scatter))
    }

    /// Whether rules may depend on the rank count. Intel MPI accepts rank ranges together with size
    /// ranges, but then applies one entry to all sizes.
    pub(super) fn allows_rank_thresholds(&self, collective: Collective) -> bool {
        self.family() != Some(LibraryFamily::IntelMpi) || !self.allows_size_thresholds(collective)
    }

    /// The largest size threshold that the library parses without overflow.
    pub(super) fn get_max_threshold(&self) -> u64 {
        if self.is_mpich() || self.family() == Some(LibraryFamily::IntelMpi) {
            i32::MAX as u64
        } else {
            i64::MAX as u64
        }
    }
}

impl fmt::Display for ExportFormat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Mpi(Library { family, version }) if version.0.is_empty() => {
                write!(f, "{}", get_family_name(*family))
            }
            Self::Mpi(Library { family, version }) => {
                write!(f, "{}-{version}", get_family_name(*family))
            }
            Self::Ucc => write!(f, "ucc"),
            Self::Nccl => write!(f, "nccl"),
            Self::CHeader => write!(f, "c-header"),
        }
    }
}

impl FromStr for ExportFormat {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, version) = text.split_at(text.find(char::is_numeric).unwrap_or(text.len()));
        let normalize = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        let family = match normalize(name).as_str() {
            "ucc" => return Ok(Self::Ucc),
            "nccl" => return Ok(Self::Nccl),
            "c" | "cheader" | "header" => return Ok(Self::CHeader),
            "ompi" => LibraryFamily::OpenMpi,
            "intel" | "impi" => LibraryFamily::IntelMpi,
            name => *(LibraryFamily::VARIANTS.iter())
                .find(|&&family| normalize(get_family_name(family)) == name)
                .ok_or_else(|| suggest::make_unknown_name_error("format", text, EXAMPLE_FORMATS))?,
        };
        let parts = version.trim().trim_end_matches(".x").split_terminator('.');
        let parts = (parts.map(str::parse).collect::<Result<_, _>>().ok())
            .with_context(|| format!("`{version}` is not a version, such as `4.1`"))?;
        let version = LibraryVersion(parts);
        Ok(Self::Mpi(Library { family, version }))
    }
}
