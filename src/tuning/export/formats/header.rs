//! Renders a table as a C header with a selection function, for library authors.

use std::fmt::Write;

use anyhow::Result;
use itertools::Itertools;

use super::RenderedExport;
use crate::tuning::export::Export;

const TEMPLATE: &str = include_str!("header.h");

pub fn render(export: &Export, directory: &str) -> Result<RenderedExport> {
    let (mut names, mut rules, mut layouts) = (String::new(), String::new(), String::new());
    let (mut name_count, mut rule_count) = (0, 0);
    for (collective, collective_layouts) in &export.table.collectives {
        for layout in collective_layouts {
            let (layout_size, is_measured) = (layout.layout_size, u8::from(layout.is_measured));
            writeln!(
                layouts,
                "    {{{}, {}u, {}u, {}u, {is_measured}, {rule_count}, {}}},",
                format_c_string(collective),
                layout_size.node_count,
                layout_size.ranks_per_node,
                layout_size.rank_count,
                layout.rules.len()
            )?;
            rule_count += layout.rules.len();
            for rule in &layout.rules {
                writeln!(rules, "    {{{}ull, {name_count}}},", rule.from_bytes)?;
                let ranking = rule
                    .ranking
                    .iter()
                    .map(|name| format_c_string(name))
                    .join(", ");
                writeln!(names, "    {ranking}, 0,")?;
                name_count += rule.ranking.len() + 1;
            }
        }
    }
    let extrapolation_limit = export.table.extrapolation_limit;
    let text = TEMPLATE
        .replace("@TITLE@", &export.format_title())
        .replace(
            "@REACH_NODES@",
            &extrapolation_limit.node_factor.to_string(),
        )
        .replace(
            "@REACH_RANKS_PER_NODE@",
            &extrapolation_limit.ranks_per_node_factor.to_string(),
        )
        .replace("@RULES@\n", &rules)
        .replace("@NAMES@\n", &names)
        .replace("@LAYOUTS@\n", &layouts);
    let path = format!("{directory}/colltune_table.h");
    let mut rendered = RenderedExport::default();
    rendered.environment.set("COLLTUNE_TABLE_HEADER", &path);
    rendered.file = Some((path.into(), text));
    Ok(rendered)
}

/// Formats `text` as a C string literal, with octal escapes for all special bytes.
fn format_c_string(text: &str) -> String {
    let escaped = text.bytes().map(|byte| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/:=,._- ".contains(&byte) => {
            char::from(byte).to_string()
        }
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{}\"", escaped.collect::<String>())
}
