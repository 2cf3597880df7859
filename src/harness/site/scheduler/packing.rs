//! Packs tasks into jobs greedily, by decreasing node count, with a limit on idle node-seconds.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;

use super::limits::{JobSize, SchedulerLimits};
use crate::collectives::layout::LayoutSize;
use crate::harness::measure::{ENERGY_WINDOW, estimate_seconds};
use crate::harness::site::ExportTask;
use crate::harness::suite::MeasurementSettings;
use crate::model::results::{Cell, Task};

/// The requested walltime is the estimate times this factor, plus [`WALLTIME_PADDING_SECONDS`].
const WALLTIME_SAFETY_FACTOR: f64 = 2.0;
const WALLTIME_PADDING_SECONDS: f64 = 120.0;
/// Applies even if the queue allows more, because short jobs start sooner.
const MAX_WALLTIME: Duration = Duration::from_secs(4 * 3600);
/// Merging groups saves a queue wait. It may idle this many node-seconds or the following fraction
/// of the job, whichever is larger.
const TOLERATED_IDLE_NODE_SECONDS: f64 = 300.0;
const TOLERATED_IDLE_FRACTION: f64 = 0.1;

/// The estimated time to validate and time an export.
const EXPORT_TASK_SECONDS: f64 = 90.0;

/// Tasks that run sequentially in one job.
#[derive(Debug)]
pub struct TaskGroup {
    pub size: JobSize,
    estimated_seconds: f64,
    /// Extra time for energy measurement. It is always requested, because only the job can detect
    /// whether its nodes have counters.
    metering_seconds: f64,
    idle_node_seconds: f64,
    pub tasks: Vec<Task>,
}

impl TaskGroup {
    fn new(size: JobSize, tasks: Vec<Task>, settings: &MeasurementSettings) -> Self {
        let estimate = |task: &Task| estimate_seconds(&task.cell, settings);
        let window = f64::from(settings.energy) * ENERGY_WINDOW.as_secs_f64();
        Self {
            size,
            estimated_seconds: tasks.iter().map(estimate).sum(),
            metering_seconds: window * tasks.len() as f64,
            idle_node_seconds: 0.0,
            tasks,
        }
    }

    fn empty(size: JobSize) -> Self {
        Self::new(size, Vec::new(), &MeasurementSettings::default())
    }

    pub fn estimate_node_seconds(&self) -> f64 {
        self.estimated_seconds * f64::from(self.size.node_count)
    }

    fn get_required_seconds(&self) -> f64 {
        WALLTIME_SAFETY_FACTOR * self.estimated_seconds + self.metering_seconds
    }

    /// Returns the walltime to request, rounded up to minutes. A budget caps it, because the job
    /// stops when the budget is exhausted.
    pub fn compute_walltime(
        &self,
        min_walltime: Duration,
        budget_node_seconds: Option<f64>,
    ) -> Duration {
        let budget_seconds =
            budget_node_seconds.map_or(f64::MAX, |budget| budget / f64::from(self.size.node_count));
        let seconds = self
            .get_required_seconds()
            .max(min_walltime.as_secs_f64())
            .min(budget_seconds)
            + WALLTIME_PADDING_SECONDS;
        Duration::from_secs_f64((seconds / 60.0).ceil() * 60.0).min(MAX_WALLTIME)
    }

    /// Whether `other` uses at least half of these nodes, and fits within `capacity` seconds and
    /// the idle limit.
    fn can_merge(&self, other: &Self, capacity: f64) -> bool {
        2 * other.size.node_count >= self.size.node_count
            && self.get_required_seconds() + other.get_required_seconds() <= capacity
            && self.compute_idle_after_merge(other)
                <= TOLERATED_IDLE_NODE_SECONDS
                    .max(TOLERATED_IDLE_FRACTION * self.estimate_node_seconds())
    }

    fn compute_idle_after_merge(&self, other: &Self) -> f64 {
        self.idle_node_seconds
            + f64::from(self.size.node_count - other.size.node_count) * other.estimated_seconds
    }

    fn merge(&mut self, other: Self) {
        self.idle_node_seconds = self.compute_idle_after_merge(&other);
        self.size = self.size.union(other.size);
        self.estimated_seconds += other.estimated_seconds;
        self.metering_seconds += other.metering_seconds;
        self.tasks.extend(other.tasks);
    }
}

/// Returns the seconds of work that fit in a job of `size`, or `None` if no queue accepts that
/// size.
fn get_capacity_seconds(size: JobSize, limits: &SchedulerLimits) -> Option<f64> {
    let (_, queues) =
        (limits.fit_size(size).ok()).filter(|fit| fit.0.node_count == size.node_count)?;
    let walltimes = queues
        .iter()
        .map(|queue| queue.clamp_walltime(MAX_WALLTIME));
    let max_seconds = walltimes.max()?.as_secs_f64();
    Some((max_seconds - WALLTIME_PADDING_SECONDS).max(max_seconds / 2.0))
}

/// A size that no queue accepts is returned unchanged, for the scheduler to reject.
fn fit_size(size: JobSize, limits: &SchedulerLimits) -> JobSize {
    limits.fit_size(size).map_or(size, |fit| fit.0)
}

/// Keeps all algorithms of a cell in one job, so that they are compared on the same nodes.
pub fn pack_tasks(
    tasks: &[Task],
    settings: &MeasurementSettings,
    limits: &SchedulerLimits,
) -> Vec<TaskGroup> {
    let layouts = tasks.iter().map(|task| task.cell.layout).unique();
    let sizes: HashMap<_, _> = layouts
        .map(|layout| (layout, fit_size(layout.into(), limits)))
        .collect();
    let tasks_by_node_count =
        (tasks.iter().cloned()).into_group_map_by(|task| sizes[&task.cell.layout].node_count);
    let mut groups: Vec<TaskGroup> = Vec::new();
    for (_, tasks) in tasks_by_node_count
        .into_iter()
        .sorted_by_key(|entry| Reverse(entry.0))
    {
        let size = tasks.iter().map(|task| sizes[&task.cell.layout]);
        let size = size.reduce(JobSize::union).expect("a group has a task");
        let mut unsplit_group = TaskGroup::new(size, tasks, settings);
        if let Some(last) = groups.last_mut()
            && let Some(capacity) = get_capacity_seconds(last.size.union(size), limits)
            && last.can_merge(&unsplit_group, capacity)
        {
            last.merge(unsplit_group);
            continue;
        }
        let capacity = get_capacity_seconds(size, limits)
            .unwrap_or(MAX_WALLTIME.as_secs_f64() - WALLTIME_PADDING_SECONDS);
        let mut group = TaskGroup::empty(size);
        (unsplit_group.tasks)
            .sort_by(|a, b| (a.cell.layout, &a.cell).cmp(&(b.cell.layout, &b.cell)));
        for cell_tasks in unsplit_group.tasks.chunk_by(|a, b| a.cell == b.cell) {
            let cell_group = TaskGroup::new(size, cell_tasks.to_vec(), settings);
            if !group.tasks.is_empty() && !group.can_merge(&cell_group, capacity) {
                groups.push(std::mem::replace(&mut group, TaskGroup::empty(size)));
            }
            group.merge(cell_group);
        }
        groups.push(group);
    }
    groups
}

/// Adds the export task to the first group, or prepends a group if that one is too small for the
/// largest cell. Removes the cells whose ranks per node would exceed the queue's CPU limit at that
/// node count.
pub fn add_export_task(
    groups: &mut Vec<TaskGroup>,
    export_task: &mut ExportTask,
    limits: &SchedulerLimits,
) {
    let get_size = |cell: &Cell| fit_size(cell.layout.into(), limits);
    let mut size = (export_task.cells.iter().map(get_size).max())
        .unwrap_or_else(|| fit_size(LayoutSize::uniform(1, 1).into(), limits));
    export_task.cells.retain(|cell| {
        let union = size.union(get_size(cell));
        let is_accepted = union == size || get_capacity_seconds(union, limits).is_some();
        if is_accepted {
            size = union;
        }
        is_accepted
    });
    match groups.first_mut() {
        Some(first)
            if first.size.node_count >= size.node_count
                && get_capacity_seconds(first.size.union(size), limits).is_some() =>
        {
            first.size = first.size.union(size);
        }
        _ => groups.insert(0, TaskGroup::empty(size)),
    }
    groups[0].estimated_seconds += EXPORT_TASK_SECONDS;
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;

    fn make_tasks(node_counts: &[u32], size_count: u64) -> Vec<Task> {
        let make_task = |(&node_count, bytes, algorithm): (_, _, &str)| Task {
            cell: Cell::new("allreduce", LayoutSize::uniform(node_count, 2), bytes),
            algorithm: algorithm.into(),
        };
        iproduct!(node_counts, 1..=size_count, ["default", "ring"])
            .map(make_task)
            .collect()
    }

    #[test]
    fn pack_tasks_merges_only_similar_node_counts() {
        let groups = pack_tasks(
            &make_tasks(&[2, 4, 8, 512], 10),
            &MeasurementSettings::default(),
            &SchedulerLimits::default(),
        );
        let sizes = groups
            .iter()
            .map(|group| (group.size.node_count, group.tasks.len()));
        assert_eq!(sizes.collect_vec(), [(512, 20), (8, 40), (2, 20)]);
    }

    #[test]
    fn add_export_task_respects_cpu_limit() {
        let mut limits = SchedulerLimits::default();
        limits.destinations[0].cpus.lower_max(Some(4), "test");
        let cells = [LayoutSize::uniform(2, 2), LayoutSize::uniform(3, 1)]
            .map(|layout| Cell::new("bcast", layout, 8));
        let mut export_task = ExportTask::new("table".as_ref(), "export".as_ref(), cells.to_vec());
        let mut groups = pack_tasks(
            &make_tasks(&[2], 1),
            &MeasurementSettings::default(),
            &limits,
        );
        add_export_task(&mut groups, &mut export_task, &limits);
        let sizes = groups
            .iter()
            .map(|group| (group.size.node_count, group.size.cpus_per_node));
        assert_eq!(sizes.collect_vec(), [(3, 1), (2, 2)]);
        assert_eq!(export_task.cells, cells[1..]);
    }

    #[test]
    fn pack_tasks_respects_queue_limits_without_splitting_cells() {
        let mut limits = SchedulerLimits::default();
        limits.destinations[0].nodes.min = 4;
        limits.destinations[0].seconds.lower_max(Some(600), "test");
        let tasks = make_tasks(&[2, 16], 3000);
        let groups = pack_tasks(&tasks, &MeasurementSettings::default(), &limits);
        assert!(groups.len() > 2);
        for group in &groups {
            assert!(group.size.node_count >= 4 && group.tasks.len() % 2 == 0);
            let walltime = group.compute_walltime(Duration::ZERO, None).as_secs_f64();
            let metering = ENERGY_WINDOW.as_secs_f64() * group.tasks.len() as f64;
            assert!(group.estimated_seconds + metering < walltime && walltime <= 600.0);
        }
        let packed = groups.into_iter().flat_map(|group| group.tasks);
        assert_eq!(
            packed.sorted().collect_vec(),
            tasks.into_iter().sorted().collect_vec()
        );
    }
}
