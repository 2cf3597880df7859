//! Parses suite files, which specify the cells to measure and the measurement settings.

mod cells;
mod settings;
mod values;
mod workloads;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
pub use settings::MeasurementSettings;
use strum::{Display, VariantArray};
use values::{ListItem, deserialize_list};
pub use values::{deserialize_bandwidth, deserialize_duration};
pub use workloads::resolve_library_path;
use workloads::{BlasSection, GaSection};

use crate::collectives::layout::LayoutSize;
use crate::collectives::reduction::{Datatype, Op};
use crate::util::suggest;
use crate::util::toml_document::TomlDocument;

/// Name and TOML text of each built-in suite.
pub const BUILTIN_SUITES: &[(&str, &str)] = &[
    ("default", include_str!("../../../suites/default.toml")),
    ("quick", include_str!("../../../suites/quick.toml")),
    ("full", include_str!("../../../suites/full.toml")),
    ("gradients", include_str!("../../../suites/gradients.toml")),
    ("arrivals", include_str!("../../../suites/arrivals.toml")),
    ("blas", include_str!("../../../suites/blas.toml")),
    ("ga", include_str!("../../../suites/ga.toml")),
];

/// A parameter sweep. An empty list or `None` means that the key was omitted and has its default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Suite {
    /// Not parsed here, because a replay site may contain collectives that colltune does not
    /// implement.
    #[serde(deserialize_with = "deserialize_list")]
    pub collectives: Vec<String>,
    /// Unexpanded. The campaign plan expands them into full algorithm names.
    #[serde(deserialize_with = "deserialize_list")]
    pub algorithms: Vec<String>,
    #[serde(deserialize_with = "deserialize_list")]
    pub nodes: Vec<u32>,
    #[serde(deserialize_with = "deserialize_list")]
    pub ranks_per_node: Vec<u32>,
    /// Explicit, possibly non-uniform layouts, in addition to `nodes` × `ranks_per_node`.
    #[serde(deserialize_with = "deserialize_list")]
    pub layouts: Vec<LayoutSize>,
    #[serde(deserialize_with = "deserialize_list")]
    pub bytes: Vec<u64>,
    #[serde(deserialize_with = "deserialize_list")]
    pub arrivals: Vec<String>,
    #[serde(deserialize_with = "deserialize_list")]
    pub datatype: Vec<Datatype>,
    #[serde(deserialize_with = "deserialize_list")]
    pub op: Vec<Op>,
    #[serde(deserialize_with = "deserialize_list")]
    pub buffers: Vec<BufferMode>,
    /// Unexpanded. If not empty, `collectives` defaults to none instead of all.
    #[serde(deserialize_with = "deserialize_list")]
    pub workloads: Vec<String>,
    pub blas: BlasSection,
    pub ga: GaSection,

    // The following keys are copied into `settings` and serialized there.
    #[serde(skip_serializing)]
    pub seed: u64,
    #[serde(deserialize_with = "values::deserialize_fraction", skip_serializing)]
    precision: Option<f64>,
    #[serde(deserialize_with = "deserialize_duration", skip_serializing)]
    max_time: Option<Duration>,
    #[serde(deserialize_with = "deserialize_duration", skip_serializing)]
    time_cap: Option<Duration>,
    #[serde(deserialize_with = "values::deserialize_repetitions", skip_serializing)]
    min_repetitions: Option<u32>,
    #[serde(deserialize_with = "values::deserialize_repetitions", skip_serializing)]
    max_repetitions: Option<u32>,
    #[serde(skip_serializing)]
    energy: Option<bool>,

    /// The time without progress after which a task counts as hung.
    #[serde(deserialize_with = "deserialize_duration", skip_serializing)]
    pub timeout: Option<Duration>,
    #[serde(skip)]
    pub document: TomlDocument,
    #[serde(skip)]
    pub settings: MeasurementSettings,
}

impl Suite {
    /// Reads the file `name`, or the built-in suite with that name.
    pub fn load(name: &Path) -> Result<Self> {
        let document = TomlDocument::load_file_or_builtin("suite", name, BUILTIN_SUITES)?;
        Self::parse(document, &MeasurementSettings::default())
    }

    pub fn load_builtin(name: &str) -> Result<Self> {
        let document = TomlDocument::load_builtin("suite", name, BUILTIN_SUITES)?;
        Self::parse(document, &MeasurementSettings::default())
    }

    pub fn parse(document: TomlDocument, defaults: &MeasurementSettings) -> Result<Self> {
        let mut suite: Self = document.parse()?;
        suite.document = document;
        suite.settings = MeasurementSettings::from_suite(&suite, defaults)?;
        Ok(suite)
    }
}

/// Returns `list`, or `default` if it is empty.
fn list_or_default<T: Clone>(list: &[T], default: &[T]) -> Vec<T> {
    if list.is_empty() { default } else { list }.to_vec()
}

/// Whether the buffers are rewritten between calls or left warm in the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, VariantArray, Serialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum BufferMode {
    #[default]
    Rewritten,
    Warm,
}

impl ListItem for BufferMode {
    fn parse(text: &str) -> Result<Self> {
        suggest::parse_enum_variant("buffer mode", text)
    }
}

impl ListItem for Datatype {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
}

impl ListItem for Op {
    fn parse(text: &str) -> Result<Self> {
        text.parse()
    }
}
