//! Medians, quantiles, geometric means, confidence intervals and the slowdown test.

use itertools::Itertools;
use statrs::distribution::{Binomial, ContinuousCDF, DiscreteCDF, StudentsT};
use statrs::statistics::Statistics;

/// Returns the midpoint of the two middle values. Every median is `None` if `values` is empty.
pub fn compute_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    select_middle_values(values).map(|(lower, upper)| lower.midpoint(upper))
}

/// Returns the lower of the two middle values, so that more than half of `values` are at least it.
pub fn compute_lower_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    select_middle_values(values).map(|(lower, _)| lower)
}

/// Returns the upper of the two middle values.
pub fn compute_upper_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    select_middle_values(values).map(|(_, upper)| upper)
}

/// The two are the same element if the count is odd.
fn select_middle_values(values: impl IntoIterator<Item = f64>) -> Option<(f64, f64)> {
    let (below, above, fraction) = select_quantile_neighbors(values, 0.5)?;
    Some((below, if fraction == 0.0 { below } else { above }))
}

/// Returns the quantile at `probability` by linear interpolation; `None` if `values` is empty.
pub fn compute_quantile(values: impl IntoIterator<Item = f64>, probability: f64) -> Option<f64> {
    let (below, above, fraction) = select_quantile_neighbors(values, probability)?;
    Some(below + (above - below) * fraction)
}

/// Returns the order statistics around the quantile, and its fractional position between them.
fn select_quantile_neighbors(
    values: impl IntoIterator<Item = f64>,
    probability: f64,
) -> Option<(f64, f64, f64)> {
    let mut values = values.into_iter().collect_vec();
    let position = values.len().checked_sub(1)? as f64 * probability;
    let (_, &mut below, rest) = values.select_nth_unstable_by(position as usize, f64::total_cmp);
    let above = rest.iter().copied().reduce(f64::min).unwrap_or(below);
    Some((below, above, position.fract()))
}

/// Returns NaN if `values` is empty.
pub fn compute_geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    values.geometric_mean()
}

/// Returns the half-width of the 95% Student's t interval of the mean; `None` for fewer than two
/// values.
pub fn compute_margin_of_error(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let values = values.into_iter().collect_vec();
    let count = values.len() as f64;
    let distribution = StudentsT::new(0.0, 1.0, count - 1.0).ok()?;
    Some(distribution.inverse_cdf(0.975) * (values.std_dev() / count.sqrt()))
}

/// Returns the distribution-free 95% confidence interval of the median (sign test): the number of
/// values below the true median is Binomial(n, 0.5). `None` for fewer than six values.
pub fn compute_median_interval(values: impl IntoIterator<Item = f64>) -> Option<[f64; 2]> {
    let mut sorted = values.into_iter().collect_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let distribution = Binomial::new(0.5, sorted.len() as u64).ok()?;
    // The normal approximation gives the exact index or slightly more.
    let count = sorted.len() as f64;
    let max_index = (count / 2.0 - 0.98 * count.sqrt()).max(0.0) as usize;
    let index = (0..=max_index).rfind(|&index| distribution.cdf(index as u64) <= 0.025)?;
    Some([sorted[index], sorted[sorted.len() - 1 - index]])
}

/// A measured time and its confidence interval.
#[derive(Clone, Copy)]
pub struct TimeEstimate {
    pub value: f64,
    pub interval: (f64, f64),
}

impl TimeEstimate {
    /// Whether this exceeds `baseline` by more than the factor `max_ratio` and by more than
    /// `max_difference`, with disjoint confidence intervals.
    pub fn is_slower_than(self, baseline: Self, max_ratio: f64, max_difference: f64) -> bool {
        self.value / baseline.value > max_ratio
            && self.value > baseline.value + max_difference
            && self.interval.0 > baseline.interval.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_differ_only_for_even_counts() {
        let compute_medians = |values: &[f64]| {
            [compute_lower_median, compute_median, compute_upper_median]
                .map(|compute| compute(values.to_vec()))
        };
        assert_eq!(compute_medians(&[]), [None; 3]);
        assert_eq!(compute_medians(&[f64::INFINITY, 1.0, 2.0]), [Some(2.0); 3]);
        assert_eq!(
            compute_medians(&[8.0, 1.0, 4.0, 2.0]),
            [2.0, 3.0, 4.0].map(Some)
        );
    }

    #[test]
    fn median_interval_matches_sign_test_table() {
        let compute_interval = |count: u32| compute_median_interval((1..=count).map(f64::from));
        assert_eq!(compute_interval(5), None);
        assert_eq!(compute_interval(6), Some([1.0, 6.0]));
        assert_eq!(compute_interval(10), Some([2.0, 9.0]));
        assert_eq!(compute_interval(20), Some([6.0, 15.0]));
        assert_eq!(compute_interval(100), Some([40.0, 61.0]));
    }
}
