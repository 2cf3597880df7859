//! Computes mean power from one counter's readings over a measurement window.
//!
//! Counters have no timestamps and are updated every 1 to 100 ms. Power is computed between the
//! first and the last observed update, so the update period adds no error.

use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::counter::{CounterKind, EnergyCounter};
use crate::harness::measure::ENERGY_WINDOW;

const MIN_UPDATE_COUNT: u32 = 5;
/// Limits the quantization error to 1%.
const MIN_TOTAL_INCREMENT: f64 = 100.0;
const STALL_TIMEOUT_SECONDS: f64 = 2.0;
/// Upper limit on the window, which adds to the cost of every measurement.
const MAX_WINDOW_SECONDS: f64 = 3.0;
/// A sensor's readings reflect the previous workload for up to this many averaging intervals.
const SETTLING_INTERVALS: f64 = 2.0;
const MEASURED_INTERVALS: f64 = 3.0;
/// The longest averaging interval that fits in `ENERGY_WINDOW`, which walltime estimates assume.
pub const MAX_SENSOR_INTERVAL_SECONDS: f64 =
    ENERGY_WINDOW.as_secs_f64() / (SETTLING_INTERVALS + MEASURED_INTERVALS);
/// An increment that implies more power than this is a counter reset, not a wraparound.
pub const MAX_NODE_WATTS: f64 = 50e3;

pub struct EnergyAccumulator<'a> {
    pub counter: &'a EnergyCounter,
    /// The raw value and its time in seconds.
    last_reading: Option<(u64, f64)>,
    now: f64,
    max_poll_gap: f64,
    update_count: u32,
    first_update_time: f64,
    last_update_time: f64,
    /// In raw counts, since the first update.
    total_increment: f64,
    fault: Option<&'static str>,
}

impl<'a> EnergyAccumulator<'a> {
    pub fn new(counter: &'a EnergyCounter) -> Self {
        Self {
            counter,
            last_reading: None,
            now: 0.0,
            max_poll_gap: 0.0,
            update_count: 0,
            first_update_time: 0.0,
            last_update_time: 0.0,
            total_increment: 0.0,
            fault: None,
        }
    }

    pub fn poll(&mut self, start: Instant) {
        let reading = (self.counter.read)().ok();
        self.record_reading(reading, start.elapsed().as_secs_f64());
    }

    fn record_reading(&mut self, reading: Option<u64>, now: f64) {
        self.now = now;
        let Some(reading) = reading else { return };
        let Some((previous, previous_time)) = self.last_reading.replace((reading, now)) else {
            return;
        };
        self.max_poll_gap = self.max_poll_gap.max(now - previous_time);
        match self.counter.kind {
            CounterKind::PowerSensor { interval } if now < SETTLING_INTERVALS * interval => {}
            CounterKind::PowerSensor { .. } => {
                self.record_update(reading as f64 * (now - previous_time))
            }
            CounterKind::Cumulative { .. } if reading == previous => {}
            CounterKind::Cumulative { .. } if reading > previous => {
                self.record_update((reading - previous) as f64)
            }
            CounterKind::Cumulative { range: Some(range) } if previous <= range => {
                self.record_update((range - previous + reading) as f64);
            }
            CounterKind::Cumulative { .. } => {
                self.fault = Some("the counter decreased, and its range is unknown")
            }
        }
    }

    fn record_update(&mut self, increment: f64) {
        let seconds = (self.now - self.last_update_time).max(0.01);
        if increment * self.counter.scale > MAX_NODE_WATTS * seconds {
            self.fault = Some("the counter jumped, possibly because its driver was reloaded");
        }
        match self.update_count {
            0 => self.first_update_time = self.now,
            _ => self.total_increment += increment,
        }
        self.update_count += 1;
        self.last_update_time = self.now;
    }

    fn measured_seconds(&self) -> f64 {
        self.last_update_time - self.first_update_time
    }

    fn has_enough_updates(&self) -> bool {
        match self.counter.kind {
            CounterKind::Cumulative { .. } => {
                self.update_count >= MIN_UPDATE_COUNT && self.total_increment >= MIN_TOTAL_INCREMENT
            }
            CounterKind::PowerSensor { interval } => {
                self.update_count >= MIN_UPDATE_COUNT
                    && self.measured_seconds() >= MEASURED_INTERVALS * interval
            }
        }
    }

    /// Whether extending the window would not improve the result.
    pub fn is_complete(&self) -> bool {
        self.has_enough_updates()
            || self.fault.is_some()
            || self.is_stalled()
            || self.now > MAX_WINDOW_SECONDS
    }

    fn is_stalled(&self) -> bool {
        self.now - self.last_update_time > STALL_TIMEOUT_SECONDS
    }

    pub fn never_advanced(&self) -> bool {
        self.update_count == 0
    }

    pub fn compute_watts(&self) -> Result<f64> {
        if let Some(fault) = self.fault {
            bail!("{fault}; measure again");
        }
        ensure!(
            self.has_enough_updates() || self.is_stalled() || self.never_advanced(),
            "the counter advances too slowly to be measured within {MAX_WINDOW_SECONDS} s"
        );
        ensure!(
            self.has_enough_updates() && self.total_increment > 0.0,
            "the counter does not advance; virtual machines often hide the real counter"
        );
        let rate = self.total_increment / self.measured_seconds();
        if let CounterKind::Cumulative { range: Some(range) } = self.counter.kind {
            ensure!(
                rate * self.max_poll_gap < range as f64,
                "the counter may have wrapped undetected between two readings; measure again"
            );
        }
        Ok(rate * self.counter.scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Polls `reading`, a function of seconds, every 5 ms for 3 s.
    fn simulate_polling(
        kind: CounterKind,
        scale: f64,
        reading: impl Fn(f64) -> Option<u64>,
    ) -> Result<f64> {
        let counter = EnergyCounter::from_file("", "".into(), kind, scale);
        let mut accumulator = EnergyAccumulator::new(&counter);
        for now in (0..=610).map(|poll| f64::from(poll) * 0.005) {
            accumulator.record_reading(reading(now), now);
        }
        assert!(accumulator.is_complete());
        accumulator.compute_watts()
    }

    fn compute_microjoules(seconds: f64) -> u64 {
        (seconds * 100e6) as u64
    }

    #[test]
    fn accumulator_corrects_repeated_wraparound() {
        for range in [1_000_000_000, 150_000_000, 90_000_000, 3_000_000] {
            let kind = CounterKind::Cumulative { range: Some(range) };
            let watts =
                simulate_polling(kind, 1e-6, |now| Some(compute_microjoules(now) % range)).unwrap();
            assert!((watts - 100.0).abs() < 0.01, "{range}: {watts}");
        }
    }

    #[test]
    fn accumulator_is_accurate_for_coarse_counters_and_lagging_sensors() {
        let ten_hertz = |now: f64| Some(((now + 0.07) * 10.0).floor() as u64 * 10);
        let lagging = |now| Some(if now < 0.19 { 900_000_000 } else { 100_000_000 });
        let total =
            simulate_polling(CounterKind::Cumulative { range: None }, 1.0, ten_hertz).unwrap();
        let sensor =
            simulate_polling(CounterKind::PowerSensor { interval: 0.1 }, 1e-6, lagging).unwrap();
        assert!((total - 100.0).abs() < 0.5 && (sensor - 100.0).abs() < 0.01);
    }

    #[test]
    fn accumulator_reports_counter_faults_as_errors() {
        let get_error = |range, reading: &dyn Fn(f64) -> Option<u64>| {
            let result = simulate_polling(CounterKind::Cumulative { range }, 1e-6, reading);
            result.unwrap_err().to_string()
        };
        let wrapping = |now| Some(compute_microjoules(now) % 30_000_000);
        let wrapping_with_gap = |now| wrapping(now).filter(|_| !(1.0..1.4).contains(&now));
        assert!(get_error(None, &wrapping).contains("range is unknown"));
        assert!(get_error(Some(262_143_328_850), &wrapping).contains("jumped"));
        assert!(get_error(Some(30_000_000), &wrapping_with_gap).contains("wrapped undetected"));
        assert!(
            get_error(None, &|now| Some(compute_microjoules(now.floor()))).contains("too slowly")
        );
        assert!(get_error(None, &|_| Some(7)).contains("does not advance"));
    }
}
