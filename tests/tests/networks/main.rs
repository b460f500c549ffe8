//! The whole product on the networks that people have: next hops, addresses, probes and sizes.

mod addresses;
mod next_hops;
mod probes;
mod serving;
mod sizes;
