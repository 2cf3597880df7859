//! Creates a communicator's predictor when an arrival-aware algorithm is first selected.

use anyhow::Result;
use mpi::ffi::MPI_Comm;

use super::{ArrivalPredictor, check_fraction};
use crate::runtime::engine::Operation;

enum PredictorState {
    NotStarted(MPI_Comm),
    Running(Box<ArrivalPredictor>),
    Stopped,
}

pub struct LazyPredictor {
    state: PredictorState,
    pub predicted_call_count: u64,
}

impl LazyPredictor {
    /// # Safety
    /// `comm` is an intra-communicator that is valid whenever the result is used.
    pub unsafe fn new(comm: MPI_Comm) -> Self {
        Self {
            state: PredictorState::NotStarted(comm),
            predicted_call_count: 0,
        }
    }

    pub fn get_if_running(&mut self) -> Option<&mut ArrivalPredictor> {
        match &mut self.state {
            PredictorState::Running(predictor) => Some(predictor),
            _ => None,
        }
    }

    /// As [`ArrivalPredictor::skip_if_paused`].
    #[inline]
    pub fn skip_if_paused(&mut self, operation: &Operation) -> bool {
        match &mut self.state {
            PredictorState::NotStarted(_) => false,
            PredictorState::Running(predictor) => predictor.skip_if_paused(operation),
            PredictorState::Stopped => true,
        }
    }

    /// Collective: passes the predictor to `run`, and returns whether the call was made. If the
    /// predictor has not been started, this only starts it. A failure to start is reported once, on
    /// all ranks.
    #[inline]
    pub fn try_run(
        &mut self,
        operation: &Operation,
        run: impl FnOnce(&mut ArrivalPredictor) -> Result<bool>,
    ) -> Result<bool> {
        if self.skip_if_paused(operation) {
            return Ok(false);
        }
        let has_run = self.get_if_running().map_or(Ok(false), run)?;
        self.predicted_call_count += u64::from(has_run);
        self.start()?;
        Ok(has_run)
    }

    /// Collective on the first call. Later calls do nothing.
    pub fn start(&mut self) -> Result<()> {
        if let PredictorState::NotStarted(comm) = self.state {
            self.state = PredictorState::Stopped;
            // SAFETY: guaranteed by the caller of `new`.
            self.state =
                PredictorState::Running(Box::new(unsafe { ArrivalPredictor::from_raw(comm) }?));
        }
        Ok(())
    }

    pub fn mark_phase_start(&mut self) {
        if let Some(predictor) = self.get_if_running() {
            predictor.mark_phase_start();
        }
    }

    pub fn report_progress(&mut self, fraction: f64) -> Result<()> {
        match self.get_if_running() {
            Some(predictor) => predictor.report_progress(fraction),
            None => check_fraction(fraction),
        }
    }

    /// Stops prediction, and returns the predictor for the caller to close.
    pub fn take_predictor(&mut self) -> Option<Box<ArrivalPredictor>> {
        match std::mem::replace(&mut self.state, PredictorState::Stopped) {
            PredictorState::Running(predictor) => Some(predictor),
            _ => None,
        }
    }
}
