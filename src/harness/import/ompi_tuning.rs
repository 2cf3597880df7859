//! Derives run parameters from the directory tree of ompi-collectives-tuning, whose files are named
//! `output/COLLECTIVE/ALGORITHM_RANKSranks_runN.out`.

use std::collections::hash_map::Entry;
use std::fs;
use std::path::{self, Path, PathBuf};

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::collective::Collective;
use crate::model::results::{Row, Status};
use crate::runtime::library::{CallProperties, Library, LibraryFamily, LibraryVersion, openmpi};
use crate::util::files;

/// The `mpirun` options that override the block mapping of ranks to nodes.
const REMAPPING_OPTIONS: &[&str] = &[
    "map-by",
    "pernode",
    "persocket",
    "bynode",
    "-N ",
    "hostfile",
];

/// The parameters of one run, from its file name and directory.
pub struct TuningRun {
    algorithm_id: usize,
    pub rank_count: u32,
    /// The maximum over all runs in the directory.
    pub max_rank_count: u32,
    pub cores_per_node: Option<u32>,
}

fn parse_file_name(file: &Path) -> Option<(usize, u32)> {
    let (algorithm_id, rest) = file.file_name()?.to_str()?.split_once('_')?;
    let (rank_count, _) = rest.split_once("ranks_run")?;
    Some((
        algorithm_id.parse().ok()?,
        rank_count
            .parse()
            .ok()
            .filter(|&rank_count| rank_count > 0)?,
    ))
}

/// The parameters common to all runs in a directory.
struct RunDirectory {
    max_rank_count: u32,
    cores_per_node: Option<u32>,
}

impl RunDirectory {
    fn read(path: &Path) -> Result<Self> {
        let entries = fs::read_dir(path)?.flatten();
        let rank_counts = entries.filter_map(|entry| Some(parse_file_name(&entry.path())?.1));
        let mut configs = path
            .ancestors()
            .take(3)
            .map(|ancestor| ancestor.join("config"));
        let config = configs.find(|config| config.is_file());
        let config = config.as_deref().map(files::read_text).transpose()?;
        Ok(Self {
            max_rank_count: rank_counts.max().unwrap_or(0),
            cores_per_node: config.as_deref().and_then(parse_cores_per_node),
        })
    }
}

/// Avoids rescanning a directory, which may contain thousands of runs.
#[derive(Default)]
pub struct RunDirectoryCache(FxHashMap<PathBuf, RunDirectory>);

impl RunDirectoryCache {
    /// Returns `None` if the file name does not follow the pattern of ompi-collectives-tuning.
    pub fn identify_run(&mut self, file: &Path) -> Result<Option<TuningRun>> {
        let Some((algorithm_id, rank_count)) = parse_file_name(file) else {
            return Ok(None);
        };
        let directory = match self.0.entry(path::absolute(file)?.with_file_name("")) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let directory = RunDirectory::read(entry.key())?;
                entry.insert(directory)
            }
        };
        Ok(Some(TuningRun {
            algorithm_id,
            rank_count,
            max_rank_count: directory.max_rank_count,
            cores_per_node: directory.cores_per_node,
        }))
    }
}

impl TuningRun {
    pub fn get_algorithm_name(&self, collective: &str) -> String {
        let Some(index) = self.algorithm_id.checked_sub(1) else {
            return DEFAULT.to_owned();
        };
        let mut algorithms =
            (openmpi::ALGORITHMS.iter()).filter(|info| info.collective.name() == collective);
        let name = algorithms
            .nth(index)
            .map_or(self.algorithm_id.to_string(), |info| info.name.to_owned());
        format!("{}/{name}", openmpi::PROVIDER)
    }
}

fn parse_cores_per_node(config: &str) -> Option<u32> {
    let get_value = |key: &str| {
        let mut settings = config.lines().filter_map(|line| line.split_once(':'));
        Some(settings.find(|(name, _)| name.trim() == key)?.1)
    };
    let options = get_value("mpirun_options").unwrap_or_default();
    let core_count = get_value("number_of_cores_per_node")?.trim().parse().ok()?;
    (core_count > 0
        && !REMAPPING_OPTIONS
            .iter()
            .any(|option| options.contains(option)))
    .then_some(core_count)
}

/// Marks `row` as `unsupported` if Open MPI fell back to another algorithm. ompi-collectives-tuning
/// does not check that the forced algorithm ran.
pub fn mark_substitution(row: &mut Row) {
    let (Ok(algorithm), Ok(mut call)) = (
        row.task.algorithm.parse(),
        CallProperties::from_cell(&row.task.cell),
    ) else {
        return;
    };
    if !Collective::is_reduction(call.collective) {
        call.element_bytes = 1;
    }
    let library = Library {
        family: LibraryFamily::OpenMpi,
        version: LibraryVersion::default(),
    };
    if let (Status::Ok, Err(reason)) = (row.status, library.check_preconditions(&algorithm, &call))
    {
        (row.status, row.note) = (
            Status::Unsupported,
            format!("{reason}: the latency is that of a fallback algorithm"),
        );
    }
}
