//! Folds a group onto a smaller active group, for algorithms that require a particular size such as
//! a power of two.
//!
//! The lowest members form pairs, and one member of each pair represents both in the active group.
//! This adds one step before the algorithm and one after it. Pairs are adjacent, which preserves
//! rank order.

use super::exchange_pattern::ExchangePattern;
use super::group::RankGroup;
use super::group_call::GroupCall;
use super::partition::CyclicRange;
use crate::collectives::schedule::Schedule;

#[derive(Clone)]
pub struct RankFolding {
    group: RankGroup,
    active_count: usize,
    /// A member that is always active, such as the root.
    pinned_member: usize,
}

impl RankFolding {
    /// `active_count` must be between half of `group.size` and `group.size`.
    pub fn new(group: &RankGroup, active_count: usize, pinned_member: usize) -> Self {
        assert!(active_count <= group.size && group.size <= 2 * active_count);
        Self {
            group: group.clone(),
            active_count,
            pinned_member,
        }
    }

    fn pair_count(&self) -> usize {
        self.group.size - self.active_count
    }

    /// Returns the index in the active group that represents `member`.
    pub fn get_active_index(&self, member: usize) -> usize {
        member - member.div_ceil(2).min(self.pair_count())
    }

    /// Returns the member at `index` of the active group.
    pub fn get_representative(&self, index: usize) -> usize {
        if index == self.get_active_index(self.pinned_member) {
            self.pinned_member
        } else {
            self.get_first_member(index)
        }
    }

    fn get_first_member(&self, index: usize) -> usize {
        index + index.min(self.pair_count())
    }

    /// Converts a range of active indices to the range of members that they represent.
    pub fn unfold_range(&self, range: CyclicRange) -> CyclicRange {
        let (first, end) = (self.get_first_member(range.first), range.first + range.len);
        let end = end / self.active_count * self.group.size
            + self.get_first_member(end % self.active_count);
        CyclicRange::new(first, end - first)
    }

    /// The other member of this rank's pair, if it has one.
    pub fn partner(&self) -> Option<usize> {
        (self.group.local_index < 2 * self.pair_count()).then_some(self.group.local_index ^ 1)
    }

    /// The active group, or `None` if this rank is inactive.
    pub fn active_group(&self) -> Option<RankGroup> {
        let (folding, active_index) = (self.clone(), self.get_active_index(self.group.local_index));
        (self.get_representative(active_index) == self.group.local_index).then(|| {
            self.group
                .make_subgroup(self.active_count, active_index, move |index| {
                    folding.get_representative(index)
                })
        })
    }

    /// Reduces each pair's inputs into the active member's output. Returns the remaining call on
    /// the active group, or `None` if this rank is inactive.
    pub fn reduce_pairs(&self, schedule: &mut Schedule, call: &GroupCall) -> Option<GroupCall> {
        let active = (self.active_group())
            .map(|active| call.with_group(active, self.get_active_index(call.root)));
        let Some(partner) = self.partner() else {
            return active;
        };
        let (rank, side) = (
            self.group.get_rank(partner),
            self.group.get_operand_side(partner),
        );
        match active {
            Some(_) => schedule.receive_reduce(rank, side, call.input, call.output),
            None => schedule.send(rank, call.input),
        }
        active.map(|active| active.with_buffers(call.output, call.output))
    }

    /// Reduces the pairs, runs `allreduce` on the active group, and sends the result to the
    /// inactive members.
    pub fn allreduce(
        &self,
        schedule: &mut Schedule,
        call: &GroupCall,
        allreduce: impl FnOnce(&mut Schedule, &GroupCall),
    ) {
        let active = self.reduce_pairs(schedule, call);
        if let Some(active) = &active {
            allreduce(schedule, active);
        }
        match (self.partner(), active) {
            (Some(partner), Some(_)) => schedule.send(self.group.get_rank(partner), call.output),
            (Some(partner), None) => schedule.receive(self.group.get_rank(partner), call.output),
            (None, _) => {}
        }
    }

    /// Extends a pattern on the active group to the full group. In that pattern, each member must
    /// start with the block at its own index.
    pub fn unfold_pattern(
        &self,
        make_pattern: impl FnOnce(&RankGroup) -> ExchangePattern,
    ) -> ExchangePattern {
        let (folding, local_index, all_blocks) = (
            self.clone(),
            self.group.local_index,
            CyclicRange::new(0, self.group.size),
        );
        let Some(inner) = self.active_group().as_ref().map(make_pattern) else {
            return ExchangePattern::new(local_index, 2, move |index, round| match index {
                0 => round
                    .sends
                    .push((local_index ^ 1, CyclicRange::single(local_index))),
                _ => round.receives.push((local_index ^ 1, all_blocks)),
            });
        };
        let extra_rounds = usize::from(self.partner().is_some());
        ExchangePattern::new(
            local_index,
            inner.round_count + 2 * extra_rounds,
            move |index, round| {
                if index < extra_rounds {
                    round
                        .receives
                        .push((local_index ^ 1, CyclicRange::single(local_index ^ 1)));
                } else if index - extra_rounds < inner.round_count {
                    inner.generate_round(index - extra_rounds, round);
                    for (peer, range) in round.sends.iter_mut().chain(&mut round.receives) {
                        (*peer, *range) = (
                            folding.get_representative(*peer),
                            folding.unfold_range(*range),
                        );
                    }
                } else {
                    round.sends.push((local_index ^ 1, all_blocks));
                }
            },
        )
    }
}
