//! Combines the repeated trace comparisons of one call into a verdict.
//!
//! On a loaded node, stack samples can fall before or after the algorithm. That can hide a match
//! but cannot produce one, so one match is conclusive, while a mismatch must be reproduced.

/// The maximum number of independent launches per call.
pub(super) const MAX_ATTEMPTS: usize = 8;
const MIN_MISMATCH_COUNT: usize = 3;

/// The comparison of one launch under the export with one in which the expected algorithm was forced.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum TraceComparison {
    /// `is_changed` if the built-in rules select another routine.
    Match {
        is_changed: bool,
    },
    /// The stacks diverge. The text describes what ran.
    Mismatch(String),
    /// No sample of one stack reached the other's routine: either they all missed it, or the
    /// routine left no frame.
    MissingFrame(String),
    Inconclusive,
}

#[derive(Debug, PartialEq)]
pub(super) enum CallVerdict<'a> {
    Applied { is_changed: bool },
    NotApplied { actual_routine: &'a str },
}

/// Returns `None` while the comparisons are inconclusive.
pub(super) fn decide_verdict(comparisons: &[TraceComparison]) -> Option<CallVerdict<'_>> {
    let (mut mismatch_count, mut descriptions) = (0, Vec::new());
    for comparison in comparisons {
        match comparison {
            &TraceComparison::Match { is_changed } => {
                return Some(CallVerdict::Applied { is_changed });
            }
            TraceComparison::Mismatch(description) => {
                mismatch_count += 1;
                descriptions.push(description);
            }
            TraceComparison::MissingFrame(description) => descriptions.push(description),
            TraceComparison::Inconclusive => {}
        }
    }
    let is_reproduced = mismatch_count >= MIN_MISMATCH_COUNT || descriptions.len() >= MAX_ATTEMPTS;
    is_reproduced.then(|| CallVerdict::NotApplied {
        actual_routine: descriptions[0],
    })
}
