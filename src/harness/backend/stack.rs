//! Summarizes stack samples of a collective call. No MPI library reports which algorithm it ran,
//! but the call stack identifies it, even without symbols.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// A library function, identified independently of the load address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StackFrame {
    /// The function's offset from the library's base address.
    pub offset: usize,
    /// The symbol name; empty if the function is not exported.
    pub name: String,
}

/// The trace of one call: a summary of its stack samples.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StackProfile {
    /// The longest stack prefix that more than 75% of the samples have, outermost first.
    #[serde(rename = "usual")]
    pub common_frames: Vec<StackFrame>,
    /// The offset of every function in any sample.
    #[serde(rename = "seen")]
    pub sampled_offsets: BTreeSet<usize>,
}

impl StackProfile {
    /// Each sample lists its outermost function first.
    pub fn from_samples(samples: &[Vec<StackFrame>]) -> Self {
        let mut common_frames = Vec::new();
        loop {
            let matching_samples = samples
                .iter()
                .filter(|sample| sample.starts_with(&common_frames));
            let next_frame_counts = matching_samples
                .filter_map(|sample| sample.get(common_frames.len()))
                .counts();
            match next_frame_counts
                .into_iter()
                .find(|&(_, count)| 4 * count > 3 * samples.len())
            {
                Some((frame, _)) => common_frames.push(frame.clone()),
                None => break,
            }
        }
        let sampled_offsets = samples.iter().flatten().map(|frame| frame.offset).collect();
        Self {
            common_frames,
            sampled_offsets,
        }
    }

    /// Whether a common frame of either trace is absent from all samples of the other.
    pub fn differs_from(&self, other: &Self) -> bool {
        let has_unique_frame = |a: &Self, b: &Self| {
            a.common_frames
                .iter()
                .any(|frame| !b.sampled_offsets.contains(&frame.offset))
        };
        has_unique_frame(self, other) || has_unique_frame(other, self)
    }
}
