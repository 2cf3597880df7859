//! Implements [`Scheduler`] for PBS Professional, OpenPBS and Torque.
//!
//! Job states are parsed from plain `qstat -f` output. Its JSON format contains only the first of
//! several jobs, is invalid in some releases, and does not exist in Torque.

mod limits;

use std::collections::HashMap;
use std::process::Command;

use anyhow::{Result, bail};
use itertools::Itertools;

use super::directives::Directives;
use super::interface::{
    JobState, Scheduler, SubmitResult, TerminalState, capture_stdout, contains_any, parse_walltime,
    run_command, run_program,
};
use super::limits::SchedulerLimits;
use crate::harness::launch::process::CommandOutput;
use crate::harness::site::Job;

/// Exit codes of `qstat` and `qdel` for an ended job, with job history enabled and disabled.
const EXIT_JOB_FINISHED: i32 = 35;
const EXIT_UNKNOWN_JOB: i32 = 153;
/// Exit code of Torque's `qdel` for a job in state C.
const EXIT_BAD_STATE: i32 = 170;

pub struct Pbs {
    pub is_torque: bool,
}

/// Keys are lowercase, because Torque and PBS capitalize attribute names differently.
type Attributes = HashMap<String, String>;

impl Scheduler for Pbs {
    fn query_limits(&self, queue: Option<&str>, options: &Directives) -> Result<SchedulerLimits> {
        let queue = options.get(&["q"]).or(queue);
        Ok(limits::query_limits(queue, self.is_torque))
    }

    fn submit_job(&self, job: &Job) -> Result<SubmitResult> {
        let mut qsub = Command::new("qsub");
        // With another directive prefix, qsub would ignore the script's `#PBS` lines.
        qsub.env_remove("PBS_DPREFIX");
        let output = run_command(qsub.arg("job.sh").current_dir(&job.directory))?;
        Ok(SubmitResult::from_output(
            &output,
            parse_job_id(&output.stdout),
            classify_submit_error,
        ))
    }

    fn find_job_id(&self, name: &str, _: Option<&str>) -> Result<Option<String>> {
        Ok(parse_job_id(&capture_stdout("qselect", &["-N", name])?))
    }

    fn has_jobs(&self, user: Option<&str>, _: Option<&str>) -> Result<bool> {
        let options = user.map_or(Vec::new(), |user| vec!["-u", user]);
        Ok(!capture_stdout("qselect", &options)?.trim().is_empty())
    }

    fn query_states(&self, ids: &[&str]) -> Result<Vec<JobState>> {
        let output = run_program("qstat", &[&["-f"], ids].concat())?;
        if !output.is_success() && !reports_ended_job(&output) {
            bail!("`qstat` failed: {}", output.format_error());
        }
        let mut jobs = parse_records(&output.stdout);
        let ended_ids = ids.iter().filter(|id| find_job(&jobs, id).is_none());
        let history_arguments = ["-x", "-f"].iter().chain(ended_ids).copied().collect_vec();
        // In Torque, -x selects XML. With history disabled, PBS prints an error and no jobs.
        if history_arguments.len() > 2 && !self.is_torque {
            jobs.extend(parse_records(
                &run_program("qstat", &history_arguments)?.stdout,
            ));
        }
        let get_state =
            |id| find_job(&jobs, id).map_or(JobState::Ended(TerminalState::Unknown), parse_state);
        Ok(ids.iter().copied().map(get_state).collect())
    }

    fn cancel_job(&self, id: &str) -> Result<()> {
        let output = run_program("qdel", &[id])?;
        let has_ended = reports_ended_job(&output)
            || self.is_torque && output.exit_code() == Some(EXIT_BAD_STATE);
        if !has_ended {
            output.into_stdout()?;
        }
        Ok(())
    }
}

fn reports_ended_job(output: &CommandOutput) -> bool {
    matches!(
        output.exit_code(),
        Some(EXIT_JOB_FINISHED | EXIT_UNKNOWN_JOB)
    )
}

/// Parses a line such as `18.head`. A site's wrapper may also print bare numbers, so one is used
/// only if no line names a server.
fn parse_job_id(stdout: &str) -> Option<String> {
    let is_id = |line: &&str| {
        let number = line.split('.').next().unwrap_or_default();
        number.parse::<u64>().is_ok() && !line.contains(' ')
    };
    let ids = stdout.lines().map(str::trim).filter(is_id);
    (ids.max_by_key(|id| id.contains(char::is_alphabetic))).map(String::from)
}

fn classify_submit_error(message: String) -> SubmitResult {
    let contains = |phrases| contains_any(&message, phrases);
    if contains(&["would exceed", "maximum number of jobs"]) {
        SubmitResult::LimitReached(message)
    } else if contains(&[
        "timed out",
        "cannot connect",
        "connection",
        "communication",
        "end of file",
        "signal",
    ]) {
        SubmitResult::Unknown(message)
    } else {
        SubmitResult::Rejected(message)
    }
}

/// Parses headings such as `Job Id: 18.head`, each followed by indented `name = value` lines. A
/// leading tab marks a continuation line. Values of a repeated name are joined with commas.
fn parse_records(text: &str) -> Vec<(String, Attributes)> {
    let mut records: Vec<(String, Attributes)> = Vec::new();
    for line in text.replace("\n\t", "").lines() {
        match (line.split_once(" = "), records.last_mut()) {
            (Some((name, value)), Some((_, attributes))) if line.starts_with(' ') => {
                (attributes.entry(name.trim().to_lowercase()))
                    .and_modify(|list| *list = format!("{list},{}", value.trim()))
                    .or_insert_with(|| value.trim().into());
            }
            _ if line.starts_with(char::is_alphanumeric) => {
                let name = line.rsplit(' ').next().unwrap_or(line);
                records.push((name.into(), Attributes::new()));
            }
            _ => {}
        }
    }
    records
}

/// Matches on the job number, because the server name may or may not be fully qualified.
fn find_job<'a>(jobs: &'a [(String, Attributes)], id: &str) -> Option<&'a Attributes> {
    let has_same_number = |other: &str| other.split('.').next() == id.split('.').next();
    jobs.iter()
        .find(|job| has_same_number(&job.0))
        .map(|job| &job.1)
}

fn parse_state(job: &Attributes) -> JobState {
    let get = |name| job.get(name).map_or("", String::as_str);
    let (exit_status, comment) = (get("exit_status").parse::<i32>().ok(), get("comment"));
    // Before release 22.05, a walltime kill has no distinct exit status.
    let exceeded_walltime = parse_walltime(get("resources_used.walltime"))
        .zip(parse_walltime(get("resource_list.walltime")))
        .is_some_and(|(used, limit)| used >= limit);
    match get("job_state") {
        "F" | "X" | "C" if exceeded_walltime && exit_status != Some(0) => {
            JobState::Ended(TerminalState::Timeout)
        }
        "Q" | "H" if contains_any(comment, &["can never run", "too many failed attempts"]) => {
            JobState::Unschedulable(comment.into())
        }
        "Q" | "H" | "W" | "T" | "M" => JobState::Queued(comment.into()),
        "E" => JobState::Ending,
        // A deleted job may have exit status 0, so the substate takes precedence.
        "F" | "X" => JobState::Ended(match (get("substate"), exit_status) {
            (_, Some(-29)) => TerminalState::Timeout,
            ("91", _) => TerminalState::Cancelled,
            ("92", Some(0)) => TerminalState::Completed,
            (_, Some(-3 | -11 | -14 | -20)) => TerminalState::NodeFailure,
            _ => TerminalState::Failed,
        }),
        "C" => JobState::Ended(match exit_status {
            Some(0) => TerminalState::Completed,
            Some(-11) => TerminalState::Timeout,
            None | Some(265 | 271) => TerminalState::Cancelled,
            Some(_) => TerminalState::Failed,
        }),
        _ => JobState::Running,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_attributes(attributes: &str) -> JobState {
        let lines = attributes.split(';').map(|line| format!("    {line}\n"));
        let jobs = parse_records(&format!("Job Id: 7.head.example\n{}", lines.format("")));
        parse_state(find_job(&jobs, "7.head").unwrap())
    }

    #[test]
    fn parse_state_combines_state_substate_and_exit_status() {
        for (attributes, expected) in [
            (
                "job_state = F;substate = 92;Exit_status = 0",
                TerminalState::Completed,
            ),
            (
                "job_state = F;substate = 93;Exit_status = 7",
                TerminalState::Failed,
            ),
            (
                "job_state = F;substate = 93;Exit_status = -29",
                TerminalState::Timeout,
            ),
            (
                "job_state = F;substate = 91;Exit_status = 0",
                TerminalState::Cancelled,
            ),
            ("job_state = F;substate = 91", TerminalState::Cancelled),
            ("job_state = F;substate = 92", TerminalState::Failed),
            (
                "job_state = F;substate = 93;Exit_status = -11",
                TerminalState::NodeFailure,
            ),
            (
                "job_state = F;substate = 93;Exit_status = 271;\
                 resources_used.walltime = 00:01:02;Resource_List.walltime = 00:01:00",
                TerminalState::Timeout,
            ),
            (
                "job_state = F;substate = 93;Exit_status = 271;\
                 resources_used.walltime = 00:00:40;Resource_List.walltime = 00:01:00",
                TerminalState::Failed,
            ),
            ("job_state = C;exit_status = -11", TerminalState::Timeout),
            ("job_state = C;exit_status = 0", TerminalState::Completed),
        ] {
            assert_eq!(
                parse_attributes(attributes),
                JobState::Ended(expected),
                "{attributes}"
            );
        }
    }

    #[test]
    fn parse_job_id_ignores_other_output() {
        let stdout = "2027-01-08\n18.head\n41250\n99.5\n3 jobs left\n";
        assert_eq!(parse_job_id(stdout).unwrap(), "18.head");
    }

    #[test]
    fn parse_records_joins_continuation_lines() {
        assert_eq!(
            parse_attributes(
                "job_state = Q;comment = Can Never R\n\tun: Not enough total nodes available"
            ),
            JobState::Unschedulable("Can Never Run: Not enough total nodes available".into())
        );
    }
}
