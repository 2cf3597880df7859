//! Cache-aware roofline model: measures one rank's peak rates and derives a lower bound on the time
//! of a BLAS call.

use std::{fs, thread};

use super::matrix::{AlignedBlock, generate_random_blocks};
use super::microbenchmarks::Microbenchmark;
use crate::model::workloads::{ELEMENT_BYTES, OperationCounts, WorkloadConfig};
use crate::util::units;

const CPU_SYSFS_DIRECTORY: &str = "/sys/devices/system/cpu";
const TRIAL_COUNT: usize = 16;
/// Fits in the L1 cache of any processor.
const MIN_PROBE_BYTES: usize = 16 << 10;

/// The highest rates measured so far, per second and summed over the rank's threads.
pub struct Roofline {
    thread_count: usize,
    is_user_specified: bool,
    peak_flops: f64,
    levels: Vec<MemoryLevel>,
}

struct MemoryLevel {
    name: String,
    /// Total capacity of the levels closer to the core.
    inner_cache_bytes: f64,
    /// Working set of the bandwidth microbenchmarks, per thread.
    probe_bytes: usize,
    /// Read bandwidth when at least 0%, 50% and 100% of the data read is written back.
    read_bandwidths: [f64; 3],
    /// Bytes read plus bytes written, per second.
    total_bandwidth: f64,
}

/// The minimum time of a call, and the rates it was derived from.
pub struct RooflineBound {
    pub seconds: f64,
    pub bottleneck: String,
    pub peak_flops: f64,
    /// Bandwidth of the outermost level that the operands reach.
    pub bandwidth: f64,
}

impl MemoryLevel {
    fn new(name: &str, inner_cache_bytes: usize, probe_bytes: usize) -> Self {
        Self {
            name: name.to_owned(),
            inner_cache_bytes: inner_cache_bytes as f64,
            probe_bytes,
            read_bandwidths: [0.0; 3],
            total_bandwidth: 0.0,
        }
    }

    fn update_peak_rates(&mut self, rates: OperationCounts) {
        for bandwidth in &mut self.read_bandwidths[..=get_write_ratio_index(rates)] {
            *bandwidth = bandwidth.max(rates.bytes_read);
        }
        self.total_bandwidth = self
            .total_bandwidth
            .max(rates.bytes_read + rates.bytes_written);
    }

    fn is_reached_by(&self, counts: OperationCounts) -> bool {
        counts.bytes_read > self.inner_cache_bytes
    }

    /// Assumes ideal inner caches, which retain `inner_cache_bytes` of the operands between calls.
    fn compute_min_seconds(&self, counts: OperationCounts) -> f64 {
        let miss_ratio = 1.0 - self.inner_cache_bytes / counts.bytes_read;
        let read_seconds = counts.bytes_read / self.read_bandwidths[get_write_ratio_index(counts)];
        miss_ratio
            * read_seconds.max((counts.bytes_read + counts.bytes_written) / self.total_bandwidth)
    }
}

fn get_write_ratio_index(counts: OperationCounts) -> usize {
    (2.0 * counts.bytes_written / counts.bytes_read) as usize
}

impl Roofline {
    /// Creates the model for one of `node_rank_count` ranks on this node, without measuring.
    pub fn new(config: &WorkloadConfig, node_rank_count: usize) -> Self {
        let levels = match config.peak_rates {
            Some([_, bandwidth]) => vec![MemoryLevel {
                read_bandwidths: [bandwidth; 3],
                total_bandwidth: bandwidth,
                ..MemoryLevel::new("memory", 0, 0)
            }],
            None => build_memory_levels(
                &read_per_thread_cache_sizes(node_rank_count * config.thread_count),
                config.thread_count,
            ),
        };
        Self {
            thread_count: config.thread_count,
            is_user_specified: config.peak_rates.is_some(),
            peak_flops: config.peak_rates.map_or(0.0, |[flops, _]| flops),
            levels,
        }
    }

    /// Measures the rates that `counts` depends on: the unknown ones, or all with `remeasure`.
    /// `any_rank` is a logical-or allreduce, which also keeps the ranks' trials simultaneous.
    pub fn measure_peak_rates(
        &mut self,
        counts: OperationCounts,
        remeasure: bool,
        any_rank: &dyn Fn(bool) -> bool,
    ) {
        let (thread_count, is_user_specified) = (self.thread_count, self.is_user_specified);
        let needs_measuring = |rate: f64| !is_user_specified && (remeasure || rate == 0.0);
        if needs_measuring(self.peak_flops) {
            for rates in run_trials(Microbenchmark::ARITHMETIC, 0, thread_count, any_rank) {
                self.peak_flops = self.peak_flops.max(rates.flops);
            }
        }
        for level in &mut self.levels {
            if level.is_reached_by(counts) && needs_measuring(level.total_bandwidth) {
                for rates in run_trials(
                    Microbenchmark::BANDWIDTH,
                    level.probe_bytes,
                    thread_count,
                    any_rank,
                ) {
                    level.update_peak_rates(rates);
                }
            }
        }
        // Ranks on nodes with a different cache hierarchy may have more trials to run.
        while any_rank(false) {}
    }

    pub fn compute_bound(&self, counts: OperationCounts) -> RooflineBound {
        let (mut seconds, mut bottleneck) = (counts.flops / self.peak_flops, "arithmetic");
        let mut bandwidth = 0.0;
        for level in self
            .levels
            .iter()
            .filter(|level| level.is_reached_by(counts))
        {
            bandwidth = level.total_bandwidth;
            if level.compute_min_seconds(counts) > seconds {
                (seconds, bottleneck) = (level.compute_min_seconds(counts), &level.name);
            }
        }
        RooflineBound {
            seconds,
            bottleneck: bottleneck.to_owned(),
            peak_flops: self.peak_flops,
            bandwidth,
        }
    }
}

/// Returns the rates of each trial, summed over the threads.
fn run_trials(
    benchmarks: &[Microbenchmark],
    bytes: usize,
    thread_count: usize,
    any_rank: &dyn Fn(bool) -> bool,
) -> Vec<OperationCounts> {
    let element_count = bytes.next_multiple_of(4 * size_of::<AlignedBlock>()) / ELEMENT_BYTES;
    let mut local_blocks = generate_random_blocks(element_count, 0);
    let mut thread_blocks = vec![local_blocks.clone(); thread_count - 1];
    let run_trial = |&benchmark: &Microbenchmark| {
        let run = move |blocks: &mut [AlignedBlock]| {
            benchmark.measure_rates(bytemuck::cast_slice_mut(blocks))
        };
        any_rank(true);
        thread::scope(|scope| {
            let handles = thread_blocks
                .iter_mut()
                .map(|blocks| scope.spawn(move || run(blocks)));
            let handles: Vec<_> = handles.collect();
            let local_rates = run(&mut local_blocks);
            let handles = handles.into_iter().flat_map(|thread| thread.join());
            handles.fold(local_rates, |sum, rates| OperationCounts {
                flops: sum.flops + rates.flops,
                bytes_read: sum.bytes_read + rates.bytes_read,
                bytes_written: sum.bytes_written + rates.bytes_written,
            })
        })
    };
    let rounds = benchmarks
        .iter()
        .cycle()
        .take(TRIAL_COUNT * benchmarks.len());
    rounds.map(run_trial).collect()
}

/// `caches` lists each cache's name and bytes per thread. If it is empty, the bound is still valid
/// but looser.
fn build_memory_levels(caches: &[(String, usize)], thread_count: usize) -> Vec<MemoryLevel> {
    let mut levels = Vec::new();
    let mut inner_bytes = 0;
    for (name, bytes) in caches {
        // A working set well below the level's capacity gives its peak bandwidth.
        let probe_bytes = (inner_bytes + bytes / 2).min(MIN_PROBE_BYTES.max(4 * inner_bytes));
        levels.push(MemoryLevel::new(
            name,
            inner_bytes * thread_count,
            probe_bytes,
        ));
        inner_bytes += bytes;
    }
    levels.push(match inner_bytes {
        0 => MemoryLevel::new("L1", 0, MIN_PROBE_BYTES),
        _ => MemoryLevel::new("memory", inner_bytes * thread_count, 8 * inner_bytes),
    });
    levels
}

/// Returns each data cache's name and bytes per thread, for `thread_count` threads spread evenly
/// over the node.
fn read_per_thread_cache_sizes(thread_count: usize) -> Vec<(String, usize)> {
    let read = |path: String| fs::read_to_string(format!("{CPU_SYSFS_DIRECTORY}/{path}")).ok();
    let count_cpus = |list: String| -> Option<usize> {
        let count_span = |span: &str| {
            let (first, last) = span.split_once('-').unwrap_or((span, span));
            (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
        };
        list.trim().split(',').map(count_span).sum()
    };
    let read_cache = |index: usize| {
        let read_attribute = |file: &str| read(format!("cpu0/cache/index{index}/{file}"));
        read_attribute("type").filter(|kind| kind.trim() != "Instruction")?;
        let bytes = units::parse_bytes(&format!("{}iB", read_attribute("size")?.trim())).ok()?;
        let (shared_cpu_count, online_cpu_count) = (
            count_cpus(read_attribute("shared_cpu_list")?)?,
            count_cpus(read("online".into())?)?,
        );
        let threads_per_cache =
            (thread_count.min(online_cpu_count) * shared_cpu_count / online_cpu_count).max(1);
        let name = format!("L{}", read_attribute("level")?.trim());
        Some((name, bytes as usize / threads_per_cache))
    };
    (0..8).filter_map(read_cache).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::workloads::BlasRoutine;

    #[test]
    fn roofline_bound_is_set_by_the_slowest_resource() {
        let mut levels = build_memory_levels(&[("L1".into(), 32_000)], 1);
        (levels[0].read_bandwidths, levels[0].total_bandwidth) = ([100e9, 90e9, 60e9], 120e9);
        (levels[1].read_bandwidths, levels[1].total_bandwidth) = ([10e9, 8e9, 8e9], 20e9);
        let roofline = Roofline {
            thread_count: 1,
            is_user_specified: false,
            peak_flops: 50e9,
            levels,
        };
        for (routine, size, bottleneck, nanoseconds) in [
            (BlasRoutine::Dgemm, 1000, "arithmetic", 40e6),
            (BlasRoutine::Ddot, 1000, "L1", 160.0),
            (BlasRoutine::Daxpy, 1000, "L1", 200.0),
            // Half of the 64 kB of operands can stay in L1.
            (BlasRoutine::Ddot, 4000, "memory", 3200.0),
            (BlasRoutine::Daxpy, 4000, "memory", 4000.0),
        ] {
            let bound = roofline.compute_bound(routine.count_operations(size));
            assert_eq!(bound.bottleneck, bottleneck);
            assert!((bound.seconds * 1e9 / nanoseconds - 1.0).abs() < 1e-9);
        }
    }
}
