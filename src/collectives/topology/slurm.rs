//! Parses Slurm's `topology.conf` (tree plugin) and the output of `scontrol show topology`.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{GIGABYTE, Topology, TopologyLink, check_size, parse_bandwidth};
use crate::util::hostlist::expand_hosts;
use crate::util::suggest;

/// The error for a switch without a `LinkSpeed` when there is no default bandwidth.
#[derive(Debug)]
pub struct NoLinkSpeed;

impl fmt::Display for NoLinkSpeed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("there is no LinkSpeed, and no link bandwidth was given")
    }
}

impl std::error::Error for NoLinkSpeed {}

/// One `SwitchName=` statement.
struct SwitchDefinition {
    line_number: usize,
    name: String,
    hosts: Vec<String>,
    switches: Vec<String>,
    /// The `Nodes` that `scontrol` prints along with `Switches`: hosts that are not directly
    /// attached.
    descendants: String,
    /// The bandwidth of the cable to each child.
    bandwidth: u128,
}

pub fn parse(text: &str, default_bandwidth: Option<u128>) -> Result<Topology> {
    let mut switches = Vec::new();
    let mut cable_count = 0;
    for (line_number, statement) in split_statements(text) {
        let switch = parse_switch(line_number, &statement, default_bandwidth)
            .with_context(|| format!("line {line_number}"))?;
        cable_count += switch.hosts.len() + switch.switches.len();
        switches.push(switch);
        check_size(switches.len(), 2 * cable_count)?;
    }
    let hosts = switches.iter().flat_map(|switch| &switch.hosts);
    let hosts: Vec<String> = hosts.unique().cloned().collect();
    let names: Vec<String> = switches.iter().map(|switch| switch.name.clone()).collect();
    let host_indices: FxHashMap<&String, usize> = hosts.iter().zip(0..).collect();
    let switch_indices: FxHashMap<&String, usize> = names.iter().zip(hosts.len()..).collect();

    let mut links = Vec::new();
    for (switch, parent) in switches.iter().zip(hosts.len()..) {
        let mut children: Vec<usize> = switch.hosts.iter().map(|host| host_indices[host]).collect();
        for name in &switch.switches {
            let child = (switch_indices.get(name))
                .ok_or_else(|| suggest::make_unknown_name_error("switch", name, &names))
                .with_context(|| format!("line {}", switch.line_number))?;
            children.push(*child);
        }
        for child in children.into_iter().unique() {
            links.extend(
                [(child, parent), (parent, child)].map(|(from, to)| TopologyLink {
                    from,
                    to,
                    bandwidth: switch.bandwidth,
                    latency: None,
                }),
            );
        }
    }
    let switches_by_name = switches
        .iter()
        .map(|switch| (&switch.name, switch))
        .collect();
    for switch in switches
        .iter()
        .filter(|switch| !switch.descendants.is_empty())
    {
        check_descendants(switch, &switches_by_name)
            .with_context(|| format!("line {}", switch.line_number))?;
    }
    Topology::new(hosts, names, links)
}

fn check_descendants(
    root: &SwitchDefinition,
    switches_by_name: &FxHashMap<&String, &SwitchDefinition>,
) -> Result<()> {
    let (mut hosts, mut visited) = (FxHashSet::default(), FxHashSet::default());
    let mut pending = vec![root];
    while let Some(switch) = pending.pop() {
        hosts.extend(&switch.hosts);
        let children = switch.switches.iter().filter(|&name| visited.insert(name));
        pending.extend(children.map(|name| switches_by_name[name]));
    }
    for host in expand_hosts(&root.descendants)? {
        ensure!(
            hosts.contains(&host),
            "`{}` has both `Nodes` and `Switches`, and `{host}` is below none of those switches; \
             Slurm attaches hosts to leaf switches only",
            root.name
        );
    }
    Ok(())
}

/// Reports Slurm's other topology formats by name.
fn reject_other_formats(statement: &str) -> Result<()> {
    let lowercase = statement.trim_start().to_lowercase();
    let starts_with_any =
        |prefixes: &[&str]| prefixes.iter().any(|prefix| lowercase.starts_with(prefix));
    if starts_with_any(&["-", "%yaml", "topology:"]) {
        bail!("Slurm's `topology.yaml` is not read; use the output of `scontrol show topology`");
    }
    for (plugin, keys) in [
        ("block", &["blockname", "blocksize", "aggregatedblock"][..]),
        ("ring", &["ringname"]),
        ("torus", &["torusname"]),
    ] {
        ensure!(
            !starts_with_any(keys),
            "Slurm's {plugin} plugin is not supported, since its file describes no links; give a \
             topology.conf of the tree plugin, or a JSON topology"
        );
    }
    Ok(())
}

/// Yields the non-empty statements and their line numbers, without comments. A trailing backslash
/// continues a line.
fn split_statements(text: &str) -> impl Iterator<Item = (usize, String)> {
    let lines = text.lines().flat_map(|line| line.split('\r')).map(|line| {
        let end = line.find('#').unwrap_or(line.len());
        line[..end].trim_end().to_owned()
    });
    let joined = (1..).zip(lines).coalesce(|mut first, next| {
        if first.1.ends_with('\\') {
            first.1.pop();
            first.1.push_str(&next.1);
            Ok(first)
        } else {
            Err((first, next))
        }
    });
    joined.filter(|(_, statement)| !statement.is_empty())
}

fn parse_switch(
    line_number: usize,
    statement: &str,
    default_bandwidth: Option<u128>,
) -> Result<SwitchDefinition> {
    const KEYS: [&str; 5] = ["SwitchName", "Nodes", "Switches", "LinkSpeed", "Level"];
    reject_other_formats(statement)?;
    let statement = statement.split('=').map(str::trim).join("=");
    let mut values = [None; KEYS.len()];
    for setting in statement.split_whitespace() {
        let (key, value) = (setting.split_once('='))
            .with_context(|| format!("expected KEY=VALUE, as in a topology.conf: `{setting}`"))?;
        let key_index = (KEYS
            .iter()
            .position(|known_key| known_key.eq_ignore_ascii_case(key)))
        .ok_or_else(|| suggest::make_unknown_name_error("key", key, KEYS))?;
        let previous = values[key_index].replace(value.trim_matches('"'));
        ensure!(previous.is_none(), "`{key}` is given twice");
    }
    let [name, hosts, switches, speed, level] = values;
    let switches = expand_hosts(switches.unwrap_or_default())?;
    let (hosts, descendants) = match switches.is_empty() {
        true => (hosts, None),
        false => (None, hosts),
    };
    Ok(SwitchDefinition {
        line_number,
        name: name.context("there is no SwitchName")?.to_owned(),
        hosts: expand_hosts(hosts.unwrap_or_default())?,
        switches,
        descendants: descendants.unwrap_or_default().to_owned(),
        bandwidth: match speed {
            // `scontrol` prints 1 where topology.conf has no LinkSpeed.
            Some("1") if level.is_some() => default_bandwidth.unwrap_or(GIGABYTE),
            Some(speed) => parse_bandwidth(speed)?,
            None => default_bandwidth.ok_or(NoLinkSpeed)?,
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCONTROL_OUTPUT: &str = "\
SwitchName=top Level=2 LinkSpeed=1 Nodes=cpu[1-6] Switches=core
SwitchName=edge1 Level=0 LinkSpeed=1 Nodes=cpu[1-3]
SwitchName=edge2 Level=0 LinkSpeed=1 Nodes=cpu[4-6]
SwitchName=core Level=1 LinkSpeed=1 Nodes=cpu[1-6] Switches=edge[1-2]";

    #[test]
    fn parse_treats_nodes_of_non_leaf_switch_as_descendants() {
        let configuration = "SwitchName=top Switches=core\nSwitchName=edge1 Nodes=cpu[1-3]\n\
                             SwitchName=edge2 Nodes=cpu[4-6]\nSwitchName=core Switches=edge[1-2]";
        let expected = parse(configuration, Some(GIGABYTE)).unwrap();
        let tokens = SCONTROL_OUTPUT.split(' ');
        let without_level = tokens.filter(|token| !token.starts_with("Level")).join(" ");
        assert_eq!(parse(SCONTROL_OUTPUT, None).unwrap(), expected);
        assert_eq!(parse(&without_level, None).unwrap(), expected);
        assert_eq!(
            parse(SCONTROL_OUTPUT, Some(7)).unwrap(),
            parse(configuration, Some(7)).unwrap()
        );
    }

    #[test]
    fn parse_names_unsupported_formats() {
        for (text, expected) in [
            (
                "BlockName=a Nodes=gpu[01-04]",
                "block plugin is not supported",
            ),
            ("# racks\nblocksizes=4,8", "block plugin is not supported"),
            ("RingName=a Nodes=n[1-4]", "ring plugin is not supported"),
            ("---\n- topology: fabric", "`topology.yaml` is not read"),
            ("- topology: fabric", "`topology.yaml` is not read"),
            (
                "SwitchName=a Nodes=n1\nSwitchName=b Nodes=n[1-2] Switches=a",
                "line 2: `b` has both `Nodes` and `Switches`, and `n2`",
            ),
        ] {
            let error = format!("{:#}", parse(text, Some(1)).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
