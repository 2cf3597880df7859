//! The links between ranks: the network's links, and pseudo-links that model each node's memory.

use anyhow::Result;

use super::event_queue::{EventQueue, SimulationEvent, TICKS_PER_SECOND, Ticks, round_to_ticks};
use super::links::LinkState;
use super::model::NodeModel;
use super::network::{JobNetwork, NetworkRoute};
use crate::collectives::schedule::Call;

/// The links from one rank to another.
#[derive(Default)]
pub struct FabricPath {
    /// Each link's index, and its transmission time in ticks per element.
    hops: Vec<(u32, f64)>,
    pub latency: Ticks,
    pub crosses_network: bool,
}

pub struct Fabric<'a> {
    network: &'a JobNetwork,
    node: &'a NodeModel,
    call: &'a Call<'a>,
    /// Added to every message's latency if ranks sleep while they wait.
    wake_up_seconds: f64,
    /// The network's links, then each rank's outgoing and incoming link, then each node's memory.
    links: Vec<LinkState>,
    route: NetworkRoute,
    /// The transmission time, summed over the network's links.
    pub link_busy_ticks: f64,
}

impl<'a> Fabric<'a> {
    pub fn new(network: &'a JobNetwork, node: &'a NodeModel, call: &'a Call, sleeps: bool) -> Self {
        let link_count = network.link_count() + 2 * call.rank_count() + call.layout.node_count();
        Self {
            network,
            node,
            call,
            wake_up_seconds: if sleeps { node.wake_up.0 } else { 0.0 },
            links: vec![LinkState::default(); link_count],
            route: NetworkRoute::default(),
            link_busy_ticks: 0.0,
        }
    }

    /// Fills `path` for a sender and a receiver.
    pub fn find_path(&mut self, ranks: [u32; 2], path: &mut FabricPath) -> Result<()> {
        let [sender, receiver] = ranks.map(|rank| rank as usize);
        let [from, to] = [sender, receiver].map(|rank| self.call.layout.node_of(rank));
        let scaled_element_bytes = self.call.element_bytes as f64 * TICKS_PER_SECOND;
        path.hops.clear();
        path.crosses_network = from != to;
        let mut add_hop = |link: usize, bandwidth: f64| {
            path.hops
                .push((link as u32, scaled_element_bytes / bandwidth));
        };
        let latency = if from != to {
            self.network.find_route(from, to, &mut self.route)?;
            for &(link, fraction) in &self.route.links {
                add_hop(
                    link,
                    self.network.get_link_properties(link).bandwidth / fraction,
                );
            }
            self.route.latency
        } else {
            let first_local_link = self.network.link_count();
            add_hop(first_local_link + 2 * sender, self.node.bandwidth.0);
            add_hop(first_local_link + 2 * receiver + 1, self.node.bandwidth.0);
            if let Some(memory_bandwidth) = self.node.memory_bandwidth {
                add_hop(
                    first_local_link + 2 * self.call.rank_count() + from,
                    memory_bandwidth.0,
                );
            }
            self.node.latency.0
        };
        path.latency = round_to_ticks((latency + self.wake_up_seconds) * TICKS_PER_SECOND);
        Ok(())
    }

    /// Adds a message to all links of its path, and schedules a
    /// [`SimulationEvent::UncontendedFinish`]. For each call of `on_contention` with a message,
    /// [`Fabric::collect_finished`] later reports that message once.
    #[inline]
    pub fn start_transfer(
        &mut self,
        message: u32,
        element_count: u64,
        path: &FabricPath,
        events: &mut EventQueue,
        mut on_contention: impl FnMut(u32),
    ) {
        let mut max_duration = 0;
        for &(link, ticks_per_element) in path.hops.iter().filter(|_| element_count > 0) {
            let exact_ticks = element_count as i64 as f64 * ticks_per_element;
            let duration = round_to_ticks(exact_ticks);
            self.links[link as usize].add_message(
                link,
                message,
                duration,
                events,
                &mut on_contention,
            );
            self.link_busy_ticks += if path.crosses_network {
                exact_ticks
            } else {
                0.0
            };
            max_duration = max_duration.max(duration);
        }
        events.push(
            events.now() + max_duration,
            SimulationEvent::UncontendedFinish { message },
        );
    }

    pub fn collect_finished(
        &mut self,
        link: u32,
        events: &mut EventQueue,
        finished_messages: &mut Vec<u32>,
    ) {
        self.links[link as usize].collect_finished(link, events, finished_messages);
    }
}
