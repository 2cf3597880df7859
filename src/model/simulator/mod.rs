//! A discrete-event simulator that times schedules on a machine model (see docs/simulator.md).

pub mod calibration;
mod call;
mod event_queue;
mod fabric;
mod fallback;
mod file_topology;
mod graph;
mod links;
mod memory;
mod model;
mod network;
mod network_model;
mod quantity;
mod regular_network;
mod simulation;
mod slot;
mod step_source;
#[cfg(test)]
mod tests;
mod timing;
mod window;

use std::sync::Arc;

use anyhow::{Error, Result, anyhow, ensure};
pub use call::SimulatedCall;
use event_queue::{TICKS_PER_SECOND, round_to_ticks};
use fabric::Fabric;
pub use fallback::select_default_algorithm;
use memory::MemoryMonitor;
pub use model::{BUILTIN_MACHINES, MachineModel};
use network::{JobNetwork, NetworkRoute};
pub use network_model::MAX_NODES;
use simulation::{CpuCosts, MessageTransport, RankState, Simulation};
use slot::StepReader;
pub use timing::SimulatedTiming;

use crate::collectives::algorithms::arrival::{self, ArrivalEstimates};
use crate::collectives::algorithms::{
    Algorithm, PlanningContext, RequiredContext, WaitMode, forest,
};
use crate::collectives::layout::LayoutSize;
use crate::collectives::schedule::{Call, Schedule, Step};
use crate::collectives::synthesis::Forest;
use crate::collectives::topology::Topology;

pub const MAX_RANKS: usize = 1 << 18;

/// The limit on a call's steps, summed over its ranks. A ring on 8192 ranks has half as many.
pub const MAX_STEPS: usize = 1 << 29;

/// The number of schedules built between two checks of memory usage.
const RANKS_PER_MEMORY_CHECK: usize = 256;

fn make_step_limit_error() -> Error {
    anyhow!("the schedules exceed the simulator's limit of {MAX_STEPS} steps")
}

/// The schedules of one call, and how ranks execute them.
struct RankProgram<F> {
    build_schedule: F,
    starts_early: bool,
    sleeps: bool,
}

impl MachineModel {
    /// Rejects a layout that exceeds the machine's size or the simulator's limits.
    pub fn check_layout(&self, layout: LayoutSize) -> Result<()> {
        let max_node_count = self.max_node_count();
        ensure!(
            (1..=max_node_count).contains(&(layout.node_count as usize)),
            "the simulated site takes jobs of 1 to {max_node_count} nodes, not {}",
            layout.node_count
        );
        ensure!(
            layout.rank_count as usize <= MAX_RANKS,
            "{layout} exceeds the simulator's limit of {MAX_RANKS} ranks"
        );
        Ok(())
    }

    /// Returns the network of a job on `node_count` nodes. Its hosts are the job's nodes, in order.
    pub fn build_topology(&self, node_count: usize) -> Result<Topology> {
        self.check_layout(LayoutSize::uniform(node_count.try_into()?, 1))?;
        JobNetwork::new(self, node_count)?.build_topology()
    }

    /// Simulates a call whose ranks arrive after `delays` seconds, or simultaneously if `delays` is
    /// empty. An arrival-aware algorithm gets the true arrival times, and its planning takes no
    /// time.
    pub fn simulate_call(
        &self,
        algorithm: &Algorithm,
        call: &Call,
        delays: &[f64],
    ) -> Result<SimulatedTiming> {
        self.simulate_call_with_forest(None, algorithm, call, delays)
    }

    /// Like [`MachineModel::simulate_call`], with a `forest` synthesized for the job's topology.
    pub fn simulate_call_with_forest(
        &self,
        forest: Option<&Arc<Forest>>,
        algorithm: &Algorithm,
        call: &Call,
        delays: &[f64],
    ) -> Result<SimulatedTiming> {
        self.check_layout(call.layout.size())?;
        let mut network = JobNetwork::new(self, call.layout.node_count())?;
        let mut context = PlanningContext::default();
        match (algorithm.family().required_context, forest) {
            (RequiredContext::Arrivals, _) if !delays.is_empty() => {
                let message_cost = self.estimate_message_cost(&network, call)?;
                let estimates =
                    ArrivalEstimates::new(call.collective, call.bytes(), delays, message_cost);
                context.arrivals = Some(estimates);
            }
            (RequiredContext::Forest, Some(forest)) => {
                let get_host_name = |rank| network.get_host_name(call.layout.node_of(rank));
                context.forest = forest.map_to_ranks(
                    &(0..call.rank_count())
                        .map(get_host_name)
                        .collect::<Vec<_>>(),
                );
            }
            _ => {}
        }
        ensure!(
            algorithm.is_applicable(call, &context),
            "`{algorithm}` does not apply to this call"
        );
        if let Some(mapped_forest) = &context.forest {
            let style = forest::get_tree_style(algorithm);
            network.set_static_routes(mapped_forest.list_routes(
                style,
                call.collective,
                call.root,
            ))?;
        }
        let program = RankProgram {
            build_schedule: |rank| algorithm.build_schedule(&Call { rank, ..*call }, &context),
            starts_early: algorithm.family().has_pre_arrival_steps,
            sleeps: algorithm.wait_mode() == WaitMode::Sleep,
        };
        self.simulate_program(&network, call, delays, &program)
    }

    fn simulate_program(
        &self,
        network: &JobNetwork,
        call: &Call,
        delays: &[f64],
        program: &RankProgram<impl Fn(usize) -> Schedule>,
    ) -> Result<SimulatedTiming> {
        let rank_count = call.rank_count();
        // Roots and leaders may have far more steps than other ranks, so take the minimum of three.
        let count_steps = |limit, rank| (program.build_schedule)(rank).take(limit).count();
        let sample_ranks = [rank_count - 1, rank_count / 2, rank_count / 3];
        let typical_step_count = sample_ranks
            .into_iter()
            .fold(MAX_STEPS / rank_count + 1, count_steps);
        ensure!(
            typical_step_count * rank_count <= MAX_STEPS,
            make_step_limit_error()
        );
        let estimates = sample_ranks.map(|rank| {
            simulation::estimate_memory_bytes((program.build_schedule)(rank), rank_count)
        });
        memory::check_estimate(estimates.into_iter().min().unwrap_or(0))?;
        let mut monitor = MemoryMonitor::default();
        let build_rank = |rank: usize| {
            if (rank + 1).is_multiple_of(RANKS_PER_MEMORY_CHECK) {
                monitor.check_usage(0)?;
            }
            let arrival = round_to_ticks(delays.get(rank).unwrap_or(&0.0) * TICKS_PER_SECOND);
            let starts_early = program.starts_early
                && (program.build_schedule)(rank).any(|step| step == Step::Arrive);
            let schedule = (program.build_schedule)(rank);
            let state = RankState::new(schedule.limits().window, arrival, starts_early);
            Ok((state, StepReader::new(schedule)))
        };
        let fabric = Fabric::new(network, &self.node, call, program.sleeps);
        let eager_bytes = self.network.eager_limit.unwrap_or_default().0 as u64;
        let mut simulation = Simulation::new(
            (0..rank_count).map(build_rank).collect::<Result<_>>()?,
            typical_step_count,
            MessageTransport::new(fabric, eager_bytes / call.element_bytes as u64),
            CpuCosts::new(&self.node, call.element_bytes),
        )?;
        simulation.run()?;
        Ok(SimulatedTiming::from_simulation(
            &simulation,
            self,
            call,
            program.sleeps,
        ))
    }

    /// The alpha-beta cost of a message from the first to the last node, or within a single node.
    fn estimate_message_cost(
        &self,
        network: &JobNetwork,
        call: &Call,
    ) -> Result<arrival::MessageCost> {
        let (latency, bandwidth) = if call.layout.node_count() > 1 {
            let mut route = NetworkRoute::default();
            network.find_route(0, call.layout.node_count() - 1, &mut route)?;
            let bandwidths =
                (route.links.iter()).map(|&(link, _)| network.get_link_properties(link).bandwidth);
            let latency = route.latency + 2.0 * self.node.overhead.0;
            (latency, bandwidths.fold(f64::INFINITY, f64::min))
        } else {
            (self.node.latency.0, self.node.bandwidth.0)
        };
        let reduce_bandwidth =
            (self.node.reduce_bandwidth).filter(|_| call.collective.is_reduction());
        let seconds_per_byte = 1.0 / bandwidth + reduce_bandwidth.map_or(0.0, |rate| 1.0 / rate.0);
        Ok(arrival::MessageCost::new(latency, seconds_per_byte))
    }
}
