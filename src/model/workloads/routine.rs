//! Describes the BLAS routines: operands, data layouts, and minimum operation counts.

use std::fmt;

use anyhow::{Context, Result};
use strum::{Display, IntoStaticStr, VariantArray};

use super::ELEMENT_BYTES;
use crate::util::suggest;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum BlasRoutine {
    Daxpy,
    Ddot,
    Dnrm2,
    Dscal,
    Dgemv,
    Dger,
    Dsymv,
    Dtrsv,
    Dgemm,
    Dsyrk,
    Dtrsm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlasOperand {
    Unused,
    Vector,
    /// A triangular or symmetric matrix in full storage, of which half is accessed.
    Triangle,
    Square,
}

/// The floating-point operations and compulsory memory traffic of one call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OperationCounts {
    pub flops: f64,
    pub bytes_read: f64,
    pub bytes_written: f64,
}

/// The memory layout of a routine's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DataLayout {
    /// One of [`BlasRoutine::forms`].
    pub form: &'static str,
    /// Leading dimension minus matrix order.
    pub padding: usize,
}

impl BlasRoutine {
    /// The `d` prefix is optional.
    pub fn from_name(name: &str) -> Result<Self> {
        suggest::parse_enum_variant("routine", &format!("d{}", name.trim()))
            .or_else(|_| suggest::parse_enum_variant("routine", name))
    }

    pub fn level(self) -> usize {
        match self {
            Self::Daxpy | Self::Ddot | Self::Dnrm2 | Self::Dscal => 1,
            Self::Dgemv | Self::Dger | Self::Dsymv | Self::Dtrsv => 2,
            Self::Dgemm | Self::Dsyrk | Self::Dtrsm => 3,
        }
    }

    /// Returns operands A, B and C. Only C is written.
    pub fn operands(self) -> [BlasOperand; 3] {
        use BlasOperand::*;
        match self {
            Self::Daxpy | Self::Ddot => [Unused, Vector, Vector],
            Self::Dnrm2 | Self::Dscal => [Unused, Unused, Vector],
            Self::Dgemv => [Square, Vector, Vector],
            Self::Dger => [Vector, Vector, Square],
            Self::Dsymv => [Triangle, Vector, Vector],
            Self::Dtrsv => [Triangle, Unused, Vector],
            Self::Dgemm => [Square, Square, Square],
            Self::Dsyrk => [Square, Unused, Triangle],
            Self::Dtrsm => [Triangle, Unused, Square],
        }
    }

    /// The variants of the routine: which inputs are transposed, or which triangle is stored.
    pub fn forms(self) -> &'static [&'static str] {
        match self {
            Self::Dgemm => &["nn", "nt", "tn", "tt"],
            Self::Dgemv | Self::Dtrsv | Self::Dsyrk | Self::Dtrsm => &["n", "t"],
            Self::Dsymv => &["lower", "upper"],
            _ => &["plain"],
        }
    }

    pub fn count_operations(self, size: usize) -> OperationCounts {
        let n = size as f64;
        let element_counts = self.operands().map(|operand| match operand {
            BlasOperand::Unused => 0.0,
            BlasOperand::Vector => n,
            BlasOperand::Triangle => n * (n + 1.0) / 2.0,
            BlasOperand::Square => n * n,
        });
        let has_output = !matches!(self, Self::Ddot | Self::Dnrm2);
        OperationCounts {
            flops: match self {
                Self::Dscal => n,
                Self::Daxpy | Self::Ddot | Self::Dnrm2 => 2.0 * n,
                Self::Dtrsv => n * n,
                Self::Dgemv | Self::Dger | Self::Dsymv => 2.0 * n * n,
                Self::Dtrsm => n * n * n,
                Self::Dsyrk => n * n * (n + 1.0),
                Self::Dgemm => 2.0 * n * n * n,
            },
            bytes_read: element_counts.iter().sum::<f64>() * ELEMENT_BYTES as f64,
            bytes_written: f64::from(has_output) * element_counts[2] * ELEMENT_BYTES as f64,
        }
    }
}

impl DataLayout {
    /// Neither transposed nor padded.
    pub fn default_for(routine: BlasRoutine) -> Self {
        Self {
            form: routine.forms()[0],
            padding: 0,
        }
    }

    pub fn parse(routine: BlasRoutine, text: &str) -> Result<Self> {
        let (form, padding) = text.split_once(":pad=").unwrap_or((text, "0"));
        let form = routine.forms().iter().find(|&&candidate| candidate == form);
        let (&form, padding) = (form.zip(padding.parse().ok()))
            .with_context(|| format!("`{text}` is not a data layout of {routine}"))?;
        Ok(Self { form, padding })
    }
}

impl fmt::Display for DataLayout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.padding {
            0 => f.write_str(self.form),
            padding => write!(f, "{}:pad={padding}", self.form),
        }
    }
}
