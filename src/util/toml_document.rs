//! Loads suite and site TOML files, and reports errors with line numbers and spelling suggestions.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow, ensure};
use serde::de::{self, DeserializeOwned, Deserializer, IgnoredAny, Visitor};
use toml::Spanned;

use super::{files, suggest, units};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The text of a suite or site file, and its origin.
#[derive(Clone, Debug, Default)]
pub struct TomlDocument {
    /// The file path, or the name of a built-in document.
    pub origin: PathBuf,
    pub text: String,
    pub is_builtin: bool,
}

impl TomlDocument {
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        ensure!(
            text.len() as u64 <= MAX_FILE_BYTES,
            "{} is larger than the limit of {}",
            path.display(),
            units::format_bytes(MAX_FILE_BYTES)
        );
        Ok(Self::new(path, &text))
    }

    pub fn new(origin: impl Into<PathBuf>, text: &str) -> Self {
        Self {
            origin: origin.into(),
            // A carriage return in a multi-line value would end up in a job script.
            text: text.replace("\r\n", "\n"),
            is_builtin: false,
        }
    }

    /// Reads the file `name` if it exists, otherwise the entry of `builtins` with that name.
    pub fn load_file_or_builtin(
        kind: &str,
        name: &Path,
        builtins: &[(&str, &str)],
    ) -> Result<Self> {
        if name.exists() && !name.is_dir() {
            return Self::read(name);
        }
        match name.to_str().filter(|token| !token.contains(['/', '.'])) {
            Some(token) => Self::load_builtin(kind, token, builtins),
            None => Self::read(name),
        }
    }

    pub fn load_builtin(kind: &str, token: &str, builtins: &[(&str, &str)]) -> Result<Self> {
        let (name, text) = (builtins
            .iter()
            .find(|entry| entry.0.eq_ignore_ascii_case(token)))
        .ok_or_else(|| {
            suggest::make_unknown_name_error(kind, token, builtins.iter().map(|entry| entry.0))
        })?;
        Ok(Self {
            is_builtin: true,
            ..Self::new(name, text)
        })
    }

    /// If `T` has `#[serde(deny_unknown_fields)]`, the error for a misspelled key suggests the
    /// closest valid key.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let cause = add_suggestion(error.message());
            match error.span() {
                Some(span) => self.make_error_at_offset(span.start, cause),
                None => anyhow!("{}: {cause}", self.origin.display()),
            }
        })
    }

    /// Prefixes `cause` with the origin and the line that contains byte `offset`.
    fn make_error_at_offset(&self, offset: usize, cause: impl Display) -> Error {
        let before = self.text.bytes().take(offset);
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        anyhow!("{}, line {line}: {cause:#}", self.origin.display())
    }

    /// Prefixes `cause` with the origin and the line of `token` in the value of the top-level
    /// `key`.
    pub fn make_error_for_key(&self, key: &str, token: &str, cause: impl Display) -> Error {
        let values: BTreeMap<String, Spanned<IgnoredAny>> = self.parse().unwrap_or_default();
        let Some(span) = values.get(key).map(Spanned::span) else {
            if self.is_builtin || self.text.is_empty() {
                return anyhow!("{cause:#}");
            }
            return anyhow!("{}: {cause:#}", self.origin.display());
        };
        let value = self.text[span.clone()].replace('\'', "\"");
        let token_offset = value.find(&format!("\"{token}\""));
        self.make_error_at_offset(span.start + token_offset.unwrap_or(0), cause)
    }

    /// Resolves `path` relative to the document's directory.
    pub fn resolve_path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.origin.parent().unwrap_or(Path::new("")).join(path)
    }
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`".
fn add_suggestion(message: &str) -> Error {
    let kinds = [("unknown field", "key"), ("unknown variant", "value")];
    let kind = kinds.iter().find(|(start, _)| message.starts_with(start));
    let mut quoted = message.split('`').skip(1).step_by(2);
    match (kind, quoted.next()) {
        (Some((_, kind)), Some(token)) => suggest::make_unknown_name_error(kind, token, quoted),
        _ => anyhow!("{}", message.trim()),
    }
}

/// Deserializes a string or number with `parse`, so that its errors get a line number. For use in
/// `deserialize_with` functions.
pub fn deserialize_scalar<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<T, D::Error> {
    struct ScalarVisitor<F>(F);

    impl<T, F: FnOnce(&str) -> Result<T>> Visitor<'_> for ScalarVisitor<F> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a number or a quoted string")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            self.0(text.trim()).map_err(|error| E::custom(format!("{error:#}")))
        }

        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }

        fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(ScalarVisitor(parse))
}
