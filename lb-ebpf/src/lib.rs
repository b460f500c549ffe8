//! What the eBPF programs share. They also compile for the host, as empty
//! executables, so that `cargo check` and clippy cover them like any other code.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]
#![allow(unsafe_code, reason = "packet access")]

pub mod frame;
pub mod headers;
pub mod socket;
pub mod verifier;

/// Declares what every eBPF object needs: its licence and a panic handler.
#[macro_export]
macro_rules! program_preamble {
    () => {
        #[unsafe(link_section = "license")]
        #[unsafe(no_mangle)]
        static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

        // The verifier refuses a program that can reach this loop.
        #[cfg(target_arch = "bpf")]
        #[panic_handler]
        fn panic(_: &core::panic::PanicInfo) -> ! {
            loop {}
        }

        #[cfg(not(target_arch = "bpf"))]
        fn main() {}
    };
}
