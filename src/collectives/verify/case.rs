//! Generates the test cases on which an algorithm is verified.

use std::fmt;

use anyhow::Result;
use itertools::iproduct;

use super::{DeclaredProperties, execution};
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::schedule::{Call, Schedule};

/// Above this rank count only one combined edge case is generated, because cost is quadratic.
const MAX_RANKS_FULL_COVERAGE: usize = 64;

/// The ranks that pass `MPI_IN_PLACE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InPlaceRanks {
    None,
    All,
    OddRanks,
}

/// The arguments of one collective call on all ranks.
#[derive(Clone, Debug)]
pub struct VerificationCase {
    pub collective: Collective,
    pub layout: Layout,
    pub count: usize,
    pub root: usize,
    pub in_place: InPlaceRanks,
    pub block_offsets: Option<Vec<usize>>,
}

impl VerificationCase {
    /// Generates cases that cover zero, small and non-divisible element counts; in-place,
    /// out-of-place and mixed calls; every root; uneven blocks; and even, uneven and interleaved
    /// layouts.
    pub fn generate_cases(collective: Collective, rank_count: usize) -> Vec<Self> {
        use Collective::*;
        let counts = match collective {
            Barrier => [0; 3],
            Allreduce | Reduce | Bcast | ReduceScatter => {
                [rank_count + rank_count / 2 + 3, rank_count / 2, 0]
            }
            _ if rank_count > MAX_RANKS_FULL_COVERAGE => [1; 3],
            _ => [3, 1, 0],
        };
        let modes = [
            InPlaceRanks::OddRanks,
            InPlaceRanks::None,
            InPlaceRanks::All,
        ];
        let variants: Vec<_> = iproduct!(counts, modes).collect();
        // A zero count does not exercise the root, so it appears only once, as the last case.
        let (variants, empty) = (&variants[..6], variants[6]);
        let case_count = match collective.has_root() {
            _ if rank_count > MAX_RANKS_FULL_COVERAGE => 1,
            true => rank_count.max(variants.len()),
            false => variants.len(),
        };
        let variants = variants
            .iter()
            .copied()
            .cycle()
            .take(case_count)
            .chain((rank_count <= MAX_RANKS_FULL_COVERAGE).then_some(empty));
        let case = |(index, (count, in_place)): (usize, (usize, InPlaceRanks))| Self {
            collective,
            layout: make_layout(rank_count, index + rank_count),
            count,
            root: (rank_count / 3 + index) % rank_count * usize::from(collective.has_root()),
            in_place,
            block_offsets: (collective == ReduceScatter && (index + rank_count) % 2 == 1)
                .then(|| make_uneven_block_offsets(count, rank_count)),
        };
        variants.enumerate().map(case).collect()
    }

    pub fn make_call(&self, rank: usize) -> Call<'_> {
        Call {
            rank,
            element_bytes: if self.collective.is_reduction() { 4 } else { 1 },
            root: self.root,
            in_place: match self.in_place {
                InPlaceRanks::None => false,
                InPlaceRanks::All => true,
                InPlaceRanks::OddRanks => rank % 2 == 1,
            },
            block_offsets: self.block_offsets.as_deref(),
            ..Call::new(self.collective, &self.layout, self.count)
        }
    }

    /// Checks that the schedules returned by `build_schedule` implement the collective.
    ///
    /// Each element is tracked separately, so `count` should be small: a buffer is limited to 2^30
    /// / rank count elements.
    pub fn verify(
        &self,
        properties: DeclaredProperties,
        build_schedule: impl Fn(&Call) -> Schedule,
    ) -> Result<()> {
        let calls = (0..self.layout.rank_count()).map(|rank| self.make_call(rank));
        execution::verify_calls(calls, properties, build_schedule)
    }
}

fn make_layout(rank_count: usize, kind: usize) -> Layout {
    Layout::from_hosts((0..rank_count).map(|rank| match kind % 5 {
        0 => rank,
        1 => rank.isqrt(),
        2 => rank / 4,
        3 => (rank * rank + rank / 3) % (rank_count.isqrt() + 1),
        _ => rank / 24,
    }))
}

/// Returns the offsets of blocks of increasing length, in which every third block is empty.
fn make_uneven_block_offsets(count: usize, rank_count: usize) -> Vec<usize> {
    let start =
        |rank: usize| count * (rank + usize::from(rank % 3 == 1)).pow(2) / rank_count.pow(2);
    (0..rank_count).map(start).chain([count]).collect()
}

impl fmt::Display for VerificationCase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "layout {}, {} elements", self.layout.size(), self.count)?;
        if self.collective.has_root() {
            write!(f, ", root {}", self.root)?;
        }
        if self.block_offsets.is_some() {
            write!(f, ", uneven blocks")?;
        }
        match self.in_place {
            InPlaceRanks::None => Ok(()),
            InPlaceRanks::All => write!(f, ", in place"),
            InPlaceRanks::OddRanks => write!(f, ", odd ranks in place"),
        }
    }
}
