//! The catalog of all algorithm families.

use std::sync::LazyLock;

use super::{AlgorithmFamily, arrival, flat, forest};
use crate::collectives::collective::Collective;

static CATALOG: LazyLock<Vec<AlgorithmFamily>> = LazyLock::new(|| {
    let mut families = flat::make_families();
    families.extend(arrival::make_families());
    families.extend(forest::make_families());
    families.sort_by_key(|family| family.collective);
    families
});

/// Returns all families, sorted by collective, with the simplest first within each collective.
pub fn get_catalog() -> &'static [AlgorithmFamily] {
    &CATALOG
}

pub fn list_families(
    collective: Collective,
) -> impl Iterator<Item = &'static AlgorithmFamily> + Clone {
    get_catalog()
        .iter()
        .filter(move |family| family.collective == collective)
}
