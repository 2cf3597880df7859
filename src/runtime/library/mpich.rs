//! Describes the device-independent collective algorithms of MPICH and its derivatives, and their
//! control variables.

use super::LibraryParameter::{self, Radix, Segment};
use super::Precondition::*;
use super::{AUTO, LibraryAlgorithmInfo};
use crate::collectives::collective::Collective::{self, *};

pub const PROVIDER: &str = "mpich";

/// The algorithm that calls the nonblocking collective and waits. Every collective has it.
pub const NONBLOCKING: &str = "nb";

/// The release of MPICH whose algorithms MVAPICH 4 has.
pub const MVAPICH_BASE_RELEASE: &[u32] = &[4, 3];

/// The first release with another syntax for the selection file, and no `*_DEVICE_COLLECTIVE`.
pub const FIRST_UNSUPPORTED_RELEASE: &[u32] = &[5, 1];

pub const DEFAULT_RADIX: u32 = 2;
pub const DEFAULT_BCAST_SEGMENT: u32 = 8 << 10;

const RADIXES: (LibraryParameter, &[u32]) = (Radix, &[DEFAULT_RADIX, 4, 8]);

#[rustfmt::skip]
pub const ALGORITHMS: &[LibraryAlgorithmInfo] = &[
    LibraryAlgorithmInfo::new(Allgather, "brucks"),
    LibraryAlgorithmInfo::new(Allgather, "k_brucks").sweeps(&[RADIXES]).since(&[4, 1]),
    LibraryAlgorithmInfo::new(Allgather, "recursive_doubling").requires(&[PowerOfTwoRanks]),
    LibraryAlgorithmInfo::new(Allgather, "ring"),
    LibraryAlgorithmInfo::new(Allgather, "recexch_doubling").sweeps(&[RADIXES]).since(&[4, 2]),
    LibraryAlgorithmInfo::new(Allgather, "recexch_halving").sweeps(&[RADIXES]).since(&[4, 2]),

    LibraryAlgorithmInfo::new(Allreduce, "smp").requires(&[MultipleRanksPerNode, Commutative]),
    LibraryAlgorithmInfo::new(Allreduce, "recursive_doubling"),
    LibraryAlgorithmInfo::new(Allreduce, "recursive_multiplying").requires(&[Commutative]).sweeps(&[RADIXES]).since(&[4, 3]),
    LibraryAlgorithmInfo::new(Allreduce, "reduce_scatter_allgather").requires(&[BuiltinOp, ElementPerPowerOfTwo]),
    LibraryAlgorithmInfo::new(Allreduce, "tree").sweeps(&[RADIXES, (Segment, &[0, 128 << 10])]).since(&[4, 1]),
    LibraryAlgorithmInfo::new(Allreduce, "recexch").sweeps(&[RADIXES]).since(&[4, 1]),
    LibraryAlgorithmInfo::new(Allreduce, "ring").requires(&[Commutative]).since(&[4, 1]),
    LibraryAlgorithmInfo::new(Allreduce, "k_reduce_scatter_allgather").requires(&[Commutative]).sweeps(&[RADIXES]).since(&[4, 1]),

    LibraryAlgorithmInfo::new(Alltoall, "brucks").requires(&[NotInPlace]),
    LibraryAlgorithmInfo::new(Alltoall, "k_brucks").requires(&[NotInPlace]).sweeps(&[RADIXES]).since(&[4, 1]),
    LibraryAlgorithmInfo::new(Alltoall, "pairwise").requires(&[NotInPlace]),
    LibraryAlgorithmInfo::new(Alltoall, "pairwise_sendrecv_replace").requires(&[InPlace]),
    LibraryAlgorithmInfo::new(Alltoall, "scattered").requires(&[NotInPlace]),

    LibraryAlgorithmInfo::new(Barrier, "smp").requires(&[MultipleRanksPerNode]),
    LibraryAlgorithmInfo::new(Barrier, "dissemination"),
    LibraryAlgorithmInfo::new(Barrier, "k_dissemination").sweeps(&[RADIXES]).since(&[4, 1]),
    LibraryAlgorithmInfo::new(Barrier, "recexch").sweeps(&[RADIXES]).since(&[4, 1]),

    LibraryAlgorithmInfo::new(Bcast, "binomial"),
    LibraryAlgorithmInfo::new(Bcast, "smp").requires(&[MultipleRanksPerNode]),
    LibraryAlgorithmInfo::new(Bcast, "scatter_recursive_doubling_allgather"),
    LibraryAlgorithmInfo::new(Bcast, "scatter_ring_allgather"),
    LibraryAlgorithmInfo::new(Bcast, "pipelined_tree").sweeps(&[RADIXES, (Segment, &[DEFAULT_BCAST_SEGMENT, 128 << 10])]).since(&[4, 1]),
    LibraryAlgorithmInfo::new(Bcast, "tree").sweeps(&[RADIXES]).since(&[4, 1]),

    LibraryAlgorithmInfo::new(Gather, "binomial"),

    LibraryAlgorithmInfo::new(Reduce, "binomial"),
    LibraryAlgorithmInfo::new(Reduce, "smp").requires(&[MultipleRanksPerNode, Commutative]),
    LibraryAlgorithmInfo::new(Reduce, "reduce_scatter_gather").requires(&[BuiltinOp, ElementPerPowerOfTwo]),

    LibraryAlgorithmInfo::new(ReduceScatter, "noncommutative").requires(&[PowerOfTwoRanks, EqualBlocks]),
    LibraryAlgorithmInfo::new(ReduceScatter, "pairwise").requires(&[Commutative]),
    LibraryAlgorithmInfo::new(ReduceScatter, "recursive_doubling"),
    LibraryAlgorithmInfo::new(ReduceScatter, "recursive_halving").requires(&[Commutative]),

    LibraryAlgorithmInfo::new(ReduceScatterBlock, "noncommutative").requires(&[PowerOfTwoRanks]),
    LibraryAlgorithmInfo::new(ReduceScatterBlock, "pairwise").requires(&[Commutative]),
    LibraryAlgorithmInfo::new(ReduceScatterBlock, "recursive_doubling"),
    LibraryAlgorithmInfo::new(ReduceScatterBlock, "recursive_halving").requires(&[Commutative]),

    LibraryAlgorithmInfo::new(Scatter, "binomial"),
];

/// The control variable `MPIR_CVAR_<COLLECTIVE>_<suffix>`.
pub fn format_cvar_name(collective: Collective, suffix: &str) -> String {
    format!("MPIR_CVAR_{collective}_{suffix}").to_uppercase()
}

/// The cvar that disables the device layer for `collective` when 0. Otherwise the device layer
/// overrides the forced algorithm within a node, from the fifth call on.
pub fn format_device_cvar(collective: Collective) -> String {
    format_cvar_name(collective, "DEVICE_COLLECTIVE")
}

pub fn format_parameter_cvar(
    collective: Collective,
    name: &str,
    parameter: LibraryParameter,
) -> String {
    let suffix = match (parameter, name) {
        (Segment, _) => "TREE_PIPELINE_CHUNK_SIZE",
        (_, "k_brucks") => "BRUCKS_KVAL",
        (_, "k_dissemination") => "DISSEM_KVAL",
        (_, "recursive_multiplying") => "RECURSIVE_MULTIPLYING_KVAL",
        (_, "tree" | "pipelined_tree") => "TREE_KVAL",
        _ => "RECEXCH_KVAL",
    };
    format_cvar_name(collective, suffix)
}

/// Parses algorithm names and ids from a cvar's description, which has one `name - meaning` line
/// per algorithm. MPICH exposes them in no other way, and the ids differ between releases.
pub fn parse_algorithm_help(help: &str) -> Vec<(String, i32)> {
    // These delegate to hardware or to another selector, and silently fall back if it is absent.
    const DELEGATING_ALGORITHMS: &[&str] = &["ccl", "mvapich_tuned", "osu_mcast", "osu_sharp"];
    let names: Vec<Option<&str>> = if help.trim().contains('\n') {
        help.lines()
            .skip(1)
            .map(|line| line.split(' ').next())
            .collect()
    } else {
        // MPICH 4.0 omits the line breaks, which concatenates each name with the preceding word.
        let known_names = ALGORITHMS
            .iter()
            .map(|info| info.name)
            .chain([AUTO, NONBLOCKING]);
        let find_trailing_name = |fragment: &str| {
            let names = known_names
                .clone()
                .filter(|name| fragment.trim_end().ends_with(name));
            names.max_by_key(|name| name.len())
        };
        let fragments = help.rsplit_once(" - ").unwrap_or_default().0.split(" - ");
        fragments.map(find_trailing_name).collect()
    };
    (names.into_iter().zip(0..))
        .filter_map(|(name, id)| Some((name?.to_owned(), id)))
        .filter(|(name, _)| !DELEGATING_ALGORITHMS.contains(&name.as_str()))
        .collect()
}

pub(super) fn is_tuning_variable(name: &str) -> bool {
    let prefixes = ["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_", "MVP_"];
    let suffixes = [
        "_INTRA_ALGORITHM",
        "_DEVICE_COLLECTIVE",
        "_DEVICE_COLLECTIVES",
        "_COLL_SELECTION_TUNING_JSON_FILE",
        "_COLL_SELECTION_JSON_FILE",
        "_COLLECTIVE_FALLBACK",
    ];
    prefixes.iter().any(|prefix| name.starts_with(prefix))
        && suffixes.iter().any(|suffix| name.ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_algorithm_help_accepts_missing_line_breaks() {
        let help = "Picks an algorithm\nauto - Built in (or a file)\nnb   - Some Tree\n\
                    ccl - Offloaded algorithm\nring - Another algorithm";
        let expected = [("auto", 0), ("nb", 1), ("ring", 3)].map(|(name, id)| (name.into(), id));
        assert_eq!(parse_algorithm_help(help), expected);
        assert_eq!(parse_algorithm_help(&help.replace('\n', "")), expected);
    }
}
