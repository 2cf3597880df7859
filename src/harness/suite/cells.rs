//! Expands a suite into cells: the Cartesian product of its lists.

use anyhow::{Result, ensure};
use itertools::{Itertools, iproduct};

use super::{Suite, list_or_default, values, workloads};
use crate::collectives::arrivals::ArrivalPattern;
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::reduction::Datatype;
use crate::model::results::{BALANCED, Cell};

const MAX_CELLS: usize = 200_000;

/// 8 B to 16 MiB.
fn default_message_sizes() -> Vec<u64> {
    (3..=24).map(|power| 1 << power).collect()
}

fn list_or_default_item<T: Clone + Default>(list: &[T]) -> Vec<T> {
    list_or_default(list, &[T::default()])
}

impl Suite {
    /// Lists all cells. `nodes` and `ranks_per_node` are the defaults for the keys of the same
    /// names.
    pub fn list_cells(&self, nodes: &[u32], ranks_per_node: u32) -> Result<Vec<Cell>> {
        let layouts = self.list_layouts(nodes, ranks_per_node)?;
        let arrivals = self.list_arrival_names()?;
        let buffers = list_or_default_item(&self.buffers);
        let mut cells = Vec::new();
        for collective in self.parse_collectives()? {
            let payloads = self.list_payloads(collective)?;
            for (&layout, (bytes, datatype, op), arrival, buffers) in
                iproduct!(&layouts, &payloads, &arrivals, &buffers)
            {
                ensure!(
                    cells.len() < MAX_CELLS,
                    "the suite has more than {MAX_CELLS} cells; shorten its lists"
                );
                cells.push(Cell {
                    subject: collective.into(),
                    layout,
                    bytes: *bytes,
                    arrival: arrival.clone(),
                    datatype: datatype.clone(),
                    op: op.clone(),
                    placement: "block".into(),
                    buffers: buffers.to_string(),
                    memory: String::new(),
                });
            }
        }
        Ok(cells.into_iter().unique().collect())
    }

    /// Whether `cell` has one of the listed values for every key that the suite sets.
    pub fn matches_cell(&self, cell: &Cell) -> bool {
        fn allows_value<T: PartialEq>(list: &[T], value: T) -> bool {
            list.is_empty() || list.contains(&value)
        }
        fn allows_name<T: ToString>(list: &[T], name: &str) -> bool {
            let mut names = list.iter().map(T::to_string);
            list.is_empty()
                || name.is_empty()
                || names.any(|listed| listed.eq_ignore_ascii_case(name))
        }
        let in_grid = self.has_layout_grid()
            && allows_value(&self.nodes, cell.layout.node_count)
            && allows_value(&self.ranks_per_node, cell.layout.ranks_per_node);
        (in_grid || self.layouts.contains(&cell.layout))
            && allows_value(&self.bytes, cell.bytes)
            && allows_name(&self.collectives, cell.subject.name())
            && allows_name(&self.arrivals, &cell.arrival)
            && allows_name(&self.datatype, &cell.datatype)
            && allows_name(&self.op, &cell.op)
            && allows_name(&self.buffers, &cell.buffers)
    }

    /// Whether the layouts include the product of `nodes` and `ranks_per_node`. False only if
    /// `layouts` is set and both of those keys are omitted.
    pub fn has_layout_grid(&self) -> bool {
        self.layouts.is_empty() || !self.nodes.is_empty() || !self.ranks_per_node.is_empty()
    }

    pub fn list_layouts(&self, nodes: &[u32], ranks_per_node: u32) -> Result<Vec<LayoutSize>> {
        let mut layouts = self.layouts.clone();
        if self.has_layout_grid() {
            let per_node = list_or_default(&self.ranks_per_node, &[ranks_per_node]);
            let grid = iproduct!(list_or_default(&self.nodes, nodes), per_node);
            for (node_count, per_node) in grid.take(MAX_CELLS + 1) {
                let layout = values::make_layout_size(node_count, per_node, None)
                    .map_err(|error| self.document.make_error_for_key("nodes", "", error))?;
                // Skip single-rank layouts unless the suite sets `nodes` or `workloads`.
                if layout.rank_count > 1 || !self.nodes.is_empty() || !self.workloads.is_empty() {
                    layouts.push(layout);
                }
            }
        }
        ensure!(
            !layouts.is_empty(),
            "a collective needs at least two ranks; increase `nodes` or `ranks_per_node`"
        );
        Ok(layouts.into_iter().sorted().dedup().collect())
    }

    fn parse_collectives(&self) -> Result<Vec<Collective>> {
        if self.collectives.is_empty() && self.workloads.is_empty() {
            return Ok(Collective::ALL.to_vec());
        }
        let parse_collective = |name: &String| {
            name.parse()
                .map_err(|error| self.document.make_error_for_key("collectives", name, error))
        };
        self.collectives.iter().map(parse_collective).collect()
    }

    fn list_arrival_names(&self) -> Result<Vec<String>> {
        if self.arrivals.is_empty() {
            return Ok(vec![BALANCED.into()]);
        }
        let directory = self.document.resolve_path("");
        let expand_arrival = |name: &String| -> Result<Vec<String>> {
            if workloads::is_workload(name) {
                return Ok(self
                    .expand_workload(name)?
                    .iter()
                    .map(ToString::to_string)
                    .collect());
            }
            match ArrivalPattern::parse_relative_to(name, &directory) {
                Ok(pattern) => Ok(vec![pattern.to_string()]),
                Err(error) => Err(self.document.make_error_for_key("arrivals", name, error)),
            }
        };
        self.arrivals
            .iter()
            .map(expand_arrival)
            .flatten_ok()
            .collect()
    }

    /// Lists (bytes, datatype, op). The last two are empty for collectives without a reduction.
    fn list_payloads(&self, collective: Collective) -> Result<Vec<(u64, String, String)>> {
        let sizes = match collective {
            Collective::Barrier => vec![0],
            _ if self.bytes.is_empty() => default_message_sizes(),
            _ => self.bytes.iter().copied().sorted().collect(),
        };
        if !collective.is_reduction() {
            let make_payload = |bytes| (bytes, String::new(), String::new());
            return Ok(sizes.into_iter().map(make_payload).collect());
        }
        let mut payloads = Vec::new();
        for (datatype, op) in iproduct!(
            list_or_default_item(&self.datatype),
            list_or_default_item(&self.op)
        ) {
            if !op.supports_datatype(datatype) {
                let cause = format!("MPI does not define `{op}` on `{datatype}`");
                return Err(self
                    .document
                    .make_error_for_key("op", &op.to_string(), cause));
            }
            let make_payload = |&bytes| {
                (
                    round_up_to_elements(bytes, datatype),
                    datatype.to_string(),
                    op.to_string(),
                )
            };
            payloads.extend(sizes.iter().map(make_payload));
        }
        Ok(payloads)
    }
}

fn round_up_to_elements(bytes: u64, datatype: Datatype) -> u64 {
    bytes.next_multiple_of(datatype.size_bytes() as u64)
}
