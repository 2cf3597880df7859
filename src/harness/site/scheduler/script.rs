//! Renders job scripts from Jinja templates.

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use minijinja::{Environment, Error, ErrorKind, UndefinedBehavior, Value, context};

use super::interface::format_walltime;
use crate::harness::launch::SchedulerKind;
use crate::harness::site::profile::{SingleLine, SiteProfile};
use crate::util::toml_document::TomlDocument;

/// PBS starts a job with a minimal environment and `qsub -V` corrupts values, so the script exports
/// variables with these prefixes.
const EXPORTED_VARIABLE_PREFIXES: &[&str] = &[
    "PATH",
    "LD_",
    "COLLTUNE_",
    "OMPI_",
    "OPAL_",
    "PRTE_",
    "PMIX_MCA_",
    "MPICH_",
    "MPIR_CVAR_",
    "HYDRA_",
    "MV2_",
    "MVP_",
    "I_MPI_",
    "UCX_",
    "FI_",
    "UCC_",
    "PSM2_",
    "PSM3_",
    "HCOLL_",
    "SHARP_",
    "MXM_",
    "PAMI_",
    "PALS_",
    "MPI_",
    "NCCL_",
    "HWLOC_",
];

/// The resource request of one job.
pub struct ScriptParameters<'a> {
    pub job_directory: &'a Path,
    pub node_count: u32,
    pub ranks_per_node: u32,
    pub walltime: Duration,
    /// Per node. For Slurm, 0 requests all of the node's memory.
    pub memory_mib: Option<u64>,
}

pub fn render(
    scheduler_kind: SchedulerKind,
    profile: &SiteProfile,
    parameters: &ScriptParameters,
) -> Result<String> {
    let (origin, template) = match (&profile.template, scheduler_kind) {
        (Some(path), _) => (path.display().to_string(), TomlDocument::read(path)?.text),
        (None, SchedulerKind::Slurm) => (
            "slurm".into(),
            include_str!("../../../../jobs/slurm.sh.j2").into(),
        ),
        (None, _) => (
            "pbs".into(),
            include_str!("../../../../jobs/pbs.sh.j2").into(),
        ),
    };
    let to_list = |lines: &[SingleLine]| Value::from_iter(lines.iter().map(|line| line.0.clone()));
    let job_directory = path_to_str(parameters.job_directory)?;
    let values = context! {
        name => parameters.job_directory.file_name().and_then(|name| name.to_str()),
        folder => job_directory,
        command => shlex::try_join([path_to_str(&env::current_exe()?)?, "job", job_directory])?,
        nodes => parameters.node_count,
        ranks_per_node => parameters.ranks_per_node,
        walltime => format_walltime(parameters.walltime),
        memory_mib => parameters.memory_mib,
        has_filename_pattern => has_filename_pattern(parameters.job_directory),
        torque => scheduler_kind == SchedulerKind::Torque,
        account => profile.account.as_deref(),
        queue => profile.queue.as_deref(),
        qos => profile.qos.as_deref(),
        node_resources => profile.node_resources.as_deref(),
        options => to_list(&profile.options),
        modules => to_list(&profile.modules),
        setup => profile.setup.trim(),
        environment => Value::from(collect_exported_variables()),
    };
    let mut jinja = Environment::new();
    jinja.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    jinja.add_filter("quote", quote_for_shell);
    let script = (jinja.render_named_str("template", &template, values))
        .with_context(|| format!("cannot render the template {origin}"))?;
    Ok(script + "\n")
}

/// Slurm expands `%` and drops `\` anywhere in the physical path of `--output`, and `\` cannot be
/// escaped.
fn has_filename_pattern(directory: &Path) -> bool {
    let physical = (directory.ancestors()).find_map(|path| path.canonicalize().ok());
    (physical.as_deref().into_iter().chain([directory]))
        .any(|path| path.to_string_lossy().contains(['%', '\\']))
}

fn path_to_str(path: &Path) -> Result<&str> {
    (path.to_str()).with_context(|| format!("the path {} is not UTF-8", path.display()))
}

fn quote_for_shell(text: &str) -> Result<String, Error> {
    let quoted = shlex::try_quote(text).map(String::from);
    quoted.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
}

fn collect_exported_variables() -> BTreeMap<String, String> {
    let is_exported = |name: &str| {
        EXPORTED_VARIABLE_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| is_exported(name))
        .collect()
}
