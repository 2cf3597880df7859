//! Checks that each layer of `src/` uses only the layers before it.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

const LAYERS: [&str; 7] = [
    "util",
    "collectives",
    "runtime",
    "model",
    "harness",
    "tuning",
    "cli",
];

fn list_rust_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| list_rust_files(&entry.unwrap().path()))
            .collect(),
        Err(_) if path.extension().is_some_and(|extension| extension == "rs") => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

#[test]
fn layers_use_only_lower_layers() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut violations = Vec::new();
    for (index, layer) in LAYERS[..LAYERS.len() - 1].iter().enumerate() {
        let higher_layers = LAYERS[index + 1..].join("|");
        // `crate::{...}` could hide a higher layer, and only the top layer parses arguments.
        let pattern = format!(r"\bcrate::(\{{|({higher_layers})\b)|\bclap::");
        let pattern = Regex::new(&pattern).unwrap();
        let paths = list_rust_files(&source_directory.join(layer));
        assert!(!paths.is_empty(), "src/{layer} has no files");
        for path in paths {
            if let Some(usage) = pattern.find(&fs::read_to_string(&path).unwrap()) {
                violations.push(format!("{} uses `{}`", path.display(), usage.as_str()));
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}
