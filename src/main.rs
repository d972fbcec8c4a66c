/// Many tables make many small columns, and glibc's allocator spent a quarter of the 200-table benchmark on them.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// By default jemalloc has several arenas and keeps free memory for ten seconds, which added 100 MiB to that
/// benchmark; one second doubles the page faults. It also gives back anything above 8 MiB at once, only to fault
/// it in again for the next row group.
#[cfg(target_os = "linux")]
// SAFETY: jemalloc reads this symbol as a pointer to a C string, and nothing else defines it strongly.
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_SETTINGS: &[u8; 58] = b"narenas:1,dirty_decay_ms:5000,oversize_threshold:33554432\0";

fn main() -> std::process::ExitCode {
    dsql_mirror::cli::main()
}
