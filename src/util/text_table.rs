//! Formats borderless tables for terminal output, with columns as wide as their contents.

use std::fmt::{self, Display};

pub use comfy_table::CellAlignment::{Left, Right};
use comfy_table::{CellAlignment, Table, presets};

const COLUMN_GAP: u16 = 2;

/// Displays one newline-terminated line per row. The formatter's width is the indentation, as in
/// `{table:2}`.
pub struct TextTable(Table);

impl TextTable {
    /// Takes each column's title and alignment. There is no header row if all titles are empty.
    pub fn new(columns: &[(&str, CellAlignment)]) -> Self {
        let mut table = Table::new();
        table.load_style(presets::NOTHING);
        table.set_header(columns.iter().map(|(title, _)| title));
        for (column, &(_, alignment)) in table.column_iter_mut().zip(columns) {
            column.set_padding((0, COLUMN_GAP));
            column.set_cell_alignment(alignment);
        }
        Self(table)
    }

    pub fn add_row(&mut self, cells: &[&dyn Display]) {
        self.0.add_row(cells);
    }
}

impl Display for TextTable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let indent = " ".repeat(f.width().unwrap_or(0));
        (self.0.lines())
            .filter(|line| !line.trim().is_empty())
            .try_for_each(|line| writeln!(f, "{indent}{}", line.trim_end()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_fit_their_contents() {
        let format_table = |[first, second]: [&str; 2]| {
            let mut table = TextTable::new(&[(first, Left), (second, Right)]);
            table.add_row(&[&"µs", &1000]);
            table.add_row(&[&"bytes"]);
            format!("{table:1}")
        };
        assert_eq!(
            format_table(["unit", "n"]),
            " unit      n\n µs     1000\n bytes\n"
        );
        assert_eq!(format_table(["", ""]), " µs     1000\n bytes\n");
    }
}
