//! Creates a communicator's state at its first collective, and stores it as an MPI attribute.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{iter, ptr};

use anyhow::{Result, anyhow};
use mpi::ffi::{self, MPI_Comm};

use super::arguments::CommPosition;
use super::comm_state::{CommState, DispatchMode};
use super::dispatcher::CommDispatcher;
use super::process::{self, POLICY};
use super::{arrivals, gpu, staging};
use crate::runtime::selector::{Selector, check_policy_consistency};

/// Each engine holds shared memory and may hold context IDs, of which MPICH has about 2,000.
const MAX_ENGINES: usize = 32;
/// The approximate number of calls that amortizes the creation of an engine.
const BREAK_EVEN_CALL_COUNT: u64 = 1000;
/// After this many engines that did not break even, new communicators defer creating theirs.
const MAX_SHORT_LIVED_ENGINES: usize = 32;

static ATTRIBUTE_KEY: LazyLock<c_int> =
    LazyLock::new(|| process::create_attribute_key(delete_comm_attribute));
static ENGINE_COUNT: AtomicUsize = AtomicUsize::new(0);
static SHORT_LIVED_ENGINE_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Incremented whenever a communicator is freed, since MPI may reuse its handle.
static CACHE_GENERATION: AtomicUsize = AtomicUsize::new(1);

#[derive(Clone, Copy)]
struct CommCacheEntry {
    comm: usize,
    /// [`CACHE_GENERATION`] when the entry was created.
    generation: usize,
    /// Null if all calls go to the library.
    dispatcher: *mut CommDispatcher,
}

impl CommCacheEntry {
    const EMPTY: Self = Self {
        comm: 0,
        generation: 0,
        dispatcher: ptr::null_mut(),
    };
}

const COMM_CACHE_SLOTS: usize = 8;

/// A call of [`free_communicator`] that has not yet returned.
struct PendingFree {
    comm: MPI_Comm,
    /// The enclosing call, whose attribute callback made this one, or null.
    outer: *const Self,
}

thread_local! {
    /// A direct-mapped cache, because `MPI_Comm_get_attr` is too slow for the fast path.
    static COMM_CACHE: [Cell<CommCacheEntry>; COMM_CACHE_SLOTS] =
        const { [const { Cell::new(CommCacheEntry::EMPTY) }; COMM_CACHE_SLOTS] };
    static PENDING_FREE: Cell<*const PendingFree> = const { Cell::new(ptr::null()) };
}

#[inline(always)]
fn get_cache_slot(comm: MPI_Comm) -> usize {
    (comm.0 as usize).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        >> (usize::BITS - COMM_CACHE_SLOTS.ilog2())
}

/// Looks `comm` up in this thread's cache. `Some(None)` means that all calls go to the library.
///
/// # Safety
/// No other collective runs on `comm` while the result is in use.
#[inline(always)]
pub unsafe fn lookup_cached_dispatcher<'a>(
    comm: MPI_Comm,
) -> Option<Option<&'a mut CommDispatcher>> {
    let entry = COMM_CACHE.with(|cache| cache[get_cache_slot(comm)].get());
    if entry.comm != comm.0 as usize || entry.generation != CACHE_GENERATION.load(Relaxed) {
        return None;
    }
    // SAFETY: no communicator has been freed since the entry was created, so the dispatcher exists.
    Some(unsafe { entry.dispatcher.as_mut() })
}

/// Returns the communicator's state, and counts one call. Collective while the mode is `Pending`.
///
/// # Safety
/// As for [`lookup_cached_dispatcher`], and `comm` is valid or null.
pub unsafe fn get_or_create_state<'a>(comm: MPI_Comm) -> Option<&'a mut CommState> {
    process::record_interception();
    // SAFETY: the caller guarantees `comm`, and the attribute is always a boxed `CommState`.
    let state = unsafe {
        if !can_have_state(comm) {
            return None;
        }
        let mut state = get_comm_attribute(comm);
        if state.is_null() {
            state = Box::into_raw(Box::new(CommState::new(comm)));
            ffi::PMPI_Comm_set_attr(comm, *ATTRIBUTE_KEY, state.cast());
        }
        (*state).update_mode(comm);
        &mut *state
    };
    // The fast path records nothing, so it is disabled while statistics or arrivals are recorded.
    let is_recorded = process::get_stats().is_some() || state.recorder.is_some();
    if !matches!(state.mode, DispatchMode::Pending { .. }) && !is_recorded {
        let dispatcher = match state.mode {
            DispatchMode::Engine(dispatcher) => dispatcher.as_ptr(),
            _ => ptr::null_mut(),
        };
        let entry = CommCacheEntry {
            comm: comm.0 as usize,
            generation: CACHE_GENERATION.load(Relaxed),
            dispatcher,
        };
        COMM_CACHE.with(|cache| cache[get_cache_slot(comm)].set(entry));
    }
    Some(state)
}

/// The communicator's dispatcher, if it has one. Unlike [`get_or_create_state`], it is local.
///
/// # Safety
/// As for [`get_or_create_state`].
pub unsafe fn find_dispatcher<'a>(comm: MPI_Comm) -> Option<&'a mut CommDispatcher> {
    // SAFETY: guaranteed by the caller.
    unsafe {
        lookup_cached_dispatcher(comm).unwrap_or_else(|| {
            can_have_state(comm).then(|| get_comm_attribute(comm).as_mut()?.dispatcher())?
        })
    }
}

/// Frees `comm` with `call_library`. Collectives that attribute callbacks make on `comm` meanwhile
/// go to the library: state attached at that point would never be deleted, and the next
/// communicator with the same handle would inherit it.
pub fn free_communicator<R>(comm: MPI_Comm, call_library: impl FnOnce() -> R) -> R {
    COMM_CACHE.with(|cache| cache[get_cache_slot(comm)].set(CommCacheEntry::EMPTY));
    let pending_free = PendingFree {
        comm,
        outer: PENDING_FREE.get(),
    };
    PENDING_FREE.set(&raw const pending_free);
    let result = call_library();
    PENDING_FREE.set(pending_free.outer);
    result
}

/// Invalidates the communicator cache of every thread.
pub fn invalidate_caches() {
    CACHE_GENERATION.fetch_add(1, Relaxed);
}

fn can_have_state(comm: MPI_Comm) -> bool {
    // SAFETY: each list node is on this thread's stack, in a call that has not returned.
    // `MPI_COMM_NULL` is a predefined handle.
    unsafe {
        let mut pending_free =
            iter::successors(PENDING_FREE.get().as_ref(), |call| call.outer.as_ref());
        comm != ffi::RSMPI_COMM_NULL
            && pending_free.all(|call| call.comm != comm)
            && process::is_active()
    }
}

/// Null if there is none.
unsafe fn get_comm_attribute(comm: MPI_Comm) -> *mut CommState {
    let (mut state, mut found) = (ptr::null_mut::<CommState>(), 0);
    // SAFETY: the communicator is valid.
    unsafe { ffi::PMPI_Comm_get_attr(comm, *ATTRIBUTE_KEY, (&raw mut state).cast(), &mut found) };
    if found == 0 { ptr::null_mut() } else { state }
}

unsafe extern "C" fn delete_comm_attribute(
    _: MPI_Comm,
    _: c_int,
    state: *mut c_void,
    _: *mut c_void,
) -> c_int {
    invalidate_caches();
    // SAFETY: `get_or_create_state` boxed the state, and MPI deletes an attribute once.
    let mut state = unsafe { Box::from_raw(state.cast::<CommState>()) };
    arrivals::unregister_state(&mut state);
    if let DispatchMode::Engine(dispatcher) = state.mode {
        // SAFETY: `try_create_engine` leaked this box, and the state that owns it is dropped here.
        let dispatcher = unsafe { Box::from_raw(dispatcher.as_ptr()) };
        ENGINE_COUNT.fetch_sub(1, Relaxed);
        SHORT_LIVED_ENGINE_COUNT.fetch_add(
            usize::from(dispatcher.engine_call_count < BREAK_EVEN_CALL_COUNT),
            Relaxed,
        );
    }
    0
}

impl CommState {
    unsafe fn new(comm: MPI_Comm) -> Self {
        let (mut is_inter, mut rank, mut rank_count) = (0, 0, 0);
        // SAFETY: the communicator is valid.
        let is_supported = unsafe {
            ffi::PMPI_Comm_test_inter(comm, &mut is_inter);
            ffi::PMPI_Comm_rank(comm, &mut rank);
            ffi::PMPI_Comm_size(comm, &mut rank_count);
            is_inter == 0 && rank_count > 1 && is_within_world(comm, rank_count)
        };
        Self {
            mode: if is_supported {
                DispatchMode::Pending {
                    remaining_calls: 0,
                    was_deferred: false,
                }
            } else {
                DispatchMode::Library
            },
            position: (is_inter == 0).then_some(CommPosition {
                rank: rank as usize,
                rank_count: rank_count as usize,
            }),
            layout_size: None,
            recorder: None,
        }
    }

    unsafe fn update_mode(&mut self, comm: MPI_Comm) {
        match (&mut self.mode, self.position) {
            (
                &mut DispatchMode::Pending {
                    remaining_calls: 0,
                    was_deferred,
                },
                Some(position),
            ) => {
                let is_at_engine_limit = ENGINE_COUNT.fetch_add(1, Relaxed) >= MAX_ENGINES;
                // SAFETY: the communicator is valid, and outlives its attribute.
                self.mode = unsafe {
                    self.try_create_engine(comm, position, is_at_engine_limit, was_deferred)
                }
                .unwrap_or_else(|reason| {
                    process::log_fallback_once(reason);
                    DispatchMode::Library
                });
                ENGINE_COUNT.fetch_sub(usize::from(self.dispatcher().is_none()), Relaxed);
            }
            (
                DispatchMode::Pending {
                    remaining_calls, ..
                },
                _,
            ) => *remaining_calls -= 1,
            _ => {}
        }
    }

    /// Collective. A rank takes part even if its table failed to load, since the others cannot
    /// know.
    unsafe fn try_create_engine(
        &mut self,
        comm: MPI_Comm,
        position: CommPosition,
        is_at_engine_limit: bool,
        was_deferred: bool,
    ) -> Result<DispatchMode> {
        let cannot_create_engine = is_at_engine_limit || !staging::init_loopback_comm();
        let should_defer_engine =
            !was_deferred && SHORT_LIVED_ENGINE_COUNT.load(Relaxed) >= MAX_SHORT_LIVED_ENGINES;
        let fingerprint = POLICY.as_ref().map_or(0, |(_, fingerprint)| *fingerprint);
        let fingerprint = fingerprint ^ u64::from(arrivals::is_recording());
        let flags = [cannot_create_engine, should_defer_engine, gpu::has_driver()];
        // SAFETY: guaranteed by the caller.
        let agreement = unsafe { check_policy_consistency(comm, fingerprint, flags) };
        let (policy, _) = POLICY.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let [cannot_create_engine, should_defer_engine, has_gpu_driver] = agreement?;
        if !was_deferred {
            // SAFETY: the caller guarantees `comm`, and `delete_comm_attribute` unregisters the
            // state.
            self.recorder = unsafe { arrivals::register_state(get_comm_attribute(comm), comm) };
        }
        if cannot_create_engine {
            return Ok(DispatchMode::Library);
        }
        if should_defer_engine {
            return Ok(DispatchMode::Pending {
                remaining_calls: BREAK_EVEN_CALL_COUNT,
                was_deferred: true,
            });
        }
        // SAFETY: guaranteed by the caller.
        let selector = unsafe { Selector::new(comm, policy) }?;
        self.layout_size = Some(selector.engine.layout().size());
        if selector.is_library_only() {
            SHORT_LIVED_ENGINE_COUNT.fetch_add(1, Relaxed);
            return Ok(DispatchMode::Library);
        }
        let dispatcher = CommDispatcher::new(selector, position, has_gpu_driver);
        Ok(DispatchMode::Engine(Box::leak(Box::new(dispatcher)).into()))
    }
}

/// Spawned and connected processes may run without the runtime, and would never join its
/// collectives.
///
/// `comm` may derive from an MPI session. MPICH 5 aborts on a set operation between such a group
/// and the world's, but translates ranks between them.
unsafe fn is_within_world(comm: MPI_Comm, rank_count: c_int) -> bool {
    // SAFETY: the communicator is valid, both arrays have `rank_count` entries, and each group is
    // freed once.
    unsafe {
        if comm == ffi::RSMPI_COMM_WORLD {
            return true;
        }
        let [mut group, mut world_group] = [ffi::RSMPI_GROUP_NULL; 2];
        let ranks = Vec::from_iter(0..rank_count);
        let mut world_ranks = vec![ffi::RSMPI_UNDEFINED; ranks.len()];
        ffi::PMPI_Comm_group(comm, &mut group);
        ffi::PMPI_Comm_group(ffi::RSMPI_COMM_WORLD, &mut world_group);
        ffi::PMPI_Group_translate_ranks(
            group,
            rank_count,
            ranks.as_ptr(),
            world_group,
            world_ranks.as_mut_ptr(),
        );
        ffi::PMPI_Group_free(&mut group);
        ffi::PMPI_Group_free(&mut world_group);
        !world_ranks.contains(&ffi::RSMPI_UNDEFINED)
    }
}
