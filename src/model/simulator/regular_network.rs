//! Builds and routes the parameterized networks: fat tree, torus and dragonfly.
//!
//! Vertices are numbered with the machine's hosts first, then the switches.

use anyhow::{Result, ensure};

use super::graph::{LinkGraph, LinkProperties, Vertex};
use super::network_model::{NetworkModel, NetworkShape};

const DEFAULT_NODES_PER_SWITCH: usize = 16;
const DEFAULT_SWITCHES_PER_GROUP: usize = 8;

/// A [`NetworkShape`] instantiated for a host count.
pub struct RegularNetwork {
    host_count: usize,
    link: LinkProperties,
    uplink: LinkProperties,
    structure: NetworkStructure,
}

enum NetworkStructure {
    /// Each leaf switch is linked to each of `uplink_count` spines. The destination's index modulo
    /// `uplink_count` selects the spine (D-mod-k routing). A single spine models ideal adaptive
    /// routing.
    FatTree {
        hosts_per_switch: usize,
        uplink_count: usize,
    },
    /// Dimension-order routing through hosts, in the shorter direction of each ring.
    Torus { dimensions: Vec<usize> },
    /// Each group is fully connected, and each pair of groups has `uplink_count` links. Routing is
    /// minimal.
    Dragonfly {
        hosts_per_switch: usize,
        switches_per_group: usize,
        uplink_count: usize,
    },
}

impl RegularNetwork {
    pub fn new(shape: NetworkShape, model: &NetworkModel, host_count: usize) -> Result<Self> {
        let link = LinkProperties {
            bandwidth: model.bandwidth.unwrap_or_default().0,
            latency: model.latency.0,
        };
        let mut uplink = LinkProperties {
            bandwidth: model
                .uplink_bandwidth
                .map_or(link.bandwidth, |value| value.0),
            latency: model.uplink_latency.unwrap_or(model.latency).0,
        };
        let hosts_per_switch = model.nodes_per_switch.unwrap_or(DEFAULT_NODES_PER_SWITCH);
        let connect_sites = |site_count| NetworkStructure::Dragonfly {
            hosts_per_switch: host_count.div_ceil(site_count),
            switches_per_group: 1,
            uplink_count: 1,
        };
        let structure = match shape {
            NetworkShape::Switch => connect_sites(1),
            NetworkShape::Sites => connect_sites(model.site_count.unwrap_or(2)),
            NetworkShape::Torus => NetworkStructure::Torus {
                dimensions: (model.dimensions.clone())
                    .unwrap_or_else(|| choose_torus_dimensions(host_count)),
            },
            NetworkShape::FatTree => {
                let uplink_count = model.uplink_count.unwrap_or(1);
                let blocking = model.blocking.map_or(1.0, |value| value.0);
                uplink.bandwidth *= hosts_per_switch as f64 / blocking / uplink_count as f64;
                NetworkStructure::FatTree {
                    hosts_per_switch,
                    uplink_count,
                }
            }
            NetworkShape::Dragonfly => {
                let switches_per_group = model
                    .switches_per_group
                    .unwrap_or(DEFAULT_SWITCHES_PER_GROUP);
                let uplink_count = model.uplink_count.unwrap_or(switches_per_group);
                ensure!(
                    uplink_count <= switches_per_group,
                    "`network.uplinks` is {uplink_count}, but a group has {switches_per_group} switches, and \
                     each has at most one link to another group; increase `uplink_bandwidth` instead"
                );
                NetworkStructure::Dragonfly {
                    hosts_per_switch,
                    switches_per_group,
                    uplink_count,
                }
            }
        };
        Ok(Self {
            host_count,
            link,
            uplink,
            structure,
        })
    }

    /// Builds the links that a job can use. `job_hosts` must be ascending.
    pub fn build_graph(&self, job_hosts: &[Vertex]) -> Result<LinkGraph> {
        let mut graph = LinkGraph::default();
        match self.structure {
            NetworkStructure::Torus { ref dimensions } => {
                for host in 0..self.host_count {
                    for (stride, size) in compute_strides(dimensions).filter(|&(_, size)| size > 1)
                    {
                        graph.add_duplex_link(
                            host,
                            shift_along_dimension(host, stride, size, 1),
                            self.link,
                        )?;
                    }
                }
            }
            NetworkStructure::FatTree {
                hosts_per_switch,
                uplink_count,
            } => {
                let leaves = self.attach_hosts(job_hosts, hosts_per_switch, &mut graph)?;
                if leaves.len() > 1 {
                    for (leaf, spine) in itertools::iproduct!(leaves, 0..uplink_count) {
                        graph.add_duplex_link(
                            self.host_count + leaf,
                            self.get_spine(spine),
                            self.uplink,
                        )?;
                    }
                }
            }
            NetworkStructure::Dragonfly {
                hosts_per_switch,
                switches_per_group,
                uplink_count,
            } => {
                let mut groups = self.attach_hosts(job_hosts, hosts_per_switch, &mut graph)?;
                groups
                    .iter_mut()
                    .for_each(|switch| *switch /= switches_per_group);
                groups.dedup();
                for (index, &group) in groups.iter().enumerate() {
                    let first_switch = self.host_count + group * switches_per_group;
                    for switch in first_switch..first_switch + switches_per_group {
                        (first_switch..switch).try_for_each(|earlier_switch| {
                            graph.add_duplex_link(earlier_switch, switch, self.link)
                        })?;
                    }
                    for (&other_group, uplink) in
                        itertools::iproduct!(&groups[..index], 0..uplink_count)
                    {
                        let [source, destination] = self.get_gateways(
                            [group, other_group],
                            uplink,
                            switches_per_group,
                            uplink_count,
                        );
                        graph.add_duplex_link(source, destination, self.uplink)?;
                    }
                }
            }
        }
        Ok(graph)
    }

    /// Appends the vertices from host `from` to host `to`, inclusive, to `path`.
    pub fn find_route(&self, from: Vertex, to: Vertex, path: &mut Vec<Vertex>) {
        path.push(from);
        match self.structure {
            NetworkStructure::Torus { ref dimensions } => {
                let mut current = from;
                for (stride, size) in compute_strides(dimensions) {
                    let forward_distance =
                        (to / stride % size + size - current / stride % size) % size;
                    let (hop_count, shift) = match 2 * forward_distance <= size {
                        true => (forward_distance, 1),
                        false => (size - forward_distance, size - 1),
                    };
                    for _ in 0..hop_count {
                        current = shift_along_dimension(current, stride, size, shift);
                        path.push(current);
                    }
                }
            }
            NetworkStructure::FatTree {
                hosts_per_switch,
                uplink_count,
            } => {
                let [source_leaf, destination_leaf] =
                    [from, to].map(|host| self.host_count + host / hosts_per_switch);
                if source_leaf != destination_leaf {
                    path.extend([source_leaf, self.get_spine(to % uplink_count)]);
                }
                path.extend([destination_leaf, to]);
            }
            NetworkStructure::Dragonfly {
                hosts_per_switch,
                switches_per_group,
                uplink_count,
            } => {
                let switches = [from, to].map(|host| host / hosts_per_switch);
                let groups = switches.map(|switch| switch / switches_per_group);
                path.push(self.host_count + switches[0]);
                if groups[0] != groups[1] {
                    let uplink = switches[0] % switches_per_group % uplink_count;
                    path.extend(self.get_gateways(
                        groups,
                        uplink,
                        switches_per_group,
                        uplink_count,
                    ));
                }
                path.extend([self.host_count + switches[1], to]);
                path.dedup();
            }
        }
    }

    pub fn get_vertex_name(&self, vertex: Vertex) -> String {
        match (&self.structure, vertex.checked_sub(self.host_count)) {
            (_, None) => format!("node{vertex}"),
            (NetworkStructure::FatTree { .. }, _) if vertex >= self.get_spine(0) => {
                format!("spine{}", vertex - self.get_spine(0))
            }
            (_, Some(switch)) => format!("switch{switch}"),
        }
    }

    /// Links each host to its switch, and returns the indices of those switches.
    fn attach_hosts(
        &self,
        job_hosts: &[Vertex],
        hosts_per_switch: usize,
        graph: &mut LinkGraph,
    ) -> Result<Vec<usize>> {
        let mut switches = Vec::new();
        for &host in job_hosts {
            graph.add_duplex_link(host, self.host_count + host / hosts_per_switch, self.link)?;
            switches.push(host / hosts_per_switch);
        }
        switches.dedup();
        Ok(switches)
    }

    fn get_spine(&self, index: usize) -> Vertex {
        2 * self.host_count + index
    }

    /// The switches at both ends of the link `uplink` between two groups.
    fn get_gateways(
        &self,
        groups: [usize; 2],
        uplink: usize,
        group_size: usize,
        uplink_count: usize,
    ) -> [Vertex; 2] {
        let gateway = |group, other_group| {
            self.host_count
                + group * group_size
                + (other_group * uplink_count + uplink) % group_size
        };
        [gateway(groups[0], groups[1]), gateway(groups[1], groups[0])]
    }
}

/// Each dimension's stride in the host index, and its size.
fn compute_strides(dimensions: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    dimensions.iter().scan(1, |stride, &size| {
        Some((std::mem::replace(stride, *stride * size), size))
    })
}

fn shift_along_dimension(host: Vertex, stride: usize, size: usize, shift: usize) -> Vertex {
    let coordinate = host / stride % size;
    host - coordinate * stride + (coordinate + shift) % size * stride
}

/// Returns the three factors of `host_count` with the minimum sum, in descending order.
fn choose_torus_dimensions(host_count: usize) -> Vec<usize> {
    let small_factors =
        |value: usize| (1..=value.isqrt()).filter(move |&factor| value.is_multiple_of(factor));
    let triples = small_factors(host_count)
        .flat_map(|z| small_factors(host_count / z).map(move |y| vec![host_count / z / y, y, z]));
    (triples.filter(|sizes| sizes[1] >= sizes[2]))
        .min_by_key(|sizes| sizes.iter().sum::<usize>())
        .unwrap_or_default()
}
