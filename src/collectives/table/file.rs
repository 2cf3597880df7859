//! Reads, validates and writes `table.json`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::{Map, Value};

use super::{LayoutRules, Table};
use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::collective::normalize_collective_name;
use crate::collectives::layout::LayoutSize;
use crate::util::files;

pub(super) const VERSION: u32 = 1;

impl Table {
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        Self::from_json(&text).with_context(|| format!("{} is not a valid table", path.display()))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::write_atomically(path, self.to_json()?)
    }

    fn from_json(text: &str) -> Result<Self> {
        let mut table: Self = files::parse_versioned(text, VERSION)?;
        ensure!(
            table
                .extrapolation_limit
                .node_factor
                .min(table.extrapolation_limit.ranks_per_node_factor)
                > 0,
            "the factors in `reach` must be at least 1"
        );
        for (name, layouts) in std::mem::take(&mut table.collectives) {
            for layout in &layouts {
                validate_layout_rules(layout)
                    .with_context(|| format!("{name} on {}", layout.layout_size))?;
            }
            if let Some(layout_size) = layouts
                .iter()
                .map(|layout| layout.layout_size)
                .duplicates()
                .next()
            {
                bail!("{name} lists the layout {layout_size} twice");
            }
            let previous = table
                .collectives
                .insert(normalize_collective_name(&name), layouts);
            ensure!(
                previous.is_none(),
                "the table lists the collective {name} twice"
            );
        }
        Ok(table)
    }

    /// Serializes the table with one line per rule.
    pub fn to_json(&self) -> Result<String> {
        let mut text = String::new();
        write_pretty_json(&serde_json::to_value(self)?, 0, &mut text)?;
        Ok(text + "\n")
    }
}

fn validate_layout_rules(layout: &LayoutRules) -> Result<()> {
    let layout_size = layout.layout_size;
    ensure!(
        layout_size
            .node_count
            .min(layout_size.ranks_per_node)
            .min(layout_size.rank_count)
            > 0,
        "`nodes`, `ranks_per_node` and `ranks` must be at least 1"
    );
    LayoutSize::uniform(layout_size.node_count, layout_size.ranks_per_node)
        .with_rank_count(layout_size.rank_count)?;
    let sizes = || layout.rules.iter().map(|rule| rule.from_bytes);
    ensure!(
        sizes().next() == Some(0),
        "the first rule must start from 0 bytes"
    );
    ensure!(
        sizes().tuple_windows().all(|(a, b)| a < b),
        "the rules must be in strictly ascending order of `from_bytes`"
    );
    for rule in &layout.rules {
        let from_bytes = rule.from_bytes;
        ensure!(
            rule.ranking.last().is_some_and(|last| last.is_default()),
            "the ranking from {from_bytes} bytes must end with `{DEFAULT}`"
        );
        ensure!(
            rule.speedups.len() < rule.ranking.len()
                && rule.speedups.iter().all(|&speedup| speedup > 0.0),
            "the rule from {from_bytes} bytes may have one positive speedup for each algorithm before \
             `{DEFAULT}`"
        );
    }
    Ok(())
}

/// Writes indented JSON, keeping any value without nested objects on one line.
fn write_pretty_json(value: &Value, depth: usize, output: &mut String) -> std::fmt::Result {
    let (brackets, items): (_, Vec<_>) = match value {
        Value::Object(fields) if has_nested_objects(fields) => {
            let key = |key: &str| format!("{}: ", Value::from(key));
            (
                ['{', '}'],
                fields
                    .iter()
                    .map(|(name, value)| (key(name), value))
                    .collect(),
            )
        }
        Value::Array(items) if items.iter().any(Value::is_object) => (
            ['[', ']'],
            items.iter().map(|item| (String::new(), item)).collect(),
        ),
        _ => return write!(output, "{value}"),
    };
    output.push(brackets[0]);
    for (index, (key, item)) in items.into_iter().enumerate() {
        let comma = if index > 0 { "," } else { "" };
        write!(output, "{comma}\n{}{key}", "  ".repeat(depth + 1))?;
        write_pretty_json(item, depth + 1, output)?;
    }
    write!(output, "\n{}{}", "  ".repeat(depth), brackets[1])
}

fn has_nested_objects(fields: &Map<String, Value>) -> bool {
    fields.values().any(|value| match value {
        Value::Array(items) => items.iter().any(Value::is_object),
        value => value.is_object(),
    })
}
