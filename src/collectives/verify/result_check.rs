//! Checks each rank's final symbolic result against the MPI definition of the collective.

use anyhow::{Context, Result, bail, ensure};
use fixedbitset::FixedBitSet;
use rustc_hash::FxHashSet;

use super::DeclaredProperties;
use super::rank::SymbolicRank;
use super::term::{SymbolicValue, TermId, TermInterner};
use crate::collectives::collective::Collective;
use crate::collectives::schedule::Call;

pub fn check_results(
    ranks: &[SymbolicRank],
    terms: &TermInterner,
    properties: DeclaredProperties,
) -> Result<()> {
    let mut checker = ResultChecker {
        terms,
        properties,
        verified_terms: FxHashSet::default(),
    };
    let get_result = |rank: usize| ranks[rank].memory.get(ranks[rank].call.output());
    for (rank_index, rank) in ranks.iter().enumerate() {
        if let Some(absent) = rank.known_arrivals.zeroes().next() {
            bail!("rank {rank_index} may leave the barrier before rank {absent} has arrived");
        }
        for (index, &value) in get_result(rank_index).iter().enumerate() {
            (checker.check_element(&rank.call, index, value))
                .with_context(|| format!("rank {rank_index}, element {index} of the result"))?;
        }
        ensure!(
            rank.call.collective != Collective::Allreduce
                || get_result(rank_index) == get_result(0),
            "ranks 0 and {rank_index} use different reduction trees, so floating-point results may differ"
        );
    }
    Ok(())
}

struct ResultChecker<'a> {
    terms: &'a TermInterner,
    properties: DeclaredProperties,
    /// The reduction terms that have already passed `check_reduction`.
    verified_terms: FxHashSet<TermId>,
}

impl ResultChecker<'_> {
    fn check_element(&mut self, call: &Call, index: usize, value: SymbolicValue) -> Result<()> {
        ensure!(
            value != SymbolicValue::UNDEFINED,
            "the element is never written"
        );
        let (source_rank, offset) = get_expected_source(call, index);
        match source_rank {
            Some(rank) => ensure!(
                value.term == rank as TermId,
                "the element is not rank {rank}'s data"
            ),
            None if self.verified_terms.contains(&value.term) => {}
            None => {
                self.check_reduction(value.term, call.rank_count())?;
                self.verified_terms.insert(value.term);
            }
        }
        ensure!(
            value.offset as usize == offset,
            "the element comes from offset {}, expected {offset}",
            value.offset
        );
        Ok(())
    }

    fn check_reduction(&self, term: TermId, rank_count: usize) -> Result<()> {
        let mut seen = FixedBitSet::with_capacity(rank_count);
        let mut is_in_order = true;
        for (position, rank) in self.terms.list_contributors(term).enumerate() {
            ensure!(!seen.put(rank), "rank {rank} is counted twice");
            is_in_order &= position == rank;
        }
        if let Some(rank) = seen.zeroes().next() {
            bail!("rank {rank} is missing from the reduction");
        }
        ensure!(
            is_in_order || !self.properties.preserves_rank_order,
            "the contributions are not combined in rank order"
        );
        Ok(())
    }
}

/// Returns the source rank of result element `index` (`None` for a reduction over all ranks) and
/// its offset in the source's input.
fn get_expected_source(call: &Call, index: usize) -> (Option<usize>, usize) {
    use Collective::*;
    let (block, offset) = (index / call.count, index % call.count);
    let local_block_start = call.rank * call.count;
    match call.collective {
        Allreduce | Reduce | Barrier => (None, index),
        ReduceScatter => (
            None,
            call.get_rank_block(call.input(), call.rank).start + index,
        ),
        ReduceScatterBlock => (None, local_block_start + index),
        Bcast => (Some(call.root), index),
        Scatter => (Some(call.root), local_block_start + index),
        Allgather | Gather => (Some(block), offset),
        Alltoall => (Some(block), local_block_start + offset),
    }
}
