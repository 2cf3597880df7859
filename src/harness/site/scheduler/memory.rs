//! Chooses a job's memory request. Without one, the site's default applies even to an exclusive
//! job, and may be as low as 256 MB.

use std::env;

use super::directives::Directives;
use super::limits::{JobSize, QueueLimits, SchedulerLimits};
use super::slurm::{MEMORY_OPTIONS, MEMORY_VARIABLES};
use crate::harness::launch::SchedulerKind;
use crate::harness::site::job_spec::MemoryRequest;
use crate::harness::site::profile::SiteProfile;

/// Memory for the executable, the MPI library and its network buffers.
const OVERHEAD_PER_RANK: u64 = 512 << 20;
const OVERHEAD_PER_NODE: u64 = 1 << 30;

impl MemoryRequest {
    /// Returns the first request to try, or `None` if the user has made a request.
    pub fn choose_initial(scheduler_kind: SchedulerKind, profile: &SiteProfile) -> Option<Self> {
        let options = Directives::parse(profile.options.iter().map(|line| line.0.as_str()));
        match scheduler_kind {
            SchedulerKind::Slurm => {
                let has_request = options.get(MEMORY_OPTIONS).is_some()
                    || (MEMORY_VARIABLES.iter()).any(|name| env::var_os(name).is_some());
                let is_shared = options.get(&["oversubscribe", "s"]).is_some()
                    || options
                        .get(&["exclusive"])
                        .is_some_and(|scope| !scope.is_empty());
                (!has_request).then_some(match is_shared {
                    true => Self::Estimate,
                    false => Self::WholeNode,
                })
            }
            SchedulerKind::Pbs => {
                let lists = options.get_all(&["l"]).into_iter();
                let has_request = (lists.chain(profile.node_resources.as_deref()))
                    .flat_map(|list| list.split([':', ',', '+', '=']))
                    .any(|token| ["mem", "vmem", "pmem", "pvmem", "select"].contains(&token));
                (!has_request).then_some(Self::Estimate)
            }
            // Torque's `mem` is per job or per node, depending on the scheduler that it is used
            // with.
            SchedulerKind::Torque => None,
        }
    }

    /// Returns the request to try after the scheduler rejects this one.
    pub fn get_fallback(self) -> Option<Self> {
        (self == Self::WholeNode).then_some(Self::Estimate)
    }
}

/// Returns the per-node request: twice `buffer_bytes` plus overhead, clamped to the queue's limits
/// and to 90% of the smallest node's memory unless the buffers need more.
pub fn estimate_bytes(
    buffer_bytes: u64,
    size: JobSize,
    queue: &QueueLimits,
    limits: &SchedulerLimits,
) -> Option<u64> {
    let overhead = OVERHEAD_PER_NODE + OVERHEAD_PER_RANK * u64::from(size.cpus_per_node);
    let available = (limits.smallest_memory_bytes? / 10 * 9).max(buffer_bytes / 8 * 9);
    let min_bytes = queue.memory_bytes.min.div_ceil(size.node_count.into());
    let bytes = (buffer_bytes.saturating_mul(2).saturating_add(overhead))
        .min(available)
        .max(min_bytes.next_multiple_of(1 << 20))
        .min(queue.get_max_memory_per_node(size));
    (bytes >= 1 << 20).then_some(bytes)
}
