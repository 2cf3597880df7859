//! Verifies that the linked library applies an export, by comparing stack traces.
//!
//! A probe call on each side of each threshold runs twice: under the export's `env.sh`, and with
//! the expected algorithm forced (the reference). The rule is applied if both runs enter the same
//! library routine.

#[cfg(feature = "mpi")]
pub mod probe;
mod probe_calls;
mod trace_comparator;
mod verdict;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use trace_comparator::TraceComparator;
use verdict::{CallVerdict, MAX_ATTEMPTS, TraceComparison, decide_verdict};

use super::ab_test::list_spot_check_cells;
use super::{ExportFormat, ExportManifest, SpeedupReport, script};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::harness::backend::{self, StackProfile};
use crate::harness::launch::RankLauncher;
use crate::model::results::Cell;
use crate::runtime::library::{
    AUTO, CallProperties, Library, LibraryAlgorithm, LibraryFamily, TuningEnvironment, intel, mpich,
};
use crate::util::files;
use crate::util::units::format_bytes;

/// Stored in `env.sh` and compared when read back, so the text must not change.
pub(super) const NOT_APPLIED_REASON: &str = "the library does not obey it";

/// A collective call whose stack is sampled.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct ProbeCall {
    collective: Collective,
    #[serde(rename = "shape")]
    layout: LayoutSize,
    bytes: u64,
    /// The algorithm to force, if any.
    algorithm: Option<LibraryAlgorithm>,
}

impl ProbeCall {
    fn with_algorithm(&self, algorithm: Option<LibraryAlgorithm>) -> Self {
        Self { algorithm, ..*self }
    }

    fn to_library_call(&self) -> CallProperties {
        CallProperties {
            collective: self.collective,
            layout: self.layout,
            bytes: self.bytes,
            element_bytes: 1,
        }
    }

    fn format_algorithm(&self) -> String {
        (self.algorithm.as_ref()).map_or(DEFAULT.to_owned(), LibraryAlgorithm::to_string)
    }
}

/// The input of `colltune probe`. Rank 0 writes one trace per call to `response_path`.
#[derive(Serialize, Deserialize)]
struct ProbeRequest {
    #[serde(rename = "shape")]
    layout: LayoutSize,
    #[serde(rename = "points")]
    calls: Vec<ProbeCall>,
    #[serde(rename = "answer")]
    response_path: PathBuf,
}

/// The verification result of one collective.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct VerdictCounts {
    #[serde(rename = "calls")]
    call_count: usize,
    /// The calls that would have run another algorithm without the export.
    #[serde(rename = "changed")]
    changed_count: usize,
    #[serde(rename = "disobeyed")]
    mismatches: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportVerification {
    library: String,
    collectives: BTreeMap<Collective, VerdictCounts>,
    /// The number of rules that need more ranks, nodes or memory than the launch had.
    #[serde(rename = "unreached")]
    unchecked_rule_count: usize,
}

/// An export on disk, for the library that this program is linked with.
pub struct ExportDirectory {
    path: PathBuf,
    manifest: ExportManifest,
    format: ExportFormat,
    library: &'static Library,
}

impl ExportDirectory {
    pub fn open(path: &Path) -> Result<Self> {
        let manifest = ExportManifest::read(path)?;
        let format: ExportFormat = manifest.format.parse()?;
        ensure!(
            format.library().is_some(),
            "only an export for an MPI library can be verified, but {} has the format {format}",
            path.display()
        );
        let library = Library::get_linked().context("this colltune was built without MPI")?;
        let get_major_version = |library: &Library| library.version.0.first().copied();
        let is_compatible = (format.library()).is_some_and(|target| {
            target.family == library.family
                && get_major_version(target) <= get_major_version(library)
        });
        ensure!(
            is_compatible,
            "{} is for {format}, and this colltune was built with {library}; \
             build it with MPICC set to that library's mpicc",
            path.display()
        );
        Ok(Self {
            path: std::path::absolute(path)?,
            manifest,
            format,
            library,
        })
    }

    pub fn source_environment(&self) -> Result<TuningEnvironment> {
        script::source_environment(&self.path)
    }

    /// What `env.sh` prints in this environment, if it sets no variable there.
    pub fn get_inactive_message(&self) -> Result<Option<String>> {
        script::get_inactive_message(&self.path)
    }

    /// Deactivates `env.sh` if verification failed or a cell regressed, and reactivates it if the
    /// new results refute the reason for an earlier rejection.
    pub fn record_verdict(
        &self,
        verification: &ExportVerification,
        speedup_report: Option<&SpeedupReport>,
    ) -> Result<()> {
        let earlier_reason = script::read_rejection(&self.path)?;
        let earlier_reason = earlier_reason.as_deref();
        let reason = match speedup_report {
            // Keep an earlier reason: it may be based on timings, which a later verification
            // without timings must not clear.
            _ if !verification.has_passed() => earlier_reason.or(Some(NOT_APPLIED_REASON)),
            Some(speedup_report) if speedup_report.is_significant() => None,
            Some(speedup_report)
                if earlier_reason.is_some()
                    || speedup_report.list_regressions().next().is_some() =>
            {
                speedup_report.get_rejection_reason()
            }
            _ => earlier_reason.filter(|&reason| reason != NOT_APPLIED_REASON),
        };
        script::write_rejection(&self.path, reason)
    }

    pub fn measured_layouts(&self) -> &[LayoutSize] {
        &self.manifest.plan.measured_layouts
    }

    /// Lists the cells to time on `layout`: both sides of each threshold, and spot checks of every
    /// collective, because disabling a component affects them all.
    pub fn list_timing_cells(&self, layout: LayoutSize) -> Vec<Cell> {
        let calls = probe_calls::list_threshold_calls(self, layout)
            .0
            .into_iter();
        let at_thresholds = (calls.filter(|call| call.layout == layout))
            .filter(|call| call.collective != Collective::Barrier)
            .map(|call| (call.collective, call.bytes));
        // Round down to 4-byte elements, which does not cross a threshold that is a multiple of 4.
        let aligned = at_thresholds
            .map(|(collective, bytes)| Cell::new(collective, layout, (bytes / 4).max(1) * 4));
        let spot_checks = Collective::ALL
            .iter()
            .flat_map(|&collective| list_spot_check_cells(collective, layout));
        aligned.chain(spot_checks).sorted().dedup().collect()
    }

    /// Verifies every rule that a launch on `layout` can exercise.
    pub fn verify(
        &self,
        layout: LayoutSize,
        launcher: &mut dyn RankLauncher,
    ) -> Result<ExportVerification> {
        let (expected_calls, unchecked_rule_count) =
            probe_calls::list_threshold_calls(self, layout);
        if expected_calls.is_empty() && unchecked_rule_count > 0 {
            bail!(
                "none of the export's {unchecked_rule_count} rules applies to {layout} ranks or fewer"
            );
        }
        let export_environment = self.source_environment()?;
        let mut comparisons: BTreeMap<&ProbeCall, Vec<TraceComparison>> = BTreeMap::new();
        let mut undecided = expected_calls.clone();
        for _ in 0..MAX_ATTEMPTS {
            let unforced_calls = undecided
                .iter()
                .map(|call| call.with_algorithm(None))
                .collect();
            let observed =
                (self.collect_traces(launcher, layout, &export_environment, unforced_calls))
                    .context("under the export's env.sh")?;
            // Collect new references in each attempt, so that one bad trace does not affect them
            // all.
            let mut references = BTreeMap::new();
            for (environment, calls) in self.group_reference_calls(&undecided, &export_environment)
            {
                references.extend(self.collect_traces(launcher, layout, &environment, calls)?);
            }
            for call in expected_calls
                .iter()
                .filter(|call| undecided.contains(call))
            {
                let comparison = TraceComparator::new(self.library, call.collective, &references)
                    .compare_traces(
                        &observed[&call.with_algorithm(None)],
                        &references[call],
                        &references[&call.with_algorithm(self.get_baseline_algorithm())],
                    );
                comparisons.entry(call).or_default().push(comparison);
            }
            undecided.retain(|call| decide_verdict(&comparisons[call]).is_none());
        }
        let verification = ExportVerification {
            library: self.library.to_string(),
            collectives: count_verdicts(&comparisons),
            unchecked_rule_count,
        };
        if let Some(call) = undecided.first().filter(|_| verification.has_passed()) {
            bail!(
                "the stack samples of {} call(s) were inconclusive in {MAX_ATTEMPTS} launches, such as \
                 {} of {} on {}; verify again on less loaded nodes",
                undecided.len(),
                call.collective,
                format_bytes(call.bytes),
                call.layout
            );
        }
        Ok(verification)
    }

    /// The algorithm that runs in an untuned range of a tuned collective.
    fn get_builtin_algorithm(&self) -> Option<LibraryAlgorithm> {
        let name = if self.is_intel() {
            intel::GENERIC_PRESET
        } else {
            AUTO
        };
        Some(LibraryAlgorithm::new(
            self.library.family.get_provider()?,
            name,
        ))
    }

    /// The algorithm that would run if the library did not load the rules.
    fn get_baseline_algorithm(&self) -> Option<LibraryAlgorithm> {
        self.get_builtin_algorithm().filter(|_| !self.is_intel())
    }

    fn is_intel(&self) -> bool {
        self.library.family == LibraryFamily::IntelMpi
    }

    /// Groups the reference calls by required environment, one group per launch.
    fn group_reference_calls(
        &self,
        expected_calls: &[ProbeCall],
        export_environment: &TuningEnvironment,
    ) -> Vec<(TuningEnvironment, Vec<ProbeCall>)> {
        let nonblocking_calls = (expected_calls.iter().unique_by(|call| call.collective))
            .filter(|_| self.library.is_mpich())
            .map(|call| {
                call.with_algorithm(Some(LibraryAlgorithm::new(
                    mpich::PROVIDER,
                    mpich::NONBLOCKING,
                )))
            });
        let baseline_calls = expected_calls
            .iter()
            .map(|call| call.with_algorithm(self.get_baseline_algorithm()));
        let mut by_environment: BTreeMap<TuningEnvironment, Vec<ProbeCall>> = BTreeMap::new();
        for call in (expected_calls
            .iter()
            .cloned()
            .chain(baseline_calls)
            .chain(nonblocking_calls))
        .sorted()
        .dedup()
        {
            let build_environment = |algorithm: &LibraryAlgorithm| {
                if !self.is_intel() {
                    return backend::build_forcing_environment(algorithm, call.collective);
                }
                // A preset may call other collectives, so keep their exported rules.
                let mut environment = export_environment.clone();
                environment.set(
                    intel::format_variable_name(call.collective),
                    &algorithm.name,
                );
                environment
            };
            let environment = call
                .algorithm
                .as_ref()
                .map(build_environment)
                .unwrap_or_default();
            by_environment.entry(environment).or_default().push(call);
        }
        by_environment.into_iter().collect()
    }

    fn collect_traces(
        &self,
        launcher: &mut dyn RankLauncher,
        layout: LayoutSize,
        environment: &TuningEnvironment,
        calls: Vec<ProbeCall>,
    ) -> Result<BTreeMap<ProbeCall, StackProfile>> {
        if calls.is_empty() {
            return Ok(BTreeMap::new());
        }
        // All nodes can read the export directory, but it may be read-only.
        let scratch = tempfile::tempdir_in(&self.path).or_else(|_| tempfile::tempdir_in("."))?;
        let scratch_path = std::path::absolute(scratch.path())?;
        let (request_path, response_path) = (
            scratch_path.join("request.json"),
            scratch_path.join("answer.json"),
        );
        // Intel MPI's presets are forced only through the environment.
        let to_requested_call = |call: &ProbeCall| {
            if self.is_intel() {
                call.with_algorithm(None)
            } else {
                call.clone()
            }
        };
        let request = ProbeRequest {
            layout,
            calls: calls.iter().map(to_requested_call).collect(),
            response_path,
        };
        files::write_atomically(&request_path, serde_json::to_vec(&request)?)?;
        launcher.run(
            layout,
            environment,
            &["probe".as_ref(), request_path.as_ref()],
        )?;
        let traces: Vec<StackProfile> =
            serde_json::from_str(&files::read_text(&request.response_path)?)?;
        ensure!(
            traces.len() == request.calls.len(),
            "the probe did not return one trace per requested call"
        );
        Ok(calls.into_iter().zip(traces).collect())
    }
}

/// Calls without a verdict are not counted.
fn count_verdicts(
    comparisons: &BTreeMap<&ProbeCall, Vec<TraceComparison>>,
) -> BTreeMap<Collective, VerdictCounts> {
    let mut counts_by_collective: BTreeMap<Collective, VerdictCounts> = BTreeMap::new();
    for (call, comparisons) in comparisons {
        let Some(verdict) = decide_verdict(comparisons) else {
            continue;
        };
        let counts = counts_by_collective.entry(call.collective).or_default();
        counts.call_count += 1;
        match verdict {
            CallVerdict::Applied { is_changed } => counts.changed_count += usize::from(is_changed),
            CallVerdict::NotApplied { actual_routine } => {
                let (bytes, layout, name) = (
                    format_bytes(call.bytes),
                    call.layout,
                    call.format_algorithm(),
                );
                (counts.mismatches).push(format!(
                    "{bytes} on {layout} should run {name}, but ran {actual_routine}"
                ));
            }
        }
    }
    counts_by_collective
}

impl ExportVerification {
    pub fn is_empty(&self) -> bool {
        self.collectives.is_empty()
    }

    pub fn has_passed(&self) -> bool {
        (self.collectives.values()).all(|counts| counts.mismatches.is_empty())
    }
}

impl fmt::Display for ExportVerification {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let library = &self.library;
        let has_changes = self
            .collectives
            .values()
            .any(|counts| counts.changed_count > 0);
        match (self.has_passed(), has_changes) {
            _ if self.is_empty() => writeln!(f, "The export has no rules to verify.")?,
            (true, true) => writeln!(f, "{library} loaded and applied the exported rules.")?,
            (true, false) => writeln!(
                f,
                "{library} ran the exported algorithms, which match its built-in selection."
            )?,
            (false, _) => writeln!(f, "{library} did NOT apply the exported rules.")?,
        }
        for (
            collective,
            VerdictCounts {
                call_count,
                changed_count,
                mismatches,
            },
        ) in &self.collectives
        {
            let applied_count = call_count - mismatches.len();
            writeln!(
                f,
                "  {collective}: {applied_count} of {call_count} calls ran the expected algorithm, {changed_count} changed by the export"
            )?;
            for line in mismatches {
                writeln!(f, "    {line}")?;
            }
        }
        if self.unchecked_rule_count > 0 {
            let count = self.unchecked_rule_count;
            writeln!(
                f,
                "  not checked: {count} rules for other layouts, or for sizes that cannot be probed"
            )?;
        }
        Ok(())
    }
}
