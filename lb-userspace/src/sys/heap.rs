//! Gives memory that was freed back to the kernel.
//!
//! A start, a big `apply` or a status of thousands of backends needs tens of MiB for a moment.
//! Left alone, glibc would keep that much for each thread that did such work.

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(10);
/// The most that stays at the end of each thread's heap. A pool's tables fit in it.
const SPARE_BYTES: i32 = 4 << 20;

/// Runs until it is dropped.
pub async fn keep_trimmed() {
    for limit in [libc::M_TRIM_THRESHOLD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: it takes two numbers, and sets them under the allocator's lock.
        unsafe { libc::mallopt(limit, SPARE_BYTES) };
    }
    loop {
        tokio::time::sleep(INTERVAL).await;
        // SAFETY: it touches only free memory, under the allocator's locks.
        let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
    }
}
