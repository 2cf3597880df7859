//! Parses and formats sizes, durations and bandwidths with units.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::util::suggest;

type Units = &'static [(&'static str, f64)];

const KIB: f64 = 1024.0;
const MIB: f64 = KIB * KIB;
const GIB: f64 = MIB * KIB;
const TIB: f64 = GIB * KIB;

/// A bare prefix such as `k` is binary, as in MPI benchmarks and schedulers; `kB` is decimal, as in
/// SI.
#[rustfmt::skip]
const SIZES: Units = &[
    ("B", 1.0), ("KiB", KIB), ("MiB", MIB), ("GiB", GIB), ("TiB", TIB),
    ("kB", 1e3), ("MB", 1e6), ("GB", 1e9), ("TB", 1e12),
    ("k", KIB), ("M", MIB), ("G", GIB), ("T", TIB),
    ("byte", 1.0), ("bytes", 1.0), ("", 1.0),
];

#[rustfmt::skip]
const TIMES: Units = &[
    ("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("μs", 1e-6), ("ms", 1e-3), ("s", 1.0), ("sec", 1.0),
    ("min", 60.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0),
];

/// `GB/s` and `Gb/s` differ only in case, so an exact match takes precedence over a
/// case-insensitive one.
#[rustfmt::skip]
const BANDWIDTHS: Units = &[
    ("B/s", 1.0), ("kB/s", 1e3), ("KB/s", 1e3), ("MB/s", 1e6), ("GB/s", 1e9), ("TB/s", 1e12),
    ("KiB/s", KIB), ("MiB/s", MIB), ("GiB/s", GIB), ("TiB/s", TIB),
    ("b/s", 0.125), ("kb/s", 125.0), ("Mb/s", 125e3), ("Gb/s", 125e6), ("Tb/s", 125e9),
    ("bit/s", 0.125), ("kbit/s", 125.0), ("Mbit/s", 125e3), ("Gbit/s", 125e6), ("Tbit/s", 125e9),
    ("kbit", 125.0), ("Mbit", 125e3), ("Gbit", 125e6), ("Tbit", 125e9),
    ("kbps", 125.0), ("Mbps", 125e3), ("Gbps", 125e6), ("Tbps", 125e9),
    ("kBps", 1e3), ("MBps", 1e6), ("GBps", 1e9), ("TBps", 1e12),
];

/// Parses `4096`, `4k` or `4 KiB` as a number of bytes.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let bytes = parse_quantity(text, "size", "KiB", SIZES)?;
    ensure!(bytes < 2f64.powi(53), "the size `{text}` is too large");
    ensure!(
        (bytes - bytes.round()).abs() < 1e-3,
        "`{text}` is not an integer number of bytes"
    );
    Ok(bytes.round() as u64)
}

/// Parses a time such as `1.5us` or `20 min`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    Duration::try_from_secs_f64(parse_seconds(text)?)
        .ok()
        .with_context(|| format!("the time `{text}` is too long"))
}

/// Parses a time as seconds, keeping fractions of a nanosecond.
pub fn parse_seconds(text: &str) -> Result<f64> {
    if text.trim() == "0" {
        return Ok(0.0);
    }
    parse_quantity(text, "time", "ms", TIMES)
}

/// Parses `12.5GB/s` or `100 Gbit/s` as bytes per second.
pub fn parse_bandwidth(text: &str) -> Result<f64> {
    parse_quantity(text, "bandwidth", "GB/s", BANDWIDTHS)
}

fn parse_quantity(text: &str, kind: &str, example: &str, units: Units) -> Result<f64> {
    let text = text.trim();
    let number = text.trim_end_matches(|c: char| c.is_alphabetic() || c == '/');
    let unit = &text[number.len()..];
    let number: f64 = (number.trim().parse().ok())
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .with_context(|| {
            format!("`{text}` is not a {kind}; write a number and a unit, such as `4{example}`")
        })?;

    let exact = units.iter().find(|(name, _)| *name == unit);
    let mut case_insensitive = units
        .iter()
        .filter(|(name, _)| name.eq_ignore_ascii_case(unit));
    let Some((name, factor)) = exact.or_else(|| case_insensitive.next()) else {
        ensure!(
            !unit.is_empty(),
            "the {kind} `{text}` needs a unit, such as `{example}`"
        );
        let names = units.iter().map(|(name, _)| name);
        return Err(suggest::make_unknown_name_error("unit", unit, names));
    };
    if let (None, Some((other, _))) = (exact, case_insensitive.find(|(_, other)| other != factor)) {
        anyhow::bail!("the unit of `{text}` could be `{name}` or `{other}`; write one of those");
    }
    Ok(number * factor)
}

/// Formats a size exactly, in the largest binary unit that divides it: `64KiB`, `1000B`.
pub fn format_bytes(bytes: u64) -> String {
    let unit_index = (bytes.trailing_zeros() as usize / 10).min(4) * usize::from(bytes > 0);
    format!("{}{}", bytes >> (10 * unit_index), SIZES[unit_index].0)
}

/// Formats node-seconds as node-hours to three significant digits, such as `0.0025 node-hours`.
pub fn format_cost(node_seconds: f64) -> String {
    // An empty sum is -0.0, and adding 0.0 removes the sign.
    let hours = round_to_significant_digits(node_seconds / 3600.0, 3) + 0.0;
    if node_seconds > 0.0 && node_seconds < 60.0 {
        let seconds = round_to_significant_digits(node_seconds, 3);
        return format!("{hours} node-hours ({seconds} node-seconds)");
    }
    format!("{hours} node-hours")
}

pub fn round_to_significant_digits(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_bytes_accepts_equivalent_units() {
        for text in [
            "4096", "4k", "4K", "4 KiB", "4kib", " 4096 B ", "4.096kB", "4.096e3",
        ] {
            assert_eq!(parse_bytes(text).unwrap(), 4096, "{text}");
        }
        for bytes in [0, 1, 1000, 1536, 1 << 20, 3 << 30, 1 << 52] {
            assert_eq!(parse_bytes(&format_bytes(bytes)).unwrap(), bytes);
        }
    }

    #[test]
    fn parse_errors_state_the_cause() {
        let parse_error = |text| parse_bytes(text).unwrap_err().to_string();
        assert!(parse_error("4KiBs").contains("did you mean `KiB`"));
        assert!(parse_error("-4").contains("not a size"));
        assert!(parse_error("0.5").contains("integer number"));
        assert!(
            parse_duration("5")
                .unwrap_err()
                .to_string()
                .contains("needs a unit")
        );
    }

    #[test]
    fn format_cost_keeps_small_values() {
        assert_eq!(format_cost(0.9), "0.00025 node-hours (0.9 node-seconds)");
        assert_eq!(format_cost(45_000.0), "12.5 node-hours");
        assert_eq!(format_cost(-0.0), "0 node-hours");
    }

    #[test]
    fn parse_bandwidth_distinguishes_bits_from_bytes() {
        assert_eq!(parse_bandwidth("100Gb/s").unwrap(), 12.5e9);
        assert_eq!(parse_bandwidth("12.5 GB/s").unwrap(), 12.5e9);
        assert_eq!(parse_bandwidth("200mbit").unwrap(), 25e6);
        assert!(
            parse_bandwidth("1gb/s")
                .unwrap_err()
                .to_string()
                .contains("could be")
        );
    }
}
