//! Spawns child processes that are terminated with this one, and defers SIGINT and SIGTERM while
//! they run.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use libc::{SIGINT, SIGKILL, SIGTERM, c_int, pid_t};
use signal_hook::flag;

/// The time that a launcher gets to stop its ranks after SIGTERM, and that ranks get to exit after
/// SIGKILL.
const TERMINATION_GRACE_PERIOD: Duration = Duration::from_secs(3);

/// The error returned after SIGINT (Ctrl-C) or a scheduler's SIGTERM.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("interrupted; completed results are saved; repeat the command to resume")
    }
}

impl std::error::Error for Interrupted {}

#[derive(Default)]
struct SignalFlags {
    are_fatal: Arc<AtomicBool>,
    was_received: Arc<AtomicBool>,
}

static SIGNAL_FLAGS: LazyLock<SignalFlags> = LazyLock::new(|| {
    let signals = SignalFlags::default();
    signals.are_fatal.store(true, SeqCst);
    for signal in [SIGINT, SIGTERM] {
        // If registration fails, the signal stays fatal and `PR_SET_PDEATHSIG` terminates the
        // children.
        let _ = flag::register_conditional_default(signal, signals.are_fatal.clone());
        let _ = flag::register(signal, signals.was_received.clone());
    }
    signals
});

/// While a guard exists, SIGINT and SIGTERM are not fatal: [`sleep_interruptibly`] returns
/// [`Interrupted`] instead, so that the caller can stop the ranks and save their results.
pub struct SignalGuard {
    were_fatal: bool,
}

impl SignalGuard {
    pub fn install() -> Self {
        let were_fatal = SIGNAL_FLAGS.are_fatal.swap(false, SeqCst);
        Self { were_fatal }
    }
}

impl Drop for SignalGuard {
    fn drop(&mut self) {
        SIGNAL_FLAGS.are_fatal.store(self.were_fatal, SeqCst);
    }
}

pub fn sleep_interruptibly(duration: Duration) -> Result<()> {
    thread::sleep(duration);
    if SIGNAL_FLAGS.was_received.load(SeqCst) {
        bail!(Interrupted);
    }
    Ok(())
}

/// A child process that is terminated, with all of its descendants, on drop.
pub struct ChildProcess {
    child: Child,
    _signal_guard: SignalGuard,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command, stdout: &File, stderr: &File) -> Result<Self> {
        let _signal_guard = SignalGuard::install();
        command
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            // Ctrl-C must reach only this process, or the ranks' exit would be recorded as a crash.
            .process_group(0);
        let set_parent_death_signal = || {
            // SAFETY: `PR_SET_PDEATHSIG` takes a signal number and no pointer.
            match unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, SIGTERM as libc::c_ulong) } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        // SAFETY: the closure makes one system call and does not allocate, so it is
        // async-signal-safe.
        unsafe { command.pre_exec(set_parent_death_signal) };
        let child = (command.spawn())
            .with_context(|| format!("cannot run `{}`", command.get_program().display()))?;
        Ok(Self {
            child,
            _signal_guard,
        })
    }

    /// Returns `None` if the process is still running after `timeout`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<ExitStatus>> {
        let start = Instant::now();
        loop {
            let status = self.child.try_wait()?;
            let elapsed = start.elapsed();
            if status.is_some() || elapsed >= timeout {
                return Ok(status);
            }
            sleep_interruptibly(
                (elapsed / 4).clamp(Duration::from_millis(2), Duration::from_millis(50)),
            )?;
        }
    }

    pub fn try_wait(&mut self) -> Result<Option<ExitStatus>> {
        self.wait_timeout(Duration::ZERO)
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let is_running = |child: &mut Child| matches!(child.try_wait(), Ok(None));
        if !is_running(&mut self.child) {
            return;
        }
        // Ranks may be in their own process groups, so find them by walking the process tree.
        let root_pid = self.child.id() as pid_t;
        let processes = list_process_tree(root_pid);
        send_signal(root_pid, SIGTERM);
        wait_while(|| is_running(&mut self.child));
        let survivors = processes.iter().filter(|process| process.is_alive());
        survivors.for_each(|process| send_signal(process.pid, SIGKILL));
        let _ = self.child.wait();
        // Until they exit, they hold memory and cores that the next launch needs.
        wait_while(|| processes.iter().any(ProcessInfo::is_alive));
    }
}

fn wait_while(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while condition() && start.elapsed() < TERMINATION_GRACE_PERIOD {
        thread::sleep(Duration::from_millis(10));
    }
}

fn send_signal(pid: pid_t, signal: c_int) {
    // SAFETY: `kill` takes no pointer.
    unsafe { libc::kill(pid, signal) };
}

#[derive(Clone, Copy)]
struct ProcessInfo {
    pid: pid_t,
    parent_pid: pid_t,
    /// Detects PID reuse.
    start_time: u64,
}

impl ProcessInfo {
    /// Returns `None` if the process has exited or is a zombie.
    fn read(pid: pid_t) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|&state| state != "Z")?;
        Some(Self {
            pid,
            parent_pid: fields.next()?.parse().ok()?,
            start_time: fields.nth(17)?.parse().ok()?,
        })
    }

    fn is_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|current| current.start_time == self.start_time)
    }
}

fn list_process_tree(root_pid: pid_t) -> Vec<ProcessInfo> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut children = entries
        .filter_map(|entry| ProcessInfo::read(entry.file_name().to_str()?.parse().ok()?))
        .into_group_map_by(|process| process.parent_pid);
    let mut processes = Vec::from_iter(ProcessInfo::read(root_pid));
    let mut index = 0;
    while let Some(&ProcessInfo { pid, .. }) = processes.get(index) {
        processes.extend(children.remove(&pid).unwrap_or_default());
        index += 1;
    }
    processes
}

/// The exit status and captured output of a command.
pub struct CommandOutput {
    /// `None` if the command timed out.
    pub status: Option<ExitStatus>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Runs a command, and terminates it after `timeout`.
    pub fn capture(command: &mut Command, timeout: Duration) -> Result<Self> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let status = ChildProcess::spawn(command, &stdout, &stderr)?.wait_timeout(timeout)?;
        Ok(Self {
            status,
            stdout: read_from_start(stdout)?,
            stderr: read_from_start(stderr)?,
        })
    }

    pub fn exit_code(&self) -> Option<i32> {
        self.status?.code()
    }

    pub fn is_success(&self) -> bool {
        self.exit_code() == Some(0)
    }

    /// Returns stdout on success, and otherwise the error message.
    pub fn into_stdout(self) -> Result<String> {
        if !self.is_success() {
            bail!("{}", self.format_error());
        }
        Ok(self.stdout)
    }

    pub fn format_error(&self) -> String {
        match (self.status, summarize_log(&self.stderr)) {
            (None, summary) => format!("the command timed out\n{summary}")
                .trim_end()
                .into(),
            (Some(status), summary) if summary.is_empty() => status.to_string(),
            (_, summary) => summary,
        }
    }
}

fn read_from_start(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the first 8 distinct lines that contain letters. Later lines are usually follow-up
/// errors.
pub fn summarize_log(log: &str) -> String {
    let lines = log.lines().map(str::trim);
    let text_lines = lines.filter(|line| line.contains(char::is_alphabetic));
    text_lines.unique().take(8).join("\n")
}
