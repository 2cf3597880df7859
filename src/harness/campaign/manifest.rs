//! Reads and writes `campaign.json`, which records the suite, site and settings of a campaign, and
//! checks that a resumed campaign matches them.
//!
//! Later releases must be able to resume a campaign. Only the keys that are set are compared, so
//! that new keys can be added, and omitted settings keep the defaults that are recorded here.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::CampaignOptions;
use crate::harness::site::{self, SiteHandle};
use crate::harness::suite::{MeasurementSettings, Suite};
use crate::model::results::Task;
use crate::runtime::system::{describe_differences, ensure_single_system};
use crate::util::files;

/// The format version of the entire campaign directory.
const VERSION: u32 = 1;
const FILE_NAME: &str = "campaign.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CampaignManifest {
    version: u32,
    #[serde(rename = "colltune")]
    colltune_version: String,
    /// In RFC 3339.
    #[serde(rename = "started")]
    pub start_time: String,
    /// The host that started the campaign. Each launch records its own hosts under `jobs/`.
    host: String,
    pub directory: String,
    pub command: String,
    pub site_name: String,
    site: Value,
    /// The part of the `system` column that is known before a job starts.
    #[serde(default)]
    system: Option<String>,
    /// The suite's name, if it is built in.
    #[serde(rename = "shipped_suite")]
    builtin_suite: Option<String>,
    suite_text: String,
    /// The suite keys that select cells and algorithms.
    suite: Value,
    /// The hash of each arrival trace that the campaign has used, by file name.
    #[serde(rename = "traces")]
    trace_hashes: BTreeMap<String, String>,
    settings: MeasurementSettings,
    /// The default settings of the release that started the campaign.
    defaults: MeasurementSettings,
    /// The number of tasks in a full sweep of the suite.
    #[serde(rename = "planned")]
    pub planned_task_count: usize,
    /// The row count at which the command is complete. `tune` sets it only when it finishes.
    #[serde(rename = "rows_when_done")]
    pub final_row_count: Option<usize>,
}

impl CampaignManifest {
    pub fn new(suite: &Suite, site: &SiteHandle, plan: &[Task]) -> Result<Self> {
        let arguments = env::args_os().map(|argument| argument.to_string_lossy().into_owned());
        let arguments = arguments.collect_vec();
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Ok(Self {
            version: VERSION,
            colltune_version: env!("CARGO_PKG_VERSION").into(),
            start_time: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            host: host.trim().into(),
            command: shlex::try_join(arguments.iter().map(String::as_str))?,
            directory: env::current_dir()?.to_string_lossy().into_owned(),
            site_name: site.name.clone(),
            site: remove_empty_values(site.identity.clone()),
            system: Some(site.site.predict_system()),
            builtin_suite: get_builtin_name(suite),
            suite_text: suite.document.text.clone(),
            suite: remove_empty_values(serde_json::to_value(suite)?),
            trace_hashes: hash_traces(plan),
            settings: suite.settings.clone(),
            defaults: MeasurementSettings::default(),
            planned_task_count: plan.len(),
            final_row_count: None,
        })
    }

    /// `None` if `directory` contains no campaign.
    pub fn find(directory: &Path) -> Result<Option<Self>> {
        site::read_versioned_json(&directory.join(FILE_NAME), VERSION)
    }

    pub fn read(directory: &Path) -> Result<Self> {
        Self::find(directory)?.with_context(|| {
            format!(
                "{} contains no campaign: it has no {FILE_NAME}",
                directory.display()
            )
        })
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        files::write_atomically(
            &directory.join(FILE_NAME),
            serde_json::to_string_pretty(self)? + "\n",
        )
    }

    /// Parses `suite` as the release that started the campaign did: with that release's defaults
    /// and, for a built-in suite, its text.
    pub fn restore_original_suite(&self, suite: Suite) -> Result<Suite> {
        let is_same_builtin =
            self.builtin_suite.is_some() && self.builtin_suite == get_builtin_name(&suite);
        let mut document = suite.document;
        if is_same_builtin {
            document.text.clone_from(&self.suite_text);
        }
        Suite::parse(document, &self.defaults)
    }

    /// Returns an error unless the results of `next` are comparable with this campaign's.
    /// `options.extend` allows other cells and algorithms, and `options.across_systems` allows
    /// other site and MPI settings.
    pub fn check_compatible(&self, next: &Self, options: CampaignOptions) -> Result<()> {
        let name = &self.site_name;
        let select_fixed_keys =
            |site: &Value| json!({"kind": site["kind"], "library": site["library"]});
        if let Some(keys) = format_differing_keys(
            &select_fixed_keys(&self.site),
            &select_fixed_keys(&next.site),
        ) {
            bail!(
                "the campaign was measured on another site, `{name}`, which differs in {keys}; choose another --out"
            );
        }
        if !options.across_systems {
            let systems = [&self.system, &next.system].into_iter().flatten();
            let systems = systems.map(String::as_str).dedup().collect_vec();
            if let Some(mut keys) = format_differing_keys(&self.site, &next.site) {
                if systems.len() > 1 {
                    keys += &format!(" ({})", describe_differences(&systems));
                }
                bail!(
                    "the campaign was measured on another site, `{name}`, which differs in {keys}; choose another --out, or combine them with --across system"
                );
            }
            // An empty system here means that nothing is set. The added `site` field keeps it from
            // being printed as `not recorded`.
            let systems = systems
                .iter()
                .map(|system| format!("site={name}; {system}"))
                .collect_vec();
            ensure_single_system(systems.iter().map(String::as_str))?;
        }
        if let Some(keys) = format_differing_keys(&json!(self.settings), &json!(next.settings)) {
            // Suite keys for durations have no `_s` suffix.
            let keys = keys.replace("_s`", "`");
            bail!(
                "the suite has changed in its measurement settings ({keys}); choose another --out"
            );
        }
        for (file, hash) in &next.trace_hashes {
            if self
                .trace_hashes
                .get(file)
                .is_some_and(|recorded_hash| recorded_hash != hash)
            {
                bail!("the trace {file} has changed; rename it, or choose another --out");
            }
        }
        match format_differing_keys(&self.suite, &next.suite) {
            Some(keys) if !options.extend => bail!(
                "the suite has changed in {keys}; choose another --out, or add to this campaign with --extend"
            ),
            _ => Ok(()),
        }
    }

    /// Returns `next` with this campaign's origin, defaults and trace hashes.
    pub fn merge_with_next(mut self, mut next: Self) -> Self {
        self.trace_hashes.append(&mut next.trace_hashes);
        Self {
            colltune_version: self.colltune_version,
            start_time: self.start_time,
            host: self.host,
            trace_hashes: self.trace_hashes,
            defaults: self.defaults,
            ..next
        }
    }
}

fn get_builtin_name(suite: &Suite) -> Option<String> {
    let document = &suite.document;
    (document.is_builtin).then(|| document.origin.display().to_string())
}

/// Skips unreadable files, because replayed rows may name traces that are not on this machine.
fn hash_traces(plan: &[Task]) -> BTreeMap<String, String> {
    let files = (plan.iter()).filter_map(|task| task.cell.arrival.strip_prefix("trace:"));
    let hash_file =
        |file: &str| Some((file.into(), site::compute_short_hash(&fs::read(file).ok()?)));
    files.unique().filter_map(hash_file).collect()
}

/// Recursively removes the keys whose values are null, `[]` or `{}`.
fn remove_empty_values(mut value: Value) -> Value {
    if let Value::Object(keys) = &mut value {
        keys.retain(|_, value| {
            *value = remove_empty_values(value.take());
            ![Value::Null, json!([]), json!({})].contains(value)
        });
    }
    value
}

/// Lists the keys whose values differ, ignoring the order of arrays.
fn format_differing_keys(a: &Value, b: &Value) -> Option<String> {
    let differ = |a: &Value, b: &Value| match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            let items = |list: &[Value]| list.iter().map(Value::to_string).collect::<HashSet<_>>();
            items(a) != items(b)
        }
        _ => a != b,
    };
    let keys = [a, b].into_iter().filter_map(Value::as_object);
    let keys = keys.flat_map(|object| object.keys()).unique();
    let differing = keys.filter(|&key| differ(&a[key], &b[key]));
    Some(differing.map(|key| format!("`{key}`")).join(", ")).filter(|keys| !keys.is_empty())
}
