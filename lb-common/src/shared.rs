//! Memory that other CPUs, or the other side of the kernel boundary, change at any time.
#![allow(unsafe_code, reason = "map access")]

use core::cell::UnsafeCell;

use bytemuck::{Pod, Zeroable};

/// A value in a BPF map. One of up to eight bytes is read and written whole; a larger
/// one may only be written while nothing leads a reader to it.
///
/// The eBPF target has no atomic types below 64 bits, hence volatile access.
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

// SAFETY: every bit pattern is a valid `T`, so even a torn read yields a valid value.
unsafe impl<T: Pod> Sync for Shared<T> {}
// SAFETY: a transparent wrapper around a `Pod`.
unsafe impl<T: Pod> Zeroable for Shared<T> {}

impl<T: Pod> Shared<T> {
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the pointer comes from a reference.
        unsafe { self.0.get().read_volatile() }
    }

    /// Stores `value`. In user space, all earlier writes become visible first.
    #[inline(always)]
    pub fn set(&self, value: T) {
        #[cfg(not(target_arch = "bpf"))]
        core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
        // SAFETY: the pointer comes from a reference, and the cell allows mutation.
        unsafe { self.0.get().write_volatile(value) }
    }

    /// Copies `values` into cells that nothing leads a reader to.
    pub fn fill(cells: &[Self], values: &[T]) {
        assert_eq!(cells.len(), values.len());
        let target = UnsafeCell::raw_get(cells.as_ptr().cast::<UnsafeCell<T>>());
        // SAFETY: both are as long, and the cells allow mutation.
        unsafe { target.copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }

    /// Reads many cells at once. Any of them may be out of date or torn.
    #[inline(always)]
    pub fn snapshot<const N: usize>(cells: &[Self; N]) -> [T; N] {
        // SAFETY: `Shared` is transparent, and any bits are a valid `T`.
        unsafe { cells.as_ptr().cast::<[T; N]>().read() }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut T {
        self.0.get()
    }
}

impl Shared<u64> {
    /// For counters with a single writer.
    #[inline(always)]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    /// Stores `new` if the value is still `old`, and says whether it did.
    #[inline(always)]
    pub fn replace(&self, old: u64, new: u64) -> bool {
        #[cfg(target_arch = "bpf")]
        // SAFETY: the pointer is valid and aligned.
        unsafe {
            use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
            atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.as_ptr(), old, new).1
        }
        #[cfg(not(target_arch = "bpf"))]
        {
            use core::sync::atomic::{AtomicU64, Ordering::SeqCst};
            // SAFETY: the pointer is valid and aligned for as long as `self` is borrowed.
            let atomic = unsafe { AtomicU64::from_ptr(self.as_ptr()) };
            atomic.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
        }
    }
}
