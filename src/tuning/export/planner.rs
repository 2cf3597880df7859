//! Reduces a table to the conditions that a format can express.
//!
//! For each collective, the planner partitions calls by node distribution, rank count and message
//! size. Where one exported rule covers several rules of the table, it selects the algorithm with
//! the smallest worst-case slowdown (minimax).

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::ExportFormat;
use super::plan::{ExportPlan, MessageSizeRange, NodeDistribution, RankCountRange, RuleGroup};
use super::resolver::AlgorithmResolver;
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::collectives::table::{ExtrapolationLimit, LayoutRules, Rule, Table, find_rule};
use crate::runtime::library::{LibraryAlgorithm, LibraryFamily};
use crate::util::units::format_bytes;

/// Bounds the search for the largest rank count that the table extrapolates to.
const MAX_EXTRAPOLATION_FACTOR: u32 = 1024;

/// Returns the plan, and a warning for each format limitation that causes a slowdown.
pub fn build_plan(
    table: &Table,
    format: &ExportFormat,
    resolver: &AlgorithmResolver,
) -> (ExportPlan, Vec<String>) {
    let (mut plan, mut warnings) = (ExportPlan::default(), Vec::new());
    for &collective in Collective::ALL {
        let Some(layouts) = table.collectives.get(collective.name()) else {
            continue;
        };
        let mut planner = CollectivePlanner {
            format,
            resolver,
            collective,
            layouts,
            extrapolation_limit: table.extrapolation_limit,
            distributions: list_distributions(format, layouts, table.extrapolation_limit),
            ranks_per_node_values: list_ranks_per_node(layouts),
            resolution_cache: FxHashMap::default(),
            worst_slowdowns: BTreeMap::new(),
        };
        let rank_thresholds = planner.list_rank_thresholds();
        let groups = (0..planner.distributions.len())
            .map(|index| planner.build_group(index, &rank_thresholds));
        plan.collectives.insert(collective, groups.collect());
        warnings.extend(
            planner
                .worst_slowdowns
                .into_values()
                .map(|(_, warning)| warning),
        );
        plan.measured_layouts.extend(iter_measured_layouts(layouts));
    }
    plan.measured_layouts = plan.measured_layouts.into_iter().sorted().dedup().collect();
    plan.simplify();
    (plan, warnings)
}

fn iter_measured_layouts(layouts: &[LayoutRules]) -> impl Iterator<Item = LayoutSize> {
    (layouts.iter().filter(|layout| layout.is_measured)).map(|layout| layout.layout_size)
}

/// The ranks per node that were measured on several nodes, ascending.
fn list_ranks_per_node(layouts: &[LayoutRules]) -> Vec<u32> {
    let multi_node = iter_measured_layouts(layouts).filter(|layout| layout.node_count > 1);
    (multi_node
        .map(|layout| layout.ranks_per_node)
        .sorted()
        .dedup())
    .collect()
}

fn compute_geometric_mean(a: u32, b: u32) -> u32 {
    (u64::from(a) * u64::from(b)).isqrt() as u32
}

fn list_distributions(
    format: &ExportFormat,
    layouts: &[LayoutRules],
    extrapolation_limit: ExtrapolationLimit,
) -> Vec<NodeDistribution> {
    let ranks_per_node_values = list_ranks_per_node(layouts);
    let limits: Vec<u32> = match format {
        ExportFormat::Nccl => {
            return layouts
                .iter()
                .map(|layout| NodeDistribution::Exactly(layout.layout_size))
                .collect();
        }
        _ if format.is_mpich() => {
            let factor = extrapolation_limit.ranks_per_node_factor.max(1);
            let lower_limit = ranks_per_node_values
                .first()
                .map(|min| min.div_ceil(factor) - 1);
            let midpoints = ranks_per_node_values
                .iter()
                .tuple_windows()
                .map(|(&a, &b)| compute_geometric_mean(a, b));
            let upper_limit = ranks_per_node_values
                .last()
                .map(|max| max.saturating_mul(factor));
            (lower_limit.into_iter().chain(midpoints).chain(upper_limit)).collect()
        }
        ExportFormat::Mpi(library)
            if library.family == LibraryFamily::OpenMpi && library.version.is_at_least(&[6]) =>
        {
            Vec::from_iter(ranks_per_node_values.contains(&1).then_some(1))
        }
        _ => return vec![NodeDistribution::Any],
    };
    // MPICH multiplies the limit by the node count in 32-bit arithmetic.
    let limits = limits
        .into_iter()
        .filter(|&limit| limit > 0)
        .map(|limit| limit.min(1 << 14));
    let by_ranks_per_node = limits.dedup().map(NodeDistribution::PerNodeUpTo);
    ([NodeDistribution::OneNode]
        .into_iter()
        .chain(by_ranks_per_node)
        .chain([NodeDistribution::Any]))
    .collect()
}

/// The reason that one exported rule must cover several rules of the table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FormatLimitation {
    IndistinguishableLayouts,
    NoSizeThresholds,
    ThresholdOverflow,
}

struct CollectivePlanner<'a> {
    format: &'a ExportFormat,
    resolver: &'a AlgorithmResolver<'a>,
    collective: Collective,
    layouts: &'a [LayoutRules],
    extrapolation_limit: ExtrapolationLimit,
    distributions: Vec<NodeDistribution>,
    ranks_per_node_values: Vec<u32>,
    /// The resolver's result for each (algorithm name, rank count).
    resolution_cache: FxHashMap<(&'a str, u32), Option<LibraryAlgorithm>>,
    /// The largest slowdown factor caused by each limitation, with its warning.
    worst_slowdowns: BTreeMap<FormatLimitation, (f64, String)>,
}

/// The table's rule for one layout and size.
#[derive(Clone, Copy)]
struct DesiredRule<'a> {
    layout: LayoutSize,
    bytes: u64,
    rule: &'a Rule,
}

/// A rule's exportable algorithms, fastest first, each with its speedup if known. The last entry,
/// `None`, is the library default.
type ResolvedRanking = Vec<(Option<LibraryAlgorithm>, Option<f64>)>;

impl<'a> CollectivePlanner<'a> {
    fn build_group(&mut self, group_index: usize, rank_thresholds: &BTreeSet<u32>) -> RuleGroup {
        let distribution = self.distributions[group_index];
        let mut rank_ranges = vec![RankCountRange::untuned(1)];
        if let NodeDistribution::Exactly(layout) = distribution {
            rank_ranges
                .push(self.build_rank_range(layout.rank_count, &[&self.layouts[group_index]]));
            return RuleGroup {
                distribution,
                rank_ranges,
            };
        }
        if !self.format.allows_rank_thresholds(self.collective) {
            let measured_layouts = self
                .layouts
                .iter()
                .filter(|layout| layout.is_measured)
                .collect_vec();
            rank_ranges.push(self.build_rank_range(2, &measured_layouts));
            return RuleGroup {
                distribution,
                rank_ranges,
            };
        }
        for &rank_count in rank_thresholds {
            let layouts = self.find_layout_rules(group_index, rank_count);
            rank_ranges.push(self.build_rank_range(rank_count, &layouts));
        }
        RuleGroup {
            distribution,
            rank_ranges,
        }
    }

    /// Lists the rank counts at which a rank range may start: the table's rank counts, their
    /// geometric midpoints, the extrapolation limits, and powers of two (where the size factor is
    /// updated), each with its successor. The last is beyond the extrapolation limit.
    fn list_rank_thresholds(&self) -> BTreeSet<u32> {
        let table_rank_counts: Vec<u32> = (self
            .layouts
            .iter()
            .map(|layout| layout.layout_size.rank_count)
            .sorted()
            .dedup())
        .collect();
        let extrapolation_limits = iter_measured_layouts(self.layouts)
            .map(|layout| self.compute_max_rank_count(layout))
            .collect_vec();
        let max_rank_count = extrapolation_limits.iter().copied().max().unwrap_or(1);
        let midpoints = table_rank_counts
            .iter()
            .tuple_windows()
            .map(|(&a, &b)| compute_geometric_mean(a, b));
        let powers_of_two = (1..31)
            .map(|exponent| 1 << exponent)
            .take_while(|&power| power <= max_rank_count);
        (table_rank_counts
            .iter()
            .copied()
            .chain(extrapolation_limits)
            .chain(midpoints)
            .chain(powers_of_two))
        .flat_map(|rank_count| [rank_count, rank_count.saturating_add(1)])
        .filter(|rank_count| (2..=i32::MAX as u32).contains(rank_count))
        .collect()
    }

    /// The largest rank count within the extrapolation limit that results from scaling `layout` up.
    fn compute_max_rank_count(&self, layout: LayoutSize) -> u32 {
        let scaled = (1..=MAX_EXTRAPOLATION_FACTOR).map(|factor| match layout.node_count {
            1 => LayoutSize::uniform(1, layout.ranks_per_node.saturating_mul(factor)),
            node_count => {
                LayoutSize::uniform(node_count.saturating_mul(factor), layout.ranks_per_node)
            }
        });
        let covered = scaled.take_while(|&scaled_layout| {
            self.extrapolation_limit
                .covers(iter_measured_layouts(self.layouts), scaled_layout)
        });
        covered.last().unwrap_or(layout).rank_count
    }

    /// Finds the table's rules for communicators of `rank_count` ranks in group `group_index`.
    fn find_layout_rules(&self, group_index: usize, rank_count: u32) -> Vec<&'a LayoutRules> {
        let is_in_group = |layout_size: &LayoutSize| {
            self.distributions
                .iter()
                .position(|distribution| distribution.matches(*layout_size))
                == Some(group_index)
        };
        let mut layout_sizes: Vec<LayoutSize> = (iter_measured_layouts(self.layouts))
            .filter(|layout_size| layout_size.rank_count == rank_count && is_in_group(layout_size))
            .collect();
        if layout_sizes.is_empty() {
            let candidates = self
                .ranks_per_node_values
                .iter()
                .copied()
                .filter(|&ranks_per_node| ranks_per_node < rank_count);
            let candidates = candidates
                .chain([rank_count])
                .map(|ranks_per_node| LayoutSize {
                    node_count: rank_count.div_ceil(ranks_per_node),
                    ranks_per_node,
                    rank_count,
                });
            layout_sizes.extend(candidates.filter(is_in_group));
        }
        let layouts = layout_sizes.into_iter().filter_map(|layout_size| {
            self.extrapolation_limit
                .find_nearest_layout(self.layouts, layout_size)
        });
        layouts.unique_by(|layout| layout.layout_size).collect()
    }

    fn build_rank_range(
        &mut self,
        min_rank_count: u32,
        layouts: &[&'a LayoutRules],
    ) -> RankCountRange {
        let rules = layouts.iter().flat_map(|layout| &layout.rules);
        let sizes: Vec<u64> = rules.map(|rule| rule.from_bytes).sorted().dedup().collect();
        let factor = self.format.get_size_factor(self.collective, min_rank_count);
        let max_bytes = self.format.get_max_threshold() / factor;
        let (range_count, limitation) = match self.resolver.allows_thresholds(self.collective) {
            true => (
                sizes.partition_point(|&bytes| bytes <= max_bytes),
                FormatLimitation::ThresholdOverflow,
            ),
            false => (1, FormatLimitation::NoSizeThresholds),
        };
        if sizes.is_empty() {
            return RankCountRange::untuned(min_rank_count);
        }
        // The last range also covers all sizes for which the format cannot express a threshold.
        let (exact_sizes, merged_sizes) = sizes.split_at(range_count - 1);
        let size_ranges = exact_sizes.chunks(1).chain([merged_sizes]).map(|sizes| {
            let desired_rules =
                (sizes.iter().cartesian_product(layouts)).filter_map(|(&bytes, layout)| {
                    let (layout_size, rule) =
                        (layout.layout_size, find_rule(&layout.rules, bytes)?);
                    Some(DesiredRule {
                        layout: layout_size,
                        bytes,
                        rule,
                    })
                });
            let limitation = if sizes.len() > 1 {
                limitation
            } else {
                FormatLimitation::IndistinguishableLayouts
            };
            MessageSizeRange {
                min_size: sizes[0] * factor,
                algorithm: self.select_minimax_choice(
                    min_rank_count,
                    &desired_rules.collect_vec(),
                    limitation,
                ),
            }
        });
        let size_ranges = size_ranges.collect();
        RankCountRange {
            min_rank_count,
            size_ranges,
        }
    }

    fn resolve_ranking(&mut self, rule: &'a Rule, rank_count: u32) -> ResolvedRanking {
        let exportable = rule
            .ranking
            .iter()
            .enumerate()
            .filter_map(|(position, name)| {
                let resolve = || {
                    self.resolver
                        .resolve_for_rank_count(self.collective, name, rank_count)
                };
                let algorithm = (self
                    .resolution_cache
                    .entry((name, rank_count))
                    .or_insert_with(resolve))
                .clone()?;
                Some((Some(algorithm), rule.get_speedup(position)))
            });
        exportable.chain([(None, Some(1.0))]).collect()
    }

    /// Among the default and the algorithms that all `desired_rules` rank above it, selects the one
    /// with the smallest worst-case slowdown, and records that slowdown.
    fn select_minimax_choice(
        &mut self,
        rank_count: u32,
        desired_rules: &[DesiredRule<'a>],
        limitation: FormatLimitation,
    ) -> Option<LibraryAlgorithm> {
        let rankings: Vec<ResolvedRanking> = desired_rules
            .iter()
            .map(|desired| self.resolve_ranking(desired.rule, rank_count))
            .collect();
        let find_worst_slowdown = |choice: &Option<LibraryAlgorithm>| {
            let slowdowns: Option<Vec<_>> = rankings
                .iter()
                .map(|ranking| compute_slowdown(ranking, choice))
                .collect();
            slowdowns?
                .into_iter()
                .zip(desired_rules)
                .max_by(|a, b| a.0.total_cmp(&b.0))
        };
        let (choice, (slowdown, desired)) = (rankings.first()?.iter())
            .filter_map(|(choice, _)| Some((choice, find_worst_slowdown(choice)?)))
            .min_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
        let applies_to_layout = desired.layout.rank_count == rank_count
            || !self.format.allows_rank_thresholds(self.collective);
        let is_measured =
            applies_to_layout && iter_measured_layouts(self.layouts).contains(&desired.layout);
        if is_measured
            && slowdown
                > self
                    .worst_slowdowns
                    .get(&limitation)
                    .map_or(1.0, |(worst, _)| *worst)
        {
            let warning =
                self.format_slowdown_warning(limitation, slowdown, desired, desired_rules);
            self.worst_slowdowns.insert(limitation, (slowdown, warning));
        }
        choice.clone()
    }

    fn format_slowdown_warning(
        &self,
        limitation: FormatLimitation,
        slowdown: f64,
        worst: &DesiredRule,
        desired_rules: &[DesiredRule],
    ) -> String {
        let reason = match limitation {
            FormatLimitation::IndistinguishableLayouts => {
                let layout_sizes = desired_rules
                    .iter()
                    .map(|desired| desired.layout)
                    .unique()
                    .join(" from ");
                format!("the format cannot distinguish {layout_sizes}")
            }
            FormatLimitation::NoSizeThresholds
                if self.format.allows_size_thresholds(self.collective) =>
            {
                "one algorithm for all sizes, because size thresholds can deadlock with \
                 MPI_IN_PLACE (--assume-not-in-place allows them)"
                    .to_owned()
            }
            FormatLimitation::NoSizeThresholds => {
                "one algorithm for all sizes, because size thresholds can deadlock".to_owned()
            }
            FormatLimitation::ThresholdOverflow => {
                "the library cannot read thresholds over 2GiB".to_owned()
            }
        };
        let impact = match worst.rule.speedups.is_empty() {
            true => "the top-ranked algorithm is not used".to_owned(),
            false => format!("maximum slowdown {slowdown:.2}x"),
        };
        let (collective, layout, bytes) =
            (self.collective, worst.layout, format_bytes(worst.bytes));
        format!("{collective}: {reason}; {impact}, on {layout} from {bytes}")
    }
}

/// The slowdown of `choice` relative to the first entry of `ranking`; `None` if it is not ranked.
/// Without recorded speedups, each position counts as a factor of 1.1.
fn compute_slowdown(ranking: &ResolvedRanking, choice: &Option<LibraryAlgorithm>) -> Option<f64> {
    let position = ranking.iter().position(|(ranked, _)| ranked == choice)?;
    Some(match (ranking[0].1, ranking[position].1) {
        (Some(best_speedup), Some(speedup)) => (best_speedup / speedup).max(1.0),
        _ => 1.1f64.powi(position as i32),
    })
}
