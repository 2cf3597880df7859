//! Accumulates result rows, keeping only the fields that a fit needs, and groups them into
//! datasets.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::FitOptions;
use super::conditions::{self, Condition};
use super::dataset::{
    AlgorithmEntry, AlgorithmIndex, CollectiveDataset, ConditionDataset, DEFAULT_INDEX, DataPoint,
    MeasurementOutcome,
};
use super::noise::{self, LogObservation};
use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::layout::LayoutSize;
use crate::model::results::{Row, Status, Task};

/// Limits per collective.
const MAX_ALGORITHMS: usize = 50_000;
const MAX_LAYOUTS: usize = 10_000;
const MAX_CONDITION_SETS: usize = 256;

/// The input of a fit or a search: result rows, prior rows and planned tasks.
pub struct Measurements<'a> {
    options: &'a FitOptions,
    collectives: BTreeMap<String, DatasetBuilder>,
    pub(super) used_row_count: usize,
    pub(super) skipped_row_count: usize,
    /// The first nonempty `note` among the skipped rows.
    pub(super) first_skip_reason: Option<String>,
}

/// Accumulates the samples of one collective.
#[derive(Default)]
struct DatasetBuilder {
    names: Vec<AlgorithmId>,
    /// Maps a lowercase name to its index in `names`.
    ids: FxHashMap<String, u32>,
    incorrect_ids: BTreeSet<u32>,
    groups: Vec<ConditionGroup>,
}

/// The samples whose cells have equal conditions.
struct ConditionGroup {
    conditions: [String; 6],
    /// The measurements for each combination of library, source and system.
    systems: Vec<([String; 3], Vec<TaskSample>)>,
    /// Samples that apply to every entry of `systems`, because a failed row may not record its
    /// library.
    non_measurements: Vec<TaskSample>,
}

#[derive(Clone, Copy)]
struct TaskSample {
    layout: LayoutSize,
    algorithm: u32,
    bytes: u64,
    kind: SampleKind,
}

#[derive(Clone, Copy, PartialEq)]
enum SampleKind {
    Measured(LogObservation),
    Simulated(f32),
    Failed,
    Unsupported,
    Planned,
}

impl<'a> Measurements<'a> {
    pub fn new(options: &'a FitOptions) -> Self {
        Self {
            options,
            collectives: BTreeMap::new(),
            used_row_count: 0,
            skipped_row_count: 0,
            first_skip_reason: None,
        }
    }

    pub fn options(&self) -> &'a FitOptions {
        self.options
    }

    pub fn add_row(&mut self, row: &Row) -> Result<()> {
        let (task, options) = (&row.task, self.options);
        let mut failed_filters = options.filters.iter().filter(|filter| !filter.matches(row));
        if row.status == Status::Wrong {
            // An incorrect result excludes the algorithm even if a filter drops the row, unless
            // that filter selects another library, system or memory type.
            let independent_conditions = [Condition::Library, Condition::System, Condition::Memory];
            if failed_filters.all(|filter| !independent_conditions.contains(&filter.condition)) {
                let builder = self.get_builder(task);
                let algorithm = builder.intern_algorithm(&task.algorithm)?;
                builder.incorrect_ids.insert(algorithm);
            }
            return Ok(());
        }
        if failed_filters.next().is_some() {
            return Ok(());
        }
        let Some(observation) = LogObservation::from_row(row, options.objective) else {
            self.skipped_row_count += 1;
            if self.first_skip_reason.is_none() && !row.note.is_empty() {
                self.first_skip_reason = Some(row.note.clone());
            }
            let is_unsupported = row.status == Status::Unsupported;
            return self.add_non_measurement(
                task,
                if is_unsupported {
                    SampleKind::Unsupported
                } else {
                    SampleKind::Failed
                },
            );
        };
        self.used_row_count += 1;
        let builder = self.get_builder(task);
        let sample = builder.make_sample(task, SampleKind::Measured(observation))?;
        let systems = &mut builder.get_group(task)?.systems;
        let system = Condition::ROW_CONDITIONS.map(|condition| condition.get_value(row));
        let index = find_or_insert(
            systems,
            |entry| &entry.0,
            system,
            |names| (names, Vec::new()),
        )?;
        systems[index].1.push(sample);
        Ok(())
    }

    /// Registers a measurable task, so that the table covers it even if it is never measured.
    pub fn add_planned_task(&mut self, task: &Task) -> Result<()> {
        self.add_non_measurement(task, SampleKind::Planned)
    }

    /// Adds a simulated row to the model's prior.
    pub fn add_prior_row(&mut self, row: &Row) -> Result<()> {
        match LogObservation::from_row(row, self.options.objective) {
            Some(observation) => {
                self.add_non_measurement(&row.task, SampleKind::Simulated(observation.log as f32))
            }
            None => Ok(()),
        }
    }

    fn add_non_measurement(&mut self, task: &Task, kind: SampleKind) -> Result<()> {
        let builder = self.get_builder(task);
        let sample = builder.make_sample(task, kind)?;
        builder.get_group(task)?.non_measurements.push(sample);
        Ok(())
    }

    fn get_builder(&mut self, task: &Task) -> &mut DatasetBuilder {
        self.collectives
            .entry(task.cell.subject.to_string())
            .or_default()
    }

    /// Returns one dataset per collective, sorted by name.
    pub fn into_datasets(self) -> Result<Vec<CollectiveDataset>> {
        let builders = self.collectives.into_par_iter();
        builders
            .map(|(collective, builder)| builder.into_dataset(collective))
            .collect()
    }
}

/// Returns the index of the item whose key equals `values`, ignoring case, and inserts it if
/// absent.
fn find_or_insert<T, const N: usize>(
    items: &mut Vec<T>,
    get_key: impl Fn(&T) -> &[String; N],
    values: [&str; N],
    make_item: impl FnOnce([String; N]) -> T,
) -> Result<usize> {
    let matches =
        |item: &T| (get_key(item).iter().zip(values)).all(|(a, b)| a.eq_ignore_ascii_case(b));
    if let Some(index) = items.iter().rposition(matches) {
        return Ok(index);
    }
    ensure!(
        items.len() < MAX_CONDITION_SETS,
        "a collective has results under more than {MAX_CONDITION_SETS} sets of conditions; select \
         a subset with --where"
    );
    items.push(make_item(values.map(str::to_owned)));
    Ok(items.len() - 1)
}

impl DatasetBuilder {
    /// Returns the id of `name`, ignoring case. The stored name is lowercase if any row's name is.
    fn intern_algorithm(&mut self, name: &AlgorithmId) -> Result<u32> {
        if let Some(&id) = self.ids.get(name.as_str()) {
            self.names[id as usize] = name.clone();
            return Ok(id);
        }
        let id = *self.ids.entry(name.to_lowercase()).or_insert_with(|| {
            self.names.push(name.clone());
            self.names.len() as u32 - 1
        });
        ensure!(
            self.names.len() <= MAX_ALGORITHMS,
            "a collective exceeds the limit of {MAX_ALGORITHMS} algorithms"
        );
        Ok(id)
    }

    fn make_sample(&mut self, task: &Task, kind: SampleKind) -> Result<TaskSample> {
        Ok(TaskSample {
            layout: task.cell.layout,
            algorithm: self.intern_algorithm(&task.algorithm)?,
            bytes: task.cell.bytes,
            kind,
        })
    }

    fn get_group(&mut self, task: &Task) -> Result<&mut ConditionGroup> {
        let make_group = |conditions| ConditionGroup {
            conditions,
            systems: Vec::new(),
            non_measurements: Vec::new(),
        };
        let values = conditions::get_cell_conditions(&task.cell);
        let index = find_or_insert(
            &mut self.groups,
            |group| &group.conditions,
            values,
            make_group,
        )?;
        Ok(&mut self.groups[index])
    }

    fn into_dataset(self, collective: String) -> Result<CollectiveDataset> {
        let mut algorithms = vec![DEFAULT.into()];
        let mut excluded_algorithms = Vec::new();
        let mut index_by_id = vec![None; self.names.len()];
        for (name, id) in self.names.into_iter().zip(0..).sorted() {
            if self.incorrect_ids.contains(&id) {
                excluded_algorithms.push(name);
            } else if name.is_default() {
                index_by_id[id as usize] = Some(DEFAULT_INDEX);
            } else {
                index_by_id[id as usize] = Some(algorithms.len());
                algorithms.push(name);
            }
        }
        let mut datasets = Vec::new();
        for mut group in self.groups {
            if group.systems.is_empty() {
                group.systems.push(Default::default());
            }
            for (system, mut samples) in group.systems {
                samples.extend(&group.non_measurements);
                let conditions = group.conditions.iter().cloned().chain(system).collect();
                let dataset = ConditionDataset {
                    conditions,
                    points: aggregate_points(samples, &index_by_id),
                };
                ensure!(
                    dataset.group_by_layout().count() <= MAX_LAYOUTS,
                    "{collective} exceeds the limit of {MAX_LAYOUTS} layouts"
                );
                datasets.push(dataset);
            }
        }
        datasets.sort_by(|a, b| a.conditions.cmp(&b.conditions));
        Ok(CollectiveDataset {
            collective,
            algorithms,
            excluded_algorithms,
            datasets,
        })
    }
}

/// Aggregates one dataset's samples by layout, size and algorithm. `index_by_id` maps interned ids
/// to algorithm indices, with `None` for excluded algorithms.
fn aggregate_points(
    mut samples: Vec<TaskSample>,
    index_by_id: &[Option<AlgorithmIndex>],
) -> Vec<DataPoint> {
    samples.retain_mut(|sample| {
        let id = index_by_id[sample.algorithm as usize];
        id.map(|id| sample.algorithm = id as u32).is_some()
    });
    samples.sort_unstable_by_key(|sample| (sample.layout, sample.bytes, sample.algorithm));
    let mut repeats = Vec::new();
    let cells = samples.chunk_by(|a, b| (a.layout, a.bytes) == (b.layout, b.bytes));
    let mut points = cells
        .map(|cell| DataPoint {
            layout: cell[0].layout,
            bytes: cell[0].bytes,
            entries: (cell.chunk_by(|a, b| a.algorithm == b.algorithm))
                .map(|samples| aggregate_entry(samples, &mut repeats))
                .collect(),
            is_planned: cell.iter().any(|sample| sample.kind == SampleKind::Planned),
        })
        .collect_vec();
    noise::finalize_variances(&mut points, &repeats);
    points
}

/// Aggregates the samples of one algorithm in one cell. Appends to `repeats` if any is a
/// measurement.
fn aggregate_entry(
    samples: &[TaskSample],
    repeats: &mut Vec<noise::RepeatStatistics>,
) -> AlgorithmEntry {
    let (mut observations, mut simulated_log, mut outcome) =
        (Vec::new(), None, MeasurementOutcome::Planned);
    for sample in samples {
        match sample.kind {
            SampleKind::Measured(observation) => observations.push(observation),
            SampleKind::Simulated(log) => simulated_log = Some(log),
            SampleKind::Failed => outcome = MeasurementOutcome::Failed,
            SampleKind::Unsupported if outcome == MeasurementOutcome::Planned => {
                outcome = MeasurementOutcome::Unsupported
            }
            SampleKind::Unsupported | SampleKind::Planned => {}
        }
    }
    if !observations.is_empty() {
        let (estimate, statistics) = noise::combine_observations(&observations);
        outcome = MeasurementOutcome::Measured(estimate);
        repeats.push(statistics);
    }
    AlgorithmEntry {
        algorithm: samples[0].algorithm as AlgorithmIndex,
        outcome,
        simulated_log,
    }
}
