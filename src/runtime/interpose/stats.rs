//! Collects and prints the `--stats` profile: calls and time by collective, algorithm and size.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::collectives::algorithm_id::DEFAULT;
use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;
use crate::collectives::layout::LayoutSize;
use crate::runtime::diagnostics::print_diagnostic;
use crate::util::files::write_atomically;
use crate::util::outputs::{OutputKind, STATS_SUITE_HEADER};
use crate::util::units::format_bytes;

/// The generated suite covers this fraction of the time spent in tunable calls.
const SUITE_TIME_FRACTION: f64 = 0.99;

#[derive(Clone, PartialEq, Eq, Hash)]
struct StatsKey {
    call_name: &'static str,
    /// `None` for the library.
    algorithm: Option<Algorithm>,
    /// The size rounded up to a power of two, which bounds the number of keys.
    size_class: Option<usize>,
    layout_size: Option<LayoutSize>,
}

#[derive(Clone, Copy, Default)]
struct CallTotals {
    call_count: u64,
    time: Duration,
    max_bytes: usize,
}

#[derive(Default)]
pub struct CallStats(Mutex<FxHashMap<StatsKey, CallTotals>>);

impl CallStats {
    pub fn record(
        &self,
        call_name: &'static str,
        algorithm: Option<Algorithm>,
        bytes: Option<usize>,
        layout_size: Option<LayoutSize>,
        time: Duration,
    ) {
        let key = StatsKey {
            call_name,
            algorithm,
            size_class: bytes.map(usize::next_power_of_two),
            layout_size,
        };
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let totals = entries.entry(key).or_default();
        totals.call_count += 1;
        totals.time += time;
        totals.max_bytes = totals.max_bytes.max(bytes.unwrap_or(0));
    }

    pub fn is_empty(&self) -> bool {
        let entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.is_empty()
    }

    pub fn report(&self, suite_path: Option<&Path>) {
        let entries = self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone();
        let entries = entries
            .into_iter()
            .sorted_by_key(|(_, totals)| Reverse(totals.time))
            .collect_vec();
        print_diagnostic(format_tables(&entries));
        if let Some(path) = suite_path {
            let write_suite = |text| {
                OutputKind::STATS_SUITE.check(path)?;
                write_atomically(path, text)
            };
            match format_suite(&entries).map(write_suite) {
                Some(Ok(())) => print_diagnostic(format_args!(
                    "tune these calls with: colltune tune {} --out DIR",
                    path.display()
                )),
                Some(Err(error)) => print_diagnostic(format_args!("{error:#}")),
                None => print_diagnostic(format_args!(
                    "no call can be tuned, so {} was not written",
                    path.display()
                )),
            }
        }
    }
}

fn format_tables(entries: &[(StatsKey, CallTotals)]) -> String {
    let total: Duration = entries.iter().map(|(_, totals)| totals.time).sum();
    let get_algorithm_name = |key: &StatsKey| {
        key.algorithm
            .as_ref()
            .map_or(DEFAULT.to_owned(), Algorithm::to_string)
    };
    let mut text = format!(
        "rank 0's collectives\n  {:<22} {:<28} {:>10}",
        "collective", "algorithm", "calls"
    );
    let call_counts = entries
        .iter()
        .map(|(key, totals)| ((key.call_name, get_algorithm_name(key)), totals.call_count));
    for ((call_name, algorithm), call_count) in
        call_counts.into_grouping_map().sum().into_iter().sorted()
    {
        let _ = write!(text, "\n  {call_name:<22} {algorithm:<28} {call_count:>10}");
    }
    let _ = write!(
        text,
        "\ncolltune: rank 0's time in collectives\n  {:<22} {:>10} {:>8} {:>10} {:>12} {:>6}",
        "collective", "max size", "layout", "calls", "seconds", "time"
    );
    for (
        key,
        CallTotals {
            call_count,
            time,
            max_bytes,
        },
    ) in entries
    {
        let size = key
            .size_class
            .map_or("-".to_owned(), |_| format_bytes(*max_bytes as u64));
        let layout = key
            .layout_size
            .map_or("-".to_owned(), |layout_size| layout_size.to_string());
        let (seconds, percent) = (time.as_secs_f64(), 100.0 * time.div_duration_f64(total));
        let _ = write!(
            text,
            "\n  {:<22} {size:>10} {layout:>8} {call_count:>10} {seconds:>12.6} {percent:>5.1}%",
            key.call_name
        );
    }
    text
}

/// `entries` are in descending order of time.
fn format_suite(entries: &[(StatsKey, CallTotals)]) -> Option<String> {
    let tunable = entries
        .iter()
        .filter_map(|(key, totals)| {
            Some((
                key.call_name.parse::<Collective>().ok()?,
                key.layout_size?,
                totals,
            ))
        })
        .collect_vec();
    let mut uncovered = tunable
        .iter()
        .map(|(_, _, totals)| totals.time)
        .sum::<Duration>()
        .mul_f64(SUITE_TIME_FRACTION);
    let mut collectives = BTreeSet::new();
    let [mut node_counts, mut ranks_per_node, mut sizes] = [const { BTreeSet::new() }; 3];
    for (collective, layout_size, totals) in tunable {
        collectives.insert(collective);
        node_counts.insert(layout_size.node_count as usize);
        ranks_per_node.insert(layout_size.ranks_per_node as usize);
        sizes.extend(
            (collective != Collective::Barrier)
                .then_some(totals.max_bytes)
                .filter(|&bytes| bytes > 0),
        );
        uncovered = uncovered.saturating_sub(totals.time);
        if uncovered.is_zero() {
            break;
        }
    }
    let mut text = format!("{STATS_SUITE_HEADER}\n");
    let names = collectives
        .iter()
        .map(|collective| collective.name())
        .collect_vec();
    let _ = writeln!(text, "collectives = {names:?}");
    for (key, values) in [
        ("nodes", node_counts),
        ("ranks_per_node", ranks_per_node),
        ("bytes", sizes),
    ] {
        if !values.is_empty() {
            let _ = writeln!(text, "{key} = [{}]", values.iter().join(", "));
        }
    }
    (!names.is_empty()).then_some(text)
}
