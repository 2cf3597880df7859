//! `colltune probe`: reports whether the MPI library applies forced algorithms, and collects stack
//! traces for `verify --export`.

use std::path::PathBuf;

use anyhow::Result;

#[derive(clap::Args)]
pub struct ProbeArgs {
    /// A request file from `verify --export`. Without it, lists the library's algorithms and tests
    /// whether they can be forced
    request: Option<PathBuf>,
}

#[cfg(feature = "mpi")]
pub fn run(args: ProbeArgs) -> Result<()> {
    use std::env;
    use std::io::{self, Write};
    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use anyhow::Context;
    use mpi::topology::Communicator;

    use crate::runtime::library::{Library, LibraryFamily, openmpi};
    use crate::tuning::export::verification::probe;

    let library = Library::get_linked().context("no MPI library is linked")?;
    let forcing_variables = openmpi::build_environment("").0;
    let is_set =
        |(name, value): (&String, &String)| env::var(name).is_ok_and(|actual| actual == *value);
    if args.request.is_none()
        && library.family == LibraryFamily::OpenMpi
        && !forcing_variables.iter().all(is_set)
    {
        return Err(Command::new(env::current_exe()?)
            .arg("probe")
            .envs(forcing_variables)
            .exec()
            .into());
    }
    let universe = mpi::initialize().context("MPI is already initialized")?;
    let world = universe.world();
    let result = match &args.request {
        Some(request) => probe::serve_request(&world, request).map(|()| String::new()),
        None => probe::format_forcing_report(&world, library),
    };
    match result {
        Ok(report) if world.rank() == 0 => Ok(write!(io::stdout(), "{report}")?),
        Ok(_) => Ok(()),
        Err(error) => {
            // Other ranks may be blocked in a collective, so `MPI_Finalize` would hang.
            std::mem::forget(universe);
            Err(error)
        }
    }
}

#[cfg(not(feature = "mpi"))]
pub fn run(_args: ProbeArgs) -> Result<()> {
    anyhow::bail!("this colltune was built without MPI")
}
