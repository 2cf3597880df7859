//! Maps a table's algorithm names to library algorithms, and rejects those that are unsafe to
//! export.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::formats::{nccl, openmpi as rules, ucc};
use super::{ExportFormat, ExportOptions};
use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Table;
use crate::runtime::library::{
    AUTO, CallProperties, Library, LibraryAlgorithm, LibraryFamily, LibraryParameter, Precondition,
    intel, mpich, openmpi,
};

/// Each entry lists the names that different libraries use for the same algorithm.
const ALGORITHM_SYNONYMS: &[&[&str]] = &[
    &["bruck", "brucks", "modified_bruck"],
    &["binary", "binary_tree"],
    &["linear", "basic_linear"],
    &["nb", "non_blocking"],
    &[
        "rabenseifner",
        "reduce_scatter_allgather",
        "reduce_scatter_gather",
    ],
    &["scatter_allgather", "scatter_recursive_doubling_allgather"],
    &[
        "scatter_ring",
        "scatter_allgather_ring",
        "scatter_ring_allgather",
    ],
];

pub struct AlgorithmResolver<'a> {
    format: &'a ExportFormat,
    options: &'a ExportOptions,
    has_builtin_rules: bool,
    /// Open MPI has one k-nomial radix for all rules. This is the most frequent one in the table.
    shared_radix: u32,
}

impl<'a> AlgorithmResolver<'a> {
    pub fn new(
        table: &Table,
        format: &'a ExportFormat,
        options: &'a ExportOptions,
        has_builtin_rules: bool,
    ) -> Self {
        let radixes = iter_ranked_names(table, Collective::Bcast.name())
            .filter_map(|name| name.parse::<LibraryAlgorithm>().ok())
            .filter(|algorithm| {
                algorithm.provider == openmpi::PROVIDER && algorithm.name == "knomial"
            })
            .map(|algorithm| rules::get_radix(&algorithm));
        let most_frequent =
            (radixes.counts().into_iter()).max_by_key(|&(radix, count)| (count, radix));
        Self {
            format,
            options,
            has_builtin_rules,
            shared_radix: most_frequent.map_or(openmpi::DEFAULT_RADIX, |(radix, _)| radix),
        }
    }

    /// Resolves `name` if it is exportable and its preconditions hold for `rank_count` ranks.
    pub fn resolve_for_rank_count(
        &self,
        collective: Collective,
        name: &str,
        rank_count: u32,
    ) -> Option<LibraryAlgorithm> {
        let algorithm = self.resolve_name(collective, name)?.ok()?;
        let call = CallProperties {
            collective,
            layout: LayoutSize::uniform(1, rank_count),
            // Use a size that meets all size preconditions: a shorter message only causes a
            // fallback.
            bytes: u64::from(rank_count) << 31,
            element_bytes: 1,
        };
        let library = self.format.library();
        let meets_preconditions =
            library.is_none_or(|library| library.check_preconditions(&algorithm, &call).is_ok());
        // Without a segment size this is the plain ring, which is also what was measured.
        (meets_preconditions || algorithm.name == "segmented_ring").then_some(algorithm)
    }

    /// Whether rules may depend on the message size. Open MPI computes an allgather's size from the
    /// send arguments, which `MPI_IN_PLACE` leaves undefined, so ranks could select different
    /// algorithms and deadlock.
    pub fn allows_thresholds(&self, collective: Collective) -> bool {
        let uses_send_arguments = collective == Collective::Allgather
            && self.format.family() == Some(LibraryFamily::OpenMpi);
        self.format.allows_size_thresholds(collective)
            && (self.options.assume_not_in_place || !uses_send_arguments)
    }

    /// Lists the ranked algorithms that are not exportable, one line per reason.
    pub fn list_omission_warnings(&self, table: &Table) -> Vec<String> {
        let mut by_reason: BTreeMap<String, Vec<String>> = BTreeMap::new();
        let (mut has_library_name, mut has_unprefixed_name) = (false, false);
        for name in table.collectives.keys() {
            let Ok(collective) = name.parse() else {
                let reason = "cannot be exported for MPI libraries by colltune".to_owned();
                by_reason.entry(reason).or_default().push(name.clone());
                continue;
            };
            for algorithm in iter_ranked_names(table, name).unique() {
                let resolved = self.resolve_name(collective, algorithm);
                has_library_name |= resolved.is_some();
                has_unprefixed_name |= !algorithm.runs_in_library();
                if let Some(Err(reason)) = resolved {
                    let names = by_reason.entry(reason.to_string()).or_default();
                    names.push(format!("{collective} {algorithm}"));
                }
            }
        }
        let Some(provider) = self.get_provider() else {
            return Vec::new();
        };
        let namesakes_hint = (has_unprefixed_name && !has_library_name).then(|| {
            format!(
                "the table ranks none of this library's algorithms (`{provider}/...`); \
                 --namesakes maps unprefixed names such as `ring` to them"
            )
        });
        let reasons = by_reason.into_iter();
        let lines =
            reasons.map(|(reason, names)| format!("omitted {}: {reason}", names.join(", ")));
        lines.chain(namesakes_hint).collect()
    }

    fn get_provider(&self) -> Option<&'static str> {
        match self.format {
            ExportFormat::Mpi(library) => library.family.get_provider(),
            ExportFormat::Ucc => Some(ucc::PROVIDER),
            ExportFormat::Nccl => Some(nccl::PROVIDER),
            ExportFormat::CHeader => None,
        }
    }

    /// Returns `None` if `name` is not an algorithm of this library, and an error if it is unsafe
    /// to export.
    fn resolve_name(&self, collective: Collective, name: &str) -> Option<Result<LibraryAlgorithm>> {
        let provider = self.get_provider()?;
        let check_algorithm = |algorithm| {
            self.check_exportable(collective, &algorithm)
                .map(|()| algorithm)
        };
        if let Some((prefix, _)) = name.split_once('/') {
            return prefix
                .eq_ignore_ascii_case(provider)
                .then(|| name.parse().and_then(check_algorithm));
        }
        if !self.options.match_by_name || name == DEFAULT {
            return None;
        }
        let base_name = name.split(':').next()?.to_lowercase().replace('-', "_");
        let synonyms = ALGORITHM_SYNONYMS
            .iter()
            .filter(|names| names.contains(&base_name.as_str()));
        (std::iter::once(base_name.as_str()).chain(synonyms.copied().flatten().copied()))
            .map(|base_name| LibraryAlgorithm::new(provider, base_name))
            .find(|algorithm| self.has_algorithm(collective, &algorithm.name))
            .map(check_algorithm)
    }

    fn has_algorithm(&self, collective: Collective, name: &str) -> bool {
        match self.format {
            ExportFormat::Mpi(library) if library.family == LibraryFamily::IntelMpi => {
                intel::list_presets(collective)
                    .iter()
                    .any(|preset| preset == name)
            }
            ExportFormat::Mpi(library) => {
                let is_generic = name == AUTO || (library.is_mpich() && name == mpich::NONBLOCKING);
                is_generic || library.has_algorithm(collective, name)
            }
            ExportFormat::Ucc => ucc::has_algorithm(collective, name),
            ExportFormat::Nccl => nccl::has_algorithm(collective, name),
            ExportFormat::CHeader => false,
        }
    }

    fn check_exportable(&self, collective: Collective, algorithm: &LibraryAlgorithm) -> Result<()> {
        let format = self.format;
        ensure!(
            self.has_algorithm(collective, &algorithm.name),
            "not known to be safe in {format}"
        );
        let Some(library) = format.library() else {
            ensure!(
                algorithm.parameters.is_empty(),
                "{format} takes no parameters"
            );
            return Ok(());
        };
        library.check_parameters(collective, algorithm)?;
        ensure!(
            library.family != LibraryFamily::IntelMpi
                || !intel::is_faulty(collective, &algorithm.name),
            "incorrect results for some valid calls"
        );
        if library.family == LibraryFamily::OpenMpi {
            return self.check_open_mpi_constraints(library, collective, algorithm);
        }
        ensure!(
            algorithm.name != AUTO || self.has_builtin_rules,
            "the library's built-in rules were not found"
        );
        Ok(())
    }

    /// Open MPI's rules depend only on rank count and size, so they cannot guard other
    /// preconditions.
    fn check_open_mpi_constraints(
        &self,
        library: &Library,
        collective: Collective,
        algorithm: &LibraryAlgorithm,
    ) -> Result<()> {
        let info = library.find_algorithm_info(collective, &algorithm.name);
        let requires =
            |precondition| info.is_some_and(|info| info.preconditions.contains(&precondition));
        let is_set = |parameter| {
            algorithm
                .get_parameter(parameter)
                .is_some_and(|value| value > 0)
        };
        ensure!(
            !requires(Precondition::NotInPlace),
            "incorrect results with MPI_IN_PLACE"
        );
        if requires(Precondition::Commutative) && !self.options.assume_commutative {
            bail!(
                "incorrect results with a non-commutative operator (--assume-commutative allows them)"
            );
        }
        // Each rank rounds the segment size to its datatype's size. In a reduction all ranks pass
        // the same datatype.
        let depends_on_datatype = is_set(LibraryParameter::Segment) && !collective.is_reduction();
        if (requires(Precondition::SameDatatypes) || depends_on_datatype)
            && !self.options.assume_same_datatypes
        {
            bail!(
                "they fail if ranks pass different datatypes (--assume-same-datatypes allows them)"
            );
        }
        ensure!(
            !is_set(LibraryParameter::Requests) || rules::can_limit_requests(library),
            "rules can limit requests only from Open MPI 4.1.8 and 5.0.7"
        );
        let has_radix = info.is_some_and(|info| info.supports_parameter(LibraryParameter::Radix));
        ensure!(
            !has_radix || rules::get_radix(algorithm) == self.shared_radix,
            "all rules must use the same radix, {}",
            self.shared_radix
        );
        Ok(())
    }
}

/// Yields every name in the rankings of `collective`, including duplicates.
fn iter_ranked_names<'a>(
    table: &'a Table,
    collective: &str,
) -> impl Iterator<Item = &'a AlgorithmId> + use<'a> {
    let layouts = table.collectives.get(collective).into_iter().flatten();
    let rules = layouts.flat_map(|layout| &layout.rules);
    rules.flat_map(|rule| &rule.ranking)
}
