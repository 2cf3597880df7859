//! Models queue limits, and finds the smallest job size that satisfies them.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::collectives::layout::LayoutSize;
use crate::harness::launch::NodeResources;
use crate::harness::site::profile::SiteProfile;

/// The permitted per-job range of one resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceRange {
    pub min: u64,
    /// The maximum, and the name of the setting that imposes it.
    max: Option<(u64, String)>,
}

impl ResourceRange {
    pub fn get_max(&self) -> u64 {
        self.max.as_ref().map_or(u64::MAX, |max| max.0)
    }

    pub fn raise_min(&mut self, min: Option<u64>) {
        self.min = self.min.max(min.unwrap_or(0));
    }

    pub fn lower_max(&mut self, max: Option<u64>, setting: &str) {
        if let Some(max) = max.filter(|&max| max < self.get_max()) {
            self.max = Some((max, setting.into()));
        }
    }

    fn check_amount(&self, amount: u64, unit: &str) -> Result<()> {
        if let Some((max, setting)) = &self.max {
            ensure!(
                amount <= *max,
                "it needs {amount} {unit}, but the queue's per-job limit is {max} ({setting})"
            );
        }
        Ok(())
    }
}

/// The limits of one execution queue, including those of any routing queues before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueueLimits {
    pub nodes: ResourceRange,
    pub cpus: ResourceRange,
    pub seconds: ResourceRange,
    pub memory_bytes: ResourceRange,
}

impl QueueLimits {
    pub fn clamp_walltime(&self, walltime: Duration) -> Duration {
        let seconds = walltime.as_secs().max(self.seconds.min);
        Duration::from_secs(seconds.min(self.seconds.get_max()))
    }

    pub fn get_max_memory_per_node(&self, size: JobSize) -> u64 {
        self.memory_bytes.get_max() / u64::from(size.node_count)
    }

    /// Raises `size` to this queue's minimums, and checks it against the maximums.
    fn fit_size(&self, size: JobSize, node: &NodeResources) -> Result<JobSize> {
        let node_cpus = u64::from(node.cpu_count.unwrap_or(u32::MAX).max(1));
        let node_count = u64::from(size.node_count)
            .max(self.nodes.min)
            .max(self.cpus.min.div_ceil(node_cpus));
        // Schedulers reject more CPUs than a node has, so the launcher handles oversubscription.
        let cpus_per_node = u64::from(size.cpus_per_node)
            .min(node_cpus)
            .max(self.cpus.min.div_ceil(node_count));
        self.nodes.check_amount(node_count, "nodes")?;
        (self.cpus).check_amount(node_count.saturating_mul(cpus_per_node), "CPUs")?;
        (self.seconds).check_amount(self.seconds.min, "seconds of walltime")?;
        Ok(JobSize {
            node_count: node_count.try_into()?,
            cpus_per_node: cpus_per_node.try_into()?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobSize {
    pub node_count: u32,
    pub cpus_per_node: u32,
}

impl JobSize {
    /// Returns the smallest size that contains both.
    pub fn union(self, other: Self) -> Self {
        Self {
            node_count: self.node_count.max(other.node_count),
            cpus_per_node: self.cpus_per_node.max(other.cpus_per_node),
        }
    }
}

impl From<LayoutSize> for JobSize {
    fn from(layout: LayoutSize) -> Self {
        Self {
            node_count: layout.node_count,
            cpus_per_node: layout.ranks_per_node,
        }
    }
}

/// What the scheduler reports about the queue to which jobs are submitted.
#[derive(Clone, Debug, PartialEq)]
pub struct SchedulerLimits {
    /// Never empty. A job must satisfy one of them.
    pub destinations: Vec<QueueLimits>,
    /// The queue's name, if it routes jobs to other queues.
    pub routing_queue: Option<String>,
    /// The most common node type.
    pub node: NodeResources,
    /// `None` if any node reports no memory.
    pub smallest_memory_bytes: Option<u64>,
}

impl Default for SchedulerLimits {
    fn default() -> Self {
        Self {
            destinations: vec![QueueLimits::default()],
            routing_queue: None,
            node: NodeResources::default(),
            smallest_memory_bytes: None,
        }
    }
}

impl SchedulerLimits {
    /// Applies the site file's limits. Its node counts override those of a single queue, but only
    /// narrow those of a routing queue's destinations, whose ranges determine the route.
    pub fn apply_profile(&mut self, profile: &SiteProfile) {
        let [min_nodes, max_nodes] =
            [profile.min_nodes, profile.max_nodes].map(|count| Some(u64::from(count?.get())));
        let [min_seconds, max_seconds] =
            [profile.min_walltime, profile.max_walltime].map(|time| Some(time?.as_secs()));
        if let [queue] = &mut self.destinations[..] {
            queue.nodes.min = min_nodes.unwrap_or(queue.nodes.min);
            queue.nodes.max.take_if(|_| max_nodes.is_some());
        }
        for queue in &mut self.destinations {
            queue.nodes.raise_min(min_nodes);
            (queue.nodes).lower_max(max_nodes, "`max_nodes` in the site file");
            queue.seconds.raise_min(min_seconds);
            (queue.seconds).lower_max(max_seconds, "`max_walltime` in the site file");
        }
        if let Some(cores) = profile.cores_per_node {
            (self.node.core_count, self.node.cpu_count) = (Some(cores.get()), Some(cores.get()));
        }
        if let Some(bytes) = profile.memory_per_node {
            self.node.memory_bytes = Some(bytes);
            self.smallest_memory_bytes = Some(self.smallest_memory_bytes.unwrap_or(bytes));
        }
    }

    /// Returns the smallest permitted size that contains `size`, and the destinations that permit
    /// it.
    pub fn fit_size(&self, size: JobSize) -> Result<(JobSize, Vec<&QueueLimits>)> {
        let (fits, errors): (Vec<_>, Vec<anyhow::Error>) = (self.destinations.iter())
            .map(|queue| Ok((queue.fit_size(size, &self.node)?, queue)))
            .partition_result();
        let fits = fits.into_iter().min_set_by_key(|fit| fit.0);
        if let Some(&(size, _)) = fits.first() {
            return Ok((size, fits.into_iter().map(|fit| fit.1).collect()));
        }
        let causes = errors.iter().map(ToString::to_string).unique().join("; ");
        match &self.routing_queue {
            Some(name) => bail!("no destination of the routing queue {name} accepts it: {causes}"),
            None => bail!(causes),
        }
    }

    /// Returns one rank per core, or fewer if that exceeds the per-job CPU limit.
    pub fn get_default_ranks_per_node(&self) -> Option<u32> {
        let limits = self.destinations.iter();
        let max = (limits.map(|queue| queue.cpus.get_max() / queue.nodes.min.max(1))).max()?;
        Some(
            self.node
                .core_count?
                .min(max.try_into().unwrap_or(u32::MAX))
                .max(1),
        )
    }

    /// Returns the maximum number of full nodes per job, if there is a limit.
    pub fn get_max_nodes(&self) -> Option<u32> {
        let ranks_per_node = u64::from(self.get_default_ranks_per_node().unwrap_or(1));
        let get_max = |queue: &QueueLimits| {
            queue
                .nodes
                .get_max()
                .min(queue.cpus.get_max() / ranks_per_node)
        };
        self.destinations.iter().map(get_max).max()?.try_into().ok()
    }

    /// Clamps `node_count` to a permitted number of full nodes, rounding up between ranges.
    pub fn clamp_nodes(&self, node_count: u32) -> u32 {
        let size = JobSize {
            node_count: node_count
                .min(self.get_max_nodes().unwrap_or(node_count))
                .max(1),
            cpus_per_node: self.get_default_ranks_per_node().unwrap_or(1),
        };
        self.fit_size(size)
            .map_or(size.node_count, |fit| fit.0.node_count)
    }
}
