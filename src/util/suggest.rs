//! Builds "did you mean" errors for misspelled names.

use std::fmt::Display;

use anyhow::{Error, Result, anyhow};
use itertools::Itertools;
use strum::VariantArray;

/// The minimum similarity of a suggestion: normalized Damerau-Levenshtein plus Jaro-Winkler
/// similarity, which is 2 for identical names.
const MIN_SIMILARITY: f64 = 1.0;

/// An error lists the valid names only if there are at most this many.
const MAX_LISTED_COUNT: usize = 24;

/// The valid name that is most similar to `name`, if any reaches `MIN_SIMILARITY`.
pub fn find_closest_name<T: Display>(
    name: &str,
    valid_names: impl IntoIterator<Item = T>,
) -> Option<String> {
    let name = name.to_lowercase();
    let with_similarity = |candidate: String| {
        let lowercase = candidate.to_lowercase();
        let edit_similarity = strsim::normalized_damerau_levenshtein(&name, &lowercase);
        (
            edit_similarity + strsim::jaro_winkler(&name, &lowercase),
            candidate,
        )
    };
    (valid_names
        .into_iter()
        .map(|valid_name| with_similarity(valid_name.to_string())))
    .filter(|(similarity, _)| *similarity >= MIN_SIMILARITY)
    .min_by(|a, b| b.0.total_cmp(&a.0))
    .map(|(_, closest)| closest)
}

/// The error for an unknown `name` of a `kind` such as "algorithm". It suggests the closest valid
/// name, or else lists them all if there are few.
pub fn make_unknown_name_error<T: Display>(
    kind: &str,
    name: &str,
    valid_names: impl IntoIterator<Item = T>,
) -> Error {
    let valid_names = valid_names
        .into_iter()
        .map(|valid_name| valid_name.to_string());
    let valid_names = valid_names
        .filter(|valid_name| !valid_name.is_empty())
        .unique()
        .collect_vec();
    let hint = match find_closest_name(name, &valid_names) {
        Some(closest) => format!("; did you mean `{closest}`?"),
        None if (1..=MAX_LISTED_COUNT).contains(&valid_names.len()) => {
            format!("; choose from `{}`", valid_names.join("`, `"))
        }
        None => String::new(),
    };
    anyhow!("unknown {kind} `{name}`{hint}")
}

/// The error for a `name` that MPI defines and colltune does not implement.
pub fn make_unsupported_error<T: Display>(kind: &str, name: &str, supported: &[T]) -> Error {
    let (name, supported) = (name.trim(), supported.iter().format("`, `"));
    anyhow!("the MPI {kind} `{name}` is not supported; choose from `{supported}`")
}

/// The enum variant whose `Display` text is `name`, ignoring case.
pub fn parse_enum_variant<T: VariantArray + Display + Copy>(kind: &str, name: &str) -> Result<T> {
    let name = name.trim();
    let mut variants = T::VARIANTS.iter().copied();
    variants
        .find(|variant| variant.to_string().eq_ignore_ascii_case(name))
        .ok_or_else(|| make_unknown_name_error(kind, name, T::VARIANTS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_name_error_suggests_the_closest_name() {
        let error = make_unknown_name_error("algorithm", "Rnig", ["binomial", "ring", "swing"]);
        assert_eq!(
            error.to_string(),
            "unknown algorithm `Rnig`; did you mean `ring`?"
        );
    }

    #[test]
    fn unknown_name_error_lists_valid_names_if_none_is_close() {
        assert_eq!(
            make_unknown_name_error("key", "suite", ["buffers", "nodes"]).to_string(),
            "unknown key `suite`; choose from `buffers`, `nodes`"
        );
        assert_eq!(
            make_unknown_name_error("rank", "last", 0..100).to_string(),
            "unknown rank `last`"
        );
    }
}
