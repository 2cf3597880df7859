//! `colltune export`: writes a table as a library's tuning files.

pub(super) mod verify;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;

use crate::collectives::table::Table;
use crate::tuning::export::{Export, ExportFormat, ExportOptions, format_source_command};

#[derive(clap::Args)]
pub struct ExportArgs {
    /// A table from `fit` or `tune`
    #[arg(value_name = "TABLE.json")]
    table: PathBuf,
    /// openmpi-4.1, openmpi-5, openmpi-6, mpich-4, mpich-5, mvapich, cray-mpich, intel-mpi, ucc,
    /// nccl or c-header. A more specific version, such as mpich-4.2, enables that release's features
    #[arg(long)]
    format: ExportFormat,
    /// The output directory for the tuning file and the env.sh that activates it
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    options: ExportOptionArgs,
}

#[derive(clap::Args)]
struct ExportOptionArgs {
    /// Allow algorithms that give wrong results with a non-commutative operator
    #[arg(long)]
    assume_commutative: bool,
    /// Allow algorithms that fail if the ranks of a call describe its data with different datatypes
    #[arg(long)]
    assume_same_datatypes: bool,
    /// Allow size thresholds in Open MPI's allgather rules, which can deadlock a call with
    /// MPI_IN_PLACE
    #[arg(long)]
    assume_not_in_place: bool,
    /// Map an unprefixed algorithm name, such as `ring`, to the library's algorithm of that name
    #[arg(long = "namesakes")]
    match_by_name: bool,
    /// Accept a table that was fitted to simulated results
    #[arg(long)]
    allow_simulated: bool,
    /// If MPICH's built-in rules are not found, use fallback rules for all collectives
    #[arg(long)]
    allow_fallback_rules: bool,
    /// Accept an Intel MPI release whose presets have not been tested for wrong results
    #[arg(long)]
    allow_untested_release: bool,
    /// The MPICH or MVAPICH library whose built-in rules to keep [default: the one installed]
    #[arg(long, value_name = "LIBMPI.so")]
    library_file: Option<PathBuf>,
}

impl From<ExportOptionArgs> for ExportOptions {
    fn from(args: ExportOptionArgs) -> Self {
        Self {
            assume_commutative: args.assume_commutative,
            assume_same_datatypes: args.assume_same_datatypes,
            assume_not_in_place: args.assume_not_in_place,
            match_by_name: args.match_by_name,
            allow_simulated: args.allow_simulated,
            allow_fallback_rules: args.allow_fallback_rules,
            allow_untested_release: args.allow_untested_release,
            library_file: args.library_file,
        }
    }
}

pub fn run(args: ExportArgs) -> Result<()> {
    let table = Table::read(&args.table)?;
    let export = Export::new(&table, &args.format, &args.options.into())?;
    export.write(&args.out, None)?;
    let mut stdout = io::stdout();
    write!(stdout, "{export}")?;
    if args.format.library().is_some() {
        let out = args.out.to_string_lossy();
        let out = shlex::try_quote(&out)?;
        writeln!(
            stdout,
            "To verify and time it: colltune verify --export {out} --gain"
        )?;
    }
    let command = format_source_command(&args.out)?;
    Ok(writeln!(stdout, "To use it: {command}")?)
}
