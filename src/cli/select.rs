//! `colltune select`: looks up one call, or a CSV file of calls, in a table.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use itertools::Itertools;

use crate::collectives::collective::normalize_collective_name;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Table;
use crate::model::results::{CallColumns, CsvReader, escape_formula};
use crate::util::units;

#[derive(clap::Args)]
pub struct SelectArgs {
    /// A table from `fit` or `tune`
    #[arg(value_name = "TABLE.json")]
    table: PathBuf,
    /// CSV file of calls, with the columns collective, nodes, ranks_per_node, bytes and optionally
    /// ranks
    #[arg(
        long,
        value_name = "QUERIES.csv",
        conflicts_with = "SelectQuery",
        required_unless_present = "SelectQuery"
    )]
    queries: Option<PathBuf>,
    #[command(flatten, next_help_heading = "A single call")]
    call: Option<SelectQuery>,
    /// Explain the lookup and print the full ranking
    #[arg(long, help_heading = None)]
    explain: bool,
}

#[derive(clap::Args)]
#[group(requires_all = ["collective", "nodes"])]
struct SelectQuery {
    /// Collective name, such as allreduce
    #[arg(long, required = false)]
    collective: String,
    /// Number of nodes that the communicator spans
    #[arg(long, required = false, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// Maximum number of ranks on a node [default: --ranks divided by --nodes, or 1]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,
    /// Total number of ranks, if they are not distributed evenly
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    ranks: Option<u32>,
    /// Message size, such as 64KiB; optional for barrier
    #[arg(long, value_parser = units::parse_bytes)]
    bytes: Option<u64>,
}

pub fn run(args: SelectArgs) -> Result<()> {
    let table = Table::read(&args.table)?;
    if table.is_simulated() {
        writeln!(
            io::stderr(),
            "colltune: {} was fitted to simulated results",
            args.table.display()
        )?;
    }
    if let Some(queries) = &args.queries {
        select_for_queries(&table, queries, args.explain)?;
    }
    args.call
        .map_or(Ok(()), |call| select_for_call(&table, &call, args.explain))
}

fn select_for_call(table: &Table, call: &SelectQuery, explain: bool) -> Result<()> {
    let collective = normalize_collective_name(&call.collective);
    ensure!(
        call.bytes.is_some() || collective == "barrier",
        "--bytes is required for every collective except barrier"
    );
    let bytes = call.bytes.unwrap_or(0);
    let ranks_per_node = call
        .ranks_per_node
        .or(call.ranks.map(|rank_count| rank_count.div_ceil(call.nodes)));
    let layout = LayoutSize::uniform(call.nodes, ranks_per_node.unwrap_or(1));
    let layout = call
        .ranks
        .map_or(Ok(layout), |rank_count| layout.with_rank_count(rank_count))?;

    warn_about_unknown_collectives(table, [&collective])?;
    let mut output = io::stdout().lock();
    writeln!(output, "{}", table.select(&collective, layout, bytes))?;
    if explain {
        for reason in table.explain(&collective, layout, bytes) {
            writeln!(output, "  {reason}")?;
        }
    }
    Ok(())
}

/// Warns because a misspelled collective would otherwise silently select `default`.
fn warn_about_unknown_collectives<'a>(
    table: &Table,
    requested: impl IntoIterator<Item = &'a String>,
) -> Result<()> {
    let unknown = requested
        .into_iter()
        .filter(|name| !table.collectives.contains_key(*name));
    let unknown = unknown.map(|name| format!("{name:?}")).join(", ");
    if !unknown.is_empty() {
        let known = table.collectives.keys().join(", ");
        writeln!(
            io::stderr(),
            "colltune: the table has no rules for {unknown}, only for: {known}"
        )?;
    }
    Ok(())
}

/// Prints the queries with their selected algorithms, or nothing if any query is invalid.
fn select_for_queries(table: &Table, queries: &Path, explain: bool) -> Result<()> {
    let mut csv_reader = CsvReader::open(queries, &CallColumns::REQUIRED)?;
    let columns = CallColumns::find(&csv_reader)?;
    let output_columns = if explain {
        &["algorithm", "reason"][..]
    } else {
        &["algorithm"]
    };
    // Replace existing output columns, so that results or earlier output can be used as queries.
    let replaced_columns: Vec<_> = output_columns
        .iter()
        .map(|name| csv_reader.find_column(name))
        .collect::<Result<_>>()?;
    let is_kept = |&index: &usize| {
        !replaced_columns.contains(&Some(index)) && !csv_reader.header()[index].is_empty()
    };
    let kept_columns: Vec<_> = (0..csv_reader.header().len()).filter(is_kept).collect();

    let mut output = csv::Writer::from_writer(Vec::new());
    for &index in &kept_columns {
        output.write_field(&*escape_formula(&csv_reader.header()[index]))?;
    }
    output.write_record(output_columns)?;
    let mut requested = BTreeSet::new();
    while csv_reader.advance()? {
        let (collective, layout, bytes) = columns.read(&csv_reader)?;
        requested.insert(collective.clone());
        for &index in &kept_columns {
            output.write_field(&*escape_formula(&csv_reader.get_text(index)))?;
        }
        output.write_field(&*escape_formula(table.select(&collective, layout, bytes)))?;
        let reason = explain.then(|| table.explain(&collective, layout, bytes).join("; "));
        output.write_record(reason.map(|reason| escape_formula(&reason).into_owned()))?;
    }
    warn_about_unknown_collectives(table, &requested)?;
    Ok(io::stdout().write_all(&output.into_inner()?)?)
}
