//! Reduction kernels, vectorized for the CPU that is detected at run time.

use std::array;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use multiversion::multiversion;

use crate::collectives::reduction::{Datatype, Op};

/// The reduction function of one operator on one datatype.
#[derive(Clone, Copy, Debug)]
pub struct ReductionKernel(unsafe fn(*const u8, *const u8, *mut u8, usize));

macro_rules! kernel {
    ($element:ty, $op:expr) => {
        // SAFETY: guaranteed by the caller of `ReductionKernel::apply`.
        ReductionKernel(|left, right, destination, bytes| unsafe {
            const SIZE: usize = size_of::<$element>();
            let count = bytes / SIZE;
            reduce_elements::<$element, _, { 64 / SIZE }, { 16 / SIZE }>(
                left.cast(),
                right.cast(),
                destination.cast(),
                count,
                $op,
            )
        })
    };
}

macro_rules! integer_kernel {
    ($signed:ty, $unsigned:ty, $is_signed:expr, $op:expr) => {
        match $op {
            Op::Min if $is_signed => kernel!($signed, <$signed>::min),
            Op::Max if $is_signed => kernel!($signed, <$signed>::max),
            Op::Min => kernel!($unsigned, <$unsigned>::min),
            Op::Max => kernel!($unsigned, <$unsigned>::max),
            Op::Sum => kernel!($unsigned, <$unsigned>::wrapping_add),
            Op::Prod => kernel!($unsigned, <$unsigned>::wrapping_mul),
            Op::Land => kernel!($unsigned, |a, b| ((a != 0) & (b != 0)).into()),
            Op::Lor => kernel!($unsigned, |a, b| ((a | b) != 0).into()),
            Op::Lxor => kernel!($unsigned, |a, b| ((a != 0) ^ (b != 0)).into()),
            Op::Band => kernel!($unsigned, |a, b| a & b),
            Op::Bor => kernel!($unsigned, |a, b| a | b),
            Op::Bxor => kernel!($unsigned, |a, b| a ^ b),
        }
    };
}

macro_rules! floating_kernel {
    ($element:ty, $op:expr) => {
        match $op {
            Op::Sum => kernel!($element, |a, b| a + b),
            Op::Prod => kernel!($element, |a, b| a * b),
            Op::Min => kernel!($element, |a, b| if a < b { a } else { b }),
            Op::Max => kernel!($element, |a, b| if a > b { a } else { b }),
            _ => return None,
        }
    };
}

impl ReductionKernel {
    /// `None` where MPI does not define the operator on the type.
    pub fn new(datatype: Datatype, op: Op) -> Option<Self> {
        use Datatype::*;
        Some(match datatype {
            Int8 | Uint8 => integer_kernel!(i8, u8, datatype == Int8, op),
            Int16 | Uint16 => integer_kernel!(i16, u16, datatype == Int16, op),
            Int32 | Uint32 => integer_kernel!(i32, u32, datatype == Int32, op),
            Int64 | Uint64 => integer_kernel!(i64, u64, datatype == Int64, op),
            Float => floating_kernel!(f32, op),
            Double => floating_kernel!(f64, op),
        })
    }

    /// Stores `left op right` in `destination`.
    ///
    /// # Safety
    /// All three buffers hold `bytes` bytes of complete elements, at any alignment. `destination`
    /// either equals an operand or overlaps neither.
    #[inline]
    pub unsafe fn apply(
        self,
        left: *const u8,
        right: *const u8,
        destination: *mut u8,
        bytes: usize,
    ) {
        // SAFETY: guaranteed by the caller.
        unsafe { self.0(left, right, destination, bytes) }
    }
}

/// NEON needs no version of its own, since every AArch64 CPU has it.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
unsafe fn reduce_elements<T: Copy, F: Fn(T, T) -> T, const WIDE: usize, const NARROW: usize>(
    left: *const T,
    right: *const T,
    destination: *mut T,
    count: usize,
    op: F,
) {
    let pointers = (left, right, destination);
    // SAFETY: guaranteed by the caller of `ReductionKernel::apply`.
    unsafe {
        let offset = reduce_blocks::<T, WIDE>(pointers, 0, count, &op);
        let offset = reduce_blocks::<T, NARROW>(pointers, offset, count, &op);
        reduce_blocks::<T, 1>(pointers, offset, count, &op);
    }
}

/// Reduces blocks of `N` elements from `offset` while a full block remains. Returns the new offset.
///
/// A block is read before it is written, so it is vectorized whether or not the result replaces an
/// operand. A compiler that knows about the aliasing turns min and max into slow masked stores.
#[inline(always)]
unsafe fn reduce_blocks<T: Copy, const N: usize>(
    (left, right, destination): (*const T, *const T, *mut T),
    mut offset: usize,
    count: usize,
    op: impl Fn(T, T) -> T,
) -> usize {
    while count - offset >= N {
        // SAFETY: the block ends within `count`, and no access assumes alignment.
        unsafe {
            let load_block =
                |operand: *const T| operand.add(offset).cast::<[T; N]>().read_unaligned();
            let (left, right) = (load_block(left), load_block(right));
            let results = array::from_fn(|index| op(left[index], right[index]));
            destination
                .add(offset)
                .cast::<[T; N]>()
                .write_unaligned(results);
        }
        // Prevents vectorization across blocks, for which the compiler generates slow code.
        compiler_fence(SeqCst);
        offset += N;
    }
    offset
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_reduces_in_place_at_any_length_and_offset() {
        let kernel = ReductionKernel::new(Datatype::Int32, Op::Min).unwrap();
        for (offset, count) in itertools::iproduct!(0..17, [0, 1, 7, 31, 32, 33, 1000]) {
            let mut left: Vec<i32> = (0..1100).map(|i| 50 - i * 7 % 101).collect();
            let right: Vec<i32> = (0..1100).map(|i| i * 13 % 89 - 44).collect();
            let mut expected = left.clone();
            (offset..offset + count).for_each(|i| expected[i] = left[i].min(right[i]));
            let destination = left[offset..].as_mut_ptr().cast::<u8>();
            // SAFETY: both vectors have more than `offset + count` elements.
            unsafe {
                kernel.apply(
                    destination,
                    right[offset..].as_ptr().cast(),
                    destination,
                    4 * count,
                )
            };
            assert_eq!(left, expected);
        }
    }
}
