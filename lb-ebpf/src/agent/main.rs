#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![allow(unsafe_code, reason = "packet and map access")]

lb_ebpf::program_preamble!();
