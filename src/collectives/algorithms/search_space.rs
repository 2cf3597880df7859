//! The discrete search space of algorithm families and parameter values for one cell.

use std::collections::BTreeSet;

use super::sweep::{get_values_or_default, is_swept_by_default, make_sweep_context};
use super::{Algorithm, AlgorithmFamily, RequiredContext, list_families};
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;

/// One dimension of a [`SearchSpace`].
#[derive(Clone, Debug)]
pub struct SearchAxis {
    /// `family`, or a parameter's name.
    pub name: &'static str,
    pub len: usize,
    /// Whether adjacent indices have similar values: true for numbers, false for keywords.
    pub is_ordinal: bool,
}

/// The algorithms that require no [`PlanningContext`](super::PlanningContext), with all their
/// search values. A point has one index per axis; axes that its family lacks are ignored.
pub struct SearchSpace {
    axes: Vec<SearchAxis>,
    /// The parameter values of each axis except axis 0, which selects the family.
    values: Vec<Vec<usize>>,
    families: Vec<FamilyDomain>,
}

struct FamilyDomain {
    family: &'static AlgorithmFamily,
    /// The allowed values of each of the family's parameters.
    values: Vec<Vec<usize>>,
}

impl SearchSpace {
    pub fn new(collective: Collective, layout: &Layout, bytes: usize) -> Self {
        // With one rank per node, hierarchical families are still useful through `group`.
        let can_group = |family: &AlgorithmFamily| {
            layout.node_count() == layout.rank_count()
                && (4..=family.max_sweep_ranks).contains(&layout.node_count())
        };
        let families: Vec<_> = list_families(collective)
            .filter(|family| family.required_context == RequiredContext::None)
            .filter(|family| is_swept_by_default(family, layout) || can_group(family))
            .map(|family| {
                let context = make_sweep_context(family, layout, bytes);
                let values = family.parameters.iter();
                let values = values
                    .map(|parameter| {
                        get_values_or_default(parameter, (parameter.search_values)(&context))
                    })
                    .collect();
                FamilyDomain { family, values }
            })
            .collect();
        let mut space = Self {
            axes: vec![SearchAxis {
                name: "family",
                len: families.len(),
                is_ordinal: false,
            }],
            values: Vec::new(),
            families,
        };
        space.add_parameter_axes();
        space
    }

    fn add_parameter_axes(&mut self) {
        let settings = (self.families.iter())
            .flat_map(|domain| domain.family.parameters.iter().zip(&domain.values));
        for (parameter, allowed) in settings.clone() {
            if allowed.len() < 2 || self.axes.iter().any(|axis| axis.name == parameter.name) {
                continue;
            }
            let same_name = settings
                .clone()
                .filter(|(other, _)| other.name == parameter.name);
            let values: BTreeSet<_> = same_name.flat_map(|(_, values)| values).copied().collect();
            self.axes.push(SearchAxis {
                name: parameter.name,
                len: values.len(),
                is_ordinal: !matches!(parameter.kind, super::parameter::ParameterKind::Keyword(_)),
            });
            self.values.push(values.into_iter().collect());
        }
    }

    pub fn axes(&self) -> &[SearchAxis] {
        &self.axes
    }

    /// Returns the algorithm at `point`, snapping each value to the nearest that its family allows.
    pub fn get_algorithm(&self, point: &[usize]) -> Algorithm {
        let domain = &self.families[point[0]];
        let settings = domain.family.parameters.iter().zip(&domain.values);
        settings.fold(
            Algorithm::new(domain.family),
            |algorithm, (parameter, allowed)| {
                let axis = (self.axes.iter()).position(|axis| axis.name == parameter.name);
                let requested = axis.map_or(allowed[0], |axis| self.values[axis - 1][point[axis]]);
                let nearest = allowed.iter().min_by_key(|value| value.abs_diff(requested));
                algorithm.with_value(parameter, *nearest.unwrap_or(&requested))
            },
        )
    }

    /// Returns the number of distinct algorithms, which is at most the number of points.
    pub fn count_algorithms(&self) -> usize {
        let variants =
            |domain: &FamilyDomain| domain.values.iter().map(Vec::len).product::<usize>();
        self.families.iter().map(variants).sum()
    }
}
