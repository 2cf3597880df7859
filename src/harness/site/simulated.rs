//! Implements the simulated site, which times schedules on a network model.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock, mpsc};

use anyhow::{Result, anyhow};
use itertools::Itertools;
use rayon::prelude::*;

use super::model_system::describe_model;
use super::{RowSink, Site, SiteCapabilities, TaskBatch};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::algorithms::RequiredContext;
use crate::collectives::algorithms::arrival::ORACLE_NOTE;
use crate::collectives::arrivals::ArrivalPattern;
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::schedule::Call;
use crate::collectives::synthesis::{Forest, MAX_HOSTS, ThroughputBound};
use crate::collectives::table::Source;
use crate::model::results::{Cell, Row, Status, Task};
pub use crate::model::simulator::BUILTIN_MACHINES;
use crate::model::simulator::{MachineModel, SimulatedCall, SimulatedTiming};
use crate::util::statistics::compute_upper_median;
use crate::util::toml_document::TomlDocument;

/// The sample count for random arrival patterns. The minimum and maximum of 7 samples are a 98%
/// confidence interval for the median.
const RANDOM_PATTERN_REPETITIONS: u64 = 7;

/// In a regular network, sweeps include `forest` only up to this size, where synthesis is fast.
const MAX_FOREST_NODES_IN_REGULAR_NETWORK: usize = 64;

/// Larger calls need up to gigabytes of memory each, so they are simulated one at a time.
const MAX_RANKS_IN_PARALLEL: u32 = 4096;

/// Opens a profile with `kind = "simulated"`.
pub fn open_simulated_site(profile: &TomlDocument) -> Result<Box<dyn Site>> {
    let model = MachineModel::parse(profile)?;
    Ok(Box::new(SimulatedSite {
        system: describe_model(&model)?,
        model,
        forests: OnceMap::default(),
        bounds: OnceMap::default(),
        default_latencies: OnceMap::default(),
        large_call_lock: Mutex::default(),
    }))
}

struct SimulatedSite {
    model: MachineModel,
    system: String,
    forests: OnceMap<u32, Result<Arc<Forest>, String>>,
    bounds: OnceMap<(u32, Collective), Option<Arc<ThroughputBound>>>,
    default_latencies: OnceMap<Cell, Result<f64, String>>,
    large_call_lock: Mutex<()>,
}

/// A thread-safe cache that computes each value once, without holding the map's lock meanwhile.
struct OnceMap<K, V>(Mutex<HashMap<K, Arc<OnceLock<V>>>>);

impl<K, V> Default for OnceMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + std::hash::Hash, V: Clone> OnceMap<K, V> {
    fn get_or_compute(&self, key: K, compute: impl FnOnce() -> V) -> V {
        let mut values = self.0.lock().unwrap_or_else(|poison| poison.into_inner());
        let value = values.entry(key).or_default().clone();
        drop(values);
        value.get_or_init(compute).clone()
    }
}

impl Site for SimulatedSite {
    fn source(&self) -> Source {
        Source::Simulated
    }

    fn query_capabilities(&self) -> Result<SiteCapabilities> {
        let max_node_count = self.model.max_node_count() as u32;
        let nodes = match self.model.is_from_topology_file() {
            true => vec![max_node_count],
            false => [4, 16, 64]
                .map(|node_count| max_node_count.min(node_count))
                .into_iter()
                .dedup()
                .collect(),
        };
        Ok(SiteCapabilities::AnyTask {
            node_counts: nodes,
            ranks_per_node: 1,
        })
    }

    fn predict_system(&self) -> String {
        self.system.clone()
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        self.model.check_layout(task.cell.layout)
    }

    fn supports_forest(&self, layout: LayoutSize) -> bool {
        let max_node_count = match self.model.is_from_topology_file() {
            true => MAX_HOSTS,
            false => MAX_FOREST_NODES_IN_REGULAR_NETWORK,
        };
        (2..=max_node_count).contains(&(layout.node_count as usize))
    }

    fn measure_batch(&mut self, batch: TaskBatch, sink: RowSink) -> Result<()> {
        let mut remaining_budget = batch.budget_node_seconds.unwrap_or(f64::INFINITY);
        let fits_budget = |task: &&Task| {
            remaining_budget -= self.estimate_node_seconds(task, batch.suite);
            remaining_budget >= 0.0
        };
        let tasks = batch.tasks.iter().take_while(fits_budget).collect_vec();
        let site = &*self;
        let (sender, rows) = mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                // A sink error drops the receiver, so `send` fails and the workers stop.
                let build_row =
                    |task| site.build_row(task, batch.suite.seed, batch.results_directory);
                (tasks.into_iter().enumerate().par_bridge())
                    .try_for_each(|(index, task)| sender.send((index, build_row(task))).ok());
            });
            forward_rows_in_order(rows, sink)
        })
    }
}

/// Reorders rows by task index, so that the results file is deterministic.
fn forward_rows_in_order(rows: mpsc::Receiver<(usize, Row)>, sink: RowSink) -> Result<()> {
    let (mut buffered_rows, mut next_index) = (HashMap::new(), 0);
    for (index, row) in rows {
        buffered_rows.insert(index, row);
        while let Some(row) = buffered_rows.remove(&next_index) {
            sink(row)?;
            next_index += 1;
        }
    }
    Ok(())
}

impl SimulatedSite {
    fn build_row(&self, task: &Task, seed: u64, campaign_directory: &Path) -> Row {
        let mut row = self
            .simulate_task(task, seed, campaign_directory)
            .unwrap_or_else(|cause| Row {
                note: format!("{cause:#}"),
                ..Row::new(task.clone(), Status::Unsupported, Source::Simulated)
            });
        row.system.clone_from(&self.system);
        row
    }

    fn simulate_task(&self, task: &Task, seed: u64, campaign_directory: &Path) -> Result<Row> {
        let cell = &task.cell;
        let _large_call_guard =
            (cell.layout.rank_count > MAX_RANKS_IN_PARALLEL).then(|| self.large_call_lock.lock());
        let simulated_call = SimulatedCall::new(cell, &self.model)?;
        let (call, algorithm) = (
            simulated_call.as_call(),
            simulated_call.resolve_algorithm(&task.algorithm)?,
        );
        let forest = (algorithm.family().required_context == RequiredContext::Forest)
            .then(|| self.get_forest(cell.layout.node_count, campaign_directory))
            .transpose()?;
        let delays_by_repetition = self.generate_delays(cell, &simulated_call, seed)?;
        let simulate = |delays| {
            (self.model).simulate_call_with_forest(forest.as_ref(), &algorithm, &call, delays)
        };
        let timings: Vec<_> = delays_by_repetition
            .iter()
            .map(|delays| simulate(delays))
            .try_collect()?;

        let mut row = self.summarize_timings(task, &call, &timings);
        let skews =
            (delays_by_repetition.iter()).map(|delays| delays.iter().copied().fold(0.0, f64::max));
        row.skew_us = compute_upper_median(skews.map(to_microseconds));
        let default_note = format!("`{algorithm}` models the library default");
        let notes = [
            (task.algorithm.is_default()).then_some(default_note.as_str()),
            algorithm.uses_arrivals().then_some(ORACLE_NOTE),
            Some(match row.energy_j {
                Some(_) => "energy is modeled",
                None => "no energy: the site has no [power] table",
            }),
        ];
        row.note = notes.into_iter().flatten().join("; ");
        Ok(row)
    }

    /// Returns the arrival delays, indexed by repetition and rank.
    fn generate_delays(
        &self,
        cell: &Cell,
        simulated_call: &SimulatedCall,
        seed: u64,
    ) -> Result<Vec<Vec<f64>>> {
        let pattern = ArrivalPattern::for_cell(&cell.arrival, cell.subject.name(), cell.bytes)?;
        let balanced_latency = match pattern.is_relative() {
            true => self.get_default_latency(cell, simulated_call)?,
            false => 0.0,
        };
        let repetition_count = if pattern.varies_by_repetition() {
            RANDOM_PATTERN_REPETITIONS
        } else {
            1
        };
        let compute_delays = |repetition| {
            pattern.compute_delays(
                simulated_call.as_call().layout,
                seed,
                repetition,
                balanced_latency,
            )
        };
        Ok((0..repetition_count).map(compute_delays).collect())
    }

    fn get_default_latency(&self, cell: &Cell, simulated_call: &SimulatedCall) -> Result<f64> {
        let simulate = || {
            anyhow::Ok(self.model.simulate_call(
                &simulated_call.resolve_algorithm(&DEFAULT.into())?,
                &simulated_call.as_call(),
                &[],
            )?)
        };
        let compute_latency = || {
            simulate()
                .map(|timing| timing.latency)
                .map_err(|error| format!("{error:#}"))
        };
        (self
            .default_latencies
            .get_or_compute(cell.clone(), compute_latency))
        .map_err(|cause| {
            anyhow!("the arrival pattern is relative to the latency of `default`, but {cause}")
        })
    }

    fn summarize_timings(&self, task: &Task, call: &Call, timings: &[SimulatedTiming]) -> Row {
        let get_microseconds = |get_seconds: fn(&SimulatedTiming) -> f64| {
            timings.iter().map(get_seconds).map(to_microseconds)
        };
        let latency_us = compute_upper_median(get_microseconds(|timing| timing.latency));
        let run_time_us = compute_upper_median(get_microseconds(|timing| timing.run_time));
        let energy_j = compute_upper_median(timings.iter().filter_map(|timing| timing.energy));
        let scale_to_all_nodes = |watts| watts * f64::from(task.cell.layout.node_count);
        // With skew, early ranks transfer data before the last arrives, so the bound does not
        // apply.
        let is_balanced = timings
            .iter()
            .all(|timing| timing.latency == timing.run_time);
        let lower_bound_seconds = is_balanced
            .then(|| self.get_lower_bound_seconds(call))
            .flatten();
        let divide_by_microseconds = |numerator: Option<f64>, time_us: Option<f64>| {
            Some(numerator? * 1e6 / time_us.filter(|&time_us| time_us > 0.0)?)
        };
        Row {
            latency_us,
            latency_low_us: get_microseconds(|timing| timing.latency).reduce(f64::min),
            latency_high_us: get_microseconds(|timing| timing.latency).reduce(f64::max),
            run_time_us,
            elapsed_us: compute_upper_median(get_microseconds(|timing| timing.elapsed)),
            repetition_count: Some(timings.len() as u32),
            energy_j,
            power_w: divide_by_microseconds(energy_j, run_time_us),
            idle_power_w: self.model.idle_watts().map(scale_to_all_nodes),
            bound_efficiency: divide_by_microseconds(lower_bound_seconds, latency_us),
            ..Row::new(task.clone(), Status::Ok, Source::Simulated)
        }
    }

    /// Returns the bandwidth lower bound, if synthesis has one for the collective.
    fn get_lower_bound_seconds(&self, call: &Call) -> Option<f64> {
        let layout = call.layout.size();
        let bound = self
            .bounds
            .get_or_compute((layout.node_count, call.collective), || {
                let topology = self.model.build_topology(call.layout.node_count()).ok()?;
                ThroughputBound::compute(&topology, call.collective)
                    .ok()?
                    .map(Arc::new)
            })?;
        bound.compute_min_seconds(call.bytes() as u64, layout)
    }

    /// Also saves the forest in the campaign directory, where `fit` reads it.
    fn get_forest(&self, node_count: u32, campaign_directory: &Path) -> Result<Arc<Forest>> {
        let synthesize = || {
            let collectives = Collective::ALL.iter().copied();
            let collectives = collectives
                .filter(|&collective| Forest::supports(collective))
                .collect_vec();
            let forest = Forest::synthesize(
                &self.model.build_topology(node_count as usize)?,
                &collectives,
            )?;
            forest.save_in(campaign_directory)?;
            anyhow::Ok(Arc::new(forest))
        };
        let compute_forest = || synthesize().map_err(|cause| format!("{cause:#}"));
        self.forests
            .get_or_compute(node_count, compute_forest)
            .map_err(anyhow::Error::msg)
    }
}

/// Rounds to the simulator's resolution of 1 ps, which removes floating-point noise.
fn to_microseconds(seconds: f64) -> f64 {
    (seconds * 1e12).round() / 1e6
}
