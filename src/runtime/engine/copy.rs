//! Copy routines, non-temporal stores, fences and prefetching.

use std::ptr;

const CACHE_LINE_BYTES: usize = 64;

/// How results are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreMode {
    Cached,
    /// Bypasses the cache where the CPU supports it. For data that this core will not read again
    /// soon.
    NonTemporal,
}

/// # Safety
/// `source` and `destination` hold `bytes` bytes and do not overlap.
#[inline(always)]
pub unsafe fn copy_bytes(
    source: *const u8,
    destination: *mut u8,
    bytes: usize,
    store_mode: StoreMode,
) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        if bytes <= CACHE_LINE_BYTES {
            return copy_small(source, destination, bytes);
        }
        copy_without_fence(source, destination, bytes, store_mode);
    }
    if store_mode == StoreMode::NonTemporal {
        store_fence();
    }
}

/// Copies the first and last bytes with two moves that may overlap, which is faster than `memcpy`.
///
/// # Safety
/// As for [`copy_bytes`], and `bytes` is at most [`CACHE_LINE_BYTES`].
#[inline(always)]
pub unsafe fn copy_small(source: *const u8, destination: *mut u8, bytes: usize) {
    let copy_ends = |width: usize| {
        // SAFETY: `bytes` is at least `width`.
        unsafe {
            ptr::copy_nonoverlapping(source, destination, width);
            ptr::copy_nonoverlapping(
                source.add(bytes - width),
                destination.add(bytes - width),
                width,
            );
        }
    };
    match bytes {
        32.. => copy_ends(32),
        16.. => copy_ends(16),
        8.. => copy_ends(8),
        4.. => copy_ends(4),
        2.. => copy_ends(2),
        1 => copy_ends(1),
        0 => {}
    }
}

/// Non-temporal stores may become visible after later stores, until [`store_fence`].
#[inline]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
unsafe fn copy_without_fence(
    source: *const u8,
    destination: *mut u8,
    bytes: usize,
    store_mode: StoreMode,
) {
    // SAFETY: the caller guarantees the buffers, and AVX support is checked.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if bytes > 8 * CACHE_LINE_BYTES && is_x86_feature_detected!("avx") {
            return copy_avx(source, destination, bytes, store_mode);
        }
        ptr::copy_nonoverlapping(source, destination, bytes);
    }
}

/// `memcpy` would use `rep movsb`, which is slow on cache lines that another core holds.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_avx(source: *const u8, destination: *mut u8, bytes: usize, store_mode: StoreMode) {
    use std::arch::x86_64::{__m256i, _mm256_loadu_si256, _mm256_stream_si256};
    let aligned_start = destination.align_offset(CACHE_LINE_BYTES).min(bytes);
    let aligned_end = bytes - (bytes - aligned_start) % CACHE_LINE_BYTES;
    // SAFETY: all offsets are within `bytes`, and the vector stores are aligned.
    unsafe {
        copy_small(source, destination, aligned_start);
        let (source_vectors, destination_vectors) = (
            source.add(aligned_start).cast::<__m256i>(),
            destination.add(aligned_start).cast::<__m256i>(),
        );
        for index in 0..(aligned_end - aligned_start) / size_of::<__m256i>() {
            let data = _mm256_loadu_si256(source_vectors.add(index));
            match store_mode {
                // Volatile, or the compiler would turn the loop back into `memcpy`.
                StoreMode::Cached => destination_vectors.add(index).write_volatile(data),
                StoreMode::NonTemporal => _mm256_stream_si256(destination_vectors.add(index), data),
            }
        }
        copy_small(
            source.add(aligned_end),
            destination.add(aligned_end),
            bytes - aligned_end,
        );
    }
}

/// Orders non-temporal stores before later stores.
fn store_fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_sfence()
    };
}

/// Prevents later loads from starting before earlier instructions complete.
pub fn load_fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_lfence()
    };
}

/// Prefetches a cache line in the exclusive state.
#[inline(always)]
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(unused_variables)
)]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and does not modify memory.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and does not modify memory.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_bytes_writes_exactly_the_requested_range() {
        let source: Vec<u8> = (0..1000).map(|index| (index % 255 + 1) as u8).collect();
        let lengths = (0..70).chain([512, 513, 640, 999]);
        for (offset, bytes, store_mode) in
            itertools::iproduct!(0..65, lengths, [StoreMode::Cached, StoreMode::NonTemporal])
        {
            let mut destination = vec![0; 1100];
            // SAFETY: both vectors are long enough.
            unsafe {
                copy_bytes(
                    source.as_ptr(),
                    destination[offset..].as_mut_ptr(),
                    bytes,
                    store_mode,
                )
            };
            assert_eq!(destination[offset..][..bytes], source[..bytes]);
            assert_eq!(destination.iter().filter(|&&byte| byte != 0).count(), bytes);
        }
    }
}
