//! Parses the device list that nccl-tests prints before its table, and derives the layout from it.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::collectives::layout::{Layout, LayoutSize};
use crate::harness::import::ImportDefaults;
use crate::runtime::system::SystemDescription;

/// Virtual machines give every GPU this bus number, in versions that print no PCI domain.
const UNINFORMATIVE_BUS_ID: &str = "[0x00]";

struct GpuEntry<'a> {
    rank: u32,
    is_in_first_group: bool,
    host: &'a str,
    /// The CUDA device index and the bus id.
    address: Option<[&'a str; 2]>,
    model: String,
}

#[derive(Default)]
pub struct DeviceList<'a> {
    devices: Vec<GpuEntry<'a>>,
    /// Whether an ellipsis follows the last device.
    is_truncated: bool,
}

impl<'a> DeviceList<'a> {
    /// Adds the device of a line such as `Rank 0 Group 0 Pid 7 on host device 0 [0000:10:00]`.
    pub fn add_device(&mut self, tokens: &[&'a str]) {
        let get_tokens_after = |key: &str| {
            &tokens[tokens
                .iter()
                .position(|token| *token == key)
                .map_or(tokens.len(), |index| index + 1)..]
        };
        let Some(rank) = get_tokens_after("Rank")
            .first()
            .and_then(|token| token.parse().ok())
        else {
            return;
        };
        // An earlier run may have failed before its table.
        if rank == 0 {
            self.devices.clear();
        }
        self.is_truncated = false;
        self.devices.push(GpuEntry {
            rank,
            is_in_first_group: get_tokens_after("Group")
                .first()
                .is_none_or(|group| *group == "0"),
            host: get_tokens_after("on").first().copied().unwrap_or_default(),
            address: get_tokens_after("device").first_chunk().copied(),
            model: get_tokens_after("device").iter().skip(2).join(" "),
        });
    }

    pub fn mark_truncated(&mut self) {
        self.is_truncated = !self.devices.is_empty();
    }

    pub fn iter_hosts(&self) -> impl Iterator<Item = &'a str> {
        self.devices.iter().map(|device| device.host)
    }

    /// The `system` column: the first GPU's model. Host names would differ from job to job.
    pub fn describe_system(&self) -> String {
        let model = self.devices.first().map_or("", |device| &device.model);
        SystemDescription::default()
            .with_field("gpu", model)
            .to_string()
    }

    pub fn has_several_groups(&self) -> bool {
        self.devices.iter().any(|device| !device.is_in_first_group)
    }

    /// Returns the layout of the first group, or `None` if the file lists no device.
    /// `implied_rank_count` is derived from the table's `size` and `count` columns.
    pub fn resolve_layout(
        &self,
        implied_rank_count: Option<u32>,
        defaults: &ImportDefaults,
        warnings: &mut Vec<String>,
    ) -> Result<Option<LayoutSize>> {
        if self.devices.is_empty() {
            return Ok(None);
        }
        let first_group = self
            .devices
            .iter()
            .filter(|device| device.is_in_first_group);
        let listed_layout = Layout::from_hosts(first_group.map(|device| device.host)).size();
        let flag_layout = (defaults.nodes.zip(defaults.ranks_per_node))
            .map(|(node_count, ranks_per_node)| LayoutSize::uniform(node_count, ranks_per_node));
        let missing_ranks =
            self.describe_missing_ranks(listed_layout.rank_count, implied_rank_count);
        let is_complete = missing_ranks.is_none();
        let Some(defect) = missing_ranks.or_else(|| self.describe_duplicate_device()) else {
            ensure!(
                flag_layout.is_none_or(|flag_layout| flag_layout == listed_layout
                    || flag_layout.rank_count != listed_layout.rank_count)
                    || self.has_several_groups(),
                "--nodes and --ranks-per-node contradict its device list, which gives {listed_layout}; \
                 omit them, or correct the list's host names"
            );
            if defaults
                .nodes
                .is_some_and(|node_count| node_count != listed_layout.node_count)
                || defaults
                    .ranks_per_node
                    .is_some_and(|count| count != listed_layout.ranks_per_node)
            {
                warnings.push(format!(
                    "its device list gives {listed_layout}, which overrides --nodes and --ranks-per-node"
                ));
            }
            return Ok(Some(listed_layout));
        };
        ensure!(
            !self.has_several_groups(),
            "{defect}, so the layout of its groups is unknown"
        );
        let Some(flag_layout) = flag_layout else {
            bail!("{defect}; specify --nodes and --ranks-per-node");
        };
        let rank_count = implied_rank_count.or(is_complete.then_some(listed_layout.rank_count));
        if let Some(rank_count) = rank_count.filter(|&count| count != flag_layout.rank_count) {
            bail!(
                "it ran on {rank_count} ranks, but --nodes and --ranks-per-node give {flag_layout}"
            );
        }
        if let Some(device) = self
            .devices
            .iter()
            .find(|device| device.rank >= flag_layout.rank_count)
        {
            bail!(
                "it lists rank {}, but --nodes and --ranks-per-node give {flag_layout}",
                device.rank
            );
        }
        Ok(Some(flag_layout))
    }

    fn describe_missing_ranks(
        &self,
        listed_count: u32,
        implied_rank_count: Option<u32>,
    ) -> Option<String> {
        let ranks = self
            .devices
            .iter()
            .map(|device| u64::from(device.rank))
            .sorted()
            .dedup();
        let mut gaps = Vec::new();
        let mut next_rank = 0;
        for rank in ranks {
            match rank - next_rank {
                0 => {}
                1 => gaps.push(next_rank.to_string()),
                _ => gaps.push(format!("{next_rank}-{}", rank - 1)),
            }
            next_rank = rank + 1;
        }
        if self.is_truncated || (gaps.is_empty() && implied_rank_count > Some(listed_count)) {
            gaps.push(format!("{next_rank} and above"));
        }
        (!gaps.is_empty()).then(|| format!("its device list lacks ranks {}", gaps.join(", ")))
    }

    /// NCCL gives each rank its own GPU, so a duplicate means that two nodes share a host name.
    fn describe_duplicate_device(&self) -> Option<String> {
        let addresses = self
            .devices
            .iter()
            .filter_map(|device| Some((device.host, device.address?)));
        let mut duplicates = addresses
            .filter(|(_, [_, bus_id])| *bus_id != UNINFORMATIVE_BUS_ID)
            .duplicates();
        let (host, [_, bus_id]) = duplicates.next()?;
        Some(format!(
            "its device list has GPU {bus_id} of `{host}` twice, so several nodes have that host name"
        ))
    }
}
