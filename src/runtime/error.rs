//! The error type of the Rust API.

use std::ffi::c_int;
use std::fmt;

use super::engine::{CallError, LibraryError, handles};

/// An error of [`Tuned`](super::Tuned) or [`Policy`](super::Policy). Each string is the complete
/// message, including its causes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The table cannot be read or was not measured on this MPI library, or a forced algorithm is
    /// invalid.
    InvalidPolicy(String),
    /// The ranks have different policies, or cannot create shared memory or communicators.
    Setup(String),
    /// An argument is invalid on this rank, which has sent nothing.
    InvalidArgument(String),
    /// Another rank made a different call, or failed.
    CallMismatch(String),
    /// This rank cannot allocate the workspace of the call.
    OutOfMemory(String),
    /// The MPI library returned this error code.
    Library(c_int),
}

impl Error {
    pub(super) fn from_policy(error: anyhow::Error) -> Self {
        Self::InvalidPolicy(format!("{error:#}"))
    }

    pub(super) fn from_setup(error: anyhow::Error) -> Self {
        Self::Setup(format!("{error:#}"))
    }

    /// A call that failed in neither the engine nor the library was rejected by argument checks.
    #[cold]
    pub(super) fn from_call(error: anyhow::Error) -> Self {
        if let Some(&LibraryError(code)) = error.downcast_ref() {
            return Self::Library(code);
        }
        let message = format!("{error:#}");
        match error.downcast_ref::<Box<CallError>>() {
            Some(error) if error.class == handles::ERR_NO_MEM => Self::OutOfMemory(message),
            Some(_) => Self::CallMismatch(message),
            None => Self::InvalidArgument(message),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::InvalidPolicy(message)
            | Self::Setup(message)
            | Self::InvalidArgument(message)
            | Self::CallMismatch(message)
            | Self::OutOfMemory(message) => f.write_str(message),
            Self::Library(code) => LibraryError(*code).fmt(f),
        }
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn from_call_classifies_errors_and_keeps_messages() {
        let make_call_error = |class| {
            let message = "failed".to_owned();
            anyhow::Error::from(Box::new(CallError { class, message }))
        };
        for (cause, expected) in [
            (
                make_call_error(handles::ERR_NO_MEM),
                Error::OutOfMemory("failed".into()),
            ),
            (
                make_call_error(handles::ERR_TRUNCATE),
                Error::CallMismatch("failed".into()),
            ),
            (LibraryError(7).into(), Error::Library(7)),
            (
                anyhow!("inner").context("outer"),
                Error::InvalidArgument("outer: inner".into()),
            ),
        ] {
            assert_eq!(expected.to_string(), format!("{cause:#}"));
            assert_eq!(Error::from_call(cause), expected);
        }
    }
}
