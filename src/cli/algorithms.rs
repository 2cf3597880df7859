//! `colltune algorithms`: prints the algorithm catalog as text, CSV or Markdown.

use std::collections::HashSet;
use std::io::{self, Write};

use anyhow::Result;
use itertools::Itertools;

use crate::collectives::algorithms::{AlgorithmFamily, RequiredContext, get_catalog};
use crate::collectives::collective::Collective;
use crate::util::text_table::{Left, TextTable};

#[derive(clap::Args)]
pub struct AlgorithmsArgs {
    /// List only these collectives
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    collective: Vec<Collective>,
    /// Print CSV with one row per algorithm
    #[arg(long)]
    csv: bool,
    /// Print Markdown tables
    #[arg(long, conflicts_with = "csv")]
    markdown: bool,
}

pub fn run(args: AlgorithmsArgs) -> Result<()> {
    let families: Vec<_> = (get_catalog().iter())
        .filter(|family| args.collective.is_empty() || args.collective.contains(&family.collective))
        .collect();
    let out = &mut io::stdout().lock();
    if args.csv {
        write_csv(out, &families)
    } else if args.markdown {
        write_markdown(out, &families)
    } else {
        write_text(out, &families)
    }
}

fn write_csv(out: &mut impl Write, families: &[&AlgorithmFamily]) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record([
        "collective",
        "algorithm",
        "parameters",
        "rank_order",
        "needs",
        "summary",
    ])?;
    for family in families {
        writer.write_record([
            family.collective.name(),
            &family.name,
            &format_defaults(family).join(" "),
            format_rank_order(family),
            format_required_context(family),
            family.summary,
        ])?;
    }
    Ok(writer.flush()?)
}

fn write_text(out: &mut impl Write, families: &[&AlgorithmFamily]) -> Result<()> {
    for group in families.chunk_by(|a, b| a.collective == b.collective) {
        let mut table = TextTable::new(&[("", Left); 2]);
        for family in group {
            table.add_row(&[&family.name, &family.summary]);
            let order =
                (format_rank_order(family) == "yes").then(|| "(preserves rank order)".to_owned());
            let details = format_defaults(family).chain(order).join(" ");
            if !details.is_empty() {
                table.add_row(&[&"", &format!("  {details}")]);
            }
        }
        writeln!(out, "{}\n{table:2}", group[0].collective)?;
    }
    writeln!(out, "Parameters (example: torus2d:columns=32:wait=sleep)")?;
    let mut table = TextTable::new(&[("", Left); 2]);
    for (name, description) in describe_parameters(families) {
        table.add_row(&[&name, &description]);
    }
    Ok(write!(out, "{table:2}")?)
}

/// Omits hierarchical families, since each is derived from a listed flat family.
fn write_markdown(out: &mut impl Write, families: &[&AlgorithmFamily]) -> Result<()> {
    for group in families.chunk_by(|a, b| a.collective == b.collective) {
        writeln!(out, "### {}\n", group[0].collective)?;
        writeln!(
            out,
            "| Algorithm | Description | Parameters | Rank order | Requires |"
        )?;
        writeln!(out, "|---|---|---|---|---|")?;
        for family in group
            .iter()
            .filter(|family| family.inter_node_family.is_none())
        {
            let defaults = format_defaults(family)
                .map(|text| format!("`{text}`"))
                .join(" ");
            let name = format!("`{}`", family.name);
            let cells = [
                &name,
                family.summary,
                &defaults,
                format_rank_order(family),
                format_required_context(family),
            ];
            writeln!(out, "| {} |", cells.join(" | "))?;
        }
        writeln!(out)?;
    }
    writeln!(
        out,
        "### Parameters\n\n| Parameter | Description |\n|---|---|"
    )?;
    for (name, description) in describe_parameters(families) {
        writeln!(out, "| `{name}` | {description} |")?;
    }
    Ok(())
}

/// Formats each parameter except `wait` as `name=default`.
fn format_defaults(family: &AlgorithmFamily) -> impl Iterator<Item = String> {
    let parameters = family.specific_parameters().iter();
    parameters
        .map(|parameter| format!("{}={}", parameter.name, parameter.format(parameter.default)))
}

/// Returns each parameter's name and description. If a name has several descriptions, the later
/// ones are prefixed with the first family that uses them.
fn describe_parameters(
    families: &[&AlgorithmFamily],
) -> impl Iterator<Item = (&'static str, String)> {
    let uses = families.iter().flat_map(|family| {
        (family.parameters.iter())
            .map(|parameter| (parameter.name, parameter.describe(), &family.name))
    });
    let mut names = HashSet::new();
    uses.unique_by(|(name, description, _)| (*name, description.clone()))
        .map(|(name, description, family)| match names.insert(name) {
            true => (name, description),
            false => (name, format!("in `{family}`, {description}")),
        })
        .sorted_by_key(|&(name, _)| name)
}

fn format_rank_order(family: &AlgorithmFamily) -> &'static str {
    match (
        family.collective.is_reduction(),
        family.preserves_rank_order(),
    ) {
        (false, _) => "",
        (true, true) => "yes",
        (true, false) => "no",
    }
}

fn format_required_context(family: &AlgorithmFamily) -> &'static str {
    match family.required_context {
        RequiredContext::None => "",
        RequiredContext::Arrivals => "arrivals",
        RequiredContext::Forest => "topology",
    }
}
