//! Locates the shared library that `colltune exec` preloads.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const LIBRARY_FILE_NAME: &str = "libcolltune_preload.so";
/// `scripts/install` appends a NUL, this key and the installation directory to the executable.
const INSTALL_RECORD_KEY: &[u8] = b"installed-in=";
const MAX_INSTALL_RECORD_BYTES: u64 = 8192;

/// Returns `COLLTUNE_RUNTIME` if it is set. Otherwise searches the executable's directory and
/// `../lib`.
///
/// Launchers such as Cray PALS and `srun --bcast` run a copy of the executable from a temporary
/// directory, so the installation directory and the directories in `PATH` are searched next.
pub fn find_runtime_library() -> Result<PathBuf> {
    let path = match env::var_os("COLLTUNE_RUNTIME").filter(|value| !value.is_empty()) {
        Some(path) => Path::new(&path)
            .canonicalize()
            .with_context(|| format!("COLLTUNE_RUNTIME names {}", path.display()))?,
        None => {
            let program = env::current_exe()?;
            let search_path = env::var_os("PATH").unwrap_or_default();
            let programs_on_path = env::split_paths(&search_path)
                .filter(|directory| directory.is_absolute())
                .filter_map(|directory| directory.join("colltune").canonicalize().ok());
            let installed_program =
                read_install_directory(&program).map(|directory| directory.join("colltune"));
            let mut programs = [program.clone()]
                .into_iter()
                .chain(installed_program)
                .chain(programs_on_path);
            programs.find_map(|program| find_relative_to_executable(&program)).with_context(|| {
                format!(
                    "the runtime, {LIBRARY_FILE_NAME}, was not found for {}. If the launcher copied the program, set COLLTUNE_RUNTIME to the runtime's path. If it is not installed (cargo installs no libraries), run `make install` in colltune's source",
                    program.display()
                )
            })?
        }
    };
    ensure!(
        !path.to_string_lossy().contains([' ', ':']),
        "cannot preload {}: the loader splits paths at spaces and colons; copy it elsewhere and set COLLTUNE_RUNTIME",
        path.display()
    );
    Ok(path)
}

fn find_relative_to_executable(program: &Path) -> Option<PathBuf> {
    let paths = [
        program.with_file_name(LIBRARY_FILE_NAME),
        program.with_file_name("../lib").join(LIBRARY_FILE_NAME),
    ];
    paths.iter().find_map(|path| path.canonicalize().ok())
}

fn read_install_directory(program: &Path) -> Option<PathBuf> {
    let file = File::open(program).ok()?;
    let file_bytes = file.metadata().ok()?.len();
    let offset = file_bytes.saturating_sub(MAX_INSTALL_RECORD_BYTES);
    let mut tail = vec![0; (file_bytes - offset) as usize];
    file.read_exact_at(&mut tail, offset).ok()?;
    let record = tail.rsplit(|&byte| byte == 0).next()?;
    Some(OsStr::from_bytes(record.strip_prefix(INSTALL_RECORD_KEY)?).into())
}
