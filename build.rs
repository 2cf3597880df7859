//! Compiles `handles.c`, which exports constants that are defined only in `mpi.h`.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-check-cfg=cfg(open_mpi, mpich, mpi_sessions)");
    #[cfg(feature = "mpi")]
    compile_handles();
}

#[cfg(feature = "mpi")]
fn compile_handles() {
    const SOURCE: &str = "src/runtime/engine/handles.c";
    println!("cargo:rerun-if-changed={SOURCE}");
    let Ok(mpi) = build_probe_mpi::probe() else {
        panic!(
            "no MPI library was found: load its module or set MPICC, \
             or build without it: --no-default-features --features cli"
        );
    };
    assert_library_unchanged(&format!("{:?}", (&mpi.include_paths, &mpi.libs)));
    set_library_cfgs(&mpi.include_paths);
    cc::Build::new()
        .file(SOURCE)
        .includes(&mpi.include_paths)
        .compile("colltune_handles");
    // Set an rpath, so that compute nodes load the same library whatever modules a job loads.
    for directory in &mpi.lib_paths {
        println!("cargo:rustc-link-arg=-Wl,-rpath,{}", directory.display());
    }
}

/// Cargo does not regenerate the `mpi-sys` bindings when `MPICC` changes, so they would be stale.
#[cfg(feature = "mpi")]
fn assert_library_unchanged(library: &str) {
    println!("cargo:rerun-if-env-changed=MPICC");
    let record_path = std::path::Path::new(&std::env::var_os("OUT_DIR").unwrap()).join("library");
    match std::fs::read_to_string(&record_path) {
        Ok(previous_library) => assert!(
            previous_library == library,
            "this target directory was built with another MPI library: run `cargo clean`, or use another --target-dir"
        ),
        Err(_) => std::fs::write(record_path, library).unwrap(),
    }
}

/// Sets the cfgs that select the tests for one MPI library.
#[cfg(feature = "mpi")]
fn set_library_cfgs(include_paths: &[std::path::PathBuf]) {
    let header = (include_paths.iter())
        .find_map(|directory| std::fs::read_to_string(directory.join("mpi.h")).ok())
        .unwrap_or_default();
    for (name, marker) in [
        ("open_mpi", "#define OPEN_MPI"),
        ("mpich", "#define MPICH_VERSION"),
        ("mpi_sessions", "MPI_SESSION_NULL"),
    ] {
        if header.contains(marker) {
            println!("cargo:rustc-cfg={name}");
        }
    }
}
