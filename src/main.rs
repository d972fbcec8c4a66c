fn main() -> std::process::ExitCode {
    dsql_mirror::cli::main()
}
