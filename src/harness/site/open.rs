//! Resolves the `--site` argument to a [`Site`].

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};
use strum::VariantArray;

use super::local::LocalSite;
use super::profile::{SiteKind, SiteProfile};
use super::scheduler::SchedulerSite;
use super::{Site, compute_short_hash, replay, simulated};
use crate::harness::launch::{Allocation, Launcher, SchedulerKind};
use crate::util::toml_document::TomlDocument;

const BUILTIN_PROFILES: &[(&str, &str)] = &[
    ("local", include_str!("../../../jobs/local.toml")),
    ("slurm", include_str!("../../../jobs/slurm.toml")),
    ("pbs", include_str!("../../../jobs/pbs.toml")),
    ("torque", include_str!("../../../jobs/torque.toml")),
];

/// Returns the TOML text of a built-in profile, including its comments.
pub fn get_builtin_profile(name: &str) -> Option<&'static str> {
    BUILTIN_PROFILES
        .iter()
        .find(|(builtin_name, _)| *builtin_name == name)
        .map(|(_, text)| *text)
}

/// An opened site, with the name and identity that a campaign records.
pub struct SiteHandle {
    pub site: Box<dyn Site>,
    pub name: String,
    /// Equal for two sites whose results may be stored in the same campaign.
    pub identity: Value,
}

/// Opens `replay:FILE`, a built-in profile or a TOML file.
pub fn open_site(name: &str) -> Result<SiteHandle> {
    let (site, identity) = match name.strip_prefix("replay:") {
        Some(file) => open_replay(Path::new(file))?,
        None => open_profile(name)?,
    };
    Ok(SiteHandle {
        site,
        name: name.into(),
        identity,
    })
}

fn open_replay(file: &Path) -> Result<(Box<dyn Site>, Value)> {
    let site = replay::open_replay_site(file)?;
    Ok((
        site,
        json!({ "kind": "replay", "contents": compute_short_hash(&fs::read(file)?) }),
    ))
}

fn open_profile(name: &str) -> Result<(Box<dyn Site>, Value)> {
    #[derive(Deserialize)]
    struct ProfileHeader {
        kind: Option<SiteKind>,
    }
    let document = TomlDocument::load_file_or_builtin(
        "site",
        Path::new(name),
        &[BUILTIN_PROFILES, simulated::BUILTIN_MACHINES].concat(),
    )?;
    let kind = document.parse::<ProfileHeader>()?.kind.with_context(|| {
        let kinds = SiteKind::VARIANTS.iter().format(", ");
        format!("{name}: the site file must set `kind` to one of: {kinds}")
    })?;
    if kind == SiteKind::Simulated {
        return Ok((
            simulated::open_simulated_site(&document)?,
            document.parse()?,
        ));
    }
    let profile = SiteProfile::parse(&document)?;
    let identity = profile.build_identity();
    let scheduler_kind = match profile.kind {
        SiteKind::Slurm => Some(SchedulerKind::Slurm),
        SiteKind::Pbs => Some(SchedulerKind::Pbs),
        SiteKind::Torque => Some(SchedulerKind::Torque),
        SiteKind::Local | SiteKind::Simulated => None,
    };
    Launcher::require_library()?;
    let allocation = Allocation::current()?;
    let site: Box<dyn Site> = match scheduler_kind {
        Some(scheduler_kind) if allocation.scheduler_kind.is_none() => {
            Box::new(SchedulerSite::new(scheduler_kind, profile)?)
        }
        _ => Box::new(LocalSite::new(
            profile.get_execution_environment(),
            allocation,
        )),
    };
    Ok((site, identity))
}
