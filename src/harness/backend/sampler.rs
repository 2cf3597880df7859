//! Samples rank 0's call stack with `SIGPROF` while it blocks in a collective that the other ranks
//! enter late.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mpi::topology::{Communicator, SimpleCommunicator};
use mpi::traits::{Destination, Source};

use super::call::ScratchCall;
use super::stack::{StackFrame, StackProfile};
use crate::runtime::shared_objects::find_loaded_object;

const MAX_SAMPLES: usize = 12;
const MAX_STACK_DEPTH: usize = 64;
const SAMPLE_INTERVAL: Duration = Duration::from_micros(20);
/// The other ranks' delay in the first attempt. It triples with each retry, which a loaded node may
/// need.
const INITIAL_PEER_DELAY: Duration = Duration::from_millis(2);
const MAX_ATTEMPTS: u32 = 7;

/// The sampled return addresses, innermost first and terminated by 0. Static, because a signal
/// handler must not allocate.
static STACKS: [[AtomicUsize; MAX_STACK_DEPTH]; MAX_SAMPLES] =
    [const { [const { AtomicUsize::new(0) }; MAX_STACK_DEPTH] }; MAX_SAMPLES];
static SAMPLE_COUNT: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    fn _Unwind_FindEnclosingFunction(address: *mut c_void) -> *mut c_void;
}

extern "C" fn take_sample(_signal: c_int) {
    let Some(stack) = STACKS.get(SAMPLE_COUNT.load(SeqCst)) else {
        return;
    };
    let mut addresses = [std::ptr::null_mut(); MAX_STACK_DEPTH];
    // SAFETY: `addresses` has the stated length. Only the first `backtrace` call allocates, and
    // `install_handler` makes that call outside the signal handler.
    unsafe { libc::backtrace(addresses.as_mut_ptr(), MAX_STACK_DEPTH as c_int) };
    for (slot, address) in stack.iter().zip(addresses) {
        slot.store(address as usize, SeqCst);
    }
    SAMPLE_COUNT.fetch_add(1, SeqCst);
}

fn install_handler() {
    SAMPLE_COUNT.store(0, SeqCst);
    take_sample(0);
    SAMPLE_COUNT.store(0, SeqCst);
    // SAFETY: the handler touches only atomics and its own stack.
    unsafe { libc::signal(libc::SIGPROF, take_sample as extern "C" fn(c_int) as usize) };
}

/// Runs `call` and samples rank 0's stack. Collective; only rank 0's result has frames.
pub fn collect_trace(
    call: &mut ScratchCall,
    communicator: &SimpleCommunicator,
) -> Result<StackProfile> {
    for attempt in 0..MAX_ATTEMPTS {
        // Synchronize with point-to-point messages, because a collective could be the one that is
        // forced.
        let trace = if communicator.rank() == 0 {
            let peers = || (1..communicator.size()).map(|rank| communicator.process_at_rank(rank));
            for peer in peers() {
                peer.receive::<u8>();
            }
            peers().for_each(|peer| peer.send(&0u8));
            let samples = sample_call(|| call.run(communicator))?;
            let has_enough_samples = samples.len() > MAX_SAMPLES / 2;
            peers().for_each(|peer| peer.send(&has_enough_samples));
            has_enough_samples.then(|| StackProfile::from_samples(&samples))
        } else {
            let sampled_process = communicator.process_at_rank(0);
            sampled_process.send(&0u8);
            sampled_process.receive::<u8>();
            thread::sleep(INITIAL_PEER_DELAY * 3u32.pow(attempt));
            call.run(communicator);
            sampled_process
                .receive::<bool>()
                .0
                .then(StackProfile::default)
        };
        if let Some(trace) = trace {
            return Ok(trace);
        }
    }
    bail!(
        "too few stack samples inside the MPI library: the call did not block, or its stack cannot be unwound"
    )
}

/// Runs `call` and returns the stack samples that have frames in the MPI library.
fn sample_call(call: impl FnOnce() -> c_int) -> Result<Vec<Vec<StackFrame>>> {
    install_handler();
    // SAFETY: `pthread_self` has no preconditions.
    let caller = unsafe { libc::pthread_self() };
    let is_complete = AtomicBool::new(false);
    let code = thread::scope(|scope| {
        scope.spawn(|| {
            let mut signal_count = 0;
            while !is_complete.load(SeqCst) && signal_count < MAX_SAMPLES {
                let is_last_signal_handled = SAMPLE_COUNT.load(SeqCst) == signal_count;
                // The interval starts after the previous sample, so that the sampled thread makes
                // progress.
                thread::sleep(SAMPLE_INTERVAL);
                if is_last_signal_handled {
                    // SAFETY: the caller outlives this scoped thread.
                    unsafe { libc::pthread_kill(caller, libc::SIGPROF) };
                    signal_count += 1;
                }
            }
        });
        let code = call();
        is_complete.store(true, SeqCst);
        code
    });
    ensure!(code == 0, "the call failed with MPI error {code}");
    let samples = STACKS[..SAMPLE_COUNT.load(SeqCst)]
        .iter()
        .map(resolve_library_frames);
    Ok(samples.filter(|sample| !sample.is_empty()).collect())
}

/// Maps return addresses to functions of the MPI library, outermost first.
fn resolve_library_frames(stack: &[AtomicUsize; MAX_STACK_DEPTH]) -> Vec<StackFrame> {
    let library_base =
        find_loaded_object(mpi::ffi::PMPI_Barrier as *const () as usize).map(|object| object.base);
    let addresses = stack.iter().rev().map(|slot| slot.load(SeqCst));
    let frames = addresses
        .filter(|&address| address != 0)
        .filter_map(|address| {
            // SAFETY: the function searches the unwind tables and does not dereference `address`.
            let start = unsafe { _Unwind_FindEnclosingFunction(address as *mut _) } as usize;
            let object =
                find_loaded_object(start).filter(|object| Some(object.base) == library_base)?;
            Some(StackFrame {
                offset: start - object.base,
                name: object.symbol,
            })
        });
    frames.collect()
}
