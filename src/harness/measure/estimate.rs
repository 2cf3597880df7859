//! Estimates the time and memory that a task needs, for campaign planning.

use std::time::Duration;

use crate::collectives::arrivals::ArrivalPattern;
use crate::harness::suite::MeasurementSettings;
use crate::model::results::Cell;
use crate::model::workloads::Workload;

/// Minimum window over which a task's power is averaged. Slow counters extend it.
pub const ENERGY_WINDOW: Duration = Duration::from_millis(500);

/// Latency and bandwidth of a slow commodity network, so that time estimates are conservative.
const HOP_SECONDS: f64 = 20e-6;
const BYTES_PER_SECOND: f64 = 1e9;

const COMPILE_SECONDS: f64 = 1.0;

/// One warm-up call and one discarded call.
const UNTIMED_CALL_COUNT: f64 = 2.0;

/// Returns the maximum bytes per rank for any algorithm of `cell`: input, output, and scratch space
/// as large as the larger of the two.
pub fn estimate_memory_per_rank(cell: &Cell) -> u64 {
    let (smaller, larger) = compute_buffer_bytes(cell);
    match cell.subject.as_workload() {
        // Triangular matrices use full storage, and validation copies a vector.
        Some(Workload::Blas(..)) => cell.bytes.saturating_mul(2),
        // Parents, offspring, the host staging buffer and the device buffer.
        Some(Workload::Ga(..)) => cell.bytes.saturating_mul(4),
        None => smaller.saturating_add(larger.saturating_mul(2)),
    }
}

/// Returns an upper estimate of the time to measure one algorithm of `cell`, excluding the
/// [`ENERGY_WINDOW`].
pub fn estimate_seconds(cell: &Cell, settings: &MeasurementSettings) -> f64 {
    if let Some(workload) = cell.subject.as_workload() {
        return estimate_workload_seconds(workload, settings);
    }
    let latency = estimate_latency(cell);
    let pattern = ArrivalPattern::for_cell(&cell.arrival, cell.subject.name(), cell.bytes);
    let delay = pattern.map_or(0.0, |pattern| pattern.compute_max_delay(latency));
    // Start synchronization and buffer rewriting add about half the latency of a slow call.
    let repetition_s = 1.5 * latency + delay;

    let total_seconds = |count| (f64::from(count) + UNTIMED_CALL_COUNT) * repetition_s;
    (settings.max_time_s)
        .min(total_seconds(settings.max_repetitions))
        .max(total_seconds(settings.min_repetitions))
        .min(settings.time_cap_s)
        .max(repetition_s)
}

fn estimate_workload_seconds(workload: &Workload, settings: &MeasurementSettings) -> f64 {
    let iteration_s = workload.estimate_iteration_seconds(&settings.workloads);
    let (iteration_count, setup_s) = match workload {
        Workload::Blas(..) => (
            f64::from(settings.min_repetitions),
            UNTIMED_CALL_COUNT * iteration_s,
        ),
        Workload::Ga(..) => (settings.workloads.generation_count as f64, COMPILE_SECONDS),
    };
    setup_s
        + (iteration_count * iteration_s)
            .max(settings.max_time_s)
            .min(settings.time_cap_s)
}

pub(super) fn estimate_latency(cell: &Cell) -> f64 {
    let hop_count = f64::from(cell.layout.rank_count.max(2)).log2().ceil();
    2.0 * (hop_count * HOP_SECONDS + compute_buffer_bytes(cell).1 as f64 / BYTES_PER_SECOND)
}

/// Returns the smaller and the larger buffer size on the rank with the most data.
fn compute_buffer_bytes(cell: &Cell) -> (u64, u64) {
    let Ok(collective) = cell.subject.to_collective() else {
        return (0, 0);
    };
    let (properties, rank_count) = (collective.properties(), cell.layout.rank_count.max(1));
    let [input, output] =
        [properties.input, properties.output].map(|size| size.scale(cell.bytes, rank_count.into()));
    (input.min(output), input.max(output))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::layout::LayoutSize;

    #[test]
    fn memory_estimate_scales_with_rank_count_only_for_block_collectives() {
        let memory = |collective| {
            estimate_memory_per_rank(&Cell::new(
                collective,
                LayoutSize::uniform(2048, 1),
                2 << 20,
            ))
        };
        assert_eq!(memory("allreduce"), 6 << 20);
        assert_eq!(memory("gather"), (8 << 30) + (2 << 20));
        let oversized = Cell::new("alltoall", LayoutSize::uniform(1 << 20, 64), 1 << 52);
        assert_eq!(estimate_memory_per_rank(&oversized), u64::MAX);
    }

    #[test]
    fn time_estimate_respects_max_time_min_repetitions_and_time_cap() {
        let settings = MeasurementSettings::default();
        let seconds = |arrival: &str| {
            let mut cell = Cell::new("allreduce", LayoutSize::uniform(8, 1), 1024);
            cell.arrival = arrival.into();
            estimate_seconds(&cell, &settings)
        };
        assert_eq!(seconds("one-late:1ms"), settings.max_time_s);
        assert!((3.5..5.0).contains(&seconds("one-late:500ms")));
        assert_eq!(seconds("one-late:3s"), settings.time_cap_s);
        assert!(seconds("one-late:30s") >= 30.0);
    }
}
