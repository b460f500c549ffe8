//! Keeps the compiler from optimising code into shapes that the verifier cannot follow.
//!
//! The kernel drops these instructions when it compiles them. Empty assembly would not do:
//! it leaves two source lines on one instruction, which the kernel refuses.
#![cfg_attr(not(target_arch = "bpf"), allow(unused_mut))]

/// Sends values through memory. The verifier does not track a map's contents, so the
/// paths that meet here become one.
#[inline(always)]
pub fn forget() {
    #[cfg(target_arch = "bpf")]
    // SAFETY: it does nothing.
    unsafe {
        core::arch::asm!("goto +0", options(nostack));
    }
}

/// Hides what the compiler knows about a value, so that a check or mask on it stays.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    opaque_word(value as usize) as u32
}

/// Hides what a reference points at.
#[inline(always)]
pub fn opaque_ref<T>(reference: &T) -> &T {
    let address = opaque_word(core::ptr::from_ref(reference).expose_provenance());
    // SAFETY: the address is still the reference's.
    unsafe { &*core::ptr::with_exposed_provenance(address) }
}

#[inline(always)]
pub fn opaque_word(mut word: usize) -> usize {
    #[cfg(target_arch = "bpf")]
    // SAFETY: it does nothing.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) word, options(pure, nomem, nostack));
    }
    word
}

/// Copies word by word. An assignment between maps becomes a call that copies bytes.
#[inline(always)]
pub fn copy<T: bytemuck::Pod>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() >= 8) };
    let (to, from) =
        (core::ptr::from_mut(to).cast::<u64>(), core::ptr::from_ref(from).cast::<u64>());
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: both are aligned, and a whole number of words long.
        unsafe { to.add(word).write_volatile(from.add(word).read()) }
    }
}
