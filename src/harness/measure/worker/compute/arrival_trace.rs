//! Records the arrival pattern that a workload produces on the ranks of this launch.
//!
//! The trace is recorded once and replayed, so all algorithms see the same delays.

use std::time::Instant;

use anyhow::Result;
use itertools::Itertools;

use crate::collectives::arrivals::{ArrivalPattern, ArrivalTrace, TracedCall};
use crate::harness::measure::worker::Worker;
use crate::model::workloads::{DataLayout, Granularity, Workload};

const MAX_TRACED_ITERATIONS: usize = 64;

type WorkloadIteration = Box<dyn FnMut() -> Result<()>>;

impl Worker<'_> {
    /// Returns the cached trace, or records it. A hang or crash is attributed to `task_index`. The
    /// inner error means that the workload cannot run.
    pub(in crate::harness::measure::worker) fn get_workload_arrivals(
        &mut self,
        workload: Workload,
        task_index: usize,
    ) -> Result<Result<ArrivalPattern>> {
        if let Some(pattern) = self.compute.traces.get(&workload) {
            return Ok(Ok(pattern.clone()));
        }
        self.report_workload_start(task_index, &workload)?;
        let iteration = self.create_iteration(&workload);
        let trace = match self.timing_loop.sync.agree_on_result(iteration) {
            Ok(iteration) => self.record_trace(&workload, iteration, task_index)?,
            Err(cause) => return Ok(Err(cause)),
        };
        let name = workload.to_string().replace(':', "-");
        let path = (self.launch.results_path).with_extension(format!("{name}.trace.json"));
        self.output.write_trace(&trace, &path)?;
        let pattern = ArrivalPattern::Traced(path, trace.into());
        self.compute.traces.insert(workload, pattern.clone());
        Ok(Ok(pattern))
    }

    /// One BLAS call with the default data layout, or one generation in a single batch.
    fn create_iteration(&mut self, workload: &Workload) -> Result<WorkloadIteration> {
        let settings = &self.launch.settings;
        Ok(match *workload {
            Workload::Blas(routine, size) => {
                let mut call = (self.compute).create_blas_call(
                    routine,
                    size,
                    DataLayout::default_for(routine),
                )?;
                Box::new(move || {
                    call.run(1);
                    Ok(())
                })
            }
            Workload::Ga(ref function, gene_count) => {
                let granularity = Granularity::single_batch(settings.workloads.population_size);
                let mut island =
                    self.compute
                        .create_island(function, gene_count, granularity, settings)?;
                Box::new(move || island.run_generation().map(drop))
            }
        })
    }

    fn record_trace(
        &mut self,
        workload: &Workload,
        mut iteration: WorkloadIteration,
        task_index: usize,
    ) -> Result<ArrivalTrace> {
        let settings = &self.launch.settings;
        let (name, bytes) = (
            workload.to_string(),
            workload.working_set_bytes(&settings.workloads),
        );
        let warm_up_start = Instant::now();
        iteration()?;
        let iteration_s = warm_up_start.elapsed().as_secs_f64();

        let (sync, mut calls) = (&mut self.timing_loop.sync, Vec::new());
        let recording_start = sync.synchronize_ranks();
        loop {
            self.output.report_task_start(task_index, iteration_s)?;
            let start = sync.agree_on_start();
            sync.wait_until(start);
            iteration()?;
            let arrivals = sync.allgather(&[(sync.clock.now() - start) as f64]);
            let arrivals = arrivals.into_iter().map(|time| time as i64).collect_vec();
            calls.push(TracedCall::from_arrivals(&name, bytes, &arrivals));
            let elapsed_s = (sync.synchronize_ranks() - recording_start) as f64 / 1e9;
            if calls.len() == MAX_TRACED_ITERATIONS || elapsed_s > settings.time_cap_s {
                return ArrivalTrace::new(calls);
            }
        }
    }
}
