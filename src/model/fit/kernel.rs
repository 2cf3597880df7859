//! The Gaussian process kernel over cells, and its low-rank (Nyström) feature approximation.

use nalgebra::{DMatrix, DVector};

use super::alpha_beta::CollectiveTraits;
use crate::collectives::layout::LayoutSize;

/// Added to a size before taking its logarithm, because sizes up to a cache line perform alike.
const SIZE_OFFSET_BYTES: f64 = 64.0;

/// Length scales of the two Matérn components, in log2 units of size or rank count.
const LONG_LENGTH_SCALE: f64 = 10.0;
const SHORT_LENGTH_SCALE: f64 = 2.75;

/// The distance between single-node and multi-node layouts, in log2 units.
const MULTI_NODE_DISTANCE: f64 = 2.0;

/// The fractions of the variance due to a power-of-two rank count, and to the individual cell.
const POWER_OF_TWO_VARIANCE: f64 = 0.08;
const NUGGET_VARIANCE: f64 = 0.02;

/// Bounds the cost of the pivoted Cholesky factorization.
const MAX_PIVOT_CANDIDATES: usize = 1024;

/// A cell's coordinates in the kernel's input space, in log2 units.
#[derive(Clone, Copy, PartialEq)]
pub struct FeaturePoint {
    log_nodes: f64,
    log_ranks_per_node: f64,
    network: f64,
    is_power_of_two: bool,
    log_bytes: f64,
    log_dual_bytes: f64,
}

impl FeaturePoint {
    pub fn new(traits: CollectiveTraits, layout: LayoutSize, bytes: u64) -> Self {
        let log_nodes = f64::from(layout.node_count).log2();
        Self {
            log_nodes,
            log_ranks_per_node: f64::from(layout.rank_count).log2() - log_nodes,
            network: if layout.node_count > 1 {
                MULTI_NODE_DISTANCE
            } else {
                0.0
            },
            is_power_of_two: layout.rank_count.is_power_of_two(),
            log_bytes: (bytes as f64 + SIZE_OFFSET_BYTES).log2(),
            log_dual_bytes: (traits.compute_dual_bytes(layout, bytes) + SIZE_OFFSET_BYTES).log2(),
        }
    }

    /// Evaluates the kernel: a layout kernel times a size kernel, plus power-of-two and nugget
    /// terms. The variance is 1.
    fn compute_covariance(&self, other: &Self) -> f64 {
        let layout_distance = ((self.log_nodes - other.log_nodes).powi(2)
            + (self.log_ranks_per_node - other.log_ranks_per_node).powi(2)
            + (self.network - other.network).powi(2))
        .sqrt();
        let layout_term = 0.2
            + 0.5 * evaluate_matern(layout_distance / LONG_LENGTH_SCALE)
            + 0.28 * evaluate_matern(layout_distance / SHORT_LENGTH_SCALE)
            + 0.02 * f64::from(layout_distance == 0.0);

        let (size_distance, dual_distance) = (
            self.log_bytes - other.log_bytes,
            self.log_dual_bytes - other.log_dual_bytes,
        );
        let long_size_term = evaluate_matern(size_distance / LONG_LENGTH_SCALE);
        let size_term = 0.1
            + 0.45 * long_size_term
            + 0.2 * evaluate_matern(size_distance / SHORT_LENGTH_SCALE)
            + 0.2 * evaluate_matern(dual_distance / LONG_LENGTH_SCALE)
            + 0.05 * evaluate_matern(dual_distance / SHORT_LENGTH_SCALE);

        (1.0 - POWER_OF_TWO_VARIANCE - NUGGET_VARIANCE) * layout_term * size_term
            + POWER_OF_TWO_VARIANCE
                * f64::from(self.is_power_of_two == other.is_power_of_two)
                * long_size_term
            + NUGGET_VARIANCE * f64::from(self == other)
    }
}

/// The Matérn 3/2 correlation function, which allows sharper bends than a squared exponential.
fn evaluate_matern(distance: f64) -> f64 {
    let scaled = distance.abs() * 3f64.sqrt();
    (1.0 + scaled) * (-scaled).exp()
}

/// Inducing points chosen by pivoted Cholesky factorization. The dot product of two cells' features
/// approximates their covariance, and is exact if either cell is a pivot.
pub struct FeatureBasis {
    pivots: Vec<FeaturePoint>,
    /// The inverse of the Cholesky factor of the pivots' covariance matrix.
    whitening: DMatrix<f64>,
}

impl FeatureBasis {
    pub fn new(points: &[FeaturePoint], max_feature_count: usize) -> Self {
        let points: Vec<_> = subsample_evenly(points, MAX_PIVOT_CANDIDATES).collect();
        let rank = max_feature_count.min(points.len());
        let mut factor = DMatrix::zeros(points.len(), rank);
        let mut residual_variances = DVector::<f64>::repeat(points.len(), 1.0);
        let mut pivot_indices = Vec::new();
        for feature in 0..rank {
            let (pivot, variance) = residual_variances.argmax();
            // Only a duplicate of a pivot has a residual variance below the nugget.
            if variance < NUGGET_VARIANCE / 2.0 {
                break;
            }
            let mut column = DVector::from_fn(points.len(), |index, _| {
                points[index].compute_covariance(points[pivot])
            });
            let previous_columns = factor.columns(0, feature);
            column.gemv(
                -1.0,
                &previous_columns,
                &previous_columns.row(pivot).transpose(),
                1.0,
            );
            column /= variance.sqrt();
            residual_variances -= column.component_mul(&column);
            factor.set_column(feature, &column);
            pivot_indices.push(pivot);
        }
        let lower = factor
            .select_rows(&pivot_indices)
            .columns(0, pivot_indices.len())
            .lower_triangle();
        Self {
            pivots: pivot_indices
                .into_iter()
                .map(|index| *points[index])
                .collect(),
            whitening: invert_lower_triangular(&lower),
        }
    }

    pub fn feature_count(&self) -> usize {
        self.pivots.len()
    }

    /// Returns a matrix with one column of features for each of `points`.
    pub fn compute_features(&self, points: &[FeaturePoint]) -> DMatrix<f64> {
        let covariance =
            |pivot: usize, index: usize| self.pivots[pivot].compute_covariance(&points[index]);
        &self.whitening * DMatrix::from_fn(self.feature_count(), points.len(), covariance)
    }
}

/// Inverts a lower triangular matrix with a positive diagonal.
pub fn invert_lower_triangular(lower: &DMatrix<f64>) -> DMatrix<f64> {
    let size = lower.nrows();
    let mut inverse = DMatrix::identity(size, size);
    for index in 0..size {
        // The inverse is lower triangular too, which saves two thirds of the work.
        let remaining_count = size - index;
        let mut column = inverse.view_mut((index, index), (remaining_count, 1));
        lower
            .view((index, index), (remaining_count, remaining_count))
            .solve_lower_triangular_unchecked_mut(&mut column);
    }
    inverse
}

/// Yields about `target_count` of the `items`. A golden-ratio (low-discrepancy) sequence spreads
/// them evenly without aliasing with a regular grid.
pub fn subsample_evenly<T>(items: &[T], target_count: usize) -> impl Iterator<Item = &T> {
    const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
    let fraction = target_count as f64 / items.len() as f64;
    let indexed = items.iter().enumerate();
    indexed.filter_map(move |(index, item)| {
        ((index as f64 * GOLDEN_RATIO).fract() < fraction).then_some(item)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn feature_dot_products_reproduce_kernel() {
        let make_point = |(nodes, bytes)| {
            FeaturePoint::new(
                CollectiveTraits::from_name("bcast"),
                LayoutSize::uniform(nodes, 2),
                bytes,
            )
        };
        let points = [(1, 8), (4, 8), (6, 4096), (4, 1 << 20), (4, 8)].map(make_point);
        let basis = FeatureBasis::new(&points, 10);
        assert_eq!(basis.feature_count(), 4);
        let features = basis.compute_features(&points);
        let expected = DMatrix::from_fn(5, 5, |a, b| points[a].compute_covariance(&points[b]));
        assert!((features.transpose() * features - expected).amax() < 1e-9);
    }
}
