//! Reads a job's total energy from Slurm accounting. Valid only for exclusively allocated nodes.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::accumulator::MAX_NODE_WATTS;

/// Lower limit on the plausible power of a running node.
const MIN_NODE_WATTS: f64 = 2.0;

/// The `sacct` arguments whose output [`parse_job_joules`] reads. Append the job ID.
pub const SACCT_ARGUMENTS: &[&str] = &[
    "--noheader",
    "--parsable2",
    "--format=JobID,ConsumedEnergyRaw,ElapsedRaw,NNodes",
    "--jobs",
];

/// Returns the energy in the job's own row, which already includes that of its steps.
pub fn parse_job_joules(sacct_output: &str) -> Result<f64> {
    let mut rows =
        (sacct_output.lines()).filter_map(|line| line.trim().split('|').collect_array::<4>());
    let [_, joules, seconds, node_count] =
        (rows.find(|[id, ..]| !id.contains('.'))).context("sacct has no record of the job")?;
    let joules = (joules.parse().ok().filter(|&joules: &f64| joules > 0.0))
        .context("Slurm recorded no energy; an administrator can set AcctGatherEnergyType")?;
    let parse_number = |text: &str| text.parse().map_or(1.0, |number: f64| number.max(1.0));
    let watts = joules / parse_number(seconds) / parse_number(node_count);
    ensure!(
        (MIN_NODE_WATTS..MAX_NODE_WATTS).contains(&watts),
        "Slurm's ConsumedEnergyRaw of {joules} J implies an implausible {watts:.1} W per node"
    );
    Ok(joules)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_job_joules_ignores_step_rows() {
        let output = "41|96000|120|2\n41.batch|47000|120|1\n41.0|90000|115|2\n";
        assert_eq!(parse_job_joules(output).unwrap(), 96000.0);
    }

    #[test]
    fn parse_job_joules_rejects_missing_and_implausible_values() {
        for (output, cause) in [
            ("", "no record"),
            ("41||120|2", "recorded no energy"),
            ("41|0|120|2", "recorded no energy"),
            ("41|18446744073709551614|120|2", "implausible"),
            ("41|400|3600|2", "implausible"),
        ] {
            let error = parse_job_joules(output).unwrap_err().to_string();
            assert!(error.contains(cause), "{output}: {error}");
        }
    }
}
