//! Reads the JSON state files of a campaign directory.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::util::files;

/// Returns `None` if the file does not exist.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let context = || format!("cannot read {}", path.display());
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => serde_json::from_slice(&bytes.with_context(context)?).with_context(context),
    }
}

/// Like [`read_json`], but checks the file's `version` before parsing its other fields.
pub fn read_versioned_json<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    if !path.try_exists().unwrap_or(true) {
        return Ok(None);
    }
    files::parse_versioned(&files::read_text(path)?, version)
        .map(Some)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// Returns the first 6 bytes of the SHA-256 hash, in hexadecimal.
pub fn compute_short_hash(contents: &[u8]) -> String {
    let hash = Sha256::digest(contents);
    hash[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}
