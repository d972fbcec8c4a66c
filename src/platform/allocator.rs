//! Keeps glibc's allocator from holding on to memory that we have freed.

/// Call it before any thread starts.
///
/// By default each thread gets an arena whose free memory no other can use, and the size that is
/// kept rises to 32 MiB. That added 120 MiB to the 230 of the `orders` benchmark, at the same
/// speed. jemalloc did no better, and mimalloc worse.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the only other way to set these is the environment")]
pub fn tune() {
    // A page of records stays below the threshold, so that it is reused rather than mapped anew.
    let settings =
        [(libc::M_ARENA_MAX, 2), (libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)];
    for (setting, value) in settings {
        // SAFETY: it takes two integers, and no other thread is allocating.
        unsafe { libc::mallopt(setting, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn tune() {}
