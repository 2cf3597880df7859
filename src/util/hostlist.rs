//! Expands Slurm hostlist expressions, such as `rack[1-2]_n[01-04,09],login`.
//!
//! Published parsers reject underscores, which are common in host names, and do not limit the size
//! of an expansion.

use anyhow::{Context, Result, ensure};
use itertools::iproduct;

/// The limit on the size of an expansion.
const MAX_NAME_COUNT: usize = 1 << 16;

/// Every name in the list, in order.
pub fn expand_hosts(list: &str) -> Result<Vec<String>> {
    let mut in_brackets = false;
    let patterns = list.split(|character| {
        in_brackets = character == '[' || (in_brackets && character != ']');
        character == ',' && !in_brackets
    });
    let mut names = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        names.extend(expand_pattern(pattern).with_context(|| format!("in `{pattern}`"))?);
        check_name_count(names.len())?;
    }
    Ok(names)
}

fn expand_pattern(pattern: &str) -> Result<Vec<String>> {
    let mut prefixes = vec![String::new()];
    let mut rest = pattern;
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']').context("a `[` is not closed")?;
        let numbers = expand_ranges(ranges)?;
        check_name_count(prefixes.len() * numbers.len())?;
        prefixes = iproduct!(&prefixes, &numbers)
            .map(|(prefix, number)| format!("{prefix}{text}{number}"))
            .collect();
        rest = after;
    }
    ensure!(!rest.contains(']'), "a `]` has no `[`");
    Ok(prefixes.into_iter().map(|prefix| prefix + rest).collect())
}

fn expand_ranges(ranges: &str) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let bounds = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
        let (first, last) = (bounds.filter(|(first, last)| first <= last))
            .with_context(|| format!("`{range}` is not an ascending range of numbers"))?;
        check_name_count(numbers.len() + (last - first) as usize + 1)?;
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

fn check_name_count(name_count: usize) -> Result<()> {
    ensure!(
        name_count <= MAX_NAME_COUNT,
        "the host list exceeds the limit of {MAX_NAME_COUNT} names"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expand_hosts_forms_cartesian_product_and_keeps_zero_padding() {
        assert_eq!(
            expand_hosts("r[1-2]_n[09-10],x,y[3,5]").unwrap(),
            ["r1_n09", "r1_n10", "r2_n09", "r2_n10", "x", "y3", "y5"]
        );
        for invalid in ["n[1-", "n1]", "n[2-1]", "n[a]", "n[0-999][0-999]"] {
            assert!(expand_hosts(invalid).is_err(), "{invalid}");
        }
    }
}
