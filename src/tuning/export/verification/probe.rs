//! Implements `colltune probe` on the ranks: collects stack traces of calls, and tests whether
//! algorithms can be forced.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use mpi::topology::{Color, Communicator, SimpleCommunicator};
use mpi::traits::{CommunicatorCollectives, Root};

use super::{ProbeCall, ProbeRequest};
use crate::collectives::collective::Collective;
use crate::collectives::layout::{Layout, LayoutSize};
use crate::harness::backend::{self, ForcedAlgorithm, StackProfile};
use crate::runtime::library::{CallProperties, Library, LibraryFamily};
use crate::util::files;

/// Traces the calls in the request file. Collective over `world`.
pub fn serve_request(world: &SimpleCommunicator, request_path: &Path) -> Result<()> {
    let request: ProbeRequest = serde_json::from_str(&files::read_text(request_path)?)
        .with_context(|| format!("cannot parse {}", request_path.display()))?;
    let layout = detect_layout(world);
    let (expected, actual) = (request.layout, layout.size());
    ensure!(
        actual == expected,
        "the launcher started the layout {actual}, expected {expected}"
    );

    let mut traces = vec![StackProfile::default(); request.calls.len()];
    for layout_size in request.calls.iter().map(|call| call.layout).unique() {
        let color = match is_member(&layout, world.rank() as usize, layout_size) {
            true => Color::with_value(0),
            false => Color::undefined(),
        };
        let Some(communicator) = world.split_by_color(color) else {
            continue;
        };
        for (call, trace) in request.calls.iter().zip(&mut traces) {
            if call.layout == layout_size {
                *trace = trace_call(&communicator, call)?;
            }
        }
    }
    if world.rank() == 0 {
        files::write_atomically(&request.response_path, serde_json::to_vec(&traces)?)?;
    }
    Ok(())
}

fn trace_call(communicator: &SimpleCommunicator, call: &ProbeCall) -> Result<StackProfile> {
    let properties @ CallProperties {
        collective, bytes, ..
    } = call.to_library_call();
    ForcedAlgorithm::from_call(communicator, &call.format_algorithm(), &properties)
        .and_then(|forced_algorithm| forced_algorithm.collect_trace(collective, bytes as usize))
        .with_context(|| format!("{collective} of {bytes} bytes on {}", call.layout))
}

/// Groups ranks into nodes with `MPI_Comm_split_type`, as the library does.
fn detect_layout(world: &SimpleCommunicator) -> Layout {
    let mut node_leader = world.rank();
    let node = world.split_shared(world.rank());
    node.process_at_rank(0).broadcast_into(&mut node_leader);
    let mut hosts = vec![0; world.size() as usize];
    world.all_gather_into(&node_leader, &mut hosts[..]);
    Layout::from_hosts(hosts)
}

/// Whether `rank` belongs to the sub-layout of size `layout_size`, which consists of the first
/// ranks of the first nodes.
fn is_member(layout: &Layout, rank: usize, layout_size: LayoutSize) -> bool {
    let (node, sub_layout) = (
        layout.node_of(rank),
        Layout::from_block_mapping(layout_size),
    );
    node < sub_layout.node_count()
        && layout
            .ranks_on(node)
            .iter()
            .take(sub_layout.ranks_on(node).len())
            .contains(&rank)
}

/// Lists each collective's algorithms and whether they can be forced. Collective over `world`.
pub fn format_forcing_report(world: &SimpleCommunicator, library: &Library) -> Result<String> {
    ensure!(
        world.size() > 1,
        "start this on two or more ranks, as in `mpirun -np 2 colltune probe`"
    );
    library.check_selection_supported()?;
    let mut text = format!("{library} on {}\n", detect_layout(world).size());
    for &collective in Collective::ALL {
        let names = backend::list_available_algorithms(library, collective)?;
        let verdict = if names.is_empty() {
            "has no selectable algorithms".to_owned()
        } else if library.family == LibraryFamily::IntelMpi {
            "has presets, each of which needs its own launch".to_owned()
        } else {
            match backend::applies_forced_algorithm(world, collective) {
                Ok(true) => "applies a forced algorithm".to_owned(),
                Ok(false) => "IGNORES a forced algorithm".to_owned(),
                Err(error) => format!("cannot be forced ({error:#})"),
            }
        };
        writeln!(text, "{collective} {verdict}: {}", names.join(" "))?;
    }
    Ok(text)
}
