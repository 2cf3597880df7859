//! Builds the leaves of MPICH's selection tree. MPICH does not check a leaf's preconditions, so
//! each leaf is wrapped in guard conditions.

use serde_json::{Value, json};

use super::build_node;
use crate::collectives::collective::Collective::{self, *};
use crate::runtime::library::{Library, LibraryAlgorithm, LibraryParameter, Precondition, mpich};

/// The leaf for a routine such as `intra_ring`, of any collective that MPICH has.
pub fn build_leaf(collective: &str, routine: &str) -> Value {
    build_leaf_with_parameters(collective, routine, Vec::new())
}

fn build_leaf_with_parameters(collective: &str, routine: &str, parameters: Vec<String>) -> Value {
    let (initial, rest) = collective.split_at(1);
    let name = format!("algorithm=MPIR_{}{rest}_{routine}", initial.to_uppercase());
    build_node([(
        name,
        build_node(
            parameters
                .into_iter()
                .map(|parameter| (parameter, json!({}))),
        ),
    )])
}

/// The leaf of an algorithm that is correct for every intracommunicator call in every release.
pub fn build_unconditional_leaf(collective: Collective) -> Value {
    let routine = match collective {
        Allreduce | ReduceScatter | ReduceScatterBlock => "intra_recursive_doubling",
        Reduce | Bcast | Gather | Scatter => "intra_binomial",
        Allgather => "intra_brucks",
        Alltoall | Barrier => "allcomm_nb",
    };
    build_leaf(collective.name(), routine)
}

/// Routes an in-place alltoall around `subtree`, because MPICH computes the message size from send
/// arguments that `MPI_IN_PLACE` leaves undefined.
pub fn guard_in_place(collective: Collective, subtree: Value) -> Value {
    if collective != Alltoall {
        return subtree;
    }
    let in_place = build_leaf(collective.name(), "intra_pairwise_sendrecv_replace");
    build_node([
        ("is_sendbuf_inplace=yes", in_place),
        ("is_sendbuf_inplace=no", subtree),
    ])
}

/// The leaf of `algorithm`, nested in one condition per precondition. [`guard_in_place`] handles
/// `MPI_IN_PLACE`.
pub fn build_guarded_leaf(
    library: &Library,
    collective: Collective,
    algorithm: &LibraryAlgorithm,
) -> Value {
    if algorithm.name == mpich::NONBLOCKING {
        return build_leaf(collective.name(), "allcomm_nb");
    }
    let routine = format!("intra_{}", algorithm.name);
    let leaf = build_leaf_with_parameters(
        collective.name(),
        &routine,
        list_leaf_parameters(collective, algorithm),
    );
    let info = library.find_algorithm_info(collective, &algorithm.name);
    let preconditions = info.into_iter().flat_map(|info| info.preconditions);
    preconditions.fold(leaf, |leaf, precondition| {
        let (met, unmet) = match precondition {
            Precondition::Commutative => ("is_commutative=yes", "is_commutative=no"),
            Precondition::BuiltinOp => ("is_op_built_in=yes", "is_op_built_in=no"),
            Precondition::EqualBlocks => ("is_block_regular=yes", "is_block_regular=no"),
            Precondition::PowerOfTwoRanks => ("comm_size=pow2", "comm_size=any"),
            Precondition::MultipleRanksPerNode => ("comm_hierarchy=parent", "comm_hierarchy=any"),
            Precondition::ElementPerPowerOfTwo => {
                return build_node([
                    ("count<pow2", build_unconditional_leaf(collective)),
                    ("count=any", leaf),
                ]);
            }
            _ => return leaf,
        };
        build_node([(met, leaf), (unmet, build_unconditional_leaf(collective))])
    })
}

/// Lists every parameter with the value used during measurement, because a leaf has no defaults.
fn list_leaf_parameters(collective: Collective, algorithm: &LibraryAlgorithm) -> Vec<String> {
    let radix = algorithm
        .get_parameter(LibraryParameter::Radix)
        .unwrap_or(mpich::DEFAULT_RADIX);
    let get_chunk_size = |default_size| {
        algorithm
            .get_parameter(LibraryParameter::Segment)
            .unwrap_or(default_size)
    };
    let other_parameters = match (collective, algorithm.name.as_str()) {
        (Allreduce, "tree") => format!(
            "tree_type=knomial_1 chunk_size={} buffer_per_child=0",
            get_chunk_size(0)
        ),
        (Bcast, "tree") => "tree_type=kary is_non_blocking=1".to_owned(),
        (Bcast, "pipelined_tree") => format!(
            "tree_type=kary is_non_blocking=1 chunk_size={} recv_pre_posted=0",
            get_chunk_size(mpich::DEFAULT_BCAST_SEGMENT)
        ),
        (_, "recexch" | "recexch_doubling" | "recexch_halving" | "k_reduce_scatter_allgather") => {
            "single_phase_recv=0".to_owned()
        }
        (_, "k_brucks" | "k_dissemination" | "recursive_multiplying") => String::new(),
        _ => return Vec::new(),
    };
    let parameters = format!("k={radix} {other_parameters}");
    parameters.split_whitespace().map(str::to_owned).collect()
}
