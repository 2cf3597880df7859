//! Builds the `system` column of a simulated site's rows.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::compute_short_hash;
use crate::model::simulator::{BUILTIN_MACHINES, MachineModel};
use crate::runtime::system::{SystemDescription, describe_file};
use crate::util::toml_document::TomlDocument;

/// Identifies a built-in model by name and hash, and any other model by its parameters. The site
/// file's name and comments do not affect the result.
pub fn describe_model(model: &MachineModel) -> Result<String> {
    let text = model.to_toml()?;
    let is_same_model = |(name, profile): &&(&str, &str)| {
        let parsed = MachineModel::parse(&TomlDocument::new(name, profile));
        parsed
            .and_then(|builtin| builtin.to_toml())
            .is_ok_and(|builtin_text| builtin_text == text)
    };
    let mut system = SystemDescription::default();
    if let Some((name, _)) = BUILTIN_MACHINES.iter().find(is_same_model) {
        let system = system.with_field("machine", &format!("simulated {name}"));
        return Ok(system
            .with_field("model", &compute_short_hash(text.as_bytes()))
            .to_string());
    }
    let tables = serde_json::to_value(model)?;
    for (table, parameters) in tables.as_object().into_iter().flatten() {
        for (key, value) in parameters.as_object().into_iter().flatten() {
            let value = match value {
                Value::Null => continue,
                Value::String(path) if key == "shape" && model.is_from_topology_file() => {
                    describe_file(Path::new(path))
                }
                Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            system = system.with_field(&format!("{table}.{key}"), &value);
        }
    }
    Ok(system.with_field("machine", "simulated").to_string())
}
