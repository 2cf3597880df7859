//! Hierarchical Bayesian linear regression over related algorithms.
//!
//! The hierarchy is root, algorithm class, family, parameter variant. Each node's weights are its
//! parent's plus an independent Gaussian term, so measuring one algorithm also informs related
//! ones. The posterior is exact: Gaussian belief propagation, with one upward and one downward
//! pass.

use std::collections::BTreeMap;

use nalgebra::{Cholesky, DMatrix, DVector};

use super::alpha_beta::AlgorithmClass;
use super::dataset::AlgorithmIndex;
use super::kernel::invert_lower_triangular;
use crate::collectives::algorithm_id::AlgorithmId;

/// Prior variances of log time at each level of the hierarchy.
pub const SHARED_VARIANCE: f64 = 1.5;
const CLASS_VARIANCE: f64 = 0.05;
const FAMILY_VARIANCE: f64 = 0.15;
const PARAMETER_VARIANCE: f64 = 0.05;

/// Prior variance of one algorithm relative to the root.
pub const ALGORITHM_VARIANCE: f64 = CLASS_VARIANCE + FAMILY_VARIANCE + PARAMETER_VARIANCE;

/// The tree of classes, families and algorithms. In `nodes`, a parent precedes its children.
pub struct AlgorithmHierarchy {
    nodes: Vec<HierarchyNode>,
    /// The node index of each algorithm.
    leaves: Vec<usize>,
}

struct HierarchyNode {
    parent: Option<usize>,
    variance: f64,
}

/// The Gaussian likelihood of a node's weights, in information (canonical) form.
pub struct InformationForm {
    precision: DMatrix<f64>,
    information_vector: DVector<f64>,
}

impl InformationForm {
    /// `features` has one column for each `(value, variance)` in `observations`.
    pub fn new(mut features: DMatrix<f64>, observations: &[(f64, f64)]) -> Self {
        let mut information_vector = DVector::zeros(features.nrows());
        for (mut column, &(value, variance)) in features.column_iter_mut().zip(observations) {
            information_vector.axpy(value / variance, &column, 1.0);
            column /= variance.sqrt();
        }
        let precision = &features * features.transpose();
        Self {
            precision,
            information_vector,
        }
    }
}

pub struct WeightPosterior {
    means: Vec<DVector<f64>>,
    /// For each node with observations in its subtree, R such that RᵀR is the node's covariance
    /// conditional on its parent.
    covariance_factors: Vec<Option<DMatrix<f64>>>,
}

/// A factored posterior covariance of one algorithm's predictions. For each node from its leaf to
/// the root: the node index, and a matrix of loadings on independent standard normal variables,
/// with one column per cell.
pub type Loadings = Vec<(usize, DMatrix<f64>)>;

impl AlgorithmHierarchy {
    pub fn new(algorithms: &[AlgorithmId]) -> Self {
        let mut classes = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for (algorithm, name) in algorithms.iter().enumerate() {
            let family = name.family_name();
            // An unclassified family forms a separate class.
            let families = classes
                .entry(AlgorithmClass::from_family(family).ok_or(family))
                .or_default();
            families.entry(family).or_default().push(algorithm);
        }
        let mut tree = Self {
            nodes: vec![HierarchyNode {
                parent: None,
                variance: SHARED_VARIANCE,
            }],
            leaves: vec![0; algorithms.len()],
        };
        for families in classes.values() {
            let class = tree.add_child(0, CLASS_VARIANCE, false);
            for members in families.values() {
                let family = tree.add_child(class, FAMILY_VARIANCE, families.len() == 1);
                for &algorithm in members {
                    tree.leaves[algorithm] =
                        tree.add_child(family, PARAMETER_VARIANCE, members.len() == 1);
                }
            }
        }
        tree
    }

    /// Returns the child's node index. An only child is merged into its parent.
    fn add_child(&mut self, parent: usize, variance: f64, is_only_child: bool) -> usize {
        if is_only_child {
            self.nodes[parent].variance += variance;
            return parent;
        }
        self.nodes.push(HierarchyNode {
            parent: Some(parent),
            variance,
        });
        self.nodes.len() - 1
    }

    /// Computes the posterior weights. `get_likelihood` returns `None` for an unobserved algorithm.
    pub fn compute_posterior(
        &self,
        feature_count: usize,
        get_likelihood: impl Fn(AlgorithmIndex) -> Option<InformationForm>,
    ) -> WeightPosterior {
        let mut algorithm_by_node = vec![None; self.nodes.len()];
        for (algorithm, &leaf) in self.leaves.iter().enumerate() {
            algorithm_by_node[leaf] = Some(algorithm);
        }
        let mut child_messages = BTreeMap::<usize, InformationForm>::new();
        let mut means = vec![DVector::zeros(feature_count); self.nodes.len()];
        let mut covariance_factors = vec![None; self.nodes.len()];
        // Upward pass: condition each node on its subtree, and send the marginal to its parent.
        for (index, node) in self.nodes.iter().enumerate().rev() {
            let likelihood = algorithm_by_node[index]
                .map_or_else(|| child_messages.remove(&index), &get_likelihood);
            let Some(likelihood) = likelihood else {
                continue;
            };
            let prior_precision = DMatrix::identity(feature_count, feature_count) / node.variance;
            let factor = invert_lower_triangular(
                &Cholesky::new_unchecked(likelihood.precision + &prior_precision).unpack(),
            );
            let covariance = factor.transpose() * &factor;
            means[index] = &covariance * likelihood.information_vector;
            covariance_factors[index] = Some(factor);
            if let Some(parent) = node.parent {
                let sum = child_messages
                    .entry(parent)
                    .or_insert_with(|| InformationForm {
                        precision: DMatrix::zeros(feature_count, feature_count),
                        information_vector: DVector::zeros(feature_count),
                    });
                sum.precision += prior_precision - covariance / node.variance.powi(2);
                sum.information_vector += &means[index] / node.variance;
            }
        }
        // Downward pass: add the contribution of each parent's posterior mean.
        for (index, node) in self.nodes.iter().enumerate() {
            let Some(parent) = node.parent else { continue };
            let inherited = match &covariance_factors[index] {
                Some(factor) => factor.tr_mul(&(factor * &means[parent])) / node.variance,
                None => means[parent].clone(),
            };
            means[index] += inherited;
        }
        WeightPosterior {
            means,
            covariance_factors,
        }
    }

    pub fn get_weights<'a>(
        &self,
        posterior: &'a WeightPosterior,
        algorithm: AlgorithmIndex,
    ) -> &'a DVector<f64> {
        &posterior.means[self.leaves[algorithm]]
    }

    /// Computes the loadings of `algorithm` for the cells in the columns of `features`.
    pub fn compute_loadings(
        &self,
        posterior: &WeightPosterior,
        algorithm: AlgorithmIndex,
        features: &DMatrix<f64>,
    ) -> Loadings {
        let mut features = features.clone();
        let path = std::iter::successors(Some(self.leaves[algorithm]), |&index| {
            self.nodes[index].parent
        });
        let compute_node_loadings = |index: usize| {
            let node = &self.nodes[index];
            let Some(factor) = &posterior.covariance_factors[index] else {
                return (index, &features * node.variance.sqrt());
            };
            let loadings = factor * &features;
            if node.parent.is_some() {
                features = factor.transpose() * &loadings / node.variance;
            }
            (index, loadings)
        };
        path.map(compute_node_loadings).collect()
    }
}

/// Returns the covariance of two predictions, each given as loadings and a column index. Only
/// common ancestors contribute.
pub fn compute_covariance(
    (a, column_a): (&Loadings, usize),
    (b, column_b): (&Loadings, usize),
) -> f64 {
    let common_ancestors = (a.iter().rev().zip(b.iter().rev())).take_while(|(a, b)| a.0 == b.0);
    common_ancestors
        .map(|(a, b)| a.1.column(column_a).dot(&b.1.column(column_b)))
        .sum()
}

pub fn compute_difference_variance(a: (&Loadings, usize), b: (&Loadings, usize)) -> f64 {
    (compute_covariance(a, a) + compute_covariance(b, b) - 2.0 * compute_covariance(a, b)).max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With one constant feature, the regression is a Gaussian process over the algorithms.
    #[test]
    fn compute_posterior_matches_direct_conditioning() {
        let names = [
            "default",
            "ring",
            "ring:segment=8KiB",
            "openmpi/ring",
            "swing",
        ];
        let prior = DMatrix::from_fn(5, 5, |a, b| {
            let indicator =
                |members: &[usize]| f64::from(members.contains(&a) && members.contains(&b));
            let identity = f64::from(a == b);
            SHARED_VARIANCE
                + CLASS_VARIANCE * identity.max(indicator(&[1, 2, 3]))
                + FAMILY_VARIANCE * identity.max(indicator(&[1, 2]))
                + PARAMETER_VARIANCE * identity
        });
        let (observed, values, noise) = ([0, 1, 3], [0.4, -1.0, 0.3], 0.01);
        let cross = prior.select_columns(&observed);
        let kalman_gain = &cross
            * (cross.select_rows(&observed) + DMatrix::identity(3, 3) * noise)
                .try_inverse()
                .unwrap();
        let means = &kalman_gain * DVector::from_row_slice(&values);
        let covariances = prior - kalman_gain * cross.transpose();

        let one = DMatrix::repeat(1, 1, 1.0);
        let hierarchy = AlgorithmHierarchy::new(&names.map(AlgorithmId::from));
        let posterior = hierarchy.compute_posterior(1, |algorithm| {
            let index = observed
                .iter()
                .position(|&observed| observed == algorithm)?;
            Some(InformationForm::new(one.clone(), &[(values[index], noise)]))
        });
        let loadings = |algorithm| hierarchy.compute_loadings(&posterior, algorithm, &one);
        for a in 0..5 {
            assert!((hierarchy.get_weights(&posterior, a)[0] - means[a]).abs() < 1e-9);
            for b in 0..5 {
                let actual = compute_covariance((&loadings(a), 0), (&loadings(b), 0));
                assert!((actual - covariances[(a, b)]).abs() < 1e-9, "{a}, {b}");
            }
        }
    }
}
