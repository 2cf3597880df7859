//! Starts a launcher's daemons on the hosts of a PBS job through `pbs_tmrsh`.
//!
//! An MPI library built without PBS support would use ssh, which many clusters forbid.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::process::{ChildProcess, SignalGuard};
use super::{Allocation, SchedulerKind};

const SCRIPT: &str = include_str!("../../../jobs/pbs-remote-shell.sh");
const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
/// Each probe holds a connection to this host's `pbs_mom`.
const MAX_CONCURRENT_PROBES: usize = 128;
const MAX_REPORTED_HOSTS: usize = 8;

/// If one of these is set, the user has selected that launcher's remote shell.
const OPEN_MPI_SELECTORS: &[&str] = &["OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"];
const HYDRA_SELECTORS: &[&str] = &[
    "HYDRA_LAUNCHER",
    "HYDRA_LAUNCHER_EXEC",
    "HYDRA_BOOTSTRAP",
    "HYDRA_BOOTSTRAP_EXEC",
];

pub struct RemoteShell {
    /// Exists only on this host.
    script_path: PathBuf,
    /// Where a daemon that fails on another host can leave its output.
    pub shared_directory: Option<PathBuf>,
    launch_count: Cell<u64>,
}

impl RemoteShell {
    /// Returns `None` outside a PBS job or without `pbs_tmrsh`. `directory` must not contain spaces
    /// or colons, at which launchers split it.
    pub fn install(allocation: &Allocation, directory: &Path) -> Result<Option<Self>> {
        if allocation.scheduler_kind != Some(SchedulerKind::Pbs)
            || which::which("pbs_tmrsh").is_err()
        {
            return Ok(None);
        }
        let script_path = directory.join("remote-shell");
        fs::write(&script_path, SCRIPT)
            .with_context(|| format!("cannot write {}", script_path.display()))?;
        Ok(Some(Self {
            script_path,
            shared_directory: None,
            launch_count: Cell::new(0),
        }))
    }

    /// Makes a launcher use this remote shell for a launch on `host_count` hosts.
    pub fn configure_launcher(&self, launcher: &mut Command, host_count: u32) {
        self.launch_count.update(|count| count + 1);
        launcher.env("COLLTUNE_FAILURE_MARKER", self.get_failure_path());
        if let Some(directory) = &self.shared_directory {
            launcher.env("COLLTUNE_SHARED_DIRECTORY", directory);
        }
        let are_unset = |names: &[&str]| names.iter().all(|name| env::var_os(name).is_none());
        // The script is an argument of /bin/sh because every Open MPI daemon exits unless the
        // agent's first word exists on its host, and because TMPDIR may be mounted `noexec`.
        let script = self.script_path.display().to_string();
        if are_unset(OPEN_MPI_SELECTORS) {
            for prefix in ["OMPI_MCA_plm_rsh", "PRTE_MCA_plm_ssh"] {
                launcher.env(format!("{prefix}_agent"), format!("/bin/sh {script}"));
                launcher.env(format!("{prefix}_no_tree_spawn"), "1");
                // Attached daemons keep their remote shells, of which the default allows 128.
                launcher.env(format!("{prefix}_num_concurrent"), host_count.to_string());
            }
            // PBS kills a daemon that detaches. For Open MPI 5, the script prevents that.
            launcher.env("OMPI_MCA_orte_leave_session_attached", "1");
        }
        if are_unset(HYDRA_SELECTORS) {
            launcher.envs([
                ("HYDRA_LAUNCHER", "rsh"),
                ("HYDRA_LAUNCHER_EXEC", "/bin/sh"),
                ("HYDRA_LAUNCHER_EXTRA_ARGS", &script),
            ]);
        }
    }

    /// Whether a daemon of the latest launch has failed. Hydra would wait for it indefinitely.
    pub fn has_failed(&self) -> bool {
        self.get_failure_path().exists()
    }

    /// The path is unique per launch, because the remote shells of a crashed launch may outlive its
    /// launcher.
    fn get_failure_path(&self) -> PathBuf {
        (self.script_path).with_extension(format!("{}.failed", self.launch_count.get()))
    }

    /// Returns an error that names the hosts on which PBS cannot start a process. PBS itself keeps
    /// a job running when a host other than the first fails.
    pub fn check_hosts(&self, hosts: &[String]) -> Result<()> {
        for batch in hosts.chunks(MAX_CONCURRENT_PROBES) {
            let unreachable = find_unreachable_hosts(batch)?;
            // The first host is this one. If its probe fails, `pbs_tmrsh` is broken and the probes
            // are inconclusive.
            if unreachable.first() == hosts.first().as_ref() {
                return Ok(());
            }
            ensure!(
                unreachable.is_empty(),
                "host {} is unreachable: `pbs_tmrsh HOST /bin/true` failed or took over {} s",
                unreachable.iter().take(MAX_REPORTED_HOSTS).join(", "),
                PROBE_TIMEOUT.as_secs()
            );
        }
        Ok(())
    }
}

fn find_unreachable_hosts(hosts: &[String]) -> Result<Vec<&String>> {
    // The probes' guards are not dropped in reverse order, so this outer guard restores the signal
    // handling.
    let _signal_guard = SignalGuard::install();
    let output = tempfile::tempfile()?;
    let start_probe = |host: &String| {
        let mut command = Command::new("pbs_tmrsh");
        ChildProcess::spawn(command.args([host, "/bin/true"]), &output, &output)
    };
    let mut probes: Vec<_> = hosts.iter().map(start_probe).try_collect()?;
    let deadline = Instant::now() + PROBE_TIMEOUT;
    let mut unreachable = Vec::new();
    for (host, probe) in hosts.iter().zip(&mut probes) {
        let status = probe.wait_timeout(deadline.saturating_duration_since(Instant::now()))?;
        if !status.is_some_and(|status| status.success()) {
            unreachable.push(host);
        }
    }
    Ok(unreachable)
}
