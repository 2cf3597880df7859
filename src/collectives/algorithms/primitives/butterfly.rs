//! Mixed-radix butterfly networks: in each of about log P stages, members exchange all their data
//! within groups of `radix` members.
//!
//! Each member has a *position*, a permutation of its index chosen so that the blocks that it holds
//! after any stage have consecutive positions. Messages are therefore contiguous for every
//! [`PeerOrder`].

use super::exchange_pattern::ExchangePattern;
use super::folding::RankFolding;
use super::group::RankGroup;
use super::partition::CyclicRange;

/// The sequence of peer distances, from the first stage of an all-gather to the last.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PeerOrder {
    /// Distances 1, 2, 4, …. A member's position equals its index.
    NearFirst,
    /// Distances …, 4, 2, 1. The reversed pattern reduces in rank order.
    FarFirst,
    /// Swing (De Sensi et al.): distances …, 11, -5, 3, -1, 1, negated for odd members. Requires
    /// radix 2.
    Swing,
}

#[derive(Clone)]
pub struct Butterfly {
    peer_order: PeerOrder,
    /// The exchange group size of each stage.
    radices: Vec<usize>,
    /// The number of members, which is the product of `radices`.
    pub size: usize,
}

/// The members that exchange data in one stage, sorted by position.
struct ExchangeGroup {
    members: Vec<usize>,
    /// The index in `members` of the queried member.
    local_index: usize,
}

impl Butterfly {
    /// Creates the largest butterfly of at most `size` members that has stages of `radix`,
    /// optionally followed by one stage of a smaller radix.
    pub fn new(size: usize, radix: usize, peer_order: PeerOrder) -> Self {
        let mut radices = vec![radix; size.ilog(radix) as usize];
        let full_stage_size: usize = radices.iter().product();
        radices.extend(Some(size / full_stage_size).filter(|&last| last > 1));
        Self {
            peer_order,
            size: radices.iter().product(),
            radices,
        }
    }

    pub fn stage_count(&self) -> usize {
        self.radices.len()
    }

    /// Returns the number of blocks that a member holds before `stage`.
    fn count_known_positions(&self, stage: usize) -> usize {
        self.radices[..stage].iter().product()
    }

    /// Returns this rank's exchange group in `stage`, including this rank.
    pub fn make_stage_group(&self, active: &RankGroup, stage: usize) -> RankGroup {
        let ExchangeGroup {
            members,
            local_index,
        } = self.find_exchange_group(active.local_index, stage);
        active.make_subgroup(members.len(), local_index, move |index| members[index])
    }

    fn find_exchange_group(&self, member: usize, stage: usize) -> ExchangeGroup {
        let stride = match self.peer_order {
            PeerOrder::NearFirst => self.count_known_positions(stage),
            PeerOrder::FarFirst => self.size / self.count_known_positions(stage + 1),
            PeerOrder::Swing => return self.find_swing_exchange_group(member, stage),
        };
        let local_index = member / stride % self.radices[stage];
        let members =
            (0..self.radices[stage]).map(|index| member + index * stride - local_index * stride);
        ExchangeGroup {
            members: members.collect(),
            local_index,
        }
    }

    /// The steps after `step` connect even member 2a and odd member 2a + ρ(step + 1) to all members
    /// with the same `a` modulo 2^(step + 1). Bit `step` of `a` therefore orders the two peers.
    fn find_swing_exchange_group(&self, member: usize, stage: usize) -> ExchangeGroup {
        let step = self.stage_count() - 1 - stage;
        let even = match member % 2 {
            0 => member,
            _ => find_swing_peer(member, step + 1, self.size),
        };
        let local_index = if stage == 0 {
            member % 2
        } else {
            (even >> (step + 1)) % 2
        };
        let mut members = vec![find_swing_peer(member, step, self.size); 2];
        members[local_index] = member;
        ExchangeGroup {
            members,
            local_index,
        }
    }

    pub fn get_position(&self, member: usize) -> usize {
        let get_offset = |stage| {
            self.find_exchange_group(member, stage).local_index * self.count_known_positions(stage)
        };
        (0..self.stage_count()).map(get_offset).sum()
    }

    pub fn find_member(&self, position: usize) -> usize {
        (0..self.stage_count()).rev().fold(0, |member, stage| {
            self.find_exchange_group(member, stage).members
                [position / self.count_known_positions(stage) % self.radices[stage]]
        })
    }

    /// Returns the pattern in which each member starts with the block at its position.
    pub fn make_permuted_pattern(&self, local_index: usize) -> ExchangePattern {
        let (butterfly, position) = (self.clone(), self.get_position(local_index));
        ExchangePattern::new(position, self.stage_count(), move |stage, round| {
            let (group, width) = (
                butterfly.find_exchange_group(local_index, stage),
                butterfly.count_known_positions(stage),
            );
            let first = position - position % butterfly.count_known_positions(stage + 1);
            let get_blocks = |index| CyclicRange::new(first + index * width, width);
            // Nearest peer first on each side, which preserves the reduction order.
            for index in (0..group.local_index)
                .rev()
                .chain(group.local_index + 1..group.members.len())
            {
                round
                    .sends
                    .push((group.members[index], get_blocks(group.local_index)));
                round
                    .receives
                    .push((group.members[index], get_blocks(index)));
            }
        })
    }

    /// Returns the pattern, folded to the size of `group`, in which each member starts with the
    /// block at its index. An extra first round sends that block to the member at that position.
    pub fn make_pattern(&self, group: &RankGroup) -> ExchangePattern {
        RankFolding::new(group, self.size, 0).unfold_pattern(|active| {
            let (local_index, inner) = (
                active.local_index,
                self.make_permuted_pattern(active.local_index),
            );
            if inner.initial_block == local_index {
                return inner;
            }
            let destination = self.find_member(local_index);
            ExchangePattern::new(
                local_index,
                inner.round_count + 1,
                move |index, round| match index {
                    0 => {
                        round
                            .sends
                            .push((destination, CyclicRange::single(local_index)));
                        round.receives.push((
                            inner.initial_block,
                            CyclicRange::single(inner.initial_block),
                        ));
                    }
                    _ => inner.generate_round(index - 1, round),
                },
            )
        })
    }
}

/// Returns Swing's distance ρ(`step`): 1, -1, 3, -5, 11, …
pub fn compute_swing_distance(step: usize) -> isize {
    (1 - (-2isize).pow(step as u32 + 1)) / 3
}

pub fn find_swing_peer(member: usize, step: usize, size: usize) -> usize {
    apply_swing_distance(member, compute_swing_distance(step), size)
}

/// Adds `distance` to an even `member` or subtracts it from an odd one, modulo `size`.
pub fn apply_swing_distance(member: usize, distance: isize, size: usize) -> usize {
    let signed = [distance, -distance][member % 2];
    (member as isize + signed).rem_euclid(size as isize) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swing_peers_match_published_values() {
        let peers: Vec<_> = (0..4).map(|step| find_swing_peer(0, step, 16)).collect();
        assert_eq!(peers, [1, 15, 3, 11]);

        // On 8 ranks, rank 0 first sends the half that ranks 1, 2, 5 and 6 reduce.
        let butterfly = Butterfly::new(8, 2, PeerOrder::Swing);
        let half = |member| butterfly.get_position(member) / 4;
        let other_half: Vec<_> = (0..8).filter(|&member| half(member) != half(0)).collect();
        assert_eq!(other_half, [1, 2, 5, 6]);
    }
}
