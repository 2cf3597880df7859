//! Parses and formats the quantities in a site file: numbers with a unit.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer, Serialize};

use crate::util::toml_document::deserialize_scalar;
use crate::util::units;

/// Declares an `f64` newtype that is deserialized with `$parse` and serialized with `$format`.
macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident, $parse:expr, $format:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
        #[serde(into = "String")]
        pub struct $name(pub f64);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserialize_scalar(deserializer, $parse).map(Self)
            }
        }

        impl From<$name> for String {
            fn from(quantity: $name) -> Self {
                $format(quantity.0)
            }
        }
    };
}

quantity!(
    /// A time.
    Seconds,
    units::parse_seconds,
    |seconds| format_with_unit(seconds, &[("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0)])
);
quantity!(
    /// Bytes per second.
    Bandwidth,
    parse_bandwidth,
    |rate| format_with_unit(rate, &[("B/s", 1.0), ("kB/s", 1e3), ("MB/s", 1e6), ("GB/s", 1e9)])
);
quantity!(
    /// A size.
    Bytes,
    |text: &str| units::parse_bytes(text).map(|bytes| bytes as f64),
    |bytes| units::format_bytes(bytes as u64)
);
quantity!(
    /// A power.
    Watts,
    parse_watts,
    |watts| format!("{watts}W")
);
quantity!(
    /// The oversubscription ratio of a switch: downlink bandwidth over uplink bandwidth.
    Blocking,
    parse_blocking,
    |ratio| format!("{ratio}:1")
);

/// Formats `value` to about five significant digits, in the largest of the ascending `units` that
/// does not exceed it.
fn format_with_unit(value: f64, units: &[(&str, f64)]) -> String {
    let largest_unit = units.iter().rfind(|(_, size)| value >= *size);
    let (unit, size) = largest_unit.unwrap_or(&units[0]);
    let number = value / size;
    let precision = 10f64.powi(4 - number.max(1.0).log10() as i32).max(1.0);
    format!("{}{unit}", (number * precision).round() / precision)
}

fn parse_bandwidth(text: &str) -> Result<f64> {
    let rate = units::parse_bandwidth(text)?;
    ensure!(rate >= 1.0, "the bandwidth `{text}` is under 1B/s");
    Ok(rate)
}

fn parse_non_negative(text: &str) -> Option<f64> {
    let number: f64 = text.trim().parse().ok()?;
    (number.is_finite() && number >= 0.0).then_some(number)
}

fn parse_watts(text: &str) -> Result<f64> {
    parse_non_negative(text.trim().trim_end_matches(['W', 'w']))
        .with_context(|| format!("`{text}` is not a power; write watts, such as `150W`"))
}

fn parse_blocking(text: &str) -> Result<f64> {
    let ratio = match (text.split_once(':'), text.trim().strip_suffix('%')) {
        (Some((downlink, uplink)), _) => (parse_non_negative(downlink)
            .zip(parse_non_negative(uplink)))
        .map(|(downlink, uplink)| downlink / uplink),
        (_, Some(percent)) => parse_non_negative(percent).map(|percent| 100.0 / (100.0 - percent)),
        _ => parse_non_negative(text),
    };
    (ratio.filter(|ratio| (1.0..=1e6).contains(ratio))).with_context(|| {
        format!(
            "`{text}` is not a blocking factor; write `1:1` for none, \
             and `2:1` or `50%` for uplinks of half the nodes' bandwidth"
        )
    })
}
