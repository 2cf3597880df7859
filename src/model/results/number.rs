//! Parses localized numbers, with a decimal point or comma and optional thousands separators.

use anyhow::{Context, Result, bail, ensure};

/// Thousands separators that cannot be decimal marks.
const GROUP_SEPARATORS: [char; 6] = [' ', '\u{a0}', '\u{202f}', '\'', '’', '_'];

/// Parses the numbers of one file, which must all use the same decimal mark.
pub struct NumberParser {
    /// Set by the first number with an unambiguous decimal mark.
    decimal_mark: Option<char>,
    /// Spreadsheets use semicolon delimiters in locales with a decimal comma.
    is_semicolon_delimited: bool,
}

impl NumberParser {
    pub fn new(delimiter: u8) -> Self {
        Self {
            decimal_mark: None,
            is_semicolon_delimited: delimiter == b';',
        }
    }

    /// Parses a finite, non-negative number.
    pub fn parse_float(&mut self, text: &str) -> Result<f64> {
        let value = match text.parse() {
            Ok(value) if !text.contains('.') => value,
            Ok(value) => self.record_decimal_mark('.', text).map(|()| value)?,
            Err(_) => self.parse_localized_float(text)?,
        };
        ensure!(value.is_finite(), "`{text}` is not a finite number");
        ensure!(value >= 0.0, "`{text}` is negative");
        Ok(value)
    }

    fn parse_localized_float(&mut self, text: &str) -> Result<f64> {
        let format_error = || format!("`{text}` is not a number");
        let (integer_part, fraction) = match self.detect_decimal_mark(text)? {
            Some(mark) => text.rsplit_once(mark).unwrap_or((text, "")),
            None => (text, ""),
        };
        let integer_part =
            strip_group_separators(integer_part).unwrap_or_else(|| integer_part.to_owned());
        let value = format!("{integer_part}.{fraction}").parse();
        value.ok().with_context(format_error)
    }

    fn detect_decimal_mark(&mut self, text: &str) -> Result<Option<char>> {
        let Some(mark) = text.chars().rfind(|c| matches!(c, '.' | ',')) else {
            return Ok(None);
        };
        if text.matches(mark).count() > 1 {
            return Ok(None);
        }
        let may_be_grouped = mark == ',' && strip_group_separators(text).is_some();
        match self.decimal_mark {
            Some('.') if may_be_grouped && !self.is_semicolon_delimited => return Ok(None),
            None if may_be_grouped && !self.is_semicolon_delimited => bail!(
                "the comma in `{text}` could be a decimal mark or a thousands separator; write `{}` or `{}`",
                text.replace(',', "."),
                text.replace(',', "")
            ),
            _ => self.record_decimal_mark(mark, text)?,
        }
        Ok(Some(mark))
    }

    fn record_decimal_mark(&mut self, mark: char, text: &str) -> Result<()> {
        let earlier = *self.decimal_mark.get_or_insert(mark);
        ensure!(
            earlier == mark,
            "`{text}` has the decimal mark `{mark}`, but earlier numbers have `{earlier}`; \
             use one mark, without thousands separators"
        );
        Ok(())
    }

    /// Parses a non-negative integer, such as `1024`, `1,024` or `1024.0`.
    pub fn parse_integer(&self, text: &str) -> Result<u64> {
        if let Ok(value) = text.parse() {
            return Ok(value);
        }
        let decimal_mark = (self.decimal_mark).unwrap_or(if self.is_semicolon_delimited {
            ','
        } else {
            '.'
        });
        let has_decimals = text.matches(decimal_mark).count() == 1;
        let digits = match text.split_once(decimal_mark) {
            Some((integer_part, zeros))
                if has_decimals && zeros.bytes().all(|digit| digit == b'0') =>
            {
                strip_group_separators(integer_part).unwrap_or_else(|| integer_part.to_owned())
            }
            _ if has_decimals => text.replace(decimal_mark, "."),
            _ => strip_group_separators(text).unwrap_or_else(|| text.to_owned()),
        };
        let is_integer = |value: &f64| value.fract() == 0.0 && (0.0..2f64.powi(53)).contains(value);
        let value = digits.parse().ok().filter(is_integer);
        Ok(value.with_context(|| format!("`{text}` is not a non-negative integer"))? as u64)
    }
}

/// Converts `1,234,567` to `1234567`. Returns `None` unless `text` is in groups of three digits.
fn strip_group_separators(text: &str) -> Option<String> {
    let separator = text.chars().find(|c| !c.is_ascii_digit())?;
    let (first, rest) = text.split_once(separator)?;
    let is_group = |group: &str| group.len() == 3 && group.bytes().all(|c| c.is_ascii_digit());
    let is_grouped = (GROUP_SEPARATORS.contains(&separator) || matches!(separator, '.' | ','))
        && (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && rest.split(separator).all(is_group);
    is_grouped.then(|| text.replace(separator, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_float_accepts_decimal_point_or_comma() {
        for text in [
            "1234.5",
            "1,234.5",
            "1.234,5",
            "1 234,5",
            "1234,5",
            "1,2345E+03",
        ] {
            assert_eq!(
                NumberParser::new(b',').parse_float(text).unwrap(),
                1234.5,
                "{text}"
            );
        }
        assert_eq!(
            NumberParser::new(b';').parse_float("19,305").unwrap(),
            19.305
        );
    }

    #[test]
    fn parse_float_rejects_ambiguous_comma_until_decimal_mark_is_known() {
        let mut parser = NumberParser::new(b',');
        let error = parser.parse_float("19,305").unwrap_err().to_string();
        assert!(error.contains("`19.305` or `19305`"), "{error}");
        parser.parse_float("0.5").unwrap();
        assert_eq!(parser.parse_float("19,305").unwrap(), 19305.0);
        assert!(parser.parse_float("1,5").is_err());
    }

    #[test]
    fn parse_integer_accepts_thousands_separators() {
        for text in [
            "1048576",
            "1,048,576",
            "1.048.576",
            "1048576.0",
            "1.048576E+06",
        ] {
            assert_eq!(
                NumberParser::new(b',').parse_integer(text).unwrap(),
                1 << 20,
                "{text}"
            );
        }
        assert_eq!(
            NumberParser::new(b';').parse_integer("1.024").unwrap(),
            1024
        );
        for text in ["1.024", "-1", "1,5", "many", ""] {
            assert!(
                NumberParser::new(b',').parse_integer(text).is_err(),
                "{text}"
            );
        }
    }
}
