//! Parses `--budget`: node-hours, a duration, or a percentage of the full sweep.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};

use crate::util::units;

const NODE_HOUR_SUFFIXES: [&str; 7] = [
    "node-hours",
    "node-hour",
    "node hours",
    "node hour",
    "nodehours",
    "node-h",
    "nh",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    NodeHours(f64),
    /// Wall-clock time spent measuring, at any node count. Queue wait is not counted.
    Time(Duration),
    /// A fraction of the full sweep's cost, from 0 to 1.
    SweepFraction(f64),
}

impl FromStr for Budget {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let format_error = || {
            format!(
                "invalid budget `{text}`; expected node-hours (`50nh`), a duration (`20min`) or a \
                 percentage of the full sweep (`5%`)"
            )
        };
        let parse_positive = |number: &str| {
            let number = number.trim().parse().ok();
            number
                .filter(|number: &f64| number.is_finite() && *number > 0.0)
                .with_context(format_error)
        };
        let normalized = text.trim().to_lowercase();
        if let Some(percent) = normalized.strip_suffix('%') {
            let percent = parse_positive(percent)?;
            ensure!(
                percent <= 100.0,
                "budget `{text}` exceeds 100% of the full sweep"
            );
            return Ok(Self::SweepFraction(percent / 100.0));
        }
        if let Some(hours) = NODE_HOUR_SUFFIXES
            .iter()
            .find_map(|unit| normalized.strip_suffix(unit))
        {
            return Ok(Self::NodeHours(parse_positive(hours)?));
        }
        let time = (units::parse_duration(&normalized).ok())
            .or_else(|| humantime::parse_duration(&normalized).ok());
        Ok(Self::Time(
            time.filter(|time| !time.is_zero())
                .with_context(format_error)?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budget_parses_node_hours_durations_and_percentages() {
        let parse_budget = |text: &str| text.parse::<Budget>();
        assert_eq!(parse_budget("1%").unwrap(), Budget::SweepFraction(0.01));
        for text in ["2.5nh", "2.5 node-hours", "2.5 Node-h"] {
            assert_eq!(parse_budget(text).unwrap(), Budget::NodeHours(2.5));
        }
        for text in ["90min", "1.5h", "1h 30m"] {
            assert_eq!(
                parse_budget(text).unwrap(),
                Budget::Time(Duration::from_secs(5400))
            );
        }
        for text in ["5", "0%", "-1nh", "0s", "101%", "nan%", "soon"] {
            assert!(parse_budget(text).is_err(), "{text}");
        }
    }
}
