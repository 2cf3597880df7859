//! Calls a BLAS routine through the Fortran interface and validates its result.

use std::ffi::c_void;
use std::mem::transmute;

use anyhow::{Context, Result};

use super::BlasLibrary;
use super::matrix::{Matrix, MatrixView, generate_random_blocks};
use crate::harness::measure::compute_relative_error;
use crate::model::workloads::{BlasRoutine, DataLayout};

/// The value used in factorization updates. Repeated scaling by -1 never overflows or underflows.
const ALPHA: f64 = -1.0;

pub struct BlasCall {
    function: *const c_void,
    routine: BlasRoutine,
    size: usize,
    data_layout: DataLayout,
    operands: [Matrix; 3],
}

/// Calls `function` by the Fortran convention: every argument by reference, followed by the hidden
/// lengths of the character arguments.
macro_rules! fortran {
    (@address $argument:expr) => { *const c_void };
    (@length $length:expr) => { usize };
    ($function:expr, $result:ty, ($($argument:expr),*) $(, $length:expr)*) => {
        transmute::<
            *const c_void,
            unsafe extern "C" fn(
                $(fortran!(@address $argument),)* $(fortran!(@length $length),)*
            ) -> $result,
        >($function)($($argument.cast(),)* $($length,)*)
    };
}

impl BlasCall {
    pub fn new(
        blas: &BlasLibrary,
        routine: BlasRoutine,
        size: usize,
        data_layout: DataLayout,
    ) -> Result<Self> {
        // SAFETY: the symbol is read as an untyped address; `run` casts it to its signature.
        let function = unsafe { blas.find_symbol::<*const c_void>(&format!("{routine}_")) }
            .with_context(|| format!("{} has no {routine}_", blas.description))?;
        let create_operand = |index: usize| {
            Matrix::new(
                routine.operands()[index],
                size,
                size + data_layout.padding,
                index as u64,
            )
        };
        let mut operands: [Matrix; 3] = std::array::from_fn(create_operand);
        if matches!(routine, BlasRoutine::Dtrsv | BlasRoutine::Dtrsm) {
            operands[0].make_near_identity();
        }
        Ok(Self {
            function,
            routine,
            size,
            data_layout,
            operands,
        })
    }

    /// Calls the routine `call_count` times. Returns the last result of ddot or dnrm2, otherwise 0.
    pub fn run(&mut self, call_count: u64) -> f64 {
        // On a little-endian machine, a pointer to `i64` works for both LP64 and ILP64 libraries.
        let integers =
            [self.size, self.size + self.data_layout.padding, 1].map(|value| value as i64);
        let [n, ld, inc] = integers.each_ref().map(std::ptr::from_ref);
        let [alpha, one] = [&ALPHA, &1.0].map(std::ptr::from_ref);
        // `form` holds the TRANS characters, or starts with the UPLO character.
        let form = self.data_layout.form.as_bytes();
        let [flag_a, flag_b, l, non_unit] =
            [&form[0], &form[form.len() - 1], &b'L', &b'N'].map(std::ptr::from_ref);
        let [a, b, c] = (self.operands.each_mut()).map(|matrix| matrix.elements_mut().as_mut_ptr());
        let (f, mut result) = (self.function, 0.0);
        for _ in 0..call_count {
            // SAFETY: the signatures are those of the reference BLAS, and each operand has the size
            // that `BlasRoutine::operands` specifies.
            unsafe {
                match self.routine {
                    BlasRoutine::Daxpy => fortran!(f, (), (n, alpha, b, inc, c, inc)),
                    BlasRoutine::Ddot => result = fortran!(f, f64, (n, b, inc, c, inc)),
                    BlasRoutine::Dnrm2 => result = fortran!(f, f64, (n, c, inc)),
                    BlasRoutine::Dscal => fortran!(f, (), (n, alpha, c, inc)),
                    BlasRoutine::Dgemv => {
                        fortran!(f, (), (flag_a, n, n, alpha, a, ld, b, inc, one, c, inc), 1)
                    }
                    BlasRoutine::Dger => fortran!(f, (), (n, n, alpha, a, inc, b, inc, c, ld)),
                    BlasRoutine::Dsymv => {
                        fortran!(f, (), (flag_a, n, alpha, a, ld, b, inc, one, c, inc), 1)
                    }
                    BlasRoutine::Dtrsv => {
                        fortran!(f, (), (l, flag_a, non_unit, n, a, ld, c, inc), 1, 1, 1)
                    }
                    BlasRoutine::Dgemm => fortran!(
                        f,
                        (),
                        (flag_a, flag_b, n, n, n, alpha, a, ld, b, ld, one, c, ld),
                        1,
                        1
                    ),
                    BlasRoutine::Dsyrk => {
                        fortran!(f, (), (l, flag_a, n, n, alpha, a, ld, one, c, ld), 1, 1)
                    }
                    BlasRoutine::Dtrsm => {
                        fortran!(
                            f,
                            (),
                            (l, l, flag_a, non_unit, n, n, one, a, ld, c, ld),
                            1,
                            1,
                            1,
                            1
                        )
                    }
                }
            }
        }
        result
    }

    /// Calls the routine once and returns its relative error against a naive implementation.
    pub fn measure_error(&mut self) -> f64 {
        let test_vector = generate_random_blocks(
            if self.routine.level() > 1 {
                self.size
            } else {
                0
            },
            3,
        );
        let test_vector: &[f64] = bytemuck::cast_slice(&test_vector);
        let mut expected = self.operands[2].project_to_vector(test_vector).into_owned();
        let result = self.run(1);

        let [a, b, c] = &self.operands;
        let actual = c.project_to_vector(test_vector);
        let transposed = self.data_layout.form.starts_with('t');
        let general = |transposed| MatrixView::General { transposed };
        let dot = |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
        let mut add = |factor: f64, terms: &[f64]| {
            (expected.iter_mut().zip(terms)).for_each(|(sum, term)| *sum += factor * term);
        };
        match self.routine {
            BlasRoutine::Ddot => {
                return compute_relative_error(&[result], &[dot(b.elements(), &actual)]);
            }
            BlasRoutine::Dnrm2 => {
                return compute_relative_error(&[result], &[dot(&actual, &actual).sqrt()]);
            }
            BlasRoutine::Dtrsv | BlasRoutine::Dtrsm => {
                return compute_relative_error(
                    &a.multiply_vector(MatrixView::Lower { transposed }, &actual),
                    &expected,
                );
            }
            BlasRoutine::Dscal => expected.iter_mut().for_each(|element| *element *= ALPHA),
            BlasRoutine::Daxpy => add(ALPHA, b.elements()),
            BlasRoutine::Dgemv => add(ALPHA, &a.multiply_vector(general(transposed), b.elements())),
            BlasRoutine::Dger => add(
                ALPHA * dot(&b.project_to_vector(test_vector), test_vector),
                a.elements(),
            ),
            BlasRoutine::Dsymv => {
                let upper = self.data_layout.form == "upper";
                add(
                    ALPHA,
                    &a.multiply_vector(MatrixView::Symmetric { upper }, b.elements()),
                );
            }
            BlasRoutine::Dgemm => {
                let right =
                    b.multiply_vector(general(self.data_layout.form.ends_with('t')), test_vector);
                add(ALPHA, &a.multiply_vector(general(transposed), &right));
            }
            BlasRoutine::Dsyrk => {
                let right = a.multiply_vector(general(!transposed), test_vector);
                add(ALPHA, &a.multiply_vector(general(transposed), &right));
            }
        }
        compute_relative_error(&actual, &expected)
    }
}
