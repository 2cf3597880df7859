//! Parses, formats and compares the `system` column: `key=value` fields separated by `; `.

use std::fmt;

use anyhow::{Result, ensure};
use itertools::Itertools;

const SEPARATOR: &str = "; ";

/// These fields come first, in this order.
const LEADING_KEYS: [&str; 4] = ["machine", "partition", "cpu", "preload"];

/// The maximum number of systems, and of differing fields, in a message.
const MAX_LISTED_COUNT: usize = 8;

/// For example, `machine=nurion; partition=normal; cpu=Xeon Phi 7250; OMPI_MCA_btl=tcp,self`. Two
/// systems are the same if their strings are equal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SystemDescription {
    fields: Vec<(String, String)>,
}

impl SystemDescription {
    /// Accepts any text, since users fill in the column too. Text without `=` has the key `name`.
    pub fn parse(text: &str) -> Self {
        let fields = text.split(SEPARATOR).filter(|field| !field.is_empty());
        let fields = fields.map(|field| field.split_once('=').unwrap_or(("name", field)));
        Self {
            fields: fields
                .map(|(key, value)| (key.to_owned(), value.to_owned()))
                .collect(),
        }
    }

    /// Adds a field, on one line and free of the separator. An empty `value` adds nothing.
    pub fn with_field(mut self, key: &str, value: &str) -> Self {
        let value = value.split_whitespace().join(" ").replace(SEPARATOR, ";");
        if !value.is_empty() {
            let rank_key = |key: &str| {
                let index = LEADING_KEYS.iter().position(|leading| *leading == key);
                index.unwrap_or(LEADING_KEYS.len())
            };
            let index =
                (self.fields).partition_point(|(other, _)| rank_key(other) <= rank_key(key));
            self.fields.insert(index, (key.to_owned(), value));
        }
        self
    }

    pub fn get_field(&self, key: &str) -> Option<&str> {
        let field = self.fields.iter().find(|(name, _)| name == key);
        field.map(|(_, value)| value.as_str())
    }
}

impl fmt::Display for SystemDescription {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let fields = (self.fields.iter()).map(|(key, value)| format!("{key}={value}"));
        write!(f, "{}", fields.format(SEPARATOR))
    }
}

/// Returns the single distinct value in `systems`, or an error if there are several.
pub fn ensure_single_system<'a>(systems: impl Iterator<Item = &'a str>) -> Result<Option<&'a str>> {
    let systems = systems.dedup().unique().collect_vec();
    ensure!(
        systems.len() <= 1,
        "the results would mix systems ({}); keep them separate, or combine them with --across system",
        describe_differences(&systems)
    );
    Ok(systems.first().copied())
}

/// A short label for each of the distinct `systems`: its fields that not all of them share.
pub fn label_systems(systems: &[&str]) -> Vec<String> {
    let list_fields = |system| str::split(system, SEPARATOR).unique();
    let counts = systems
        .iter()
        .flat_map(|&system| list_fields(system))
        .counts();
    let create_label = |&system| {
        let mut fields = list_fields(system).filter(|field| counts[field] < systems.len());
        match fields.join(SEPARATOR) {
            label if !label.is_empty() || systems.len() == 1 => label,
            _ if str::is_empty(system) => "system not recorded".to_owned(),
            _ => "no other settings".to_owned(),
        }
    };
    systems.iter().map(create_label).collect()
}

/// Lists the fields in which `systems` differ, with their values in the order of `systems`:
/// ``OMPI_MCA_btl: unset or `tcp,self` ``.
pub fn describe_differences(systems: &[&str]) -> String {
    let systems = &systems[..systems.len().min(MAX_LISTED_COUNT)];
    let descriptions = systems.iter().map(|text| SystemDescription::parse(text));
    let descriptions = descriptions.collect_vec();
    let keys = descriptions.iter().flat_map(|system| &system.fields);
    let differences = keys.map(|(key, _)| key).unique().filter_map(|key| {
        let values = descriptions.iter().map(|system| system.get_field(key));
        let values = values.unique().collect_vec();
        let quote = |value: &Option<&str>| value.map_or("unset".into(), |text| format!("`{text}`"));
        (values.len() > 1).then(|| format!("{key}: {}", values.iter().map(quote).join(" or ")))
    });
    let mut differences = differences.collect_vec();
    if differences.is_empty() || systems.contains(&"") {
        let quote = |text: &&str| match *text {
            "" => "not recorded".to_owned(),
            text => format!("`{text}`"),
        };
        return systems.iter().map(quote).join(" or ");
    }
    if differences.len() > MAX_LISTED_COUNT {
        let omitted_count = differences.drain(MAX_LISTED_COUNT..).count();
        differences.push(format!("and {omitted_count} more"));
    }
    differences.join("; ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn description_round_trips_values_with_separators() {
        let description = SystemDescription::default()
            .with_field("cpu", " Xeon \n Gold ")
            .with_field("partition", "")
            .with_field("I_MPI_ADJUST_BCAST", "1:0-8; 2:9-64");
        let text = description.to_string();
        assert_eq!(text, "cpu=Xeon Gold; I_MPI_ADJUST_BCAST=1:0-8;2:9-64");
        assert_eq!(SystemDescription::parse(&text), description);
    }

    #[test]
    fn label_systems_omits_shared_fields() {
        assert_eq!(label_systems(&["machine=a"]), [""]);
        assert_eq!(
            label_systems(&["machine=a", "machine=a; btl=tcp"]),
            ["no other settings", "btl=tcp"]
        );
    }

    #[test]
    fn describe_differences_omits_equal_fields() {
        assert_eq!(
            describe_differences(&["machine=a; cpu=x", "machine=a; cpu=y; btl=tcp"]),
            "cpu: `x` or `y`; btl: unset or `tcp`"
        );
        assert_eq!(describe_differences(&["", "a"]), "not recorded or `a`");
    }
}
