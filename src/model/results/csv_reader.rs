//! A CSV reader that tolerates spreadsheet output: several delimiters, title rows and empty rows.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use csv::{ByteRecord, ReaderBuilder, Terminator};

use super::formula::unescape_formula;
use super::number::NumberParser;
use crate::util::{files, suggest, units};

const DELIMITERS: [u8; 4] = *b",;\t|";

/// The header must be within this many bytes of the start of the file.
const HEADER_SEARCH_BYTES: u64 = 64 << 10;

/// A comment line appended to the input. It becomes part of a row only if a quote is unclosed.
const SENTINEL_ROW: &[u8] = b"#\0";

const MISSING_VALUE_TOKENS: [&str; 8] = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none"];

/// Reads a CSV file with named columns, one row at a time.
pub struct CsvReader {
    path: PathBuf,
    reader: csv::Reader<Box<dyn Read>>,
    header: Vec<String>,
    record: ByteRecord,
    number_parser: NumberParser,
}

impl CsvReader {
    /// Opens a file. Its header is the first row that names all `required` columns.
    pub fn open(path: &Path, required: &[&str]) -> Result<Self> {
        Self::new(path, files::open_text(path)?, required)
    }

    pub(super) fn new(
        path: &Path,
        mut text: impl Read + 'static,
        required: &[&str],
    ) -> Result<Self> {
        let mut prefix = Vec::new();
        (text.by_ref().take(HEADER_SEARCH_BYTES))
            .read_to_end(&mut prefix)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let has_cr_line_endings = prefix.contains(&b'\r') && !prefix.contains(&b'\n');
        let line_end: &[u8] = if has_cr_line_endings { b"\r" } else { b"\n" };
        let header = CsvHeader::find(&prefix, line_end[0], required)
            .with_context(|| path.display().to_string())?;

        let text: Box<dyn Read> = Box::new(
            Cursor::new(prefix)
                .chain(text)
                .chain(line_end)
                .chain(SENTINEL_ROW),
        );
        let mut csv_reader = Self {
            path: path.to_owned(),
            reader: make_reader_builder(header.delimiter, line_end[0]).from_reader(text),
            header: header.names,
            record: ByteRecord::new(),
            number_parser: NumberParser::new(header.delimiter),
        };
        for _ in 0..=header.record_index {
            csv_reader.reader.read_byte_record(&mut csv_reader.record)?;
        }
        Ok(csv_reader)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the column names as written in the file.
    pub fn header(&self) -> &[String] {
        &self.header
    }

    /// Returns the index of the column whose normalized name is `name`.
    pub fn find_column(&self, name: &str) -> Result<Option<usize>> {
        let mut found = (0..self.header.len())
            .filter(|&index| normalize_column_name(&self.header[index]) == name);
        let first = found.next();
        ensure!(
            found.next().is_none(),
            "{}: two columns are named `{name}`",
            self.path.display()
        );
        Ok(first)
    }

    pub fn find_required_column(&self, name: &str) -> Result<usize> {
        let column = self.find_column(name)?;
        column.with_context(|| format!("{}: no column `{name}`", self.path.display()))
    }

    /// Advances to the next data row. Returns false at the end of the file.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            let has_record = self.reader.read_byte_record(&mut self.record);
            if !has_record.with_context(|| format!("cannot read {}", self.path.display()))? {
                return Ok(false);
            }
            let is_blank = |field: &[u8]| field.trim_ascii().is_empty();
            // Concatenated files repeat the header.
            let repeats_header =
                || (0..self.header.len()).all(|index| self.get_text(index) == self.header[index]);
            let is_comment = |first: &str| first.starts_with('#') && !is_missing(first);
            if self.record.iter().all(is_blank) || is_comment(&self.get_text(0)) || repeats_header()
            {
                continue;
            }
            let is_unclosed = self.record.as_slice().ends_with(SENTINEL_ROW);
            ensure!(
                !is_unclosed,
                "{}: a quote is never closed",
                self.format_location()
            );
            if !self.record.iter().skip(self.header.len()).all(is_blank) {
                let (found, expected) = (self.record.len(), self.header.len());
                bail!(
                    "{}: {found} fields, but the header has {expected}",
                    self.format_location()
                );
            }
            return Ok(true);
        }
    }

    /// Returns a field of the current row; empty if the row has too few fields.
    pub fn get_text(&self, column: usize) -> Cow<'_, str> {
        decode_field(&self.record, column)
    }

    /// Returns a field of the current row, or an error if it is empty.
    pub fn get_required_text(&self, column: usize) -> Result<Cow<'_, str>> {
        let text = self.get_text(column);
        if text.is_empty() {
            return Err(self.make_field_error(column, "the field is empty"));
        }
        Ok(text)
    }

    pub fn parse_metric(&mut self, column: usize) -> Result<Option<f64>> {
        let text = decode_field(&self.record, column);
        let value = (!is_missing(&text)).then(|| self.number_parser.parse_float(&text));
        value
            .transpose()
            .map_err(|cause| self.make_field_error(column, cause))
    }

    pub fn parse_count(&self, column: usize) -> Result<Option<u32>> {
        let text = self.get_text(column);
        let count = (!is_missing(&text)).then(|| {
            let count = u32::try_from(self.number_parser.parse_integer(&text)?);
            count.with_context(|| format!("`{text}` is too large"))
        });
        count
            .transpose()
            .map_err(|cause| self.make_field_error(column, cause))
    }

    pub(super) fn parse_size(&self, column: usize) -> Result<u64> {
        let text = self.get_required_text(column)?;
        let size = if text.ends_with(char::is_alphabetic) {
            units::parse_bytes(&text)
        } else {
            self.number_parser.parse_integer(&text)
        };
        size.map_err(|cause| self.make_field_error(column, cause))
    }

    /// Creates an error that names the file, the current line and `column`.
    pub fn make_field_error(&self, column: usize, cause: impl Display) -> Error {
        anyhow!(
            "{}, column `{}`: {cause}",
            self.format_location(),
            self.header[column]
        )
    }

    fn format_location(&self) -> String {
        // The position is past the row's terminator. Its line count ignores CR-only line endings.
        let position = self.reader.position();
        let embedded_newline_count = self
            .record
            .as_slice()
            .iter()
            .filter(|&&byte| byte == b'\n')
            .count() as u64;
        let line =
            (position.line().saturating_sub(1 + embedded_newline_count)).max(position.record());
        format!("{}, line {line}", self.path.display())
    }
}

fn make_reader_builder(delimiter: u8, line_end: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .terminator(Terminator::Any(line_end))
        .has_headers(false)
        .flexible(true);
    builder
}

fn decode_field(record: &ByteRecord, column: usize) -> Cow<'_, str> {
    let bytes = record.get(column).unwrap_or_default();
    match str::from_utf8(bytes) {
        Ok(text) => Cow::Borrowed(normalize_field(text)),
        Err(_) => Cow::Owned(normalize_field(&String::from_utf8_lossy(bytes)).to_owned()),
    }
}

fn normalize_field(text: &str) -> &str {
    let trimmed = text.trim();
    // The CSV parser does not remove quotes that follow a space.
    let unquoted = (trimmed
        .strip_prefix('"')
        .and_then(|text| text.strip_suffix('"')))
    .filter(|_| text.starts_with(' '));
    unescape_formula(unquoted.unwrap_or(trimmed))
}

fn is_missing(text: &str) -> bool {
    MISSING_VALUE_TOKENS
        .iter()
        .any(|token| token.eq_ignore_ascii_case(text))
}

/// Converts `Latency (us)` to `latency_us`.
fn normalize_column_name(name: &str) -> String {
    let name = name.to_lowercase().replace(['µ', 'μ'], "u");
    let words = name.split(|character: char| !character.is_alphanumeric());
    words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join("_")
}

/// The header row, and the delimiter that was detected from it.
struct CsvHeader {
    delimiter: u8,
    record_index: usize,
    names: Vec<String>,
}

impl CsvHeader {
    fn find(prefix: &[u8], line_end: u8, required: &[&str]) -> Result<Self> {
        let mut closest: Option<(Vec<&str>, Vec<String>)> = None;
        for delimiter in DELIMITERS {
            let records = make_reader_builder(delimiter, line_end)
                .from_reader(prefix)
                .into_byte_records();
            for (record_index, record) in records.map_while(Result::ok).enumerate() {
                let names =
                    (0..record.len()).map(|index| decode_field(&record, index).into_owned());
                let names: Vec<String> = names.collect();
                let normalized_names: Vec<String> = names
                    .iter()
                    .map(|name| normalize_column_name(name))
                    .collect();
                let mut missing = required.to_vec();
                missing.retain(|name| {
                    !normalized_names
                        .iter()
                        .any(|normalized_names| normalized_names == name)
                });
                if missing.is_empty() {
                    return Ok(Self {
                        delimiter,
                        record_index,
                        names,
                    });
                }
                if missing.len() < closest.as_ref().map_or(required.len(), |best| best.0.len()) {
                    closest = Some((missing, normalized_names));
                }
            }
        }
        let required_list = required.join(", ");
        let Some((missing, mut others)) = closest else {
            bail!("found no header row; it must name the columns {required_list}");
        };
        others.retain(|name| !required.contains(&name.as_str()));
        let nearest = suggest::find_closest_name(missing[0], others);
        let hint = nearest.map(|name| format!(" (did you mean `{name}`?)"));
        bail!(
            "no column `{}`{}; the header must name {required_list}",
            missing[0],
            hint.unwrap_or_default()
        )
    }
}
