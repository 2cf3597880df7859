fn main() -> std::process::ExitCode {
    colltune::cli::main()
}
