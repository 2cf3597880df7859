//! Prepares a task's algorithm for timing: forces a library algorithm or compiles a schedule.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use super::caller::{CollectiveCaller, EngineCaller, MpiCaller, PredictiveCaller, TableCaller};

use crate::collectives::algorithms::{Algorithm, PlanningContext};
use crate::collectives::table::{self, Table};
use crate::harness::backend::ForcedAlgorithm;
use crate::harness::backend::call::ScratchCall;
use crate::harness::measure::Launch;
use crate::harness::measure::launch::uses_arrivals;
use crate::model::results::{BALANCED, Cell, Task};
use crate::runtime::channel::Channel;
use crate::runtime::engine::{Engine, LibraryCall, Operation, Plan, gather_host_names};
use crate::runtime::predict::ArrivalPredictor;
use crate::runtime::system::find_interposer;
use crate::runtime::{Policy, Tuned};

/// MPICH's default switches algorithm at the fifth call on a communicator.
const COMMUNICATOR_WARM_UP_CALLS: usize = 6;

const NO_TABLE_MESSAGE: &str = "the launch specifies no table";

/// State shared by all tasks of a launch.
pub struct WorkerResources<'w> {
    pub world: &'w SimpleCommunicator,
    pub engine: Engine,
    /// Indexed by rank.
    pub host_names: Vec<String>,
    context: PlanningContext,
    /// Created for the first arrival-aware algorithm.
    predictor: Option<ArrivalPredictor>,
    tuned: Option<(Tuned<'w>, Table)>,
}

/// A task's algorithm after its one-time setup, which is excluded from the timing.
pub enum PreparedAlgorithm {
    Library {
        forced_algorithm: ForcedAlgorithm,
        /// Whether a preloaded library intercepts the call. Only `default` is timed through it.
        is_interposed: bool,
    },
    Engine(Arc<Plan>),
    /// Includes the plan to use when the predicted arrivals are balanced.
    ArrivalAware(Algorithm, Arc<Plan>),
    Table {
        predicts_arrivals: bool,
    },
}

impl<'w> WorkerResources<'w> {
    /// Collective.
    pub fn new(world: &'w SimpleCommunicator, launch: &Launch) -> Result<Self> {
        let engine = Engine::new(world)?;
        let hosts = gather_host_names(&Channel::new(world)?);
        let forest = launch
            .forest
            .as_ref()
            .and_then(|forest| forest.map_to_ranks(&hosts));
        Ok(Self {
            world,
            engine,
            host_names: hosts,
            context: PlanningContext {
                arrivals: None,
                forest,
            },
            predictor: None,
            tuned: None,
        })
    }

    /// Collective.
    pub fn load_table(&mut self, table: Table) -> Result<()> {
        let policy = Policy::from_table(table.clone()).reorder_floats();
        self.tuned = Some((Tuned::new(self.world, &policy)?, table));
        Ok(())
    }

    /// Collective. Fails on all ranks if the algorithm does not support the cell.
    pub fn prepare_candidate(
        &mut self,
        task: &Task,
        operation: &Operation,
    ) -> Result<PreparedAlgorithm> {
        if task.algorithm.runs_in_library() {
            return Ok(PreparedAlgorithm::Library {
                forced_algorithm: self.select_library_algorithm(task, operation)?,
                is_interposed: task.algorithm.is_default()
                    && find_interposer(operation.collective).is_some(),
            });
        }
        if task.algorithm.is_table() {
            let (tuned, table) = self.tuned.as_mut().context(NO_TABLE_MESSAGE)?;
            tuned.select_algorithm(operation)?;
            warm_up_communicator(self.world, operation)?;
            let predicts_arrivals = needs_arrival_prediction(table, &task.cell);
            return Ok(PreparedAlgorithm::Table { predicts_arrivals });
        }
        let algorithm = Algorithm::parse(operation.collective, &task.algorithm)?;
        let plan = (self
            .engine
            .compile_plan(&algorithm, operation, None, &self.context)?)
        .with_context(|| format!("`{algorithm}` does not apply to this cell"))?;
        if !algorithm.uses_arrivals() {
            return Ok(PreparedAlgorithm::Engine(plan));
        }
        match &mut self.predictor {
            Some(predictor) => predictor.reset_history(),
            none => *none = Some(ArrivalPredictor::new(self.world)?),
        }
        Ok(PreparedAlgorithm::ArrivalAware(algorithm, plan))
    }

    /// Collective.
    pub fn close(self) {
        if let Some(predictor) = self.predictor {
            predictor.close();
        }
    }

    fn select_library_algorithm(
        &self,
        task: &Task,
        operation: &Operation,
    ) -> Result<ForcedAlgorithm> {
        // Rejects operations that the MPI interface cannot express.
        LibraryCall::new(self.world, operation, None)?;
        let forced_algorithm = ForcedAlgorithm::new(self.world, task)?;
        if task.algorithm.is_default() {
            warm_up_communicator(forced_algorithm.activate()?.communicator, operation)?;
        }
        Ok(forced_algorithm)
    }

    pub fn create_caller<'a>(
        &'a mut self,
        candidate: &'a PreparedAlgorithm,
        operation: &Operation,
    ) -> Result<Box<dyn CollectiveCaller + 'a>> {
        Ok(match candidate {
            PreparedAlgorithm::Library {
                forced_algorithm,
                is_interposed,
            } => {
                let guard = forced_algorithm.activate()?;
                let call = LibraryCall::new(guard.communicator, operation, None)?;
                Box::new(MpiCaller {
                    call,
                    is_interposed: *is_interposed,
                    _guard: guard,
                })
            }
            PreparedAlgorithm::ArrivalAware(algorithm, plan) => Box::new(PredictiveCaller {
                predictor: self
                    .predictor
                    .as_mut()
                    .context("the arrival predictor was not created")?,
                algorithm,
                operation: *operation,
                balanced_caller: EngineCaller(&mut self.engine, plan),
            }),
            &PreparedAlgorithm::Table { predicts_arrivals } => Box::new(TableCaller {
                tuned: &mut self.tuned.as_mut().context(NO_TABLE_MESSAGE)?.0,
                operation: *operation,
                predicts_arrivals,
            }),
            PreparedAlgorithm::Engine(plan) => Box::new(EngineCaller(&mut self.engine, plan)),
        })
    }
}

/// Whether `cell` has skewed arrivals and `table` ranks an arrival-aware algorithm for it.
pub fn needs_arrival_prediction(table: &Table, cell: &Cell) -> bool {
    let rules = table.find_rules(cell.subject.name(), cell.layout);
    let rule = rules.and_then(|rules| table::find_rule(rules, cell.bytes));
    let mut names = rule.into_iter().flat_map(|rule| &rule.ranking);
    ![BALANCED, ""].contains(&cell.arrival.as_str())
        && names.any(|name| uses_arrivals(&cell.subject, name))
}

fn warm_up_communicator(comm: &SimpleCommunicator, operation: &Operation) -> Result<()> {
    let mut call = ScratchCall::new(operation.collective, comm.size() as usize, 1)?;
    (0..COMMUNICATOR_WARM_UP_CALLS).for_each(|_| _ = call.run(comm));
    Ok(())
}
