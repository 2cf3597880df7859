//! Explains a table lookup, for `colltune select --explain`.

use anyhow::Result;
use itertools::Itertools;

use super::{Rule, Table};
use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::algorithms::{Algorithm, RequiredContext};
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::util::suggest;
use crate::util::units::format_bytes;

impl Rule {
    /// Parses the algorithms ranked above `default`, skipping the MPI library's algorithms.
    pub fn parse_engine_ranking(
        &self,
        collective: Collective,
    ) -> impl Iterator<Item = Result<Algorithm>> + Clone {
        let names = self.ranking.iter().take_while(|name| !name.is_default());
        names
            .filter(|name| !name.runs_in_library())
            .map(move |name| Algorithm::parse(collective, name))
    }
}

impl Table {
    /// Returns one line for each step of [`select`](Self::select).
    pub fn explain(&self, collective: &str, layout_size: LayoutSize, bytes: u64) -> Vec<String> {
        let Some(layouts) = self.collectives.get(collective) else {
            let nearest = suggest::find_closest_name(collective, self.collectives.keys());
            let hint = nearest.map(|name| format!(" (did you mean `{name}`?)"));
            return vec![format!(
                "the table has no rules for `{collective}`{}",
                hint.unwrap_or_default()
            )];
        };
        let Some(layout) = self.find_layout(collective, layout_size) else {
            let measured = layouts.iter().filter(|layout| layout.is_measured);
            let measured = measured.map(|layout| layout.layout_size).join(", ");
            return vec![
                format!(
                    "layout {layout_size} is beyond the extrapolation limit of the measured layouts ({measured})"
                ),
                format!(
                    "the limit (`reach`) is at most {}x in nodes and {}x in ranks per node, with no extrapolation between single-node and multi-node layouts",
                    self.extrapolation_limit.node_factor,
                    self.extrapolation_limit.ranks_per_node_factor
                ),
            ];
        };
        let origin = match (layout.is_measured, self.is_simulated()) {
            (false, _) => "predicted from other layouts",
            (true, false) => "measured",
            (true, true) => "simulated",
        };
        let mut reasons = vec![if layout.layout_size == layout_size {
            format!("layout {layout_size} was {origin}")
        } else {
            format!(
                "layout {layout_size} uses the nearest layout, {}, which was {origin}",
                layout.layout_size
            )
        }];
        let next = layout
            .rules
            .partition_point(|rule| rule.from_bytes <= bytes);
        if let Some(rule) = layout.rules[..next].last() {
            let end = layout
                .rules
                .get(next)
                .map(|next| format!("to below {}", format_bytes(next.from_bytes)));
            reasons.push(format!(
                "the rule applies from {} {}",
                format_bytes(rule.from_bytes),
                end.as_deref().unwrap_or("upward")
            ));
            reasons.push(self.describe_ranking(rule));
            reasons.push(self.describe_runtime_choice(collective, rule, bytes));
        }
        reasons
    }

    /// Describes the algorithm that `colltune exec` runs, which may not be the first in the
    /// ranking.
    fn describe_runtime_choice(&self, collective: &str, rule: &Rule, bytes: u64) -> String {
        let Ok(collective) = collective.parse::<Collective>() else {
            return format!("the runtime (`colltune exec`) does not intercept `{collective}`");
        };
        if bytes == 0 && collective != Collective::Barrier {
            return format!("the runtime (`colltune exec`) runs `{DEFAULT}` for an empty call");
        }
        let mut choices = Vec::new();
        let mut fallback = DEFAULT.to_owned();
        let mut is_arrival_aware_prefix = true;
        for algorithm in rule.parse_engine_ranking(collective).flatten() {
            is_arrival_aware_prefix &= algorithm.uses_arrivals();
            match algorithm.family().required_context {
                RequiredContext::Arrivals if is_arrival_aware_prefix => {
                    choices.push(format!("`{algorithm}` where it predicts skewed arrivals"));
                }
                RequiredContext::Forest if !self.forests.is_empty() => {
                    choices.push(format!("`{algorithm}` on the hosts of the table's trees"));
                }
                RequiredContext::Arrivals | RequiredContext::Forest => {}
                RequiredContext::None => {
                    fallback = algorithm.to_string();
                    break;
                }
            }
        }
        choices.push(format!("`{fallback}`"));
        let mut text = format!(
            "the runtime (`colltune exec`) runs {}",
            choices.join(", or else ")
        );
        if let Some(first) = rule.ranking.first().filter(|name| !name.is_default()) {
            if first.runs_in_library() {
                text += &format!(", since only an export can apply the library's `{first}`");
            } else if let Err(error) = Algorithm::parse(collective, first) {
                text += &format!(", since the first choice is invalid: {error:#}");
            }
        }
        text
    }

    fn describe_ranking(&self, rule: &Rule) -> String {
        if rule.ranking.len() == 1 {
            return format!("no algorithm is significantly better than `{DEFAULT}` in this range");
        }
        let format_entry = |(index, name): (usize, &AlgorithmId)| match rule.speedups.get(index) {
            Some(speedup) => format!("{name} ({speedup:.2}x)"),
            None => name.to_string(),
        };
        let ranking = rule.ranking.iter().enumerate().map(format_entry).join(", ");
        format!(
            "ranked by {}, with the expected speedup over `{DEFAULT}`: {ranking}",
            self.objective
        )
    }
}
