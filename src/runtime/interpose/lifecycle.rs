//! Starts and stops the runtime with MPI, and reports the cases in which it is bypassed.
//!
//! Calls are intercepted only between `MPI_Init` and `MPI_Finalize`. Both are collective over the
//! world, so all ranks of a call agree on whether the runtime is active, even on a session's
//! communicator.

use std::hash::BuildHasher;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};
use std::{env, thread};

use itertools::Itertools;
use mpi::ffi;
use rustc_hash::FxBuildHasher;

use super::process::{self, BYPASSED_INIT_MESSAGE, HAS_INTERCEPTED_COLLECTIVE, IS_ACTIVE};
use super::{arrivals, communicators, dynamic_symbols, staging};
use crate::collectives::collective::Collective;
use crate::runtime::diagnostics::print_diagnostic;
use crate::runtime::selector::check_policy_consistency;

const START_TIMEOUT_VARIABLE: &str = "COLLTUNE_START_TIMEOUT";
const DEFAULT_START_TIMEOUT: Duration = Duration::from_secs(300);
const START_WARNING_DELAY: Duration = Duration::from_secs(10);

/// Whether the runtime intercepted `MPI_Init` itself, and not only `PMPI_Init`.
static HAS_INTERCEPTED_INIT: AtomicBool = AtomicBool::new(false);

/// The collective symbols that an object earlier in link order defines, each with that object's
/// path.
static OVERRIDDEN_SYMBOLS: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let symbols = Collective::ALL.iter().flat_map(|collective| {
        let name = collective.name();
        let c_name = format!("MPI_{}{}", name[..1].to_uppercase(), &name[1..]);
        let c_symbols = ["", "_c"].map(|suffix| format!("{c_name}{suffix}"));
        let fortran_suffixes = ["_", "__", "_f08_", "_f08ts_", "_c_f08ts_", "_fts_"];
        let fortran_symbols = fortran_suffixes.map(|suffix| format!("mpi_{name}{suffix}"));
        c_symbols.into_iter().chain(fortran_symbols)
    });
    symbols
        .filter_map(|symbol| dynamic_symbols::find_override(&symbol).map(|path| (symbol, path)))
        .collect()
});

/// Wraps `MPI_Init` or `MPI_Init_thread` of any language binding, which `call_library` calls.
pub fn initialize<R>(call_library: impl FnOnce() -> R) -> R {
    HAS_INTERCEPTED_INIT.store(true, Relaxed);
    initialize_from_pmpi(call_library)
}

/// Wraps their `PMPI_` forms, which a profiler earlier in link order calls directly.
pub fn initialize_from_pmpi<R>(call_library: impl FnOnce() -> R) -> R {
    // Interpreters load their MPI library after the runtime.
    reject_second_mpi_library();
    let result = call_library();
    start_runtime();
    result
}

/// Wraps `MPI_Finalize` or `PMPI_Finalize`, which `call_library` calls.
///
/// # Safety
/// No other application thread is in MPI.
pub unsafe fn finalize<R>(call_library: impl FnOnce() -> R) -> R {
    // SAFETY: guaranteed by the caller.
    unsafe { arrivals::join_helper_threads() };
    let result = call_library();
    // While a session is open, MPICH defers the callbacks of `MPI_COMM_SELF` until it is finalized.
    stop_runtime();
    result
}

/// Collective over the world: creates the runtime's communicators before the application can have
/// any under construction. Only the innermost of nested wrappers does so.
fn start_runtime() {
    let Some(rank) = process::query_world_rank().filter(|&rank| process::set_world_rank(rank))
    else {
        return;
    };
    wait_for_all_ranks(rank);
    // A call that bypasses the runtime on some ranks only would hang, or match an internal
    // collective.
    let symbols = OVERRIDDEN_SYMBOLS.iter().map(|(symbol, _)| symbol);
    let fingerprint =
        FxBuildHasher.hash_one((symbols.collect_vec(), HAS_INTERCEPTED_INIT.load(Relaxed)));
    // SAFETY: MPI is initialized.
    if unsafe { check_policy_consistency(ffi::RSMPI_COMM_WORLD, fingerprint, []) }.is_err() {
        return process::log_fallback_once(
            "a profiler or a language binding bypasses the runtime on some ranks only",
        );
    }
    // SAFETY: MPI is initialized, and engines are created only for communicators within the world.
    unsafe { crate::runtime::channel::duplicate_world() };
    staging::init_loopback_comm();
    process::start_stats();
    // Callbacks run in reverse order, so these follow any collectives in the application's
    // callbacks.
    process::register_finalize_callback(stop_runtime);
    arrivals::close_at_finalize();
    IS_ACTIVE.store(true, Release);
}

/// Forwards all later calls to the library, and prints the final messages.
fn stop_runtime() {
    if !IS_ACTIVE.swap(false, Release) {
        return;
    }
    communicators::invalidate_caches();
    let bypass_message = describe_bypass();
    if let Some(message) = &bypass_message {
        process::log_on_rank_zero(message);
    }
    if let Some(stats) = process::get_stats()
        && !(stats.is_empty() && bypass_message.is_some())
    {
        stats.report(process::SETTINGS.stats_suite.as_deref());
    }
}

fn describe_bypass() -> Option<String> {
    let has_intercepted_collective = HAS_INTERCEPTED_COLLECTIVE.load(Relaxed);
    match OVERRIDDEN_SYMBOLS.first() {
        Some((symbol, path)) if has_intercepted_collective => Some(format!(
            "{path} defines {symbol} ahead of the runtime; the calls that it passes to PMPI were not intercepted"
        )),
        Some((symbol, path)) => Some(format!(
            "the runtime intercepted no call: {path} defines {symbol} ahead of it, as a profiler does"
        )),
        None if has_intercepted_collective || HAS_INTERCEPTED_INIT.load(Relaxed) => None,
        None => Some(
            "the runtime intercepted no call: a profiler or a language binding calls PMPI directly"
                .into(),
        ),
    }
}

/// At process exit, reports a program that used MPI without the runtime ever starting.
pub fn report_bypass_at_exit() {
    let is_reported = HAS_INTERCEPTED_COLLECTIVE.load(Relaxed);
    if !is_reported && process::get_world_rank().is_none() && process::is_mpi_initialized() {
        process::log_on_rank_zero(BYPASSED_INIT_MESSAGE);
    }
}

/// A barrier that aborts the job after a timeout, since a rank without the runtime never enters it.
/// It is non-blocking, so it cannot match a blocking collective that such a rank calls.
fn wait_for_all_ranks(rank: i32) {
    let timeout = read_start_timeout();
    let (start, mut rank_count) = (Instant::now(), 0);
    // SAFETY: MPI is initialized.
    let mut request = unsafe {
        let mut request = ffi::RSMPI_REQUEST_NULL;
        ffi::PMPI_Comm_size(ffi::RSMPI_COMM_WORLD, &mut rank_count);
        ffi::PMPI_Ibarrier(ffi::RSMPI_COMM_WORLD, &mut request);
        request
    };
    // The ranks cannot elect a reporter. With two executables, each has the first or the last rank.
    let mut warning_delay = (rank == 0 || rank == rank_count - 1).then(|| {
        timeout.map_or(START_WARNING_DELAY, |limit| {
            START_WARNING_DELAY.min(limit / 2)
        })
    });
    // The lowest waiting ranks abort first, so that few print the message.
    let stagger = Duration::from_secs((rank + 1).ilog2().into());
    let advice = "start every executable of the job through `colltune exec`";
    loop {
        let mut is_complete = 0;
        // SAFETY: the request is valid.
        unsafe { ffi::PMPI_Test(&mut request, &mut is_complete, ffi::RSMPI_STATUS_IGNORE) };
        if is_complete != 0 {
            return;
        }
        let elapsed = start.elapsed();
        if let Some(delay) = warning_delay.take_if(|delay| elapsed >= *delay) {
            print_diagnostic(format_args!(
                "rank {rank} has waited {delay:?} in MPI_Init for ranks that may not have the runtime; {advice}"
            ));
        }
        if let Some(limit) = timeout.filter(|limit| elapsed >= limit.saturating_add(stagger)) {
            print_diagnostic(format_args!(
                "aborting: not all ranks started the runtime within {limit:?}; {advice}, or raise {START_TIMEOUT_VARIABLE}"
            ));
            // SAFETY: MPI is initialized.
            unsafe { ffi::PMPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
            std::process::exit(1);
        }
        thread::yield_now();
    }
}

/// `None` for no limit.
fn read_start_timeout() -> Option<Duration> {
    let Some(value) = env::var_os(START_TIMEOUT_VARIABLE).filter(|value| !value.is_empty()) else {
        return Some(DEFAULT_START_TIMEOUT);
    };
    let Some(seconds) = value.to_str().and_then(|text| text.parse::<u64>().ok()) else {
        process::log_on_rank_zero(format_args!(
            "{START_TIMEOUT_VARIABLE}={value:?} is not an integer number of seconds; using {DEFAULT_START_TIMEOUT:?}"
        ));
        return Some(DEFAULT_START_TIMEOUT);
    };
    (seconds > 0).then(|| Duration::from_secs(seconds))
}

/// Exits if the process has loaded two MPI libraries, whose handles are incompatible.
pub fn reject_second_mpi_library() {
    let libraries = dynamic_symbols::find_defining_libraries(c"PMPI_Comm_rank");
    if libraries.len() < 2 {
        return;
    }
    // The standard fixes this library name. Its header lacks calls that the `mpi` crate needs.
    let advice = if libraries.iter().any(|path| path.contains("libmpi_abi.")) {
        "the MPI 5 standard ABI is not supported: build the program with the library's native mpicc, or use `colltune export`"
    } else {
        "build colltune with MPICC set to the program's mpicc"
    };
    print_diagnostic(format_args!(
        "the program and the runtime were built on different MPI libraries ({}); {advice}",
        libraries.join(" and ")
    ));
    std::process::exit(1);
}
