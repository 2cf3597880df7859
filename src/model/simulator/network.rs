//! The subnetwork that one job uses, and routing between its nodes.

use std::sync::Arc;

use anyhow::{Context, Result};
use itertools::Itertools;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rustc_hash::FxHashMap;

use super::file_topology::FileTopology;
use super::graph::{LinkGraph, LinkProperties, Vertex};
use super::model::MachineModel;
use super::network_model::{NetworkSource, NodeAllocation};
use super::regular_network::RegularNetwork;
use crate::collectives::topology::{Topology, TopologyLink};

pub struct JobNetwork {
    /// The host of each of the job's nodes.
    hosts: Vec<Vertex>,
    routing: Routing,
    /// For a pair of hosts, the weighted paths that the algorithm specifies.
    static_routes: FxHashMap<[Vertex; 2], Vec<(Vec<Vertex>, f64)>>,
}

enum Routing {
    Regular(RegularNetwork, LinkGraph),
    File(Arc<FileTopology>),
}

/// The links that carry a message between two nodes. Reused to avoid allocations.
#[derive(Default)]
pub struct NetworkRoute {
    /// Each link's index, and the fraction of the message that it carries.
    pub links: Vec<(usize, f64)>,
    /// Seconds.
    pub latency: f64,
    path: Vec<Vertex>,
}

impl JobNetwork {
    /// `node_count` must have passed [`MachineModel::check_layout`].
    pub fn new(model: &MachineModel, node_count: usize) -> Result<Self> {
        let machine_node_count = model.machine_node_count().unwrap_or(node_count);
        let hosts = match model.network.allocation {
            None | Some(NodeAllocation::Packed) => (0..node_count).collect_vec(),
            Some(NodeAllocation::Scattered) => {
                let mut rng = ChaCha8Rng::seed_from_u64(model.network.seed.unwrap_or(0));
                let sampled_hosts =
                    rand::seq::index::sample(&mut rng, machine_node_count, node_count);
                sampled_hosts.into_iter().sorted().collect()
            }
        };
        let routing = match &model.network_source {
            NetworkSource::File(file) => Routing::File(file.clone()),
            NetworkSource::Shape(shape) => {
                let regular = RegularNetwork::new(*shape, &model.network, machine_node_count)?;
                let graph = regular.build_graph(&hosts)?;
                Routing::Regular(regular, graph)
            }
        };
        Ok(Self {
            hosts,
            routing,
            static_routes: FxHashMap::default(),
        })
    }

    pub fn link_count(&self) -> usize {
        self.graph().links.len()
    }

    pub fn get_link_properties(&self, link_index: usize) -> LinkProperties {
        self.graph().links[link_index].2
    }

    pub fn get_host_name(&self, node: usize) -> String {
        self.get_vertex_name(self.hosts[node])
    }

    /// Hosts outside the job may still forward messages, and become switches.
    pub fn build_topology(&self) -> Result<Topology> {
        let vertices = self.list_vertices();
        let indices: FxHashMap<_, _> = vertices.iter().zip(0..).collect();
        let convert_link =
            |(from, to, properties): &(Vertex, Vertex, LinkProperties)| TopologyLink {
                from: indices[from],
                to: indices[to],
                bandwidth: properties.bandwidth.ceil() as u128,
                latency: Some(properties.latency),
            };
        let links = self.graph().links.iter().map(convert_link).collect();
        let mut compute = vertices
            .iter()
            .map(|&vertex| self.get_vertex_name(vertex))
            .collect_vec();
        let switches = compute.split_off(self.hosts.len());
        Topology::new(compute, switches, links)
    }

    /// Distributes the messages between each pair of hosts over that pair's `paths`, in proportion
    /// to their weights. Paths use the names of [`Self::build_topology`].
    pub fn set_static_routes(&mut self, paths: Vec<(Vec<&str>, f64)>) -> Result<()> {
        let vertices = self.list_vertices().into_iter();
        let vertices_by_name: FxHashMap<_, _> = vertices
            .map(|vertex| (self.get_vertex_name(vertex), vertex))
            .collect();
        for (names, weight) in paths {
            let find_vertex = |name: &&str| {
                (vertices_by_name.get(*name).copied())
                    .with_context(|| format!("the site has no host or switch `{name}`"))
            };
            let path: Vec<_> = names.iter().map(find_vertex).try_collect()?;
            if let [from, .., to] = path[..] {
                let pair_paths = self.static_routes.entry([from, to]).or_default();
                pair_paths.push((path, weight));
            }
        }
        Ok(())
    }

    /// Fills `route` for two different nodes.
    pub fn find_route(&self, from: usize, to: usize, route: &mut NetworkRoute) -> Result<()> {
        let [from, to] = [from, to].map(|node| self.hosts[node]);
        route.links.clear();
        if let Some(paths) = self.static_routes.get(&[from, to]) {
            return self.build_multipath_route(paths, route);
        }
        route.path.clear();
        match &self.routing {
            Routing::Regular(regular, _) => regular.find_route(from, to, &mut route.path),
            Routing::File(file) => file.find_route(from, to, &mut route.path)?,
        }
        route.latency = self.append_path_links(&route.path, 1.0, &mut route.links)?;
        Ok(())
    }

    fn build_multipath_route(
        &self,
        paths: &[(Vec<Vertex>, f64)],
        route: &mut NetworkRoute,
    ) -> Result<()> {
        let total_weight: f64 = paths.iter().map(|(_, weight)| weight).sum();
        let mut links = Vec::new();
        route.latency = 0.0;
        for (path, weight) in paths {
            route.latency = (self.append_path_links(path, weight / total_weight, &mut links)?)
                .max(route.latency);
        }
        links.sort_by_key(|&(link_index, _)| link_index);
        let link_groups = links.chunk_by(|left, right| left.0 == right.0);
        (route.links)
            .extend(link_groups.map(|group| (group[0].0, group.iter().map(|entry| entry.1).sum())));
        Ok(())
    }

    /// Returns the path's latency.
    fn append_path_links(
        &self,
        path: &[Vertex],
        fraction: f64,
        links: &mut Vec<(usize, f64)>,
    ) -> Result<f64> {
        let mut latency = 0.0;
        for (&from, &to) in path.iter().tuple_windows() {
            let link_index = self.graph().find_link(from, to).with_context(|| {
                let [from, to] = [from, to].map(|vertex| self.get_vertex_name(vertex));
                format!("the site has no link from `{from}` to `{to}`")
            })?;
            latency += self.get_link_properties(link_index).latency;
            links.push((link_index, fraction));
        }
        Ok(latency)
    }

    fn graph(&self) -> &LinkGraph {
        match &self.routing {
            Routing::Regular(_, graph) => graph,
            Routing::File(file) => &file.graph,
        }
    }

    /// The job's hosts, followed by all other vertices that have a link.
    fn list_vertices(&self) -> Vec<Vertex> {
        let endpoints = (self.graph().links.iter()).flat_map(|&(from, to, _)| [from, to]);
        self.hosts
            .iter()
            .copied()
            .chain(endpoints)
            .unique()
            .collect()
    }

    fn get_vertex_name(&self, vertex: Vertex) -> String {
        match &self.routing {
            Routing::Regular(regular, _) => regular.get_vertex_name(vertex),
            Routing::File(file) => file.get_vertex_name(vertex).to_owned(),
        }
    }
}
