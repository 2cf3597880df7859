//! Process-wide state of the runtime: settings, policy, statistics and logging.

use std::env;
use std::ffi::c_void;
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{LazyLock, OnceLock};

use anyhow::Result;
use mpi::ffi;

use super::stats::CallStats;
use crate::runtime::diagnostics::print_diagnostic;
use crate::runtime::{Policy, RuntimeSettings};

pub static SETTINGS: LazyLock<RuntimeSettings> = LazyLock::new(RuntimeSettings::from_environment);

/// The policy with its fingerprint.
pub static POLICY: LazyLock<Result<(Policy, u64)>> = LazyLock::new(|| {
    let policy = Policy::from_settings(&SETTINGS)?;
    let fingerprint = policy.fingerprint();
    Ok((policy, fingerprint))
});

pub static IS_ACTIVE: AtomicBool = AtomicBool::new(false);
pub static HAS_INTERCEPTED_COLLECTIVE: AtomicBool = AtomicBool::new(false);

pub const BYPASSED_INIT_MESSAGE: &str = "the runtime intercepted no call: MPI_Init bypassed it; link it ahead of the MPI library, or use `colltune exec`";

static STATS: OnceLock<CallStats> = OnceLock::new();
static WORLD_RANK: OnceLock<i32> = OnceLock::new();

/// The call statistics, on rank 0 if they were requested.
#[inline]
pub fn get_stats() -> Option<&'static CallStats> {
    STATS.get()
}

pub fn start_stats() {
    if (SETTINGS.stats || SETTINGS.stats_suite.is_some()) && get_world_rank() == Some(0) {
        STATS.get_or_init(CallStats::default);
    }
}

/// `None` until the runtime has intercepted `MPI_Init`. It remains available after `MPI_Finalize`.
pub fn get_world_rank() -> Option<i32> {
    WORLD_RANK.get().copied()
}

/// Returns false if it was already set.
pub fn set_world_rank(rank: i32) -> bool {
    WORLD_RANK.set(rank).is_ok()
}

/// Whether `MPI_Init` has been called, even if `MPI_Finalize` has too.
pub fn is_mpi_initialized() -> bool {
    let mut is_initialized = 0;
    // SAFETY: `MPI_Initialized` may be called at any time.
    unsafe { ffi::PMPI_Initialized(&mut is_initialized) };
    is_initialized != 0
}

/// `None` unless `MPI_Init` has been called and `MPI_Finalize` has not.
pub fn query_world_rank() -> Option<i32> {
    let (mut is_finalized, mut rank) = (0, 0);
    // SAFETY: `MPI_Finalized` may be called at any time, and `MPI_Comm_rank` is guarded by it.
    unsafe {
        ffi::PMPI_Finalized(&mut is_finalized);
        (is_mpi_initialized() && is_finalized == 0).then(|| {
            ffi::PMPI_Comm_rank(ffi::RSMPI_COMM_WORLD, &mut rank);
            rank
        })
    }
}

/// The rank from the launcher's environment. A nested launcher's variable overrides Slurm's.
fn read_launcher_rank() -> Option<i32> {
    let variables = [
        "OMPI_COMM_WORLD_RANK",
        "PMI_RANK",
        "PMI_ID",
        "PMIX_RANK",
        "PALS_RANKID",
        "SLURM_PROCID",
    ];
    (variables.iter()).find_map(|name| env::var(name).ok()?.parse().ok())
}

/// Runs `callback` at the start of `MPI_Finalize`, in any language binding.
pub fn register_finalize_callback(callback: fn()) {
    unsafe extern "C" fn run_callback(
        _: ffi::MPI_Comm,
        _: i32,
        callback: *mut c_void,
        _: *mut c_void,
    ) -> i32 {
        // SAFETY: the attribute value is the `fn()` that is stored below.
        unsafe { std::mem::transmute::<*mut c_void, fn()>(callback)() };
        0
    }
    // SAFETY: MPI is initialized.
    unsafe {
        ffi::PMPI_Comm_set_attr(
            ffi::RSMPI_COMM_SELF,
            create_attribute_key(run_callback),
            callback as *mut _,
        )
    };
}

type DeleteAttribute = unsafe extern "C" fn(ffi::MPI_Comm, i32, *mut c_void, *mut c_void) -> i32;

/// A key for an attribute that duplicates of a communicator do not inherit.
pub fn create_attribute_key(delete: DeleteAttribute) -> i32 {
    unsafe extern "C" fn do_not_copy(
        _: ffi::MPI_Comm,
        _: i32,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        is_copied: *mut i32,
    ) -> i32 {
        // SAFETY: MPI passes a valid pointer to the output flag.
        unsafe { *is_copied = 0 };
        0
    }
    let mut key = 0;
    // SAFETY: both callbacks have the signatures that MPI specifies.
    unsafe {
        ffi::PMPI_Comm_create_keyval(
            Some(do_not_copy),
            Some(delete),
            &mut key,
            std::ptr::null_mut(),
        )
    };
    key
}

/// Logs why the runtime falls back to the library, once per job.
pub fn log_fallback_once(reason: impl Display) {
    static HAS_LOGGED: AtomicBool = AtomicBool::new(false);
    if !HAS_LOGGED.swap(true, Relaxed) {
        log_on_rank_zero(format_args!(
            "{reason:#}; using the MPI library's own collectives"
        ));
    }
}

/// Also prints if the rank is unknown.
pub fn log_on_rank_zero(message: impl Display) {
    let rank = get_world_rank()
        .or_else(query_world_rank)
        .or_else(read_launcher_rank);
    if rank.unwrap_or(0) == 0 {
        print_diagnostic(message);
    }
}

/// Whether calls are intercepted. It changes only in `MPI_Init` and `MPI_Finalize`.
pub fn is_active() -> bool {
    IS_ACTIVE.load(Acquire)
}

/// Records that a collective reached the runtime, and warns if the runtime has not started.
pub fn record_interception() {
    let is_first = !HAS_INTERCEPTED_COLLECTIVE.load(Relaxed)
        && !HAS_INTERCEPTED_COLLECTIVE.swap(true, Relaxed);
    if is_first && get_world_rank().is_none() {
        log_on_rank_zero(if is_mpi_initialized() {
            BYPASSED_INIT_MESSAGE
        } else {
            "the runtime intercepts no call before MPI_Init, which a program on MPI Sessions may omit; using the MPI library's own collectives"
        });
    }
}
