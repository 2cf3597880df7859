//! Detects the installed scheduler, and maps a [`SchedulerKind`] to its implementation.

use std::{env, fs};

use anyhow::{Result, bail, ensure};

use super::directives::Directives;
use super::interface::{Scheduler, contains_any, run_program};
use super::limits::SchedulerLimits;
use super::pbs::Pbs;
use super::slurm::Slurm;
use crate::harness::launch::SchedulerKind;
use crate::harness::site::Job;

impl SchedulerKind {
    /// Returns the first installed scheduler that responds. Outside a PBS job, Slurm is tried
    /// first, because it may provide a `qsub` wrapper.
    pub fn detect() -> Result<Self> {
        let slurm = which::which("sbatch").ok().map(|_| Self::Slurm);
        let pbs = run_program("qsub", &["--version"]).ok().map(|version| {
            match contains_any(&version.stdout, &["pbs_version"]) {
                true => Self::Pbs,
                false => Self::Torque,
            }
        });
        let is_in_pbs_job =
            env::var_os("PBS_JOBID").is_some() && env::var_os("SLURM_JOB_ID").is_none();
        let installed = if is_in_pbs_job {
            [pbs, slurm]
        } else {
            [slurm, pbs]
        };
        let mut failures = Vec::new();
        for scheduler_kind in installed.into_iter().flatten() {
            match scheduler_kind.get_scheduler().find_job_id("colltune", None) {
                Ok(_) => return Ok(scheduler_kind),
                Err(error) => {
                    let cause = format!("{error:#}").replace('\n', " ");
                    failures.push(format!(
                        "{scheduler_kind} is installed, but does not respond: {cause}"
                    ));
                }
            }
        }
        ensure!(failures.is_empty(), failures.join("; "));
        bail!("no sbatch or qsub is on PATH; on a cluster, load the scheduler's module")
    }

    pub fn query_default_limits(self) -> Result<SchedulerLimits> {
        self.get_scheduler()
            .query_limits(None, &Directives::default())
    }

    pub fn get_scheduler(self) -> &'static dyn Scheduler {
        match self {
            Self::Slurm => &Slurm,
            Self::Pbs => &Pbs { is_torque: false },
            Self::Torque => &Pbs { is_torque: true },
        }
    }
}

impl Job {
    /// Returns the scheduler's ID of an outstanding job. If neither the submitter nor the job
    /// recorded it, queries the scheduler by job name.
    pub fn find_scheduler_id(&self) -> Result<Option<String>> {
        if !self.is_outstanding() {
            return Ok(None);
        }
        if let Some(id) = self.read_submission_record()?.id {
            return Ok(Some(id));
        }
        let spec = self.read_spec()?;
        let clusters = spec.clusters.as_deref();
        // The ID in `started` lacks the cluster name.
        let recorded_id = fs::read_to_string(self.directory.join("started")).ok();
        match (recorded_id, spec.scheduler_kind) {
            (Some(id), _) if !id.is_empty() && clusters.is_none() => Ok(Some(id)),
            (_, Some(scheduler_kind)) => scheduler_kind
                .get_scheduler()
                .find_job_id(&self.name(), clusters),
            (_, None) => Ok(None),
        }
    }
}
