//! Makes enums of the lower layers usable as flag values.

use clap::ValueEnum;
use clap::builder::PossibleValue;
use strum::VariantArray;

use crate::collectives::table::Objective;
use crate::model::fit::Condition;

impl ValueEnum for Objective {
    fn value_variants<'a>() -> &'a [Self] {
        Self::VARIANTS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(<&str>::from(self)).help(match self {
            Self::Latency => "Last finish minus last arrival",
            Self::Elapsed => "Mean time in the call over all ranks",
            Self::Energy => "Energy of one call, summed over all nodes",
            Self::EnergyDelay => "Energy times latency",
        }))
    }
}

impl ValueEnum for Condition {
    fn value_variants<'a>() -> &'a [Self] {
        Self::VARIANTS
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(<&str>::from(self)))
    }
}
