//! The runtime's state for one communicator.

use std::ptr::NonNull;

use super::arguments::CommPosition;
use super::dispatcher::CommDispatcher;
use crate::collectives::layout::LayoutSize;
use crate::runtime::predict::ArrivalRecorder;

/// All ranks of a communicator change mode in the same call.
pub enum DispatchMode {
    /// The ranks try to create an engine after `remaining_calls` more calls.
    Pending {
        remaining_calls: u64,
        was_deferred: bool,
    },
    /// Owned, and freed by the attribute's delete callback. It is not a `Box` because every
    /// borrow through one would invalidate the pointer copies in the communicator cache.
    Engine(NonNull<CommDispatcher>),
    Library,
}

pub struct CommState {
    pub mode: DispatchMode,
    /// `None` in an inter-communicator.
    pub position: Option<CommPosition>,
    /// Known once an engine has been created.
    pub layout_size: Option<LayoutSize>,
    pub recorder: Option<Box<ArrivalRecorder>>,
}

impl CommState {
    pub fn dispatcher(&mut self) -> Option<&mut CommDispatcher> {
        match &mut self.mode {
            // SAFETY: the state owns the dispatcher, and no cached pointer is in use during another
            // call.
            DispatchMode::Engine(dispatcher) => Some(unsafe { dispatcher.as_mut() }),
            _ => None,
        }
    }
}
