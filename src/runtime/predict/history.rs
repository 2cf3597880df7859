//! Predicts arrival delays by detecting a period in those of earlier calls. It uses only integer
//! arithmetic, so ranks with the same history compute the same prediction.

use std::collections::VecDeque;

/// Periodic patterns are common: one late call in every few, or a task that rotates among ranks.
const MAX_PERIOD: usize = 8;
const MIN_COMPARISONS: usize = 4;
/// The number of calls needed to detect the longest period.
pub const HISTORY_DEPTH: usize = 2 * MAX_PERIOD;

/// The per-rank delays of the latest calls of one class, newest first.
#[derive(Default)]
pub struct DelayHistory(VecDeque<Vec<i64>>);

impl DelayHistory {
    pub fn push(&mut self, delays: Vec<i64>) {
        self.0.truncate(HISTORY_DEPTH - 1);
        self.0.push_front(delays);
    }

    /// The next call's delays, if the history is periodic.
    pub fn forecast(&self) -> Option<&[i64]> {
        let period = (1..=MAX_PERIOD).find(|&period| self.has_period(period))?;
        Some(&self.0[period - 1])
    }

    /// Whether `period` would have predicted the latest calls to within a third of their skew.
    fn has_period(&self, period: usize) -> bool {
        let comparisons = self.0.iter().zip(self.0.iter().skip(period));
        let comparisons = comparisons.take(period.max(MIN_COMPARISONS));
        if comparisons.len() < period {
            return false;
        }
        let (mut error, mut skew) = (0, 0);
        for (actual, predicted) in comparisons {
            let errors = actual.iter().zip(predicted).map(|(a, b)| (a - b).abs());
            error += errors.max().unwrap_or(0);
            skew += actual.iter().max().unwrap_or(&0);
        }
        3 * error < skew
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    /// Counts correct and incorrect predictions. A late rank of 8 means that no rank is late.
    fn count_predictions(late_ranks: impl Iterator<Item = usize>) -> (usize, usize) {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut history = DelayHistory::default();
        let (mut correct_count, mut incorrect_count) = (0, 0);
        for late_rank in late_ranks {
            let delay = |rank| 1000 * i64::from(rank == late_rank) + rng.random_range(0..50);
            match history
                .forecast()
                .map(|delays| delays.iter().position(|&delay| delay > 500))
            {
                Some(predicted) if predicted.unwrap_or(8) == late_rank => correct_count += 1,
                Some(_) => incorrect_count += 1,
                None => {}
            }
            history.push((0..8).map(delay).collect());
        }
        (correct_count, incorrect_count)
    }

    #[test]
    fn history_predicts_a_constant_straggler_from_the_third_call() {
        assert_eq!(count_predictions([5; 50].into_iter()), (48, 0));
    }

    #[test]
    fn history_detects_periodic_stragglers() {
        assert_eq!(
            count_predictions((0..8).cycle().take(100)),
            (100 - HISTORY_DEPTH, 0)
        );
        assert_eq!(
            count_predictions([3, 8, 8].into_iter().cycle().take(99)),
            (93, 0)
        );
    }

    #[test]
    fn history_rarely_predicts_random_stragglers() {
        let mut rng = ChaCha8Rng::seed_from_u64(2);
        let (correct_count, incorrect_count) =
            count_predictions((0..1000).map(|_| rng.random_range(0..8)));
        assert!(
            correct_count + incorrect_count < 50,
            "{correct_count} + {incorrect_count}"
        );
    }
}
