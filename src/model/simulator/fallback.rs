//! Selects the algorithm that models `default`, since a simulated site has no MPI library.

use anyhow::Result;

use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;
use crate::collectives::schedule::Call;

const KIB: usize = 1024;

/// A fixed decision rule modeled on MPICH's (Thakur, Rabenseifner and Gropp, 2005). Like a
/// library's built-in rule, it ignores the network.
pub fn select_default_algorithm(call: &Call) -> Result<Algorithm> {
    use Collective::*;
    let is_node_aware = matches!(call.collective, Allreduce | Reduce | Bcast | Barrier)
        && (2..call.rank_count()).contains(&call.layout.node_count());
    let (prefix, peer_count) = match is_node_aware {
        true => ("hierarchical-", call.layout.node_count()),
        false => ("", call.rank_count()),
    };
    let bytes = call.bytes();
    let total_bytes = bytes.saturating_mul(peer_count);
    let name = match call.collective {
        Allreduce if bytes <= 2 * KIB => "recursive-doubling",
        Allreduce => "rabenseifner",
        Bcast if bytes < 12 * KIB || peer_count < 8 => "binomial",
        Bcast if bytes < 512 * KIB && peer_count.is_power_of_two() => "scatter-allgather",
        Bcast => "scatter-ring",
        Allgather if total_bytes < 512 * KIB && peer_count.is_power_of_two() => {
            "recursive-doubling"
        }
        Allgather if total_bytes < 80 * KIB => "bruck",
        Allgather => "ring",
        ReduceScatter if bytes < 512 * KIB => "recursive-halving",
        ReduceScatterBlock if total_bytes < 512 * KIB => "recursive-halving",
        Alltoall if bytes <= 256 => "bruck",
        ReduceScatter | ReduceScatterBlock | Alltoall => "pairwise",
        Reduce | Gather | Scatter => "binomial",
        Barrier => "dissemination",
    };
    Algorithm::parse(call.collective, &format!("{prefix}{name}"))
}
