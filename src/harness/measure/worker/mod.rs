//! The benchmark worker that runs on every rank of a launch.

mod buffers;
mod caller;
mod candidate;
mod cell;
mod collect_provenance;
mod compute;
mod delay_injection;
mod output;
mod power;
mod samples;
mod sync;
mod task_state;
mod test_data;
mod timing_loop;

use std::mem::ManuallyDrop;

use anyhow::{Context, Result, ensure};
use candidate::{WorkerResources, needs_arrival_prediction};
use compute::WorkloadResources;
use itertools::Itertools;
use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use output::WorkerOutput;
use power::DistributedPowerMeter;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use sync::RankSynchronizer;
use timing_loop::TimingLoop;

use super::{Launch, WorkerStage, needs_thread_multiple};
use crate::collectives::table::Table;
use crate::model::results::Task;
use crate::runtime::system::ensure_single_system;

struct Worker<'a> {
    launch: &'a Launch,
    timing_loop: TimingLoop<'a>,
    compute: WorkloadResources,
    output: WorkerOutput<'a>,
    power: Option<DistributedPowerMeter>,
    /// Produces the same sequence on all ranks.
    rng: ChaCha8Rng,
}

/// Initializes MPI, measures every task and finalizes MPI. After an error the process must exit.
pub fn run_worker(launch: &Launch) -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(select_thread_level(launch))
        .context("MPI is already initialized")?;
    // A failing rank must exit, not block in MPI_Finalize, so that the launcher kills the others.
    let universe = ManuallyDrop::new(universe);
    let world = universe.world();
    let mut output = WorkerOutput::open(launch, world.rank() as usize)?;
    let (timing_loop, compute) = match initialize_worker(launch, &world) {
        Ok(initialized) => initialized,
        Err(cause) => {
            output.write_progress(WorkerStage::Rejected(format!("{cause:#}")), 0.0)?;
            // The launcher kills rank 0 as soon as another rank exits.
            world.barrier();
            return Err(cause);
        }
    };

    let mut worker = ManuallyDrop::new(Worker {
        launch,
        timing_loop,
        compute,
        output,
        power: None,
        rng: ChaCha8Rng::seed_from_u64(launch.settings.seed),
    });
    if let Err(cause) = worker.measure_all_cells() {
        if worker.output.has_write_error {
            (worker.output).write_progress(WorkerStage::Rejected(format!("{cause:#}")), 0.0)?;
        }
        return Err(cause);
    }
    worker.output.write_progress(WorkerStage::Finished, 0.0)?;
    ManuallyDrop::into_inner(worker)
        .timing_loop
        .resources
        .close();
    drop(ManuallyDrop::into_inner(universe));
    Ok(())
}

/// Uses `Single` unless a task predicts arrivals. The energy polling thread makes no MPI calls, and
/// at `Funneled` or above Open MPI takes locks, which would slow the baseline.
fn select_thread_level(launch: &Launch) -> Threading {
    // `initialize_worker` reports an unreadable table, once the ranks can agree on the error.
    let table = (launch.table_path.as_ref()).and_then(|path| Table::read(path).ok());
    let predicts_arrivals = |task: &Task| match &table {
        Some(table) if task.algorithm.is_table() => needs_arrival_prediction(table, &task.cell),
        _ => needs_thread_multiple(task),
    };
    match launch.tasks.iter().any(predicts_arrivals) {
        true => Threading::Multiple,
        false => Threading::Single,
    }
}

/// Collective. Fails on all ranks or on none.
fn initialize_worker<'w>(
    launch: &Launch,
    world: &'w SimpleCommunicator,
) -> Result<(TimingLoop<'w>, WorkloadResources)> {
    let (expected, rank_count) = (launch.layout, world.size() as u32);
    ensure!(
        rank_count == expected.rank_count || rank_count > 1,
        "{} ranks were requested, but MPI_COMM_WORLD has size 1: the launcher is incompatible with \
         this MPI library; use the library's own mpirun, or another `--mpi` for srun",
        expected.rank_count
    );
    let mut resources = WorkerResources::new(world, launch)?;
    let actual = resources.engine.layout().size();
    ensure!(
        actual == expected,
        "{expected} (nodes x ranks per node) was requested, but the launcher gave {actual} on {}",
        resources.host_names.iter().unique().take(8).join(", ")
    );
    let sync = RankSynchronizer::new(world, resources.engine.is_oversubscribed())?;
    if let Some(required) = &launch.required_system {
        let detected = (world.rank() == 0).then(|| collect_provenance::detect_system(launch));
        let systems = [Some(required), detected.as_ref()].into_iter().flatten();
        sync.agree_on_result(ensure_single_system(systems.map(String::as_str)))?;
    }
    if let Some(path) = &launch.table_path {
        resources.load_table(sync.agree_on_result(Table::read(path))?)?;
    }
    let timing_loop = TimingLoop {
        sync,
        resources,
        buffers: Default::default(),
    };
    let compute = WorkloadResources::new(launch, &timing_loop)?;
    Ok((timing_loop, compute))
}

impl Worker<'_> {
    fn measure_all_cells(&mut self) -> Result<()> {
        let launch = self.launch;

        if launch.settings.energy {
            let power = DistributedPowerMeter::new(
                &mut self.timing_loop,
                &mut self.output,
                &launch.settings,
            )?;
            self.power = Some(power);
        }
        let mut provenance =
            collect_provenance::collect_provenance(launch, &self.timing_loop, self.power.as_ref());
        self.output.write_provenance(&provenance)?;

        let indices = 0..launch.tasks.len();
        let cells = indices.into_group_map_by(|&index| &launch.tasks[index].cell);
        for indices in cells.into_values().sorted() {
            self.measure_cell(&indices)?;
        }
        provenance.clock_error_ns = self.timing_loop.sync.clock.error_ns() as f64;
        self.output.write_provenance(&provenance)
    }
}
