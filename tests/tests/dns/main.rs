//! `lodestone dns`, asked by dig, and the whole chain from a name to an application.

mod chain;
mod lifecycle;
mod maxmind;
mod pools;
mod protocol;
mod regions;
mod rig;
