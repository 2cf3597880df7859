//! Parses JSON topologies: `{"compute": [...], "switches": [...], "links": [[from, to, bandwidth],
//! ...]}`.

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::Value;

use super::{Topology, TopologyLink, check_size, parse_bandwidth};
use crate::util::{suggest, units};

/// Unknown keys, such as a name or a comment, are ignored.
#[derive(Deserialize)]
#[serde(expecting = "an object with `compute`, `switches` and `links`")]
struct JsonTopology {
    compute: Vec<Value>,
    #[serde(default)]
    switches: Vec<Value>,
    links: Vec<Vec<Value>>,
}

pub fn parse(text: &str) -> Result<Topology> {
    let file: JsonTopology = serde_json::from_str(text)?;
    check_size(file.compute.len() + file.switches.len(), file.links.len())?;
    let parse_names = |list: &[Value]| list.iter().map(parse_scalar).collect::<Result<Vec<_>>>();
    let compute = parse_names(&file.compute).context("in `compute`")?;
    let switches = parse_names(&file.switches).context("in `switches`")?;
    let node_indices: FxHashMap<&String, usize> =
        compute.iter().chain(&switches).zip(0..).collect();
    let links = file.links.iter().zip(1..).map(|(fields, link_number)| {
        parse_link(fields, &node_indices)
            .with_context(|| format!("link {link_number}, [{}]", fields.iter().format(", ")))
    });
    let links = links.collect::<Result<_>>()?;
    Topology::new(compute, switches, links)
}

fn parse_link(fields: &[Value], node_indices: &FxHashMap<&String, usize>) -> Result<TopologyLink> {
    let (from, to, bandwidth, latency) = match fields {
        [from, to, bandwidth] | [from, to, bandwidth, Value::Null] => (from, to, bandwidth, None),
        [from, to, bandwidth, latency] => (from, to, bandwidth, Some(latency)),
        _ => bail!("a link is [from, to, bandwidth] or [from, to, bandwidth, latency]"),
    };
    let find_node = |name| {
        let name = parse_scalar(name)?;
        (node_indices.get(&name).copied())
            .ok_or_else(|| suggest::make_unknown_name_error("node", &name, node_indices.keys()))
    };
    Ok(TopologyLink {
        from: find_node(from)?,
        to: find_node(to)?,
        bandwidth: parse_bandwidth(&parse_scalar(bandwidth)?)?,
        latency: (latency.map(|time| units::parse_seconds(&parse_scalar(time)?))).transpose()?,
    })
}

fn parse_scalar(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Number(number) => Ok(number.to_string()),
        _ => bail!("expected text or a number, not `{value}`"),
    }
}
