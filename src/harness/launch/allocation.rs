//! Detects the hosts and slots of the current Slurm or PBS allocation.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::NodeResources;
use crate::collectives::layout::{Layout, LayoutSize};
use crate::util::files;
use crate::util::hostlist::expand_hosts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum SchedulerKind {
    Slurm,
    /// PBS Professional and OpenPBS.
    Pbs,
    Torque,
}

#[derive(Clone, Debug)]
pub struct Allocation {
    /// `None` outside a scheduler job, where the only host is this machine.
    pub scheduler_kind: Option<SchedulerKind>,
    pub hosts: Vec<String>,
    /// The number of ranks that every host can run without oversubscription.
    pub slots_per_host: u32,
}

impl Allocation {
    /// Returns the allocation of the enclosing Slurm or PBS job, or else this machine.
    pub fn current() -> Result<Self> {
        if let Ok(node_list) = env::var("SLURM_JOB_NODELIST") {
            let slots = env::var("SLURM_TASKS_PER_NODE").unwrap_or_default();
            return Self::from_slurm(&node_list, &slots);
        }
        if let Some(nodefile) = env::var_os("PBS_NODEFILE") {
            return Self::from_pbs(&files::read_text(Path::new(&nodefile))?);
        }
        Ok(Self {
            scheduler_kind: None,
            hosts: vec!["localhost".into()],
            slots_per_host: NodeResources::detect_local().core_count.unwrap_or(1),
        })
    }

    /// Parses a host list such as `n[1-3]` and slot counts such as `4(x2),2`.
    fn from_slurm(node_list: &str, slots: &str) -> Result<Self> {
        let hosts = expand_hosts(node_list)
            .with_context(|| format!("SLURM_JOB_NODELIST is not a list of hosts: `{node_list}`"))?;
        ensure!(!hosts.is_empty(), "SLURM_JOB_NODELIST names no host");
        let counts = slots
            .split(',')
            .filter_map(|entry| entry.split('(').next()?.parse().ok());
        Ok(Self {
            scheduler_kind: Some(SchedulerKind::Slurm),
            hosts,
            slots_per_host: counts.min().unwrap_or(1),
        })
    }

    /// Parses a node file, which has one line per rank.
    fn from_pbs(nodefile: &str) -> Result<Self> {
        let lines = nodefile.split_whitespace();
        let slots = lines.clone().counts().into_values().min();
        ensure!(slots.is_some(), "the file that PBS_NODEFILE names is empty");
        Ok(Self {
            scheduler_kind: Some(SchedulerKind::Pbs),
            hosts: lines.unique().map(String::from).collect(),
            slots_per_host: slots.unwrap_or(1) as u32,
        })
    }

    /// Returns the hosts of a launch, each with its rank count.
    pub fn assign_ranks_to_hosts(&self, layout_size: LayoutSize) -> Result<Vec<(&str, usize)>> {
        self.check_layout(layout_size)?;
        let layout = Layout::from_block_mapping(layout_size);
        let hosts = self.hosts.iter().take(layout.node_count()).enumerate();
        let assignments = hosts.map(|(node, host)| (host.as_str(), layout.ranks_on(node).len()));
        Ok(assignments.collect())
    }

    pub fn check_layout(&self, layout_size: LayoutSize) -> Result<()> {
        let (required_count, host_count) = (layout_size.node_count, self.hosts.len());
        ensure!(
            required_count as usize <= host_count,
            "it needs {required_count} nodes, but {}",
            match self.scheduler_kind {
                Some(_) => format!("this allocation has {host_count}"),
                None => "the local site is one machine; choose another with --site".into(),
            }
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn from_slurm_expands_host_lists_and_rejects_invalid_ones() {
        let allocation = Allocation::from_slurm("gpu_n[1-2],r[1-2]-a.b_[08]", "2(x4)").unwrap();
        let expected = ["gpu_n1", "gpu_n2", "r1-a.b_08", "r2-a.b_08"];
        assert_eq!(allocation.hosts, expected);
        for invalid in ["", "n[1-", "n[0-4000000000]"] {
            let error = Allocation::from_slurm(invalid, "1").unwrap_err();
            assert!(error.to_string().contains("SLURM_JOB_NODELIST"), "{error}");
        }
    }

    #[test]
    fn slurm_and_pbs_allocations_assign_ranks_identically() {
        let slurm = Allocation::from_slurm("n[08-09],gpu1", "4(x2),2").unwrap();
        let pbs = Allocation::from_pbs("n08\nn08\nn09\nn09\ngpu1\ngpu1\n").unwrap();
        let uneven = LayoutSize {
            node_count: 3,
            ranks_per_node: 2,
            rank_count: 4,
        };
        for allocation in [slurm, pbs] {
            assert_eq!(allocation.slots_per_host, 2);
            let assignments = allocation.assign_ranks_to_hosts(uneven).unwrap();
            assert_eq!(assignments, [("n08", 2), ("n09", 1), ("gpu1", 1)]);
            assert!(
                allocation
                    .assign_ranks_to_hosts(LayoutSize::uniform(4, 1))
                    .is_err()
            );
        }
    }
}
