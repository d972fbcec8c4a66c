//! Keeps glibc's allocator from holding on to memory that we have freed.

/// Call it before any thread starts.
///
/// By default each thread gets an arena, whose free memory no other can use. That added 120 MiB to
/// the 230 of the `orders` benchmark, at the same speed. jemalloc did no better, and mimalloc worse.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the only other way to set this is the environment")]
pub fn tune() {
    // SAFETY: it takes two integers, and no other thread is allocating.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn tune() {}
