//! Implements [`Scheduler`] for Slurm, with or without its accounting database.

use std::collections::HashMap;
use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::directives::Directives;
use super::interface::{
    JobState, Scheduler, SubmitResult, TerminalState, contains_any, parse_walltime, run_command,
};
use super::limits::{QueueLimits, SchedulerLimits};
use crate::harness::launch::NodeResources;
use crate::harness::launch::process::{CommandOutput, sleep_interruptibly};
use crate::harness::measure::energy::slurm::{SACCT_ARGUMENTS, parse_job_joules};
use crate::harness::site::Job;
use crate::util::{files, suggest};

const CLUSTER_OPTIONS: &[&str] = &["clusters", "cluster", "M"];
const CLUSTER_VARIABLES: [&str; 2] = ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"];
const PARTITION_OPTIONS: &[&str] = &["partition", "p"];
/// These options are mutually exclusive.
pub const MEMORY_OPTIONS: &[&str] = &["mem", "mem-per-cpu", "mem-per-gpu"];
pub const MEMORY_VARIABLES: &[&str] = &[
    "SBATCH_MEM_PER_NODE",
    "SBATCH_MEM_PER_CPU",
    "SBATCH_MEM_PER_GPU",
];

/// A job ID is `123`, or `123;cluster` if the job was submitted to a named cluster.
pub struct Slurm;

impl Scheduler for Slurm {
    fn query_limits(&self, queue: Option<&str>, options: &Directives) -> Result<SchedulerLimits> {
        let from_environment = env::var("SBATCH_PARTITION").ok();
        let partition = options.get(PARTITION_OPTIONS).or(queue);
        query_partition_limits(
            partition.or(from_environment.as_deref().filter(|name| !name.is_empty())),
            get_requested_clusters(options).as_deref(),
        )
    }

    fn get_clusters(&self, script: &str) -> Option<String> {
        get_requested_clusters(&Directives::parse_slurm_script(script))
    }

    fn submit_job(&self, job: &Job) -> Result<SubmitResult> {
        let script = files::read_text(&job.directory.join("job.sh"))?;
        let directives = Directives::parse_slurm_script(&script);
        let mut sbatch = Command::new("sbatch");
        sbatch
            .args(["--parsable", "job.sh"])
            .current_dir(&job.directory);
        remove_variables(&mut sbatch, |name| overrides_script(name, &directives));
        let output = run_command(&mut sbatch)?;
        let clusters = get_requested_clusters(&directives);
        let mut ids = parse_job_ids(&output.stdout, clusters.as_deref());
        if ids.len() > 1 {
            // A site's `sbatch` wrapper printed another bare number.
            ids = match self.find_job_id(&job.name(), clusters.as_deref()) {
                Ok(Some(id)) => vec![id],
                _ => {
                    let is_active = |state: &[JobState]| !matches!(state, [JobState::Ended(_)]);
                    ids.retain(|id| {
                        self.query_states(&[id])
                            .is_ok_and(|state| is_active(&state))
                    });
                    ids
                }
            };
        }
        let id = ids.into_iter().exactly_one().ok();
        Ok(SubmitResult::from_output(
            &output,
            id,
            classify_submit_error,
        ))
    }

    fn find_job_id(&self, name: &str, clusters: Option<&str>) -> Result<Option<String>> {
        let names = clusters.map_or(vec![None], |list| list.split(',').map(Some).collect());
        for cluster in names {
            let options = ["-h", "-a", "-t", "all", "-n", name, "-o", "%i"];
            let stdout = capture_client_stdout("squeue", cluster, &options)?;
            if let Some(id) = parse_job_ids(&stdout, cluster).pop() {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn has_jobs(&self, user: Option<&str>, clusters: Option<&str>) -> Result<bool> {
        let mut options = vec!["-h", "-a", "-o", "%i"];
        options.extend(user.into_iter().flat_map(|user| ["-u", user]));
        let stdout = capture_client_stdout("squeue", clusters, &options)?;
        Ok((stdout.lines()).any(|line| line.starts_with(|c: char| c.is_ascii_digit())))
    }

    fn query_states(&self, ids: &[&str]) -> Result<Vec<JobState>> {
        let ids = ids.iter().map(|id| split_job_id(id)).collect_vec();
        let mut by_cluster = HashMap::new();
        for (cluster, numbers) in ids.iter().copied().into_group_map() {
            by_cluster.insert(cluster, query_cluster_states(cluster, &numbers)?);
        }
        let get_state = |(cluster, number): (Option<&str>, &str)| {
            let state = by_cluster[&cluster].get(number).cloned();
            state.unwrap_or(JobState::Ended(TerminalState::Unknown))
        };
        Ok(ids.iter().copied().map(get_state).collect())
    }

    fn cancel_job(&self, id: &str) -> Result<()> {
        let (cluster, number) = split_job_id(id);
        capture_client_stdout("scancel", cluster, &[number]).map(drop)
    }

    fn query_energy_joules(&self, id: &str, timeout: Duration) -> Option<f64> {
        let (cluster, number) = split_job_id(id);
        let start = Instant::now();
        // Slurm adds each step's energy as the step ends, so a live job's total is too low.
        while (query_accounting(cluster, number).get(number))
            .is_some_and(|state| !matches!(state, JobState::Ended(_)))
        {
            if start.elapsed() > timeout {
                return None;
            }
            sleep_interruptibly(timeout / 15).ok()?;
        }
        let options = [SACCT_ARGUMENTS, &[number]].concat();
        parse_job_joules(&capture_client_stdout("sacct", cluster, &options).ok()?).ok()
    }
}

/// Runs a client command without the user's default filters, which would hide jobs and partitions.
fn run_client(program: &str, clusters: Option<&str>, arguments: &[&str]) -> Result<CommandOutput> {
    let mut command = Command::new(program);
    command.args(clusters.into_iter().flat_map(|list| ["-M", list]));
    let prefix = format!("{}_", program.to_uppercase());
    remove_variables(&mut command, |name| {
        name.starts_with(&prefix) || CLUSTER_VARIABLES.contains(&name)
    });
    run_command(command.args(arguments))
}

fn capture_client_stdout(
    program: &str,
    clusters: Option<&str>,
    arguments: &[&str],
) -> Result<String> {
    let stdout = run_client(program, clusters, arguments)?.into_stdout();
    stdout.with_context(|| format!("`{program}` failed"))
}

fn remove_variables(command: &mut Command, is_removed: impl Fn(&str) -> bool) {
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(&is_removed) {
            command.env_remove(name);
        }
    }
}

/// Whether an environment variable would override a directive of the script. A variable for an
/// option that the script does not set is kept as the user's default.
fn overrides_script(variable: &str, directives: &Directives) -> bool {
    let has_option = |names: &[&str]| directives.get(names).is_some();
    match variable.strip_prefix("SBATCH_") {
        _ if CLUSTER_VARIABLES.contains(&variable) => has_option(CLUSTER_OPTIONS),
        _ if MEMORY_VARIABLES.contains(&variable) => has_option(MEMORY_OPTIONS),
        None => variable == "SLURM_HINT" && has_option(&["hint"]),
        Some("JOB_NAME" | "WAIT" | "ARRAY_INX" | "OUTPUT" | "ERROR" | "EXPORT" | "REQUEUE") => true,
        Some("ACCOUNT") => has_option(&["account", "A"]),
        Some("CONSTRAINT") => has_option(&["constraint", "C"]),
        Some("CORE_SPEC") => has_option(&["core-spec", "S"]),
        Some("CPU_FREQ_REQ") => has_option(&["cpu-freq"]),
        Some("DISTRIBUTION") => has_option(&["distribution", "m"]),
        Some("GPUS") => has_option(&["gpus", "G"]),
        Some("PARTITION") => has_option(PARTITION_OPTIONS),
        Some("QOS") => has_option(&["qos", "q"]),
        Some("REQ_SWITCH") => has_option(&["switches"]),
        Some("TIMELIMIT") => has_option(&["time", "t"]),
        Some(name) => has_option(&[&name.to_lowercase().replace('_', "-")]),
    }
}

fn get_requested_clusters(directives: &Directives) -> Option<String> {
    let from_environment = (CLUSTER_VARIABLES.iter()).filter_map(|name| env::var(name).ok());
    let from_directives = directives.get(CLUSTER_OPTIONS).map(String::from);
    (from_directives.into_iter().chain(from_environment)).find(|list| !list.is_empty())
}

/// Returns the cluster name and the job number.
fn split_job_id(id: &str) -> (Option<&str>, &str) {
    (id.split_once(';')).map_or((None, id), |(number, cluster)| (Some(cluster), number))
}

/// Parses lines that consist of a job ID or of `Submitted batch job ID`, ignoring any other text
/// that the site prints. An ID is dropped if it could belong to several of `clusters`.
fn parse_job_ids(stdout: &str, clusters: Option<&str>) -> Vec<String> {
    let mut default_cluster = clusters.filter(|list| *list != "all" && !list.contains(','));
    let mut ids = Vec::new();
    for line in stdout.lines() {
        let (cluster, number) = match line.split_whitespace().collect_vec()[..] {
            [id] | ["Submitted", "batch", "job", id] => split_job_id(id),
            ["Submitted", "batch", "job", number, "on", "cluster", name] => (Some(name), number),
            ["CLUSTER:", name] => {
                default_cluster = Some(name);
                continue;
            }
            _ => continue,
        };
        match cluster.or(default_cluster) {
            _ if number.parse::<u64>().is_err() => {}
            Some(cluster) => ids.push(format!("{number};{cluster}")),
            None if clusters.is_none() => ids.push(number.into()),
            None => {}
        }
    }
    ids.into_iter().unique().collect()
}

fn query_partition_limits(
    partition: Option<&str>,
    clusters: Option<&str>,
) -> Result<SchedulerLimits> {
    // Without --noconvert, a limit of 1024 nodes is printed as `1K`.
    let options = [
        "-h",
        "-a",
        "-e",
        "--noconvert",
        "-o",
        "%P|%D|%c|%z|%m|%l|%s",
    ];
    // Errors are ignored: a dry run works without Slurm, and `sbatch` enforces the limits anyway.
    let lines = capture_client_stdout("sinfo", clusters, &options).unwrap_or_default();
    parse_limits(&lines, partition)
}

fn query_cluster_states(
    cluster: Option<&str>,
    numbers: &[&str],
) -> Result<HashMap<String, JobState>> {
    let list = numbers.join(",");
    let options = ["-h", "-t", "all", "-j", &list, "-o", "%i|%T|%r"];
    let output = run_client("squeue", cluster, &options)?;
    // `squeue` fails for a single unknown ID, but not for a list of them.
    if !output.is_success() && !contains_any(&output.stderr, &["invalid job id"]) {
        bail!("`squeue` failed: {}", output.format_error());
    }
    let mut states = parse_states(&output.stdout);
    for (number, state) in &mut states {
        if let JobState::Queued(reason) = state
            && is_confirmed_permanent(cluster, number, reason).unwrap_or(false)
        {
            *state = JobState::Unschedulable(reason.clone());
        }
    }
    let missing_ids = numbers
        .iter()
        .filter(|&&number| !states.contains_key(number));
    let missing_ids = missing_ids.copied().join(",");
    if !missing_ids.is_empty() {
        states.extend(query_accounting(cluster, &missing_ids));
    }
    Ok(states)
}

/// Returns an empty map if there is no accounting database.
fn query_accounting(cluster: Option<&str>, numbers: &str) -> HashMap<String, JobState> {
    let options = ["-n", "-X", "-P", "-j", numbers, "-o", "JobID,State"];
    parse_states(&capture_client_stdout("sacct", cluster, &options).unwrap_or_default())
}

/// Slurm also reports some permanent-looking pending reasons for jobs that will start. This checks
/// those reasons against its configuration.
fn is_confirmed_permanent(cluster: Option<&str>, number: &str, reason: &str) -> Option<bool> {
    match reason {
        // Without accounting, Slurm 23.11 and 24.05 report this for every pending job.
        "InvalidAccount" => {
            let configuration =
                capture_client_stdout("scontrol", cluster, &["show", "config"]).ok()?;
            Some(configuration.lines().any(|line| {
                line.starts_with("AccountingStorageEnforce") && line.contains("associations")
            }))
        }
        // This is also reported while nodes are down or drained.
        "PartitionNodeLimit" => {
            let job =
                capture_client_stdout("squeue", cluster, &["-h", "-j", number, "-o", "%D|%P"])
                    .ok()?;
            let (nodes, partition) = job.lines().find_map(|line| line.split_once('|'))?;
            let limits = query_partition_limits(Some(partition), cluster).ok()?;
            let range = &limits.destinations[0].nodes;
            Some(!(range.min..=range.get_max()).contains(&nodes.parse().ok()?))
        }
        _ => None,
    }
}

fn classify_submit_error(message: String) -> SubmitResult {
    let contains = |phrases| contains_any(&message, phrases);
    // Every policy violation prints "job submit limit"; the preceding line names the actual limit.
    let names_other_limit = contains(&["qosm", "qosgrp", "assocm", "assocgrp"]);
    if contains(&["maxsubmit", "grpsubmit", "temporarily un"])
        || contains(&["job submit limit"]) && !names_other_limit
    {
        SubmitResult::LimitReached(message)
    } else if contains(&[
        "timed out",
        "unable to contact",
        "connection",
        "zero bytes",
        "signal",
    ]) {
        SubmitResult::Unknown(message)
    } else {
        SubmitResult::Rejected(message)
    }
}

/// Parses lines of `ID|STATE` or `ID|STATE|REASON`.
fn parse_states(lines: &str) -> HashMap<String, JobState> {
    let parse = |line: &str| {
        let mut fields = line.trim().split('|');
        let (id, state) = (fields.next()?, fields.next()?.split(' ').next()?);
        Some((
            id.into(),
            parse_state(state, fields.next().unwrap_or_default()),
        ))
    };
    lines.lines().filter_map(parse).collect()
}

fn parse_state(state: &str, reason: &str) -> JobState {
    let permanent_reasons = [
        "partitionconfig",
        "partitiontimelimit",
        "neversatisfied",
        "badconstraints",
        "invalidqos",
        "reservationinvalid",
        "reservationdeleted",
        "notallowed",
        "perjob",
        "pernode",
        "qosmin",
        "maxmemperlimit",
        "jobholdmaxrequeue",
    ];
    let reason = if reason == "None" { "" } else { reason };
    // Free text, such as node names, may follow the code.
    let code = reason.split([',', ' ']).next().unwrap_or_default();
    match state {
        "PENDING" | "REQUEUE_HOLD" if contains_any(code, &permanent_reasons) => {
            JobState::Unschedulable(reason.into())
        }
        "PENDING" | "REQUEUED" | "REQUEUE_FED" => JobState::Queued(reason.into()),
        "REQUEUE_HOLD" => JobState::Queued(format!("requeued and held. {reason}").trim().into()),
        "RESV_DEL_HOLD" => JobState::Unschedulable("its reservation was deleted".into()),
        "COMPLETING" | "STAGE_OUT" => JobState::Ending,
        "COMPLETED" => JobState::Ended(TerminalState::Completed),
        "FAILED" | "OUT_OF_MEMORY" | "SPECIAL_EXIT" | "DEADLINE" => {
            JobState::Ended(TerminalState::Failed)
        }
        "CANCELLED" => JobState::Ended(TerminalState::Cancelled),
        "TIMEOUT" => JobState::Ended(TerminalState::Timeout),
        "NODE_FAIL" | "BOOT_FAIL" | "PREEMPTED" => JobState::Ended(TerminalState::NodeFailure),
        _ => JobState::Running,
    }
}

/// Parses `sinfo` output, which has one line per node type and partition. The most common node type
/// represents the partition.
fn parse_limits(sinfo: &str, queue: Option<&str>) -> Result<SchedulerLimits> {
    let lines = sinfo
        .lines()
        .filter_map(|line| line.split('|').collect_array());
    let lines: Vec<[&str; 7]> = lines.collect();
    let is_selected = |line: &&[&str; 7]| match queue {
        Some(queue) => queue.split(',').contains(&line[0].trim_end_matches('*')),
        None => line[0].ends_with('*'),
    };
    let parse_count = |text: &str| text.trim_end_matches('+').parse::<u32>().ok();
    let selected = lines.iter().filter(is_selected).collect_vec();
    if let Some(queue) = queue.filter(|_| selected.is_empty()) {
        let names = lines.iter().map(|line| line[0].trim_end_matches('*'));
        ensure!(
            lines.is_empty(),
            suggest::make_unknown_name_error("partition", queue, names)
        );
    }
    // With no default partition, a submit plugin chooses one, so a job may get any node.
    let node_types = match selected.is_empty() {
        true => lines.iter().collect(),
        false => selected.clone(),
    };
    let Some(&&[partition, _, cpus, cpu_topology, megabytes, max_time, sizes]) =
        node_types.iter().max_by_key(|line| parse_count(line[1]))
    else {
        return Ok(SchedulerLimits::default());
    };
    let mut limits = QueueLimits::default();
    if !selected.is_empty() {
        let describe =
            |setting| format!("{setting} of partition {}", partition.trim_end_matches('*'));
        let node_counts = selected.iter().filter_map(|line| parse_count(line[1]));
        let (min_nodes, max_nodes) = sizes.split_once('-').unwrap_or((sizes, sizes));
        limits
            .nodes
            .raise_min(parse_count(min_nodes).map(u64::from));
        (limits.nodes).lower_max(
            Some(node_counts.map(u64::from).sum()),
            &describe("the size"),
        );
        (limits.nodes).lower_max(parse_count(max_nodes).map(u64::from), &describe("MaxNodes"));
        let seconds = parse_walltime(max_time).map(|max_time| max_time.as_secs());
        limits.seconds.lower_max(seconds, &describe("MaxTime"));
    }
    let threads_per_core = cpu_topology
        .rsplit(':')
        .next()
        .and_then(parse_count)
        .unwrap_or(1);
    // A node whose memory is not configured reports 1 MB.
    let parse_memory =
        |text| Some(u64::from(parse_count(text).filter(|&megabytes| megabytes > 1)?) << 20);
    let memories = node_types.iter().map(|line| parse_memory(line[4]));
    Ok(SchedulerLimits {
        destinations: vec![limits],
        routing_queue: None,
        node: NodeResources {
            core_count: parse_count(cpus).map(|cpus| cpus.div_ceil(threads_per_core.max(1))),
            cpu_count: parse_count(cpus),
            memory_bytes: parse_memory(megabytes),
        },
        smallest_memory_bytes: memories.min().flatten(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_limits_uses_selected_partition() {
        let sinfo = "main*|8|2|2:1:1|1|infinite|1-infinite\n\
                     big|1000|128|2:32:2|131072|1-00:30:00|16-512\n\
                     big|24|64|2:32:1|65536|1-00:30:00|16-512\n";
        let main = parse_limits(sinfo, None).unwrap();
        assert_eq!(main.get_max_nodes(), Some(8));
        assert_eq!(main.destinations[0].seconds.get_max(), u64::MAX);
        assert_eq!(main.node.memory_bytes, None);
        let big = parse_limits(sinfo, Some("big")).unwrap();
        assert_eq!((big.clamp_nodes(1), big.get_max_nodes()), (16, Some(512)));
        assert_eq!(big.destinations[0].seconds.get_max(), 88200);
        assert_eq!(big.smallest_memory_bytes, Some(64 << 30));
        assert_eq!(big.node.core_count, Some(64));
        let error = parse_limits(sinfo, Some("bgi")).unwrap_err();
        assert!(error.to_string().contains("did you mean `big`"));
    }

    #[test]
    fn classify_submit_error_retries_only_submit_limits() {
        let classify_violation = |limit| {
            classify_submit_error(format!(
                "sbatch: error: {limit}\nsbatch: error: Batch job submission failed: Job violates \
                 accounting/QOS policy (job submit limit, user's size and/or time limits)"
            ))
        };
        assert!(matches!(
            classify_violation("QOSMaxSubmitJobPerUserLimit"),
            SubmitResult::LimitReached(_)
        ));
        assert!(matches!(
            classify_violation("QOSMaxWallDurationPerJobLimit"),
            SubmitResult::Rejected(_)
        ));
    }

    #[test]
    fn parse_states_reads_state_and_reason() {
        let states =
            parse_states("1|PENDING|PartitionDown\n2|PENDING|PartitionConfig\n3|CANCELLED by 0");
        assert_eq!(states["1"], JobState::Queued("PartitionDown".into()));
        assert_eq!(
            states["2"],
            JobState::Unschedulable("PartitionConfig".into())
        );
        assert_eq!(states["3"], JobState::Ended(TerminalState::Cancelled));
    }

    #[test]
    fn parse_job_ids_ignores_banners_and_keeps_cluster() {
        for (stdout, clusters, expected) in [
            ("Welcome\n42;b\n", None, &["42;b"][..]),
            ("Quota: 7\n42\nCore hours: 41250\n", None, &["42"]),
            ("Submitted batch job 42\n", None, &["42"]),
            (
                "Submitted batch job 42 on cluster b\n",
                Some("a,b"),
                &["42;b"],
            ),
            ("42\n", Some("b"), &["42;b"]),
            ("CLUSTER: a\nCLUSTER: b\n42\n", Some("all"), &["42;b"]),
            ("42\n", Some("all"), &[]),
        ] {
            assert_eq!(parse_job_ids(stdout, clusters), expected, "{stdout}");
        }
    }

    #[test]
    fn parse_state_marks_only_permanent_reasons_unschedulable() {
        for (state, reason, is_unschedulable) in [
            ("PENDING", "QOSMinCpuNotSatisfied", true),
            ("PENDING", "QOSMaxGRESPerNode", true),
            ("PENDING", "AssocMaxCpuPerNode", true),
            ("RESV_DEL_HOLD", "None", true),
            ("PENDING", "QOSMaxNodePerUserLimit", false),
            (
                "PENDING",
                "ReqNodeNotAvail, UnavailableNodes:supernode1",
                false,
            ),
            ("REQUEUE_HOLD", "JobHeldAdmin", false),
        ] {
            match parse_state(state, reason) {
                JobState::Unschedulable(_) => assert!(is_unschedulable, "{reason}"),
                JobState::Queued(_) => assert!(!is_unschedulable, "{reason}"),
                other => panic!("{state} with {reason} {other}"),
            }
        }
    }
}
