//! A collective on a [`RankGroup`]: either an entire call or one phase of a larger algorithm.

use super::group::RankGroup;
use super::partition::BlockPartition;
use crate::collectives::algorithms::parameter::SEGMENT;
use crate::collectives::algorithms::{Algorithm, AlgorithmParameter};
use crate::collectives::collective::Collective;
use crate::collectives::schedule::{Call, Schedule, Span};

/// Appends the steps of a [`GroupCall`] to a schedule.
pub type GroupBuilder = dyn Fn(&mut Schedule, &GroupCall) + Send + Sync;

/// The `segment_len` that disables segmentation.
pub const UNSEGMENTED: usize = usize::MAX;

#[derive(Clone)]
pub struct GroupCall {
    pub group: RankGroup,
    /// The root's index in `group`.
    pub root: usize,
    /// As in a [`Call`]. A broadcast uses only `output`.
    pub input: Span,
    pub output: Span,
    /// The partition of the full vector, which is the longer of the root's input and output.
    pub partition: BlockPartition,
    /// The maximum number of elements per message.
    pub segment_len: usize,
    algorithm: Algorithm,
}

impl GroupCall {
    pub fn new(algorithm: &Algorithm, call: &Call) -> Self {
        use Collective::*;
        let rank_count = call.rank_count();
        let partition = match (call.collective, call.block_offsets) {
            (ReduceScatter, Some(offsets)) => {
                BlockPartition::from_lengths(offsets.windows(2).map(|pair| pair[1] - pair[0]))
            }
            (Allreduce | Reduce | Bcast | ReduceScatter, _) => {
                BlockPartition::even(call.count, rank_count)
            }
            _ => BlockPartition::even(call.count * rank_count, rank_count),
        };
        Self {
            group: RankGroup::new(rank_count, call.rank, |rank| rank),
            root: if call.collective.has_root() {
                call.root
            } else {
                0
            },
            input: call.input(),
            output: call.output(),
            partition,
            segment_len: match algorithm.get_value(&SEGMENT) {
                0 => UNSEGMENTED,
                bytes => (bytes / call.element_bytes.max(1)).max(1),
            },
            algorithm: algorithm.clone(),
        }
    }

    pub fn get_value(&self, parameter: &AlgorithmParameter) -> usize {
        self.algorithm.get_value(parameter)
    }

    pub fn is_root(&self) -> bool {
        self.group.local_index == self.root
    }

    /// Returns the call on `group`, with the vector partitioned evenly among its members.
    pub fn with_group(&self, group: RankGroup, root: usize) -> Self {
        Self {
            partition: BlockPartition::even(self.partition.len, group.size),
            group,
            root,
            ..self.clone()
        }
    }

    /// Returns the call on other buffers, with the same partition.
    pub fn with_buffers(&self, input: Span, output: Span) -> Self {
        Self {
            input,
            output,
            ..self.clone()
        }
    }

    /// Returns the call on a vector of another length, partitioned evenly.
    pub fn with_vector(&self, input: Span, output: Span) -> Self {
        Self {
            partition: BlockPartition::even(input.len.max(output.len), self.group.size),
            ..self.with_buffers(input, output)
        }
    }

    pub fn without_segmentation(&self) -> Self {
        Self {
            segment_len: UNSEGMENTED,
            ..self.clone()
        }
    }

    /// Returns the block of the full `vector` that belongs to member `index`.
    pub fn get_block(&self, vector: Span, index: usize) -> Span {
        vector.slice(self.partition.get_range(index))
    }
}
