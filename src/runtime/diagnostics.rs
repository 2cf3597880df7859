//! Prints the runtime's messages.

use std::io::{self, Write};

/// Writes a line to standard error with a single write, ignoring a closed stream.
pub fn print_diagnostic(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("colltune: {message}\n").as_bytes());
}
