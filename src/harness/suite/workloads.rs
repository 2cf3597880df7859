//! Expands a suite's workload names and its `[blas]` and `[ga]` sections into tasks.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, iproduct};
use serde::{Deserialize, Deserializer, Serialize};
use strum::VariantArray;

use super::values::{deserialize_bandwidth, deserialize_list};
use super::{Suite, list_or_default};
use crate::collectives::layout::LayoutSize;
use crate::model::results::{Cell, Task};
use crate::model::workloads::{
    BlasRoutine, DataLayout, FitnessFunction, Granularity, Workload, WorkloadConfig,
};
use crate::util::suggest;
use crate::util::toml_document::{TomlDocument, deserialize_scalar};

const MAX_TASKS: usize = 200_000;
/// Keeps the element count of a padded matrix within a 32-bit BLAS integer.
const MAX_ORDER: u64 = 45_000;
const MAX_PADDING: u64 = 1024;
const MAX_LENGTH: u64 = i32::MAX as u64;
const MAX_GENES: u64 = 1 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BlasSection {
    library: Option<String>,
    #[serde(deserialize_with = "deserialize_count")]
    threads: Option<usize>,
    peak_gflops: Option<f64>,
    #[serde(deserialize_with = "deserialize_bandwidth")]
    bandwidth: Option<f64>,
    #[serde(deserialize_with = "deserialize_list")]
    level1: Vec<u64>,
    #[serde(deserialize_with = "deserialize_list")]
    level2: Vec<u64>,
    #[serde(deserialize_with = "deserialize_list")]
    level3: Vec<u64>,
    #[serde(deserialize_with = "deserialize_list")]
    padding: Vec<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GaSection {
    #[serde(deserialize_with = "deserialize_list")]
    genes: Vec<u64>,
    range: Option<[f64; 2]>,
    #[serde(deserialize_with = "deserialize_count")]
    population: Option<usize>,
    #[serde(deserialize_with = "deserialize_count")]
    generations: Option<usize>,
    #[serde(deserialize_with = "deserialize_list")]
    work_items: Vec<u32>,
    #[serde(deserialize_with = "deserialize_list")]
    batch: Vec<u32>,
    #[serde(deserialize_with = "deserialize_list")]
    devices: Vec<u32>,
}

fn deserialize_count<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<usize>, D::Error> {
    deserialize_scalar(deserializer, <u32 as super::ListItem>::parse)
        .map(|count| Some(count as usize))
}

/// Resolves a path relative to the document's directory. A bare library name is left to the dynamic
/// loader.
pub fn resolve_library_path(document: &TomlDocument, name: &str) -> Result<String> {
    Ok(match name.contains('/') {
        true => (std::path::absolute(document.resolve_path(name))?.display()).to_string(),
        false => name.to_owned(),
    })
}

/// A workload name from a suite: `KIND[:KERNEL[:SIZE]]`, where the kernel is a BLAS routine or a
/// fitness function.
struct WorkloadSelector<'a> {
    kind: String,
    kernel: Option<&'a str>,
    size: Option<u64>,
}

impl<'a> WorkloadSelector<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let mut parts = text.splitn(3, ':').map(str::trim);
        let (kind, kernel) = (parts.next().unwrap_or_default(), parts.next());
        let parse_size =
            |size: &str| (size.parse()).with_context(|| format!("`{size}` is not a size"));
        Ok(Self {
            kind: kind.to_lowercase(),
            kernel,
            size: parts.next().map(parse_size).transpose()?,
        })
    }

    /// Returns the selector's size if it has one, otherwise `listed`.
    fn resolve_sizes(&self, listed: Vec<u64>, max_size: u64) -> Result<Vec<usize>> {
        let check = |size: u64| {
            ensure!(
                (1..=max_size).contains(&size),
                "the size {size} is not from 1 to {max_size}"
            );
            Ok(size as usize)
        };
        let sizes = self.size.map_or(listed, |size| vec![size]);
        sizes.into_iter().map(check).collect()
    }

    fn list_functions(&self) -> Vec<&'a str> {
        (self.kernel).map_or(FitnessFunction::builtin_names().to_vec(), |kernel| {
            vec![kernel]
        })
    }
}

/// Whether `arrival` names a workload instead of a synthetic pattern.
pub(super) fn is_workload(arrival: &str) -> bool {
    let kind = arrival.split(':').next().unwrap_or_default();
    ["blas", "ga"].contains(&kind.trim().to_lowercase().as_str())
}

/// Returns the function name as it appears in results: the file name in lowercase.
fn normalize_function_name(kernel: &str) -> String {
    let file = Path::new(kernel).file_name().unwrap_or_default();
    file.to_string_lossy().to_lowercase()
}

impl Suite {
    /// Whether the suite runs a workload, as a benchmark or as an arrival pattern.
    pub fn uses_workloads(&self) -> bool {
        self.workload_names().next().is_some()
    }

    /// Yields each workload name with the suite key that lists it.
    fn workload_names(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let arrivals = self.arrivals.iter().filter(|name| is_workload(name));
        let benchmarks = self.workloads.iter().map(|name| ("workloads", name));
        benchmarks.chain(arrivals.map(|name| ("arrivals", name)))
    }

    /// Validates the workload names and keys, and loads the fitness functions.
    pub(super) fn load_workload_config(&self, defaults: &WorkloadConfig) -> Result<WorkloadConfig> {
        let (blas, ga, document) = (&self.blas, &self.ga, &self.document);
        let peak_rates = match (blas.peak_gflops, blas.bandwidth) {
            (None, None) => None,
            (Some(peak), Some(bandwidth)) if peak.is_normal() && peak > 0.0 => {
                Some([peak * 1e9, bandwidth])
            }
            _ => {
                let cause = "set both `peak_gflops` (greater than 0) and `bandwidth`, or neither";
                return Err(document.make_error_for_key("blas", "", cause));
            }
        };
        if blas.padding.iter().any(|&padding| padding > MAX_PADDING) {
            let cause = format!("`padding` exceeds the limit of {MAX_PADDING}");
            return Err(document.make_error_for_key("blas", "", cause));
        }
        if (ga.range).is_some_and(|[low, high]| !(high - low).is_finite() || low >= high) {
            let cause = "`range` must be [min, max] with finite min < max";
            return Err(document.make_error_for_key("ga", "", cause));
        }
        let library = blas.library.as_deref();
        let mut config = WorkloadConfig {
            library: (library.map(|name| resolve_library_path(document, name))).transpose()?,
            thread_count: blas.threads.unwrap_or(defaults.thread_count),
            peak_rates,
            population_size: ga.population.unwrap_or(defaults.population_size),
            generation_count: ga.generations.unwrap_or(defaults.generation_count),
            functions: BTreeMap::new(),
        };
        for (key, name) in self.workload_names() {
            (self.expand_workload(name))
                .and_then(|_| self.load_fitness_functions(name, &mut config))
                .map_err(|cause| document.make_error_for_key(key, name, cause))?;
        }
        Ok(config)
    }

    fn load_fitness_functions(&self, name: &str, config: &mut WorkloadConfig) -> Result<()> {
        let selector = WorkloadSelector::parse(name)?;
        for kernel in selector
            .list_functions()
            .into_iter()
            .filter(|_| selector.kind == "ga")
        {
            let mut function = match kernel.contains(['.', '/']) {
                false => FitnessFunction::load_builtin(kernel)?,
                true => FitnessFunction {
                    file: kernel.to_owned(),
                    source: TomlDocument::read(&self.document.resolve_path(kernel))?.text,
                    range: (self.ga.range).with_context(|| {
                        format!("{kernel} needs a gene `range` under [ga], such as [-5, 5]")
                    })?,
                },
            };
            function.range = self.ga.range.unwrap_or(function.range);
            let previous =
                (config.functions).insert(normalize_function_name(kernel), function.clone());
            ensure!(
                previous.is_none_or(|previous| previous.source == function.source),
                "two different functions are named `{}`; rename one file",
                normalize_function_name(kernel)
            );
        }
        Ok(())
    }

    /// Lists the workloads that `name` selects.
    pub(super) fn expand_workload(&self, name: &str) -> Result<Vec<Workload>> {
        let selector = WorkloadSelector::parse(name)?;
        let mut workloads = Vec::new();
        match selector.kind.as_str() {
            "blas" => {
                let selected = selector.kernel.map(BlasRoutine::from_name).transpose()?;
                for routine in
                    selected.map_or(BlasRoutine::VARIANTS.to_vec(), |kernel| vec![kernel])
                {
                    let sizes = match routine.level() {
                        1 => selector.resolve_sizes(
                            list_or_default(&self.blas.level1, &[1 << 20]),
                            MAX_LENGTH,
                        )?,
                        2 => selector.resolve_sizes(
                            list_or_default(&self.blas.level2, &[1024]),
                            MAX_ORDER,
                        )?,
                        _ => selector
                            .resolve_sizes(list_or_default(&self.blas.level3, &[512]), MAX_ORDER)?,
                    };
                    workloads.extend(sizes.into_iter().map(|n| Workload::Blas(routine, n)));
                }
            }
            "ga" => {
                let gene_counts =
                    selector.resolve_sizes(list_or_default(&self.ga.genes, &[10]), MAX_GENES)?;
                let combinations = iproduct!(selector.list_functions(), gene_counts);
                workloads.extend(combinations.map(|(kernel, gene_count)| {
                    Workload::Ga(normalize_function_name(kernel), gene_count)
                }));
            }
            other => bail!(suggest::make_unknown_name_error(
                "workload",
                other,
                ["blas", "ga"]
            )),
        }
        Ok(workloads)
    }

    /// Lists one task per workload, variant (data layout or granularity) and element of `layouts`.
    pub fn list_workload_tasks(&self, layouts: &[LayoutSize]) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        for name in &self.workloads {
            for (workload, &layout) in iproduct!(self.expand_workload(name)?, layouts) {
                let cell = Cell {
                    placement: "block".into(),
                    ..Cell::new(
                        workload.clone(),
                        layout,
                        workload.working_set_bytes(&self.settings.workloads),
                    )
                };
                tasks.extend(
                    self.list_variants(&workload)
                        .into_iter()
                        .map(|variant| Task {
                            cell: cell.clone(),
                            algorithm: variant.into(),
                        }),
                );
                ensure!(
                    tasks.len() <= MAX_TASKS,
                    "the workloads expand to more than {MAX_TASKS} tasks; shorten their lists"
                );
            }
        }
        Ok(tasks.into_iter().unique().collect())
    }

    fn list_variants(&self, workload: &Workload) -> Vec<String> {
        let (ga, population) = (&self.ga, self.settings.workloads.population_size);
        match workload {
            Workload::Blas(routine, _) => {
                let paddings = match routine.level() {
                    1 => vec![0],
                    _ => list_or_default(&self.blas.padding, &[0, 8]),
                };
                let layouts = iproduct!(paddings, routine.forms());
                let layouts = layouts.map(|(padding, &form)| DataLayout {
                    form,
                    padding: padding as usize,
                });
                layouts.map(|layout| layout.to_string()).collect()
            }
            Workload::Ga(..) => iproduct!(
                list_or_default(&ga.devices, &[1]),
                list_or_default(&ga.work_items, &[1, 32]),
                list_or_default(&ga.batch, &[population as u32])
            )
            .take(MAX_TASKS + 1)
            .map(|(devices, work_items, batch)| Granularity {
                work_item_count: work_items as usize,
                batch_size: population.min(batch as usize),
                device_count: devices as usize,
            })
            .map(|granularity| granularity.to_string())
            .collect(),
        }
    }
}
