//! Orders the ranks by estimated arrival time.

use super::ArrivalEstimates;
use crate::collectives::algorithms::primitives::group::RankGroup;

/// Returns all ranks as a group sorted by arrival. Indices in this group are called *positions*.
pub fn sort_by_arrival(estimates: &ArrivalEstimates, rank: usize) -> RankGroup {
    let ranks = estimates.order().clone();
    let local_index = ranks.iter().take_while(|&&other| other != rank).count();
    RankGroup::new(ranks.len(), local_index, move |position| ranks[position])
}

/// Returns each position's delay, in units of the time to send a message of `bytes`.
pub fn compute_sorted_delays(estimates: &ArrivalEstimates, bytes: usize) -> Vec<u64> {
    let delays = estimates.delays_in_messages(bytes);
    estimates.order().iter().map(|&rank| delays[rank]).collect()
}

/// Returns the communicator ranks of this rank's predecessor and successor in `group`.
pub fn get_ring_neighbors(group: &RankGroup) -> [usize; 2] {
    [group.index_before(1), group.index_after(1)].map(|position| group.get_rank(position))
}
