//! The tunable parameters of the algorithms, and the values that sweeps and searches try.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::schedule::MAX_WINDOW;
use crate::util::{suggest, units};

/// The maximum number of peers per round, so that a round's sends and receives fit in the window.
pub const MAX_PEERS: usize = 32;

/// The syntax and range of a parameter's value.
#[derive(Clone, Copy)]
pub enum ParameterKind {
    Integer {
        min: usize,
        max: usize,
    },
    Bytes,
    /// One of the listed keywords, stored as its index.
    Keyword(&'static [&'static str]),
}

/// The benchmark configuration for which parameter values are chosen.
#[derive(Clone, Copy, Debug)]
pub struct SweepContext {
    pub collective: Collective,
    pub layout: LayoutSize,
    /// The number of ranks that run the flat algorithm: the node count for a hierarchical family.
    pub rank_count: usize,
    pub bytes: usize,
}

/// A tunable parameter of an algorithm family.
pub struct AlgorithmParameter {
    pub name: &'static str,
    pub description: &'static str,
    pub kind: ParameterKind,
    pub default: usize,
    /// The values that a sweep measures. An empty list means only the default.
    pub sweep_values: fn(&SweepContext) -> Vec<usize>,
    /// The values that a search may try, in ascending order. An empty list means only the default.
    pub search_values: fn(&SweepContext) -> Vec<usize>,
}

impl AlgorithmParameter {
    pub fn parse(&self, text: &str) -> Result<usize> {
        let name = self.name;
        match self.kind {
            ParameterKind::Integer { min, max } => (text.parse().ok())
                .filter(|number| (min..=max).contains(number))
                .with_context(|| {
                    format!("`{name}` must be an integer from {min} to {max}, got `{text}`")
                }),
            ParameterKind::Bytes => {
                let bytes = units::parse_bytes(text)?;
                ensure!(
                    bytes <= MAX_BYTES,
                    "`{name}` must be at most 1TiB, got `{text}`"
                );
                Ok(bytes as usize)
            }
            ParameterKind::Keyword(keywords) => (keywords
                .iter()
                .position(|keyword| matches_name(keyword, text)))
            .ok_or_else(|| {
                suggest::make_unknown_name_error(&format!("value of `{name}`"), text, keywords)
            }),
        }
    }

    /// Returns the description followed by the valid values.
    pub fn describe(&self) -> String {
        let values = match self.kind {
            ParameterKind::Integer {
                min,
                max: MAX_RANKS,
            } => format!("{min} or more"),
            ParameterKind::Integer { min, max } => format!("{min} to {max}"),
            ParameterKind::Bytes => "a size, such as 64KiB".to_owned(),
            ParameterKind::Keyword(keywords) => keywords.join(", "),
        };
        format!("{} ({values})", self.description)
    }

    pub fn format(&self, value: usize) -> String {
        match self.kind {
            ParameterKind::Bytes if value > 0 => units::format_bytes(value as u64),
            ParameterKind::Bytes | ParameterKind::Integer { .. } => value.to_string(),
            ParameterKind::Keyword(keywords) => keywords[value].to_owned(),
        }
    }
}

const MAX_BYTES: u64 = 1 << 40;

pub static WAIT: AlgorithmParameter = AlgorithmParameter {
    name: "wait",
    description: "whether a waiting rank busy-polls or sleeps to save energy",
    kind: ParameterKind::Keyword(&["spin", "sleep"]),
    default: 0,
    sweep_values: |_| Vec::new(),
    search_values: |_| Vec::new(),
};

/// `segment` for families whose message size is [`SweepContext::bytes`].
pub static SEGMENT: AlgorithmParameter = AlgorithmParameter {
    name: "segment",
    description: "segment size for pipelining; 0 disables segmentation",
    kind: ParameterKind::Bytes,
    default: 0,
    sweep_values: |context| filter_segment_sizes(context.bytes, SWEEP_SEGMENT_SIZES),
    search_values: |context| filter_segment_sizes(context.bytes, (10..=23).map(|power| 1 << power)),
};

/// `segment` for families whose messages are one rank's block of the vector.
pub static BLOCK_SEGMENT: AlgorithmParameter = AlgorithmParameter {
    sweep_values: |context| (SEGMENT.sweep_values)(&context.narrow_to_block()),
    search_values: |context| (SEGMENT.search_values)(&context.narrow_to_block()),
    ..SEGMENT
};

const SWEEP_SEGMENT_SIZES: [usize; 3] = [16 << 10, 128 << 10, 1 << 20];

/// Beyond this many segments the pipeline is already full, and only per-message overhead grows.
pub(super) const MAX_SEGMENT_COUNT: usize = 4096;

/// Returns 0 and the `sizes` that split `message_bytes` into 2 to `MAX_SEGMENT_COUNT` segments.
pub(super) fn filter_segment_sizes(
    message_bytes: usize,
    sizes: impl IntoIterator<Item = usize>,
) -> Vec<usize> {
    let is_valid = |size: &usize| (2..=MAX_SEGMENT_COUNT).contains(&message_bytes.div_ceil(*size));
    let sizes = sizes.into_iter().filter(is_valid);
    [0].into_iter().chain(sizes).collect()
}

impl SweepContext {
    /// Reduces `bytes` to one rank's block, for collectives in which it is the full vector's size.
    fn narrow_to_block(&self) -> Self {
        use Collective::*;
        let block_count = match self.collective {
            Allreduce | Reduce | Bcast | ReduceScatter => self.rank_count.max(1),
            _ => 1,
        };
        Self {
            bytes: self.bytes.div_ceil(block_count),
            ..*self
        }
    }
}

pub static RADIX: AlgorithmParameter = AlgorithmParameter {
    name: "radix",
    description: "ranks per exchange group, or branching factor of a tree",
    kind: ParameterKind::Integer {
        min: 2,
        max: MAX_PEERS,
    },
    default: 2,
    sweep_values: |context| filter_radices(context, &[2, 4]),
    search_values: |context| filter_radices(context, &[2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32]),
};

/// `radix` for families whose radix-2 case is a separate family, as `binomial` is for `knomial`.
pub static HIGH_RADIX: AlgorithmParameter = AlgorithmParameter {
    default: 4,
    sweep_values: |context| filter_radices(context, &[4, 8]),
    search_values: |context| filter_radices(context, &[3, 4, 5, 6, 7, 8, 12, 16, 24, 32]),
    ..RADIX
};

/// All radices of at least `rank_count` give the same schedule, so only the first is kept.
fn filter_radices(context: &SweepContext, radices: &[usize]) -> Vec<usize> {
    let radices = radices.iter().copied();
    radices
        .take_while_inclusive(|&radix| radix < context.rank_count)
        .collect()
}

pub static CHAINS: AlgorithmParameter = AlgorithmParameter {
    name: "chains",
    description: "number of chains attached to the root",
    kind: ParameterKind::Integer {
        min: 1,
        max: MAX_PEERS,
    },
    default: 1,
    sweep_values: |context| filter_below(context.rank_count - 1, [1, 4]),
    search_values: |context| filter_below(context.rank_count - 1, [1, 2, 3, 4, 6, 8]),
};

pub static PEERS: AlgorithmParameter = AlgorithmParameter {
    name: "peers",
    description: "number of concurrent peers",
    kind: ParameterKind::Integer {
        min: 1,
        max: MAX_PEERS,
    },
    default: 4,
    sweep_values: |context| filter_below(context.rank_count - 1, [4, 16]),
    search_values: |context| filter_below(context.rank_count - 1, [1, 2, 3, 4, 6, 8, 12, 16, 24]),
};

/// Four sends keep a link busy while segments are reduced. With more, a lagging rank reduces all
/// its pending segments before forwarding any, which pays off only on very high-latency links.
pub static SENDS: AlgorithmParameter = AlgorithmParameter {
    name: "sends",
    description: "maximum sends in flight per rank in a ring; increase it for high-latency links",
    kind: ParameterKind::Integer {
        min: 1,
        max: (MAX_WINDOW - 1) / 2,
    },
    default: 4,
    sweep_values: |_| Vec::new(),
    search_values: |_| Vec::new(),
};

pub static COLUMNS: AlgorithmParameter = AlgorithmParameter {
    name: "columns",
    description: "ranks per grid row; 0 selects the most nearly square factorization of the rank count",
    kind: ParameterKind::Integer {
        min: 0,
        max: MAX_RANKS,
    },
    default: 0,
    sweep_values: list_sweep_columns,
    search_values: |context| list_nontrivial_divisors(context.rank_count).collect(),
};

/// Returns the column counts of near-square grids, which need the fewest steps, and of the grid
/// with one node per row.
fn list_sweep_columns(context: &SweepContext) -> Vec<usize> {
    let is_near_square = |columns: usize| {
        (context.rank_count / 8..=context.rank_count * 8).contains(&(columns * columns))
    };
    let is_one_node_per_row = |columns| columns == context.layout.ranks_per_node as usize;
    let default_columns = compute_default_columns(context.rank_count);
    list_nontrivial_divisors(context.rank_count)
        .filter(|&columns| {
            columns == default_columns || is_near_square(columns) || is_one_node_per_row(columns)
        })
        .collect()
}

/// Returns the smallest divisor of `rank_count` that is at least its square root.
pub(super) fn compute_default_columns(rank_count: usize) -> usize {
    let rows = (1..=rank_count.isqrt()).rfind(|rows| rank_count.is_multiple_of(*rows));
    rank_count / rows.unwrap_or(1)
}

fn list_nontrivial_divisors(number: usize) -> impl Iterator<Item = usize> {
    (2..number).filter(move |divisor| number.is_multiple_of(*divisor))
}

pub static LEADERS: AlgorithmParameter = AlgorithmParameter {
    name: "leaders",
    description: "ranks per node that communicate with other nodes",
    kind: ParameterKind::Integer { min: 1, max: 1024 },
    default: 1,
    sweep_values: list_sweep_leaders,
    search_values: |context| {
        let ranks_per_node = context.layout.ranks_per_node as usize;
        (1..=ranks_per_node)
            .filter(|&leaders| leaders <= 8 || ranks_per_node.is_multiple_of(leaders))
            .collect()
    },
};

/// Returns 1 and, from 4 KiB, a multi-leader count. That is every rank of a node for allreduce,
/// reduce and bcast, and fewer for the others, where it would equal the flat algorithm.
fn list_sweep_leaders(context: &SweepContext) -> Vec<usize> {
    use Collective::*;
    let ranks_per_node = context.layout.ranks_per_node as usize;
    let multi_leader_count = match context.collective {
        _ if context.bytes < 4096 => 1,
        Allreduce | Reduce | Bcast => ranks_per_node,
        _ => (ranks_per_node / 2).min(4),
    };
    [1, multi_leader_count.max(1)].into_iter().dedup().collect()
}

pub static LOCAL: AlgorithmParameter = AlgorithmParameter {
    name: "local",
    description: "intra-node tree; `auto` is `direct` up to 4 ranks per leader and `binomial` above",
    kind: ParameterKind::Keyword(&["auto", "direct", "binomial", "binary", "chain"]),
    default: 0,
    sweep_values: |_| Vec::new(),
    search_values: |context| match context.layout.ranks_per_node {
        2 => Vec::new(),
        _ => (1..=4).collect(),
    },
};

pub static GROUP: AlgorithmParameter = AlgorithmParameter {
    name: "group",
    description: "number of consecutive nodes treated as one node, such as those on one switch",
    kind: ParameterKind::Integer {
        min: 1,
        max: MAX_RANKS,
    },
    default: 1,
    // With one rank per node, only grouping nodes creates a hierarchy.
    sweep_values: |context| match context.layout.ranks_per_node {
        1 => filter_below(context.rank_count / 2 + 1, [1, context.rank_count.isqrt()])
            .into_iter()
            .dedup()
            .collect(),
        _ => Vec::new(),
    },
    search_values: |context| match context.layout.ranks_per_node {
        1 => filter_below(
            context.rank_count / 2 + 1,
            (1..MAX_RANKS.ilog2()).map(|power| 1 << power),
        ),
        _ => Vec::new(),
    },
};

const MAX_RANKS: usize = 1 << 24;

fn filter_below(limit: usize, values: impl IntoIterator<Item = usize>) -> Vec<usize> {
    values.into_iter().filter(|&value| value < limit).collect()
}

pub(super) fn matches_name(canonical: &str, input: &str) -> bool {
    canonical.eq_ignore_ascii_case(&input.replace('_', "-"))
}
