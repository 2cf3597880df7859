//! Runs schedules under SimGrid, by trace replay or with an MPI program.
//!
//! `smpirun -replay` executes steps strictly in order, so a blocked step delays all later ones.
//! player.c starts each step as soon as its dependencies are complete.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use colltune::collectives::algorithms::{Algorithm, PlanningContext};
use colltune::collectives::schedule::{Call, Schedule, Step};
use itertools::Itertools;

/// Selects plain max-min fair sharing, without correction factors, acknowledgments or buffering.
const SIMGRID_OPTIONS: &[&str] = &[
    "network/model:CM02",
    "network/crosstraffic:0",
    "network/TCP-gamma:0",
    "smpi/send-is-detached-thresh:0",
    "smpi/simulate-computation:no",
    "smpi/host-speed:1Gf",
    "smpi/wtime:0",
];

/// A directory with SimGrid's input files for one call.
pub struct SimGridInput<'a> {
    directory: &'a Path,
    rank_count: usize,
}

impl<'a> SimGridInput<'a> {
    /// `cluster` contains the attributes of SimGrid's `<cluster>` element that define the network.
    pub fn new(
        directory: &'a Path,
        cluster: &str,
        algorithm: &Algorithm,
        call: &Call,
        delays: &[f64],
    ) -> Result<Self> {
        write_platform(directory, cluster, call)?;
        for (rank, &delay) in delays.iter().enumerate() {
            let schedule =
                algorithm.build_schedule(&Call { rank, ..*call }, &PlanningContext::default());
            let window = schedule.limits().window;
            let trace_steps = build_trace_steps(schedule, call.element_bytes);
            let path = |extension| directory.join(format!("{rank}.{extension}"));
            fs::write(
                path("trace"),
                format_trace(rank, delay, window, &trace_steps)?,
            )?;
            fs::write(path("steps"), format_steps(delay, window, &trace_steps))?;
        }
        let rank_count = call.rank_count();
        let traces = (0..rank_count).map(|rank| format!("{rank}.trace\n"));
        fs::write(directory.join("traces"), traces.collect::<String>())?;
        Ok(Self {
            directory,
            rank_count,
        })
    }

    /// Returns the simulated run time in seconds, and the wall time of `smpirun`.
    pub fn run_replay(&self) -> Result<(f64, Duration)> {
        let start = Instant::now();
        let [_, log] = self.run_smpirun("-replay traces --log=smpi_replay.fmt:%.12r%e%m%n")?;
        let wall_time = start.elapsed();
        let clock = log
            .lines()
            .find_map(|line| line.split_once(" Simulation time"));
        let (clock, _) = clock.with_context(|| format!("smpirun gave no time:\n{log}"))?;
        Ok((clock.trim().parse()?, wall_time))
    }

    /// Returns the simulated run time in seconds.
    pub fn run_player(&self) -> Result<f64> {
        if !self.directory.join("player").exists() {
            let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/simgrid/player.c");
            self.run_command(Command::new("smpicc").args(["-O2", "-o", "player", source]))?;
        }
        let [finish_times, _] = self.run_smpirun("./player")?;
        let finish_times: Vec<f64> = finish_times.lines().map(str::parse).try_collect()?;
        ensure!(
            finish_times.len() == self.rank_count,
            "not every rank finished"
        );
        Ok(finish_times.into_iter().fold(0.0, f64::max))
    }

    fn run_smpirun(&self, arguments: &str) -> Result<[String; 2]> {
        self.run_command(
            Command::new("smpirun")
                .args(["-np", &self.rank_count.to_string()])
                .args(["-platform", "platform.xml", "-hostfile", "hosts"])
                .args(
                    SIMGRID_OPTIONS
                        .iter()
                        .map(|setting| format!("--cfg={setting}")),
                )
                .args(arguments.split(' ')),
        )
    }

    fn run_command(&self, command: &mut Command) -> Result<[String; 2]> {
        let output = command.current_dir(self.directory).output();
        let output = output.context("cannot run SimGrid (Debian: libsimgrid-dev)")?;
        let log = String::from_utf8_lossy(&output.stderr).into_owned();
        ensure!(output.status.success(), "{command:?} failed:\n{log}");
        Ok([String::from_utf8(output.stdout)?, log])
    }
}

fn write_platform(directory: &Path, cluster: &str, call: &Call) -> Result<()> {
    let last = call.layout.node_count() - 1;
    let platform = format!(
        "<?xml version='1.0'?>\n\
         <!DOCTYPE platform SYSTEM 'https://simgrid.org/simgrid.dtd'>\n\
         <platform version='4.1'>\n\
         <cluster id='c' prefix='n' suffix='' radical='0-{last}' speed='1Gf' \
         sharing_policy='SPLITDUPLEX' {cluster}/>\n\
         </platform>\n"
    );
    fs::write(directory.join("platform.xml"), platform.replace('\'', "\""))?;
    let hosts = (0..call.rank_count()).map(|rank| format!("n{}\n", call.layout.node_of(rank)));
    Ok(fs::write(
        directory.join("hosts"),
        hosts.collect::<String>(),
    )?)
}

/// A step with the fields that both SimGrid input formats need.
struct TraceStep {
    /// `s` sends, `r` receives, and `l` is local.
    kind: char,
    peer: usize,
    tag: usize,
    bytes: usize,
    /// The steps within the window that must complete first.
    dependencies: Vec<usize>,
}

/// Each send also depends on the previous send of its channel, which schedules permit. Otherwise
/// SimGrid would transmit all segments of a pipeline concurrently.
fn build_trace_steps(schedule: Schedule, element_bytes: usize) -> Vec<TraceStep> {
    let limits = schedule.limits();
    let steps = schedule.collect_vec();
    let (mut tags, mut sends) = (HashMap::new(), Vec::new());
    let convert_step = |(index, step): (usize, &Step)| {
        let (kind, peer, len) = match (step.destination(), step.source()) {
            (Some(to), _) => ('s', to, step.read_spans()[0].len),
            (_, Some(from)) => ('r', from, step.write_span().len),
            _ => ('l', 0, 0),
        };
        let throttling_send = sends.iter().rev().nth(limits.max_sends - 1).copied();
        let is_dependency = |&earlier: &usize| {
            let is_queued = step.shares_channel_with(&steps[earlier]);
            step.depends_on(&steps[earlier])
                || kind == 's' && (throttling_send == Some(earlier) || is_queued)
        };
        let within_window = (index + 1).saturating_sub(limits.window)..index;
        let dependencies = within_window.filter(is_dependency).collect();
        sends.extend((kind == 's').then_some(index));
        let tag = tags.entry((kind, peer)).and_modify(|tag| *tag += 1);
        TraceStep {
            kind,
            peer,
            tag: *tag.or_insert(0),
            bytes: len * element_bytes,
            dependencies,
        }
    };
    steps.iter().enumerate().map(convert_step).collect()
}

fn format_steps(delay: f64, window: usize, trace_steps: &[TraceStep]) -> String {
    let lines = trace_steps.iter().map(|step| {
        let (dependency_count, dependencies) = (
            step.dependencies.len(),
            step.dependencies.iter().format(" "),
        );
        format!(
            "{} {} {} {} {dependency_count} {dependencies}",
            step.kind, step.peer, step.tag, step.bytes
        )
    });
    format!(
        "{delay} {window} {}\n{}\n",
        trace_steps.len(),
        lines.format("\n")
    )
}

fn format_trace(
    rank: usize,
    delay: f64,
    window: usize,
    trace_steps: &[TraceStep],
) -> Result<String> {
    let mut text = format!("{rank} init\n");
    if delay > 0.0 {
        writeln!(text, "{rank} sleep {delay}")?;
    }
    let mut pending = Vec::new();
    for index in 0..=trace_steps.len() {
        let next = trace_steps.get(index);
        let must_complete = |earlier: &mut usize| {
            *earlier + window <= index
                || next.is_none_or(|step| step.dependencies.contains(earlier))
        };
        for earlier in pending.extract_if(.., must_complete) {
            let TraceStep {
                kind, peer, tag, ..
            } = trace_steps[earlier];
            let [from, to] = if kind == 's' {
                [rank, peer]
            } else {
                [peer, rank]
            };
            writeln!(text, "{rank} wait {from} {to} {tag}")?;
        }
        if let Some(next) = next.filter(|step| step.kind != 'l') {
            let verb = if next.kind == 's' { "isend" } else { "irecv" };
            writeln!(
                text,
                "{rank} {verb} {} {} {}",
                next.peer, next.tag, next.bytes
            )?;
            pending.push(index);
        }
    }
    Ok(text + &format!("{rank} finalize\n"))
}
