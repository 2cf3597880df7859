//! Call IDs, which every message carries so that mismatched calls exchange no data.

use std::fmt;
use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;

use super::Operation;
use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;

const FINGERPRINT_BITS: u32 = 28;
const FINGERPRINT_MASK: u64 = (1 << FINGERPRINT_BITS) - 1;

/// A hash of the arguments that must be equal on all ranks. Hashes are odd; the constants are even.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// The rank has left the call with an error.
    pub const FAILED: Self = Self(0);
    /// The call has no data.
    pub const EMPTY: Self = Self(2);
    /// The rank makes the call in the MPI library, without a handshake.
    pub const LIBRARY: Self = Self(4);
    /// A message between two calls that measures the core-to-core latency.
    pub const PING: Self = Self(6);

    pub fn from_arguments(arguments: impl Hash) -> Self {
        // The high bits of the product depend on all bits of the hash.
        let hash = FxBuildHasher
            .hash_one(arguments)
            .wrapping_mul(HASH_MULTIPLIER);
        Self(hash >> (u64::BITS - FINGERPRINT_BITS) | 1)
    }
}

/// An odd multiplier for hashing: 2^64 divided by the golden ratio.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A call's sequence number in the high 36 bits, which wraps around, and its [`Fingerprint`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallId(pub u64);

impl CallId {
    #[inline(always)]
    pub fn next(self, fingerprint: Fingerprint) -> Self {
        Self((self.0 | FINGERPRINT_MASK).wrapping_add(1 + fingerprint.0))
    }

    pub fn with_fingerprint(self, fingerprint: Fingerprint) -> Self {
        Self(self.0 & !FINGERPRINT_MASK | fingerprint.0)
    }

    #[inline(always)]
    pub fn sequence_number(self) -> u64 {
        self.0 >> FINGERPRINT_BITS
    }

    /// Whether this call precedes `other`, ignoring the top `lost_bits` of both sequence numbers.
    pub fn precedes(self, other: Self, lost_bits: u32) -> bool {
        let difference = (self.0 & !FINGERPRINT_MASK).wrapping_sub(other.0 & !FINGERPRINT_MASK);
        ((difference << lost_bits) as i64) < 0
    }

    /// Adds this call to a hash of all earlier calls.
    #[inline(always)]
    pub fn extend_digest(self, digest: u64) -> u64 {
        (digest.rotate_left(32) ^ self.0).wrapping_mul(HASH_MULTIPLIER)
    }
}

/// A call's fingerprint, and the arguments that error messages print.
#[derive(Clone, Copy, Debug)]
pub struct CallDescriptor {
    pub collective: Collective,
    bytes: usize,
    root: Option<usize>,
    pub fingerprint: Fingerprint,
}

impl CallDescriptor {
    /// Describes a call that the MPI library runs. The library is left to compare the other
    /// arguments.
    pub fn new(collective: Collective, bytes: usize, root: usize) -> Self {
        let root = collective.has_root().then_some(root);
        Self {
            collective,
            bytes,
            root,
            fingerprint: Fingerprint::from_arguments((collective, root)),
        }
    }

    /// Describes a call that `algorithm` runs. `in_place` is omitted, since it may differ by rank.
    pub fn from_algorithm(
        algorithm: &Algorithm,
        operation: &Operation,
        block_offsets: Option<&[usize]>,
    ) -> Self {
        let Operation { datatype, op, .. } = *operation;
        let call = Self::new(operation.collective, operation.bytes(), operation.root);
        let reduction = (call.collective.is_reduction())
            .then(|| (op, datatype.size_bytes(), datatype.is_floating_point()));
        let arguments = (algorithm, call.bytes, call.root, reduction, block_offsets);
        Self {
            fingerprint: Fingerprint::from_arguments(arguments),
            ..call
        }
    }

    /// Describes the handshake that precedes this call.
    pub fn for_handshake(&self) -> Self {
        Self {
            fingerprint: Fingerprint::from_arguments(self.fingerprint.0),
            ..*self
        }
    }
}

impl fmt::Display for CallDescriptor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (initial, rest) = self.collective.name().split_at(1);
        write!(f, "MPI_{}{rest}", initial.to_uppercase())?;
        if self.collective != Collective::Barrier {
            write!(f, " of {} bytes", self.bytes)?;
        }
        self.root
            .map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn call_ids_are_ordered_across_wraparound() {
        let last = CallId(u64::MAX);
        let first = last.next(Fingerprint::EMPTY);
        assert_eq!(first.sequence_number(), 0);
        assert!(last.precedes(first, 0) && !first.precedes(last, 0));
        assert!(!first.precedes(first.with_fingerprint(Fingerprint::PING), 0));
        assert!(CallId(u64::MAX >> 10).precedes(first, 10));
    }
}
