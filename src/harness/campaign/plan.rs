//! Expands a suite into the tasks of a full sweep on a site.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::algorithms::{self, Algorithm, PlanningContext, RequiredContext};
use crate::collectives::collective::Collective;
use crate::collectives::layout::{Layout, LayoutSize};
use crate::collectives::schedule::Call;
use crate::collectives::table::Source;
use crate::harness::backend;
use crate::harness::site::{Site, SiteCapabilities};
use crate::harness::suite::Suite;
use crate::model::results::{BALANCED, Cell, Task};
use crate::util::{suggest, units};

const MAX_TASKS: usize = 2_000_000;

/// The name that selects all of the MPI library's algorithms in a suite.
const LIBRARY: &str = "library";

/// With `include_default`, every cell measures `default`, even if the suite omits it.
pub fn plan_tasks(suite: &Suite, site: &dyn Site, include_default: bool) -> Result<Vec<Task>> {
    let origin = suite.document.origin.display();
    ensure!(
        !suite.uses_workloads() || site.source() == Source::Measured,
        "{origin} runs a workload, which needs real ranks; this site is simulated or replayed"
    );
    ensure!(
        suite.workloads.is_empty() || !include_default,
        "{origin} has `workloads`, which are for `colltune run`; to tune under the skew of one, \
         name it in `arrivals`"
    );
    let mut names = suite.algorithms.clone();
    if include_default && !names.is_empty() {
        names.insert(0, DEFAULT.into());
    }
    let tasks = match site.query_capabilities()? {
        SiteCapabilities::FixedTasks(available_tasks) => {
            select_fixed_tasks(suite, &names, available_tasks)?
        }
        SiteCapabilities::AnyTask {
            node_counts: nodes,
            ranks_per_node,
        } => {
            let cells =
                filter_supported_cells(suite, site, suite.list_cells(&nodes, ranks_per_node)?)?;
            let expander = AlgorithmExpander {
                suite,
                site,
                names: &names,
            };
            let mut tasks = expander.expand_cells(cells)?;
            tasks.extend(plan_workload_tasks(
                suite,
                site,
                &suite.list_layouts(&nodes, ranks_per_node)?,
            )?);
            tasks
        }
    };
    ensure!(
        !tasks.is_empty(),
        "the suite selects no task that this site can measure"
    );
    Ok(tasks)
}

fn plan_workload_tasks(
    suite: &Suite,
    site: &dyn Site,
    layouts: &[LayoutSize],
) -> Result<Vec<Task>> {
    let tasks = suite.list_workload_tasks(layouts)?;
    for task in tasks.iter().unique_by(|task| &task.cell) {
        site.check_task(task).map_err(|cause| {
            let (name, layout) = (&task.cell.subject, task.cell.layout);
            let cause = format!("cannot measure {name} on {layout}: {cause:#}");
            suite.document.make_error_for_key("workloads", "", cause)
        })?;
    }
    Ok(tasks)
}

/// Drops the cells whose message size is too large for the site if the sizes are defaults. Any
/// other unsupported cell is an error.
fn filter_supported_cells(suite: &Suite, site: &dyn Site, cells: Vec<Cell>) -> Result<Vec<Cell>> {
    let check = |cell: &Cell| {
        site.check_task(&Task {
            cell: cell.clone(),
            algorithm: DEFAULT.into(),
        })
    };
    let has_explicit_sizes = !suite.bytes.is_empty() && !suite.document.is_builtin;
    let mut supported_cells = Vec::new();
    for cell in cells {
        let Err(cause) = check(&cell) else {
            supported_cells.push(cell);
            continue;
        };
        let is_size_error = check(&Cell {
            bytes: 0,
            ..cell.clone()
        })
        .is_ok();
        let key = match is_size_error {
            true if !has_explicit_sizes => continue,
            true => "bytes",
            false if suite.layouts.contains(&cell.layout) => "layouts",
            false if cell.layout.node_count == 1 => "ranks_per_node",
            false => "nodes",
        };
        let (collective, layout, size) =
            (&cell.subject, cell.layout, units::format_bytes(cell.bytes));
        let cause = format!("cannot measure {collective} of {size} on {layout}: {cause:#}");
        return Err(suite.document.make_error_for_key(key, "", cause));
    }
    Ok(supported_cells)
}

/// Filters a replay site's tasks by the suite. Names are compared as text, because they need not be
/// in colltune's catalog.
fn select_fixed_tasks(
    suite: &Suite,
    names: &[String],
    available_tasks: Vec<Task>,
) -> Result<Vec<Task>> {
    let name_matches = |name: &str, algorithm: &AlgorithmId| {
        name.eq_ignore_ascii_case(algorithm)
            || name.eq_ignore_ascii_case(algorithm.family_name())
            || name.eq_ignore_ascii_case(LIBRARY) && algorithm.provider().is_some()
    };
    let collectives = available_tasks
        .iter()
        .map(|task| task.cell.subject.name())
        .unique()
        .collect_vec();
    let algorithms = available_tasks
        .iter()
        .map(|task| task.algorithm.as_str())
        .unique()
        .collect_vec();
    for (key, kind, requested_names, valid_names) in [
        ("collectives", "collective", &suite.collectives, collectives),
        ("algorithms", "algorithm", &suite.algorithms, algorithms),
    ] {
        if let Some(name) = requested_names.iter().find(|name| {
            !valid_names
                .iter()
                .any(|valid_name| name_matches(name, &(*valid_name).into()))
        }) {
            return Err(suite.document.make_error_for_key(
                key,
                name,
                suggest::make_unknown_name_error(kind, name, valid_names),
            ));
        }
    }
    let is_selected = |task: &Task| {
        names.is_empty() || names.iter().any(|name| name_matches(name, &task.algorithm))
    };
    Ok(available_tasks
        .into_iter()
        .filter(|task| suite.matches_cell(&task.cell) && is_selected(task))
        .collect())
}

struct AlgorithmExpander<'a> {
    suite: &'a Suite,
    site: &'a dyn Site,
    /// The suite's algorithm names. Empty selects every applicable algorithm.
    names: &'a [String],
}

impl AlgorithmExpander<'_> {
    fn expand_cells(&self, cells: Vec<Cell>) -> Result<Vec<Task>> {
        self.check_names(&cells)?;
        let mut layouts = HashMap::new();
        let mut tasks = Vec::new();
        for cell in cells {
            let layout = layouts
                .entry(cell.layout)
                .or_insert_with(|| Layout::from_block_mapping(cell.layout));
            let algorithms = match self.names {
                [] => self.list_applicable_algorithms(&cell, layout)?,
                // A name may be valid for only some of the suite's collectives.
                names => names
                    .iter()
                    .flat_map(|name| self.expand_name(name, &cell, layout))
                    .flatten()
                    .collect(),
            };
            let task = |name: String| Task {
                cell: cell.clone(),
                algorithm: name.into(),
            };
            tasks.extend(algorithms.into_iter().unique().map(task));
            ensure!(
                tasks.len() <= MAX_TASKS,
                "the suite has more than {MAX_TASKS} measurements; shorten its lists"
            );
        }
        Ok(tasks)
    }

    /// Checks that each name is valid for at least one of the collectives in `cells`.
    fn check_names(&self, cells: &[Cell]) -> Result<()> {
        let sample_cells = cells.iter().unique_by(|cell| &cell.subject).collect_vec();
        for name in self.names {
            let expansions = sample_cells
                .iter()
                .map(|cell| self.expand_name(name, cell, &Layout::from_block_mapping(cell.layout)));
            let (expansions, errors): (Vec<_>, Vec<_>) = expansions.partition_result();
            let is_library = name.eq_ignore_ascii_case(LIBRARY) && errors.is_empty();
            if is_library || expansions.iter().any(|algorithms| !algorithms.is_empty()) {
                continue;
            }
            let cause = self
                .diagnose_unknown_algorithm(name, &sample_cells)
                .or(errors.into_iter().next());
            let cause = cause.unwrap_or_else(|| {
                anyhow::anyhow!("none of the suite's collectives has the algorithm `{name}`")
            });
            return Err(self
                .suite
                .document
                .make_error_for_key("algorithms", name, cause));
        }
        Ok(())
    }

    /// Explains why `name` is invalid for the collectives in `cells`, suggesting the closest name.
    fn diagnose_unknown_algorithm(&self, name: &str, cells: &[&Cell]) -> Option<anyhow::Error> {
        let algorithm = AlgorithmId::from(name);
        let family = algorithm
            .provider()
            .is_none()
            .then(|| algorithm.family_name())?;
        let collectives = cells
            .iter()
            .filter_map(|cell| cell.subject.to_collective().ok())
            .collect_vec();
        if let Some(&collective) = collectives
            .iter()
            .find(|&&collective| Algorithm::parse(collective, family).is_ok())
        {
            return Algorithm::parse(collective, name).err();
        }
        if let Some(other) = (Collective::ALL.iter())
            .find(|&&collective| Algorithm::parse(collective, family).is_ok())
        {
            return Some(anyhow::anyhow!(
                "none of the suite's collectives has `{family}`; {other} does"
            ));
        }
        let families = collectives.into_iter().flat_map(algorithms::list_families);
        let names = families
            .map(|family| family.name.as_str())
            .chain([DEFAULT, LIBRARY]);
        (!name.eq_ignore_ascii_case(LIBRARY))
            .then(|| suggest::make_unknown_name_error("algorithm", family, names))
    }

    /// The algorithms that `name` selects. Inapplicable ones are kept, so that their rows record
    /// the reason.
    fn expand_name(&self, name: &str, cell: &Cell, layout: &Layout) -> Result<Vec<String>> {
        if name.eq_ignore_ascii_case(DEFAULT) {
            return Ok(vec![DEFAULT.into()]);
        }
        let has_provider = AlgorithmId::from(name).provider().is_some();
        if name.eq_ignore_ascii_case(LIBRARY) || has_provider {
            ensure!(
                self.site.source() == Source::Measured,
                "`{name}` needs a real MPI library, and this site has none"
            );
            return match has_provider {
                true => backend::expand_algorithm_name(name, cell),
                false => backend::list_algorithm_variants(cell),
            };
        }
        let candidates = algorithms::list_sweep_candidates(
            cell.subject.to_collective()?,
            Some(name),
            layout,
            cell.bytes as usize,
        )?;
        Ok(candidates.iter().map(Algorithm::to_string).collect())
    }

    fn list_applicable_algorithms(&self, cell: &Cell, layout: &Layout) -> Result<Vec<String>> {
        let collective = cell.subject.to_collective()?;
        let call = Call::new(collective, layout, cell.bytes as usize);
        let is_applicable = |algorithm: &&Algorithm| match algorithm.family().required_context {
            RequiredContext::Forest => self.site.supports_forest(cell.layout),
            RequiredContext::Arrivals if cell.arrival == BALANCED => false,
            _ => algorithm.is_applicable(&call, &PlanningContext::default()),
        };
        let candidates =
            algorithms::list_sweep_candidates(collective, None, layout, cell.bytes as usize)?;
        let mut names = vec![DEFAULT.to_owned()];
        names.extend(
            candidates
                .iter()
                .filter(is_applicable)
                .map(Algorithm::to_string),
        );
        if self.site.source() == Source::Measured {
            names.extend(backend::list_algorithm_variants(cell)?);
        }
        Ok(names)
    }
}
