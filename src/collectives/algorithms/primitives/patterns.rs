//! The [`ExchangePattern`]s defined by distances on a ring of P members. Each member sends and
//! receives (P-1)/P of the vector, which is optimal; the patterns differ in rounds and distances.

use std::ops::Range;

use super::exchange_pattern::ExchangePattern;
use super::folding::RankFolding;
use super::group::RankGroup;
use super::partition::CyclicRange;

/// Ring, P-1 rounds: each member forwards to its successor the block received from its predecessor.
pub fn make_ring(group: &RankGroup) -> ExchangePattern {
    let group = group.clone();
    ExchangePattern::new(group.local_index, group.size - 1, move |index, round| {
        round.sends.push((
            group.index_after(1),
            CyclicRange::single(group.index_before(index)),
        ));
        round.receives.push((
            group.index_before(1),
            CyclicRange::single(group.index_before(index + 1)),
        ));
    })
}

/// Direct: each member sends its block to every other member, to `peer_count` of them per round.
pub fn make_direct(group: &RankGroup, peer_count: usize) -> ExchangePattern {
    let group = group.clone();
    ExchangePattern::new(
        group.local_index,
        (group.size - 1).div_ceil(peer_count),
        move |index, round| {
            for distance in get_round_distances(group.size, peer_count, index) {
                round.sends.push((
                    group.index_after(distance),
                    CyclicRange::single(group.local_index),
                ));
                round.receives.push((
                    group.index_before(distance),
                    CyclicRange::single(group.index_before(distance)),
                ));
            }
        },
    )
}

/// Splits the distances `1..size` into batches of `peer_count` and returns batch `index`.
pub fn get_round_distances(size: usize, peer_count: usize, index: usize) -> Range<usize> {
    1 + index * peer_count..size.min(1 + (index + 1) * peer_count)
}

pub fn list_powers_below(size: usize, radix: usize) -> Vec<usize> {
    let powers = std::iter::successors(Some(1), |power| Some(power * radix));
    powers.take_while(|&power| power < size).collect()
}

/// Bruck et al., ⌈log P⌉ rounds: a member that holds w consecutive blocks, starting at its own,
/// receives w more from each of the `radix - 1` members at distances w, 2w, ….
pub fn make_bruck(group: &RankGroup, radix: usize) -> ExchangePattern {
    let (group, widths) = (group.clone(), list_powers_below(group.size, radix));
    ExchangePattern::new(group.local_index, widths.len(), move |index, round| {
        let width = widths[index];
        for distance in (width..group.size).step_by(width).take(radix - 1) {
            let (source, len) = (
                group.index_after(distance),
                width.min(group.size - distance),
            );
            round.sends.push((
                group.index_before(distance),
                CyclicRange::new(group.local_index, len),
            ));
            round.receives.push((source, CyclicRange::new(source, len)));
        }
    })
}

/// Träff's circulant graph, ⌈log2 P⌉ rounds: like [`make_bruck`], but the widths come from
/// repeatedly halving P and rounding up. For P = 22 they are 1, 2, 3, 6, 11.
pub fn make_circulant(group: &RankGroup) -> ExchangePattern {
    let group = group.clone();
    let halve = |&width: &usize| (width > 1).then(|| width.div_ceil(2));
    let mut widths: Vec<_> = std::iter::successors(Some(group.size), halve).collect();
    widths.reverse();
    ExchangePattern::new(group.local_index, widths.len() - 1, move |index, round| {
        let (width, len) = (widths[index], widths[index + 1] - widths[index]);
        round.sends.push((
            group.index_before(width),
            CyclicRange::new(group.local_index, len),
        ));
        round.receives.push((
            group.index_after(width),
            CyclicRange::new(group.index_after(width), len),
        ));
    })
}

/// Sparbit: Bruck's distances in decreasing order, so that the largest transfers travel the
/// shortest distance. A step's blocks are not contiguous and are sent separately.
pub fn make_sparbit(group: &RankGroup) -> ExchangePattern {
    let (group, distances) = (group.clone(), list_powers_below(group.size, 2));
    ExchangePattern::new(
        group.local_index,
        group.size - 1,
        move |mut index, round| {
            for &distance in distances.iter().rev() {
                let block_count = (group.size - distance).div_ceil(2 * distance);
                if index < block_count {
                    let offset = index * 2 * distance;
                    round.sends.push((
                        group.index_after(distance),
                        CyclicRange::single(group.index_before(offset)),
                    ));
                    round.receives.push((
                        group.index_before(distance),
                        CyclicRange::single(group.index_before(offset + distance)),
                    ));
                    return;
                }
                index -= block_count;
            }
        },
    )
}

/// Neighbor exchange (Chen et al.), P/2 rounds: members form pairs, then exchange the two blocks
/// that they last received with alternating neighbors. For odd P, one member is folded.
pub fn make_neighbor_exchange(group: &RankGroup) -> ExchangePattern {
    let active_count = (group.size & !1).max(1);
    RankFolding::new(group, active_count, 0).unfold_pattern(|active| {
        let group = active.clone();
        ExchangePattern::new(group.local_index, group.size / 2, move |index, round| {
            let partner = group.local_index ^ 1;
            if index == 0 {
                round
                    .sends
                    .push((partner, CyclicRange::single(group.local_index)));
                return round.receives.push((partner, CyclicRange::single(partner)));
            }
            // Odd rounds exchange with the neighbor that is not the partner.
            let get_peer = |index: usize, distance| match (index + group.local_index) % 2 {
                0 => group.index_after(distance),
                _ => group.index_before(distance),
            };
            let get_block_pair =
                |index: usize| CyclicRange::new(get_peer(index, index.next_multiple_of(2)) & !1, 2);
            round
                .sends
                .push((get_peer(index, 1), get_block_pair(index - 1)));
            round
                .receives
                .push((get_peer(index, 1), get_block_pair(index)));
        })
    })
}
