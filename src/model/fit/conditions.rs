//! Measurement conditions and `--where` filters. Rows are compared only if all conditions are
//! equal.

use std::str::FromStr;

use anyhow::{Context, Error, Result};
use strum::{Display, IntoStaticStr, VariantArray};

use crate::collectives::layout::LayoutSize;
use crate::model::results::{Cell, HOST_MEMORY, Row};
use crate::util::suggest;

/// A results column that separates rows into datasets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Condition {
    Arrival,
    Datatype,
    Op,
    Buffers,
    Placement,
    Memory,
    Library,
    Source,
    System,
}

impl Condition {
    /// Conditions that describe the system rather than the call. A table always covers all call
    /// conditions, because one program can use them all, but covers several systems only with
    /// `--across`.
    pub const SYSTEM_CONDITIONS: [Self; 5] = [
        Self::Placement,
        Self::Memory,
        Self::Library,
        Self::Source,
        Self::System,
    ];

    /// Conditions stored in [`Row`] rather than [`Cell`], in variant order.
    pub(super) const ROW_CONDITIONS: [Self; 3] = [Self::Library, Self::Source, Self::System];

    /// Returns the condition's value in `row`; empty if unknown.
    pub(super) fn get_value(self, row: &Row) -> &str {
        let cell = &row.task.cell;
        match self {
            Self::Library => &row.library,
            Self::System => &row.system,
            Self::Source => row.source.into(),
            _ => get_cell_conditions(cell)[self as usize],
        }
    }
}

/// Returns the values of the first six [`Condition`] variants, which are known before measuring.
pub(super) fn get_cell_conditions(cell: &Cell) -> [&str; 6] {
    [
        &cell.arrival,
        &cell.datatype,
        &cell.op,
        &cell.buffers,
        &cell.placement,
        &cell.memory,
    ]
}

/// Builds a cell from `values`, which is indexed by [`Condition`].
pub(super) fn make_cell(
    collective: &str,
    layout: LayoutSize,
    bytes: u64,
    values: &[String],
) -> Cell {
    let value = |condition: Condition| values[condition as usize].clone();
    Cell {
        arrival: value(Condition::Arrival),
        datatype: value(Condition::Datatype),
        op: value(Condition::Op),
        buffers: value(Condition::Buffers),
        placement: value(Condition::Placement),
        memory: value(Condition::Memory),
        ..Cell::new(collective, layout, bytes)
    }
}

/// A `--where` filter, such as `datatype=float`.
#[derive(Clone, Debug)]
pub struct ConditionFilter {
    pub condition: Condition,
    pub value: String,
}

impl ConditionFilter {
    /// A non-reducing collective has no datatype or operator, and matches any filter on those.
    pub(super) fn matches(&self, row: &Row) -> bool {
        let value = self.condition.get_value(row);
        match (self.condition, value) {
            (Condition::Datatype | Condition::Op, "") => true,
            (Condition::Memory, "") if self.value.eq_ignore_ascii_case(HOST_MEMORY) => true,
            _ => value.eq_ignore_ascii_case(&self.value),
        }
    }
}

impl FromStr for ConditionFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (condition, value) =
            (text.split_once('=')).context("expected CONDITION=VALUE, such as `datatype=float`")?;
        Ok(Self {
            condition: suggest::parse_enum_variant("condition", condition)?,
            value: value.trim().to_owned(),
        })
    }
}
