//! Tunes how much freed memory glibc's allocator holds on to.

/// Call it before any thread starts.
///
/// By default each thread gets an arena, whose free memory no other can use. That added 120 MiB to
/// the 230 of the `orders` benchmark, at the same speed. jemalloc did no better, and mimalloc worse.
/// And a young process hands each row group's buffers back to the kernel, only to fault them in
/// again, which made a restart a tenth slower.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "the only other way to set these is the environment")]
pub fn tune() {
    const KEPT_BYTES: i32 = 16 << 20;
    for (setting, value) in
        [(libc::M_ARENA_MAX, 2), (libc::M_MMAP_THRESHOLD, KEPT_BYTES), (libc::M_TRIM_THRESHOLD, KEPT_BYTES)]
    {
        // SAFETY: it takes two integers, and no other thread is allocating.
        unsafe { libc::mallopt(setting, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn tune() {}
