//! Describes the system that a row or a table was measured on.
//!
//! A description leaves out whatever changes from job to job: host lists, layouts, forced
//! algorithms, and the variables that launchers and schedulers set.

mod description;
mod interposition;
mod parameter_files;
mod settings;

use std::{env, fs};

pub use description::{
    SystemDescription, describe_differences, ensure_single_system, label_systems,
};
pub use interposition::find_interposer;
use itertools::Itertools;
pub use settings::describe_file;

use crate::collectives::collective::Collective;

impl SystemDescription {
    /// The MPI settings that ranks get from this process's environment, from parameter files and
    /// from the options in a site's `launcher` command line. Call it outside a launch, where no
    /// launcher has added variables yet.
    pub fn detect_settings(launcher_arguments: &[String]) -> Self {
        let settings = settings::collect_settings(launcher_arguments);
        (settings.iter()).fold(Self::default(), |system, (name, value)| {
            system.with_field(name, value)
        })
    }

    /// Adds the cluster and partition of the job that this process is in, or else the host name.
    pub fn with_machine(self) -> Self {
        let get_variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let (machine, partition) = if get_variable("SLURM_JOB_NODELIST").is_some() {
            let cluster = get_variable("SLURM_CLUSTER_NAME").unwrap_or_else(|| "slurm".into());
            (cluster, get_variable("SLURM_JOB_PARTITION"))
        } else if get_variable("PBS_NODEFILE").is_some() {
            let job_id = get_variable("PBS_JOBID").unwrap_or_default();
            let server = job_id.split_once('.').map_or("pbs", |(_, server)| server);
            // A routing queue passes jobs on by their size, so `PBS_QUEUE` varies in a campaign.
            let queue = get_variable("PBS_O_QUEUE").or_else(|| get_variable("PBS_QUEUE"));
            (server.to_owned(), queue)
        } else {
            let host = fs::read_to_string("/proc/sys/kernel/hostname");
            (host.unwrap_or_default(), None)
        };
        self.with_field("machine", &machine)
            .with_field("partition", &partition.unwrap_or_default())
    }

    /// Adds the model of the CPU that this process runs on.
    pub fn with_cpu(self) -> Self {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        self.with_field("cpu", &parse_cpu_model(&cpuinfo))
    }

    /// Adds the libraries that replace collectives in this process.
    pub fn with_interposers(self) -> Self {
        let collectives = Collective::ALL.iter().copied();
        let paths = collectives.filter_map(find_interposer).sorted().dedup();
        let names = paths.map(|path| describe_file(&path)).join(",");
        self.with_field("preload", &names)
    }
}

/// x86 has a `model name` line, POWER a `cpu` line, and AArch64 only implementer and part numbers.
fn parse_cpu_model(cpuinfo: &str) -> String {
    let find_value = |key: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find_map(|(name, value)| (name.trim() == key).then(|| value.trim().to_owned()))
    };
    let describe_arm_part = || {
        let (implementer, part) = (find_value("CPU implementer")?, find_value("CPU part")?);
        Some(format!("Arm implementer {implementer} part {part}"))
    };
    (find_value("model name").or_else(|| find_value("cpu")))
        .or_else(describe_arm_part)
        .unwrap_or_else(|| env::consts::ARCH.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_cpu_model_reads_each_architecture() {
        let x86 = "cpu family\t: 6\nmodel name\t: Xeon Phi 7250\n";
        assert_eq!(parse_cpu_model(x86), "Xeon Phi 7250");
        assert_eq!(parse_cpu_model("cpu\t\t: POWER9\n"), "POWER9");
        let arm = "CPU implementer\t: 0x46\nCPU part\t: 0x001\n";
        assert_eq!(parse_cpu_model(arm), "Arm implementer 0x46 part 0x001");
    }
}
