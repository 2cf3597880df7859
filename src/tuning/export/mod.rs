//! Exports a table as a communication library's native tuning files.
//!
//! `planner` reduces the table to the conditions that a format can express, and `formats` renders
//! that plan. [`verification`] checks that the library applies the rules, and `ab_test` measures
//! their speedup over the library default.

mod ab_test;
mod format;
mod formats;
mod plan;
mod planner;
mod resolver;
mod script;
mod task;
mod validated_export;
pub mod verification;

use std::fmt;
use std::path::{Path, PathBuf};

pub use ab_test::{SpeedupReport, measure_speedup};
use anyhow::{Context, Result, ensure};
pub use format::ExportFormat;
use formats::mpich::BuiltinRules;
use itertools::Itertools;
use plan::ExportPlan;
use resolver::AlgorithmResolver;
pub use script::format_source_command;
use serde::{Deserialize, Serialize};
pub use task::{run_export_task, write_export_summary};
pub use validated_export::{ExportReport, export_and_validate};

use crate::collectives::table::Table;
use crate::util::files;
use crate::util::outputs::{OutputKind, SIGNATURE, check_outputs};

const MANIFEST_FILE: &str = "export.json";
const MANIFEST_VERSION: u32 = 1;

/// The assumptions and overrides that the user permits for an export.
/// The flags of `colltune export` document the fields.
#[derive(Clone, Debug, Default)]
pub struct ExportOptions {
    pub assume_commutative: bool,
    pub assume_same_datatypes: bool,
    pub assume_not_in_place: bool,
    pub match_by_name: bool,
    pub allow_simulated: bool,
    pub allow_fallback_rules: bool,
    pub allow_untested_release: bool,
    pub library_file: Option<PathBuf>,
}

/// The contents of `export.json`, which `verify --export` reads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ExportManifest {
    version: u32,
    format: String,
    /// Whether fallback rules replace MPICH's built-in rules.
    #[serde(rename = "has_stand_ins")]
    has_fallback_rules: bool,
    plan: ExportPlan,
}

impl ExportManifest {
    fn read(directory: &Path) -> Result<Self> {
        let path = directory.join(MANIFEST_FILE);
        let text = files::read_text(&path)
            .with_context(|| format!("{} is not from `colltune export`", directory.display()))?;
        files::parse_versioned(&text, MANIFEST_VERSION)
            .with_context(|| format!("cannot parse {}", path.display()))
    }
}

/// Returns an error if an export to `directory` would overwrite a file that is not from an earlier
/// export.
pub fn check_export_outputs(directory: &Path, tuning_file: Option<&Path>) -> Result<()> {
    let [script_path, manifest_path] =
        [script::FILE_NAME, MANIFEST_FILE].map(|name| directory.join(name));
    let outputs = [
        (OutputKind::EXPORT_FILE, tuning_file),
        (OutputKind::EXPORT_FILE, Some(&*script_path)),
        (OutputKind::EXPORT_MANIFEST, Some(&*manifest_path)),
    ];
    check_outputs(&outputs, &[])
}

/// A table reduced to the rules that a format can safely express. `Display` prints a summary with
/// warnings.
pub struct Export<'a> {
    table: &'a Table,
    format: ExportFormat,
    builtin_rules: Option<BuiltinRules>,
    plan: ExportPlan,
    /// The differences between the export and the table.
    warnings: Vec<String>,
}

impl<'a> Export<'a> {
    pub fn new(table: &'a Table, format: &ExportFormat, options: &ExportOptions) -> Result<Self> {
        ensure!(
            options.allow_simulated || !table.is_simulated(),
            "the table comes from simulated results; add --allow-simulated to export it"
        );
        let mut format = format.narrow_to_measured_release(table);
        let builtin_rules = BuiltinRules::find(&mut format, options.library_file.as_deref())?;
        format.check_supported()?;
        if !options.allow_untested_release {
            format.restrict_to_tested_release()?;
        }
        let resolver = AlgorithmResolver::new(table, &format, options, builtin_rules.is_some());
        let (plan, mut warnings) = planner::build_plan(table, &format, &resolver);
        let needs_fallback_rules =
            format.is_mpich() && builtin_rules.is_none() && !plan.collectives.is_empty();
        ensure!(
            options.allow_fallback_rules || !needs_fallback_rules,
            "found no {format} library with built-in rules, which the exported file must include; \
             name its libmpi.so with --library-file, or add --allow-fallback-rules to replace them \
             with fallback rules in all collectives"
        );
        warnings.extend(resolver.list_omission_warnings(table));
        warnings.extend(format.describe_library_mismatch(table));
        Ok(Self {
            table,
            format,
            builtin_rules,
            plan,
            warnings,
        })
    }

    /// Writes the library's files, `env.sh` and `export.json`. With a `rejection`, `env.sh`
    /// prints that reason and sets no variable.
    pub fn write(&self, directory: &Path, rejection: Option<&str>) -> Result<()> {
        let directory = std::path::absolute(directory)?;
        let rendered = formats::render(self, &directory)?;
        check_export_outputs(&directory, rendered.file.as_ref().map(|(path, _)| &**path))?;
        if let Some((path, text)) = &rendered.file {
            files::write_atomically(path, text)?;
        }
        let manifest = ExportManifest {
            version: MANIFEST_VERSION,
            format: self.format.to_string(),
            has_fallback_rules: self.format.is_mpich() && self.builtin_rules.is_none(),
            plan: self.plan.clone(),
        };
        let manifest = serde_json::to_string(&manifest)? + "\n";
        files::write_atomically(&directory.join(MANIFEST_FILE), manifest)?;
        script::write(self, &directory, &rendered, rejection)
    }

    /// The first comment line of each generated file.
    fn format_title(&self) -> String {
        let simulated = if self.table.is_simulated() {
            "SIMULATED "
        } else {
            ""
        };
        let format = &self.format;
        format!("{SIGNATURE} for {format}, from {simulated}results")
    }
}

impl fmt::Display for Export<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let tuned = match self.format {
            ExportFormat::CHeader => self.table.collectives.keys().join(", "),
            _ => self.plan.collectives.keys().join(", "),
        };
        if tuned.is_empty() {
            writeln!(f, "{}: it contains no rules.", self.format_title())?;
        } else {
            writeln!(f, "{}: it tunes {tuned}.", self.format_title())?;
        }
        for warning in self
            .warnings
            .iter()
            .chain(&formats::list_side_effects(self))
        {
            writeln!(f, "  - {warning}")?;
        }
        Ok(())
    }
}
