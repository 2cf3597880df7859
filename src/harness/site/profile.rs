//! Parses site files.

use std::env;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use strum::{Display, VariantArray};

use crate::collectives::layout::LayoutSize;
use crate::collectives::topology::Topology;
use crate::harness::launch::{Launcher, NodeResources};
use crate::harness::suite::{deserialize_bandwidth, deserialize_duration, resolve_library_path};
use crate::runtime::library::Library;
use crate::util::toml_document::{TomlDocument, deserialize_scalar};
use crate::util::{suggest, units};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum SiteKind {
    Local,
    Slurm,
    Pbs,
    Torque,
    Simulated,
}

impl<'de> Deserialize<'de> for SiteKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, |name| {
            suggest::parse_enum_variant("kind of site", name)
        })
    }
}

/// The site file of a real (not simulated) site. docs/suites.md documents the keys.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteProfile {
    pub kind: SiteKind,
    launcher: Option<String>,
    blas: Option<String>,
    topology: Option<PathBuf>,
    #[serde(default, deserialize_with = "deserialize_bandwidth")]
    link_bandwidth: Option<f64>,

    #[serde(default, deserialize_with = "deserialize_name")]
    pub account: Option<String>,
    #[serde(default, deserialize_with = "deserialize_name", alias = "partition")]
    pub queue: Option<String>,
    #[serde(default, deserialize_with = "deserialize_name")]
    pub qos: Option<String>,
    #[serde(default, deserialize_with = "deserialize_constraint")]
    pub node_resources: Option<String>,
    #[serde(default)]
    pub options: Vec<SingleLine>,
    #[serde(default)]
    pub modules: Vec<SingleLine>,
    #[serde(default)]
    pub setup: String,
    pub template: Option<PathBuf>,

    pub min_nodes: Option<NonZeroU32>,
    pub max_nodes: Option<NonZeroU32>,
    pub max_jobs: Option<NonZeroU32>,
    pub cores_per_node: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "deserialize_bytes")]
    pub memory_per_node: Option<u64>,
    #[serde(default, deserialize_with = "deserialize_walltime")]
    pub min_walltime: Option<Duration>,
    #[serde(default, deserialize_with = "deserialize_walltime")]
    pub max_walltime: Option<Duration>,
    #[serde(default, deserialize_with = "deserialize_positive")]
    pub node_hours: Option<f64>,
    #[serde(default, deserialize_with = "deserialize_duration")]
    pub poll: Option<Duration>,
}

/// The site settings that a running job needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExecutionEnvironment {
    pub launcher: Option<String>,
    pub blas: Option<String>,
    pub topology: Option<PathBuf>,
    pub link_bandwidth: Option<f64>,
}

impl ExecutionEnvironment {
    pub fn read_topology(&self) -> Result<Option<Topology>> {
        let read = |path: &PathBuf| Topology::read(path, self.link_bandwidth);
        self.topology.as_ref().map(read).transpose()
    }

    pub fn supports_forest(&self, layout: LayoutSize) -> bool {
        self.topology.is_some() && layout.node_count > 1
    }
}

impl SiteProfile {
    pub fn parse(document: &TomlDocument) -> Result<Self> {
        let mut profile: Self = document.parse()?;
        for path in [&mut profile.topology, &mut profile.template]
            .into_iter()
            .flatten()
        {
            *path = std::path::absolute(document.resolve_path(&path))?;
        }
        profile.launcher = profile
            .launcher
            .or_else(Launcher::read_command_from_environment);
        let from_environment = env::var("COLLTUNE_BLAS")
            .ok()
            .filter(|value| !value.is_empty());
        profile.blas = match (&profile.blas, from_environment) {
            (Some(name), _) => Some(resolve_library_path(document, name)?),
            (None, Some(name)) => Some(resolve_library_path(&TomlDocument::default(), &name)?),
            (None, None) => None,
        };
        if let Err(error) = profile.get_execution_environment().read_topology() {
            return Err(document.make_error_for_key("topology", "", error));
        }
        Ok(profile)
    }

    pub fn get_execution_environment(&self) -> ExecutionEnvironment {
        ExecutionEnvironment {
            launcher: self.launcher.clone(),
            blas: self.blas.clone(),
            topology: self.topology.clone(),
            link_bandwidth: self.link_bandwidth,
        }
    }

    /// Returns the settings that affect results. Accounts and limits are excluded, so they may
    /// change when a campaign is resumed.
    pub fn build_identity(&self) -> Value {
        json!({
            "kind": self.kind.to_string(),
            "library": Library::get_linked().map(Library::to_string),
            "processor": (self.kind == SiteKind::Local).then(NodeResources::read_cpu_model),
            "queue": self.queue,
            "node_resources": self.node_resources,
            "options": self.options,
            "modules": self.modules,
            "setup": self.setup,
            "launcher": self.launcher,
            "blas": self.blas,
        })
    }
}

/// A string without control characters, which is safe to insert into one line of a job script.
#[derive(Clone, Debug, Serialize)]
pub struct SingleLine(pub String);

impl<'de> Deserialize<'de> for SingleLine {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, |text| {
            ensure!(
                !text.contains(char::is_control),
                "the value must be a single line"
            );
            Ok(Self(text.into()))
        })
    }
}

const NAME_SYMBOLS: &str = "-_+.,:=@/";

/// Accepts a name that every scheduler parses as a single value.
fn deserialize_name<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    deserialize_scalar(deserializer, |text| validate_token(text, NAME_SYMBOLS))
}

/// Like [`deserialize_name`], but also accepts the operators of Slurm's `--constraint`.
fn deserialize_constraint<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    deserialize_scalar(deserializer, |text| {
        validate_token(text, &format!("{NAME_SYMBOLS}&|!*[]()"))
    })
}

fn validate_token(text: &str, symbols: &str) -> Result<Option<String>> {
    let is_allowed = |c: char| c.is_alphanumeric() || symbols.contains(c);
    ensure!(
        !text.is_empty() && text.chars().all(is_allowed),
        "{text:?} must be one word of letters, digits and {symbols}"
    );
    Ok(Some(text.into()))
}

fn deserialize_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    deserialize_scalar(deserializer, units::parse_bytes).map(Some)
}

fn deserialize_positive<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_scalar(deserializer, |text| {
        let number = text
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite() && *number > 0.0);
        ensure!(number.is_some(), "`{text}` is not a positive number");
        Ok(number)
    })
}

/// Accepts a duration such as `30min`, or the schedulers' `HH:MM:SS`.
fn deserialize_walltime<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    deserialize_scalar(deserializer, |text| {
        let walltime = match super::scheduler::parse_walltime(text) {
            Some(walltime) if text.matches(':').count() == 2 => walltime,
            _ => units::parse_duration(text)?,
        };
        ensure!(
            walltime.as_secs() >= 60,
            "the walltime must be at least 1 minute"
        );
        Ok(Some(walltime))
    })
}
