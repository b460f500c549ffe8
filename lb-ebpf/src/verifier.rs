//! Keeps the compiler from optimising code into shapes that the verifier cannot follow.
//! None of this emits an instruction.

use core::arch::asm;

/// Sends values through memory. The verifier does not track a map's contents, so the
/// paths that meet here become one.
#[inline(always)]
pub fn forget() {
    // SAFETY: the assembly is empty.
    unsafe { asm!("", options(nostack)) }
}

/// Hides what the compiler knows about a value, so that a check or mask on it stays.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    let mut value = u64::from(value);
    // SAFETY: the assembly is empty.
    unsafe { asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack)) };
    value as u32
}

/// Hides what a reference points at.
#[inline(always)]
pub fn opaque_ref<T>(reference: &T) -> &T {
    let mut address = core::ptr::from_ref(reference).expose_provenance();
    // SAFETY: the assembly is empty, so the address is still the reference's.
    unsafe {
        asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack));
        &*core::ptr::with_exposed_provenance(address)
    }
}
