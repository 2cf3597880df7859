//! Selects the algorithm for each call on one communicator, and compiles its plan.

use std::sync::{Arc, Once};

use anyhow::{Result, ensure};
use mpi::ffi::{self, MPI_Comm};
use strum::EnumCount;

use super::policy::{Policy, SizeRanking};
use super::predict::{self, LazyPredictor};
use crate::collectives::algorithms::{Algorithm, PlanningContext};
use crate::collectives::collective::Collective;
use crate::runtime::channel::Channel;
use crate::runtime::diagnostics::print_diagnostic;
use crate::runtime::engine::{Engine, Operation, Plan, gather_host_names, handles};

pub struct Selector {
    pub engine: Engine,
    pub predictor: LazyPredictor,
    reorders_floats: bool,
    rankings: [Vec<SizeRanking>; Collective::COUNT],
    context: PlanningContext,
}

/// A call's algorithm and its compiled plan.
#[derive(Clone)]
pub struct SelectedPlan {
    pub algorithm: Algorithm,
    pub plan: Arc<Plan>,
}

impl Selector {
    /// Collective. The ranks must have passed [`check_policy_consistency`].
    ///
    /// # Safety
    /// `comm` is an intra-communicator that is valid whenever the selector is used.
    pub unsafe fn new(comm: MPI_Comm, policy: &Policy) -> Result<Self> {
        warn_of_unknown_names(policy);
        // SAFETY: guaranteed by the caller.
        let engine = unsafe { Engine::from_raw(comm) }?;
        let layout_size = engine.layout().size();
        let mut rankings: [_; Collective::COUNT] =
            std::array::from_fn(|index| policy.build_rankings(Collective::ALL[index], layout_size));
        if engine.layout().rank_count() > predict::MAX_RANKS {
            (rankings.iter_mut().flatten()).for_each(|ranking| ranking.arrival_aware.clear());
        }
        let forests = policy.table().map_or(&[][..], |table| &table.forests);
        // SAFETY: guaranteed by the caller.
        let channel = (!forests.is_empty()).then(|| unsafe { Channel::from_raw(comm, true) });
        let hosts = channel.transpose()?.as_ref().map(gather_host_names);
        let context = PlanningContext {
            forest: hosts.and_then(|hosts| {
                forests
                    .iter()
                    .find_map(|forest| forest.map_to_ranks(&hosts))
            }),
            ..PlanningContext::default()
        };
        Ok(Self {
            engine,
            // SAFETY: guaranteed by the caller.
            predictor: unsafe { LazyPredictor::new(comm) },
            reorders_floats: policy.reorders_floats,
            rankings,
            context,
        })
    }

    /// Whether every call would go to the library.
    pub fn is_library_only(&self) -> bool {
        self.rankings.iter().flatten().all(SizeRanking::is_empty)
    }

    /// Whether the engine is ranked for any size of `collective`, with balanced arrivals.
    pub fn uses_engine_for(&self, collective: Collective) -> bool {
        (self.rankings[collective as usize].iter()).any(|ranking| !ranking.algorithms.is_empty())
    }

    /// Whether any call may be planned around arrivals.
    pub fn has_arrival_aware_algorithms(&self) -> bool {
        (self.rankings.iter().flatten()).any(|ranking| !ranking.arrival_aware.is_empty())
    }

    /// Whether the library is all that is ranked for this size.
    #[inline]
    pub fn selects_library_default(&self, collective: Collective, bytes: usize) -> bool {
        find_ranking(&self.rankings[collective as usize], bytes).is_none_or(SizeRanking::is_empty)
    }

    /// The first ranked algorithm that is applicable, or `None` for the library.
    pub fn select_plan(
        &mut self,
        operation: &Operation,
        block_offsets: Option<&[usize]>,
    ) -> Result<Option<SelectedPlan>> {
        self.find_first_applicable(operation, block_offsets, |ranking| &ranking.algorithms)
    }

    /// The first applicable arrival-aware algorithm, with its plan for balanced arrivals.
    pub fn select_arrival_aware_plan(
        &mut self,
        operation: &Operation,
    ) -> Result<Option<SelectedPlan>> {
        self.find_first_applicable(operation, None, |ranking| &ranking.arrival_aware)
    }

    /// Whether the call may combine values in arrival order.
    pub fn allows_reordering(&self, operation: &Operation) -> bool {
        self.reorders_floats
            || !(operation.collective.is_reduction() && operation.datatype.is_floating_point())
    }

    /// Announces the call to the predictor, if an arrival-aware algorithm is selected for it.
    pub fn announce_call(&mut self, operation: &Operation) -> Result<()> {
        if let Some(selected) = self.select_arrival_aware_plan(operation)?
            && let Some(predictor) = self.predictor.get_if_running()
        {
            predictor.announce_call(&selected.algorithm, operation);
        }
        Ok(())
    }

    fn find_first_applicable(
        &mut self,
        operation: &Operation,
        block_offsets: Option<&[usize]>,
        candidates: fn(&SizeRanking) -> &Vec<Algorithm>,
    ) -> Result<Option<SelectedPlan>> {
        let rankings = &self.rankings[operation.collective as usize];
        for algorithm in find_ranking(rankings, operation.bytes())
            .into_iter()
            .flat_map(candidates)
        {
            if let Some(plan) =
                self.engine
                    .compile_plan(algorithm, operation, block_offsets, &self.context)?
            {
                return Ok(Some(SelectedPlan {
                    algorithm: algorithm.clone(),
                    plan,
                }));
            }
        }
        Ok(None)
    }
}

/// Prints once per job. MPI must be initialized.
fn warn_of_unknown_names(policy: &Policy) {
    static WARNING: Once = Once::new();
    let mut world_rank = 0;
    // SAFETY: the caller has a valid communicator within the world.
    unsafe { ffi::PMPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut world_rank) };
    if world_rank == 0 {
        WARNING.call_once(|| {
            if let Some(message) = policy.describe_unknown_names() {
                print_diagnostic(message);
            }
        });
    }
}

fn find_ranking(rankings: &[SizeRanking], bytes: usize) -> Option<&SizeRanking> {
    let mut matching = rankings
        .iter()
        .rev()
        .filter(|ranking| ranking.from_bytes <= bytes as u64);
    matching.next()
}

/// Collective: checks that all ranks have the same `fingerprint`, and returns the logical OR of
/// each flag over the ranks.
///
/// # Safety
/// `comm` is a valid intra-communicator.
pub unsafe fn check_policy_consistency<const N: usize>(
    comm: MPI_Comm,
    fingerprint: u64,
    flags: [bool; N],
) -> Result<[bool; N]> {
    // A bit is equal on all ranks if and only if the OR does not set it in both words.
    let mut words = Vec::from_iter(
        [fingerprint, !fingerprint]
            .into_iter()
            .chain(flags.map(u64::from)),
    );
    // SAFETY: the caller guarantees `comm`, and the count is the length of `words`.
    unsafe {
        ffi::PMPI_Allreduce(
            handles::IN_PLACE,
            words.as_mut_ptr().cast(),
            words.len() as _,
            ffi::RSMPI_UINT64_T,
            ffi::RSMPI_BOR,
            comm,
        )
    };
    ensure!(
        words[0] & words[1] == 0,
        "the ranks do not all have the same table and settings"
    );
    Ok(std::array::from_fn(|flag| words[2 + flag] != 0))
}
