//! Makes the timed call through the MPI library, the engine, a table or the arrival predictor.

use anyhow::Result;

use crate::collectives::algorithms::Algorithm;
use crate::harness::backend::ForcedAlgorithmGuard;
use crate::runtime::Tuned;
use crate::runtime::engine::{Engine, LibraryCall, Operation, Plan};
use crate::runtime::predict::ArrivalPredictor;

/// Calls one algorithm for the duration of a batch. It may force an algorithm in the MPI library,
/// so do not call any other library collective while it exists.
pub trait CollectiveCaller {
    /// Whether it predicts arrivals, and so needs progress hints from a compute phase.
    fn predicts_arrivals(&self) -> bool {
        false
    }

    /// Reports the start of the compute phase.
    fn mark_phase_start(&mut self) -> Result<()> {
        Ok(())
    }

    /// Reports that half of the compute phase is complete.
    fn mark_phase_midpoint(&mut self) -> Result<()> {
        Ok(())
    }

    /// The timed region.
    fn call(&mut self, input: &[u8], output: &mut [u8]) -> Result<()>;
}

pub struct MpiCaller<'a> {
    pub call: LibraryCall<'a>,
    /// Whether to call `MPI_X`, which a preloaded library replaces, instead of `PMPI_X`.
    pub is_interposed: bool,
    pub _guard: ForcedAlgorithmGuard<'a>,
}

impl CollectiveCaller for MpiCaller<'_> {
    fn call(&mut self, input: &[u8], output: &mut [u8]) -> Result<()> {
        match self.is_interposed {
            true => self.call.run_interposable(input, output),
            false => self.call.run(input, output),
        }
    }
}

pub struct EngineCaller<'a>(pub &'a mut Engine, pub &'a Plan);

impl CollectiveCaller for EngineCaller<'_> {
    fn call(&mut self, input: &[u8], output: &mut [u8]) -> Result<()> {
        self.0.run(self.1, input, output)
    }
}

pub struct TableCaller<'a, 'w> {
    pub tuned: &'a mut Tuned<'w>,
    pub operation: Operation,
    pub predicts_arrivals: bool,
}

impl CollectiveCaller for TableCaller<'_, '_> {
    fn predicts_arrivals(&self) -> bool {
        self.predicts_arrivals
    }

    fn mark_phase_start(&mut self) -> Result<()> {
        self.tuned.begin();
        Ok(self.tuned.prepare(&self.operation)?)
    }

    fn mark_phase_midpoint(&mut self) -> Result<()> {
        Ok(self.tuned.progress(0.5)?)
    }

    fn call(&mut self, input: &[u8], output: &mut [u8]) -> Result<()> {
        Ok(self.tuned.run(&self.operation, input, output)?)
    }
}

/// Uses the runtime's predictor, so the timing includes exchanging estimates and planning.
pub struct PredictiveCaller<'a> {
    pub predictor: &'a mut ArrivalPredictor,
    pub algorithm: &'a Algorithm,
    pub operation: Operation,
    pub balanced_caller: EngineCaller<'a>,
}

impl CollectiveCaller for PredictiveCaller<'_> {
    fn predicts_arrivals(&self) -> bool {
        true
    }

    fn mark_phase_start(&mut self) -> Result<()> {
        self.predictor.mark_phase_start();
        self.predictor
            .announce_call(self.algorithm, &self.operation);
        Ok(())
    }

    fn mark_phase_midpoint(&mut self) -> Result<()> {
        self.predictor.report_progress(0.5)
    }

    fn call(&mut self, input: &[u8], output: &mut [u8]) -> Result<()> {
        match (self.predictor).run(self.algorithm, &self.operation, input, output)? {
            true => Ok(()),
            false => self.balanced_caller.call(input, output),
        }
    }
}
