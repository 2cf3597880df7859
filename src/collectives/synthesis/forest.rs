//! Synthesizes, stores and validates the spanning trees that the `forest` algorithm uses.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Error, Result, ensure};
use itertools::Itertools;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::{
    HostRoute, MAX_TREES_PER_ROOT, MappedForest, SpanningTree, TreePacking, TreePhase, TreeStyle,
};
use crate::collectives::collective::Collective;
use crate::collectives::topology::Topology;
use crate::util::files;

const VERSION: u32 = 1;
/// The subdirectory of a campaign that contains its forests.
const FOREST_DIRECTORY: &str = "forests";
/// Up to this host count, bcast and reduce trees are packed for every root; above it, only for the
/// first host.
const MAX_HOSTS_FOR_ALL_ROOTS: usize = 64;

/// The spanning trees of one or more collectives on one set of hosts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "StoredForest", into = "StoredForest")]
pub struct Forest {
    stored: StoredForest,
    /// The topology's node names, and each packing's routes by phase, style and first root. Only
    /// the simulator uses them, so they are not serialized.
    names: Vec<String>,
    routes: BTreeMap<(TreePhase, TreeStyle, u32), Vec<HostRoute>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct StoredForest {
    version: u32,
    hosts: Vec<String>,
    /// Sorted by root. Narrow trees are the fallback where there are no shallow ones.
    trees: BTreeMap<TreePhase, BTreeMap<TreeStyle, Vec<SpanningTree>>>,
}

impl Forest {
    /// Above this host count, shallow trees are slow to pack and give each host too many peers.
    pub const MAX_SHALLOW_HOSTS: usize = 256;

    /// Whether there is a `forest` algorithm for the collective.
    pub fn supports(collective: Collective) -> bool {
        !TreePhase::for_collective(collective).is_empty()
    }

    /// Packs trees for those of `collectives` that are [supported](Self::supports).
    pub fn synthesize(topology: &Topology, collectives: &[Collective]) -> Result<Self> {
        let hosts = topology.hosts();
        let has_switches = topology.names().len() > hosts.len();
        let needs_both_styles = has_switches && hosts.len() <= Self::MAX_SHALLOW_HOSTS;
        let styles = &[TreeStyle::Narrow, TreeStyle::Shallow][..1 + usize::from(needs_both_styles)];
        let mut trees: BTreeMap<_, BTreeMap<_, Vec<_>>> = BTreeMap::new();
        let mut routes = BTreeMap::new();
        let phases = collectives
            .iter()
            .flat_map(|&collective| TreePhase::for_collective(collective));
        for &phase in phases.sorted().dedup().filter(|_| hosts.len() > 1) {
            let is_for_each_root = phase.has_one_root() && hosts.len() <= MAX_HOSTS_FOR_ALL_ROOTS;
            let roots = 0..if is_for_each_root { hosts.len() } else { 1 };
            for (&style, root) in styles.iter().cartesian_product(roots) {
                let packing = TreePacking::with_bounded_tree_count(topology, phase, root, style)?;
                let style_trees = trees.entry(phase).or_default().entry(style).or_default();
                style_trees.extend(packing.trees);
                let packing_routes = packing.routes.into_values().flatten().collect();
                routes.insert((phase, style, root as u32), packing_routes);
            }
        }
        Ok(Self {
            stored: StoredForest {
                version: VERSION,
                hosts: hosts.to_vec(),
                trees,
            },
            names: topology.names().to_vec(),
            routes,
        })
    }

    pub fn hosts(&self) -> &[String] {
        &self.stored.hosts
    }

    /// Maps the trees onto a communicator. Returns `None` unless its ranks are on exactly these
    /// hosts.
    pub fn map_to_ranks(self: &Arc<Self>, rank_hosts: &[impl AsRef<str>]) -> Option<MappedForest> {
        MappedForest::new(self, rank_hosts)
    }

    /// Saves the forest in a campaign directory, merged with any saved forest for the same hosts.
    pub fn save_in(&self, campaign_directory: &Path) -> Result<()> {
        let hash = FxBuildHasher.hash_one(self.hosts());
        let name = format!("{}-hosts-{hash:016x}.json", self.hosts().len());
        let path = campaign_directory.join(FOREST_DIRECTORY).join(name);
        let mut forests = vec![Arc::new(self.clone())];
        if path.exists() {
            Self::load(&path)?.merge_into(&mut forests);
        }
        files::write_atomically(&path, serde_json::to_vec(&forests[0])?)
    }

    /// Appends `self` to `forests`, or adds its missing phases to an existing forest for the same
    /// hosts.
    pub fn merge_into(self, forests: &mut Vec<Arc<Self>>) {
        let Some(existing) = forests
            .iter_mut()
            .find(|forest| forest.hosts() == self.hosts())
        else {
            return forests.push(Arc::new(self));
        };
        for (phase, trees) in self.stored.trees {
            (Arc::make_mut(existing).stored.trees.entry(phase)).or_insert(trees);
        }
    }

    /// Loads the forests that [`Self::save_in`] wrote to a campaign directory.
    pub fn load_from(campaign_directory: &Path) -> Result<Vec<Arc<Self>>> {
        let directory = campaign_directory.join(FOREST_DIRECTORY);
        let paths: io::Result<Vec<_>> = match fs::read_dir(&directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            listing => listing.and_then(|entries| entries.map_ok(|entry| entry.path()).collect()),
        };
        let paths = paths.with_context(|| format!("cannot read {}", directory.display()))?;
        (paths.iter().sorted())
            .filter(|path| {
                path.extension()
                    .is_some_and(|extension| extension == "json")
            })
            .map(|path| Self::load(path).map(Arc::new))
            .collect()
    }

    fn load(path: &Path) -> Result<Self> {
        serde_json::from_str(&files::read_text(path)?)
            .with_context(|| format!("in the forest {}", path.display()))
    }

    /// A phase's trees, sorted by root.
    pub(super) fn get_trees(&self, phase: TreePhase, style: TreeStyle) -> &[SpanningTree] {
        self.get_trees_with_fallback(phase, style)
            .map_or(&[], |(_, trees)| trees)
    }

    fn get_trees_with_fallback(
        &self,
        phase: TreePhase,
        style: TreeStyle,
    ) -> Option<(&TreeStyle, &Vec<SpanningTree>)> {
        let styles = self.stored.trees.get(&phase)?;
        styles.get_key_value(&style).or(styles.first_key_value())
    }

    /// The paths of a phase, each with the fraction of a root's data that it carries.
    pub(super) fn list_routes(
        &self,
        phase: TreePhase,
        style: TreeStyle,
        root: u32,
    ) -> Vec<(Vec<&str>, f64)> {
        let Some((&style, trees)) = self.get_trees_with_fallback(phase, style) else {
            return Vec::new();
        };
        let root = if phase.has_one_root() { root } else { 0 };
        let root_trees = trees.iter().filter(|tree| tree.root == root);
        let total_copies = root_trees.map(|tree| tree.copies).sum::<i64>() as f64;
        let routes = self.routes.get(&(phase, style, root)).into_iter().flatten();
        let named_paths = routes.map(|HostRoute { path, copies }| {
            let path = path.iter().map(|&node| self.names[node as usize].as_str());
            (path.collect(), *copies as f64 / total_copies)
        });
        named_paths.collect()
    }
}

impl PartialEq for Forest {
    fn eq(&self, other: &Self) -> bool {
        self.stored == other.stored
    }
}

impl From<Forest> for StoredForest {
    fn from(forest: Forest) -> Self {
        forest.stored
    }
}

impl TryFrom<StoredForest> for Forest {
    type Error = Error;

    fn try_from(stored: StoredForest) -> Result<Self> {
        files::ensure_version(stored.version, VERSION)?;
        let host_count = stored.hosts.len();
        for (&phase, styles) in &stored.trees {
            for trees in styles.values() {
                validate_trees(trees, phase, host_count)?;
            }
        }
        Ok(Self {
            stored,
            names: Vec::new(),
            routes: BTreeMap::new(),
        })
    }
}

/// Rejects corrupt trees, which would make ranks deadlock or lose data.
fn validate_trees(trees: &[SpanningTree], phase: TreePhase, host_count: usize) -> Result<()> {
    for (number, tree) in (1..).zip(trees) {
        let mut nodes = tree.parents.iter().chain([&tree.root]);
        let is_spanning = tree.parents.len() == host_count
            && nodes.all(|&node| (node as usize) < host_count)
            && tree.list_breadth_first().len() == host_count;
        ensure!(is_spanning, "{phase} tree {number} does not span the hosts");
        ensure!(
            (1..=MAX_TREES_PER_ROOT.into()).contains(&tree.copies),
            "{phase} tree {number} needs from 1 to {MAX_TREES_PER_ROOT} copies"
        );
    }
    let roots = trees.iter().map(|tree| tree.root).dedup().collect_vec();
    ensure!(
        host_count > 1 && roots.is_sorted() && (phase.has_one_root() || roots.len() == host_count),
        "the {phase} trees are not sorted by root, or a host has none"
    );
    Ok(())
}
