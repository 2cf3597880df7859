//! Computes the mean speedup of a table over the library default, with its confidence interval.

use std::fmt;

use serde::{Deserialize, Serialize};
use statrs::statistics::Statistics;

use crate::util::statistics::{compute_geometric_mean, compute_margin_of_error};

/// The default's objective value divided by the table's, in one cell or as a geometric mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Speedup {
    pub estimate: f64,
    /// The 95% confidence interval. `None` for a single cell whose rows have no interval.
    pub interval: Option<(f64, f64)>,
}

impl Speedup {
    /// The geometric mean of `cells`, or `None` if there are none.
    ///
    /// The interval is the union of two. Measurement noise is correlated within a launch, so the
    /// first is the geometric mean of the cells' bounds, which does not shrink with the cell count.
    /// The cells are also a sample of the message sizes, so the second is Student's t interval of
    /// the log speedups. That is clamped to the range of the cells, which it far exceeds for small
    /// samples.
    pub fn from_cells(cells: &[Self]) -> Option<Self> {
        let logs = || cells.iter().map(|cell| cell.estimate.ln());
        let estimate = (!cells.is_empty()).then(|| logs().mean().exp())?;
        let Some(factor) = compute_margin_of_error(logs()).map(f64::exp) else {
            return Some(cells[0]);
        };
        let bounds =
            (cells.iter()).map(|cell| cell.interval.unwrap_or((cell.estimate, cell.estimate)));
        let (lows, highs): (Vec<_>, Vec<_>) = bounds.unzip();
        let low = (estimate / factor).max(Statistics::min(&lows));
        let high = (estimate * factor).min(Statistics::max(&highs));
        Some(Self {
            estimate,
            interval: Some((
                low.min(compute_geometric_mean(lows)),
                high.max(compute_geometric_mean(highs)),
            )),
        })
    }

    pub fn describe_interval(&self) -> String {
        match self.interval {
            Some((low, high)) => format!("95% confidence interval {low:.2}x to {high:.2}x"),
            None => "one cell gives no confidence interval".to_owned(),
        }
    }
}

impl fmt::Display for Speedup {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{:.2}x", self.estimate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_interval(estimates: &[f64], noise_factor: f64) -> String {
        let create_cell = |&estimate| Speedup {
            estimate,
            interval: Some((estimate / noise_factor, estimate * noise_factor)),
        };
        let cells: Vec<_> = estimates.iter().map(create_cell).collect();
        let (low, high) = Speedup::from_cells(&cells).unwrap().interval.unwrap();
        format!("{low:.2} {high:.2}")
    }

    #[test]
    fn from_cells_interval_covers_correlated_noise_and_cell_variance() {
        assert_eq!(Speedup::from_cells(&[]), None);
        assert_eq!(compute_interval(&[2.0], 1.25), "1.60 2.50");
        assert_eq!(compute_interval(&[2.0; 100], 1.25), "1.60 2.50");
        assert_eq!(compute_interval(&[1.0, 4.0], 1.0), "1.00 4.00");
        // t(0.975, 15) = 2.131, and the standard error is ln(2) / sqrt(15).
        assert_eq!(compute_interval(&[1.0, 4.0].repeat(8), 1.0), "1.37 2.93");
    }
}
