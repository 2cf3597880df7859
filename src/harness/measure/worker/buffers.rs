//! Initializes a rank's send and receive buffers before a call, and validates them after it.

use anyhow::{Context, Result};

use super::test_data::{TestDataGenerator, TiledSegment};
use crate::collectives::collective::Collective;
use crate::collectives::reduction::{Datatype, Op};
use crate::collectives::schedule::Call;
use crate::runtime::engine::{BufferBytes, Operation};
use crate::util::units::format_bytes;

const POISON: u8 = 0xa5;

/// Reused across cells, because page faults in a new buffer cost as much as several calls.
#[derive(Default)]
pub struct TestBuffers {
    input: AlignedBuffer,
    output: AlignedBuffer,
    /// Two data sets alternate, so stale output from the previous call fails validation.
    versions: [BufferContents; 2],
}

#[derive(Default)]
struct BufferContents {
    input: Vec<TiledSegment>,
    /// The data to broadcast, on the root of a bcast; otherwise empty.
    initial_output: Vec<TiledSegment>,
    expected_output: Vec<TiledSegment>,
}

/// Aligned for any datatype, and never at address 1, which is Open MPI's `MPI_IN_PLACE`.
#[derive(Default)]
struct AlignedBuffer {
    words: Vec<u64>,
    byte_count: usize,
}

impl TestBuffers {
    /// Sizes the buffers and generates the test data for an out-of-place call.
    pub fn prepare(&mut self, operation: &Operation, call: &Call) -> Result<()> {
        let bytes = BufferBytes::from_call(call);
        self.input.resize(bytes.input)?;
        self.output.resize(bytes.output)?;
        self.versions = [0, 1].map(|salt| BufferContents::new(operation, call, salt));
        Ok(())
    }

    /// Writes new input, as an application's compute phase would, and poisons the output.
    pub fn rewrite(&mut self) {
        self.versions.swap(0, 1);
        let contents = &self.versions[0];
        write_segments(&contents.input, self.input.as_mut());
        match contents.initial_output.is_empty() {
            true => self.output.as_mut().fill(POISON),
            false => write_segments(&contents.initial_output, self.output.as_mut()),
        }
    }

    pub fn as_call_arguments(&mut self) -> (&[u8], &mut [u8]) {
        (self.input.as_mut(), self.output.as_mut())
    }

    /// Whether the output equals the expected result and the input is unchanged.
    pub fn validate_output(&mut self) -> bool {
        let contents = &self.versions[0];
        matches_segments(&contents.expected_output, self.output.as_mut())
            && matches_segments(&contents.input, self.input.as_mut())
    }
}

impl BufferContents {
    fn new(operation: &Operation, call: &Call, salt: usize) -> Self {
        use Collective::*;
        let Call {
            rank, count, root, ..
        } = *call;
        let generator = match call.collective.is_reduction() {
            true => TestDataGenerator::new(
                operation.datatype,
                operation.op,
                call.rank_count(),
                count,
                salt,
            ),
            false => {
                TestDataGenerator::new(Datatype::Uint8, Op::Bxor, call.rank_count(), count, salt)
            }
        };
        let input_range = 0..call.input().len;
        let input = match call.collective.is_reduction() {
            true => vec![generator.generate_contribution(rank, input_range)],
            false => vec![generator.generate_payload(rank, input_range)],
        };

        let offset = match call.collective {
            ReduceScatter => call.get_rank_block(call.input(), rank).start,
            ReduceScatterBlock | Alltoall | Scatter => rank * count,
            _ => 0,
        };
        let expected_output = match call.collective {
            _ if call.output().is_empty() => Vec::new(),
            Allgather | Gather | Alltoall => (0..call.rank_count())
                .map(|source| generator.generate_payload(source, offset..offset + count))
                .collect(),
            Bcast | Scatter => vec![generator.generate_payload(root, offset..offset + count)],
            _ => vec![generator.generate_reduction(offset..offset + call.output().len)],
        };
        let (input, initial_output) = match call.collective {
            Bcast if call.is_root() => (Vec::new(), input),
            _ => (input, Vec::new()),
        };
        Self {
            input,
            initial_output,
            expected_output,
        }
    }
}

impl AlignedBuffer {
    fn resize(&mut self, bytes: usize) -> Result<()> {
        let word_count = bytes.div_ceil(size_of::<u64>());
        if word_count > self.words.len() {
            self.words = Vec::new();
            (self.words.try_reserve_exact(word_count).ok()).with_context(|| {
                format!("cannot allocate a buffer of {}", format_bytes(bytes as u64))
            })?;
            self.words.resize(word_count, 0);
        }
        self.byte_count = bytes;
        Ok(())
    }

    fn as_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.byte_count]
    }
}

fn write_segments(segments: &[TiledSegment], mut buffer: &mut [u8]) {
    for chunk in segments.iter().flat_map(TiledSegment::chunks) {
        let (target, rest) = buffer.split_at_mut(chunk.len());
        target.copy_from_slice(chunk);
        buffer = rest;
    }
}

fn matches_segments(segments: &[TiledSegment], buffer: &[u8]) -> bool {
    let mut chunks = segments.iter().flat_map(TiledSegment::chunks);
    (chunks.try_fold(buffer, |rest, chunk| rest.strip_prefix(chunk))).is_some_and(<[u8]>::is_empty)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::layout::{Layout, LayoutSize};

    const COUNT: usize = 5000;

    /// Whether rank 1 of 3 accepts the output that `compute_output` builds from all ranks' inputs.
    fn is_accepted(
        collective: Collective,
        compute_output: impl Fn(&[Vec<i32>]) -> Vec<i32>,
    ) -> bool {
        let layout = Layout::from_block_mapping(LayoutSize::uniform(1, 3));
        let operation = Operation {
            collective,
            count: COUNT,
            datatype: Datatype::Int32,
            op: Op::Sum,
            root: 0,
            in_place: false,
        };
        let mut ranks = [0, 1, 2].map(|rank| {
            let mut buffers = TestBuffers::default();
            buffers
                .prepare(&operation, &operation.to_call(&layout, rank))
                .unwrap();
            buffers.rewrite();
            buffers
        });
        let inputs = ranks
            .each_mut()
            .map(|rank| bytemuck::cast_slice(rank.as_call_arguments().0).to_vec());
        let output = compute_output(&inputs);
        ranks[1]
            .as_call_arguments()
            .1
            .copy_from_slice(bytemuck::cast_slice(&output));
        ranks[1].validate_output()
    }

    #[test]
    fn validation_detects_missing_and_duplicate_contributions() {
        let accepts_sum = |ranks: &[usize]| {
            is_accepted(Collective::Allreduce, |inputs| {
                (0..COUNT)
                    .map(|index| {
                        ranks
                            .iter()
                            .map(|&rank| inputs[rank][index])
                            .fold(0, i32::wrapping_add)
                    })
                    .collect()
            })
        };
        assert!(accepts_sum(&[2, 0, 1]));
        assert!(!accepts_sum(&[0, 1]) && !accepts_sum(&[0, 1, 1]) && !accepts_sum(&[0, 1, 2, 2]));
    }

    #[test]
    fn validation_detects_misplaced_blocks() {
        let accepts_blocks = |blocks: [(usize, usize); 3]| {
            is_accepted(Collective::Alltoall, |inputs| {
                blocks
                    .map(|(rank, block)| &inputs[rank][block * COUNT..][..COUNT])
                    .concat()
            })
        };
        assert!(accepts_blocks([(0, 1), (1, 1), (2, 1)]));
        assert!(
            !accepts_blocks([(0, 1), (2, 1), (1, 1)]) && !accepts_blocks([(0, 1), (1, 1), (2, 0)])
        );
    }
}
