//! Tests of `export` and `verify --export`.

#[cfg(feature = "mpi")]
mod applied_rules;
mod formats;
mod script;
#[cfg(feature = "mpi")]
mod validation;

use colltune::collectives::layout::LayoutSize;
use colltune::collectives::table::{LayoutRules, Rule, Source, Table};

use crate::support::TestDirectory;

/// A collective, its (node count, ranks per node), and its (minimum bytes, ranking) rules.
type RuleSpec<'a> = (&'a str, (u32, u32), &'a [(u64, &'a [&'a str])]);

fn build_table(specs: &[RuleSpec]) -> Table {
    let mut table = Table::new("", Source::Measured);
    for &(collective, (node_count, ranks_per_node), rules) in specs {
        let rules = rules
            .iter()
            .map(|&(min_bytes, ranking)| Rule::new(min_bytes, ranking));
        add_layout_rules(
            &mut table,
            collective,
            LayoutSize::uniform(node_count, ranks_per_node),
            rules.collect(),
        );
    }
    table
}

fn add_layout_rules(
    table: &mut Table,
    collective: &str,
    layout_size: LayoutSize,
    rules: Vec<Rule>,
) {
    let layouts = table.collectives.entry(collective.to_owned()).or_default();
    layouts.push(LayoutRules {
        layout_size,
        is_measured: true,
        rules,
    });
}

/// Creates a test directory that contains `table` as `table.json`.
fn create_table_directory(table: &Table) -> TestDirectory {
    let directory = TestDirectory::default();
    directory.write("table.json", table.to_json().unwrap());
    directory
}
