//! `colltune import`: converts other benchmarks' output to a results file.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use itertools::Itertools;

use crate::collectives::table::Source;
use crate::harness::import::{self, DEVICE_MEMORY, ImportDefaults, MANAGED_MEMORY};
use crate::model::results::{self, HOST_MEMORY, Status};
use crate::util::outputs::{OutputKind, check_outputs};

const MAX_PRINTED_WARNINGS: usize = 20;

/// The only file that `--out` may overwrite. A results file without rows is excluded, because it
/// belongs to a campaign that has just started.
const IMPORTED_RESULTS: OutputKind =
    OutputKind::new("the result of an earlier import", "csv", |path| {
        results::read(path).is_ok_and(|rows| {
            !rows.is_empty() && rows.iter().all(|row| row.source == Source::Imported)
        })
    });

#[derive(clap::Args)]
pub struct ImportArgs {
    /// Output files of OSU, Intel MPI Benchmarks or nccl-tests, or directories of them, such as the
    /// output of ompi-collectives-tuning
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The results file to write
    #[arg(long, value_name = "RESULTS.csv")]
    out: PathBuf,
    #[command(flatten)]
    defaults: ImportDefaultArgs,
}

#[derive(clap::Args)]
struct ImportDefaultArgs {
    /// The algorithm that ran: `default` for the library default, or a name such as `openmpi/ring`
    #[arg(long)]
    algorithm: Option<String>,
    /// The number of nodes
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// The number of ranks per node
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,
    /// The collective, which older nccl-tests do not name
    #[arg(long)]
    collective: Option<String>,
    /// The library that was measured, such as "Open MPI 4.1.4"
    #[arg(long)]
    library: Option<String>,
    /// The memory type of the buffers, if the file does not state it [default: host]
    #[arg(long, value_parser = [HOST_MEMORY, DEVICE_MEMORY, MANAGED_MEMORY])]
    memory: Option<String>,
}

impl From<ImportDefaultArgs> for ImportDefaults {
    fn from(args: ImportDefaultArgs) -> Self {
        Self {
            algorithm: args.algorithm,
            nodes: args.nodes,
            ranks_per_node: args.ranks_per_node,
            collective: args.collective,
            library: args.library,
            memory: args.memory,
        }
    }
}

pub fn run(args: ImportArgs) -> Result<()> {
    let inputs = args.files.iter().map(PathBuf::as_path).collect_vec();
    check_outputs(&[(IMPORTED_RESULTS, Some(&args.out))], &inputs)?;
    let imported = import::import_paths(&args.files, &args.defaults.into())?;
    results::write(&args.out, &imported.rows)?;

    let mut stderr = io::stderr();
    for warning in imported.warnings.iter().take(MAX_PRINTED_WARNINGS) {
        writeln!(stderr, "colltune: {warning}")?;
    }
    if let Some(omitted_count @ 1..) = imported.warnings.len().checked_sub(MAX_PRINTED_WARNINGS) {
        writeln!(stderr, "colltune: {omitted_count} more warnings omitted")?;
    }
    let rows = imported.rows.iter();
    let collectives = rows
        .clone()
        .map(|row| &row.task.cell.subject)
        .unique()
        .join(", ");
    let (row_count, file_count, output_path) =
        (rows.len(), imported.files.len(), args.out.display());
    write!(
        stderr,
        "Imported {row_count} rows of {collectives} from {file_count} file(s) into {output_path}"
    )?;
    match rows.filter(|row| row.status != Status::Ok).count() {
        0 => writeln!(stderr, ".")?,
        unusable_count => writeln!(
            stderr,
            "; {unusable_count} are not usable (see their `note` column)."
        )?,
    }
    Ok(())
}
