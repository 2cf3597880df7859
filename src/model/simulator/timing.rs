//! Computes the times and the energy of a simulated call.

use super::event_queue::{TICKS_PER_SECOND, Ticks};
use super::model::MachineModel;
use super::simulation::{RankState, Simulation};
use crate::collectives::schedule::Call;

/// Times in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SimulatedTiming {
    /// Last finish minus last arrival.
    pub latency: f64,
    /// Last finish minus first arrival.
    pub run_time: f64,
    /// The ranks' mean time in the call.
    pub elapsed: f64,
    /// Joules over `run_time`, summed over all nodes, if the site has a power model.
    pub energy: Option<f64>,
}

impl SimulatedTiming {
    pub(super) fn from_simulation(
        simulation: &Simulation,
        model: &MachineModel,
        call: &Call,
        sleeps: bool,
    ) -> Self {
        let ranks = &simulation.ranks;
        let to_seconds = |time: Ticks| time as f64 / TICKS_PER_SECOND;
        let sum_seconds =
            |time: fn(&RankState) -> Ticks| ranks.iter().map(time).map(to_seconds).sum::<f64>();
        let arrivals = ranks.iter().map(|rank| rank.arrival);
        let end = ranks.iter().filter_map(|rank| rank.finish).max();
        let seconds_since =
            |start: Option<Ticks>| to_seconds(end.unwrap_or(0) - start.unwrap_or(0));
        let run_time = seconds_since(arrivals.clone().min());

        let energy = model.power.as_ref().map(|power| {
            let waiting_power = [power.spinning, power.sleeping][usize::from(sleeps)];
            power.idle.0 * call.layout.node_count() as f64 * run_time
                + power.working.0 * sum_seconds(|rank| rank.busy_ticks)
                + waiting_power.0
                    * sum_seconds(|rank| get_time_in_call(rank).saturating_sub(rank.busy_ticks))
                + power.link.0 * simulation.transport.fabric.link_busy_ticks / TICKS_PER_SECOND
        });
        Self {
            latency: seconds_since(arrivals.max()),
            run_time,
            elapsed: sum_seconds(get_time_in_call) / ranks.len() as f64,
            energy,
        }
    }
}

fn get_time_in_call(rank: &RankState) -> Ticks {
    rank.finish.map_or(0, |finish| finish - rank.arrival)
}
