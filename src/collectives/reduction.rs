//! The datatypes and reduction operators that the engine implements.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{Display, VariantArray};

use crate::util::suggest;

/// The in-memory type of a reduced element.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, VariantArray, Serialize, Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Datatype {
    Int8,
    Int16,
    Int32,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    #[default]
    Float,
    Double,
}

impl Datatype {
    pub fn size_bytes(self) -> usize {
        match self {
            Self::Int8 | Self::Uint8 => 1,
            Self::Int16 | Self::Uint16 => 2,
            Self::Int32 | Self::Uint32 | Self::Float => 4,
            Self::Int64 | Self::Uint64 | Self::Double => 8,
        }
    }

    pub fn is_floating_point(self) -> bool {
        matches!(self, Self::Float | Self::Double)
    }
}

/// A predefined, commutative MPI operator.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Display, VariantArray, Serialize, Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Op {
    #[default]
    Sum,
    Prod,
    Min,
    Max,
    Land,
    Lor,
    Lxor,
    Band,
    Bor,
    Bxor,
}

impl Op {
    /// Whether the MPI standard defines this operator for `datatype`.
    pub fn supports_datatype(self, datatype: Datatype) -> bool {
        !datatype.is_floating_point()
            || matches!(self, Self::Sum | Self::Prod | Self::Min | Self::Max)
    }
}

const UNSUPPORTED_OPS: &str = "minloc maxloc replace no_op";
const UNSUPPORTED_DATATYPES: &str = "long_double complex double_complex c_complex c_float_complex \
    c_double_complex c_long_double_complex c_bool logical byte packed 2int 2integer 2real \
    2double_precision short_int long_int float_int double_int long_double_int";

/// `unsupported` is a space-separated list of the names that MPI defines and `T` lacks.
fn parse_name<T: VariantArray + std::fmt::Display + Copy>(
    kind: &str,
    name: &str,
    unsupported: &str,
) -> anyhow::Result<T> {
    let lowercase = name.trim().to_lowercase();
    let unprefixed = lowercase.trim_start_matches("mpi_");
    if unsupported.split(' ').any(|known| known == unprefixed) {
        return Err(suggest::make_unsupported_error(kind, name, T::VARIANTS));
    }
    suggest::parse_enum_variant(kind, name)
}

impl FromStr for Datatype {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        parse_name("datatype", name, UNSUPPORTED_DATATYPES)
    }
}

impl FromStr for Op {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        parse_name("operator", name, UNSUPPORTED_OPS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_distinguishes_unsupported_names_from_typos() {
        for (error, expected) in [
            ("minloc".parse::<Op>().err(), "`minloc` is not supported"),
            ("MPI_MAXLOC".parse::<Op>().err(), "is not supported"),
            ("long_double".parse::<Datatype>().err(), "is not supported"),
            ("prodd".parse::<Op>().err(), "did you mean `prod`"),
        ] {
            assert!(error.unwrap().to_string().contains(expected), "{expected}");
        }
    }
}
