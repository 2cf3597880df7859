//! Describes the algorithms and MCA parameters of Open MPI's `tuned` collective component.

use std::env;
use std::ffi::OsString;

use super::LibraryParameter::{self, Fanout, Radix, Requests, Segment};
use super::Precondition::*;
use super::{Library, LibraryAlgorithmInfo, TuningEnvironment};
use crate::collectives::collective::Collective::{self, *};
use crate::collectives::layout::LayoutSize;

pub const PROVIDER: &str = "openmpi";

/// The `coll` components that can take priority over `tuned`.
pub const COMPETING_COMPONENTS: [&str; 7] = ["han", "hcoll", "ucc", "adapt", "sm", "xhc", "acoll"];

/// Lists the components to use, or after a `^` those to exclude.
pub const COMPONENTS_VARIABLE: &str = "OMPI_MCA_coll";

pub const DEFAULT_FANOUT: u32 = 4;
pub const DEFAULT_RADIX: u32 = 4;

const SEGMENTS: (LibraryParameter, &[u32]) = (Segment, &[0, 8 << 10, 128 << 10]);
const FANOUTS: (LibraryParameter, &[u32]) = (Fanout, &[DEFAULT_FANOUT, 2]);
const UNLIMITED_REQUESTS: (LibraryParameter, &[u32]) = (Requests, &[0]);

/// Ordered by algorithm id, which starts at 1 for each collective.
#[rustfmt::skip]
pub const ALGORITHMS: &[LibraryAlgorithmInfo] = &[
    LibraryAlgorithmInfo::new(Allgather, "linear"),
    LibraryAlgorithmInfo::new(Allgather, "bruck"),
    LibraryAlgorithmInfo::new(Allgather, "recursive_doubling").requires(&[PowerOfTwoRanks]),
    LibraryAlgorithmInfo::new(Allgather, "ring"),
    LibraryAlgorithmInfo::new(Allgather, "neighbor").requires(&[EvenRanks]),
    LibraryAlgorithmInfo::new(Allgather, "two_proc").requires(&[TwoRanks]),
    LibraryAlgorithmInfo::new(Allgather, "sparbit").requires(&[NotInPlace, SameDatatypes]).since(&[5]),
    LibraryAlgorithmInfo::new(Allgather, "direct_messaging").since(&[6]),

    LibraryAlgorithmInfo::new(Allreduce, "basic_linear"),
    LibraryAlgorithmInfo::new(Allreduce, "nonoverlapping"),
    LibraryAlgorithmInfo::new(Allreduce, "recursive_doubling"),
    LibraryAlgorithmInfo::new(Allreduce, "ring").requires(&[Commutative, ElementPerRank]),
    LibraryAlgorithmInfo::new(Allreduce, "segmented_ring").requires(&[Commutative, SegmentPerRank]).sweeps(&[SEGMENTS]),
    LibraryAlgorithmInfo::new(Allreduce, "rabenseifner").requires(&[ElementPerPowerOfTwo]),
    LibraryAlgorithmInfo::new(Allreduce, "allgather_reduce").requires(&[Commutative]).since(&[6]),

    LibraryAlgorithmInfo::new(Alltoall, "linear"),
    LibraryAlgorithmInfo::new(Alltoall, "pairwise"),
    LibraryAlgorithmInfo::new(Alltoall, "modified_bruck"),
    LibraryAlgorithmInfo::new(Alltoall, "linear_sync").sweeps(&[(Requests, &[0, 4, 32])]),
    LibraryAlgorithmInfo::new(Alltoall, "two_proc").requires(&[TwoRanks]),

    LibraryAlgorithmInfo::new(Barrier, "linear"),
    LibraryAlgorithmInfo::new(Barrier, "double_ring"),
    LibraryAlgorithmInfo::new(Barrier, "recursive_doubling"),
    LibraryAlgorithmInfo::new(Barrier, "bruck"),
    LibraryAlgorithmInfo::new(Barrier, "two_proc").requires(&[TwoRanks]),
    LibraryAlgorithmInfo::new(Barrier, "tree"),

    LibraryAlgorithmInfo::new(Bcast, "basic_linear"),
    LibraryAlgorithmInfo::new(Bcast, "chain").sweeps(&[FANOUTS, SEGMENTS]),
    LibraryAlgorithmInfo::new(Bcast, "pipeline").sweeps(&[SEGMENTS]),
    LibraryAlgorithmInfo::new(Bcast, "split_binary_tree").requires(&[SameDatatypes, SegmentPerHalf]).sweeps(&[SEGMENTS]),
    LibraryAlgorithmInfo::new(Bcast, "binary_tree").sweeps(&[SEGMENTS]),
    LibraryAlgorithmInfo::new(Bcast, "binomial").sweeps(&[SEGMENTS]),
    LibraryAlgorithmInfo::new(Bcast, "knomial").sweeps(&[(Radix, &[DEFAULT_RADIX, 8]), SEGMENTS]),
    LibraryAlgorithmInfo::new(Bcast, "scatter_allgather").requires(&[SameDatatypes, ElementPerRank]),
    LibraryAlgorithmInfo::new(Bcast, "scatter_allgather_ring").requires(&[SameDatatypes, ElementPerRank]),

    LibraryAlgorithmInfo::new(Gather, "basic_linear"),
    LibraryAlgorithmInfo::new(Gather, "binomial"),
    LibraryAlgorithmInfo::new(Gather, "linear_sync").sweeps(&[(Segment, &[0, 1 << 10, 32 << 10])]),

    LibraryAlgorithmInfo::new(Reduce, "linear"),
    LibraryAlgorithmInfo::new(Reduce, "chain").requires(&[Commutative]).sweeps(&[FANOUTS, UNLIMITED_REQUESTS, SEGMENTS]),
    LibraryAlgorithmInfo::new(Reduce, "pipeline").requires(&[Commutative]).sweeps(&[UNLIMITED_REQUESTS, SEGMENTS]),
    LibraryAlgorithmInfo::new(Reduce, "binary").requires(&[Commutative]).sweeps(&[UNLIMITED_REQUESTS, SEGMENTS]),
    LibraryAlgorithmInfo::new(Reduce, "binomial").requires(&[Commutative]).sweeps(&[UNLIMITED_REQUESTS, SEGMENTS]),
    LibraryAlgorithmInfo::new(Reduce, "in_order_binary").sweeps(&[UNLIMITED_REQUESTS, SEGMENTS]),
    LibraryAlgorithmInfo::new(Reduce, "rabenseifner").requires(&[ElementPerPowerOfTwo]),
    LibraryAlgorithmInfo::new(Reduce, "knomial").requires(&[Commutative]).sweeps(&[FANOUTS, UNLIMITED_REQUESTS, SEGMENTS]).since(&[6]),

    LibraryAlgorithmInfo::new(ReduceScatter, "non_overlapping"),
    LibraryAlgorithmInfo::new(ReduceScatter, "recursive_halving").requires(&[Commutative]),
    LibraryAlgorithmInfo::new(ReduceScatter, "ring").requires(&[Commutative]),
    LibraryAlgorithmInfo::new(ReduceScatter, "butterfly"),

    LibraryAlgorithmInfo::new(ReduceScatterBlock, "basic_linear"),
    LibraryAlgorithmInfo::new(ReduceScatterBlock, "recursive_doubling"),
    LibraryAlgorithmInfo::new(ReduceScatterBlock, "recursive_halving"),
    LibraryAlgorithmInfo::new(ReduceScatterBlock, "butterfly"),

    LibraryAlgorithmInfo::new(Scatter, "basic_linear"),
    LibraryAlgorithmInfo::new(Scatter, "binomial"),
    LibraryAlgorithmInfo::new(Scatter, "linear_nb"),
];

/// The algorithm's id in a rules file.
pub fn get_algorithm_id(collective: Collective, name: &str) -> Option<usize> {
    let mut algorithms = (ALGORITHMS.iter()).filter(|info| info.collective == collective);
    Some(algorithms.position(|info| info.name == name)? + 1)
}

/// The algorithms without preconditions.
pub fn iter_unconditional_algorithms(collective: Collective) -> impl Iterator<Item = &'static str> {
    let is_unconditional = move |info: &&LibraryAlgorithmInfo| {
        info.collective == collective && info.preconditions.is_empty()
    };
    ALGORITHMS
        .iter()
        .filter(is_unconditional)
        .map(|info| info.name)
}

/// The MCA variable that forces an algorithm.
pub fn format_algorithm_cvar(collective: Collective) -> String {
    format!("coll_tuned_{collective}_algorithm")
}

pub fn format_parameter_cvar(collective: Collective, parameter: LibraryParameter) -> String {
    let suffix = match parameter {
        Fanout => "chain_fanout",
        Radix => "knomial_radix",
        Requests => "max_requests",
        Segment => "segmentsize",
    };
    format!("{}_{suffix}", format_algorithm_cvar(collective))
}

fn format_exclusion_list() -> String {
    format!("^{}", COMPETING_COMPONENTS.join(","))
}

/// Makes `tuned` handle every call, using forced values or the file `rules_path`. An empty path
/// overrides the site's rules file, which Open MPI 4 would prefer to forced values.
pub fn build_environment(rules_path: &str) -> TuningEnvironment {
    let mut environment = TuningEnvironment::default();
    environment.set(COMPONENTS_VARIABLE, format_exclusion_list());
    environment.set("OMPI_MCA_coll_tuned_use_dynamic_rules", "1");
    environment.set("OMPI_MCA_coll_tuned_dynamic_rules_filename", rules_path);
    environment
}

/// Whether the library default uses HAN (the hierarchical component) instead of `tuned` on
/// `layout`.
pub fn uses_han(library: &Library, layout: LayoutSize) -> bool {
    library.version.is_at_least(&[5]) && layout.node_count > 1
}

/// Whether to remove this inherited variable from a launch. A site's component list is part of the
/// library default and is kept.
pub(super) fn is_tuning_variable(name: &str, value: &str) -> bool {
    name.starts_with("OMPI_MCA_coll_tuned_")
        || (name == COMPONENTS_VARIABLE && value == format_exclusion_list())
}

/// If this process inherited its component list from an `env.sh`, returns the value that the
/// script replaced. It is empty if the variable was not set.
pub(super) fn get_replaced_component_list() -> Option<OsString> {
    let exported_list = env::var_os("COLLTUNE_EXPORT_COLL")?;
    env::var_os("COLLTUNE_SITE_COLL")
        .filter(|_| env::var_os(COMPONENTS_VARIABLE) == Some(exported_list))
}
