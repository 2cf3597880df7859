//! Reads this process's memory limits (physical, cgroup and rlimit) and its usage of each.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

pub struct MemoryLimit {
    /// For error messages.
    pub name: &'static str,
    pub bytes: u64,
    /// The key in /proc/self/status of the usage that counts against it.
    usage_key: &'static str,
}

impl MemoryLimit {
    pub fn read_usage_bytes(&self) -> Option<u64> {
        Some(read_field("/proc/self/status", self.usage_key)? * 1024)
    }
}

/// The limits that are set, read once per process.
pub fn get_memory_limits() -> &'static [MemoryLimit] {
    static LIMITS: LazyLock<Vec<MemoryLimit>> = LazyLock::new(|| {
        let read_rlimit = |key| read_field("/proc/self/limits", key);
        let candidates = [
            ("available memory", read_physical_limit(), "VmRSS:"),
            ("`ulimit -v`", read_rlimit("Max address space"), "VmSize:"),
            ("`ulimit -d`", read_rlimit("Max data size"), "VmData:"),
        ];
        let limits = candidates
            .into_iter()
            .filter_map(|(name, bytes, usage_key)| {
                Some(MemoryLimit {
                    name,
                    bytes: bytes?,
                    usage_key,
                })
            });
        limits.collect()
    });
    &LIMITS
}

/// The installed memory or the control group's limit, whichever is lower, in bytes.
pub fn read_physical_limit() -> Option<u64> {
    let installed = read_field("/proc/meminfo", "MemTotal:").map(|kib| kib * 1024);
    installed.into_iter().chain(read_cgroup_limit()).min()
}

/// The number that follows `key` at the start of a line.
fn read_field(path: &str, key: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(key))?;
    line.split_whitespace().next()?.parse().ok()
}

/// The lowest limit on this process's control group and its ancestors, for cgroup v1 or v2.
fn read_cgroup_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let hierarchies =
        groups
            .lines()
            .filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => Some(("", group, "memory.max")),
                [_, "memory", group] => Some(("/memory", group, "memory.limit_in_bytes")),
                _ => None,
            });
    let limits = hierarchies.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().filter_map(move |group| {
            let path = format!("/sys/fs/cgroup{root}{}/{file}", group.display());
            fs::read_to_string(path).ok()?.trim().parse().ok()
        })
    });
    limits.min()
}
