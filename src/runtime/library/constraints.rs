//! Describes the preconditions and parameters of each library algorithm, and checks calls against
//! them.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use super::{
    AUTO, Library, LibraryAlgorithm, LibraryFamily, LibraryParameter, LibraryVersion, mpich,
    openmpi,
};
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;

/// A condition without which an algorithm fails, gives a wrong result, or is replaced by another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precondition {
    Commutative,
    BuiltinOp,
    /// All ranks pass the same datatype. MPI requires only matching type signatures.
    SameDatatypes,
    InPlace,
    NotInPlace,
    EqualBlocks,
    TwoRanks,
    EvenRanks,
    PowerOfTwoRanks,
    MultipleRanksPerNode,
    ElementPerRank,
    /// The element count is at least the largest power of two not above the rank count.
    ElementPerPowerOfTwo,
    SegmentPerRank,
    SegmentPerHalf,
}

/// The properties of a call that preconditions depend on. The call is assumed to be out of place,
/// with a predefined operator.
#[derive(Clone, Copy, Debug)]
pub struct CallProperties {
    pub collective: Collective,
    pub layout: LayoutSize,
    pub bytes: u64,
    pub element_bytes: u64,
}

impl Precondition {
    /// Describes the precondition if `call` violates it.
    pub fn describe_if_unmet(
        self,
        algorithm: &LibraryAlgorithm,
        call: &CallProperties,
    ) -> Option<&'static str> {
        let rank_count = u64::from(call.layout.rank_count.max(1));
        let element_count = call.bytes / call.element_bytes;
        let segment_bytes = u64::from(
            algorithm
                .get_parameter(LibraryParameter::Segment)
                .unwrap_or(0),
        );
        let (is_met, description) = match self {
            Self::Commutative | Self::BuiltinOp | Self::SameDatatypes | Self::NotInPlace => {
                return None;
            }
            Self::EqualBlocks => (element_count.is_multiple_of(rank_count), "equal blocks"),
            Self::InPlace => (false, "MPI_IN_PLACE"),
            Self::TwoRanks => (rank_count == 2, "exactly two ranks"),
            Self::EvenRanks => (rank_count % 2 == 0, "an even number of ranks"),
            Self::PowerOfTwoRanks => (rank_count.is_power_of_two(), "a power-of-two rank count"),
            Self::MultipleRanksPerNode => (
                rank_count > call.layout.node_count.into(),
                "several ranks per node",
            ),
            Self::ElementPerRank => (element_count >= rank_count, "at least one element per rank"),
            Self::ElementPerPowerOfTwo => (
                element_count >= 1 << rank_count.ilog2(),
                "at least 2^floor(log2(ranks)) elements",
            ),
            Self::SegmentPerRank => (
                segment_bytes >= call.element_bytes
                    && call.bytes >= rank_count * segment_bytes
                    && rank_count > 1,
                "a segment size and at least one segment per rank",
            ),
            Self::SegmentPerHalf => (
                element_count / 2 * call.element_bytes >= segment_bytes.max(1),
                "a segment in each half of the message",
            ),
        };
        (!is_met).then_some(description)
    }
}

/// Static metadata of a library algorithm.
#[derive(Clone, Copy, Debug)]
pub struct LibraryAlgorithmInfo {
    pub collective: Collective,
    pub name: &'static str,
    pub preconditions: &'static [Precondition],
    /// The supported parameters, each with the values to sweep. The first value is the default.
    pub sweep_values: &'static [(LibraryParameter, &'static [u32])],
    pub min_version: &'static [u32],
}

impl LibraryAlgorithmInfo {
    pub const fn new(collective: Collective, name: &'static str) -> Self {
        Self {
            collective,
            name,
            preconditions: &[],
            sweep_values: &[],
            min_version: &[],
        }
    }

    pub const fn requires(self, preconditions: &'static [Precondition]) -> Self {
        Self {
            preconditions,
            ..self
        }
    }

    pub const fn sweeps(self, sweep_values: &'static [(LibraryParameter, &'static [u32])]) -> Self {
        Self {
            sweep_values,
            ..self
        }
    }

    pub const fn since(self, min_version: &'static [u32]) -> Self {
        Self {
            min_version,
            ..self
        }
    }

    pub fn supports_parameter(&self, parameter: LibraryParameter) -> bool {
        self.sweep_values
            .iter()
            .any(|(supported, _)| *supported == parameter)
    }
}

impl Library {
    /// Returns `None` for an algorithm that a vendor or a later release added.
    pub fn find_algorithm_info(
        &self,
        collective: Collective,
        name: &str,
    ) -> Option<&'static LibraryAlgorithmInfo> {
        let algorithms = match self.family {
            LibraryFamily::OpenMpi => openmpi::ALGORITHMS,
            LibraryFamily::Mpich | LibraryFamily::Mvapich | LibraryFamily::CrayMpich => {
                mpich::ALGORITHMS
            }
            LibraryFamily::IntelMpi | LibraryFamily::Other => return None,
        };
        (algorithms.iter()).find(|info| info.collective == collective && info.name == name)
    }

    /// Whether this release is known to have an algorithm.
    pub fn has_algorithm(&self, collective: Collective, name: &str) -> bool {
        let version = match self.family {
            LibraryFamily::Mvapich => &LibraryVersion(mpich::MVAPICH_BASE_RELEASE.to_vec()),
            LibraryFamily::CrayMpich => &LibraryVersion::default(),
            _ => &self.version,
        };
        // MPICH 4.1 replaced it with `k_dissemination`.
        let is_removed = name == "dissemination" && version.is_at_least(&[4, 1]);
        let info = self.find_algorithm_info(collective, name);
        info.is_some_and(|info| version.is_at_least(info.min_version)) && !is_removed
    }

    /// Returns an error if the library would fail on `call`, or silently fall back to another
    /// algorithm.
    pub fn check_preconditions(
        &self,
        algorithm: &LibraryAlgorithm,
        call: &CallProperties,
    ) -> Result<()> {
        self.check_provider(algorithm)?;
        self.check_parameters(call.collective, algorithm)?;
        ensure!(
            call.layout.rank_count > 1,
            "a library algorithm needs at least 2 ranks"
        );
        let info = self.find_algorithm_info(call.collective, &algorithm.name);
        let mut preconditions = info.iter().flat_map(|info| info.preconditions);
        if let Some(description) =
            preconditions.find_map(|precondition| precondition.describe_if_unmet(algorithm, call))
        {
            bail!("{self} does not run `{algorithm}` without {description}");
        }
        Ok(())
    }

    /// Returns an error for a release whose algorithms can be neither forced nor exported.
    pub fn check_selection_supported(&self) -> Result<()> {
        let first_unsupported = LibraryVersion(mpich::FIRST_UNSUPPORTED_RELEASE.to_vec());
        ensure!(
            self.family != LibraryFamily::Mpich || !self.version.is_at_least(&first_unsupported.0),
            "the algorithms of {self} cannot be measured or exported: the tuning files and control \
             variables of MPICH {first_unsupported} and later are not known. colltune's own \
             algorithms and `colltune exec` do not depend on them"
        );
        Ok(())
    }

    pub fn check_provider(&self, algorithm: &LibraryAlgorithm) -> Result<()> {
        ensure!(
            self.family.get_provider() == Some(&algorithm.provider),
            "`{algorithm}` is not an algorithm of {self}, which this colltune was built with"
        );
        self.check_selection_supported()
    }

    pub fn check_parameters(
        &self,
        collective: Collective,
        algorithm: &LibraryAlgorithm,
    ) -> Result<()> {
        let info = self.find_algorithm_info(collective, &algorithm.name);
        for &parameter in algorithm.parameters.keys() {
            ensure!(
                info.is_some_and(|info| info.supports_parameter(parameter)),
                "{self} ignores the parameter `{parameter}` of `{algorithm}` for {collective}"
            );
        }
        Ok(())
    }

    /// Lists the parameter combinations of algorithm `name` that can run `call`, omitting values
    /// too large to have an effect.
    pub fn list_variants(&self, name: String, call: &CallProperties) -> Vec<LibraryAlgorithm> {
        let Some(provider) = self.family.get_provider() else {
            return Vec::new();
        };
        if name == AUTO
            && self.family == LibraryFamily::OpenMpi
            && !openmpi::uses_han(self, call.layout)
        {
            return Vec::new();
        }
        let info = self.find_algorithm_info(call.collective, &name);
        let assignments =
            (info.iter().flat_map(|info| info.sweep_values)).map(|&(parameter, values)| {
                let limit = match parameter {
                    LibraryParameter::Segment => call.bytes,
                    _ => call.layout.rank_count.into(),
                };
                // The first value is the library's default, which the canonical name omits.
                let other_values =
                    (values[1..].iter()).filter(move |&&value| u64::from(value) < limit);
                std::iter::once(None)
                    .chain(other_values.map(move |&value| Some((parameter, value))))
            });
        (assignments.multi_cartesian_product())
            .map(|combination| LibraryAlgorithm {
                parameters: combination.into_iter().flatten().collect(),
                ..LibraryAlgorithm::new(provider, &name)
            })
            .filter(|algorithm| self.check_preconditions(algorithm, call).is_ok())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_variant_names(
        collective: Collective,
        name: &str,
        rank_count: u32,
        bytes: u64,
    ) -> Vec<String> {
        let call = CallProperties {
            collective,
            layout: LayoutSize::uniform(rank_count, 1),
            bytes,
            element_bytes: 4,
        };
        let variants =
            Library::from_banner("Open MPI v4.1.4").list_variants(name.to_owned(), &call);
        variants.iter().map(LibraryAlgorithm::to_string).collect()
    }

    #[test]
    fn list_variants_omits_algorithms_with_unmet_preconditions() {
        assert!(list_variant_names(Collective::Allreduce, "ring", 8, 28).is_empty());
        assert_eq!(
            list_variant_names(Collective::Allreduce, "ring", 8, 32),
            ["openmpi/ring"]
        );
        assert!(list_variant_names(Collective::Bcast, "scatter_allgather", 128, 4).is_empty());
        assert!(list_variant_names(Collective::Allgather, "recursive_doubling", 7, 4).is_empty());
        assert!(list_variant_names(Collective::Barrier, "two_proc", 3, 0).is_empty());
    }

    #[test]
    fn check_preconditions_rejects_algorithms_of_mpich_5_1() {
        let algorithm = LibraryAlgorithm::new(mpich::PROVIDER, "recursive_doubling");
        let call = CallProperties {
            collective: Collective::Allreduce,
            layout: LayoutSize::uniform(1, 2),
            bytes: 8,
            element_bytes: 4,
        };
        let check = |banner| Library::from_banner(banner).check_preconditions(&algorithm, &call);
        check("MPICH Version: 5.0.3").unwrap();
        let error = check("MPICH Version: 5.1.0rc1").unwrap_err().to_string();
        assert!(error.contains("MPICH 5.1.0 cannot be measured"), "{error}");
    }

    #[test]
    fn list_variants_omits_oversized_segments() {
        assert_eq!(
            list_variant_names(Collective::Allreduce, "segmented_ring", 4, 64 << 10),
            ["openmpi/segmented_ring:segment=8KiB"]
        );
        assert_eq!(
            list_variant_names(Collective::Bcast, "chain", 2, 8),
            ["openmpi/chain"]
        );
    }
}
