//! Compares a workload's floating-point results with a reference.

/// Results with a larger error are incorrect. Reordered summation stays far below this limit.
pub const MAX_RELATIVE_ERROR: f64 = 1e-9;

/// Returns `max |actual - expected| / max(1, max |expected|)`, or infinity if any value is NaN.
pub fn compute_relative_error(actual: &[f64], expected: &[f64]) -> f64 {
    let scale = expected.iter().fold(1.0, |max, value| value.abs().max(max));
    let error = |(actual, expected): (&f64, &f64)| match (actual - expected).abs() / scale {
        error if error.is_nan() => f64::INFINITY,
        error => error,
    };
    actual.iter().zip(expected).map(error).fold(0.0, f64::max)
}
