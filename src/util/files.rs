//! Reads text files in any Unicode encoding, checks format versions and writes files atomically.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::util::units::format_bytes;

/// The size limit of [`read_text`]. Results files, which can be larger, are streamed.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Opens a text file as a UTF-8 stream, transcoding according to its byte-order mark.
pub fn open_text(path: &Path) -> Result<impl Read + use<>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(DecodeReaderBytesBuilder::new().strip_bom(true).build(file))
}

/// Reads a text file. Invalid UTF-8, such as a comment in another encoding, is replaced with
/// U+FFFD.
pub fn read_text(path: &Path) -> Result<String> {
    let mut text = Vec::new();
    open_text(path)?
        .take(MAX_TEXT_BYTES + 1)
        .read_to_end(&mut text)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        text.len() as u64 <= MAX_TEXT_BYTES,
        "{} is larger than the limit of {}",
        path.display(),
        format_bytes(MAX_TEXT_BYTES)
    );
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// Returns an error unless a file's format version `actual` equals `expected`.
pub fn ensure_version(actual: u32, expected: u32) -> Result<()> {
    ensure!(
        actual == expected,
        "it has format version {actual}, and this colltune reads version {expected}"
    );
    Ok(())
}

/// Parses JSON whose `version` is checked before its other fields.
pub fn parse_versioned<T: DeserializeOwned>(json: &str, expected: u32) -> Result<T> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with a `version`")]
    struct Versioned {
        version: u32,
    }

    ensure_version(serde_json::from_str::<Versioned>(json)?.version, expected)?;
    Ok(serde_json::from_str(json)?)
}

/// Whether `a` and `b` refer to the same existing file.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    identity(a).is_some_and(|a| Some(a) == identity(b))
}

/// Whether `path` refers to the same file as stdout, as `/dev/stdout` does.
pub fn is_stdout(path: &Path) -> bool {
    is_same_file(path, Path::new("/dev/fd/1"))
}

/// Writes a temporary file and renames it to `path`, so that a crash or a full disk leaves the old
/// file intact. Creates missing directories and follows symbolic links. A device or pipe is written
/// directly.
pub fn write_atomically(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    write_or_replace(path, contents.as_ref())
        .with_context(|| format!("cannot write {}", path.display()))
}

fn write_or_replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    if is_stdout(path) {
        let mut stdout = io::stdout().lock();
        return stdout.write_all(contents).and_then(|()| stdout.flush());
    }
    let old_metadata = fs::metadata(path).ok();
    if old_metadata
        .as_ref()
        .is_some_and(|old_metadata| !old_metadata.is_file())
        || is_same_file(path, Path::new("/dev/fd/2"))
    {
        return File::options().append(true).open(path)?.write_all(contents);
    }
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let directory = path.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(directory)?;
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory)?;
    if let Some(old_metadata) = old_metadata {
        file.as_file().set_permissions(old_metadata.permissions())?;
    }
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
