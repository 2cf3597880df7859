//! Sets an rpath to the MPI library of the build, so that it is found whatever modules a job loads.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    for directory in build_probe_mpi::probe()
        .iter()
        .flat_map(|mpi| &mpi.lib_paths)
    {
        println!("cargo:rustc-link-arg=-Wl,-rpath,{}", directory.display());
    }
}
