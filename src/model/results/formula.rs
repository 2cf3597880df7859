//! Escapes CSV fields that a spreadsheet would evaluate as formulas.

use std::borrow::Cow;

/// A spreadsheet evaluates a field that starts with one of these as a formula.
const FORMULA_PREFIXES: [char; 4] = ['=', '+', '-', '@'];

/// Replaces line breaks with spaces, and prefixes an apostrophe if a spreadsheet would evaluate
/// `text` as a formula.
pub fn escape_formula(text: &str) -> Cow<'_, str> {
    let text = text.trim();
    let is_formula = looks_like_formula(text) && text.parse::<f64>().is_err();
    if !is_formula && !text.contains(['\n', '\r']) {
        return Cow::Borrowed(text);
    }
    let prefix = if is_formula { "'" } else { "" };
    Cow::Owned(format!("{prefix}{}", text.replace(['\n', '\r'], " ")))
}

/// Removes the apostrophe that [`escape_formula`] adds.
pub(super) fn unescape_formula(field: &str) -> &str {
    let text = field.strip_prefix('\'');
    text.filter(|text| looks_like_formula(text))
        .unwrap_or(field)
}

fn looks_like_formula(text: &str) -> bool {
    text.trim_start_matches('\'').starts_with(FORMULA_PREFIXES)
}
