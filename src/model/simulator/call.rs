//! Converts a result cell to the collective call to simulate.

use anyhow::{Result, ensure};

use super::{MachineModel, select_default_algorithm};
use crate::collectives::algorithm_id::{AlgorithmId, DEFAULT};
use crate::collectives::algorithms::Algorithm;
use crate::collectives::collective::Collective;
use crate::collectives::layout::Layout;
use crate::collectives::reduction::Datatype;
use crate::collectives::schedule::Call;
use crate::model::results::Cell;

/// Limits a call's buffers so that span addresses fit in 64 bits.
const MAX_BUFFER_BYTES: u64 = 1 << 53;

/// A call rooted at rank 0, with consecutive ranks on each node.
pub struct SimulatedCall {
    collective: Collective,
    layout: Layout,
    element_count: usize,
    element_bytes: usize,
}

impl SimulatedCall {
    pub fn new(cell: &Cell, model: &MachineModel) -> Result<Self> {
        model.check_layout(cell.layout)?;
        ensure!(
            cell.bytes.saturating_mul(cell.layout.rank_count.into()) <= MAX_BUFFER_BYTES,
            "the message size times the rank count exceeds the simulator's limit of 8 PiB"
        );
        let collective = cell.subject.to_collective()?;
        let element_bytes = match cell.datatype.as_str() {
            _ if !collective.is_reduction() => 1,
            "" => Datatype::default().size_bytes(),
            name => name.parse::<Datatype>()?.size_bytes(),
        };
        Ok(Self {
            collective,
            layout: Layout::from_block_mapping(cell.layout),
            element_count: (cell.bytes as usize).div_ceil(element_bytes),
            element_bytes,
        })
    }

    pub fn as_call(&self) -> Call<'_> {
        Call {
            element_bytes: self.element_bytes,
            ..Call::new(self.collective, &self.layout, self.element_count)
        }
    }

    /// Parses `name`, resolving `default` with [`select_default_algorithm`].
    pub fn resolve_algorithm(&self, name: &AlgorithmId) -> Result<Algorithm> {
        ensure!(
            name.provider().is_none(),
            "a simulated site has no MPI library to run `{name}`"
        );
        match name.as_str() {
            DEFAULT => select_default_algorithm(&self.as_call()),
            _ => Algorithm::parse(self.collective, name),
        }
    }
}
