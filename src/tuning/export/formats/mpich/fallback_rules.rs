//! Builds a selection tree for all 44 collectives, used when MPICH's built-in tree is not found. It
//! names only algorithms that every release has.

use serde_json::{Map, Value};

use super::leaf::{self, build_leaf};
use super::{build_node, build_threshold_node, get_size_key};
use crate::collectives::collective::Collective::{self, *};
use crate::runtime::library::{Library, LibraryAlgorithm, mpich};

/// Above this, bandwidth matters more than the number of steps.
const MAX_SHORT_MESSAGE_BYTES: u64 = 32 << 10;

/// Each nonblocking collective's routine for intracommunicators and for intercommunicators. If the
/// latter is `None`, the former is used for both.
#[rustfmt::skip]
const NONBLOCKING_ROUTINES: &[(&str, &str, Option<&str>)] = &[
    ("allgather", "intra_sched_brucks", Some("local_gather_remote_bcast")),
    ("allgatherv", "intra_sched_brucks", Some("remote_gather_local_bcast")),
    ("allreduce", "intra_sched_recursive_doubling", Some("remote_reduce_local_bcast")),
    ("alltoall", "intra_sched_permuted_sendrecv", Some("pairwise_exchange")),
    ("alltoallv", "intra_sched_blocked", Some("pairwise_exchange")),
    ("alltoallw", "intra_sched_blocked", Some("pairwise_exchange")),
    ("barrier", "intra_sched_recursive_doubling", Some("bcast")),
    ("bcast", "intra_sched_binomial", Some("flat")),
    ("exscan", "intra_sched_recursive_doubling", None),
    ("gather", "intra_sched_binomial", Some("long")),
    ("gatherv", "allcomm_sched_linear", None),
    ("neighbor_allgather", "allcomm_sched_linear", None),
    ("neighbor_allgatherv", "allcomm_sched_linear", None),
    ("neighbor_alltoall", "allcomm_sched_linear", None),
    ("neighbor_alltoallv", "allcomm_sched_linear", None),
    ("neighbor_alltoallw", "allcomm_sched_linear", None),
    ("reduce", "intra_sched_binomial", Some("local_reduce_remote_send")),
    ("reduce_scatter", "intra_sched_recursive_doubling", Some("remote_reduce_local_scatterv")),
    ("reduce_scatter_block", "intra_sched_recursive_doubling", Some("remote_reduce_local_scatterv")),
    ("scan", "intra_sched_recursive_doubling", None),
    ("scatter", "intra_sched_binomial", Some("linear")),
    ("scatterv", "allcomm_sched_linear", None),
];

pub fn build_tree(library: &Library) -> Map<String, Value> {
    let branch_on_comm_type =
        |intra, inter| build_node([("comm_type=intra", intra), ("comm_type=inter", inter)]);
    let mut tree = Map::new();
    for &(name, intra, inter) in NONBLOCKING_ROUTINES {
        let nonblocking_leaf = build_leaf(name, "allcomm_nb");
        let blocking = match name.parse() {
            Ok(collective) => {
                branch_on_comm_type(build_size_subtree(library, collective), nonblocking_leaf)
            }
            Err(_) => nonblocking_leaf,
        };
        tree.insert(format!("collective={name}"), blocking);

        let name = format!("i{name}");
        let mut schedule = build_leaf(&name, intra);
        if name.starts_with("ialltoall") {
            let in_place = build_leaf(&name, "intra_sched_inplace");
            schedule = build_node([
                ("is_sendbuf_inplace=yes", in_place),
                ("is_sendbuf_inplace=no", schedule),
            ]);
        }
        if let Some(inter) = inter {
            schedule =
                branch_on_comm_type(schedule, build_leaf(&name, &format!("inter_sched_{inter}")));
        }
        tree.insert(format!("collective={name}"), schedule);
    }
    tree
}

/// The fallback algorithm for `size`, in MPICH's size convention.
pub fn select_algorithm(collective: Collective, size: u64) -> LibraryAlgorithm {
    let (short, long) = match collective {
        Allreduce => ("recursive_doubling", "reduce_scatter_allgather"),
        Reduce => ("binomial", "reduce_scatter_gather"),
        Bcast => ("binomial", "scatter_ring_allgather"),
        Allgather => ("brucks", "ring"),
        ReduceScatter | ReduceScatterBlock => ("recursive_halving", "pairwise"),
        Alltoall => ("scattered", "pairwise"),
        Gather | Scatter => ("binomial", "binomial"),
        Barrier => (mpich::NONBLOCKING, mpich::NONBLOCKING),
    };
    LibraryAlgorithm::new(
        mpich::PROVIDER,
        if size <= MAX_SHORT_MESSAGE_BYTES {
            short
        } else {
            long
        },
    )
}

fn build_size_subtree(library: &Library, collective: Collective) -> Value {
    let build_size_leaf =
        |size| leaf::build_guarded_leaf(library, collective, &select_algorithm(collective, size));
    let (short, long) = (build_size_leaf(0), build_size_leaf(u64::MAX));
    if short == long {
        return short;
    }
    let branches = vec![(Some(MAX_SHORT_MESSAGE_BYTES), short), (None, long)];
    leaf::guard_in_place(
        collective,
        build_threshold_node(get_size_key(collective), branches),
    )
}
