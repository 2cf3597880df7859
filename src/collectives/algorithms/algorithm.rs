//! Algorithm families, their instances with parameter values, and the syntax of algorithm names.

use std::fmt;
use std::hash::{Hash, Hasher};

use anyhow::{Context as _, Result, anyhow, ensure};
use itertools::Itertools;

use super::parameter::{AlgorithmParameter, WAIT, matches_name};
use super::{PlanningContext, list_families};
use crate::collectives::collective::Collective;
use crate::collectives::schedule::{Call, Schedule};
use crate::util::suggest;

const MAX_PARAMETERS: usize = 8;

type ScheduleBuilder = Box<dyn Fn(&Algorithm, &Call, &PlanningContext) -> Schedule + Send + Sync>;

/// The part of the [`PlanningContext`] that a family uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequiredContext {
    None,
    Arrivals,
    Forest,
}

/// A parameterized algorithm for one collective.
pub struct AlgorithmFamily {
    pub collective: Collective,
    pub name: String,
    /// The one-line description that `colltune algorithms` prints.
    pub summary: &'static str,
    pub parameters: Vec<&'static AlgorithmParameter>,
    pub required_context: RequiredContext,
    /// For a hierarchical family, the name of the flat family that runs between nodes.
    pub inter_node_family: Option<&'static str>,
    /// Whether schedules may have steps before [`Schedule::wait_for_arrival`].
    pub has_pre_arrival_steps: bool,
    declares_rank_order: bool,
    /// Above this rank count the family is not competitive, and a sweep includes it only by name.
    pub(super) max_sweep_ranks: usize,
    is_applicable: fn(&Algorithm, &Call, &PlanningContext) -> bool,
    build: ScheduleBuilder,
}

impl AlgorithmFamily {
    /// Creates a family that applies to every call, has only the `wait` parameter, and requires a
    /// commutative operator.
    pub fn new(
        collective: Collective,
        name: &str,
        summary: &'static str,
        build: impl Fn(&Algorithm, &Call, &PlanningContext) -> Schedule + Send + Sync + 'static,
    ) -> Self {
        Self {
            collective,
            name: name.to_owned(),
            summary,
            parameters: vec![&WAIT],
            required_context: RequiredContext::None,
            inter_node_family: None,
            has_pre_arrival_steps: false,
            declares_rank_order: false,
            max_sweep_ranks: usize::MAX,
            is_applicable: |_, _, _| true,
            build: Box::new(build),
        }
    }

    /// Inserts `parameters` before `wait`, which stays last.
    pub fn with_parameters(mut self, parameters: &[&'static AlgorithmParameter]) -> Self {
        let last = self.parameters.len() - 1;
        self.parameters
            .splice(last..last, parameters.iter().copied());
        assert!(self.parameters.len() <= MAX_PARAMETERS);
        self
    }

    /// Declares that reductions combine inputs in rank order. The verifier checks this.
    pub fn with_rank_order(mut self) -> Self {
        self.declares_rank_order = true;
        self
    }

    /// Declares that some steps may run before the rank arrives. The verifier checks this.
    pub fn with_pre_arrival_steps(mut self) -> Self {
        self.has_pre_arrival_steps = true;
        self
    }

    /// A family that requires a forest is applicable only if the context has one.
    pub fn with_required_context(mut self, required_context: RequiredContext) -> Self {
        self.required_context = required_context;
        self
    }

    /// Restricts the family to calls that satisfy `predicate`, which must agree on all ranks.
    pub fn with_precondition(
        mut self,
        predicate: fn(&Algorithm, &Call, &PlanningContext) -> bool,
    ) -> Self {
        self.is_applicable = predicate;
        self
    }

    /// Returns the parameters other than `wait`.
    pub fn specific_parameters(&self) -> &[&'static AlgorithmParameter] {
        &self.parameters[..self.parameters.len() - 1]
    }

    /// Whether the family is valid for non-commutative operators. Always true for non-reductions.
    pub fn preserves_rank_order(&self) -> bool {
        self.declares_rank_order || !self.collective.is_reduction()
    }
}

/// How a rank waits for a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum WaitMode {
    #[default]
    Spin,
    Sleep,
}

/// A family with a value for each parameter, written as `torus2d:columns=32:wait=sleep`.
#[derive(Clone)]
pub struct Algorithm {
    family: &'static AlgorithmFamily,
    values: [usize; MAX_PARAMETERS],
}

impl Algorithm {
    /// Creates an instance of `family` with default parameter values.
    pub fn new(family: &'static AlgorithmFamily) -> Self {
        let default = |index| {
            (family.parameters.get(index))
                .map_or(0, |parameter: &&AlgorithmParameter| parameter.default)
        };
        Self {
            family,
            values: std::array::from_fn(default),
        }
    }

    /// Parses an algorithm name, ignoring case and treating `_` as `-`. Omitted parameters take
    /// their defaults.
    pub fn parse(collective: Collective, text: &str) -> Result<Self> {
        let mut tokens = text.split([':', ',']).map(str::trim);
        let name = tokens.next().unwrap_or_default();
        let mut algorithm = Self::new(find_family(collective, name)?);
        let mut seen_names = Vec::new();
        for setting in tokens {
            let (parameter, value) = (algorithm.parse_setting(setting))
                .map_err(|cause| anyhow!("in `{}`: {cause:#}", text.trim()))?;
            ensure!(
                !seen_names.contains(&parameter.name),
                "in `{}`: `{}` is specified twice",
                text.trim(),
                parameter.name
            );
            seen_names.push(parameter.name);
            algorithm = algorithm.with_value(parameter, value);
        }
        Ok(algorithm)
    }

    /// Parses `text` for each of `collectives` that has such an algorithm. Fails if none does.
    pub fn parse_for_any(
        collectives: impl IntoIterator<Item = Collective>,
        text: &str,
    ) -> Result<Vec<Self>> {
        let families: Vec<_> = collectives.into_iter().flat_map(list_families).collect();
        let name = text.split([':', ',']).next().unwrap_or_default().trim();
        let matching = families
            .iter()
            .filter(|family| matches_name(&family.name, name));
        let (found, errors): (Vec<_>, Vec<_>) = matching
            .map(|family| Self::parse(family.collective, text))
            .partition_result();
        if !found.is_empty() {
            return Ok(found);
        }
        let names = families.iter().map(|family| &family.name);
        Err((errors.into_iter().next())
            .unwrap_or_else(|| suggest::make_unknown_name_error("algorithm", name, names)))
    }

    fn parse_setting(&self, setting: &str) -> Result<(&'static AlgorithmParameter, usize)> {
        let (key, value) = (setting.split_once('='))
            .with_context(|| format!("`{setting}` is not of the form `parameter=value`"))?;
        let parameters = &self.family.parameters;
        let names = parameters.iter().map(|parameter| parameter.name);
        let parameter = (parameters.iter())
            .find(|parameter| matches_name(parameter.name, key.trim()))
            .ok_or_else(|| suggest::make_unknown_name_error("parameter", key.trim(), names))?;
        Ok((parameter, parameter.parse(value.trim())?))
    }

    pub fn family(&self) -> &'static AlgorithmFamily {
        self.family
    }

    pub fn collective(&self) -> Collective {
        self.family.collective
    }

    /// Returns the value of `parameter`, or its default if the family does not have it.
    pub fn get_value(&self, parameter: &AlgorithmParameter) -> usize {
        self.find_parameter_index(parameter)
            .map_or(parameter.default, |index| self.values[index])
    }

    /// Sets `parameter`. Has no effect if the family does not have it.
    pub fn with_value(mut self, parameter: &AlgorithmParameter, value: usize) -> Self {
        if let Some(index) = self.find_parameter_index(parameter) {
            self.values[index] = value;
        }
        self
    }

    fn find_parameter_index(&self, parameter: &AlgorithmParameter) -> Option<usize> {
        (self.family.parameters.iter()).position(|candidate| candidate.name == parameter.name)
    }

    /// Whether the algorithm can execute `call`. The result is the same on all ranks.
    pub fn is_applicable(&self, call: &Call, context: &PlanningContext) -> bool {
        let has_context =
            self.family.required_context != RequiredContext::Forest || context.forest.is_some();
        call.collective == self.collective()
            && has_context
            && (self.family.is_applicable)(self, call, context)
    }

    /// Builds the schedule of `call.rank`. Requires [`Self::is_applicable`].
    pub fn build_schedule(&self, call: &Call, context: &PlanningContext) -> Schedule {
        (self.family.build)(self, call, context)
    }

    /// Whether the algorithm is valid for non-commutative operators.
    pub fn preserves_rank_order(&self) -> bool {
        self.family.preserves_rank_order()
    }

    pub fn uses_arrivals(&self) -> bool {
        self.family.required_context == RequiredContext::Arrivals
    }

    pub fn wait_mode(&self) -> WaitMode {
        [WaitMode::Spin, WaitMode::Sleep][self.get_value(&WAIT)]
    }
}

fn find_family(collective: Collective, name: &str) -> Result<&'static AlgorithmFamily> {
    let families = list_families(collective);
    let names = families.clone().map(|family| &family.name);
    (families.clone())
        .find(|family| matches_name(&family.name, name))
        .ok_or_else(|| {
            suggest::make_unknown_name_error(&format!("{collective} algorithm"), name, names)
        })
}

/// Formats the canonical name: parameters in declaration order, with default values omitted.
impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut name = self.family.name.clone();
        for (parameter, &value) in self.family.parameters.iter().zip(&self.values) {
            if value != parameter.default {
                name += &format!(":{}={}", parameter.name, parameter.format(value));
            }
        }
        f.pad(&name)
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {self}", self.collective())
    }
}

impl PartialEq for Algorithm {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.family, other.family) && self.values == other.values
    }
}

impl Eq for Algorithm {}

impl Hash for Algorithm {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.collective(), &self.family.name, self.values).hash(state);
    }
}
