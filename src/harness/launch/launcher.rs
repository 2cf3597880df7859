//! Builds the `mpirun`, `mpiexec` or `srun` command line and host file for a layout.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fmt, fs, iter};

use anyhow::{Context, Result};
use itertools::Itertools;
use tempfile::TempDir;

use super::launcher_kind::{LauncherKind, find_matching_launcher, parse_launcher_command};
use super::process::CommandOutput;
use super::remote_shell::RemoteShell;
use super::{Allocation, NodeResources, SchedulerKind};
use crate::collectives::layout::LayoutSize;
use crate::runtime::library::{Library, LibraryFamily, TuningEnvironment};

pub struct Launcher {
    program: PathBuf,
    options: Vec<String>,
    kind: LauncherKind,
    allocation: Allocation,
    scratch_directory: TempDir,
    remote_shell: Option<RemoteShell>,
}

impl Launcher {
    /// Uses `command_line` if given, and otherwise finds the launcher of the linked MPI library.
    pub fn find(command_line: Option<&str>) -> Result<Self> {
        let library = Self::require_library()?;
        let allocation = Allocation::current()?;
        let (program, options, kind) = match command_line {
            Some(line) => parse_launcher_command(line)?,
            None => {
                let (program, kind) = find_matching_launcher(library, &allocation)?;
                (program, Vec::new(), kind)
            }
        };
        let scratch_directory = create_scratch_directory()?;
        Ok(Self {
            remote_shell: RemoteShell::install(&allocation, scratch_directory.path())?,
            program,
            options,
            kind,
            allocation,
            scratch_directory,
        })
    }

    /// Sets a shared directory through which errors of remote daemons reach the log.
    pub fn with_shared_directory(mut self, directory: &Path) -> Self {
        if let Some(remote_shell) = &mut self.remote_shell {
            remote_shell.shared_directory = std::path::absolute(directory).ok();
        }
        self
    }

    /// Whether a daemon of the latest launch is known to have failed on another host.
    pub fn has_failed_daemon(&self) -> bool {
        (self.remote_shell.as_ref()).is_some_and(RemoteShell::has_failed)
    }

    /// Returns an error that names the hosts of `layout` that are known to be unreachable.
    pub fn check_hosts(&self, layout: LayoutSize) -> Result<()> {
        self.allocation.check_layout(layout)?;
        match &self.remote_shell {
            Some(remote_shell) if layout.node_count > 1 => {
                remote_shell.check_hosts(&self.allocation.hosts[..layout.node_count as usize])
            }
            _ => Ok(()),
        }
    }

    /// Reads `COLLTUNE_LAUNCHER`, which applies if the site has no `launcher`.
    pub fn read_command_from_environment() -> Option<String> {
        (env::var("COLLTUNE_LAUNCHER").ok()).filter(|line| !line.is_empty())
    }

    pub fn require_library() -> Result<&'static Library> {
        Library::get_linked().context(
            "this colltune was built without MPI, so it has only simulated and replay sites",
        )
    }

    /// Returns the launcher's name if it is on `PATH`, and otherwise its path.
    pub fn get_display_name() -> String {
        let Ok(Self { program, .. }) = Self::find(None) else {
            return "mpirun".into();
        };
        let name = program.file_name().map(Path::new);
        let on_path = name.filter(|name| which::which(name).is_ok_and(|found| found == program));
        on_path.unwrap_or(&program).display().to_string()
    }

    pub fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    /// Runs this executable with `arguments` on every rank, and returns its stdout.
    pub fn run(
        &self,
        layout: LayoutSize,
        environment: &TuningEnvironment,
        arguments: &[&OsStr],
        timeout: Duration,
    ) -> Result<String> {
        let output = CommandOutput::capture(
            self.build_command(layout, environment)?.args(arguments),
            timeout,
        )?;
        let stdout =
            (output.into_stdout()).or_else(|error| self.check_hosts(layout).and(Err(error)));
        stdout.with_context(|| format!("`{self}` failed on {layout}"))
    }

    /// Builds the command that starts this executable on every rank. The caller appends its
    /// arguments.
    pub fn build_command(
        &self,
        layout: LayoutSize,
        environment: &TuningEnvironment,
    ) -> Result<Command> {
        let mut command = Command::new(&self.program);
        environment.apply(&mut command);
        let hostfile = self.write_hostfile(layout)?;
        command.args(
            self.options
                .iter()
                .map(|argument| expand_placeholders(argument, layout, &hostfile)),
        );
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            // Otherwise a step blocks indefinitely behind the shell of an interactive job.
            ("SLURM_OVERLAP", "1"),
            // Steps inherit `sbatch --export=NONE`, and would lose the variables that force algorithms.
            ("SLURM_EXPORT_ENV", "ALL"),
        ]);
        command.env_remove("SRUN_EXPORT_ENV");
        match self.kind {
            LauncherKind::OpenMpi => {
                self.add_open_mpi_arguments(&mut command, layout, &hostfile, environment)
            }
            LauncherKind::Hydra => self.add_hydra_arguments(&mut command, layout, &hostfile),
            LauncherKind::Srun => self.add_srun_arguments(&mut command, layout, &hostfile),
            LauncherKind::Pals => self.add_pals_arguments(&mut command, layout, &hostfile),
            LauncherKind::Standard => drop(command.args(["-n", &layout.rank_count.to_string()])),
            LauncherKind::Template => {}
        }
        if let Some(remote_shell) = &self.remote_shell {
            remote_shell.configure_launcher(&mut command, layout.node_count);
        }
        command.arg(env::current_exe()?);
        Ok(command)
    }

    fn write_hostfile(&self, layout: LayoutSize) -> Result<PathBuf> {
        let format_entry = |(host, rank_count): (&str, usize)| match self.kind {
            LauncherKind::OpenMpi => format!("{host} slots={rank_count}\n"),
            LauncherKind::Hydra => format!("{host}:{rank_count}\n"),
            LauncherKind::Pals if is_uniform(layout) => format!("{host}\n"),
            _ => format!("{host}\n").repeat(rank_count),
        };
        let text: String = self
            .allocation
            .assign_ranks_to_hosts(layout)?
            .into_iter()
            .map(format_entry)
            .collect();
        let path = self.scratch_directory.path().join("hosts");
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    fn add_open_mpi_arguments(
        &self,
        command: &mut Command,
        layout: LayoutSize,
        hostfile: &Path,
        environment: &TuningEnvironment,
    ) {
        command.args(["-np", &layout.rank_count.to_string()]);
        let cpu_count = NodeResources::detect_local().cpu_count.unwrap_or(1);
        // Pass this only when needed, because it also disables binding.
        if self.is_oversubscribed(layout) {
            command.arg("--oversubscribe");
        }
        if self.allocation.scheduler_kind.is_none() {
            if layout.rank_count > cpu_count {
                command.env("OMPI_MCA_mpi_yield_when_idle", "1");
            }
            return;
        }
        command.arg("--hostfile").arg(hostfile);
        // Through a remote shell, Open MPI forwards only its own variables.
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let inherited = inherited.filter(|name| is_forwarded(name, self.allocation.scheduler_kind));
        let mut names = inherited.chain(environment.0.keys().cloned()).unique();
        // Open MPI rejects `-x` together with this parameter.
        let list_name = "OMPI_MCA_mca_base_env_list";
        if let Some(list) = get_variable(command, list_name) {
            let delimiter = get_variable(command, &format!("{list_name}_delimiter"));
            let delimiter = delimiter.unwrap_or_else(|| ";".into());
            let names = names.join(&delimiter.to_string_lossy());
            command.env(list_name, [names.into(), list].join(&delimiter));
        } else {
            command.args(names.flat_map(|name| ["-x".into(), name]));
        }
    }

    fn add_hydra_arguments(&self, command: &mut Command, layout: LayoutSize, hostfile: &Path) {
        command.args(["-n", &layout.rank_count.to_string()]);
        // MVAPICH and Intel MPI bind by default. A `-bind-to` option overrides the variable.
        let is_mpich =
            Library::get_linked().is_some_and(|library| library.family == LibraryFamily::Mpich);
        if is_mpich && !self.is_oversubscribed(layout) {
            set_default_variable(command, "HYDRA_BINDING", "core");
        }
        if self.allocation.scheduler_kind.is_some() {
            command.env("I_MPI_JOB_RESPECT_PROCESS_PLACEMENT", "0");
            command.arg("-f").arg(hostfile);
        }
    }

    fn add_srun_arguments(&self, command: &mut Command, layout: LayoutSize, hostfile: &Path) {
        command.arg("--kill-on-bad-exit=1");
        command.arg(format!("--ntasks={}", layout.rank_count));
        command.arg("--nodelist").arg(hostfile);
        if is_uniform(layout) {
            command.arg(format!("--nodes={}", layout.node_count));
            command.arg(format!("--ntasks-per-node={}", layout.ranks_per_node));
        } else {
            command.arg("--distribution=arbitrary");
        }
        if self.is_oversubscribed(layout) {
            command.arg("--overcommit");
        } else {
            set_default_variable(command, "SLURM_CPU_BIND", "cores");
        }
    }

    fn add_pals_arguments(&self, command: &mut Command, layout: LayoutSize, hostfile: &Path) {
        // An executable copied to the nodes' spool directories would not find the runtime library.
        command.args(["-n", &layout.rank_count.to_string(), "--no-transfer"]);
        command.env_remove("PALS_HOSTLIST").env_remove("PALS_PPN");
        command.arg("--hostfile").arg(hostfile);
        // Without `--ppn`, each line of the host file gets one rank.
        if is_uniform(layout) {
            command.args(["--ppn", &layout.ranks_per_node.to_string()]);
        }
    }

    fn is_oversubscribed(&self, layout: LayoutSize) -> bool {
        layout.ranks_per_node > self.allocation.slots_per_host
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let program = self.program.display().to_string();
        write!(f, "{}", iter::once(&program).chain(&self.options).join(" "))
    }
}

fn is_uniform(layout: LayoutSize) -> bool {
    layout == LayoutSize::uniform(layout.node_count, layout.ranks_per_node)
}

fn expand_placeholders(argument: &str, layout: LayoutSize, hostfile: &Path) -> String {
    argument
        .replace("{ranks}", &layout.rank_count.to_string())
        .replace("{nodes}", &layout.node_count.to_string())
        .replace("{ranks_per_node}", &layout.ranks_per_node.to_string())
        .replace("{hostfile}", &hostfile.to_string_lossy())
}

/// Launchers split the paths in their parameters at spaces, colons and commas, or pass them to a
/// shell, so a `TMPDIR` with such characters is not used.
fn create_scratch_directory() -> Result<TempDir> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    let parent = Some(env::temp_dir())
        .filter(|path| {
            path.is_absolute() && path.as_os_str().as_encoded_bytes().iter().all(is_plain)
        })
        .unwrap_or_else(|| "/tmp".into());
    tempfile::tempdir_in(&parent).with_context(|| {
        format!(
            "cannot create a temporary directory in {}",
            parent.display()
        )
    })
}

/// Whether to forward this environment variable from the first host to all ranks.
fn is_forwarded(name: &str, scheduler_kind: Option<SchedulerKind>) -> bool {
    if scheduler_kind != Some(SchedulerKind::Pbs) {
        return name.starts_with("LD_") || name.starts_with("COLLTUNE_");
    }
    // A PBS task inherits nothing from the job's script, such as its `UCX_TLS` or its modules.
    let is_identifier = (name.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_set_by_launcher = ["OMPI_", "PRTE_", "PMIX_"]
        .iter()
        .any(|prefix| name.starts_with(prefix));
    let is_host_specific = name.starts_with("PBS_")
        || name.ends_with("_VISIBLE_DEVICES")
        || ["HOST", "HOSTNAME", "TMPDIR", "PWD", "_"].contains(&name);
    is_identifier && !is_set_by_launcher && !is_host_specific
}

/// Sets a variable unless the user or the launch's own environment has set it.
fn set_default_variable(command: &mut Command, name: &str, value: &str) {
    if get_variable(command, name).is_none() {
        command.env(name, value);
    }
}

/// Returns the value that the variable will have in `command`.
fn get_variable(command: &Command, name: &str) -> Option<OsString> {
    match command.get_envs().find(|(key, _)| *key == name) {
        Some((_, value)) => value.map(OsString::from),
        None => env::var_os(name),
    }
}
