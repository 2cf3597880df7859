//! Identifies the algorithm of a call by comparing its stack trace with reference traces.

use std::collections::BTreeMap;

use super::ProbeCall;
use super::verdict::TraceComparison;
use crate::collectives::collective::Collective;
use crate::harness::backend::{StackFrame, StackProfile};
use crate::runtime::library::{AUTO, Library, LibraryFamily, mpich};

/// Compares traces of one collective by the algorithm's top-level routine. Deeper frames may
/// differ: an allreduce that calls reduce follows the rules for reduce.
pub(super) struct TraceComparator<'a> {
    library: &'a Library,
    references: Vec<(&'a ProbeCall, &'a StackProfile)>,
}

impl<'a> TraceComparator<'a> {
    pub fn new(
        library: &'a Library,
        collective: Collective,
        traces: &'a BTreeMap<ProbeCall, StackProfile>,
    ) -> Self {
        let references = traces
            .iter()
            .filter(|(call, _)| call.collective == collective);
        Self {
            library,
            references: references.collect(),
        }
    }

    /// `actual` ran under the export, `reference` with the expected algorithm forced, and
    /// `baseline` without the rules.
    pub fn compare_traces(
        &self,
        actual: &StackProfile,
        reference: &StackProfile,
        baseline: &StackProfile,
    ) -> TraceComparison {
        if self.is_same_routine(actual, reference) {
            let is_changed = !self.is_same_routine(actual, baseline);
            return TraceComparison::Match { is_changed };
        }
        // On MPICH every forced algorithm has a routine, unless the samples missed the dispatch.
        let lacks_reference = self.library.is_mpich() && self.find_routine(reference).is_none();
        let is_truncated = actual.common_frames.starts_with(&reference.common_frames)
            || reference.common_frames.starts_with(&actual.common_frames);
        if lacks_reference || (is_truncated && !actual.differs_from(reference)) {
            TraceComparison::Inconclusive
        } else if is_truncated {
            TraceComparison::MissingFrame(self.describe_routine(actual))
        } else {
            TraceComparison::Mismatch(self.describe_routine(actual))
        }
    }

    fn is_same_routine(&self, actual: &StackProfile, reference: &StackProfile) -> bool {
        if self.library.family == LibraryFamily::IntelMpi {
            // A preset spans several frames, which are the same whether it is forced or selected by
            // a rule.
            return !actual.differs_from(reference);
        }
        match (self.find_routine(actual), self.find_routine(reference)) {
            // One of Open MPI's scatters ends in a tail call, which leaves no frame.
            (None, None) => {
                self.library.family == LibraryFamily::OpenMpi && !actual.differs_from(reference)
            }
            (actual_routine, reference_routine) => actual_routine == reference_routine,
        }
    }

    /// The routine's symbol name, or else the name of a reference algorithm with the same routine.
    fn describe_routine(&self, actual: &StackProfile) -> String {
        let symbol_name = self
            .find_routine(actual)
            .map(|routine| routine.name.clone());
        let mut matching =
            (self.references.iter()).filter(|(_, trace)| self.is_same_routine(actual, trace));
        (symbol_name.filter(|name| !name.is_empty()))
            .or_else(|| {
                matching
                    .next()
                    .map(|(call, _)| format!("the routine of {}", call.format_algorithm()))
            })
            .unwrap_or_else(|| "an unidentified routine".to_owned())
    }

    fn find_routine<'t>(&self, trace: &'t StackProfile) -> Option<&'t StackFrame> {
        if self.library.family == LibraryFamily::OpenMpi {
            let mut frames = trace.common_frames.iter();
            return frames.find(|frame| frame.name.starts_with("ompi_coll_base_"));
        }
        // MPICH does not export its routines' symbols. The dispatch frames end where the stacks of
        // `nb` and `auto` diverge; the next frame of `auto` evaluates the selection tree and is
        // skipped too.
        let (nonblocking, auto) = (
            self.get_reference_stack(mpich::NONBLOCKING)?,
            self.get_reference_stack(AUTO)?,
        );
        let dispatch_depth = nonblocking.iter().zip(auto).position(|(a, b)| a != b)?;
        let past_dispatch = trace.common_frames.strip_prefix(&auto[..dispatch_depth])?;
        (past_dispatch
            .strip_prefix(&auto[dispatch_depth..=dispatch_depth])
            .unwrap_or(past_dispatch))
        .first()
    }

    fn get_reference_stack(&self, name: &str) -> Option<&'a [StackFrame]> {
        let is_named = |call: &ProbeCall| {
            (call.algorithm.as_ref()).is_some_and(|algorithm| algorithm.name == name)
        };
        let (_, trace) = self.references.iter().find(|(call, _)| is_named(call))?;
        Some(&trace.common_frames)
    }
}
