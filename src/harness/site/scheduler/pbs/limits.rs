//! Queries PBS for queue limits and node sizes. Sites may hide these from users, so query errors
//! are ignored; `qsub` enforces the limits anyway.

use itertools::Itertools;
use serde_json::Value;

use super::{Attributes, parse_records};
use crate::harness::launch::NodeResources;
use crate::harness::site::scheduler::interface::{capture_stdout, get_user_name, parse_walltime};
use crate::harness::site::scheduler::limits::{QueueLimits, ResourceRange, SchedulerLimits};

/// Aggregate limits per user, group or project, which also bound a single job.
const ENTITY_LIMITS: [&str; 3] = ["max_queued_res", "queued_jobs_threshold_res", "max_run_res"];

pub fn query_limits(queue: Option<&str>, is_torque: bool) -> SchedulerLimits {
    let reader = QueueReader {
        server: query_attributes(&["-B", "-f"]),
        user: get_user_name().unwrap_or_default(),
        is_torque,
    };
    let nodes = query_nodes(is_torque);
    let mut common = QueueLimits::default();
    let node_count = (!nodes.is_empty()).then_some(nodes.len() as u64);
    (common.nodes).lower_max(node_count, "the nodes that pbsnodes lists");

    let name = queue.or(reader.server.get("default_queue").map(String::as_str));
    let attributes = (name.map(|name| query_attributes(&["-Q", "-f", name]))).unwrap_or_default();
    let type_counts = nodes
        .iter()
        .counts_by(|node| (node.cpu_count, node.memory_bytes));
    let cpu_counts = nodes.iter().counts_by(|node| node.cpu_count);
    let get_frequency = |node: &NodeResources| {
        let node_type = (node.cpu_count, node.memory_bytes);
        (
            cpu_counts[&node.cpu_count],
            type_counts[&node_type],
            node_type,
        )
    };
    let memories = nodes.iter().map(|node| node.memory_bytes);
    SchedulerLimits {
        destinations: reader.list_destinations(&[name.unwrap_or_default()], &attributes, common),
        routing_queue: (name.filter(|_| attributes.contains_key("route_destinations")))
            .map(String::from),
        node: (nodes.iter().copied().max_by_key(get_frequency)).unwrap_or_default(),
        smallest_memory_bytes: memories.min().flatten(),
    }
}

fn query_attributes(arguments: &[&str]) -> Attributes {
    let text = capture_stdout("qstat", arguments).unwrap_or_default();
    parse_records(&text)
        .into_iter()
        .next()
        .unwrap_or_default()
        .1
}

struct QueueReader {
    server: Attributes,
    user: String,
    is_torque: bool,
}

impl QueueReader {
    /// Returns the limits of each execution queue reachable from the last queue of `route`, whose
    /// attributes are `attributes`.
    fn list_destinations(
        &self,
        route: &[&str],
        attributes: &Attributes,
        mut limits: QueueLimits,
    ) -> Vec<QueueLimits> {
        let name = route[route.len() - 1];
        self.apply_queue(name, attributes, &mut limits);
        let names = attributes.get("route_destinations").into_iter();
        let names = names.flat_map(|list| list.split(',')).map(str::trim);
        let mut destinations = Vec::new();
        for next in names.filter(|next| !route.contains(next)) {
            let attributes = query_attributes(&["-Q", "-f", next]);
            if self.is_usable(&attributes) {
                let route = [route, &[next]].concat();
                destinations.extend(self.list_destinations(&route, &attributes, limits.clone()));
            }
        }
        if destinations.is_empty() {
            destinations.push(limits);
        }
        destinations
    }

    /// Whether the queue is enabled and its `acl_users` may admit this user.
    fn is_usable(&self, queue: &Attributes) -> bool {
        let has_value = |name, value| {
            (queue.get(name)).is_some_and(|actual| actual.eq_ignore_ascii_case(value))
        };
        let may_admit = |entry: &str| {
            let name = entry.trim().split('@').next().unwrap_or_default();
            ["", "*", &self.user].contains(&name.trim_start_matches('+'))
        };
        let is_listed = (queue.get("acl_users")).is_none_or(|list| list.split(',').any(may_admit));
        !has_value("enabled", "false") && (is_listed || !has_value("acl_user_enable", "true"))
    }

    fn apply_queue(&self, name: &str, queue: &Attributes, limits: &mut QueueLimits) {
        let owners = [
            (queue, format!("queue {name}")),
            (&self.server, "the server".into()),
        ];
        let apply = |interval: &mut ResourceRange,
                     resource: &str,
                     parse: fn(&str) -> Option<u64>| {
            // The server's value applies only if the queue has none.
            let find_limit = |kind: &str| {
                let key = format!("{kind}.{resource}");
                owners.iter().find_map(|(attributes, owner)| {
                    Some((parse(attributes.get(&key)?), format!("{key} of {owner}")))
                })
            };
            interval.raise_min(find_limit("resources_min").and_then(|limit| limit.0));
            if let Some((max, setting)) = find_limit("resources_max") {
                interval.lower_max(max, &setting);
            }
            for (kind, (attributes, owner)) in ENTITY_LIMITS.iter().cartesian_product(&owners) {
                let key = format!("{kind}.{resource}");
                let list = attributes.get(&key).map_or("", String::as_str);
                let values = select_entity_limits(list, &self.user).into_iter();
                interval.lower_max(values.filter_map(parse).min(), &format!("{key} of {owner}"));
            }
        };
        let parse_count = |text: &str| text.parse().ok();
        apply(&mut limits.nodes, "nodect", parse_count);
        apply(&mut limits.seconds, "walltime", |text| {
            Some(parse_walltime(text)?.as_secs())
        });
        if self.is_torque {
            apply(&mut limits.cpus, "procct", parse_count);
        } else {
            apply(&mut limits.cpus, "ncpus", parse_count);
            apply(&mut limits.cpus, "mpiprocs", parse_count);
            apply(&mut limits.memory_bytes, "mem", parse_size);
        }
    }
}

/// Returns the values of a list such as `[u:PBS_GENERIC=2],[u:ann=8]` that are certain to apply to
/// `user`. A named entity's limit overrides the generic one, and the job's group and project are
/// unknown.
fn select_entity_limits<'a>(list: &'a str, user: &str) -> Vec<&'a str> {
    let entries = list.split(',').filter_map(|entry| {
        let (entity, value) = entry.trim_matches([' ', '"', '[', ']']).split_once('=')?;
        let (kind, name) = entity.split_once(':')?;
        Some((kind.trim(), (name.trim(), value.trim())))
    });
    let select = |(kind, entries): (&str, Vec<(&str, &'a str)>)| {
        let find = |name| Some(entries.iter().find(|entry| entry.0 == name)?.1);
        match kind {
            "o" => find("PBS_ALL"),
            "u" => find(user).or(find("PBS_GENERIC")),
            _ => find("PBS_GENERIC").filter(|_| entries.len() == 1),
        }
    };
    let by_kind = entries.into_group_map().into_iter();
    by_kind.filter_map(select).collect()
}

fn query_nodes(is_torque: bool) -> Vec<NodeResources> {
    // Torque has no JSON output, and some PBS releases print invalid JSON.
    let vnodes = ((!is_torque).then(query_vnodes_as_json).flatten())
        .unwrap_or_else(|| parse_records(&capture_stdout("pbsnodes", &["-a"]).unwrap_or_default()));
    // A host may be split into several vnodes.
    let hosts = (vnodes.iter())
        .map(|(name, vnode)| (vnode.get("resources_available.host").unwrap_or(name), vnode))
        .into_group_map();
    let sum_vnodes = |vnodes: Vec<&Attributes>| {
        let get_values = |key: &'static str| vnodes.iter().filter_map(move |vnode| vnode.get(key));
        let cpus = get_values("resources_available.ncpus").chain(get_values("np"));
        let cpus: u32 = cpus.filter_map(|text| text.parse::<u32>().ok()).sum();
        let sizes = get_values("resources_available.mem").filter_map(|text| parse_size(text));
        (cpus > 0).then(|| NodeResources {
            core_count: Some(cpus),
            cpu_count: Some(cpus),
            memory_bytes: Some(sizes.sum()).filter(|&bytes| bytes > 0),
        })
    };
    hosts.into_values().filter_map(sum_vnodes).collect()
}

/// Returns the available resources of each vnode, with the keys of the plain-text output.
fn query_vnodes_as_json() -> Option<Vec<(String, Attributes)>> {
    let json = capture_stdout("pbsnodes", &["-a", "-F", "json"]).ok()?;
    let json: Value = serde_json::from_str(&json).ok()?;
    let flatten_resource = |(name, value): (&String, &Value)| {
        let text = value.as_str().map_or(value.to_string(), String::from);
        (format!("resources_available.{name}"), text)
    };
    let flatten_vnode = |(name, vnode): (&String, &Value)| {
        let resources = vnode["resources_available"].as_object()?.iter();
        Some((name.clone(), resources.map(flatten_resource).collect()))
    };
    let vnodes = json["nodes"].as_object()?.iter();
    Some(vnodes.filter_map(flatten_vnode).collect())
}

/// PBS's `kb` is 1024 bytes.
fn parse_size(text: &str) -> Option<u64> {
    crate::util::units::parse_bytes(text.trim_end_matches(['b', 'B'])).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn select_entity_limits_prefers_named_entity_to_generic() {
        for (list, expected) in [
            ("[u:PBS_GENERIC=2],[u:bob=8]", &["2"][..]),
            ("[u:PBS_GENERIC=2],[u:ann=8],[o:PBS_ALL=9]", &["8", "9"]),
            ("[g:PBS_GENERIC=2]", &["2"]),
            ("[p:PBS_GENERIC=2],[p:large=8]", &[]),
        ] {
            let mut values = select_entity_limits(list, "ann");
            values.sort_unstable();
            assert_eq!(values, expected, "{list}");
        }
    }
}
