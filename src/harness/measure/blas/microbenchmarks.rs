//! Microbenchmarks for the peak floating-point rate and the memory bandwidth.

use std::hint::black_box;
use std::time::Instant;

use itertools::izip;
use multiversion::multiversion;

use crate::model::workloads::OperationCounts;

/// Minimum work per trial. It takes tens of microseconds, so some trials run without interruption.
const TRIAL_FLOPS: usize = 4 << 20;
const TRIAL_BYTES: usize = 8 << 20;

#[derive(Clone, Copy)]
pub enum Microbenchmark {
    /// Enough independent FMA chains to fill the pipelines with vectors of up to 256 bits.
    Fma256,
    /// The same for 512-bit vectors.
    Fma512,
    Read,
    /// Prefetchers often do better with several streams.
    ReadFourStreams,
    ReadModifyWrite,
    Accumulate,
}

impl Microbenchmark {
    pub const ARITHMETIC: &[Self] = &[Self::Fma256, Self::Fma512];
    pub const BANDWIDTH: &[Self] = &[
        Self::Read,
        Self::ReadFourStreams,
        Self::ReadModifyWrite,
        Self::Accumulate,
    ];

    /// Runs one trial and returns operations and bytes per second. The size of `words` must be a
    /// multiple of four cache lines.
    pub fn measure_rates(self, words: &mut [u64]) -> OperationCounts {
        let byte_count = size_of_val(words);
        let pass_count = TRIAL_BYTES.div_ceil(byte_count.max(1));
        let start = Instant::now();
        run(self, words, pass_count);
        let seconds = start.elapsed().as_secs_f64();
        let bytes_read = (byte_count * pass_count) as f64 / seconds;
        let (flops, bytes_written) = match self {
            Self::Fma256 | Self::Fma512 => (TRIAL_FLOPS as f64 / seconds, 0.0),
            Self::Read | Self::ReadFourStreams => (0.0, 0.0),
            Self::ReadModifyWrite => (0.0, bytes_read),
            Self::Accumulate => (0.0, bytes_read / 2.0),
        };
        OperationCounts {
            flops,
            bytes_read,
            bytes_written,
        }
    }
}

/// The bandwidth loops use integer operations, which the compiler may reassociate and vectorize.
#[multiversion(targets("x86_64+avx512f+avx512dq+avx512vl+fma", "x86_64+avx2+fma"))]
fn run(benchmark: Microbenchmark, words: &mut [u64], pass_count: usize) {
    match benchmark {
        Microbenchmark::Fma256 => return run_fma_chains::<48>(),
        Microbenchmark::Fma512 => return run_fma_chains::<96>(),
        _ => {}
    }
    let quarter = words.len() / 4;
    for _ in 0..pass_count {
        let words = black_box(&mut *words);
        let mut checksum = 0;
        match benchmark {
            Microbenchmark::ReadFourStreams => {
                let stream = |part: usize| &words[part * quarter..][..quarter];
                for (a, b, c, d) in izip!(stream(0), stream(1), stream(2), stream(3)) {
                    checksum ^= a ^ b ^ c ^ d;
                }
            }
            Microbenchmark::ReadModifyWrite => {
                for word in words {
                    *word = !*word;
                }
            }
            Microbenchmark::Accumulate => {
                let (source, target) = words.split_at_mut(2 * quarter);
                for (source, target) in source.iter().zip(target) {
                    *target = target.wrapping_add(*source);
                }
            }
            _ => {
                for word in words {
                    checksum ^= *word;
                }
            }
        }
        black_box(checksum);
    }
}

#[inline(always)]
fn run_fma_chains<const CHAIN_COUNT: usize>() {
    let mut values = black_box([1.0f64; CHAIN_COUNT]);
    let (factor, term) = black_box((0.5, 0.25));
    for _ in 0..TRIAL_FLOPS.div_ceil(2 * CHAIN_COUNT) {
        for value in &mut values {
            *value = value.mul_add(factor, term);
        }
    }
    // Pass a copy: taking the address of `values` would keep it out of registers.
    black_box(values.map(|value| value));
}
