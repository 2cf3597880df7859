//! Splits benchmark output into lines, and removes ANSI color codes, timestamps and launcher rank
//! labels.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex_lite::Regex;

#[derive(Clone, Copy)]
pub struct OutputLine<'a> {
    pub number: usize,
    pub text: &'a str,
    /// False for a last line without a terminator, as a killed job leaves.
    pub is_terminated: bool,
}

impl<'a> OutputLine<'a> {
    /// Returns the tokens after a leading `#`, or none if the line is not a comment.
    pub fn split_comment(&self) -> Vec<&'a str> {
        let comment = self.text.strip_prefix('#').unwrap_or_default();
        comment.split_whitespace().collect()
    }

    /// Formats the warning for a skipped table that starts at this line.
    pub fn describe_skipped_table(&self, reason: &str) -> String {
        let title: String = self.text.chars().take(80).collect();
        format!("line {}: {title:?} is skipped, since {reason}", self.number)
    }

    /// Formats the warning for an incomplete row.
    pub fn format_skip_warning(&self) -> String {
        let start: String = self.text.chars().take(40).collect();
        format!(
            "line {} is an incomplete row and is skipped: {start:?}",
            self.number
        )
    }
}

/// Removes color codes and launcher labels, and replaces non-ASCII whitespace (as in text pasted
/// from a web page) with spaces.
pub fn strip_decorations(text: &str) -> String {
    let text =
        console::strip_ansi_codes(text).replace(|c: char| c.is_whitespace() && !c.is_ascii(), " ");
    text.split_inclusive(get_separator(&text))
        .map(remove_labels)
        .collect()
}

fn get_separator(text: &str) -> char {
    if text.contains('\n') { '\n' } else { '\r' }
}

/// Open MPI and Hydra label every write, so a line that was flushed in parts has several labels.
fn remove_labels(line: &str) -> Cow<'_, str> {
    fn compile(pattern: &str) -> Regex {
        Regex::new(pattern).expect("the pattern is valid")
    }
    /// An optional `ctime` timestamp, bracketed fields such as the job and rank, and the stream.
    static OPEN_MPI: LazyLock<Regex> = LazyLock::new(|| {
        compile(r"([A-Z][a-z]{2} [A-Z][a-z]{2} +\d+ [\d:]{8} \d{4})?(\[[^\[\]]*\])* ?<stdout>:")
    });
    /// A log collector's ISO 8601 timestamp; then the label of Hydra, of Slurm (with a heterogeneous
    /// job's component) or of PALS (with the host).
    static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
        compile(
            r"^[ \t]*(\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S* )?((\[\d+\] )|([A-Za-z][\w.-]* +)?\d+: )?",
        )
    });
    if line.contains("<stdout>:") {
        return OPEN_MPI.replace_all(line, "");
    }
    let Some(prefix) = PREFIX.captures(line) else {
        return line.into();
    };
    let rest = &line[prefix[0].len()..];
    let Some(hydra_label) = prefix.get(3).map(|label| label.as_str()) else {
        return rest.into();
    };
    // NCCL's messages have a device index in the same form.
    let restore_nccl_label = |part: &str| match part.starts_with("NCCL ") {
        true => format!("{hydra_label}{part}"),
        false => part.to_owned(),
    };
    rest.split(hydra_label).map(restore_nccl_label).collect()
}

/// Returns the non-blank lines, trimmed.
pub fn split_lines(text: &str) -> Vec<OutputLine<'_>> {
    let separator = get_separator(text);
    let numbered =
        (text.split_inclusive(separator).zip(1..)).map(|(raw_line, number)| OutputLine {
            number,
            text: raw_line.trim(),
            is_terminated: raw_line.ends_with(separator),
        });
    numbered.filter(|line| !line.text.is_empty()).collect()
}
