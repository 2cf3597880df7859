//! Generates test data whose reduction is exact in any order and cheap to compute for any rank
//! count.
//!
//! Each rank's data repeats with a prime period that does not divide the element count, which
//! exposes misplaced blocks and segments. Each value is a hash of rank and position, which exposes
//! missing and duplicate contributions. If all ranks together would overflow the datatype or
//! saturate the operator, only a subset contributes at each position and the others supply the
//! identity element.

use std::ops::Range;

use crate::collectives::reduction::{Datatype, Op};

const PERIODS: [usize; 8] = [4093, 4091, 4079, 4073, 4057, 4051, 4049, 4027];

/// Limits the cost of computing the expected result.
const MAX_HASHES_PER_PERIOD: usize = 1 << 22;

/// A buffer segment filled with repetitions of `tile`.
pub struct TiledSegment {
    tile: Vec<u8>,
    byte_count: usize,
}

impl TiledSegment {
    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        let starts = (0..self.byte_count).step_by(self.tile.len().max(1));
        starts.map(|start| &self.tile[..self.tile.len().min(self.byte_count - start)])
    }
}

#[derive(Clone, Copy)]
pub struct TestDataGenerator {
    datatype: Datatype,
    op: Op,
    rank_count: usize,
    period: usize,
    /// At each position, one rank in every `stride` contributes.
    stride: usize,
    salt: usize,
}

impl TestDataGenerator {
    /// For collectives without a reduction, pass `Uint8` and `Bxor`, which makes every bit random.
    pub fn new(datatype: Datatype, op: Op, rank_count: usize, count: usize, salt: usize) -> Self {
        let period = PERIODS
            .into_iter()
            .find(|&period| !count.is_multiple_of(period));
        let period = period.unwrap_or(PERIODS[0]);
        let max_value = max_exact_integer(datatype);
        let max_contributors = match op {
            Op::Sum => max_value / 4,
            Op::Prod => max_value.ilog(3).into(),
            Op::Min | Op::Max => 8,
            Op::Land | Op::Lor | Op::Band | Op::Bor => 2,
            Op::Lxor | Op::Bxor => u64::MAX,
        };
        let max_contributors =
            max_contributors.min((MAX_HASHES_PER_PERIOD / count.clamp(1, period)) as u64);
        Self {
            datatype,
            op,
            rank_count,
            period,
            stride: rank_count.div_ceil(max_contributors as usize),
            salt,
        }
    }

    /// Generates `elements` of the data of `rank` in a collective without a reduction.
    pub fn generate_payload(&self, rank: usize, elements: Range<usize>) -> TiledSegment {
        self.generate_segment(elements, |position| self.generate_value(rank, position))
    }

    /// Generates `elements` of the input of `rank` to a reduction.
    pub fn generate_contribution(&self, rank: usize, elements: Range<usize>) -> TiledSegment {
        self.generate_segment(elements, |position| {
            match rank % self.stride == self.first_contributor(position) {
                true => self.generate_value(rank, position),
                false => self.identity(),
            }
        })
    }

    /// Generates `elements` of the expected reduction result.
    pub fn generate_reduction(&self, elements: Range<usize>) -> TiledSegment {
        self.generate_segment(elements, |position| {
            let contributors =
                (self.first_contributor(position)..self.rank_count).step_by(self.stride);
            let operands = contributors.map(|rank| self.generate_value(rank, position));
            operands.fold(self.identity(), |a, b| apply_op(self.op, a, b))
        })
    }

    fn generate_segment(
        &self,
        elements: Range<usize>,
        value_at: impl Fn(usize) -> u64,
    ) -> TiledSegment {
        let width = self.datatype.size_bytes();
        let mut tile = Vec::new();
        for element in elements.clone().take(self.period) {
            let value = value_at(element % self.period);
            let bits = match self.datatype {
                Datatype::Float => (value as f32).to_bits().into(),
                Datatype::Double => (value as f64).to_bits(),
                _ => value,
            };
            let offset = if cfg!(target_endian = "big") {
                8 - width
            } else {
                0
            };
            tile.extend_from_slice(&bits.to_ne_bytes()[offset..][..width]);
        }
        let byte_count = elements.len() * width;
        TiledSegment { tile, byte_count }
    }

    fn first_contributor(&self, position: usize) -> usize {
        (position + self.salt) % self.stride
    }

    fn generate_value(&self, rank: usize, position: usize) -> u64 {
        let hash = splitmix64((rank as u64) << 32 | (position as u64) << 8 | self.salt as u64);
        let max_value = max_exact_integer(self.datatype);
        match self.op {
            Op::Sum => 1 + hash % (max_value / self.rank_count.div_ceil(self.stride) as u64),
            Op::Prod => 2 + (hash & 1),
            Op::Land | Op::Lor | Op::Lxor => hash & 1,
            Op::Min | Op::Max | Op::Band | Op::Bor | Op::Bxor => hash & max_value,
        }
    }

    fn identity(&self) -> u64 {
        match self.op {
            Op::Sum | Op::Max | Op::Lor | Op::Lxor | Op::Bor | Op::Bxor => 0,
            Op::Prod | Op::Land => 1,
            Op::Min | Op::Band => max_exact_integer(self.datatype),
        }
    }
}

/// Returns the largest `2^k - 1` up to which `datatype` represents every integer exactly.
fn max_exact_integer(datatype: Datatype) -> u64 {
    use Datatype::*;
    let bits = match datatype {
        Float => f32::MANTISSA_DIGITS,
        Double => f64::MANTISSA_DIGITS,
        Int8 | Int16 | Int32 | Int64 => 8 * datatype.size_bytes() as u32 - 1,
        Uint8 | Uint16 | Uint32 | Uint64 => 8 * datatype.size_bytes() as u32,
    };
    u64::MAX >> (64 - bits)
}

fn apply_op(op: Op, a: u64, b: u64) -> u64 {
    match op {
        Op::Sum => a + b,
        Op::Prod => a * b,
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::Land | Op::Band => a & b,
        Op::Lor | Op::Bor => a | b,
        Op::Lxor | Op::Bxor => a ^ b,
    }
}

/// SplitMix64's output function.
fn splitmix64(key: u64) -> u64 {
    let key = key.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let key = (key ^ key >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let key = (key ^ key >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    key ^ key >> 31
}

#[cfg(test)]
mod tests {
    use itertools::{Itertools, iproduct};
    use strum::VariantArray;

    use super::*;

    fn decode_values(segment: TiledSegment, datatype: Datatype) -> Vec<u64> {
        let number = |bytes: &[u8]| match (datatype, bytes.len()) {
            (Datatype::Float, _) => bytemuck::pod_read_unaligned::<f32>(bytes) as u64,
            (Datatype::Double, _) => bytemuck::pod_read_unaligned::<f64>(bytes) as u64,
            (_, 1) => bytes[0].into(),
            (_, 2) => bytemuck::pod_read_unaligned::<u16>(bytes).into(),
            (_, 4) => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
            _ => bytemuck::pod_read_unaligned(bytes),
        };
        segment
            .tile
            .chunks(datatype.size_bytes())
            .map(number)
            .collect()
    }

    #[test]
    fn expected_reduction_is_exact_and_not_constant() {
        for (&datatype, &op, rank_count) in
            iproduct!(Datatype::VARIANTS, Op::VARIANTS, [1, 2, 7, 300])
        {
            if !op.supports_datatype(datatype) {
                continue;
            }
            let generator = TestDataGenerator::new(datatype, op, rank_count, 64, 1);
            let inputs = (0..rank_count)
                .map(|rank| decode_values(generator.generate_contribution(rank, 0..64), datatype));
            let combined = inputs.reduce(|a, b| {
                (a.iter().zip(b))
                    .map(|(&a, b)| apply_op(op, a, b))
                    .collect()
            });
            let expected = decode_values(generator.generate_reduction(0..64), datatype);
            assert_eq!(combined.unwrap(), expected, "{datatype} {op} {rank_count}");
            assert!(
                expected
                    .iter()
                    .all(|&number| number <= max_exact_integer(datatype))
            );
            assert!(!expected.iter().all_equal(), "{datatype} {op} {rank_count}");
        }
    }

    #[test]
    fn every_rank_contributes_to_int8_sum() {
        let generator = TestDataGenerator::new(Datatype::Int8, Op::Sum, 1000, 64, 0);
        let contributes = |rank| {
            generator
                .generate_contribution(rank, 0..64)
                .tile
                .iter()
                .any(|&value| value > 0)
        };
        assert!((0..1000).all(contributes));
    }

    #[test]
    fn payload_blocks_differ_when_count_equals_period() {
        let count = PERIODS[0];
        let generator = TestDataGenerator::new(Datatype::Uint8, Op::Bxor, 4, count, 0);
        let blocks = iproduct!(0..4, 0..4);
        let mut tiles = blocks.map(|(rank, block)| {
            generator
                .generate_payload(rank, block * count..(block + 1) * count)
                .tile
        });
        assert!(tiles.all_unique());
    }
}
