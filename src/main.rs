// Buffers are filled on one thread and freed on another, which fragments glibc's arenas.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    dsql_mirror::cli::main()
}
