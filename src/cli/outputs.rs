//! Prints a command's summary and the path of its output file.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use crate::util::files::is_stdout;

/// Prints `summary` and `output_path` to stdout. If `output_path` is stdout itself, prints only
/// `summary`, to stderr.
pub fn print_output_summary(output_path: &Path, summary: impl Display) -> io::Result<()> {
    if is_stdout(output_path) {
        return write!(io::stderr(), "{summary}");
    }
    writeln!(io::stdout(), "{summary}Wrote {}", output_path.display())
}
