//! Implements the site that launches ranks directly, on this machine or in the current allocation.

use std::path::Path;

use anyhow::Result;

use super::job::{self, Job};
use super::job_spec::JobSpec;
use super::profile::ExecutionEnvironment;
use super::{JobRunner, RowCollector, RowSink, Site, SiteCapabilities, TaskBatch};
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::Source;
use crate::harness::launch::{Allocation, NodeResources};
use crate::harness::suite::Suite;
use crate::model::results::{Row, Task};

pub struct LocalSite {
    environment: ExecutionEnvironment,
    allocation: Allocation,
    node: NodeResources,
}

impl LocalSite {
    pub fn new(environment: ExecutionEnvironment, allocation: Allocation) -> Self {
        let mut node = NodeResources::detect_local();
        node.cpu_count = node.cpu_count.max(Some(allocation.slots_per_host));
        Self {
            environment,
            allocation,
            node,
        }
    }
}

impl Site for LocalSite {
    fn source(&self) -> Source {
        Source::Measured
    }

    fn query_capabilities(&self) -> Result<SiteCapabilities> {
        let node_count = self.allocation.hosts.len() as u32;
        let min_ranks_per_node = if node_count == 1 { 2 } else { 1 };
        Ok(SiteCapabilities::AnyTask {
            node_counts: vec![node_count],
            ranks_per_node: self.allocation.slots_per_host.max(min_ranks_per_node),
        })
    }

    fn measure_batch(&mut self, batch: TaskBatch, sink: RowSink) -> Result<()> {
        let spec = JobSpec::new(&batch, &self.environment);
        let job = Job::create(batch.results_directory, &spec)?;
        let mut collector = RowCollector::default();
        let run_result = JobRunner::run(&job, &spec, batch.run_export, &mut || {
            collector.collect_rows_throttled(&job, sink)
        });
        let collect_result = collector.collect_rows(&job, sink);
        run_result.and(collect_result.map(drop))
    }

    fn get_used_node_seconds(&self, _: &[Row], _: &Suite, results_directory: &Path) -> f64 {
        job::sum_used_node_seconds(results_directory)
    }

    fn check_task(&self, Task { cell, .. }: &Task) -> Result<()> {
        self.allocation.check_layout(cell.layout)?;
        self.node.check_cell(cell)
    }

    fn supports_forest(&self, layout: LayoutSize) -> bool {
        self.environment.supports_forest(layout)
    }
}
