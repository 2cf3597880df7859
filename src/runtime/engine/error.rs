//! The ways in which a collective call fails.

/// The peer whose call differs from this rank's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    /// The peer index of a rank on this node.
    Local(usize),
    /// The peer index of a rank on this node that made a library call that this rank did not make.
    Library(usize),
    /// A rank on another node, whose current call or an earlier one differs.
    Remote(usize),
}

/// The error of a failed collective call.
#[derive(Debug)]
pub struct CallError {
    /// The `MPI_ERR_*` class.
    pub class: std::ffi::c_int,
    pub message: String,
}

impl std::fmt::Display for CallError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for CallError {}

/// The error is boxed, so that the result fits in one register.
pub type CallResult<T = ()> = Result<T, Box<CallError>>;

/// The error code that a collective of the MPI library returned.
#[derive(Debug)]
pub struct LibraryError(pub std::ffi::c_int);

impl std::fmt::Display for LibraryError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the MPI library returned error code {}", self.0)
    }
}

impl std::error::Error for LibraryError {}
