//! The MPI collectives that colltune implements, and parsing of their names.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumCount, IntoStaticStr, VariantArray};

use crate::util::suggest;

/// A blocking MPI collective.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Display,
    EnumCount,
    IntoStaticStr,
    VariantArray,
    Serialize,
    Deserialize,
)]
#[strum(serialize_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Collective {
    Allreduce,
    Reduce,
    Bcast,
    Allgather,
    ReduceScatter,
    ReduceScatterBlock,
    Alltoall,
    Gather,
    Scatter,
    Barrier,
}

impl Collective {
    pub const ALL: &[Self] = Self::VARIANTS;

    pub fn name(self) -> &'static str {
        self.into()
    }

    #[inline]
    pub const fn properties(self) -> CollectiveProperties {
        use BufferSize::*;
        let (is_reduction, has_root, input, output) = match self {
            Self::Allreduce => (true, false, Message, Message),
            Self::Reduce => (true, true, Message, Message),
            Self::Bcast => (false, true, Empty, Message),
            Self::Allgather => (false, false, Message, TimesRanks),
            Self::ReduceScatter => (true, false, Message, DividedByRanks),
            Self::ReduceScatterBlock => (true, false, TimesRanks, Message),
            Self::Alltoall => (false, false, TimesRanks, TimesRanks),
            Self::Gather => (false, true, Message, TimesRanks),
            Self::Scatter => (false, true, TimesRanks, Message),
            Self::Barrier => (false, false, Empty, Empty),
        };
        CollectiveProperties {
            is_reduction,
            has_root,
            input,
            output,
        }
    }

    #[inline]
    pub fn is_reduction(self) -> bool {
        self.properties().is_reduction
    }

    #[inline]
    pub fn has_root(self) -> bool {
        self.properties().has_root
    }

    /// Whether the message size is that of one rank's block, rather than of the entire vector.
    #[inline]
    pub fn is_sized_per_rank(self) -> bool {
        let CollectiveProperties { input, output, .. } = self.properties();
        input == BufferSize::TimesRanks || output == BufferSize::TimesRanks
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CollectiveProperties {
    is_reduction: bool,
    has_root: bool,
    /// Empty for bcast, whose single buffer counts as the output.
    pub input: BufferSize,
    pub output: BufferSize,
}

/// The size of a buffer relative to the message size, on the rank with the most data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferSize {
    Empty,
    Message,
    TimesRanks,
    DividedByRanks,
}

impl BufferSize {
    /// Returns the buffer's size in the unit of `message_size`, saturating on overflow.
    #[inline]
    pub fn scale(self, message_size: u64, rank_count: u64) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Message => message_size,
            Self::TimesRanks => message_size.saturating_mul(rank_count),
            Self::DividedByRanks => message_size.div_ceil(rank_count),
        }
    }
}

impl FromStr for Collective {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        let normalized = normalize_collective_name(name);
        suggest::parse_enum_variant("collective", &normalized).map_err(|error| {
            match is_mpi_collective(&normalized) {
                true => suggest::make_unsupported_error("collective", name, Self::ALL),
                false => error,
            }
        })
    }
}

/// Whether the lowercase `name` is a blocking collective of the MPI standard.
pub fn is_blocking_mpi_collective(name: &str) -> bool {
    const UNSUPPORTED: &[&str] = &[
        "allgatherv",
        "alltoallv",
        "alltoallw",
        "exscan",
        "gatherv",
        "scan",
        "scatterv",
    ];
    let neighborhood = name.strip_prefix("neighbor_");
    let name = neighborhood
        .filter(|name| name.starts_with("all") && *name != "allreduce")
        .unwrap_or(name);
    UNSUPPORTED.contains(&name) || Collective::ALL.iter().any(|known| known.name() == name)
}

/// Whether `name` is an MPI collective in its blocking, nonblocking or persistent form.
fn is_mpi_collective(name: &str) -> bool {
    [
        Some(name),
        name.strip_prefix('i'),
        name.strip_suffix("_init"),
    ]
    .into_iter()
    .flatten()
    .any(is_blocking_mpi_collective)
}

/// Converts a name such as `MPI_Allreduce` to the form used in results and tables: `allreduce`.
pub fn normalize_collective_name(input: &str) -> String {
    let name = input.trim().to_lowercase();
    match name.strip_prefix("mpi_") {
        Some(name) => name.to_owned(),
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_distinguishes_unsupported_collectives_from_typos() {
        let get_error = |name: &str| name.parse::<Collective>().unwrap_err().to_string();
        for name in [
            "iallreduce",
            "scan",
            "MPI_Alltoallv",
            "bcast_init",
            "ineighbor_alltoallw",
        ] {
            assert!(get_error(name).contains(&format!("`{name}` is not supported")));
        }
        assert!(get_error("scater").contains("did you mean `scatter`"));
    }
}
