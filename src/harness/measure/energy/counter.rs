//! Reads a single energy counter or power sensor.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Result, anyhow};

pub struct EnergyCounter {
    pub name: String,
    pub kind: CounterKind,
    /// Joules per raw count, or watts per count for a power sensor.
    pub scale: f64,
    /// Whether the node's total is still valid without this counter.
    pub is_optional: bool,
    pub read: Box<dyn Fn() -> io::Result<u64> + Send + Sync>,
}

#[derive(Clone, Copy)]
pub enum CounterKind {
    /// Cumulative energy, which wraps to zero at `range` (`None` if unknown).
    Cumulative { range: Option<u64> },
    /// Power averaged over the last `interval` seconds.
    PowerSensor { interval: f64 },
}

impl EnergyCounter {
    pub fn from_file(label: &str, path: PathBuf, kind: CounterKind, scale: f64) -> Self {
        Self {
            name: format!("{label} ({})", path.display()),
            kind,
            scale,
            is_optional: false,
            read: Box::new(move || read_number(&path)),
        }
    }

    /// Whether `other` exposes the same hardware counter, in which case its reading lies between
    /// two readings of `self`. Updates are not simultaneous, so one match in several attempts
    /// suffices.
    pub fn is_mirrored_by(&self, other: &Self) -> bool {
        const ATTEMPT_COUNT: usize = 20;
        (0..ATTEMPT_COUNT).any(|_| {
            thread::sleep(Duration::from_millis(3));
            let readings = [self, other, self].map(|counter| (counter.read)().ok());
            readings[0] > Some(0) && readings.is_sorted()
        })
    }

    /// Sensor reads can fail transiently.
    fn read_with_retries(&self) -> io::Result<u64> {
        (0..3).fold((self.read)(), |reading, _| {
            reading.or_else(|_| {
                thread::sleep(Duration::from_millis(5));
                (self.read)()
            })
        })
    }
}

/// Parses the first whitespace-separated token of a file.
pub fn read_number(path: &Path) -> io::Result<u64> {
    let text = fs::read_to_string(path)?;
    let token = text.split_whitespace().next().unwrap_or_default();
    token.parse().map_err(io::Error::other)
}

/// Drops unreadable optional counters. An unreadable required counter is an error, because the sum
/// would be incomplete.
pub fn retain_readable(counters: Vec<EnergyCounter>) -> Result<Vec<EnergyCounter>> {
    let check = |counter: EnergyCounter| match counter.read_with_retries() {
        Ok(_) => Some(Ok(counter)),
        Err(_) if counter.is_optional => None,
        Err(cause) => Some(Err(anyhow!(
            "cannot read {}: {cause}; ask an administrator to make it readable, with a udev rule",
            counter.name
        ))),
    };
    counters.into_iter().filter_map(check).collect()
}
