//! Deserializers for suite values: lists, geometric ranges, layouts, durations and fractions.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{self, IntoDeserializer, Visitor};
use serde::{Deserialize, Deserializer};

use crate::collectives::layout::LayoutSize;
use crate::util::toml_document::deserialize_scalar;
use crate::util::units;

const MAX_RANKS: u64 = 1 << 22;
const MAX_RANGE_STEPS: usize = 10_000;

/// An element type of a list-valued key.
pub trait ListItem: Sized {
    fn parse(text: &str) -> Result<Self>;

    /// Expands an inline table, such as a range, into items.
    fn from_table<'de, D: Deserializer<'de>>(_: D) -> Result<Vec<Self>, D::Error> {
        Err(de::Error::custom("expected a list in square brackets"))
    }
}

/// Deserializes a non-empty list. A single item needs no brackets.
pub fn deserialize_list<'de, D: Deserializer<'de>, T: ListItem>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    deserializer.deserialize_any(ListVisitor(PhantomData))
}

struct ListVisitor<T>(PhantomData<T>);

#[derive(Deserialize)]
#[serde(transparent, bound = "T: ListItem")]
struct NestedList<T>(#[serde(deserialize_with = "deserialize_list")] Vec<T>);

impl<'de, T: ListItem> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an integer, a quoted string, or a list of them")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        let items = Vec::<NestedList<T>>::deserialize(SeqAccessDeserializer::new(items))?;
        if items.is_empty() {
            let message = "the list is empty; omit the key to use its default";
            return Err(de::Error::custom(message));
        }
        Ok(items.into_iter().flat_map(|item| item.0).collect())
    }

    fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
        T::from_table(MapAccessDeserializer::new(table))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![deserialize_scalar(
            text.into_deserializer(),
            T::parse,
        )?])
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Vec<T>, E> {
        self.visit_str(&number.to_string())
    }
}

impl ListItem for String {
    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), "a name cannot be empty");
        Ok(text.to_owned())
    }
}

/// A number of nodes or ranks.
impl ListItem for u32 {
    fn parse(text: &str) -> Result<Self> {
        let count = text.parse().ok();
        count
            .filter(|&count| (1..=MAX_RANKS).contains(&u64::from(count)))
            .with_context(|| format!("`{text}` is not an integer from 1 to {MAX_RANKS}"))
    }

    fn from_table<'de, D: Deserializer<'de>>(table: D) -> Result<Vec<Self>, D::Error> {
        deserialize_range(table)
    }
}

/// A size in bytes.
impl ListItem for u64 {
    fn parse(text: &str) -> Result<Self> {
        units::parse_bytes(text)
    }

    fn from_table<'de, D: Deserializer<'de>>(table: D) -> Result<Vec<Self>, D::Error> {
        deserialize_range(table)
    }
}

impl ListItem for LayoutSize {
    fn parse(text: &str) -> Result<Self> {
        let Some((nodes, per_node)) = text.split_once(['x', 'X']) else {
            bail!("`{text}` is not a layout; write nodes and ranks per node, such as \"4x8\"");
        };
        make_layout_size(
            u32::parse(nodes.trim())?,
            u32::parse(per_node.trim())?,
            None,
        )
    }

    fn from_table<'de, D: Deserializer<'de>>(table: D) -> Result<Vec<Self>, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct LayoutTable {
            nodes: SingleItem<u32>,
            ranks_per_node: SingleItem<u32>,
            ranks: Option<SingleItem<u32>>,
        }
        let keys = LayoutTable::deserialize(table)?;
        let layout = make_layout_size(
            keys.nodes.0,
            keys.ranks_per_node.0,
            keys.ranks.map(|item| item.0),
        );
        Ok(vec![layout.map_err(de::Error::custom)?])
    }
}

pub fn make_layout_size(
    node_count: u32,
    ranks_per_node: u32,
    rank_count: Option<u32>,
) -> Result<LayoutSize> {
    let max_ranks = u64::from(node_count) * u64::from(ranks_per_node);
    ensure!(
        max_ranks <= MAX_RANKS,
        "{node_count} nodes of {ranks_per_node} ranks exceed the limit of {MAX_RANKS} ranks"
    );
    let (min_ranks, max_ranks) = (ranks_per_node + node_count - 1, max_ranks as u32);
    let rank_count = rank_count.unwrap_or(max_ranks);
    ensure!(
        (min_ranks..=max_ranks).contains(&rank_count),
        "nodes = {node_count} with ranks_per_node = {ranks_per_node} allows {min_ranks} to {max_ranks} ranks, not {rank_count}"
    );
    Ok(LayoutSize {
        node_count,
        ranks_per_node,
        rank_count,
    })
}

#[derive(Deserialize)]
#[serde(transparent, bound = "T: ListItem")]
struct SingleItem<T>(#[serde(deserialize_with = "deserialize_item")] T);

fn deserialize_item<'de, D: Deserializer<'de>, T: ListItem>(
    deserializer: D,
) -> Result<T, D::Error> {
    deserialize_scalar(deserializer, T::parse)
}

/// Reads `{ from, to, factor }`.
fn deserialize_range<'de, D: Deserializer<'de>, T>(table: D) -> Result<Vec<T>, D::Error>
where
    T: ListItem + Into<u64> + TryFrom<u64>,
{
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, bound = "T: ListItem")]
    struct RangeTable<T> {
        from: SingleItem<T>,
        to: SingleItem<T>,
        factor: Option<f64>,
    }
    let RangeTable::<T> { from, to, factor } = RangeTable::deserialize(table)?;
    let steps = expand_geometric_range(from.0.into(), to.0.into(), factor.unwrap_or(2.0));
    let steps = steps.map_err(de::Error::custom)?.into_iter();
    Ok(steps.filter_map(|step| step.try_into().ok()).collect())
}

/// Returns `from` times successive powers of `factor`, ending with `to`.
fn expand_geometric_range(from: u64, to: u64, factor: f64) -> Result<Vec<u64>> {
    ensure!(from > 0, "a range cannot start from 0");
    ensure!(from <= to, "`from` is larger than `to`");
    ensure!(factor > 1.0, "`factor` must be more than 1");
    let steps = std::iter::successors(Some(from as f64), |step| Some(step * factor));
    let steps = steps.map(|step| step.round() as u64);
    let mut steps: Vec<_> = steps
        .take_while(|&step| step < to)
        .take(MAX_RANGE_STEPS)
        .collect();
    ensure!(
        steps.len() < MAX_RANGE_STEPS,
        "the range has more than {MAX_RANGE_STEPS} steps; increase `factor`"
    );
    steps.push(to);
    steps.dedup();
    Ok(steps)
}

/// Deserializes a positive duration.
pub fn deserialize_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    deserialize_scalar(deserializer, |text| {
        let time = units::parse_duration(text)?;
        let year = Duration::from_secs(365 * 86400);
        ensure!(
            !time.is_zero() && time <= year,
            "the duration `{text}` must be greater than 0 and at most one year"
        );
        Ok(Some(time))
    })
}

pub fn deserialize_bandwidth<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_scalar(deserializer, units::parse_bandwidth).map(Some)
}

/// Reads `"2%"` or `0.02`.
pub fn deserialize_fraction<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_scalar(deserializer, |text| {
        let (number, divisor) = text
            .strip_suffix('%')
            .map_or((text, 1.0), |number| (number, 100.0));
        let fraction = number.trim().parse().map(|number: f64| number / divisor);
        let fraction = fraction.ok().filter(|value| *value > 0.0 && *value < 1.0);
        let message = || format!("`{text}` is not between 0 and 1; write \"2%\" or 0.02");
        fraction.with_context(message).map(Some)
    })
}

pub fn deserialize_repetitions<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u32>, D::Error> {
    deserialize_item(deserializer).map(Some)
}
