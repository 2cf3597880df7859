//! BLAS operands, and the naive matrix-vector product used to validate a library's results.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};

use crate::model::workloads::BlasOperand;

const ELEMENTS_PER_CACHE_LINE: usize = 8;

/// Aligned so that no vector load crosses a cache line boundary.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct AlignedBlock([f64; ELEMENTS_PER_CACHE_LINE]);

/// Generates at least `element_count` pseudorandom values in [0, 1), determined by `seed`.
pub fn generate_random_blocks(element_count: usize, seed: u64) -> Vec<AlignedBlock> {
    const GOLDEN_RATIO_64: u64 = 0x9e37_79b9_7f4a_7c15;
    let generate_value = |index: usize| {
        let mixed = (index as u64 + 1 + (seed << 40)).wrapping_mul(GOLDEN_RATIO_64);
        ((mixed ^ (mixed >> 29)).wrapping_mul(GOLDEN_RATIO_64) >> 33) as f64 / (1u64 << 31) as f64
    };
    let generate_block = |block| {
        AlignedBlock(std::array::from_fn(|offset| {
            generate_value(block * ELEMENTS_PER_CACHE_LINE + offset)
        }))
    };
    (0..element_count.div_ceil(ELEMENTS_PER_CACHE_LINE))
        .map(generate_block)
        .collect()
}

/// How the stored elements are interpreted.
#[derive(Clone, Copy)]
pub enum MatrixView {
    General { transposed: bool },
    Lower { transposed: bool },
    Symmetric { upper: bool },
}

/// A vector, or a square matrix in column-major order.
pub struct Matrix {
    operand: BlasOperand,
    order: usize,
    leading_dimension: usize,
    blocks: Vec<AlignedBlock>,
}

impl Matrix {
    pub fn new(operand: BlasOperand, order: usize, leading_dimension: usize, seed: u64) -> Self {
        let element_count = match operand {
            BlasOperand::Unused => 0,
            BlasOperand::Vector => order,
            BlasOperand::Triangle | BlasOperand::Square => order * leading_dimension,
        };
        Self {
            operand,
            order,
            leading_dimension,
            blocks: generate_random_blocks(element_count, seed),
        }
    }

    pub fn elements(&self) -> &[f64] {
        bytemuck::cast_slice(&self.blocks)
    }

    pub fn elements_mut(&mut self) -> &mut [f64] {
        bytemuck::cast_slice_mut(&mut self.blocks)
    }

    /// Makes the matrix close enough to the identity that millions of in-place triangular solves
    /// neither overflow nor produce subnormals, which are slow.
    pub fn make_near_identity(&mut self) {
        let leading_dimension = self.leading_dimension;
        let elements = self.elements_mut();
        elements.iter_mut().for_each(|element| *element *= 1e-6);
        (elements.iter_mut().step_by(leading_dimension + 1)).for_each(|element| *element += 1.0);
    }

    pub fn multiply_vector(&self, view: MatrixView, vector: &[f64]) -> Vec<f64> {
        let mut product = vec![0.0; self.order];
        for column in 0..self.order {
            let rows = match view {
                MatrixView::General { .. } => 0..self.order,
                MatrixView::Symmetric { upper: true } => 0..column + 1,
                _ => column..self.order,
            };
            let elements = &self.elements()[column * self.leading_dimension..];
            for row in rows {
                let (as_stored, mirrored) = match view {
                    MatrixView::Symmetric { .. } => (true, row != column),
                    MatrixView::General { transposed } | MatrixView::Lower { transposed } => {
                        (!transposed, transposed)
                    }
                };
                if as_stored {
                    product[row] += elements[row] * vector[column];
                }
                if mirrored {
                    product[column] += elements[row] * vector[row];
                }
            }
        }
        product
    }

    /// Returns a vector operand unchanged, or a matrix operand times `test_vector`. This is
    /// Freivalds' algorithm: it checks a matrix product in O(n²).
    pub fn project_to_vector(&self, test_vector: &[f64]) -> Cow<'_, [f64]> {
        match self.operand {
            BlasOperand::Unused => Cow::Borrowed(&[]),
            BlasOperand::Vector => Cow::Borrowed(&self.elements()[..self.order]),
            BlasOperand::Triangle => self
                .multiply_vector(MatrixView::Symmetric { upper: false }, test_vector)
                .into(),
            BlasOperand::Square => (self
                .multiply_vector(MatrixView::General { transposed: false }, test_vector))
            .into(),
        }
    }
}
