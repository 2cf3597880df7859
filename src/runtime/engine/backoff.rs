//! Back-off for the progress loop: spin, then yield or sleep.

use std::hint::spin_loop;
use std::thread;
use std::time::{Duration, Instant};

use super::p2p::P2pTransport;
use crate::collectives::algorithms::WaitMode;

/// Idle rounds (tens of microseconds) after which a wait counts as long.
const SPIN_ROUND_LIMIT: u32 = 512;
/// Driving the library's progress engine costs as much as many shared-memory polls.
const ROUNDS_PER_PROGRESS: u32 = 32;
const BUSY_ROUNDS_PER_POLL: u32 = 8;
const SLEEP_INTERVAL: Duration = Duration::from_micros(50);
/// A mismatch check takes cache lines from the peers, so the interval between checks doubles.
const FIRST_CHECK_INTERVAL: Duration = Duration::from_millis(1);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct Backoff {
    wait_mode: WaitMode,
    is_oversubscribed: bool,
    idle_rounds: u32,
    busy_rounds: u32,
    /// When the wait became long, and the elapsed time at which the next mismatch check is due.
    check_timer: Option<(Instant, Duration)>,
}

impl Backoff {
    pub fn new(wait_mode: WaitMode, is_oversubscribed: bool) -> Self {
        Self {
            wait_mode,
            is_oversubscribed,
            idle_rounds: 0,
            busy_rounds: 0,
            check_timer: None,
        }
    }

    pub fn reset(&mut self) {
        self.idle_rounds = 0;
    }

    /// Whether to test the transfers in flight: in every idle round, and periodically when busy.
    pub fn should_poll(&mut self, is_busy: bool) -> bool {
        self.busy_rounds = self.busy_rounds.wrapping_add(1);
        !is_busy || self.busy_rounds.is_multiple_of(BUSY_ROUNDS_PER_POLL)
    }

    /// Returns the wait time so far if a mismatch check is due. Call it once after each
    /// [`Self::wait`].
    #[inline]
    pub fn poll_check_timer(&mut self) -> Option<Duration> {
        // An oversubscribed rank yields in every round, so its wait is long after few rounds.
        if !self.idle_rounds.is_multiple_of(ROUNDS_PER_PROGRESS)
            || self.idle_rounds < SPIN_ROUND_LIMIT && !self.is_oversubscribed
        {
            return None;
        }
        let first_round = if self.is_oversubscribed {
            ROUNDS_PER_PROGRESS
        } else {
            SPIN_ROUND_LIMIT
        };
        if self.idle_rounds == first_round {
            self.check_timer = Some((Instant::now(), FIRST_CHECK_INTERVAL));
        }
        let (start, next_check) = self.check_timer.as_mut()?;
        let wait_time = start.elapsed();
        (wait_time >= *next_check).then(|| {
            *next_check = wait_time + wait_time.min(MAX_CHECK_INTERVAL);
            wait_time
        })
    }

    /// Waits for one round in which no action made progress.
    pub fn wait(&mut self, p2p: &P2pTransport) {
        self.idle_rounds = self.idle_rounds.wrapping_add(1);
        let is_long = self.idle_rounds > SPIN_ROUND_LIMIT;
        let is_due = self.idle_rounds.is_multiple_of(ROUNDS_PER_PROGRESS);
        let should_sleep =
            self.wait_mode == WaitMode::Sleep && self.idle_rounds > ROUNDS_PER_PROGRESS;
        // Testing a pending transfer already drives the library's progress engine.
        if !p2p.has_pending_transfers()
            && (should_sleep || is_due && (is_long || self.is_oversubscribed))
        {
            p2p.channel.make_progress();
        }
        if should_sleep {
            thread::sleep(SLEEP_INTERVAL);
        } else if self.is_oversubscribed || is_long && is_due {
            // The peer may be waiting for this core, or behind another process that is.
            thread::yield_now();
        } else {
            spin_loop();
        }
    }
}
