//! Converts the output of OSU, Intel MPI Benchmarks and nccl-tests to result rows.

mod imb;
mod lines;
mod nccl;
mod ompi_tuning;
mod osu;
mod placement;
mod series;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use ompi_tuning::{RunDirectoryCache, TuningRun};
use rustc_hash::FxHashSet;
use series::ImportedSeries;
pub use series::{DEVICE_MEMORY, MANAGED_MEMORY};

use crate::model::results::Row;
use crate::util::files;

const MAX_DIRECTORY_DEPTH: usize = 8;

/// Values for the properties that a file does not state. The file's values take precedence.
/// The flags of `colltune import` document the fields.
#[derive(Clone, Debug, Default)]
pub struct ImportDefaults {
    pub algorithm: Option<String>,
    pub nodes: Option<u32>,
    pub ranks_per_node: Option<u32>,
    pub collective: Option<String>,
    pub library: Option<String>,
    pub memory: Option<String>,
}

#[derive(Default)]
pub struct ImportedResults {
    pub rows: Vec<Row>,
    /// The files that yielded rows.
    pub files: FxHashSet<PathBuf>,
    /// One message per skipped file, table or row.
    pub warnings: Vec<String>,
    directory_cache: RunDirectoryCache,
    /// The [`ImportedSeries::gpu_library`] of every imported table.
    libraries: FxHashSet<Option<&'static str>>,
}

/// Imports files, and directories recursively. Each of `paths` must yield at least one row.
pub fn import_paths(paths: &[PathBuf], defaults: &ImportDefaults) -> Result<ImportedResults> {
    let mut imported = ImportedResults::default();
    for path in paths {
        let (mut has_rows, first_warning_index) = (false, imported.warnings.len());
        for file in list_files_recursively(path, MAX_DIRECTORY_DEPTH)? {
            let context = || format!("cannot import {}", file.display());
            match files::read_text(&file) {
                Ok(text) => {
                    has_rows |= imported
                        .add_file(&file, &text, defaults)
                        .with_context(context)?
                }
                // A directory may also contain unreadable files, such as core dumps.
                Err(error) if file != *path => imported.warnings.push(format!("{error:#}")),
                Err(error) => return Err(error),
            }
        }
        if !has_rows {
            let warnings = imported.warnings[first_warning_index..]
                .iter()
                .map(|warning| format!("\n  {warning}"))
                .join("");
            bail!(
                "{} contains no importable timings; expected a blocking collective in the output \
             of OSU, Intel MPI Benchmarks or nccl-tests{warnings}",
                path.display()
            );
        }
    }
    ensure!(
        defaults.library.is_none() || imported.libraries.len() <= 1,
        "--library names one library, but the files measure {}; import them separately",
        (imported
            .libraries
            .iter()
            .map(|name| name.unwrap_or("MPI"))
            .sorted())
        .join(" and ")
    );
    Ok(imported)
}

fn list_files_recursively(path: &Path, remaining_depth: usize) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    ensure!(
        remaining_depth > 0,
        "{} exceeds the maximum directory depth of {MAX_DIRECTORY_DEPTH}",
        path.display()
    );
    let entries = fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
    let visible = entries
        .iter()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    (visible.map(fs::DirEntry::path).sorted())
        .filter(|path| path.is_file() || (path.is_dir() && !path.is_symlink()))
        .map(|path| list_files_recursively(&path, remaining_depth - 1))
        .flatten_ok()
        .collect()
}

impl ImportedResults {
    /// Returns whether the file yielded rows.
    fn add_file(&mut self, file: &Path, text: &str, defaults: &ImportDefaults) -> Result<bool> {
        let canonical_path = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        if self.files.contains(&canonical_path) {
            return Ok(true);
        }
        let text = lines::strip_decorations(text);
        let lines = lines::split_lines(&text);
        let mut warnings = Vec::new();
        let mut all_series = osu::parse_output(&lines, &mut warnings);
        all_series.extend(imb::parse_output(&lines, &mut warnings));
        all_series.extend(nccl::parse_output(&lines, file, defaults, &mut warnings)?);

        let run = self.directory_cache.identify_run(file)?;
        let max_rank_count = (all_series
            .iter()
            .filter_map(|series| series.world_size.or(series.rank_count)))
        .max();
        let previous_row_count = self.rows.len();
        for series in &all_series {
            let rows = match series.timings.is_empty() {
                true => Vec::new(),
                false => build_rows(series, run.as_ref(), max_rank_count, file, defaults)?,
            };
            if rows.is_empty() {
                warnings.push(format!(
                    "line {}: the {} table has no readable row with a size above 0",
                    series.line_number, series.collective
                ));
            } else {
                self.libraries.insert(series.gpu_library);
            }
            self.rows.extend(rows);
        }
        let has_rows = self.rows.len() > previous_row_count;
        if all_series.is_empty() && run.is_some() {
            warnings.push("this run printed no timings".to_owned());
        }
        let warnings = warnings.iter().unique();
        (self.warnings).extend(warnings.map(|warning| format!("{}: {warning}", file.display())));
        self.files.extend(has_rows.then_some(canonical_path));
        Ok(has_rows)
    }
}

fn build_rows(
    series: &ImportedSeries,
    run: Option<&TuningRun>,
    max_rank_count: Option<u32>,
    file: &Path,
    defaults: &ImportDefaults,
) -> Result<Vec<Row>> {
    let run_algorithm = run.map(|run| run.get_algorithm_name(&series.collective));
    let algorithm = run_algorithm.or_else(|| Some(defaults.algorithm.as_ref()?.trim().to_owned()));
    let rank_count = series.rank_count.or(run.map(|run| run.rank_count));
    let defaults = &ImportDefaults {
        ranks_per_node: (defaults.ranks_per_node).or(run
            .filter(|_| defaults.nodes.is_none())
            .and_then(|run| run.cores_per_node)),
        ..defaults.clone()
    };
    let layout = match series.layout {
        Some(layout) => Some(layout),
        None => placement::infer_layout(
            rank_count,
            &series.world_ranks,
            max_rank_count.or(run.map(|run| run.max_rank_count)),
            defaults,
        )?,
    };
    let algorithm = algorithm.filter(|name| !name.is_empty());
    let (Some(algorithm), Some(layout)) = (&algorithm, layout) else {
        let mut missing_flags = Vec::from_iter(
            layout
                .is_none()
                .then(|| placement::name_missing_flags(rank_count, defaults)),
        );
        missing_flags.extend(
            algorithm
                .is_none()
                .then_some("--algorithm (`default` for the library default)"),
        );
        bail!(
            "the file does not state all run parameters; specify {}",
            missing_flags.join(", and ")
        );
    };
    let mut rows = series.to_rows(algorithm, layout, defaults.memory.as_deref());
    for row in &mut rows {
        row.job = file.display().to_string();
        row.library = (defaults.library.as_deref().or(series.gpu_library))
            .unwrap_or_default()
            .to_owned();
        if run.is_some() {
            ompi_tuning::mark_substitution(row);
        }
    }
    Ok(rows)
}
